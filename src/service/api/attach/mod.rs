//! A command over a WebSocket, with its input, its terminal and its signals.

mod messages;
mod target;

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use messages::{ClientMessage, receive};
use serde::Serialize;
use stockade::ErrorCode;
use target::{Input, Target};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::time::timeout;

use super::auth::{Caller, TenantSandbox};
use super::events::JobEvent;
use super::websocket::{self, MAX_MESSAGE_BYTES, close_frame, ping_timer};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::ActivityGuard;

/// How much input is queued for a command that is not reading. Beyond it, the WebSocket is no longer read.
const MAX_QUEUED_INPUT: usize = 2 * MAX_MESSAGE_BYTES;
/// How long a joined process has to take what its client sent before it left.
const INPUT_GRACE: Duration = Duration::from_secs(1);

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
///
/// With `join` in place of `start`, it attaches to the background process whose id is `process`, from an optional
/// `offset`. That goes on when the client disconnects.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/attach", tag = "runs", responses(
    (status = 101, description = "The WebSocket is open")
))]
pub(super) async fn attach(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> ApiResult<Response> {
    let upgrade = websocket::bounded(upgrade)?.read_buffer_size(16 << 10);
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

/// `None` means that the client has closed, has broken the protocol or has gone.
async fn run_session(
    caller: &Caller,
    live: &ActivityGuard,
    sink: &mut SplitSink<WebSocket, Message>,
    incoming: &mut SplitStream<WebSocket>,
) -> Option<()> {
    let client_timeout = caller.service.settings.http.client_timeout.0;
    let first = timeout(client_timeout, receive(incoming)).await;
    let first = first.unwrap_or(Some(Err(Failure::invalid("type", "no start message came in time"))))?;
    let is_joining = matches!(first, Ok(ClientMessage::Join(_)));

    let input_budget = Semaphore::new(MAX_QUEUED_INPUT);
    let ((input, inputs), (control, mut controls)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let job = async {
        let started = async {
            match first? {
                ClientMessage::Start(job) => Target::start(caller, live, *job).await,
                ClientMessage::Join(join) => Target::join(caller, live, join),
                _ => Err(Failure::invalid("type", "the first message is \"start\" or \"join\"")),
            }
        };
        let started = tokio::select! {
            started = started => started,
            () = ping_until_disconnected(sink) => return None,
        };
        let (id, mut target) = match started {
            Ok(started) => started,
            Err(error) => return Some(JobEvent::Error { error }),
        };
        let mut writing = pin!(write_stdin(target.take_input(), inputs));
        let relaying = async {
            send_event(sink, &JobEvent::Start { id }).await?;
            relay(caller, &mut target, sink, &mut controls).await
        };
        let relayed = tokio::select! { relayed = relaying => relayed, () = &mut writing => None };
        if relayed.is_none() && is_joining {
            let delivering = async {
                tokio::select! { never = writing => never, _ = handle_control_messages(&target, &mut controls) => () }
            };
            let _ = timeout(INPUT_GRACE, delivering).await;
        }
        relayed?;
        Some(target.finish().await)
    };
    let reading = async {
        let failure = read_client(incoming, &input_budget, &input, &control).await;
        if is_joining {
            let everything = u32::try_from(MAX_QUEUED_INPUT).unwrap_or(u32::MAX);
            let delivered = async { (input_budget.acquire_many(everything).await, control.reserve().await) };
            let _ = timeout(INPUT_GRACE, delivered).await;
        }
        failure
    };
    let last = tokio::select! {
        last = job => last?,
        failure = reading => JobEvent::Error { error: failure? },
    };
    send_event(sink, &last).await?;
    sink.send(close_frame(close_code::NORMAL)).await.ok()?;
    // Closing with input unread would reset the connection, and could lose the result.
    timeout(client_timeout, async { while let Some(Ok(_)) = incoming.next().await {} }).await.ok()
}

/// Detects a disconnect while the job is queued, when nothing else is written.
async fn ping_until_disconnected(sink: &mut SplitSink<WebSocket, Message>) {
    let mut ping = ping_timer();
    loop {
        ping.tick().await;
        if sink.send(Message::Ping(Default::default())).await.is_err() {
            return;
        }
    }
}

/// `None` is the end of the input.
type QueuedInput<'a> = (Option<Vec<u8>>, SemaphorePermit<'a>);

/// Routes the client's messages to the input and control queues, until it disconnects or sends an oversized
/// one.
async fn read_client<'a>(
    incoming: &mut SplitStream<WebSocket>,
    input_budget: &'a Semaphore,
    input: &mpsc::UnboundedSender<QueuedInput<'a>>,
    controls: &mpsc::Sender<ApiResult<ClientMessage>>,
) -> Option<Failure> {
    let mut has_input_ended = false;
    loop {
        let bytes = match receive(incoming).await? {
            Ok(ClientMessage::Stdin(bytes)) if !has_input_ended => Some(bytes),
            Ok(ClientMessage::Eof) if has_input_ended => continue,
            Ok(ClientMessage::Eof) => None,
            Err(failure) if failure.code == ErrorCode::TooLarge => return Some(failure),
            other => {
                let _ = controls.send(other).await;
                continue;
            }
        };
        has_input_ended = bytes.is_none();
        // Wait for the control queue to empty, so that input cannot overtake a resize.
        drop(controls.reserve().await);
        // The 64 bytes bound the number of empty messages.
        let cost = u32::try_from(bytes.as_ref().map_or(0, Vec::len) + 64).ok()?;
        let _ = input.send((bytes, input_budget.acquire_many(cost).await.ok()?));
    }
}

/// It never returns.
async fn write_stdin(stdin: Input, mut inputs: mpsc::UnboundedReceiver<QueuedInput<'_>>) {
    while let Some((bytes, _permit)) = inputs.recv().await {
        let Some(bytes) = bytes else {
            stdin.close().await;
            break;
        };
        stdin.write(bytes).await;
    }
    pending().await
}

/// Sends output and handles control messages until the command ends.
async fn relay(
    caller: &Caller,
    target: &mut Target,
    sink: &mut SplitSink<WebSocket, Message>,
    controls: &mut mpsc::Receiver<ApiResult<ClientMessage>>,
) -> Option<()> {
    let mut ping = ping_timer();
    let mut rejected = None;
    loop {
        // `None` means that a ping is due.
        let job_event = match rejected.take() {
            Some(error) => Some(JobEvent::Rejected { error }),
            None => tokio::select! {
                event = target.next_event() => {
                    let Some(event) = event else { return Some(()) };
                    Some(event)
                }
                Some(message) = controls.recv() => {
                    rejected = message.and_then(|message| handle_control_message(target, message)).err();
                    continue;
                }
                _ = ping.tick() => None,
            },
        };
        let mut sending = pin!(async {
            let Some(job_event) = &job_event else {
                return sink.send(Message::Ping(Default::default())).await.ok();
            };
            caller.throttle(job_event).await;
            send_event(sink, job_event).await
        });
        // Keep handling control messages while a slow client blocks the send, since its input waits behind
        // them.
        tokio::select! {
            biased;
            sent = &mut sending => sent?,
            error = handle_control_messages(target, controls) => {
                rejected = Some(error);
                sending.await?;
            }
        }
    }
}

/// Returns the error of the first message that is rejected.
async fn handle_control_messages(
    target: &Target,
    controls: &mut mpsc::Receiver<ApiResult<ClientMessage>>,
) -> Failure {
    while let Some(message) = controls.recv().await {
        if let Err(error) = message.and_then(|message| handle_control_message(target, message)) {
            return error;
        }
    }
    pending().await
}

fn handle_control_message(target: &Target, message: ClientMessage) -> ApiResult<()> {
    match message {
        ClientMessage::Resize(size) => target.resize(size),
        ClientMessage::Signal(signal) => {
            target.signal(signal).map_err(|error| Failure::from(error).at("signal"))?
        }
        ClientMessage::Cancel => target.cancel(),
        ClientMessage::Start(_) | ClientMessage::Join(_) => {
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
