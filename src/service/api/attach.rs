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

use super::body::{self, Object};
use super::events::Notice;
use super::gate::{Caller, Own};
use super::job::{Encoding, Job};
use super::plan::Running;
use super::run;
use crate::service::failure::{Failure, Reply};
use crate::service::live::Use;

/// The largest message. Larger sources and input go in as files, or as several messages.
const MAX_MESSAGE: usize = 1 << 20;
/// Input that may wait for a command that is not reading, before the client's later messages wait too.
const BACKLOG: usize = 2 * MAX_MESSAGE;
/// While input is backed up, only a write can tell that the client has gone.
const PING: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Size {
    rows: u16,
    columns: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    data: String,
    encoding: Option<Encoding>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Signal {
    signal: i32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Nothing {}

enum Order {
    Start(Box<Job>),
    Stdin(Vec<u8>),
    Eof,
    Resize(Size),
    Signal(i32),
    Cancel,
}

#[derive(Serialize)]
struct Tagged<'a> {
    r#type: &'static str,
    #[serde(flatten)]
    notice: &'a Notice,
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
    Own(live): Own,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Reply<Response> {
    let upgrade = upgrade
        .map_err(|cause| Failure::invalid("Upgrade", format!("this route is a WebSocket: {cause}")))?;
    let upgrade =
        upgrade.max_message_size(MAX_MESSAGE).max_frame_size(MAX_MESSAGE).read_buffer_size(16 << 10);
    Ok(upgrade.on_upgrade(async move |socket| serve(&caller, &live, socket).await))
}

async fn serve(caller: &Caller, live: &Use, socket: WebSocket) {
    let (mut sink, mut source) = socket.split();
    if converse(caller, live, &mut sink, &mut source).await.is_none()
        && let Ok(mut socket) = sink.reunite(source)
    {
        let close = async {
            // After the client's own Close this is refused, and the flush sends the reply that is queued.
            let _ = socket.send(closing(close_code::PROTOCOL)).await;
            socket.flush().await
        };
        let _ = timeout(caller.service.settings.http.client_timeout.0, close).await;
    }
}

fn closing(code: u16) -> Message {
    Message::Close(Some(CloseFrame { code, reason: "".into() }))
}

/// `None` means that the client has closed, has broken the protocol or has gone.
async fn converse(
    caller: &Caller,
    live: &Use,
    sink: &mut SplitSink<WebSocket, Message>,
    source: &mut SplitStream<WebSocket>,
) -> Option<()> {
    let patience = caller.service.settings.http.client_timeout.0;
    let first = timeout(patience, hear(source)).await;
    let planned = first.unwrap_or(Some(Err(Failure::invalid("type", "no start message came in time"))))?;
    let planned = planned.and_then(|order| match order {
        Order::Start(job) => run::plan(caller, "attach", Some(live), *job),
        _ => Err(Failure::invalid("type", "the first message is \"start\"")),
    });

    let room = Semaphore::new(BACKLOG);
    let ((input, inputs), (order, mut orders)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let job = async {
        let started = async {
            let (plan, encoding) = planned?;
            Ok((plan.id().to_owned(), encoding, plan.spawn().await?))
        };
        let started = tokio::select! {
            started = started => started,
            () = until_gone(sink) => return None,
        };
        match started {
            Ok((id, encoding, mut running)) => {
                tell(sink, &Notice::Start { id }).await?;
                let stdin = running.child.stdin.take();
                tokio::select! {
                    relayed = relay(&mut running, sink, &mut orders, encoding) => relayed?,
                    never = feed(stdin, inputs) => never,
                }
                Some(Notice::last(running.finish().await, encoding))
            }
            Err(error) => Some(Notice::Error { error }),
        }
    };
    let last = tokio::select! {
        last = job => last?,
        failure = listen(source, &room, input, order) => Notice::Error { error: failure? },
    };
    tell(sink, &last).await?;
    sink.send(closing(close_code::NORMAL)).await.ok()?;
    // Closing with input unread would reset the connection, and could lose the result.
    timeout(patience, async { while let Some(Ok(_)) = source.next().await {} }).await.ok()
}

/// For a job that waits in the queue, where nothing else is written.
async fn until_gone(sink: &mut SplitSink<WebSocket, Message>) {
    loop {
        tokio::time::sleep(PING).await;
        if sink.send(Message::Ping(Default::default())).await.is_err() {
            return;
        }
    }
}

type Piece<'a> = (Vec<u8>, SemaphorePermit<'a>);

/// Sorts the client's messages until it has gone, or has sent one that is too long to skip.
async fn listen<'a>(
    source: &mut SplitStream<WebSocket>,
    room: &'a Semaphore,
    input: mpsc::UnboundedSender<Piece<'a>>,
    orders: mpsc::Sender<Reply<Order>>,
) -> Option<Failure> {
    let mut input = Some(input);
    loop {
        match (hear(source).await?, &input) {
            (Ok(Order::Stdin(bytes)), Some(input)) => {
                // Input must not overtake a resize, and there is room once that has been carried out.
                drop(orders.reserve().await);
                // Even an empty piece takes room in the queue.
                let permit = room.acquire_many(u32::try_from(bytes.len() + 64).ok()?).await.ok()?;
                let _ = input.send((bytes, permit));
            }
            (Ok(Order::Eof), _) => input = None,
            (Err(failure), _) if failure.code == ErrorCode::TooLarge => return Some(failure),
            (other, _) => drop(orders.send(other).await),
        }
    }
}

async fn feed(stdin: Option<ChildStdin>, mut inputs: mpsc::UnboundedReceiver<Piece<'_>>) {
    while let Some((bytes, _permit)) = inputs.recv().await {
        if let Some(stdin) = &stdin {
            // A command need not read its input.
            let _ = stdin.write(bytes).await;
        }
    }
    drop(stdin);
    pending().await
}

/// Passes output out and orders in, until the command has ended.
async fn relay(
    running: &mut Running,
    sink: &mut SplitSink<WebSocket, Message>,
    orders: &mut mpsc::Receiver<Reply<Order>>,
    encoding: Encoding,
) -> Option<()> {
    let mut ping = tokio::time::interval_at(tokio::time::Instant::now() + PING, PING);
    let mut rejected = None;
    loop {
        // With no notice, a ping is due.
        let notice = match rejected.take() {
            Some(error) => Some(Notice::Rejected { error }),
            None => tokio::select! {
                event = running.child.next_event() => {
                    let Some(event) = event else { return Some(()) };
                    let Some(notice) = Notice::of(&event, encoding) else { continue };
                    Some(notice)
                }
                Some(order) = orders.recv() => {
                    rejected = order.and_then(|order| obey(running, order)).err();
                    continue;
                }
                _ = ping.tick() => None,
            },
        };
        let mut sending = pin!(async {
            let Some(notice) = &notice else {
                return sink.send(Message::Ping(Default::default())).await.ok();
            };
            running.caller().pace(notice).await;
            tell(sink, notice).await
        });
        // A client that is behind with the output can still give orders, and the input after them.
        tokio::select! {
            biased;
            sent = &mut sending => sent?,
            error = obey_all(running, orders) => {
                rejected = Some(error);
                sending.await?;
            }
        }
    }
}

/// Returns at the first that is rejected.
async fn obey_all(running: &Running, orders: &mut mpsc::Receiver<Reply<Order>>) -> Failure {
    while let Some(order) = orders.recv().await {
        if let Err(error) = order.and_then(|order| obey(running, order)) {
            return error;
        }
    }
    pending().await
}

fn obey(running: &Running, order: Order) -> Reply<()> {
    match order {
        Order::Resize(size) => running.child.resize(size.rows, size.columns),
        Order::Signal(signal) => {
            running.child.signal(signal).map_err(|error| Failure::from(error).at("signal"))?
        }
        Order::Cancel => running.child.cancel(),
        Order::Start(_) => {
            return Err(Failure::invalid("type", "a WebSocket runs one command. Open another"));
        }
        Order::Stdin(_) | Order::Eof => return Err(Failure::invalid("type", "the input has ended")),
    }
    Ok(())
}

async fn tell(sink: &mut SplitSink<WebSocket, Message>, notice: &Notice) -> Option<()> {
    let tagged = Tagged { r#type: notice.name(), notice };
    let text = super::heavy::aside(notice.size(), || serde_json::to_string(&tagged)).ok()?;
    sink.send(Message::text(text)).await.ok()
}

async fn hear(source: &mut SplitStream<WebSocket>) -> Option<Reply<Order>> {
    loop {
        return Some(match source.next().await? {
            Ok(Message::Text(text)) => parse(text.as_bytes()),
            Ok(Message::Binary(bytes)) => Ok(Order::Stdin(bytes.into())),
            Ok(Message::Ping(_) | Message::Pong(_)) => continue,
            // axum keeps the type of this error to itself.
            Err(cause) if cause.to_string().contains("Message too long") => {
                Err(Failure::new(ErrorCode::TooLarge, "a message has at most 1 MiB. Send input in pieces"))
            }
            Ok(Message::Close(_)) | Err(_) => return None,
        });
    }
}

fn parse(text: &[u8]) -> Reply<Order> {
    fn read<T: serde::de::DeserializeOwned>(fields: Map<String, Value>) -> Reply<T> {
        body::read(Value::Object(fields), "message")
    }
    let mut fields: Map<String, Value> = body::parse(text)?;
    match fields.remove("type").as_ref().and_then(Value::as_str) {
        Some("start") => {
            #[derive(Deserialize)]
            struct Extra {
                terminal: Option<Object<Size>>,
            }
            let Extra { terminal } = read(fields.remove_entry("terminal").into_iter().collect())?;
            let terminal = terminal.map(|Object(size)| (size.rows, size.columns));
            Ok(Order::Start(Box::new(Job { terminal, ..read(fields)? })))
        }
        Some("stdin") => read(fields)
            .and_then(|input: Input| input.encoding.unwrap_or_default().decode(input.data, "data"))
            .map(Order::Stdin),
        Some("eof") => read(fields).map(|Nothing {}| Order::Eof),
        Some("resize") => read(fields).map(Order::Resize),
        Some("signal") => read(fields).map(|Signal { signal }| Order::Signal(signal)),
        Some("cancel") => read(fields).map(|Nothing {}| Order::Cancel),
        _ => Err(Failure::invalid("type", "write start, stdin, eof, resize, signal or cancel")),
    }
}
