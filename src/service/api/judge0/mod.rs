//! Judge0's routes, for clients that were written against it. A submission is a stored job.

mod callback;
mod info;
mod submission;
mod tables;
mod view;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
pub(crate) use callback::call_back;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use stockade::ErrorCode;
use submission::Submission;
pub(super) use submission::to_request;

use super::auth::{self, Caller, PathId};
use super::body::{self, JsonBody, Query};
use super::job::Encoding;
use super::stored;
use crate::service::Service;
use crate::service::config::NO_TIMEOUT;
use crate::service::failure::{ApiResult, Failure};
use crate::service::jobs::{JobInfo, JobKind, Jobs, NewJob};

const MAX_BATCH: usize = 20;
/// The native names of the fields that a submission has under another.
const FIELDS: [(&str, &str); 6] = [
    ("compile_args", "compiler_options"),
    ("args", "command_line_arguments"),
    ("language", "language_id"),
    ("limits.memory", "memory_limit"),
    ("cases[0].expected_output", "expected_output"),
    ("cases[0].stdin", "stdin"),
];

#[derive(Deserialize)]
struct Parameters {
    base64_encoded: Option<String>,
    wait: Option<String>,
    fields: Option<String>,
    tokens: Option<String>,
}

#[derive(Deserialize)]
struct Batch {
    submissions: Vec<Value>,
}

pub(super) fn router(service: &Arc<Service>) -> Router<Arc<Service>> {
    let routes = [
        ("/submissions", post(create)),
        ("/submissions/batch", post(create_batch).get(show_batch)),
        ("/submissions/{id}", get(show).delete(delete)),
        ("/languages", get(info::languages)),
        ("/languages/all", get(info::languages)),
        ("/languages/{id}", get(info::language)),
        ("/statuses", get(info::statuses)),
        ("/about", get(info::about)),
        ("/config_info", get(info::config_info)),
    ];
    // Judge0's own documentation writes some with a slash at the end.
    let add = |router: Router<_>, (path, methods): (&str, axum::routing::MethodRouter<_>)| {
        router.route(&format!("/judge0{path}"), methods.clone()).route(&format!("/judge0{path}/"), methods)
    };
    let router = routes.into_iter().fold(Router::new(), add);
    router
        .route_layer(from_fn_with_state((service.clone(), "x-auth-token"), auth::require_key_in))
        .route_layer(map_response(convert_error))
}

impl Parameters {
    fn encoding(&self) -> Encoding {
        if is_true(self.base64_encoded.as_deref()) { Encoding::Base64 } else { Encoding::Utf8 }
    }
}

fn is_true(text: Option<&str>) -> bool {
    text.is_some_and(|text| text.eq_ignore_ascii_case("true"))
}

async fn checked(caller: &Caller, fields: Value, encoding: Encoding) -> ApiResult<NewJob> {
    let submission = Submission::read(fields, encoding, &caller.tenant.effective().policy(None)?.policy)?;
    let job = stored::new_job(caller, JobKind::Judge0, &submission)?;
    stored::check(caller, &job).await?;
    Ok(NewJob { needs_callback: submission.callback_url.is_some(), ..job })
}

/// Judge0's clients take a 503 to mean that the queue is full.
async fn add(caller: &Caller, jobs: Vec<NewJob>) -> ApiResult<Vec<JobInfo>> {
    stored::add(caller, jobs).await.map_err(|failure| match failure.code {
        ErrorCode::OverQuota => failure.with_status(StatusCode::SERVICE_UNAVAILABLE),
        _ => failure,
    })
}

async fn find(caller: &Caller, token: &str, wait: Duration) -> ApiResult<Option<JobInfo>> {
    let found = stored::find(caller, &token.trim().replace('-', "").to_ascii_lowercase(), wait).await?;
    Ok(found.filter(|job| job.kind == JobKind::Judge0))
}

async fn view(caller: &Caller, job: Option<JobInfo>, parameters: &Parameters) -> ApiResult<Option<Value>> {
    let Some(job) = job else { return Ok(None) };
    view::show(&caller.service, &job, parameters.fields.as_deref(), parameters.encoding()).await
}

async fn view_one(caller: &Caller, job: Option<JobInfo>, parameters: &Parameters) -> ApiResult<Json<Value>> {
    job.iter().try_for_each(|job| stored::reserve_for(caller, job))?;
    let shown = view(caller, job, parameters).await?;
    shown
        .map(Json)
        .ok_or_else(|| Failure::new(ErrorCode::NotFound, "there is no such submission. It may have expired"))
}

