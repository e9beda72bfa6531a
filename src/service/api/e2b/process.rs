//! `process.Process`: each of E2B's commands and terminals is a background process.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stockade::{BackgroundProcess, ErrorCode, Event, ExecOutput, Stage, Status, Subscription};

use super::connect::{self, MESSAGE_COST, Message};
use super::envelope::Envelopes;
use super::guest::{Guest, Running};
use crate::service::api::auth::Caller;
use crate::service::api::job::{Encoding, Job, TerminalSize};
use crate::service::api::processes::TenantProcess;
use crate::service::api::{body, run};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::{ActivityGuard, LiveSandbox, no_such_sandbox};
use crate::service::lock;
use crate::service::reservation::PROCESS_ROUTE;

/// Of a longer command, `List` shows only the start.
const MAX_KEPT_CONFIG: usize = 16 << 10;
const MAX_TAG: usize = 256;
/// How long a kill waits for the end, which a subscriber that has stopped reading can hold back.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The running processes that these routes started.
#[derive(Default)]
pub(super) struct Processes(Mutex<Vec<Started>>);

#[derive(Clone)]
struct Started {
    process: BackgroundProcess,
    /// As `List` shows it.
    config: std::sync::Arc<Value>,
    tag: Option<String>,
    has_terminal: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

#[derive(Deserialize)]
pub(super) struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
struct Input {
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

/// The message of each call on one process.
#[derive(Deserialize)]
pub(super) struct Call {
    process: Selector,
    pty: Option<Terminal>,
    input: Option<Input>,
    signal: Option<Value>,
}

/// One message of `StreamInput`. A keep-alive has neither field.
#[derive(Deserialize)]
struct InputEvent {
    start: Option<Call>,
    data: Option<InputData>,
}

#[derive(Deserialize)]
struct InputData {
    #[serde(default)]
    input: Input,
}

impl Processes {
    fn running(&self) -> std::sync::MutexGuard<'_, Vec<Started>> {
        let mut all = lock(&self.0);
        all.retain(|started| started.process.is_running());
        all
    }

    fn find(&self, Selector { pid, tag }: &Selector) -> ApiResult<Started> {
        let is_it = |it: &&Started| *pid == Some(it.process.pid()) || tag.is_some() && *tag == it.tag;
        let found = self.running().iter().find(is_it).cloned();
        found.ok_or_else(|| Failure::new(ErrorCode::NotFound, "no running command has this pid or tag"))
    }
}

/// The process is killed at the call's deadline. Under a policy that keeps no background work, it is the policy's timeout
/// if that is sooner.
fn timeout(live: &LiveSandbox, headers: &HeaderMap) -> ApiResult<Option<Duration>> {
    let Some(asked) = headers.get("connect-timeout-ms") else { return Ok(None) };
    let asked =
        asked.to_str().ok().and_then(|text| text.parse().ok()).filter(|ms| (1..10_000_000_000).contains(ms));
    let asked =
        asked.ok_or_else(|| Failure::invalid("Connect-Timeout-Ms", "write a number of 1 to 10 digits"))?;
    let (asked, policy) = (Duration::from_millis(asked), &live.policy.policy);
    let most = policy.limits_of(Stage::Run).timeout.filter(|_| !policy.keeps_background());
    Ok(Some(most.map_or(asked, |most| most.min(asked))))
}

pub(super) async fn start(
    guest: Guest,
    headers: HeaderMap,
    Message(asked): Message<Start>,
) -> ApiResult<Response> {
    let Start { process: config, pty, tag, stdin } = asked;
    if tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG) {
        return Err(Failure::invalid("tag", format!("it has at most {MAX_TAG} bytes")));
    }
    let shown = Some(json!(config)).filter(|shown| shown.to_string().len() <= MAX_KEPT_CONFIG);
    let (has_terminal, cwd) = (pty.is_some(), guest.locate(config.cwd.unwrap_or_default()));
    let job = Job {
        command: Some([config.cmd].into_iter().chain(config.args).collect()),
        env: Some(config.envs),
        cwd: Some(cwd.to_string_lossy().into()),
        user: guest.user,
        stdin: (stdin == Some(false) && !has_terminal).then(String::new),
        terminal: pty.map(|Terminal { size }| TerminalSize { rows: size.rows, columns: size.cols }),
        ..Job::default()
    };
    let Guest { caller, live, .. } = guest;
    let timeout = timeout(&live, &headers)?;
    caller.count_as_port_connection()?;
    let (job, _) = run::prepare(&caller, PROCESS_ROUTE, Some(&live), job)?;
    let id_header = job.id_header();
    let (process, output) = job.start(timeout).await?;
    let config = shown.unwrap_or_else(|| json!({"cmd": process.command()})).into();
    let started = Started { process, config, tag, has_terminal };
    live.e2b.processes.running().push(started.clone());
    // A drain waits for any other command, since nothing says whether its client is waiting too.
    if has_terminal {
        caller.exempt_from_drain();
    }
    Ok((id_header, follow(caller, live, started, output)).into_response())
}

