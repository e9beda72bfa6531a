//! One TCP connection to a guest's server, carried by a WebSocket.

use axum::body::Bytes;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::oneshot;
use tokio::time::timeout;
use utoipa::IntoParams;

use super::{PortGuard, connect};
use crate::service::api::auth::{Caller, TenantSandbox};
use crate::service::api::body::Query;
use crate::service::api::websocket::{self, close_frame, ping_timer};
use crate::service::failure::ApiResult;

const READ_BYTES: usize = 128 << 10;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(in crate::service::api) struct TunnelQuery {
    /// On the sandbox's loopback.
    #[param(minimum = 1, maximum = 65535, example = 8000)]
    port: u16,
}

/// Open a TCP connection to a port in the sandbox, over a WebSocket
///
/// Binary messages carry the bytes. The text message `{"type": "eof"}` says that its sender will send no more.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/tunnel", operation_id = "tunnel", tag = "ports", params(TunnelQuery),
    responses(
        (status = 101, description = "The connection is open"),
        (status = 502, description = "Nothing listens on the port", body = crate::service::failure::ErrorBody),
    )
)]
pub(in crate::service::api) async fn open(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<TunnelQuery>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> ApiResult<Response> {
    let upgrade = websocket::bounded(upgrade)?.read_buffer_size(READ_BYTES);
    let (server, guard) = connect(caller, live, query.port, None).await?;
    guard.caller.exempt_from_drain();
    Ok(upgrade.on_upgrade(async move |socket| serve(socket, server, guard).await))
}

async fn serve(socket: WebSocket, mut server: TcpStream, guard: PortGuard) {
    let (mut sink, mut incoming) = socket.split();
    let ((from_server, to_server), (upload_ended, was_delivered)) = (server.split(), oneshot::channel());
    let code = tokio::select! {
        code = upload(&mut incoming, to_server, upload_ended) => code,
        is_whole = download(from_server, &mut sink, was_delivered) => {
            is_whole.map_or(close_code::ERROR, |()| close_code::NORMAL)
        }
        () = guard.revoked() => close_code::ERROR,
    };
    // The sandbox's slot is free by the time that the client sees the Close.
    let (client_timeout, _caller) = (guard.client_timeout(), guard.caller.clone());
    drop((server, guard));
    let close = async {
        // After the client's own Close this is refused, and reading sends the reply that is queued.
        let _ = sink.send(close_frame(code)).await;
        // Closing with input unread would reset the connection, and could lose the last bytes.
        while let Some(Ok(_)) = incoming.next().await {}
    };
    let _ = timeout(client_timeout, close).await;
}

/// Returns a close code, once the client has gone or has broken the protocol. `ended` is sent at the client's `eof`,
/// and dropped if the server stops taking input before that.
async fn upload(
    incoming: &mut SplitStream<WebSocket>,
    mut server: WriteHalf<'_>,
    ended: oneshot::Sender<()>,
) -> u16 {
    let is_eof =
        |text: &str| text.len() < 64 && text.parse::<Value>().is_ok_and(|it| it == json!({"type": "eof"}));
    let (mut ended, mut has_had_eof) = (Some(ended), false);
    loop {
        match incoming.next().await {
            Some(Ok(Message::Binary(bytes))) if !has_had_eof => {
                // What the server wrote before it closed still has to reach the client.
                if server.write_all(&bytes).await.is_err() {
                    ended = None;
                }
            }
            Some(Ok(Message::Text(text))) if is_eof(&text) => {
                has_had_eof = true;
                let _ = (server.shutdown().await, ended.take().map(|ended| ended.send(())));
            }
            Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
            _ => return close_code::PROTOCOL,
        }
    }
}

/// Returns once both directions have ended. `None` means that one was cut short.
async fn download(
    mut server: ReadHalf<'_>,
    sink: &mut SplitSink<WebSocket, Message>,
    mut upload_ended: oneshot::Receiver<()>,
) -> Option<()> {
    let (mut buffer, mut ping, mut has_had_eof) = (vec![0; READ_BYTES], ping_timer(), false);
    loop {
        let message = tokio::select! {
            read = server.read(&mut buffer), if !has_had_eof => match read.ok()? {
                0 => {
                    has_had_eof = true;
                    Message::text(json!({"type": "eof"}).to_string())
                }
                length => Message::Binary(Bytes::copy_from_slice(&buffer[..length])),
            },
            ended = &mut upload_ended, if has_had_eof => return ended.ok(),
            _ = ping.tick() => Message::Ping(Bytes::new()),
        };
        sink.send(message).await.ok()?;
    }
}
