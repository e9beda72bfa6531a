//! A command over a WebSocket, with its input, its terminal and its signals.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use stockade::{ChildStdin, ErrorCode};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::time::timeout;

use super::auth::{Caller, TenantSandbox};
use super::body::{self, Object};
use super::events::JobEvent;
use super::job::{Encoding, Job};
use super::prepared_job::RunningJob;
use super::run;
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::ActivityGuard;

/// The largest message. Larger sources and input go in as files, or as several messages.
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// How much input is queued for a command that is not reading. Beyond it, the WebSocket is no longer read.
const MAX_QUEUED_INPUT: usize = 2 * MAX_MESSAGE_BYTES;
/// While the WebSocket is not being read, only a failed write reveals that the client has disconnected.
const PING_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TerminalSize {
    rows: u16,
    columns: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StdinFields {
    data: String,
    encoding: Option<Encoding>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SignalFields {
    signal: i32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoFields {}

enum ClientMessage {
    Start(Box<Job>),
    Stdin(Vec<u8>),
    Eof,
    Resize(TerminalSize),
    Signal(i32),
    Cancel,
}

#[derive(Serialize)]
struct TaggedEvent<'a> {
    r#type: &'static str,
    #[serde(flatten)]
    job_event: &'a JobEvent,
}

/// Run a command over a WebSocket
///
/// The client sends `start`, with the fields of a job and an optional `terminal`, and then any of `stdin`, `eof`,
/// `resize`, `signal` and `cancel`. It gets `start`, `stdout` and `stderr`, then `result` or `error`. Each is a JSON
/// object with a `type`, and a binary message is input. A client that disconnects cancels the command.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/attach", tag = "runs", responses(
    (status = 101, description = "The WebSocket is open")
))]
pub(super) async fn attach(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> ApiResult<Response> {
    let upgrade = upgrade
        .map_err(|cause| Failure::invalid("Upgrade", format!("this route is a WebSocket: {cause}")))?;
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .read_buffer_size(16 << 10);
    Ok(upgrade.on_upgrade(async move |socket| caller.scope.run(serve(&caller, &live, socket)).await))
}

async fn serve(caller: &Caller, live: &ActivityGuard, socket: WebSocket) {
    let (mut sink, mut incoming) = socket.split();
    if run_session(caller, live, &mut sink, &mut incoming).await.is_none()
        && let Ok(mut socket) = sink.reunite(incoming)
    {
        let close = async {
            // After the client's own Close this is refused, and the flush sends the reply that is queued.
            let _ = socket.send(close_frame(close_code::PROTOCOL)).await;
            socket.flush().await
        };
        let _ = timeout(caller.service.settings.http.client_timeout.0, close).await;
    }
}

fn close_frame(code: u16) -> Message {
    Message::Close(Some(CloseFrame { code, reason: "".into() }))
}

/// `None` means that the client has closed, has broken the protocol or has gone.
async fn run_session(
    caller: &Caller,
    live: &ActivityGuard,
    sink: &mut SplitSink<WebSocket, Message>,
    incoming: &mut SplitStream<WebSocket>,
) -> Option<()> {
    let client_timeout = caller.service.settings.http.client_timeout.0;
    let first = timeout(client_timeout, receive(incoming)).await;
    let prepared = first.unwrap_or(Some(Err(Failure::invalid("type", "no start message came in time"))))?;
    let prepared = prepared.and_then(|message| match message {
        ClientMessage::Start(job) => run::prepare(caller, "attach", Some(live), *job),
        _ => Err(Failure::invalid("type", "the first message is \"start\"")),
    });

    let input_budget = Semaphore::new(MAX_QUEUED_INPUT);
    let ((input, inputs), (control, mut controls)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let job = async {
        let started = async {
            let (job, encoding) = prepared?;
            Ok((job.id().to_owned(), encoding, job.spawn().await?))
        };
        let started = tokio::select! {
            started = started => started,
            () = ping_until_disconnected(sink) => return None,
        };
        match started {
            Ok((id, encoding, mut running)) => {
                send_event(sink, &JobEvent::Start { id }).await?;
                let stdin = running.child.stdin.take();
                tokio::select! {
                    relayed = relay(&mut running, sink, &mut controls, encoding) => relayed?,
                    never = write_stdin(stdin, inputs) => never,
                }
                Some(JobEvent::from_result(running.finish().await, encoding))
            }
            Err(error) => Some(JobEvent::Error { error }),
        }
    };
    let last = tokio::select! {
        last = job => last?,
        failure = read_client(incoming, &input_budget, input, control) => JobEvent::Error { error: failure? },
    };
    send_event(sink, &last).await?;
    sink.send(close_frame(close_code::NORMAL)).await.ok()?;
    // Closing with input unread would reset the connection, and could lose the result.
    timeout(client_timeout, async { while let Some(Ok(_)) = incoming.next().await {} }).await.ok()
}

/// Detects a disconnect while the job is queued, when nothing else is written.
async fn ping_until_disconnected(sink: &mut SplitSink<WebSocket, Message>) {
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        if sink.send(Message::Ping(Default::default())).await.is_err() {
            return;
        }
    }
}

type QueuedInput<'a> = (Vec<u8>, SemaphorePermit<'a>);

