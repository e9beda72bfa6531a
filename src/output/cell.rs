//! What one cell of an interpreter did.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};

use super::{Denial, Limit, Note, Output, SecretUse, json};

/// The result of a [`Cell`](crate::Cell), whatever it did. It serializes to the documented JSON form.
///
/// The guest chooses [`value`](Self::value), [`displays`](Self::displays), [`error`](Self::error) and
/// [`files`](Self::files), as it does its streams. Together they come to at most 16 MiB.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CellOutput {
    /// How it ended.
    pub status: CellStatus,
    /// Standard output since the cell before.
    #[serde(serialize_with = "as_text")]
    pub stdout: Output,
    /// Standard error since the cell before. A warning is only text here.
    #[serde(serialize_with = "as_text")]
    pub stderr: Output,
    /// The last expression, unless that is `None` or a semicolon follows it.
    pub value: Option<Rich>,
    /// Figures, and what was passed to `display()`: at most 100, in order.
    pub displays: Vec<Rich>,
    /// The exception that ended it.
    pub error: Option<Exception>,
    /// Up to 1,000 files that it made or changed, relative to the [workspace](crate::Sandbox::workspace). None has a `..` in it.
    pub files: Vec<String>,
    /// Whether anything was cut short or left out to fit a limit.
    pub truncated: bool,
    /// The interpreter ended during this cell or since the one before, so earlier variables are gone.
    /// Files are not.
    pub state_lost: bool,
    /// If the interpreter ended during this cell, its exit code as in [`ExecOutput`](crate::ExecOutput).
    pub exit_code: Option<i32>,
    /// Wall time.
    #[serde(rename = "duration_ms", serialize_with = "as_milliseconds")]
    pub duration: Duration,
    /// The limits that it reached, fatally or not.
    pub limits_hit: Vec<Limit>,
    /// What it tried and was refused.
    pub denials: Vec<Denial>,
    /// As in [`ExecOutput`](crate::ExecOutput).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<SecretUse>,
    /// As in [`ExecOutput`](crate::ExecOutput). A cell that succeeds after reaching a limit has them too.
    pub notes: Vec<Note>,
}

impl CellOutput {
    /// Whether it ran to its end.
    pub fn success(&self) -> bool {
        self.status == CellStatus::Ok
    }
}

/// How a cell ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CellStatus {
    /// It ran to its end.
    Ok,
    /// It raised an exception.
    Error,
    /// It ran past its timeout and was interrupted, or killed if it went on.
    TimedOut,
    /// It used up its `cpu_time`.
    CpuLimit,
    /// The kernel killed the interpreter for memory.
    MemoryLimit,
    /// It wrote more than `output`, under `on_output_limit = "kill"`.
    OutputLimit,
    /// The interpreter exited, crashed or stopped making sense, or its sandbox was stopped.
    Died,
}

/// A value in each form that it offers. In JSON, those that it lacks are left out and images are base64.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Rich {
    /// Its `repr`.
    pub text: String,
    /// Such as a DataFrame's table. Sanitise it before a browser sees it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub html: Option<String>,
    /// Markdown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub markdown: Option<String>,
    /// LaTeX.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latex: Option<String>,
    /// An SVG image, which can hold scripts as HTML can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub svg: Option<String>,
    /// JSON, as text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub json: Option<String>,
    /// A PNG image, such as a matplotlib figure.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_base64")]
    pub png: Option<Vec<u8>>,
    /// A JPEG image.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_base64")]
    pub jpeg: Option<Vec<u8>>,
}

/// An exception that a cell did not catch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Exception {
    /// Its class, such as `ValueError`.
    pub name: String,
    /// Its `str`.
    pub message: String,
    /// As Python prints it, with any exceptions that led to it.
    pub traceback: String,
    /// The last 100 calls, outermost first.
    pub frames: Vec<Frame>,
}

/// One call in a traceback.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Frame {
    /// A path, or `<cell N>`, where an interpreter's first cell is 1.
    pub file: String,
    /// From 1, or 0 if it is not known.
    pub line: u32,
    /// The function's name, or `<module>`.
    pub function: String,
    /// The text of the line.
    pub code: String,
}

fn as_text<S: Serializer>(stream: &Output, serializer: S) -> Result<S::Ok, S::Error> {
    stream.text().serialize(serializer)
}

fn as_milliseconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    json::milliseconds(*time).serialize(serializer)
}

fn as_base64<S: Serializer>(bytes: &Option<Vec<u8>>, serializer: S) -> Result<S::Ok, S::Error> {
    bytes.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes)).serialize(serializer)
}
