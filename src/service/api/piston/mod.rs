//! Piston's v2 routes, for clients that were written against it.

mod request;
mod result;

use std::collections::HashSet;

use axum::Json;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use request::ExecuteRequest;
use result::{ExecuteResponse, InterleavedOutput};
use serde::Serialize;
use stockade::Language;
use utoipa::ToSchema;

use super::auth::Caller;
use super::body;
use super::offload;
use super::prepared_job::PreparedJob;
use crate::service::Service;
use crate::service::failure::{ApiResult, Failure};

/// Piston's names for the built-in languages, where they differ from Stockade's. The first is the canonical
/// one.
const NAMES: [(&str, &[&str]); 10] = [
    ("python", &["python", "py3", "python3.10"]),
    ("javascript", &["javascript", "node-javascript", "node-js"]),
    ("typescript", &["typescript", "node-ts", "tsc", "typescript5", "ts5"]),
    ("c", &["c", "gcc"]),
    ("cpp", &["c++", "g++"]),
    ("csharp", &["csharp", "mono", "mono-csharp", "mono-c#", "mono-cs", "csharp.net", "c#.net"]),
    ("ruby", &["ruby", "ruby3"]),
    ("r", &["rscript"]),
    ("pascal", &["pascal", "pp"]),
    ("sql", &["sqlite3"]),
];

#[derive(Serialize, ToSchema)]
#[schema(as = PistonRuntime)]
pub(super) struct Runtime {
    language: String,
    version: String,
    aliases: Vec<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = PistonError)]
pub(super) struct PistonError {
    message: String,
}

impl Runtime {
    pub fn into_names(self) -> impl Iterator<Item = String> {
        [self.language].into_iter().chain(self.aliases)
    }
}

/// `python` for `python@3.12`, and any other language for itself.
pub(super) fn first_version<'a>(service: &'a Service, language: &'a Language) -> &'a Language {
    let base = language.name().split_once('@').and_then(|(base, _)| service.stockade.language(base).ok());
    base.unwrap_or(language)
}

/// An image may have any language, and its versions are not known.
pub(super) fn installed(service: &Service, has_image: bool) -> impl Iterator<Item = (&Language, Runtime)> {
    service.stockade.languages().iter().filter_map(move |language| {
        let version = if has_image { "0" } else { service.versions.get(language.name())? };
        // Piston's versions are semver, so pad or cut ours to three numbers.
        let numbers = version.split('.').map(|part| part.parse().unwrap_or(0_u64));
        let version =
            Vec::from_iter(numbers.chain([0, 0]).take(3).map(|number| number.to_string())).join(".");
        let first = first_version(service, language);
        let theirs = NAMES.iter().filter(|(ours, _)| *ours == first.name()).flat_map(|(_, names)| *names);
        let ours = [first, language]
            .into_iter()
            .flat_map(|one| [one.name()].into_iter().chain(one.aliases().iter().map(String::as_str)));
        let mut seen = HashSet::new();
        let mut names = theirs.copied().chain(ours).filter(|name| seen.insert(*name));
        let (name, aliases) = (names.next()?, names.map(str::to_owned).collect());
        Some((language, Runtime { language: name.into(), version, aliases }))
    })
}

/// List the languages, as Piston does
#[utoipa::path(get, path = "/api/v2/runtimes", operation_id = "piston_runtimes", tag = "piston", responses(
    (status = 200, description = "Those that are installed", body = Vec<Runtime>)
))]
pub(super) async fn runtimes(caller: Caller) -> ApiResult<Json<Vec<Runtime>>> {
    let has_image = caller.tenant.effective().policy(None)?.policy.image_name().is_some();
    Ok(Json(installed(&caller.service, has_image).map(|(_, runtime)| runtime).collect()))
}

/// Run a program, as Piston does, under your first policy
#[utoipa::path(post, path = "/api/v2/execute", operation_id = "piston_execute", tag = "piston", request_body = ExecuteRequest,
    responses((status = 200, description = "What it did", body = ExecuteResponse))
)]
pub(super) async fn execute(
    caller: Caller,
    headers: HeaderMap,
    body: axum::body::Body,
) -> ApiResult<Response> {
    // CSRF protection for a keyless service: a web page can POST any type but JSON without a CORS preflight.
    // Only browsers are checked, which always send `Origin`, because some of Piston's clients send no type.
    let kind = headers.get(header::CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
    if headers.contains_key(header::ORIGIN) && !kind.is_some_and(|kind| kind.starts_with(b"application/json"))
    {
        let failure = Failure::invalid("Content-Type", "requests must be of type application/json");
        return Err(failure.with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE));
    }
    let request: ExecuteRequest = body::parse(&body::read_all(&caller, body).await?)?;
    let effective = caller.tenant.effective();
    let mut policy = effective.policy(None)?;
    let has_image = policy.policy.image_name().is_some();
    let any_version = effective.config.piston_any_version || has_image;
    let (language, runtime) = request.runtime(installed(&caller.service, has_image), any_version)?;
    policy.policy = request.narrow(policy.policy)?;
    let mut interleaved = InterleavedOutput::new(&policy.policy);
    let task = request.into_job(language)?.take_task(&caller.service.stockade, &policy.policy)?;
    let mut running = PreparedJob::new(&caller, "piston", None, policy, task)?.spawn().await?;
    while let Some(event) = running.child.next_event().await {
        interleaved.add(&event);
    }
    let out = running.finish().await?;
    Ok(offload::if_large(offload::output_size(&out), || {
        Json(ExecuteResponse::new(runtime, &out, interleaved)).into_response()
    }))
}

/// Puts an error in Piston's form.
pub(super) async fn convert_error(mut response: Response) -> Response {
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        if response.status() == StatusCode::CONFLICT {
            *response.status_mut() = StatusCode::BAD_REQUEST;
        }
        *response.body_mut() = Json(PistonError { message: failure.message }).into_response().into_body();
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}