/// Routes the client's messages to the input and control queues, until it disconnects or sends an oversized
/// one.
async fn read_client<'a>(
    incoming: &mut SplitStream<WebSocket>,
    input_budget: &'a Semaphore,
    input: mpsc::UnboundedSender<QueuedInput<'a>>,
    controls: mpsc::Sender<ApiResult<ClientMessage>>,
) -> Option<Failure> {
    let mut input = Some(input);
    loop {
        match (receive(incoming).await?, &input) {
            (Ok(ClientMessage::Stdin(bytes)), Some(input)) => {
                // Wait for the control queue to empty, so that input cannot overtake a resize.
                drop(controls.reserve().await);
                // The 64 bytes bound the number of empty messages.
                let permit = input_budget.acquire_many(u32::try_from(bytes.len() + 64).ok()?).await.ok()?;
                let _ = input.send((bytes, permit));
            }
            (Ok(ClientMessage::Eof), _) => input = None,
            (Err(failure), _) if failure.code == ErrorCode::TooLarge => return Some(failure),
            (other, _) => drop(controls.send(other).await),
        }
    }
}

async fn write_stdin(stdin: Option<ChildStdin>, mut inputs: mpsc::UnboundedReceiver<QueuedInput<'_>>) {
    while let Some((bytes, _permit)) = inputs.recv().await {
        if let Some(stdin) = &stdin {
            // A command need not read its input.
            let _ = stdin.write(bytes).await;
        }
    }
    drop(stdin);
    pending().await
}

/// Sends output and handles control messages until the command ends.
async fn relay(
    running: &mut RunningJob,
    sink: &mut SplitSink<WebSocket, Message>,
    controls: &mut mpsc::Receiver<ApiResult<ClientMessage>>,
    encoding: Encoding,
) -> Option<()> {
    let mut ping = tokio::time::interval_at(tokio::time::Instant::now() + PING_INTERVAL, PING_INTERVAL);
    let mut rejected = None;
    loop {
        // `None` means that a ping is due.
        let job_event = match rejected.take() {
            Some(error) => Some(JobEvent::Rejected { error }),
            None => tokio::select! {
                event = running.child.next_event() => {
                    let Some(event) = event else { return Some(()) };
                    let Some(job_event) = JobEvent::from_event(&event, encoding) else { continue };
                    Some(job_event)
                }
                Some(message) = controls.recv() => {
                    rejected = message.and_then(|message| handle_control_message(running, message)).err();
                    continue;
                }
                _ = ping.tick() => None,
            },
        };
        let mut sending = pin!(async {
            let Some(job_event) = &job_event else {
                return sink.send(Message::Ping(Default::default())).await.ok();
            };
            running.caller().throttle(job_event).await;
            send_event(sink, job_event).await
        });
        // Keep handling control messages while a slow client blocks the send, since its input waits behind
        // them.
        tokio::select! {
            biased;
            sent = &mut sending => sent?,
            error = handle_control_messages(running, controls) => {
                rejected = Some(error);
                sending.await?;
            }
        }
    }
}

