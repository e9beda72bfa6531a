//! What a judge found, and its serialized form.

use serde::{Deserialize, Serialize, Serializer};

use super::ExecOutput;
use super::json::{Encoding, Form};

/// The outcome of one case, or of a whole submission.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// It exited with 0 within its limits, and its output is right.
    Accepted,
    /// Its output differs from what was expected, or the checker or the interactor rejected it.
    WrongAnswer,
    /// It ran past its `cpu_time` or its `timeout`.
    TimeLimit,
    /// It failed after the kernel had killed one of its processes for memory.
    MemoryLimit,
    /// It wrote more than `output` to one stream.
    OutputLimit,
    /// It exited with another code, or a signal ended it.
    RuntimeError,
    /// It did not compile, or has a syntax error.
    CompileError,
    /// The checker or the interactor failed, which is not the solution's fault.
    CheckerError,
    /// The case was not judged.
    Skipped,
}

/// The result of [`Stockade::judge`](crate::Stockade::judge). It serializes to the documented JSON form.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Judgement {
    /// That of the first case that was not accepted, unless no case could run.
    pub verdict: Verdict,
    /// Why no case could run.
    pub message: Option<String>,
    /// The solution's compile stage, if it had one.
    pub compile: Option<ExecOutput>,
    /// One for each case, in their order.
    pub cases: Vec<CaseResult>,
}

/// What happened in one case.
///
/// Together, the cases keep up to 16 MiB of each of the solution's streams. So with many cases a stream can be cut
/// short here, although all of it was judged.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct CaseResult {
    /// Its place among the cases, from 0.
    pub index: usize,
    /// Its outcome.
    pub verdict: Verdict,
    /// The first difference, or what the checker or the interactor said. It can quote the expected output.
    pub message: Option<String>,
    /// What the solution did, if it ran.
    pub result: Option<ExecOutput>,
    /// What the checker did, if it ran.
    pub checker: Option<ExecOutput>,
    /// What the interactor did, if it ran.
    pub interactor: Option<ExecOutput>,
}

impl Verdict {
    /// As in JSON, such as `wrong_answer`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::WrongAnswer => "wrong_answer",
            Self::TimeLimit => "time_limit",
            Self::MemoryLimit => "memory_limit",
            Self::OutputLimit => "output_limit",
            Self::RuntimeError => "runtime_error",
            Self::CompileError => "compile_error",
            Self::CheckerError => "checker_error",
            Self::Skipped => "skipped",
        }
    }
}

#[derive(Serialize)]
struct JudgementForm<'a> {
    verdict: Verdict,
    message: Option<&'a str>,
    compile: Option<Form<'a>>,
    cases: Vec<CaseForm<'a>>,
}

#[derive(Serialize)]
struct CaseForm<'a> {
    index: usize,
    verdict: Verdict,
    message: Option<&'a str>,
    result: Option<Form<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    checker: Option<Form<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    interactor: Option<Form<'a>>,
}

impl Judgement {
    /// The same serialized form with the streams in base64, for output that is not text.
    pub fn with_base64(&self) -> impl Serialize + '_ {
        self.form(Encoding::Base64)
    }

    fn form(&self, encoding: Encoding) -> JudgementForm<'_> {
        JudgementForm {
            verdict: self.verdict,
            message: self.message.as_deref(),
            compile: self.compile.as_ref().map(|out| Form::new(out, encoding)),
            cases: self.cases.iter().map(|case| case.form(encoding)).collect(),
        }
    }
}

impl CaseResult {
    /// The same serialized form with the streams in base64, for output that is not text.
    pub fn with_base64(&self) -> impl Serialize + '_ {
        self.form(Encoding::Base64)
    }

    pub(crate) fn skipped(index: usize) -> Self {
        Self {
            index,
            verdict: Verdict::Skipped,
            message: None,
            result: None,
            checker: None,
            interactor: None,
        }
    }

    fn form(&self, encoding: Encoding) -> CaseForm<'_> {
        let [result, checker, interactor] = [&self.result, &self.checker, &self.interactor]
            .map(|out| Some(Form::new(out.as_ref()?, encoding)));
        CaseForm {
            index: self.index,
            verdict: self.verdict,
            message: self.message.as_deref(),
            result,
            checker,
            interactor,
        }
    }
}

impl Serialize for Judgement {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.form(Encoding::Utf8).serialize(serializer)
    }
}

impl Serialize for CaseResult {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.form(Encoding::Utf8).serialize(serializer)
    }
}
