//! Sends a job's events as server-sent events.

use axum::http::{HeaderMap, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};

use super::auth::Caller;
use super::events::JobEvent;
use super::{offload, pacing};

/// The OpenAPI document leaves this type out, or a generated client would not know a result from a string.
const EVENT_STREAM: &str = "text/event-stream";

pub(super) fn is_wanted(headers: &HeaderMap) -> bool {
    let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    accepted.any(|kinds| kinds.to_ascii_lowercase().contains(EVENT_STREAM))
}

/// Sends `start` with `id`, and then `events` at the tenant's rate.
pub(super) fn respond(
    caller: Caller,
    id: String,
    events: impl Stream<Item = JobEvent> + Send + 'static,
) -> Response {
    let paced = pacing::paced(caller, events, |event| (!event.is_last()).then(|| event.throttle_cost()));
    let encoded = stream::iter([Some(JobEvent::Start { id })]).chain(paced).map(|job_event| {
        let Some(job_event) = job_event else { return Ok(sse::Event::default().comment("")) };
        // Not `json_data`, which is many times slower on text that is mostly escapes.
        let event = |json| sse::Event::default().event(job_event.name()).data(json);
        offload::if_large(job_event.size(), || serde_json::to_string(&job_event).map(event))
    });
    // nginx would hold the events back until its buffer is full.
    ([("x-accel-buffering", "no")], Sse::new(encoded).keep_alive(KeepAlive::new())).into_response()
}
