//! The tool for background processes.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::sys::signal::Signal;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};
use stockade::{BackgroundProcess, Error, Event, ExecOutput, Limits, Result, Status};
use tokio::time::timeout;

use super::instructions::keeps_background;
use super::runs::{checked_timeout, clamped_timeout, shell_command};
use super::tool_result::MAX_TEXT_BYTES;
use super::{ToolContext, ToolResult};
use crate::console::bad_request;

/// Long enough to see a command fail at once, or to get the rest of an answer, which saves the model a call.
const SETTLE_TIME: Duration = Duration::from_millis(300);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const INPUT_TIMEOUT: Duration = Duration::from_secs(5);
/// Beneath the minute after which clients commonly give up.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);
const TERMINAL_SIZE: (u16, u16) = (40, 120);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProcessCall {
    action: Action,
    /// Such as p1. Every action but start and list needs it.
    id: Option<String>,
    /// For start: a Bash command line, with no & at its end.
    command: Option<String>,
    /// For start: the working directory.
    cwd: Option<String>,
    /// For start: give it a terminal, as an interactive program needs.
    terminal: Option<bool>,
    /// For input. End a line with a newline.
    text: Option<String>,
    /// For input: end the input after the text.
    close: Option<bool>,
    /// For signal: a name such as INT.
    #[schemars(with = "Option<String>")]
    signal: Option<Value>,
    /// Read the output from this byte on. Without it, you get what is new since your last call.
    offset: Option<u64>,
    /// Seconds. For start, when to kill the process. Otherwise, how long to wait for output or the end.
    timeout: Option<f64>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Action {
    Start,
    List,
    Read,
    Input,
    Signal,
    Wait,
    Stop,
}

/// How far the model has read each process's output.
#[derive(Default)]
pub(super) struct ReadOffsets(Mutex<HashMap<String, u64>>);

impl ProcessCall {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let named = || context.sandbox.process(self.id.as_deref().ok_or_else(|| missing("id"))?);
        let wait_time = |default| match self.timeout {
            None => Ok(default),
            Some(0.0) => Ok(Duration::ZERO),
            seconds => clamped_timeout(&context.policy, seconds),
        };
        let unread = |process| self.offset.unwrap_or_else(|| context.advance(process, 0));
        let process = match self.action {
            Action::List => return list(context, result).await,
            Action::Start => self.start(context).await?,
            _ => named()?,
        };
        match self.action {
            Action::Start | Action::List => _ = timeout(SETTLE_TIME, process.wait()).await,
            Action::Read => _ = timeout(wait_time(Duration::ZERO)?, process.follow(unread(&process))).await,
            Action::Input => {
                let (wait_time, end) = (wait_time(ANSWER_TIMEOUT)?, process.read(u64::MAX).next_offset);
                self.send_input(&process).await?;
                if timeout(wait_time, process.follow(end)).await.is_ok() {
                    _ = timeout(SETTLE_TIME, process.wait()).await;
                }
            }
            Action::Signal => {
                process.signal(signal_number(self.signal.as_ref().ok_or_else(|| missing("signal"))?)?)?;
                _ = timeout(SETTLE_TIME, process.wait()).await;
            }
            Action::Wait => _ = timeout(wait_time(WAIT_TIMEOUT)?, process.wait()).await,
            Action::Stop => _ = process.stop().await,
        }
        self.report(&process, context, result).await
    }

    async fn start(&self, context: &ToolContext) -> Result<BackgroundProcess> {
        let line = self.command.as_deref().ok_or_else(|| missing("command"))?;
        let mut command = shell_command(context, line, self.cwd.as_deref()).merge_output();
        if self.terminal == Some(true) {
            command = command.terminal(TERMINAL_SIZE.0, TERMINAL_SIZE.1);
        }
        let timeout = match keeps_background(&context.policy) {
            true => checked_timeout(self.timeout)?,
            false => Some(clamped_timeout(&context.policy, self.timeout)?),
        };
        context.sandbox.start(command.limits(timeout.into_iter().fold(Limits::new(), Limits::timeout))).await
    }

    async fn send_input(&self, process: &BackgroundProcess) -> Result<()> {
        let closes = self.close == Some(true);
        if self.text.is_none() && !closes {
            return Err(missing("text"));
        }
        if !process.is_running() {
            return Err(bad_request("the process has ended").with_hint("Read it to see why"));
        }
        let sending = async {
            if let Some(text) = self.text.as_ref().filter(|text| !text.is_empty()) {
                process.write(text).await?;
            }
            if closes {
                process.close_stdin().await;
            }
            Ok(())
        };
        timeout(INPUT_TIMEOUT, sending).await.map_err(|_| {
            bad_request("the process is not taking its input, so only part of the text may have reached it")
                .with_hint("Put long input in a file")
        })?
    }

    /// Adds the output and the state.
    async fn report(
        &self,
        process: &BackgroundProcess,
        context: &ToolContext,
        result: &mut ToolResult,
    ) -> Result<()> {
        let asked = self.offset.unwrap_or_else(|| context.advance(process, 0));
        let output = process.read(asked);
        let bytes = Vec::from_iter(output.events.iter().flat_map(bytes_of).copied());
        let first = output.next_offset - bytes.len() as u64;
        // From an offset the model reads on in parts. Otherwise the latest matters most.
        let (start, end) = match self.offset {
            Some(_) => (0, character_start(&bytes, MAX_TEXT_BYTES)),
            None => (character_start(&bytes, bytes.len().saturating_sub(MAX_TEXT_BYTES)), bytes.len()),
        };
        if output.skipped > 0 {
            result.push_note(&format!("{} bytes before offset {first} are no longer kept.", output.skipped));
        }
        if start > 0 {
            result.push_note(&format!("{start} earlier bytes are left out. For those, give offset {first}."));
        }
        result.push_whole(&String::from_utf8_lossy(&bytes[start..end]));
        let next = first + end as u64;
        context.advance(process, next);
        if end < bytes.len() {
            let total = output.next_offset;
            result
                .push_note(&format!("the output has {total} bytes. For the next part, give offset {next}."));
        }
        if !output.has_ended {
            result.push_text(&format!("[{} is running. Next offset: {next}]", process.id()));
            return Ok(());
        }
        let out = process.wait().await?;
        result.push_text(&format!("[{} {}]", process.id(), ending(&out)));
        // The result's own copy of the output is not what the model reads.
        let is_relevant = |key| key != Some("output") || out.status == Status::OutputLimit;
        result.push_notes(&Vec::from_iter(out.notes.iter().filter(|note| is_relevant(note.key)).cloned()));
        result.push_background(&out);
        let was_asked_for =
            out.status == Status::Cancelled || matches!(self.action, Action::Signal | Action::Stop);
        result.is_failure = !out.success() && !was_asked_for;
        Ok(())
    }
}

