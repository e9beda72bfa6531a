//! The parts of the OpenAPI document that all routes share.

mod constraints;
pub(super) mod pattern;
pub(super) mod results;

use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa::openapi::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

use super::piston;
use crate::service::Service;
use crate::service::failure::ErrorBody;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "Stockade", description = "Runs untrusted code. Another tenant's id is a 404."),
    security(("key" = [])),
    components(schemas(ErrorBody, piston::PistonError, super::job::TerminalSize))
)]
struct BaseDocument;

pub(super) fn base_document() -> OpenApi {
    let mut document = <BaseDocument as utoipa::OpenApi>::openapi();
    let key = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("key", key);
    document.info.contact = None;
    document
}

/// Adds what cannot be derived, and returns the JSON.
pub(super) fn finish(document: &OpenApi, service: &Service) -> String {
    let mut document = json!(document);
    let (mut on_sandbox, mut on_process) = (Map::new(), Map::new());
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in item.as_object_mut().into_iter().flatten() {
            complete_operation(path, method, operation);
            if let Some(name) = operation["operationId"].as_str()
                && path.starts_with("/v1/sandboxes/{id}")
            {
                if path.contains("{process}") {
                    let parameters = json!({"id": "$request.path.id", "process": NEW_ID});
                    on_process.insert(name.into(), json!({"operationId": name, "parameters": parameters}));
                } else {
                    on_sandbox.insert(name.into(), link(name));
                }
            }
        }
    }
    let paths = &mut document["paths"];
    paths["/v1/sandboxes"]["post"]["responses"]["201"]["links"] = on_sandbox.into();
    let start_process = &mut paths["/v1/sandboxes/{id}/processes"]["post"];
    start_process["responses"]["201"]["links"] = on_process.into();
    start_process["requestBody"]["content"]["application/json"]["schema"] =
        constraints::reference("ProcessJob");
    paths["/v1/judge"]["post"]["requestBody"]["content"]["application/json"]["schema"] =
        constraints::reference("JudgeJob");
    paths["/v1/jobs"]["post"]["responses"]["202"]["links"] =
        json!({"get_job": link("get_job"), "cancel_job": link("cancel_job")});
    paths["/v1/blobs"]["post"]["responses"]["201"]["links"] =
        json!({"get_blob": link("get_blob"), "delete_blob": link("delete_blob")});
    paths["/v1/sandboxes/{id}/snapshots"]["post"]["responses"]["201"]["links"] = json!({
        "delete_snapshot": link("delete_snapshot"),
        "resume": {"operationId": "create_sandbox", "requestBody": {"snapshot": NEW_ID}},
    });
    constraints::add_to(&mut document["components"]["schemas"], service);
    format!("{document:#}")
}

const NEW_ID: &str = "$response.body#/id";

fn link(operation: &str) -> Value {
    json!({"operationId": operation, "parameters": {"id": NEW_ID}})
}

/// Adds the ids in the path, the pattern of the `path` parameter, the error responses and the
/// header that every response has.
fn complete_operation(path: &str, method: &str, operation: &mut Value) {
    let form = if path.starts_with("/api/") { piston::PistonError::name() } else { ErrorBody::name() };
    let content = json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{form}")}}});
    let errors = [
        ("4XX", "The request is at fault, or cannot be done here. A 429 has `Retry-After`"),
        ("500", "A fault in the service or its host"),
        ("503", "The service is draining, or cannot build a sandbox"),
    ];
    for (status, about) in errors {
        operation["responses"][status] = json!({"description": about, "content": content});
    }
    let request_id =
        json!({"description": "The request's id in the service's logs", "schema": {"type": "string"}});
    for response in operation["responses"].as_object_mut().into_iter().flat_map(Map::values_mut) {
        response["headers"]["X-Request-Id"] = request_id.clone();
    }
    // An optional body may be absent, but not `null`.
    let bodies = operation.pointer_mut("/requestBody/content").and_then(Value::as_object_mut);
    for body in bodies.into_iter().flat_map(Map::values_mut) {
        let mut choices = body.pointer("/schema/oneOf").and_then(Value::as_array).into_iter().flatten();
        if let Some(schema) = choices.find(|choice| choice["type"] != "null").cloned() {
            body["schema"] = schema;
        }
    }
    if path.contains("{id}") {
        let ids = ["id", "process"].into_iter().filter(|name| path.contains(&format!("{{{name}}}")));
        let describe =
            |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
        let mut parameters = Vec::from_iter(ids.map(describe));
        parameters.extend(operation["parameters"].as_array().into_iter().flatten().cloned());
        for parameter in parameters.iter_mut().filter(|parameter| parameter["name"] == "path") {
            let form = if method == "delete" { pattern::REMOVABLE } else { pattern::NAME };
            parameter["schema"]["pattern"] = form.into();
        }
        operation["parameters"] = parameters.into();
    }
}
