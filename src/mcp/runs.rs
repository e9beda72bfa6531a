//! The tools that run something.

use std::time::Duration;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use stockade::{
    Cell, CellEvent, CellStatus, Command, Error, ErrorCode, ExecOutput, Limits, Policy, Program, Result,
    RunningCell, ShellCommand, Stage, Status,
};

use super::tool_result::MAX_TEXT_BYTES;
use super::{ToolContext, ToolResult};

const STOPPED: &str = "killed, because the sandbox was stopped or reset.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunPython {
    code: String,
    /// Return stdout and stderr as one, in their order.
    merge_output: Option<bool>,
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
    /// The working directory.
    cwd: Option<String>,
    /// Return stdout and stderr as one, in their order.
    merge_output: Option<bool>,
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
    /// The working directory.
    cwd: Option<String>,
    /// Return stdout and stderr as one, in their order.
    merge_output: Option<bool>,
    /// Seconds, to stop sooner than the sandbox's own limit.
    timeout: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ShellCall {
    /// Such as `cd src && export DEBUG=1`. It may have several lines.
    command: String,
    /// Seconds, to stop sooner than the sandbox's own limit.
    timeout: Option<f64>,
}

impl RunPython {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let timeout = clamped_timeout(&context.policy, self.timeout)?;
        let cell = Cell::new(self.code).timeout(timeout);
        let out = if self.merge_output == Some(true) {
            let mut running = context.python.spawn(cell).await?;
            push_merged(&mut running, result).await;
            running.wait().await?
        } else {
            let out = context.python.run(cell).await?;
            result.push_stream(None, &out.stdout);
            result.push_stream(Some("stderr"), &out.stderr);
            out
        };
        result.is_failure = !out.success();
        let mut shown = Vec::new();
        for rich in out.displays.iter().chain(&out.value) {
            match rich.png.as_ref().or(rich.jpeg.as_ref()) {
                Some(image) if result.push_image(image).await => {}
                _ => shown.push(rich.markdown.as_deref().unwrap_or(&rich.text)),
            }
        }
        result.push_text(&shown.join("\n"));
        out.error.iter().for_each(|error| result.push_text(&error.traceback));
        result.push_section("files written", &out.files.join("\n"));
        result.push_notes(&out.notes);
        if out.state_lost && context.sandbox.is_stopped() {
            result.push_note(STOPPED);
            return Ok(());
        }
        if let (CellStatus::Died, Some(code)) = (out.status, out.exit_code) {
            result.push_note(&format!("the interpreter exited with code {code}."));
        }
        match (out.state_lost, out.status) {
            (true, _) => result.push_note(
                "the interpreter was restarted, so the variables and imports of earlier calls are gone. Files are kept.",
            ),
            (false, CellStatus::TimedOut) => result.push_note("the code was interrupted. Variables are kept."),
            _ => {}
        }
        Ok(())
    }
}

/// Adds both streams as they come. It holds only the two ends of a long output, which is all that is shown.
async fn push_merged(cell: &mut RunningCell, result: &mut ToolResult) {
    let (mut text, mut size) = (String::new(), 0);
    while let Some(event) = cell.next_event().await {
        let (CellEvent::Stdout(chunk) | CellEvent::Stderr(chunk)) = event else { continue };
        size += chunk.bytes().len() as u64;
        text.push_str(&chunk.text());
        if text.len() > 4 * MAX_TEXT_BYTES {
            text.drain(
                text.floor_char_boundary(MAX_TEXT_BYTES)
                    ..text.floor_char_boundary(text.len() - MAX_TEXT_BYTES),
            );
        }
    }
    result.push_shortened(&text, size);
}

impl RunCode {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let timeout = clamped_timeout(&context.policy, self.timeout)?;
        let mut program = Program::new(self.language, self.code).stdin(self.stdin.unwrap_or_default());
        program =
            self.cwd.as_deref().map(|cwd| context.expand_tilde(cwd)).into_iter().fold(program, Program::cwd);
        if self.merge_output == Some(true) {
            program = program.merge_output();
        }
        push_output(&context.sandbox.exec(program.limits(Limits::new().timeout(timeout))).await?, result);
        Ok(())
    }
}

impl Exec {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let timeout = clamped_timeout(&context.policy, self.timeout)?;
        let mut command =
            shell_command(context, &self.command, self.cwd.as_deref()).stdin(self.stdin.unwrap_or_default());
        if self.merge_output == Some(true) {
            command = command.merge_output();
        }
        push_output(&context.sandbox.exec(command.limits(Limits::new().timeout(timeout))).await?, result);
        Ok(())
    }
}

impl ShellCall {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let timeout = clamped_timeout(&context.policy, self.timeout)?;
        let command = ShellCommand::new(self.command).timeout(timeout).merge_output();
        push_output(&context.sandbox.shell().run(command).await?, result);
        Ok(())
    }
}

pub(super) fn shell_command(context: &ToolContext, line: &str, cwd: Option<&str>) -> Command {
    cwd.map(|cwd| context.expand_tilde(cwd)).into_iter().fold(Command::shell(line), Command::cwd)
}

/// Models often ask for a longer timeout than the policy allows, so that is clamped and not refused.
pub(super) fn clamped_timeout(policy: &Policy, seconds: Option<f64>) -> Result<Duration> {
    let max = policy.limits_of(Stage::Run).timeout.unwrap_or_default();
    Ok(checked_timeout(seconds)?.map_or(max, |asked| asked.min(max)))
}

/// One that is too long to hold is as none.
pub(super) fn checked_timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    if seconds.is_some_and(|seconds| seconds < 0.001) {
        return Err(Error::new(ErrorCode::InvalidRequest, "give at least 0.001 seconds, or leave it out")
            .with_field("timeout"));
    }
    Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
}

fn push_output(out: &ExecOutput, result: &mut ToolResult) {
    result.is_failure = !out.success();
    result.push_stream(None, &out.stdout);
    result.push_stream(Some(if out.stage == Stage::Compile { "compiler" } else { "stderr" }), &out.stderr);
    if out.status == Status::Exited && out.exit_code != 0 {
        result.push_text(&format!("[exit code {}]", out.exit_code));
    }
    result.push_notes(&out.notes);
    if out.status == Status::Cancelled {
        result.push_note(STOPPED);
    }
    result.push_background(out);
}
