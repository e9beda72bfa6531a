//! Passes one HTTP request to a guest's server, on a connection of its own, and streams the answer back.

use std::io;
use std::pin::pin;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode, Version};
use axum::response::Response;
use futures_util::future::{Either, select};
use futures_util::stream;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use stockade::ErrorCode;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::headers::{self, Entrance};
use super::{PortGuard, connect};
use crate::service::api::auth::Caller;
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::ActivityGuard;

/// For each direction. It is also the most that the head of an answer can have.
const BUFFER_BYTES: usize = 128 << 10;

pub(super) async fn pass(
    caller: Caller,
    live: ActivityGuard,
    port: u16,
    path: &str,
    entrance: Entrance,
    mut request: Request,
) -> ApiResult<Response> {
    // Its success would turn the connection into a tunnel.
    if request.method() == Method::CONNECT {
        return Err(Failure::invalid("method", "CONNECT is not passed on").with_hint("Use a tunnel"));
    }
    let client_upgrade = headers::is_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
    let (mut head, body) = request.into_parts();
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    head.uri = format!("{path}{query}").parse().map_err(|_| Failure::invalid("path", "it is not a path"))?;
    head.version = Version::HTTP_11;
    head.extensions.clear();
    entrance.rewrite_request(&mut head.headers, port, &caller.service);

    let (stream, guard) = connect(caller, live, port, entrance.expires()).await?;
    let exchange = async {
        let mut builder = http1::Builder::new();
        let (mut sender, connection) =
            builder.max_buf_size(BUFFER_BYTES).handshake(TokioIo::new(stream)).await?;
        let driver = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        hyper::Result::Ok((sender.send_request(Request::from_parts(head, body)).await?, driver))
    };
    let (mut answer, driver) = tokio::select! {
        exchanged = exchange => exchanged.map_err(|cause| bad_gateway(port, cause))?,
        () = guard.revoked() => return Err(bad_gateway(port, "its sandbox stopped, or its address expired")),
    };
    // The answer may never end.
    guard.caller.exempt_from_drain();

    let (status, mut answer_headers) = (answer.status(), std::mem::take(answer.headers_mut()));
    let is_upgrade = status == StatusCode::SWITCHING_PROTOCOLS;
    entrance.rewrite_answer(&mut answer_headers, port, is_upgrade);
    let body = if is_upgrade {
        let client = client_upgrade.ok_or_else(|| bad_gateway(port, "it switched protocols unasked"))?;
        let server = hyper::upgrade::on(&mut answer);
        tokio::spawn(async move {
            let _driver = driver;
            tokio::select! { _ = relay(client, server, &guard) => (), () = guard.revoked() => () }
        });
        Body::empty()
    } else {
        Body::from_stream(stream::try_unfold((answer.into_body(), guard, driver), async |mut state| {
            io::Result::Ok(next_chunk(&mut state.0, &state.1).await?.map(|chunk| (chunk, state)))
        }))
    };
    // A new response, so that the guest's reason phrase and version stay behind.
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, answer_headers);
    Ok(response)
}

fn bad_gateway(port: u16, cause: impl std::fmt::Display) -> Failure {
    Failure::new(ErrorCode::Unavailable, format!("the server on port {port} gave no HTTP answer: {cause}"))
        .with_hint("Read its output. For another protocol, use a tunnel")
        .with_status(StatusCode::BAD_GATEWAY)
}

async fn next_chunk(body: &mut Incoming, guard: &PortGuard) -> io::Result<Option<Bytes>> {
    // A client that has gone looks like one that has half-closed, and nothing can be written to tell them apart.
    let abandoned = async {
        guard.caller.half_closed().await;
        sleep(guard.client_timeout()).await;
    };
    tokio::select! {
        biased;
        () = guard.revoked() => Err(io::ErrorKind::ConnectionAborted.into()),
        frame = body.frame() => {
            Ok(frame.transpose().map_err(io::Error::other)?.map(|frame| frame.into_data().unwrap_or_default()))
        }
        () = abandoned => Err(io::ErrorKind::TimedOut.into()),
    }
}

/// A WebSocket has no half-close, so once one direction has ended the other has only a limited time.
async fn relay(client: OnUpgrade, server: OnUpgrade, guard: &PortGuard) -> hyper::Result<()> {
    let (client, server) = tokio::try_join!(client, server)?;
    let [(from_client, to_client), (from_server, to_server)] =
        [client, server].map(|side| tokio::io::split(TokioIo::new(side)));
    let (up, down) = (pin!(copy(from_client, to_server)), pin!(copy(from_server, to_client)));
    let (Either::Left((_, other)) | Either::Right((_, other))) = select(up, down).await;
    let _ = timeout(guard.client_timeout(), other).await;
    Ok(())
}

async fn copy(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    // Either way, the other side has to learn that no more will come.
    let _ = tokio::io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, from), &mut to).await;
    let _ = to.shutdown().await;
}