pub(super) async fn connect(
    caller: Caller,
    Running(live): Running,
    Message(call): Message<Call>,
) -> ApiResult<Response> {
    let started = live.e2b.processes.find(&call.process)?;
    caller.count_as_port_connection()?;
    caller.exempt_from_drain();
    let output = started.process.subscribe();
    Ok(follow(caller, live, started, output))
}

fn follow(caller: Caller, live: ActivityGuard, started: Started, output: Subscription) -> Response {
    let Started { process, has_terminal, .. } = started;
    let data = move |stream, bytes: &[u8]| json!({"data": {if has_terminal { "pty" } else { stream }: BASE64_STANDARD.encode(bytes)}});
    let start = json!({"start": {"pid": process.pid()}});
    let output = stream::unfold(output, async |mut output| Some((output.next_event().await?, output)));
    let output = output.filter_map(move |event| {
        std::future::ready(match event {
            Event::Stdout(chunk) => Some(Ok(data("stdout", chunk.bytes()))),
            Event::Stderr(chunk) => Some(Ok(data("stderr", chunk.bytes()))),
            _ => None,
        })
    });
    let requests = caller.service.requests.clone();
    let end = async move {
        let found = TenantProcess { live, process };
        let out = match found.result().await {
            result if !found.live.sandbox.is_stopped() => result,
            _ if requests.is_closed() && !found.live.is_removed() => Err(Failure::draining()),
            _ => Err(no_such_sandbox()),
        };
        // Otherwise a command that ends in `&` would seem to have left its server running.
        let killed = out.iter().flat_map(|out| &out.notes).find(|note| note.key == Some("background"));
        let killed = killed.map(|note| Ok(data("stderr", format!("stockade: {}\n", note.text).as_bytes())));
        stream::iter(killed.into_iter().chain([out.and_then(|out| end_event(&out))]))
    };
    let events = stream::iter([Ok(start)]).chain(output).chain(stream::once(end).flatten());
    let keepalive = json!({"event": {"keepalive": {}}});
    connect::respond(caller, &keepalive, events.map(|event| event.map(|event| json!({"event": event}))))
}

/// As in E2B, a process that a signal ended has the exit code -1.
fn end_event(out: &ExecOutput) -> ApiResult<Value> {
    let (code, status) = match out.signal {
        Some(signal) => (-1, format!("signal {signal}")),
        None => (out.exit_code, format!("exit status {}", out.exit_code)),
    };
    let notes = out.notes.iter().map(|note| note.text.as_str());
    let error = Vec::from_iter([status.as_str()].into_iter().chain(notes)).join(". ");
    if out.status == Status::TimedOut {
        return Err(Failure::new(ErrorCode::InvalidRequest, error).with_status(StatusCode::GATEWAY_TIMEOUT));
    }
    let error = (code != 0).then_some(&error);
    Ok(json!({"end": {"exitCode": code, "exited": out.signal.is_none(), "status": status, "error": error}}))
}

pub(super) async fn list(Running(live): Running, _: Message<serde_json::Map<String, Value>>) -> Json<Value> {
    let describe = |it: &Started| json!({"pid": it.process.pid(), "tag": it.tag, "config": *it.config});
    Json(json!({"processes": Vec::from_iter(live.e2b.processes.running().iter().map(describe))}))
}

