//! The Python interpreters of a long-lived sandbox.

use std::path::PathBuf;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::OwnedMutexGuard;
use utoipa::{IntoParams, ToSchema};

use super::audit_record::AuditRecord;
use super::auth::{Caller, TenantSandbox};
use super::body::{JsonBody, Query};
use super::events::JobEvent;
use super::openapi::results::CellOutput;
use super::{limits, offload, session, sse};
use crate::service::failure::ApiResult;
use crate::service::interpreters::LiveInterpreter;
use crate::service::live_sandboxes::LiveSandbox;
use crate::service::reservation::Reservation;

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

/// A cell that has been admitted, and has the interpreter to itself.
pub(super) struct Turn {
    python: Arc<LiveInterpreter>,
    reserved: OwnedMutexGuard<Option<Reservation>>,
    /// The interpreter starts with this cell.
    is_first: bool,
    slot: Reservation,
    record: AuditRecord,
}

impl Turn {
    /// `cwd` is for an interpreter that is new.
    pub async fn take(
        caller: &Caller,
        live: &Arc<LiveSandbox>,
        name: Option<String>,
        cwd: Option<PathBuf>,
    ) -> ApiResult<Self> {
        let mut record =
            AuditRecord::new(caller, "python", Some(live), live.policy.name.clone(), Some("python".into()))?;
        let python = live.interpreters.get_or_add(&live.sandbox, name, cwd)?;
        let mut reserved = python.reserved.clone().lock_owned().await;
        let is_first = reserved.is_none();
        let slot = session::admit(caller, live, &mut reserved, &mut record).await?;
        Ok(Self { python, reserved, is_first, slot, record })
    }

    pub async fn spawn(
        self,
        cell: stockade::Cell,
    ) -> ApiResult<impl stream::Stream<Item = JobEvent> + use<>> {
        match self.python.interpreter.spawn(cell).await {
            Ok(running) => Ok(events(running, self)),
            Err(error) => Err(self.finish(Err(error.clone())).await.err().unwrap_or_else(|| error.into())),
        }
    }

    async fn finish(
        mut self,
        result: stockade::Result<stockade::CellOutput>,
    ) -> ApiResult<stockade::CellOutput> {
        let result = self.record.close(result);
        let has_ended = result.as_ref().map_or(self.is_first, |out| out.exit_code.is_some());
        if let Some(reservation) = self.reserved.take_if(|_| has_ended) {
            reservation.release().await;
        }
        drop(self.reserved);
        self.slot.release().await;
        result
    }
}

/// Run a cell in the sandbox's Python interpreter
///
/// Variables last between cells, which run one at a time. Whatever the guest does is a 200. A timeout, or a
/// client that disconnects, interrupts the cell. With `Accept: text/event-stream` the answer is the events `start`,
/// `stdout`, `stderr` and `display`, then `result` or `error`.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/python", operation_id = "run_cell", tag = "runs", request_body = Cell,
    params(InterpreterQuery),
    responses((status = 200, description = "What it did", body = CellOutput))
)]
pub(super) async fn run(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    headers: HeaderMap,
    Query(query): Query<InterpreterQuery>,
    JsonBody(Cell { code, timeout }): JsonBody<Cell>,
) -> ApiResult<Response> {
    let timeout = limits::timeout(&live.policy.policy, timeout.as_ref())?;
    let cell = timeout.into_iter().fold(stockade::Cell::new(code), stockade::Cell::timeout);
    let turn = Turn::take(&caller, &live, query.name.map(|name| name.0), None).await?;
    let (id, id_header) = (turn.record.run.id.clone(), turn.record.id_header());
    if sse::is_wanted(&headers) {
        return Ok((id_header, sse::respond(caller, id, turn.spawn(cell).await?)).into_response());
    }
    let result = turn.python.interpreter.run(cell).await;
    let out = turn.finish(result).await?;
    Ok((id_header, offload::json(offload::cell_size(&out), out)).into_response())
}

fn events(running: stockade::RunningCell, turn: Turn) -> impl stream::Stream<Item = JobEvent> {
    stream::unfold(Some((running, turn)), async |state| {
        let (mut running, turn) = state?;
        while let Some(event) = running.next_event().await {
            if let Some(job_event) = JobEvent::from_cell_event(event) {
                return Some((job_event, Some((running, turn))));
            }
        }
        let result = turn.finish(running.wait().await).await;
        Some((
            result.map_or_else(|error| JobEvent::Error { error }, |out| JobEvent::CellResult(out.into())),
            None,
        ))
    })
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
    end(&live, &query.name.map(|name| name.0)).await;
    StatusCode::NO_CONTENT
}

pub(super) async fn end(live: &LiveSandbox, name: &Option<String>) {
    if let Some(python) = live.interpreters.get(name) {
        let mut reserved = python.reserved.lock().await;
        python.interpreter.restart().await;
        if let Some(reservation) = reserved.take() {
            reservation.release().await;
        }
    }
}
