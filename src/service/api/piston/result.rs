//! Converts Stockade's result to Piston's.

use serde::Serialize;
use stockade::{Event, ExecOutput, Policy, Status};
use utoipa::ToSchema;

use super::Runtime;

#[derive(Serialize, ToSchema)]
#[schema(as = PistonExecution)]
pub(crate) struct ExecuteResponse {
    language: String,
    version: String,
    /// After a failed compile, this repeats it.
    run: StageResult,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    compile: Option<StageResult>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = PistonStage)]
struct StageResult {
    stdout: String,
    stderr: String,
    /// Both streams, in the order in which they were read.
    output: String,
    code: Option<i32>,
    /// A name, such as `SIGKILL`.
    signal: Option<String>,
    message: Option<String>,
    /// Null, `RE`, `SG`, `TO`, `OL` or `EL`.
    status: Option<&'static str>,
    /// In milliseconds.
    cpu_time: Option<u64>,
    /// In milliseconds.
    wall_time: u64,
    /// In bytes.
    memory: Option<u64>,
}

/// The run stage's stdout and stderr in the order of arrival, up to the output limit of both.
pub(super) struct InterleavedOutput {
    text: String,
    remaining: u64,
}

impl InterleavedOutput {
    pub fn new(policy: &Policy) -> Self {
        Self {
            text: String::new(),
            remaining: 2 * policy.limits_of(stockade::Stage::Run).output.unwrap_or(0),
        }
    }

    pub fn add(&mut self, event: &Event) {
        if let Event::Stdout(chunk) | Event::Stderr(chunk) = event
            && let Some(remaining) = self.remaining.checked_sub(chunk.bytes().len() as u64)
        {
            self.text += &chunk.text();
            self.remaining = remaining;
        }
    }
}

impl ExecuteResponse {
    pub(super) fn new(runtime: Runtime, out: &ExecOutput, interleaved: InterleavedOutput) -> Self {
        let did_not_compile = out.stage == stockade::Stage::Compile;
        let is_whole = !did_not_compile && !out.stdout.is_truncated() && !out.stderr.is_truncated();
        let compile = out.compile.as_deref().or(did_not_compile.then_some(out));
        Self {
            language: runtime.language,
            version: runtime.version,
            run: StageResult::new(out, is_whole.then_some(interleaved.text)),
            compile: compile.map(|compile| StageResult::new(compile, None)),
        }
    }
}

impl StageResult {
    fn new(out: &ExecOutput, interleaved: Option<String>) -> Self {
        let (status, message) = match (out.status, out.signal) {
            (Status::TimedOut, _) => ("TO", "Time limit exceeded (wall clock)".into()),
            (Status::CpuLimit, _) => ("TO", "Time limit exceeded".into()),
            (Status::OutputLimit, _) if out.stdout.is_truncated() => ("OL", "stdout length exceeded".into()),
            (Status::OutputLimit, _) => ("EL", "stderr length exceeded".into()),
            (Status::MemoryLimit, _) => ("SG", "Memory limit exceeded".into()),
            (_, Some(signal)) => ("SG", format!("Caught fatal signal {signal}")),
            _ => ("RE", format!("Exited with error status {}", out.exit_code)),
        };
        let has_exited = out.status == Status::Exited;
        let signal = out.signal.unwrap_or(libc::SIGKILL);
        let name = nix::sys::signal::Signal::try_from(signal)
            .map_or_else(|_| format!("SIG{signal}"), |name| name.to_string());
        let milliseconds = |time: std::time::Duration| u64::try_from(time.as_millis()).unwrap_or(u64::MAX);
        let (stdout, stderr) = (out.stdout.text().into_owned(), out.stderr.text().into_owned());
        Self {
            output: interleaved.unwrap_or_else(|| format!("{stdout}{stderr}")),
            stdout,
            stderr,
            code: has_exited.then_some(out.exit_code),
            signal: (!has_exited).then_some(name),
            message: (!out.success()).then_some(message),
            status: (!out.success()).then_some(status),
            cpu_time: out.usage.cpu.map(milliseconds),
            wall_time: milliseconds(out.duration),
            memory: out.usage.peak_memory_bytes,
        }
    }
}
