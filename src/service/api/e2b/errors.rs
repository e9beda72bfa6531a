//! The service's errors in the forms that E2B's SDKs read.

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use stockade::ErrorCode;

use super::connect;
use crate::service::failure::Failure;

/// The native names of the fields that E2B has under another.
const FIELDS: [(&str, &str); 5] = [
    ("labels", "metadata"),
    ("env", "envs"),
    ("image", "template"),
    ("limits.memory", "memoryMB"),
    ("limits.cpus", "cpuCount"),
];

pub(super) async fn for_control(request: Request, next: Next) -> Response {
    rewrite(next.run(request).await, |failure| match failure.status() {
        StatusCode::GONE => plain(StatusCode::NOT_FOUND, message(failure)),
        StatusCode::UNAUTHORIZED => {
            plain(failure.status(), "the key is missing or unknown. Set E2B_API_KEY".into())
        }
        status => plain(status, message(failure)),
    })
}

pub(super) async fn for_sandbox(request: Request, next: Next) -> Response {
    let is_rpc = ["/process.", "/filesystem."].iter().any(|start| request.uri().path().starts_with(start));
    let is_interpreter =
        ["/execute", "/contexts"].iter().any(|start| request.uri().path().starts_with(start));
    let is_stream = connect::is_stream(request.headers());
    rewrite(next.run(request).await, |failure| match (is_rpc, is_stream) {
        // A stream's status is always 200.
        (true, true) => {
            ([(header::CONTENT_TYPE, connect::STREAM_TYPE)], connect::end(Some(failure))).into_response()
        }
        (true, false) => (status(failure), Json(for_rpc(failure))).into_response(),
        // The SDKs show the body as it is.
        _ if is_interpreter => (status(failure), sandbox_message(failure)).into_response(),
        (false, _) => plain(status(failure), sandbox_message(failure)),
    })
}

/// An error of the Connect protocol.
pub(super) fn for_rpc(failure: &Failure) -> Value {
    let code = match status(failure).as_u16() {
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        408 | 504 => "deadline_exceeded",
        409 => "already_exists",
        429 => "resource_exhausted",
        400..=499 => "invalid_argument",
        501 => "unimplemented",
        502 | 503 => "unavailable",
        _ => "internal",
    };
    json!({"code": code, "message": sandbox_message(failure)})
}

/// It keeps the headers, such as `Retry-After`, and the failure itself for the log.
fn rewrite(mut response: Response, new: impl FnOnce(&Failure) -> Response) -> Response {
    if let Some(failure) = response.extensions().get::<Failure>() {
        let (head, body) = new(failure).into_parts();
        (*response.status_mut(), *response.body_mut()) = (head.status, body);
        response.headers_mut().remove(header::CONTENT_LENGTH);
        let kind = head.headers.get(header::CONTENT_TYPE).cloned();
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, kind.unwrap_or(HeaderValue::from_static("text/plain")));
    }
    response
}

fn plain(status: StatusCode, message: String) -> Response {
    (status, Json(json!({"code": status.as_u16(), "message": message}))).into_response()
}

fn is_sandbox_gone(failure: &Failure) -> bool {
    failure.code == ErrorCode::NotFound && failure.field.as_deref() == Some("id")
}

/// The SDKs take a 404 for a missing file or process, and a 409 for a folder that exists.
fn status(failure: &Failure) -> StatusCode {
    match failure.code {
        _ if is_sandbox_gone(failure) => StatusCode::BAD_GATEWAY,
        ErrorCode::IsAFolder | ErrorCode::NotAFolder | ErrorCode::NotEmpty => StatusCode::BAD_REQUEST,
        _ => failure.status(),
    }
}

/// The SDKs look for the words "was not found".
fn sandbox_message(failure: &Failure) -> String {
    match failure.status() {
        _ if !is_sandbox_gone(failure) => message(failure),
        StatusCode::GONE => format!("the sandbox was not found ({})", failure.message),
        _ => "the sandbox was not found. It was killed or paused, or reached its timeout. Connecting resumes a paused \
              one".into(),
    }
}

fn message(failure: &Failure) -> String {
    if failure.is_lack_of_room() {
        return format!("{}. A sandbox that is made with a lower memory_mb reserves less", failure.message);
    }
    let renamed = FIELDS.iter().find(|(native, _)| failure.field.as_deref() == Some(native));
    let renamed =
        renamed.and_then(|(native, name)| Some(format!("{name}{}", failure.message.strip_prefix(native)?)));
    renamed.unwrap_or_else(|| failure.message.clone())
}