async fn create(
    caller: Caller,
    Query(parameters): Query<Parameters>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Response> {
    let bytes = body::read_all(&caller, body).await?;
    let is_form = headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/x-www-form"));
    // curl gives JSON that type too.
    let fields: Map<String, Value> = match is_form && !bytes.trim_ascii_start().starts_with(b"{") {
        true => {
            form_urlencoded::parse(&bytes).take(64).map(|(name, value)| (name.into(), value.into())).collect()
        }
        false => body::parse(&bytes)?,
    };
    let added = add(&caller, vec![checked(&caller, fields.into(), parameters.encoding()).await?]).await?;
    let token = added.first().map(|job| view::token(&job.id)).unwrap_or_default();
    if !is_true(parameters.wait.as_deref()) {
        return Ok((StatusCode::CREATED, Json(json!({"token": token}))).into_response());
    }
    // The submission exists whatever becomes of the answer, so the client gets its token.
    let shown = async { view_one(&caller, find(&caller, &token, NO_TIMEOUT).await?, &parameters).await };
    let shown = shown.await.unwrap_or_else(|failure| Json(json!({"token": token, "error": failure.message})));
    Ok((StatusCode::CREATED, shown).into_response())
}

async fn show(
    caller: Caller,
    PathId(token): PathId,
    Query(parameters): Query<Parameters>,
) -> ApiResult<Json<Value>> {
    view_one(&caller, find(&caller, &token, Duration::ZERO).await?, &parameters).await
}

async fn delete(
    caller: Caller,
    PathId(token): PathId,
    Query(parameters): Query<Parameters>,
) -> ApiResult<Json<Value>> {
    let job = find(&caller, &token, Duration::ZERO).await?;
    if job.as_ref().is_some_and(|job| !job.state.has_ended()) {
        return Err(Failure::new(
            ErrorCode::InvalidRequest,
            "the submission cannot be deleted before it has finished",
        ));
    }
    let parameters = Parameters { base64_encoded: Some("true".into()), ..parameters };
    let shown = view_one(&caller, job.clone(), &parameters).await?;
    Jobs::of(&caller.service)
        .store
        .remove(&caller.tenant.name, &job.map(|job| job.id).unwrap_or_default())
        .await?;
    Ok(shown)
}

fn check_batch(count: usize) -> ApiResult<()> {
    match count {
        1..=MAX_BATCH => Ok(()),
        _ => Err(Failure::new(
            ErrorCode::InvalidRequest,
            format!("a batch has from 1 to {MAX_BATCH} submissions"),
        )),
    }
}

async fn create_batch(
    caller: Caller,
    Query(parameters): Query<Parameters>,
    JsonBody(batch): JsonBody<Batch>,
) -> ApiResult<Response> {
    check_batch(batch.submissions.len())?;
    let (mut jobs, mut answers) = (Vec::new(), Vec::new());
    for fields in batch.submissions {
        match checked(&caller, fields, parameters.encoding()).await {
            Ok(job) => answers.push(json!({"token": view::token(&jobs.push_mut(job).id)})),
            Err(failure) if failure.status().is_server_error() => return Err(failure),
            Err(failure) => answers.push(error_body(&failure)),
        }
    }
    let status = if add(&caller, jobs).await?.is_empty() {
        StatusCode::UNPROCESSABLE_ENTITY
    } else {
        StatusCode::CREATED
    };
    Ok((status, Json(answers)).into_response())
}

async fn show_batch(caller: Caller, Query(parameters): Query<Parameters>) -> ApiResult<Json<Value>> {
    let tokens = Vec::from_iter(
        parameters.tokens.iter().flat_map(|tokens| tokens.split(',')).filter(|token| !token.is_empty()),
    );
    check_batch(tokens.len())?;
    let mut submissions = Vec::new();
    for token in tokens {
        let job = find(&caller, token, Duration::ZERO).await?;
        job.iter().try_for_each(|job| stored::reserve_for(&caller, job))?;
        submissions.push(view(&caller, job, &parameters).await?);
    }
    Ok(Json(json!({"submissions": submissions})))
}

/// A list of complaints under the field's name, or else one under `error`.
fn error_body(failure: &Failure) -> Value {
    let Some(field) = failure.field.as_deref().filter(|field| !["body", "query"].contains(field)) else {
        return json!({"error": failure.message});
    };
    let why = failure
        .message
        .strip_prefix(field)
        .and_then(|rest| rest.strip_prefix(": "))
        .unwrap_or(&failure.message);
    let theirs = FIELDS.iter().find(|(ours, _)| *ours == field).map_or(field, |(_, theirs)| theirs);
    json!({theirs: [why]})
}

/// Puts an error in Judge0's form.
async fn convert_error(mut response: Response) -> Response {
    if let Some(failure) = response.extensions().get::<Failure>() {
        let body = error_body(failure);
        if body.get("error").is_none() {
            *response.status_mut() = StatusCode::UNPROCESSABLE_ENTITY;
        }
        *response.body_mut() = Json(body).into_response().into_body();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}
