//! Passes one HTTP request to a guest's server, on a connection of its own, and streams the answer back.

use std::io;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode, Version};
use axum::response::Response;
use futures_util::stream;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use stockade::ErrorCode;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::headers::{self, Entrance};
use super::{PortGuard, connect};
use crate::service::api::auth::Caller;
use crate::service::api::splice;
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::ActivityGuard;

/// It is also the most that the head of an answer can have.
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
            tokio::select! { _ = splice::relay(client, server, guard.client_timeout()) => (), () = guard.revoked() => () }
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
