//! The parts of the OpenAPI document that all routes share.

use utoipa::openapi::path::{ParameterBuilder, ParameterIn};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, Required, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};

use super::job::Encoding;
use super::piston;
use crate::service::failure::Envelope;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Stockade", description = "Runs untrusted code. Another tenant's id is a 404."),
    security(("key" = [])),
    components(schemas(Envelope, piston::Complaint))
)]
struct Outline;

pub(super) fn outline() -> OpenApi {
    let mut document = <Outline as utoipa::OpenApi>::openapi();
    let key = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", key);
    document.info.contact = None;
    document
}

/// Adds each route's id and its errors, and returns the JSON.
pub(super) fn finish(mut document: OpenApi) -> String {
    for (path, item) in &mut document.paths.paths {
        let form = if path.starts_with("/api/") { piston::Complaint::name() } else { Envelope::name() };
        let error = |about| {
            let content = Content::new(Some(Ref::from_schema_name(form.clone())));
            ResponseBuilder::new().description(about).content("application/json", content).build().into()
        };
        for operation in
            [&mut item.get, &mut item.put, &mut item.post, &mut item.delete].into_iter().flatten()
        {
            let responses = &mut operation.responses.responses;
            responses.insert("4XX".into(), error("The request is at fault. A 429 has `Retry-After`"));
            responses.insert("503".into(), error("The service is draining, or cannot build a sandbox"));
            if path.contains("{id}") {
                let id = ParameterBuilder::new()
                    .name("id")
                    .parameter_in(ParameterIn::Path)
                    .required(Required::True);
                operation
                    .parameters
                    .get_or_insert_default()
                    .insert(0, id.schema(Some(String::schema())).build().into());
            }
        }
    }
    document.to_pretty_json().unwrap_or_default()
}

// The library's types keep utoipa out of its API, so these describe their JSON. A test holds them to it.

/// What a job did.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub(super) struct ExecOutput {
    /// `exited`, `signaled`, `timed_out`, `cpu_limit`, `memory_limit`, `output_limit` or `cancelled`.
    status: String,
    /// The step that ended the job: `install`, `compile` or `run`.
    stage: String,
    /// The guest's own, 128+N for signal N, 137 for a limit, or 124 for a timeout.
    exit_code: i32,
    #[schema(required)]
    signal: Option<i32>,
    timed_out: bool,
    /// Past the `output` limit, the first and the last half.
    stdout: String,
    stderr: String,
    encoding: Encoding,
    /// All that was written, kept or not.
    stdout_bytes: u64,
    stderr_bytes: u64,
    stdout_truncated: bool,
    stderr_truncated: bool,
    duration_ms: f64,
    usage: Usage,
    /// Any of `memory`, `processes`, `disk` and `output`, fatal or not.
    limits_hit: Vec<String>,
    denials: Vec<Denial>,
    enforced: Enforced,
    /// The compile stage's own result, after it succeeded.
    #[schema(no_recursion, nullable = false)]
    compile: Option<Box<ExecOutput>>,
}

/// A figure that cannot be measured is null.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Usage {
    #[schema(required)]
    cpu_ms: Option<f64>,
    #[schema(required)]
    peak_memory_bytes: Option<u64>,
}

/// Something that the guest tried and was refused.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Denial {
    kind: String,
    name: String,
    count: u64,
}

/// The layers that were applied. A waived one is null.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Enforced {
    namespaces: Vec<String>,
    #[schema(required)]
    landlock_abi: Option<u32>,
    seccomp: bool,
    #[schema(required)]
    cgroup: Option<String>,
}
