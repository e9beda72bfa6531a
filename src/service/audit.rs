//! One JSON line on stdout for each run. It holds no text that a client or a guest chose.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;
use stockade::{CellOutput, CellStatus, Denial, DenialKind, ErrorCode, ExecOutput, Limit, Stage, Status};
use tokio::sync::mpsc;

use crate::console::StdStream;

/// How many lines are queued for a stalled reader. Later ones are dropped, and counted.
const MAX_QUEUED_LINES: usize = 65_536;
/// A flush gives up on a reader that takes no line for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A flush gives up after this long in all, even if the reader makes progress.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct AuditLog {
    lines: mpsc::Sender<String>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    /// Recorded, and neither written nor dropped yet.
    waiting: AtomicU64,
    dropped: AtomicU64,
}

/// What is known of a run before it starts.
#[derive(Serialize)]
pub(super) struct RunInfo {
    pub id: String,
    pub tenant: String,
    pub route: &'static str,
    pub policy: String,
    pub sandbox: Option<String>,
    pub language: Option<String>,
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
        peak_memory_bytes: Option<u64>,
        stdout_bytes: u64,
        stderr_bytes: u64,
        limits_hit: &'a [Limit],
        denials: Vec<DenialCount<'a>>,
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
        Self::Finished {
            status: out.status,
            stage: out.stage,
            exit_code: out.exit_code,
            duration_ms: milliseconds(out.duration),
            cpu_ms: out.usage.cpu.map(milliseconds),
            peak_memory_bytes: out.usage.peak_memory_bytes,
            stdout_bytes: out.stdout.written(),
            stderr_bytes: out.stderr.written(),
            limits_hit: &out.limits_hit,
            denials: count_denials(&out.denials),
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
        }
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

/// A guest chooses the name in every kind of denial but a system call. So the other kinds are summed without
/// names.
fn count_denials(denials: &[Denial]) -> Vec<DenialCount<'_>> {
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

impl Counts {
    fn finish_line(&self, is_written: bool) {
        self.dropped.fetch_add((!is_written).into(), Ordering::SeqCst);
        self.waiting.fetch_sub(1, Ordering::SeqCst);
    }
}

impl AuditLog {
    /// Writes on a thread of its own, so that a full pipe stalls no request.
    pub fn start() -> io::Result<Self> {
        let (lines, mut waiting) = mpsc::channel::<String>(MAX_QUEUED_LINES);
        let audit = Self { lines, counts: Arc::default() };
        let counts = audit.counts.clone();
        std::thread::Builder::new().name("audit".into()).spawn(move || {
            while let Some(line) = waiting.blocking_recv() {
                counts.finish_line(StdStream::Stdout.write(line.as_bytes()).is_ok());
            }
        })?;
        Ok(audit)
    }

    pub fn record(&self, run: &RunInfo, outcome: &Outcome<'_>) {
        let line = AuditLine { time: timestamp(SystemTime::now()), run, outcome };
        self.counts.waiting.fetch_add(1, Ordering::SeqCst);
        if !serde_json::to_string(&line).is_ok_and(|line| self.lines.try_send(line + "\n").is_ok()) {
            self.counts.finish_line(false);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Ordering::SeqCst)
    }

    /// Waits for the queue to empty. Returns how many lines were lost since the service started.
    pub fn flush(&self) -> u64 {
        let (start, waiting) = (Instant::now(), || self.counts.waiting.load(Ordering::SeqCst));
        let (mut left, mut progress) = (waiting(), start);
        while left > 0 && progress.elapsed() < STALL_TIMEOUT && start.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
            if std::mem::replace(&mut left, waiting()) > left {
                progress = Instant::now();
            }
        }
        left + self.dropped()
    }
}

/// RFC 3339, in UTC. A guest can date a file to any year, and the format has room for 1970 to 9999.
pub(super) fn timestamp(time: SystemTime) -> String {
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}
