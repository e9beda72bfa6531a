//! What to judge: a solution, its cases, and how its output is checked.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::MAX_STDIN_FILE;
use super::program::{decoded, has_bom_or_crlf, without_bom_or_crlf};
use crate::fs::open::PathResolver;
use crate::{Error, Limits, Origin, Result, Task};

/// The most bytes in one case's input, and in its expected output.
const MAX_DATA: u64 = MAX_STDIN_FILE as u64;

/// A solution and the cases to judge it on, for [`Stockade::judge`](crate::Stockade::judge).
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// use stockade::{Case, Judge, Policy, Program, Stockade, Verdict};
///
/// let solution = Program::new("python", "print(sum(map(int, input().split())))");
/// let judge = Judge::new(solution).cases([Case::new("1 2").expect("3"), Case::new("2 2").expect("5")]);
/// let judgement = Stockade::new().await?.judge(&Policy::named("strict")?, judge).await?;
/// assert_eq!(judgement.cases[0].verdict, Verdict::Accepted);
/// assert_eq!(judgement.cases[1].message.as_deref(), Some(r#"line 1: expected "5", found "4""#));
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Judge {
    pub(crate) solution: Task,
    pub(crate) cases: Vec<Case>,
    pub(crate) compare: Compare,
    pub(crate) checker: Option<Task>,
    pub(crate) interactor: Option<Task>,
    pub(crate) stops_on_failure: bool,
    pub(crate) parallel: usize,
}

/// One test of a solution.
#[derive(Debug, Clone)]
#[must_use]
pub struct Case {
    pub(crate) stdin: TestData,
    pub(crate) expected: Option<TestData>,
    pub(crate) args: Vec<OsString>,
    pub(crate) limits: Limits,
}

/// A case's input or its expected output, of up to 256 MiB. Strings and bytes convert to it.
#[derive(Clone)]
pub struct TestData(Stored);

#[derive(Clone)]
enum Stored {
    Bytes(Arc<Vec<u8>>),
    File { path: PathBuf, is_text: bool },
}

/// How the output is compared with what was expected, where there is no checker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Compare {
    /// Line by line, without the white space at the end of each line and of the whole.
    #[default]
    Trim,
    /// Byte by byte.
    Exact,
    /// Word by word, whatever white space is between them.
    Tokens,
}

impl Judge {
    /// The most cases that one judge takes.
    pub const MAX_CASES: usize = 10_000;

    /// The task's arguments, variables and limits hold for every case.
    pub fn new(solution: impl Into<Task>) -> Self {
        Self {
            solution: solution.into(),
            cases: Vec::new(),
            compare: Compare::default(),
            checker: None,
            interactor: None,
            stops_on_failure: false,
            parallel: usize::MAX,
        }
    }

    /// Adds cases.
    pub fn cases(mut self, cases: impl IntoIterator<Item = Case>) -> Self {
        self.cases.extend(cases);
        self
    }

    /// Chooses another comparison than [`Compare::Trim`].
    pub fn compare(self, compare: Compare) -> Self {
        Self { compare, ..self }
    }

    /// Has a program judge the output, in a sandbox of its own. As in testlib, its last arguments are the paths of the
    /// input, the output and the expected output. It exits with 0 to accept, and with 1 or 2 to reject.
    pub fn checker(self, checker: impl Into<Task>) -> Self {
        Self { checker: Some(checker.into()), ..self }
    }

    /// Has a program in a sandbox of its own talk to the solution, each reading what the other writes. Its arguments
    /// and exit codes are a checker's, except that the second path is a file for it to write. A checker gets that file.
    pub fn interactor(self, interactor: impl Into<Task>) -> Self {
        Self { interactor: Some(interactor.into()), ..self }
    }

    /// Skips the cases after the first that is not accepted.
    pub fn stop_on_failure(self) -> Self {
        Self { stops_on_failure: true, ..self }
    }

    /// Runs at most this many cases at once. However many judges there are, each running case has a core of its own.
    pub fn parallel(self, cases: usize) -> Self {
        Self { parallel: cases.max(1), ..self }
    }
}

impl Case {
    /// A case with this input. With an interactor, only that reads it.
    pub fn new(stdin: impl Into<TestData>) -> Self {
        Self { stdin: stdin.into(), expected: None, args: Vec::new(), limits: Limits::new() }
    }

    /// Sets the expected output. Without it or a checker, any output is accepted.
    pub fn expect(self, output: impl Into<TestData>) -> Self {
        Self { expected: Some(output.into()), ..self }
    }

    /// Adds arguments, after the solution's own.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Replaces some of the solution's limits. One that is wider than the policy's is an error.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits: self.limits.overlaid(&limits), ..self }
    }
}

impl TestData {
    /// A file on the host, which is read when its case runs.
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self(Stored::File { path: path.as_ref().into(), is_text: false })
    }

    /// As [`file`](Self::file). A byte-order mark is dropped, UTF-16 becomes UTF-8, and CRLF becomes LF.
    pub fn text_file(path: impl AsRef<Path>) -> Self {
        Self(Stored::File { path: path.as_ref().into(), is_text: true })
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.0 {
            Stored::Bytes(_) => None,
            Stored::File { path, .. } => Some(path),
        }
    }

    /// Its length as it is stored. This blocks.
    pub(crate) fn checked_length(&self) -> Result<u64> {
        match &self.0 {
            Stored::Bytes(bytes) => within_limit(bytes.len() as u64),
            Stored::File { path, .. } => within_limit(open(path)?.1.len()),
        }
    }

    /// The bytes, if getting them does not block.
    pub(crate) fn in_memory(&self) -> Option<Arc<Vec<u8>>> {
        match &self.0 {
            Stored::Bytes(bytes) => Some(bytes.clone()),
            Stored::File { .. } => None,
        }
    }

    /// This blocks.
    pub(crate) fn read(&self) -> Result<Arc<Vec<u8>>> {
        let (path, is_text) = match &self.0 {
            Stored::Bytes(bytes) => return Ok(bytes.clone()),
            Stored::File { path, is_text } => (path, *is_text),
        };
        let (file, metadata) = open(path)?;
        let mut bytes = Vec::with_capacity(within_limit(metadata.len())?.try_into().unwrap_or(0));
        file.take(MAX_DATA + 1).read_to_end(&mut bytes).map_err(|cause| unreadable(path, cause))?;
        within_limit(bytes.len() as u64)?;
        if is_text {
            bytes = decoded(path, bytes)?;
            bytes = if has_bom_or_crlf(&bytes) { without_bom_or_crlf(&bytes) } else { bytes };
        }
        Ok(bytes.into())
    }
}

fn open(path: &Path) -> Result<(std::fs::File, std::fs::Metadata)> {
    PathResolver::HOST.regular(path, OFlags::RDONLY).map_err(|cause| unreadable(path, cause))
}

fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    Error::file("read", path, cause).with_origin(Origin::TestData)
}

fn within_limit(length: u64) -> Result<u64> {
    match length {
        ..=MAX_DATA => Ok(length),
        _ => Err(Error::too_large("an input or an expected output is over 256 MiB")),
    }
}

impl<T: Into<Vec<u8>>> From<T> for TestData {
    fn from(bytes: T) -> Self {
        Self(Stored::Bytes(Arc::new(bytes.into())))
    }
}

/// Leaves content out, which may be large or secret.
impl fmt::Debug for TestData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Stored::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
            Stored::File { path, .. } => path.fmt(f),
        }
    }
}
