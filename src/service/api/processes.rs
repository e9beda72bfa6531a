//! Starting, listing, controlling and stopping a sandbox's background processes.

use std::time::Duration;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use stockade::{BackgroundProcess, ErrorCode, ExecOutput};
use utoipa::{IntoParams, ToSchema};

use super::auth::{Caller, TenantSandbox, path_parameter};
use super::body::{JsonBody, Query};
use super::events::EncodedOutput;
use super::job::{Encoding, Job};
use super::openapi::results;
use super::{limits, offload, run};
use crate::logging::timestamp;
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::ActivityGuard;
use crate::service::reservation::PROCESS_ROUTE;

const MAX_WAIT: Duration = Duration::from_secs(600);

/// The route's `{process}`, looked up in the caller's sandbox only.
pub(super) struct TenantProcess {
    pub live: ActivityGuard,
    pub process: BackgroundProcess,
}

/// How long a request may wait for something to happen.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Wait(pub Duration);

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ProcessState {
    Running,
    Ended,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Process {
    /// Its name within its sandbox. It is not a pid.
    id: String,
    state: ProcessState,
    /// The first 1,000 bytes of its command line, for display.
    command: String,
    #[schema(format = DateTime)]
    started: String,
    /// Once it has ended, with up to 1 MiB of each stream. A list leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<results::ExecOutput>, nullable = false)]
    result: Option<EncodedOutput>,
    /// In place of `result`, if it could not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    error: Option<Failure>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Processes {
    processes: Vec<Process>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ShowQuery {
    /// How long to wait for its end: seconds or `1.5s`, up to `10m`.
    #[param(value_type = Option<String>, nullable = false, example = "1s")]
    wait: Option<Wait>,
    /// The encoding of the result's output.
    #[param(inline, nullable = false)]
    encoding: Option<Encoding>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct StopQuery {
    /// The encoding of the result's output.
    #[param(inline, nullable = false)]
    encoding: Option<Encoding>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProcessInput {
    data: Option<String>,
    /// The encoding of `data`.
    encoding: Option<Encoding>,
    /// Whether the input ends after this.
    eof: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Signal {
    /// Its number, such as 15 for SIGTERM.
    #[schema(minimum = 1, maximum = 64)]
    pub signal: i32,
}

impl TryFrom<String> for Wait {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // The usual syntax has no zero, which a client that counts down to a deadline reaches.
        let is_zero = text.trim_end_matches('s').parse() == Ok(0.0);
        let time = is_zero.then_some(Duration::ZERO).or_else(|| limits::parse_time(&text).ok());
        time.filter(|time| *time <= MAX_WAIT)
            .map(Self)
            .ok_or("write seconds or a time such as 1.5s, up to 10m")
    }
}

impl Wait {
    pub async fn on(self, caller: &Caller, event: impl Future) {
        if !self.0.is_zero() {
            caller.exempt_from_drain();
            let _ = tokio::time::timeout(self.0, event).await;
        }
    }
}

impl<S: Send + Sync> FromRequestParts<S> for TenantProcess {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let TenantSandbox(live) = TenantSandbox::from_request_parts(parts, state).await?;
        Self::find(live, &path_parameter(parts, "process").await)
    }
}

impl TenantProcess {
    pub fn find(live: ActivityGuard, id: &str) -> ApiResult<Self> {
        let process = live.sandbox.process(id).map_err(|error| match live.restored {
            Some(_) => Failure::from(error.with_hint(super::restore::PROCESSES_ARE_GONE)).at("process"),
            None => Failure::from(error).at("process"),
        })?;
        Ok(Self { live, process })
    }

    /// Returns once its reservation is free too, so that the client's next request can have that.
    pub async fn result(&self) -> ApiResult<ExecOutput> {
        let result = self.process.wait().await;
        self.live.adoptions.released(self.process.id()).await;
        result.map_err(|error| self.live.to_failure(error, |error| Failure::from(error).at("command")))
    }

    async fn respond(&self, caller: &Caller, encoding: Option<Encoding>) -> Response {
        let mut described = describe(&self.process);
        if let ProcessState::Ended = described.state {
            match self.result().await {
                Ok(out) => described.result = Some(EncodedOutput(out, encoding.unwrap_or_default())),
                Err(failure) => described.error = Some(failure),
            }
        }
        let size = described.result.as_ref().map_or(0, |result| offload::output_size(&result.0));
        caller.throttle_bytes(size).await;
        offload::json(size, described)
    }
}

impl ProcessState {
    pub fn of(has_ended: bool) -> Self {
        if has_ended { Self::Ended } else { Self::Running }
    }
}

fn describe(process: &BackgroundProcess) -> Process {
    Process {
        id: process.id().into(),
        state: ProcessState::of(!process.is_running()),
        command: process.command().into(),
        started: timestamp(process.started()),
        result: None,
        error: None,
    }
}

/// Start a job that goes on after the request
///
/// Under a policy with `background = "keep"` it has the `limits.timeout` that it asks for, or none.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes", operation_id = "start_process", tag = "processes",
    request_body = Job, responses((status = 201, description = "The new process", body = Process))
)]
pub(super) async fn start(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    JsonBody(fields): JsonBody<Map<String, Value>>,
) -> ApiResult<Response> {
    let mut job = Job::with_terminal(fields, "body")?;
    if job.encoding.is_some() {
        return Err(Failure::invalid("encoding", "whoever reads the output chooses it")
            .with_hint("Give it in that request's query"));
    }
    let timeout = job.limits.as_mut().map(limits::RequestedLimits::take_timeout).transpose()?.flatten();
    let (job, _) = run::prepare(&caller, PROCESS_ROUTE, Some(&live), job)?;
    let id_header = job.id_header();
    let process = Process { state: ProcessState::Running, ..describe(&job.start(timeout).await?.0) };
    Ok((StatusCode::CREATED, id_header, Json(process)).into_response())
}

/// List a sandbox's background processes
///
/// Of those that have ended, the last 32 are listed for an hour.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes", operation_id = "list_processes", tag = "processes",
    responses((status = 200, description = "Oldest first", body = Processes))
)]
pub(super) async fn list(TenantSandbox(live): TenantSandbox) -> Json<Processes> {
    Json(Processes { processes: live.sandbox.processes().iter().map(describe).collect() })
}

