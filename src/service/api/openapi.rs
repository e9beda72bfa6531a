//! The parts of the OpenAPI document that all routes share.

pub(super) mod pattern;
mod rules;

use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

use super::job::Encoding;
use super::piston;
use crate::service::Service;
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

/// Adds what cannot be derived, and returns the JSON.
pub(super) fn finish(document: &OpenApi, service: &Service) -> String {
    let mut document = json!(document);
    let mut on_sandbox = Map::new();
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            complete(path, method, operation);
            if let Some(name) = operation["operationId"].as_str()
                && path.starts_with("/v1/sandboxes/{id}")
            {
                on_sandbox.insert(name.into(), link(name));
            }
        }
    }
    let paths = &mut document["paths"];
    paths["/v1/sandboxes"]["post"]["responses"]["201"]["links"] = on_sandbox.into();
    paths["/v1/sandboxes/{id}/snapshots"]["post"]["responses"]["201"]["links"] = json!({
        "delete_snapshot": link("delete_snapshot"),
        "resume": {"operationId": "create_sandbox", "requestBody": {"snapshot": NEW_ID}},
    });
    rules::tighten(&mut document["components"]["schemas"], service);
    format!("{document:#}")
}

const NEW_ID: &str = "$response.body#/id";

fn link(operation: &str) -> Value {
    json!({"operationId": operation, "parameters": {"id": NEW_ID}})
}

/// Adds a route's id, the form of its path and its errors.
fn complete(path: &str, method: &str, operation: &mut Value) {
    let form = if path.starts_with("/api/") { piston::Complaint::name() } else { Envelope::name() };
    let content = json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{form}")}}});
    let errors = [
        ("4XX", "The request is at fault, or cannot be done here. A 429 has `Retry-After`"),
        ("503", "The service is draining, or cannot build a sandbox"),
    ];
    for (status, about) in errors {
        operation["responses"][status] = json!({"description": about, "content": content});
    }
    // A body that may be left out may not be null.
    let bodies = operation.pointer_mut("/requestBody/content").and_then(Value::as_object_mut);
    for body in bodies.into_iter().flat_map(Map::values_mut) {
        let mut choices = body.pointer("/schema/oneOf").and_then(Value::as_array).into_iter().flatten();
        if let Some(schema) = choices.find(|choice| choice["type"] != "null").cloned() {
            body["schema"] = schema;
        }
    }
    if path.contains("{id}") {
        let id = json!({"name": "id", "in": "path", "required": true, "schema": {"type": "string"}});
        let mut parameters = vec![id];
        parameters.extend(operation["parameters"].as_array().into_iter().flatten().cloned());
        for parameter in parameters.iter_mut().filter(|parameter| parameter["name"] == "path") {
            let form = if method == "delete" { pattern::REMOVABLE } else { pattern::NAME };
            parameter["schema"]["pattern"] = form.into();
        }
        operation["parameters"] = parameters.into();
    }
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
