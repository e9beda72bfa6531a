//! The Connect protocol with JSON messages, over HTTP/1.1.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::envelope::{self, END_OF_STREAM, Envelopes};
use super::{errors, not_supported};
use crate::service::api::auth::Caller;
use crate::service::api::{body, pacing};
use crate::service::failure::{ApiResult, Failure};

pub(super) const STREAM_TYPE: &str = "application/connect+json";
/// Well under the minute after which many proxies close a quiet connection.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
/// What each message costs against the tenant's streaming rate, beyond its bytes.
pub(super) const MESSAGE_COST: usize = 1024;

/// A call's one message. For a call that is answered with a stream, it comes in an envelope.
pub(super) struct Message<T>(pub T);

fn content_type(headers: &HeaderMap) -> &[u8] {
    headers.get(header::CONTENT_TYPE).map_or(b"", |value| value.as_bytes())
}

pub(super) fn is_stream(headers: &HeaderMap) -> bool {
    content_type(headers).starts_with(b"application/connect+")
}

pub(super) fn bad_frame(why: &str) -> Failure {
    Failure::invalid("body", why)
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Message<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        let (mut head, content) = request.into_parts();
        if content_type(&head.headers).ends_with(b"proto") {
            return Err(not_supported("binary protobuf").with_hint("Send JSON"));
        }
        let bytes = body::read_all(&Caller::from_request_parts(&mut head, &()).await?, content).await?;
        if !is_stream(&head.headers) {
            return body::parse(&bytes).map(Self);
        }
        let mut envelopes = Envelopes::default();
        envelopes.push(&bytes);
        let message = envelopes.next_message().map_err(bad_frame)?.ok_or_else(body::cut_short)?;
        let message = body::parse(message)?;
        if envelopes.pending() > 0 {
            Err(bad_frame("this call takes one message"))
        } else {
            Ok(Self(message))
        }
    }
}

pub(super) fn message(value: &Value) -> Vec<u8> {
    envelope::wrap(0, value.to_string().as_bytes())
}

/// A stream's last frame.
pub(super) fn end(failure: Option<&Failure>) -> Vec<u8> {
    let trailer = failure.map_or(json!({}), |failure| json!({"error": errors::for_rpc(failure)}));
    envelope::wrap(END_OF_STREAM, trailer.to_string().as_bytes())
}

/// Sends `messages` at the tenant's rate, up to the first error, and `keepalive` while there are none.
pub(super) fn respond(
    caller: Caller,
    keepalive: &Value,
    messages: impl Stream<Item = ApiResult<Value>> + Send + 'static,
) -> Response {
    // `None` stands for a keep-alive.
    let frames = stream::unfold(Some(Box::pin(messages)), async |messages| {
        let mut messages = messages?;
        Some(match tokio::time::timeout(KEEPALIVE_INTERVAL, messages.next()).await {
            Ok(Some(Ok(value))) => (Some(message(&value)), Some(messages)),
            Ok(last) => (Some(end(last.and_then(Result::err).as_ref())), None),
            Err(_) => (None, Some(messages)),
        })
    });
    let keepalive = message(keepalive);
    let frames =
        pacing::paced(caller, frames, |frame| frame.as_ref().map(|frame| MESSAGE_COST + frame.len()));
    let body =
        frames.map(move |frame| Ok::<_, Infallible>(frame.flatten().unwrap_or_else(|| keepalive.clone())));
    ([("content-type", STREAM_TYPE), ("x-accel-buffering", "no")], Body::from_stream(body)).into_response()
}
