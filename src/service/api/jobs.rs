//! Submitting, reading, listing and cancelling stored jobs.

use axum::Json;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use stockade::ErrorCode;
use utoipa::{IntoParams, ToSchema};

use super::auth::{Caller, PathId};
use super::body::{JsonBody, Query};
use super::job::Job;
use super::judge::JudgeFields;
use super::paging::PageSize;
use super::processes::Wait;
use super::{offload, stored};
use crate::logging::timestamp;
use crate::service::failure::{ApiResult, Failure};
use crate::service::internal_error;
use crate::service::jobs::{JobInfo, JobKind, JobState, Jobs, MAX_ATTEMPTS, NewJob, Page};

const MAX_KEY: usize = 255;

/// One of `run` and `judge`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"run": {"language": "bash", "code": "echo hi"}})))]
pub(super) struct NewStoredJob {
    /// As for `/v1/run`.
    #[schema(value_type = Option<Job>)]
    run: Option<Map<String, Value>>,
    /// As for `/v1/judge`.
    #[schema(value_type = Option<JudgeFields>)]
    judge: Option<Map<String, Value>>,
    /// How often it may be started. With 1, a job that a crash or a drain interrupts fails, and is not run again.
    #[schema(minimum = 1, maximum = 32)]
    attempts: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct StoredJob {
    /// Opaque and unguessable.
    id: String,
    kind: JobKind,
    state: JobState,
    /// How often it was started. A crash of the service makes it run again.
    attempts: u32,
    #[schema(format = DateTime)]
    created: String,
    #[schema(required, format = DateTime)]
    ended: Option<String>,
    /// When it will be removed.
    #[schema(required, format = DateTime)]
    expires: Option<String>,
    /// Once it has `finished`, the answer of `/v1/run` or `/v1/judge`. A list leaves it out.
    #[schema(required, value_type = Option<Object>)]
    result: Option<Box<RawValue>>,
    /// Once it has `failed`, why.
    #[schema(required, value_type = Option<Failure>)]
    error: Option<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct StoredJobs {
    jobs: Vec<StoredJob>,
    /// The `after` of the next page, if there may be one.
    #[schema(required)]
    next: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct WaitQuery {
    /// How long to wait for its end: seconds or `1.5s`, up to `10m`.
    #[param(value_type = Option<String>, nullable = false, example = "1s")]
    wait: Option<Wait>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct CancelQuery {
    /// Whether to remove it too, with its result.
    purge: Option<bool>,
    /// It has no effect, since a cancelled job ends at once.
    #[param(ignore)]
    #[expect(dead_code, reason = "a client may use one URL for both methods")]
    wait: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListQuery {
    #[param(inline)]
    state: Option<JobState>,
    /// The `next` of the page before.
    #[param(pattern = "^[0-9]{1,18}$")]
    after: Option<String>,
    #[param(value_type = Option<u32>, minimum = 1, maximum = 1000)]
    #[serde(default)]
    limit: PageSize,
}

fn describe(job: JobInfo) -> StoredJob {
    let JobInfo { id, kind, state, attempts, created, ended, expires, .. } = job;
    let (created, ended, expires) = (timestamp(created), ended.map(timestamp), expires.map(timestamp));
    StoredJob { id, kind, state, attempts, created, ended, expires, result: None, error: None }
}

/// With its result or its error.
async fn respond(caller: &Caller, job: JobInfo) -> ApiResult<Response> {
    if !matches!(job.state, JobState::Finished | JobState::Failed) {
        return Ok(Json(describe(job)).into_response());
    }
    stored::reserve_for(caller, &job)?;
    let body = caller.service.state.jobs.store.result(&job).await?.ok_or_else(no_such_job)?;
    offload::if_large(body.len(), || {
        let json = Some(
            serde_json::from_slice(&body).map_err(|cause| internal_error("read a job's result", cause))?,
        );
        let (result, error) = if job.state == JobState::Finished { (json, None) } else { (None, json) };
        Ok(Json(StoredJob { result, error, ..describe(job) }).into_response())
    })
}

fn no_such_job() -> Failure {
    Failure::new(ErrorCode::NotFound, "there is no such job. It may have expired").at("id")
}

fn idempotency_key(headers: &HeaderMap) -> ApiResult<Option<String>> {
    let Some(key) = headers.get("idempotency-key") else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=MAX_KEY).contains(&key.len()));
    let invalid = || Failure::invalid("Idempotency-Key", format!("write 1 to {MAX_KEY} characters of ASCII"));
    key.map(|key| Some(key.into())).ok_or_else(invalid)
}

/// Store a job, to be run in its turn
///
/// It runs at least once, even across a crash, and gets exactly one result. With an `Idempotency-Key` that one of your
/// stored jobs has, the answer is that job.
#[utoipa::path(post, path = "/v1/jobs", operation_id = "submit_job", tag = "jobs", request_body = NewStoredJob,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false, example = "order-7")),
    responses((status = 202, description = "It is on the disk", body = StoredJob))
)]
pub(super) async fn submit(
    caller: Caller,
    headers: HeaderMap,
    JsonBody(new): JsonBody<NewStoredJob>,
) -> ApiResult<Response> {
    let (kind, field, request) = match (new.run, new.judge) {
        (Some(run), None) => (JobKind::Run, "run", run),
        (None, Some(judge)) => (JobKind::Judge, "judge", judge),
        _ => return Err(Failure::invalid("body", "give one of run and judge")),
    };
    // With its keys in order, so that the same request has the same bytes.
    let mut request = Value::Object(request);
    request.sort_all_objects();
    let max_attempts = new.attempts.unwrap_or(MAX_ATTEMPTS);
    if !(1..=MAX_ATTEMPTS).contains(&max_attempts) {
        return Err(Failure::invalid("attempts", format!("write a number from 1 to {MAX_ATTEMPTS}")));
    }
    let job = NewJob {
        idempotency_key: idempotency_key(&headers)?,
        max_attempts,
        ..stored::new_job(&caller, kind, &request)?
    };
    let job = match stored::check(&caller, &job).await {
        Ok(()) => stored::add(&caller, vec![job]).await?.pop().ok_or_else(no_such_job)?,
        // It may have been good the first time, before its blob was deleted.
        Err(failure) => stored::earlier(&caller, job).await?.ok_or_else(|| failure.beneath(field))?,
    };
    let location = [(header::LOCATION, format!("/v1/jobs/{}", job.id))];
    Ok((StatusCode::ACCEPTED, location, respond(&caller, job).await?).into_response())
}

/// Read a job, or wait for it to end
#[utoipa::path(get, path = "/v1/jobs/{id}", operation_id = "get_job", tag = "jobs", params(WaitQuery), responses(
    (status = 200, description = "The job, ended or not", body = StoredJob)
))]
pub(super) async fn show(
    caller: Caller,
    PathId(id): PathId,
    Query(query): Query<WaitQuery>,
) -> ApiResult<Response> {
    let Wait(wait) = query.wait.unwrap_or_default();
    respond(&caller, stored::find(&caller, &id, wait).await?.ok_or_else(no_such_job)?).await
}