impl ToolContext {
    /// Moves a process's read offset forward to `offset`, and returns where it is.
    fn advance(&self, process: &BackgroundProcess, offset: u64) -> u64 {
        let mut offsets = self.read_offsets.0.lock().unwrap_or_else(PoisonError::into_inner);
        offsets.retain(|id, _| self.sandbox.process(id).is_ok());
        let read = offsets.entry(process.id().into()).or_default();
        *read = offset.max(*read);
        *read
    }
}

async fn list(context: &ToolContext, result: &mut ToolResult) -> Result<()> {
    let mut lines = Vec::new();
    for process in context.sandbox.processes() {
        let state = match process.is_running() {
            true => "is running".into(),
            false => process.wait().await.map_or_else(|_| "has failed".into(), |out| ending(&out)),
        };
        lines.push(format!("{} {state}: {}", process.id(), process.command().replace('\n', "\\n")));
    }
    result.push_text(&if lines.is_empty() { "(no background processes)".into() } else { lines.join("\n") });
    Ok(())
}

fn ending(out: &ExecOutput) -> String {
    match out.status {
        Status::Exited => format!("exited with code {}", out.exit_code),
        Status::Cancelled => "was stopped".into(),
        status => format!("has ended ({})", json!(status).as_str().unwrap_or_default().replace('_', " ")),
    }
}

fn bytes_of(event: &Event) -> &[u8] {
    match event {
        Event::Stdout(chunk) | Event::Stderr(chunk) => chunk.bytes(),
        _ => &[],
    }
}

/// The start of the UTF-8 character that `index` is in, or the end of `bytes`.
fn character_start(bytes: &[u8], index: usize) -> usize {
    let is_start = |at: &usize| !matches!(bytes.get(*at), Some(0x80..0xc0));
    (index.saturating_sub(3)..=index).rev().find(is_start).unwrap_or(index).min(bytes.len())
}

fn signal_number(given: &Value) -> Result<i32> {
    let name = given.as_str().map_or_else(|| given.to_string(), str::to_ascii_uppercase);
    let by_name =
        || format!("SIG{}", name.trim_start_matches("SIG")).parse().ok().map(|it: Signal| it as i32);
    name.parse().ok().or_else(by_name).ok_or_else(|| {
        bad_request("there is no such signal")
            .with_field("signal")
            .with_hint("Give INT, TERM, KILL or the like")
    })
}

fn missing(argument: &str) -> Error {
    bad_request(format!("this action needs `{argument}`"))
}
