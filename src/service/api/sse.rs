//! Sends a job's events as server-sent events.

use axum::http::{HeaderMap, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};

use super::auth::Caller;
use super::events::JobEvent;
use super::offload;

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
    // `None` stands for a comment, written once after a half-close to find out whether the client has disconnected.
    let paced =
        stream::unfold((caller, Box::pin(events), false), async |(caller, mut events, has_probed)| {
            let event = tokio::select! {
                event = events.next() => Some(event?),
                () = caller.half_closed(), if !has_probed => None,
            };
            if let Some(event) = event.as_ref().filter(|event| !event.is_last()) {
                caller.throttle(event).await;
                // A flood of output is always ready, and would keep this thread from other tenants' requests.
                tokio::task::yield_now().await;
            }
            let has_probed = has_probed || event.is_none();
            Some((event, (caller, events, has_probed)))
        });
    let encoded = stream::iter([Some(JobEvent::Start { id })]).chain(paced).map(|job_event| {
        let Some(job_event) = job_event else { return Ok(sse::Event::default().comment("")) };
        // Not `json_data`, which is many times slower on text that is mostly escapes.
        let event = |json| sse::Event::default().event(job_event.name()).data(json);
        offload::if_large(job_event.size(), || serde_json::to_string(&job_event).map(event))
    });
    // nginx would hold the events back until its buffer is full.
    ([("x-accel-buffering", "no")], Sse::new(encoded).keep_alive(KeepAlive::new())).into_response()
}
