//! The lasting shell of a long-lived sandbox.

use std::future::poll_fn;
use std::pin::pin;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::audit_record::AuditRecord;
use super::auth::{Caller, TenantSandbox};
use super::body::JsonBody;
use super::events::EncodedOutput;
use super::job::Encoding;
use super::openapi::results::ExecOutput;
use super::{limits, offload, session};
use crate::service::failure::ApiResult;
use crate::service::reservation::Reservation;
use crate::service::shell_reservation::{release_if_ended, take_turn};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"command": "cd /tmp && export A=1"})))]
pub(super) struct ShellCommand {
    /// Input for Bash, of at most 1 MiB. It may have several lines.
    command: String,
    timeout: Option<Value>,
    /// Whether both streams arrive as `stdout`, in the order that they were written.
    merge_output: Option<bool>,
    /// The encoding of the output.
    encoding: Option<Encoding>,
}

/// Run a command line in the sandbox's lasting shell
///
/// The folder, variables, functions and background jobs carry over between commands, which run one at a time.
/// Whatever the guest does is a 200. A timeout, or a client that disconnects, interrupts the command.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/shell", operation_id = "run_in_shell", tag = "runs",
    request_body = ShellCommand, responses((status = 200, description = "What it did", body = ExecOutput))
)]
pub(super) async fn run(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    JsonBody(request): JsonBody<ShellCommand>,
) -> ApiResult<Response> {
    let timeout = limits::timeout(&live.policy.policy, request.timeout.as_ref())?;
    let command = stockade::ShellCommand::new(request.command);
    let command = timeout.into_iter().fold(command, stockade::ShellCommand::timeout);
    let command = if request.merge_output == Some(true) { command.merge_output() } else { command };
    let mut record = AuditRecord::new(&caller, "shell", Some(&live), live.policy.name.clone(), None)?;
    let (shell, id_header) = (live.sandbox.shell(), record.id_header());

    let mut reserved = take_turn(&live).await;
    let slot = session::admit(&caller, &live, &mut reserved, &mut record).await?;
    let mut running = pin!(shell.run(command));
    // If the shell turns out to have just ended, `run` starts another, beside any jobs that the old one left.
    let result = poll_fn(|context| {
        let polled = running.as_mut().poll(context);
        reserved.iter_mut().filter(|_| polled.is_pending()).for_each(Reservation::cover_orphans);
        polled
    })
    .await;
    let result = record.close(result);
    if let Ok(out) = &result
        && let Some(reservation) = reserved.take_if(|_| out.background.is_some())
    {
        reservation.release_after(out).await;
    }
    release_if_ended(&shell, &mut reserved).await;
    drop(reserved);
    slot.release().await;
    let out = EncodedOutput(result?, request.encoding.unwrap_or_default());
    Ok((id_header, offload::json(offload::output_size(&out.0), out)).into_response())
}

/// End the sandbox's lasting shell
///
/// It kills the shell, its jobs and any command that is running or waiting. The next command starts a new one.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/shell", operation_id = "reset_shell", tag = "runs",
    responses((status = 204, description = "Its memory is free"))
)]
pub(super) async fn reset(TenantSandbox(live): TenantSandbox) -> StatusCode {
    let shell = live.sandbox.shell();
    // Each command that was waiting starts another shell, and would hold this call up for its whole timeout.
    let end_each = async {
        loop {
            shell.reset().await;
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    let mut reserved = tokio::select! {
    biased;
    reserved = take_turn(&live) => reserved,
    never = end_each => never,
    };
    shell.reset().await;
    release_if_ended(&shell, &mut reserved).await;
    StatusCode::NO_CONTENT
}
