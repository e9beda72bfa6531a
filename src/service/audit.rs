//! One JSON line on stdout for each run. Of the text that a client or a guest chose, it holds only labels and the
//! checked names of an image and a user.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use stockade::{
    CellOutput, CellStatus, Denial, DenialKind, ErrorCode, ExecOutput, Judgement, Limit, Sandbox, SecretUse,
    Stage, Status, Verdict,
};

use crate::console::StdStream;
use crate::logging::{LineQueue, timestamp};

/// How many lines are queued for a stalled reader. Later ones are dropped, and counted.
const MAX_QUEUED_LINES: usize = 65_536;

pub(super) struct AuditLog(LineQueue);

/// What is known of a run before it starts.
#[derive(Clone, Serialize)]
pub(super) struct RunInfo {
    pub id: String,
    pub request_id: Arc<str>,
    pub tenant: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    pub route: &'static str,
    pub policy: String,
    pub sandbox: Option<String>,
    pub language: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

impl RunInfo {
    /// Takes the image from the sandbox that it runs in, and the user too unless it names its own.
    pub fn set_sandbox(&mut self, sandbox: &Sandbox) {
        (self.image, self.digest) = sandbox.base_image().map(|image| (image.name, image.digest)).unzip();
        self.user = self.user.take().or_else(|| sandbox.user().map(Into::into));
    }
}

#[derive(Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub(super) enum Outcome<'a> {
    Finished {
        status: Status,
        stage: Stage,
        exit_code: i32,
        duration_ms: f64,
        cpu_ms: Option<f64>,
        /// The part of `duration_ms` that a compile took, if a run followed it.
        #[serde(skip_serializing_if = "Option::is_none")]
        compile_ms: Option<f64>,
        peak_memory_bytes: Option<u64>,
        stdout_bytes: u64,
        stderr_bytes: u64,
        limits_hit: &'a [Limit],
        denials: Vec<DenialCount<'a>>,
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        secrets: &'a [SecretUse],
    },
    #[serde(rename = "finished")]
    Cell {
        status: CellStatus,
        state_lost: bool,
        duration_ms: f64,
        stdout_bytes: u64,
        stderr_bytes: u64,
        limits_hit: &'a [Limit],
        denials: Vec<DenialCount<'a>>,
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        secrets: &'a [SecretUse],
    },
    #[serde(rename = "finished")]
    Judged {
        verdict: Verdict,
        /// Those that were not skipped.
        cases: usize,
        duration_ms: f64,
        cpu_ms: f64,
        denials: Vec<DenialCount<'a>>,
    },
    Failed {
        error: ErrorCode,
    },
    Disconnected,
}

#[derive(Serialize)]
pub(super) struct DenialCount<'a> {
    kind: DenialKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    count: u64,
}

#[derive(Serialize)]
struct AuditLine<'a> {
    time: String,
    #[serde(flatten)]
    run: &'a RunInfo,
    #[serde(flatten)]
    outcome: &'a Outcome<'a>,
}

impl<'a> From<&'a ExecOutput> for Outcome<'a> {
    fn from(out: &'a ExecOutput) -> Self {
        let stages = || out.compile.as_deref().into_iter().chain([out]);
        Self::Finished {
            status: out.status,
            stage: out.stage,
            exit_code: out.exit_code,
            duration_ms: milliseconds(stages().map(|stage| stage.duration).sum()),
            cpu_ms: stages().map(|stage| stage.usage.cpu).sum::<Option<Duration>>().map(milliseconds),
            compile_ms: out.compile.as_ref().map(|compile| milliseconds(compile.duration)),
            peak_memory_bytes: out.usage.peak_memory_bytes,
            stdout_bytes: out.stdout.written(),
            stderr_bytes: out.stderr.written(),
            limits_hit: &out.limits_hit,
            denials: count_denials(&out.denials),
            secrets: &out.secrets,
        }
    }
}

impl<'a> From<&'a Judgement> for Outcome<'a> {
    fn from(judgement: &'a Judgement) -> Self {
        let of_cases =
            judgement.cases.iter().flat_map(|case| [&case.result, &case.checker, &case.interactor]);
        let all = Vec::from_iter(of_cases.chain([&judgement.compile]).flatten());
        let mut denials = Vec::from_iter(all.iter().flat_map(|out| &out.denials));
        denials.sort_by_key(|denial| (denial.kind != DenialKind::Syscall, &denial.name));
        Self::Judged {
            verdict: judgement.verdict,
            cases: judgement.cases.iter().filter(|case| case.verdict != Verdict::Skipped).count(),
            duration_ms: milliseconds(all.iter().map(|out| out.duration).sum()),
            cpu_ms: milliseconds(all.iter().filter_map(|out| out.usage.cpu).sum()),
            denials: count_denials(denials),
        }
    }
}

impl<'a> From<&'a CellOutput> for Outcome<'a> {
    fn from(out: &'a CellOutput) -> Self {
        Self::Cell {
            status: out.status,
            state_lost: out.state_lost,
            duration_ms: milliseconds(out.duration),
            stdout_bytes: out.stdout.written(),
            stderr_bytes: out.stderr.written(),
            limits_hit: &out.limits_hit,
            denials: count_denials(&out.denials),
            secrets: &out.secrets,
        }
    }
}

pub(super) fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

/// A guest chooses the name in every kind of denial but a system call. So the other kinds are summed without
/// names.
fn count_denials<'a>(denials: impl IntoIterator<Item = &'a Denial>) -> Vec<DenialCount<'a>> {
    let mut list: Vec<DenialCount<'_>> = Vec::new();
    for denial in denials {
        let name = (denial.kind == DenialKind::Syscall).then_some(denial.name.as_str());
        match list.last_mut().filter(|last| (last.kind, last.name) == (denial.kind, name)) {
            Some(last) => last.count += denial.count,
            None => list.push(DenialCount { kind: denial.kind, name, count: denial.count }),
        }
    }
    list
}

impl AuditLog {
    pub fn start() -> io::Result<Self> {
        LineQueue::start("audit", StdStream::Stdout, MAX_QUEUED_LINES).map(Self)
    }

    pub fn record(&self, run: &RunInfo, outcome: &Outcome<'_>) {
        let line = AuditLine { time: timestamp(SystemTime::now()), run, outcome };
        match serde_json::to_string(&line) {
            Ok(line) => self.0.push(line + "\n"),
            Err(cause) => tracing::error!("cannot write an audit line: {cause}"),
        }
    }

    pub fn dropped(&self) -> u64 {
        self.0.dropped()
    }

    /// Waits for the queue to empty. Returns how many lines were lost since the service started.
    pub fn flush(&self) -> u64 {
        self.0.flush()
    }
}