/// Cancel a job
///
/// One that has ended already keeps its result.
#[utoipa::path(delete, path = "/v1/jobs/{id}", operation_id = "cancel_job", tag = "jobs", params(CancelQuery), responses(
    (status = 200, description = "The job, which has ended", body = StoredJob)
))]
pub(super) async fn cancel(
    caller: Caller,
    PathId(id): PathId,
    Query(query): Query<CancelQuery>,
) -> ApiResult<Response> {
    let (jobs, tenant) = (Jobs::of(&caller.service), &caller.tenant);
    jobs.cancel(&tenant.name, &id, tenant.job_retention()).await?;
    let response =
        respond(&caller, jobs.store.get(&tenant.name, &id).await?.ok_or_else(no_such_job)?).await?;
    if query.purge == Some(true) {
        jobs.store.remove(&tenant.name, &id).await?;
    }
    Ok(response)
}

/// List your jobs
#[utoipa::path(get, path = "/v1/jobs", operation_id = "list_jobs", tag = "jobs", params(ListQuery), responses(
    (status = 200, description = "Newest first, without their results", body = StoredJobs)
))]
pub(super) async fn list(
    caller: Caller,
    Query(ListQuery { state, after, limit }): Query<ListQuery>,
) -> ApiResult<Json<StoredJobs>> {
    let before = after.map(|text| text.parse()).transpose();
    let before = before.map_err(|_| Failure::invalid("after", "it is not the next of a page"))?;
    let found = Jobs::of(&caller.service)
        .store
        .list(&caller.tenant.name, Page { state, before, limit: limit.0 })
        .await?;
    let next = limit.last_of(&found).map(|last| last.sequence.to_string());
    Ok(Json(StoredJobs { jobs: found.into_iter().map(describe).collect(), next }))
}
