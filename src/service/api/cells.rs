//! The Python interpreters of a long-lived sandbox.

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::audit_record::AuditRecord;
use super::auth::{Caller, TenantSandbox};
use super::body::{JsonBody, Query};
use super::openapi::results::CellOutput;
use super::{limits, offload, session};
use crate::service::failure::ApiResult;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct InterpreterQuery {
    /// One of up to 8 more interpreters, each with variables of its own.
    #[param(value_type = Option<String>, nullable = false, pattern = "^[A-Za-z0-9_-]{1,64}$")]
    name: Option<InterpreterName>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct InterpreterName(String);

impl TryFrom<String> for InterpreterName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        match name.len() {
            1..=64 if is_plain => Ok(Self(name)),
            _ => Err("write 1 to 64 ASCII letters, digits, dashes and underscores"),
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Cell {
    /// At most 4 MiB.
    code: String,
    timeout: Option<Value>,
}

/// Run a cell in the sandbox's Python interpreter
///
/// Variables last between cells, which run one at a time. Whatever the guest does is a 200. A timeout, or a
/// client that disconnects, interrupts the cell.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/python", operation_id = "run_cell", tag = "runs", request_body = Cell,
    params(InterpreterQuery),
    responses((status = 200, description = "What it did", body = CellOutput))
)]
pub(super) async fn run(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<InterpreterQuery>,
    JsonBody(Cell { code, timeout }): JsonBody<Cell>,
) -> ApiResult<Response> {
    let timeout = limits::timeout(&live.policy.policy, timeout.as_ref())?;
    let cell = timeout.into_iter().fold(stockade::Cell::new(code), stockade::Cell::timeout);
    let mut record =
        AuditRecord::new(&caller, "python", Some(&live), live.policy.name.clone(), Some("python".into()))?;
    let python = live.interpreters.get_or_add(&live.sandbox, query.name.map(|name| name.0))?;
    let mut reserved = python.reserved.clone().lock_owned().await;
    let is_first = reserved.is_none();
    let slot = session::admit(&caller, &live, &mut reserved, &mut record).await?;
    let result = record.close(python.interpreter.run(cell).await);
    let has_ended =
        result.as_ref().map_or_else(|_| is_first || live.sandbox.is_stopped(), |out| out.exit_code.is_some());
    if let Some(reservation) = reserved.take_if(|_| has_ended) {
        reservation.release().await;
    }
    drop(reserved);
    slot.release().await;
    result.map(|out| offload::json(output_size(&out), out))
}

fn output_size(out: &stockade::CellOutput) -> usize {
    let of_rich = |rich: &stockade::Rich| {
        let texts = [&rich.html, &rich.markdown, &rich.latex, &rich.svg, &rich.json].into_iter().flatten();
        let images = rich.png.iter().chain(&rich.jpeg).map(Vec::len);
        texts.chain([&rich.text]).map(String::len).chain(images).sum::<usize>()
    };
    let of_error = |error: &stockade::Exception| {
        let frames = error.frames.iter().flat_map(|frame| [&frame.file, &frame.function, &frame.code]);
        frames.chain([&error.name, &error.message, &error.traceback]).map(String::len).sum::<usize>()
    };
    let streams = [out.stdout.bytes().len(), out.stderr.bytes().len()];
    let shown = out.value.iter().chain(&out.displays).map(of_rich);
    shown.chain(out.error.iter().map(of_error)).chain(out.files.iter().map(String::len)).chain(streams).sum()
}

/// End the sandbox's Python interpreter
///
/// It waits for a cell that is running. The next cell has no variables.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/python", operation_id = "restart_python", tag = "runs",
    params(InterpreterQuery),
    responses((status = 204, description = "Its memory is free"))
)]
pub(super) async fn restart(
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<InterpreterQuery>,
) -> StatusCode {
    if let Some(python) = live.interpreters.get(&query.name.map(|name| name.0)) {
        let mut reserved = python.reserved.lock().await;
        python.interpreter.restart().await;
        if let Some(reservation) = reserved.take() {
            reservation.release().await;
        }
    }
    StatusCode::NO_CONTENT
}
