//! The Python interpreter of a long-lived sandbox.

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use stockade::Stage;
use utoipa::ToSchema;

use super::auth::{Caller, TenantSandbox};
use super::body::JsonBody;
use super::limits::narrow;
use super::offload;
use super::openapi::results::CellOutput;
use super::prepared_job::{AuditRecord, memory_for};
use crate::service::admission::Resources;
use crate::service::descriptors;
use crate::service::failure::ApiResult;
use crate::service::live_sandboxes::{Reservation, no_such_sandbox};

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
    responses((status = 200, description = "What it did", body = CellOutput))
)]
pub(super) async fn run(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    JsonBody(Cell { code, timeout }): JsonBody<Cell>,
) -> ApiResult<Response> {
    let mut policy = live.policy.policy.clone();
    if let Some(timeout) = timeout {
        policy = narrow(policy, Stage::Run, "timeout", &timeout, "timeout")?;
    }
    let limits = policy.limits_of(Stage::Run);
    let cell = limits.timeout.into_iter().fold(stockade::Cell::new(code), stockade::Cell::timeout);
    let memory = memory_for(&caller, &limits)?;
    let mut record =
        AuditRecord::new(&caller, "python", Some(&live), live.policy.name.clone(), Some("python".into()))?;
    // The command slot is taken last, so a cell holds none while it waits for an earlier cell or for memory.
    let account = &caller.tenant.account;
    let mut reserved = live.interpreter_memory.lock().await;
    let is_first = reserved.is_none();
    let admit = async {
        let need = Resources::memory(memory).with_descriptors(descriptors::for_command(&policy));
        let fresh = if is_first { Some(account.admit(need).await?) } else { None };
        ApiResult::Ok((fresh, account.admit(Resources::command(0)).await?))
    };
    let (fresh, permit) = tokio::select! {
        biased;
        admitted = admit => admitted?,
        () = live.sandbox.stopped() => return Err(no_such_sandbox()),
    };
    *reserved = reserved.take().or(fresh);
    let reservation = Reservation::new(permit, Some(&live));
    record.open();
    let result = live.interpreter.run(cell).await;
    if result.as_ref().map_or_else(|_| is_first || live.sandbox.is_stopped(), |out| out.exit_code.is_some()) {
        live.release_interpreter(&mut reserved).await;
    }
    drop(reserved);
    record.close(reservation, result).await.map(|out| offload::json(output_size(&out), out))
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
    responses((status = 204, description = "Its memory is free"))
)]
pub(super) async fn restart(TenantSandbox(live): TenantSandbox) -> StatusCode {
    let mut reserved = live.interpreter_memory.lock().await;
    live.interpreter.restart().await;
    live.release_interpreter(&mut reserved).await;
    StatusCode::NO_CONTENT
}