/// Returns the error of the first message that is rejected.
async fn handle_control_messages(
    running: &RunningJob,
    controls: &mut mpsc::Receiver<ApiResult<ClientMessage>>,
) -> Failure {
    while let Some(message) = controls.recv().await {
        if let Err(error) = message.and_then(|message| handle_control_message(running, message)) {
            return error;
        }
    }
    pending().await
}

fn handle_control_message(running: &RunningJob, message: ClientMessage) -> ApiResult<()> {
    match message {
        ClientMessage::Resize(size) => running.child.resize(size.rows, size.columns),
        ClientMessage::Signal(signal) => {
            running.child.signal(signal).map_err(|error| Failure::from(error).at("signal"))?
        }
        ClientMessage::Cancel => running.child.cancel(),
        ClientMessage::Start(_) => {
            return Err(Failure::invalid("type", "a WebSocket runs one command").with_hint("Open another"));
        }
        ClientMessage::Stdin(_) | ClientMessage::Eof => {
            return Err(Failure::invalid("type", "the input has ended"));
        }
    }
    Ok(())
}

async fn send_event(sink: &mut SplitSink<WebSocket, Message>, job_event: &JobEvent) -> Option<()> {
    let tagged = TaggedEvent { r#type: job_event.name(), job_event };
    let text = super::offload::if_large(job_event.size(), || serde_json::to_string(&tagged)).ok()?;
    sink.send(Message::text(text)).await.ok()
}

async fn receive(incoming: &mut SplitStream<WebSocket>) -> Option<ApiResult<ClientMessage>> {
    loop {
        return Some(match incoming.next().await? {
            Ok(Message::Text(text)) => parse(text.as_bytes()),
            Ok(Message::Binary(bytes)) => Ok(ClientMessage::Stdin(bytes.into())),
            Ok(Message::Ping(_) | Message::Pong(_)) => continue,
            // axum does not export this error's type, so only its text can be matched.
            Err(cause) if cause.to_string().contains("Message too long") => {
                Err(Failure::new(ErrorCode::TooLarge, "a message has at most 1 MiB")
                    .with_hint("Send input in pieces"))
            }
            Ok(Message::Close(_)) | Err(_) => return None,
        });
    }
}

fn parse(text: &[u8]) -> ApiResult<ClientMessage> {
    fn read<T: serde::de::DeserializeOwned>(fields: Map<String, Value>) -> ApiResult<T> {
        body::read(Value::Object(fields), "message")
    }
    let mut fields: Map<String, Value> = body::parse(text)?;
    match fields.remove("type").as_ref().and_then(Value::as_str) {
        Some("start") => {
            #[derive(Deserialize)]
            struct Extra {
                terminal: Option<Object<TerminalSize>>,
            }
            let Extra { terminal } = read(fields.remove_entry("terminal").into_iter().collect())?;
            let terminal = terminal.map(|Object(size)| (size.rows, size.columns));
            Ok(ClientMessage::Start(Box::new(Job { terminal, ..read(fields)? })))
        }
        Some("stdin") => read(fields)
            .and_then(|input: StdinFields| input.encoding.unwrap_or_default().decode(input.data, "data"))
            .map(ClientMessage::Stdin),
        Some("eof") => read(fields).map(|NoFields {}| ClientMessage::Eof),
        Some("resize") => read(fields).map(ClientMessage::Resize),
        Some("signal") => read(fields).map(|SignalFields { signal }| ClientMessage::Signal(signal)),
        Some("cancel") => read(fields).map(|NoFields {}| ClientMessage::Cancel),
        _ => Err(Failure::invalid("type", "write start, stdin, eof, resize, signal or cancel")),
    }
}
