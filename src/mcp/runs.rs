//! The tools that run something.

use std::time::Duration;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use stockade::{
    Cell, CellStatus, Command, Error, ErrorCode, ExecOutput, Limits, Policy, Program, Result, Stage, Status,
};

use super::{Answer, Desk};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunPython {
    code: String,
    /// Seconds, to stop sooner than the sandbox's own limit.
    timeout: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunCode {
    language: String,
    code: String,
    /// All of its standard input.
    stdin: Option<String>,
    /// Seconds, to stop sooner than the sandbox's own limit.
    timeout: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Exec {
    /// Such as `grep -rn main src | head`.
    command: String,
    /// All of its standard input.
    stdin: Option<String>,
    /// Seconds, to stop sooner than the sandbox's own limit.
    timeout: Option<f64>,
}

impl RunPython {
    pub async fn perform(self, desk: &Desk, answer: &mut Answer) -> Result<()> {
        let (policy, timeout) = within(&desk.policy, self.timeout)?;
        let out = desk.python.run(Cell::new(self.code).timeout(timeout)).await?;
        answer.is_failure = !out.success();
        answer.say(&out.stdout.text());
        answer.part("stderr", &out.stderr.text());
        let mut shown = Vec::new();
        for rich in out.displays.iter().chain(&out.value) {
            match rich.png.as_ref().or(rich.jpeg.as_ref()) {
                Some(image) if answer.image(image).await => {}
                _ => shown.push(rich.markdown.as_deref().unwrap_or(&rich.text)),
            }
        }
        answer.say(&shown.join("\n"));
        out.error.iter().for_each(|error| answer.say(&error.traceback));
        answer.part("files written", &out.files.join("\n"));
        answer.explain(out.notes(&policy));
        if let (CellStatus::Died, Some(code)) = (out.status, out.exit_code) {
            answer.note(&format!("the interpreter exited with code {code}."));
        }
        match (out.state_lost, out.status) {
            (true, _) => answer.note(
                "the interpreter was restarted, so the variables and imports of earlier calls are gone. Files are kept.",
            ),
            (false, CellStatus::TimedOut) => answer.note("the code was interrupted. Variables are kept."),
            _ => {}
        }
        Ok(())
    }
}

impl RunCode {
    pub async fn perform(self, desk: &Desk, answer: &mut Answer) -> Result<()> {
        let (policy, timeout) = within(&desk.policy, self.timeout)?;
        let program = Program::new(self.language, self.code).stdin(self.stdin.unwrap_or_default());
        tell(&desk.sandbox.exec(program.limits(Limits::new().timeout(timeout))).await?, &policy, answer);
        Ok(())
    }
}

impl Exec {
    pub async fn perform(self, desk: &Desk, answer: &mut Answer) -> Result<()> {
        let (policy, timeout) = within(&desk.policy, self.timeout)?;
        let command = Command::shell(self.command).stdin(self.stdin.unwrap_or_default());
        tell(&desk.sandbox.exec(command.limits(Limits::new().timeout(timeout))).await?, &policy, answer);
        Ok(())
    }
}

/// The policy under a call's own timeout. Models often ask for more than there is, and then get what there is.
fn within(policy: &Policy, seconds: Option<f64>) -> Result<(Policy, Duration)> {
    if seconds.is_some_and(|seconds| seconds < 0.001) {
        return Err(Error::new(
            ErrorCode::InvalidRequest,
            "timeout: give at least 0.001 seconds, or leave it out",
        ));
    }
    let most = policy.limits_of(Stage::Run).timeout.unwrap_or_default();
    let asked = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let timeout = asked.map_or(most, |asked| asked.min(most));
    Ok((policy.clone().limits(Limits::new().timeout(timeout)), timeout))
}

fn tell(out: &ExecOutput, policy: &Policy, answer: &mut Answer) {
    answer.is_failure = !out.success();
    answer.say(&out.stdout.text());
    answer.part(if out.stage == Stage::Compile { "compiler" } else { "stderr" }, &out.stderr.text());
    if out.status == Status::Exited && out.exit_code != 0 {
        answer.say(&format!("[exit code {}]", out.exit_code));
    }
    answer.explain(out.notes(policy));
    if out.status == Status::Cancelled {
        answer.note("killed, because the sandbox was stopped.");
    }
}
