//! Running one job, with its result as JSON or as server-sent events.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use stockade::Stage;
use utoipa::ToSchema;

use super::ServiceState;
use super::auth::{Caller, TenantSandbox};
use super::body::JsonBody;
use super::events::{EncodedOutput, JobEvent};
use super::job::{Encoding, Job, JobTask};
use super::openapi::results::ExecOutput;
use super::prepared_job::{PreparedJob, RunningJob};
use super::{offload, packages};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::LiveSandbox;

/// The OpenAPI document leaves this type out, or a generated client would not know a result from a string.
const EVENT_STREAM: &str = "text/event-stream";

#[derive(Serialize, ToSchema)]
pub(super) struct Languages {
    languages: Vec<Language>,
}

#[derive(Serialize, ToSchema)]
struct Language {
    name: String,
    version: String,
    aliases: Vec<String>,
    /// Whether a compile stage comes before the run.
    compiled: bool,
}

/// Run a program or a command in a sandbox of its own
///
/// Whatever the guest does is a 200. With `Accept: text/event-stream` the answer is the events `start`,
/// `stdout` and `stderr`, then `result` or `error`. A client that disconnects cancels the job.
#[utoipa::path(post, path = "/v1/run", tag = "runs", request_body = Job, responses(
    (status = 200, description = "What it did", body = ExecOutput)
))]
pub(super) async fn run(
    caller: Caller,
    headers: HeaderMap,
    JsonBody(job): JsonBody<Job>,
) -> ApiResult<Response> {
    respond(&headers, prepare(&caller, "run", None, job)?).await
}

/// Run a program or a command in a long-lived sandbox
///
/// As `/v1/run`. The sandbox keeps its files, and the command's background processes end with it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", tag = "runs", request_body = Job, responses(
    (status = 200, description = "What it did", body = ExecOutput)
))]
pub(super) async fn exec(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    headers: HeaderMap,
    JsonBody(job): JsonBody<Job>,
) -> ApiResult<Response> {
    respond(&headers, prepare(&caller, "exec", Some(&live), job)?).await
}

/// List the languages that this host runs
#[utoipa::path(get, path = "/v1/languages", tag = "runs", responses(
    (status = 200, description = "Those that are installed", body = Languages)
))]
pub(super) async fn languages(State(service): ServiceState) -> axum::Json<Languages> {
    let describe = |language: &stockade::Language| {
        Some(Language {
            version: service.versions.get(language.name())?.clone(),
            name: language.name().into(),
            aliases: language.aliases().into(),
            compiled: language.is_compiled(),
        })
    };
    axum::Json(Languages { languages: service.stockade.languages().iter().filter_map(describe).collect() })
}

pub(super) fn prepare(
    caller: &Caller,
    route: &'static str,
    live: Option<&Arc<LiveSandbox>>,
    mut job: Job,
) -> ApiResult<(PreparedJob, Encoding)> {
    let mut policy = match live {
        Some(live) if job.policy.as_ref().is_none_or(|name| *name == live.policy.name) => live.policy.clone(),
        Some(live) => {
            let why = format!("this sandbox's policy is {:?}, and cannot change", live.policy.name);
            return Err(Failure::invalid("policy", why).with_hint("Leave it out"));
        }
        None => caller.tenant.effective().policy(job.policy.as_deref())?,
    };
    let disk = policy.policy.limits_of(Stage::Run).disk;
    policy.policy = job.limits.take().unwrap_or_default().apply(policy.policy)?;
    if live.is_some() && policy.policy.limits_of(Stage::Run).disk != disk {
        return Err(Failure::invalid("limits.disk", "it is one limit for the whole sandbox")
            .with_hint("Set it when you make one"));
    }
    let task = job.take_task(&caller.service.stockade)?;
    let install = match (job.packages.as_deref().unwrap_or_default(), &task) {
        ([_, ..], _) if live.is_some() => {
            return Err(Failure::invalid("packages", "a sandbox gets them when it is made")
                .with_hint("Name them there"));
        }
        (specs @ [_, ..], JobTask::Program(_, language)) => {
            Some(packages::check(caller, &policy.policy, language, specs)?)
        }
        _ => None,
    };
    Ok((
        PreparedJob::new(caller, route, live, policy, task)?.with_install_limits(install),
        job.encoding.unwrap_or_default(),
    ))
}

async fn respond(headers: &HeaderMap, (job, encoding): (PreparedJob, Encoding)) -> ApiResult<Response> {
    let id = job.id().to_owned();
    let id_header = [("stockade-run-id", id.clone())];
    let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    if !accepted.any(|kinds| kinds.to_ascii_lowercase().contains(EVENT_STREAM)) {
        let out = job.run().await?;
        return Ok((id_header, offload::json(offload::output_size(&out), EncodedOutput(out, encoding)))
            .into_response());
    }
    let mut running = job.spawn().await?;
    running.child.stdin = None;
    let job_events = stream::iter([Some(JobEvent::Start { id })]).chain(job_events(running, encoding));
    let events = job_events.map(|job_event| {
        let Some(job_event) = job_event else { return Ok(sse::Event::default().comment("")) };
        // Not `json_data`, which is many times slower on text that is mostly escapes.
        let event = |json| sse::Event::default().event(job_event.name()).data(json);
        offload::if_large(job_event.size(), || serde_json::to_string(&job_event).map(event))
    });
    // nginx would hold the events back until its buffer is full.
    Ok((id_header, [("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new()))
        .into_response())
}

/// `None` stands for an SSE comment, written once after a half-close to find out whether the client has
/// disconnected.
fn job_events(running: RunningJob, encoding: Encoding) -> impl Stream<Item = Option<JobEvent>> {
    stream::unfold(Some((running, false)), move |state| async move {
        let (mut running, has_probed) = state?;
        let caller = running.caller().clone();
        loop {
            let event = tokio::select! {
                event = running.child.next_event() => event,
                () = caller.half_closed(), if !has_probed => return Some((None, Some((running, true)))),
            };
            let Some(event) = event else { break };
            if let Some(job_event) = JobEvent::from_event(&event, encoding) {
                caller.throttle(&job_event).await;
                return Some((Some(job_event), Some((running, has_probed))));
            }
        }
        Some((Some(JobEvent::from_result(running.finish().await, encoding)), None))
    })
}
