//! The serialized form of a result.

use std::borrow::Cow;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};

use super::{Changes, Denial, Enforced, ExecOutput, Limit, Note, Output, SecretUse, Stage, Status};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Encoding {
    Utf8,
    Base64,
}

#[derive(Serialize)]
pub(super) struct Form<'a> {
    status: Status,
    stage: Stage,
    exit_code: i32,
    signal: Option<i32>,
    timed_out: bool,
    stdout: Cow<'a, str>,
    stderr: Cow<'a, str>,
    encoding: Encoding,
    stdout_bytes: u64,
    stderr_bytes: u64,
    stdout_truncated: bool,
    stderr_truncated: bool,
    duration_ms: f64,
    usage: UsageForm,
    limits_hit: &'a [Limit],
    denials: &'a [Denial],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    secrets: &'a [SecretUse],
    notes: &'a [Note],
    enforced: &'a Enforced,
    #[serde(skip_serializing_if = "Option::is_none")]
    compile: Option<Box<Form<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    background: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<&'a Changes>,
}

#[derive(Serialize)]
struct UsageForm {
    cpu_ms: Option<f64>,
    peak_memory_bytes: Option<u64>,
    peak_rss_bytes: Option<u64>,
}

impl<'a> Form<'a> {
    pub(super) fn new(out: &'a ExecOutput, encoding: Encoding) -> Self {
        let encode = |stream: &'a Output| match encoding {
            Encoding::Utf8 => stream.text(),
            Encoding::Base64 => BASE64_STANDARD.encode(stream.bytes()).into(),
        };
        Self {
            status: out.status,
            stage: out.stage,
            exit_code: out.exit_code,
            signal: out.signal,
            timed_out: out.timed_out,
            stdout: encode(&out.stdout),
            stderr: encode(&out.stderr),
            encoding,
            stdout_bytes: out.stdout.written(),
            stderr_bytes: out.stderr.written(),
            stdout_truncated: out.stdout.is_truncated(),
            stderr_truncated: out.stderr.is_truncated(),
            duration_ms: milliseconds(out.duration),
            usage: UsageForm {
                cpu_ms: out.usage.cpu.map(milliseconds),
                peak_memory_bytes: out.usage.peak_memory_bytes,
                peak_rss_bytes: out.usage.peak_rss_bytes,
            },
            limits_hit: &out.limits_hit,
            denials: &out.denials,
            secrets: &out.secrets,
            notes: &out.notes,
            enforced: &out.enforced,
            compile: out.compile.as_deref().map(|compile| Box::new(Self::new(compile, encoding))),
            background: out.background.as_deref(),
            changes: out.changes.as_ref(),
        }
    }
}

pub(super) fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

impl Serialize for ExecOutput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Form::new(self, Encoding::Utf8).serialize(serializer)
    }
}

impl ExecOutput {
    /// The same serialized form with the streams in base64, for output that is not text.
    pub fn with_base64(&self) -> impl Serialize + '_ {
        Form::new(self, Encoding::Base64)
    }
}
