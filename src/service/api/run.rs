//! Running one job, with its result as JSON or as server-sent events.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use stockade::{Limits, Stage};
use utoipa::ToSchema;

use super::ServiceState;
use super::auth::{Caller, TenantSandbox};
use super::body::JsonBody;
use super::events::{EncodedOutput, JobEvent};
use super::image_choice::{self, ImageChoice};
use super::job::{Encoding, Job, JobTask};
use super::labels::{self, Labels};
use super::openapi::results::ExecOutput;
use super::prepared_job::PreparedJob;
use super::{offload, packages, sse};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::LiveSandbox;
use crate::service::tenants::NamedPolicy;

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
    respond(&caller, &headers, prepare(&caller, "run", None, job)?).await
}

/// Run a program or a command in a long-lived sandbox
///
/// As `/v1/run`. The sandbox keeps its files. What the command leaves running ends with it, unless the policy has
/// `background = "keep"`.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", tag = "runs", request_body = Job, responses(
    (status = 200, description = "What it did", body = ExecOutput)
))]
pub(super) async fn exec(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    headers: HeaderMap,
    JsonBody(job): JsonBody<Job>,
) -> ApiResult<Response> {
    respond(&caller, &headers, prepare(&caller, "exec", Some(&live), job)?).await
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

/// A job that has passed every check of its request.
pub(super) struct CheckedJob<'a> {
    /// With the job's limits.
    pub policy: NamedPolicy,
    pub task: JobTask<'a>,
    /// The limits under which its packages are installed, if it has any.
    pub install: Option<Limits>,
    pub labels: Labels,
}

pub(super) fn prepare(
    caller: &Caller,
    route: &'static str,
    live: Option<&Arc<LiveSandbox>>,
    mut job: Job,
) -> ApiResult<(PreparedJob, Encoding)> {
    let CheckedJob { policy, task, install, labels } = check(caller, live, &mut job)?;
    let prepared = PreparedJob::new(caller, route, live, policy, task)?;
    Ok((
        prepared.with_install_limits(install).with_user(job.user).with_labels(labels),
        job.encoding.unwrap_or_default(),
    ))
}

pub(super) fn check<'a>(
    caller: &'a Caller,
    live: Option<&Arc<LiveSandbox>>,
    job: &mut Job,
) -> ApiResult<CheckedJob<'a>> {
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
    match live {
        Some(_) => image_choice::check_job(job, &policy.policy)?,
        // As the sandbox's default user, it needs no root inside, and owns the program's files.
        None => ImageChoice { image: job.image.take(), user: job.user.take(), allow_root: None }
            .apply(caller, &mut policy)?,
    }
    job.check_compile_args(&caller.tenant.effective().config.compile_args)?;
    let labels = labels::checked(job.labels.take().unwrap_or_default())?;
    let task = job.take_task(&caller.service.stockade, &policy.policy)?;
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
    Ok(CheckedJob { policy, task, install, labels })
}

async fn respond(
    caller: &Caller,
    headers: &HeaderMap,
    (job, encoding): (PreparedJob, Encoding),
) -> ApiResult<Response> {
    let (id, id_header) = (job.id().to_owned(), job.id_header());
    if !sse::is_wanted(headers) {
        let out = job.run().await?;
        return Ok((id_header, offload::json(offload::output_size(&out), EncodedOutput(out, encoding)))
            .into_response());
    }
    let mut running = job.spawn().await?;
    running.child.stdin = None;
    let events = stream::unfold(Some(running), move |running| async move {
        let mut running = running?;
        Some(match running.next_event(encoding).await {
            Some(event) => (event, Some(running)),
            None => (JobEvent::from_result(running.finish().await, encoding), None),
        })
    });
    Ok((id_header, sse::respond(caller.clone(), id, events)).into_response())
}
