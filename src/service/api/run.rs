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

use super::Shared;
use super::body::Json;
use super::events::{Notice, Spelled};
use super::gate::{Caller, Own};
use super::job::{Encoding, Job, Work};
use super::openapi::results::ExecOutput;
use super::plan::{Plan, Running};
use super::{heavy, packages};
use crate::service::failure::{Failure, Reply};
use crate::service::live::Live;

/// The OpenAPI document leaves this type out, or a generated client would not know a result from a string.
const EVENTS: &str = "text/event-stream";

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
pub(super) async fn run(caller: Caller, headers: HeaderMap, Json(job): Json<Job>) -> Reply<Response> {
    answer(&headers, plan(&caller, "run", None, job)?).await
}

/// Run a program or a command in a long-lived sandbox
///
/// As `/v1/run`. The sandbox keeps its files, and the command's background processes end with it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", tag = "runs", request_body = Job, responses(
    (status = 200, description = "What it did", body = ExecOutput)
))]
pub(super) async fn exec(
    caller: Caller,
    Own(live): Own,
    headers: HeaderMap,
    Json(job): Json<Job>,
) -> Reply<Response> {
    answer(&headers, plan(&caller, "exec", Some(&live), job)?).await
}

/// List the languages that this host runs
#[utoipa::path(get, path = "/v1/languages", tag = "runs", responses(
    (status = 200, description = "Those that are installed", body = Languages)
))]
pub(super) async fn languages(State(service): Shared) -> axum::Json<Languages> {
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

pub(super) fn plan(
    caller: &Caller,
    route: &'static str,
    live: Option<&Arc<Live>>,
    mut job: Job,
) -> Reply<(Plan, Encoding)> {
    let mut policy = match live {
        Some(live) if job.policy.as_ref().is_none_or(|name| *name == live.policy.name) => live.policy.clone(),
        Some(live) => {
            let why = format!("this sandbox has the policy {:?} for good. Leave it out", live.policy.name);
            return Err(Failure::invalid("policy", why));
        }
        None => caller.tenant.grant().policy(job.policy.as_deref())?,
    };
    let disk = policy.policy.limits_of(Stage::Run).disk;
    policy.policy = job.limits.take().unwrap_or_default().apply(policy.policy)?;
    if live.is_some() && policy.policy.limits_of(Stage::Run).disk != disk {
        return Err(Failure::invalid(
            "limits.disk",
            "it is one limit for the whole sandbox. Set it when you make one",
        ));
    }
    let work = job.work(&caller.service.stockade)?;
    let install = match (job.packages.as_deref().unwrap_or_default(), &work) {
        ([_, ..], _) if live.is_some() => {
            return Err(Failure::invalid("packages", "a sandbox gets them when it is made. Name them there"));
        }
        (specs @ [_, ..], Work::Program(_, language)) => {
            Some(packages::check(caller, &policy.policy, language, specs)?)
        }
        _ => None,
    };
    Ok((Plan::new(caller, route, live, policy, work)?.installing(install), job.encoding.unwrap_or_default()))
}

async fn answer(headers: &HeaderMap, (plan, encoding): (Plan, Encoding)) -> Reply<Response> {
    let id = plan.id().to_owned();
    let named = [("stockade-run-id", id.clone())];
    let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    if !accepted.any(|kinds| kinds.to_ascii_lowercase().contains(EVENTS)) {
        let out = plan.run().await?;
        return Ok((named, heavy::json(heavy::size_of(&out), Spelled(out, encoding))).into_response());
    }
    let mut running = plan.spawn().await?;
    running.child.stdin = None;
    let notices = stream::iter([Some(Notice::Start { id })]).chain(notices(running, encoding));
    let events = notices.map(|notice| {
        let Some(notice) = notice else { return Ok(sse::Event::default().comment("")) };
        // Not `json_data`, which is many times slower on text that is mostly escapes.
        let event = |json| sse::Event::default().event(notice.name()).data(json);
        heavy::aside(notice.size(), || serde_json::to_string(&notice).map(event))
    });
    // nginx would hold the events back until its buffer is full.
    Ok((named, [("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())).into_response())
}

/// `None` stands for a comment, whose write shows whether a client that has stopped sending is gone.
fn notices(running: Running, encoding: Encoding) -> impl Stream<Item = Option<Notice>> {
    stream::unfold(Some((running, false)), move |state| async move {
        let (mut running, has_probed) = state?;
        let caller = running.caller().clone();
        loop {
            let event = tokio::select! {
                event = running.child.next_event() => event,
                () = caller.half_closed(), if !has_probed => return Some((None, Some((running, true)))),
            };
            let Some(event) = event else { break };
            if let Some(notice) = Notice::of(&event, encoding) {
                caller.pace(&notice).await;
                return Some((Some(notice), Some((running, has_probed))));
            }
        }
        Some((Some(Notice::last(running.finish().await, encoding)), None))
    })
}