/// Describe a background process, or wait for its result
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}", operation_id = "get_process", tag = "processes",
    params(ShowQuery), responses((status = 200, description = "The process", body = Process))
)]
pub(super) async fn show(caller: Caller, found: TenantProcess, Query(query): Query<ShowQuery>) -> Response {
    query.wait.unwrap_or_default().on(&caller, found.process.wait()).await;
    found.respond(&caller, query.encoding).await
}

/// Stop a background process
///
/// It gets SIGTERM, and two seconds later SIGKILL. Its result and output can still be read.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/processes/{process}", operation_id = "stop_process",
    tag = "processes", params(StopQuery), responses((status = 200, description = "It has ended", body = Process))
)]
pub(super) async fn stop(caller: Caller, found: TenantProcess, Query(query): Query<StopQuery>) -> Response {
    // The description has the result.
    let _ = found.process.stop().await;
    found.respond(&caller, query.encoding).await
}

/// Send input to a background process
///
/// It waits while the process is behind. If the input has ended, data is a 409.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/stdin", operation_id = "write_stdin",
    tag = "processes", request_body = Option<ProcessInput>, responses((status = 204, description = "It was sent"))
)]
pub(super) async fn write_stdin(
    caller: Caller,
    found: TenantProcess,
    JsonBody(input): JsonBody<ProcessInput>,
) -> ApiResult<StatusCode> {
    let bytes = input.encoding.unwrap_or_default().decode(input.data.unwrap_or_default(), "data")?;
    caller.exempt_from_drain();
    if !bytes.is_empty() {
        found.process.write(bytes).await.map_err(|error| {
            let failure = Failure::new(ErrorCode::InvalidRequest, error.cause());
            found.live.to_failure(error, |_| failure.at("data").with_status(StatusCode::CONFLICT))
        })?;
    }
    if input.eof == Some(true) {
        found.process.close_stdin().await;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Send a signal to a background process's group
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/signal", operation_id = "signal_process",
    tag = "processes", request_body = Signal,
    responses((status = 204, description = "It was sent, or the process had ended"))
)]
pub(super) async fn signal(found: TenantProcess, JsonBody(body): JsonBody<Signal>) -> ApiResult<StatusCode> {
    found.process.signal(body.signal).map_err(|error| Failure::from(error).at("signal"))?;
    Ok(StatusCode::NO_CONTENT)
}