pub(super) async fn update(Running(live): Running, Message(call): Message<Call>) -> ApiResult<Json<Value>> {
    let process = live.e2b.processes.find(&call.process)?.process;
    call.pty.iter().for_each(|Terminal { size }| process.resize(size.rows, size.cols));
    Ok(Json(json!({})))
}

async fn write(live: &LiveSandbox, process: &BackgroundProcess, input: Input) -> ApiResult<()> {
    let bytes = Encoding::Base64.decode(input.stdin.unwrap_or_default(), "input")?;
    process.write(bytes).await.map_err(|error| {
        live.to_failure(error, |error| match error.code() {
            ErrorCode::NotFound => error.into(),
            _ => Failure::from(error).with_hint("Start the command with stdin, and send before closing it"),
        })
    })
}

pub(super) async fn send_input(
    caller: Caller,
    Running(live): Running,
    Message(call): Message<Call>,
) -> ApiResult<Json<Value>> {
    let process = live.e2b.processes.find(&call.process)?.process;
    caller.exempt_from_drain();
    write(&live, &process, call.input.unwrap_or_default()).await.map(|()| Json(json!({})))
}

/// Its body has no minimum rate, since a person may be typing it.
pub(super) async fn stream_input(
    caller: Caller,
    Running(live): Running,
    mut body: Body,
) -> ApiResult<Response> {
    caller.count_as_port_connection()?;
    caller.exempt_from_drain();
    let (mut envelopes, mut process, mut reserved) = (Envelopes::default(), None, 0);
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame.transpose().map_err(|_| body::cut_short())?,
            () = live.stopped() => return Err(no_such_sandbox()),
        };
        let Some(frame) = frame else { break };
        envelopes.push(&frame.into_data().unwrap_or_default());
        if envelopes.pending() > reserved {
            caller.reserve_body_bytes((envelopes.pending() - reserved) as u64)?;
            reserved = envelopes.pending();
        }
        while let Some(message) = envelopes.next_message().map_err(connect::bad_frame)? {
            caller.throttle_bytes(MESSAGE_COST + message.len()).await;
            let InputEvent { start, data } = body::parse(message)?;
            if let Some(call) = start {
                process = Some(live.e2b.processes.find(&call.process)?.process);
            }
            if let Some(InputData { input }) = data {
                let process = process.as_ref().ok_or_else(|| connect::bad_frame("data came before start"))?;
                write(&live, process, input).await?;
            }
        }
    }
    if envelopes.pending() > 0 {
        return Err(body::cut_short());
    }
    let answer = [connect::message(&json!({})), connect::end(None)].concat();
    Ok(([(header::CONTENT_TYPE, connect::STREAM_TYPE)], answer).into_response())
}

/// After SIGKILL it answers once the process is gone.
pub(super) async fn send_signal(
    Running(live): Running,
    Message(call): Message<Call>,
) -> ApiResult<Json<Value>> {
    let asked = call.signal.unwrap_or_default();
    let signals = [("SIGNAL_SIGTERM", libc::SIGTERM), ("SIGNAL_SIGKILL", libc::SIGKILL)];
    let (_, signal) = signals
        .into_iter()
        .find(|(name, number)| asked == *name || asked == *number)
        .ok_or_else(|| Failure::invalid("signal", "write SIGNAL_SIGTERM or SIGNAL_SIGKILL"))?;
    let process = live.e2b.processes.find(&call.process)?.process;
    process.signal(signal)?;
    if signal == libc::SIGKILL {
        let _ = tokio::time::timeout(KILL_TIMEOUT, TenantProcess { live, process }.result()).await;
    }
    Ok(Json(json!({})))
}

pub(super) async fn close_stdin(
    caller: Caller,
    Running(live): Running,
    Message(call): Message<Call>,
) -> ApiResult<Json<Value>> {
    let process = live.e2b.processes.find(&call.process)?.process;
    caller.exempt_from_drain();
    process.close_stdin().await;
    Ok(Json(json!({})))
}
