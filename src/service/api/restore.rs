//! Brings back a sandbox that a restart parked, and tells its client what the restart ended.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use stockade::{CellOutput, ExecOutput, Judgement};

use super::auth::Caller;
use super::{body, routing, sandboxes};
use crate::service::cluster::Place;
use crate::service::failure::{ApiResult, Failure};
use crate::service::internal_error;
use crate::service::live_sandboxes::LiveSandbox;

pub(super) const PROCESSES_ARE_GONE: &str = "A restart of the service ended the processes from before it";
const NOTE: &str = "the service restarted since the last command. The workspace and the home folder were kept, and the \
                    processes, the shell's state and the interpreters' variables are gone";

/// The request that would make it again, and how it is shown meanwhile.
pub(crate) fn describe_for_parking(live: &LiveSandbox) -> (Value, Value) {
    let (mut request, mut description) = (Value::clone(&live.request), sandboxes::describe(live));
    request["labels"] = json!(live.labels);
    description.parked = true;
    (request, json!(description))
}

/// As `GET /v1/sandboxes/{id}` shows it.
pub(crate) fn describe_sandbox(live: &LiveSandbox) -> Value {
    json!(sandboxes::describe(live))
}

/// One of the caller's sandboxes that is running on this host.
pub(super) fn local(caller: &Caller, id: &str) -> Option<Arc<LiveSandbox>> {
    caller.tenant.sandboxes.get(id).ok().filter(|live| !live.is_disowned())
}

/// What a cluster knows of one that is not.
pub(super) async fn elsewhere(caller: &Caller, id: &str) -> ApiResult<Option<Place>> {
    let Some(cluster) = caller.service.state.cluster() else { return Ok(None) };
    routing::place_of(cluster, &caller.tenant, id).await
}

/// One of the caller's sandboxes. If restoring it fails, it stays parked.
pub(super) async fn find(caller: &Caller, id: &str) -> ApiResult<Arc<LiveSandbox>> {
    let Some(parked) = caller.tenant.sandboxes.parked(id) else {
        return match local(caller, id) {
            Some(live) => Ok(live),
            None => Err(routing::absence(elsewhere(caller, id).await?)),
        };
    };
    let (scope, caller) = (&caller.scope, caller.clone());
    let restore = async move {
        let _turn = parked.turn.lock().await;
        if caller.tenant.sandboxes.parked(&parked.id).is_none() {
            return caller.tenant.sandboxes.get(&parked.id);
        }
        let new = body::read(&parked.record.request, "id")?;
        sandboxes::make(&caller, new, Some(parked.clone())).await.map_err(not_restored)
    };
    // On a task of its own, so that a client who hangs up cannot leave it neither parked nor listed.
    tokio::spawn(scope.run(restore)).await.map_err(|cause| internal_error("restore a sandbox", cause))?
}

/// The request that is at fault was made long ago, under a config that has changed since.
fn not_restored(failure: Failure) -> Failure {
    if failure.status().is_server_error() || failure.code == stockade::ErrorCode::OverQuota {
        return failure;
    }
    Failure::invalid("id", format!("the sandbox cannot be restored after the restart: {}", failure.message))
        .with_hint("Its files are kept until it has been idle too long. Ask the operator")
        .with_status(axum::http::StatusCode::CONFLICT)
}

/// The first result after a restart says so.
pub(super) trait MentionsRestart {
    fn mention_restart(&mut self, _: &LiveSandbox) {}
}

impl MentionsRestart for Judgement {}

impl MentionsRestart for ExecOutput {
    fn mention_restart(&mut self, live: &LiveSandbox) {
        if live.must_tell_command.swap(false, Ordering::Relaxed) {
            self.add_note(NOTE);
        }
    }
}

impl MentionsRestart for CellOutput {
    fn mention_restart(&mut self, live: &LiveSandbox) {
        self.state_lost |= live.must_tell_cell.swap(false, Ordering::Relaxed);
    }
}
