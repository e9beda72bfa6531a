//! Reading a background process's output from an offset, once or as it comes.

use std::collections::VecDeque;

use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::stream;
use serde::{Deserialize, Serialize};
use stockade::Event;
use utoipa::{IntoParams, ToSchema};

use super::auth::Caller;
use super::body::Query;
use super::events::{JobEvent, Piece};
use super::job::Encoding;
use super::processes::{ProcessState, TenantProcess, Wait};
use super::{offload, sse};
use crate::service::failure::{ApiResult, Failure};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct OutputQuery {
    /// Counts the bytes of both streams. Without it, 0.
    // Signed, as OpenAPI's integers are.
    #[param(nullable = false, minimum = 0)]
    offset: Option<i64>,
    /// How long to wait for any output or for the end: seconds or `1.5s`, up to `10m`.
    #[param(value_type = Option<String>, nullable = false, example = "1s")]
    wait: Option<Wait>,
    #[param(inline, nullable = false)]
    encoding: Option<Encoding>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ProcessOutput {
    stdout: String,
    stderr: String,
    encoding: Encoding,
    /// The offset to read from next.
    next_offset: u64,
    /// How many bytes from `offset` on were gone. The last 1 MiB is kept.
    skipped: u64,
    /// Once it is `ended`, no more will come.
    state: ProcessState,
}

/// A process's output as events.
pub(super) struct Follower {
    pub found: TenantProcess,
    encoding: Encoding,
    /// Where `ready` ends.
    offset: u64,
    ready: VecDeque<JobEvent>,
    has_ended: bool,
}

/// Read a background process's output
///
/// With `Accept: text/event-stream` it follows the output, as the events `start`, `stdout`, `stderr` and `skipped`,
/// then `result` or `error`. The process goes on if the client disconnects.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}/output", operation_id = "read_output",
    tag = "processes", params(OutputQuery),
    responses((status = 200, description = "What it wrote from `offset` on", body = ProcessOutput))
)]
pub(super) async fn read(
    caller: Caller,
    found: TenantProcess,
    headers: HeaderMap,
    Query(query): Query<OutputQuery>,
) -> ApiResult<Response> {
    let offset =
        u64::try_from(query.offset.unwrap_or(0)).map_err(|_| Failure::invalid("offset", "it is negative"))?;
    let encoding = query.encoding.unwrap_or_default();
    if sse::is_wanted(&headers) {
        let id = found.process.id().to_owned();
        let events =
            stream::unfold(Some(Follower::new(&caller, found, offset, encoding)), async |follower| {
                let mut follower = follower?;
                Some(match follower.next_event().await {
                    Some(event) => (event, Some(follower)),
                    None => (follower.finish().await, None),
                })
            });
        return Ok(sse::respond(caller, id, events));
    }
    query.wait.unwrap_or_default().on(&caller, found.process.follow(offset)).await;
    let output = found.process.read(offset);
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    for event in output.events {
        match event {
            Event::Stdout(chunk) => stdout.extend(chunk.bytes()),
            Event::Stderr(chunk) => stderr.extend(chunk.bytes()),
            _ => {}
        }
    }
    if output.has_ended {
        found.live.adoptions.released(found.process.id()).await;
    }
    let size = stdout.len() + stderr.len();
    caller.throttle_bytes(size).await;
    let [stdout, stderr] = [stdout, stderr].map(|bytes| encoding.encode(&bytes));
    let (next_offset, skipped, state) =
        (output.next_offset, output.skipped, ProcessState::of(output.has_ended));
    Ok(offload::json(size, ProcessOutput { stdout, stderr, encoding, next_offset, skipped, state }))
}

impl Follower {
    pub fn new(caller: &Caller, found: TenantProcess, offset: u64, encoding: Encoding) -> Self {
        caller.exempt_from_drain();
        // An offset beyond the end stands for the end as it is now, before the client is told of the start.
        let offset = offset.min(found.process.read(u64::MAX).next_offset);
        Self { found, encoding, offset, ready: VecDeque::new(), has_ended: false }
    }

    /// `None` once the process has ended. Dropping this future loses nothing.
    pub async fn next_event(&mut self) -> Option<JobEvent> {
        while self.ready.is_empty() && !self.has_ended {
            let output = self.found.process.follow(self.offset).await;
            self.ready.extend((output.skipped > 0).then_some(JobEvent::Skipped { bytes: output.skipped }));
            let mut offset = self.offset + output.skipped;
            for event in &output.events {
                let (chunk, job_event): (_, fn(Piece) -> JobEvent) = match event {
                    Event::Stdout(chunk) => (chunk, JobEvent::Stdout),
                    Event::Stderr(chunk) => (chunk, JobEvent::Stderr),
                    _ => continue,
                };
                offset += chunk.bytes().len() as u64;
                let data = self.encoding.encode(chunk.bytes());
                self.ready.push_back(job_event(Piece { data, next_offset: Some(offset) }));
            }
            (self.offset, self.has_ended) = (output.next_offset, output.has_ended);
        }
        self.ready.pop_front()
    }

    pub async fn finish(self) -> JobEvent {
        JobEvent::from_result(self.found.result().await, self.encoding)
    }
}
