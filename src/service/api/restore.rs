//! Brings back a sandbox that a restart or a pause parked, and tells its client what that ended.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde_json::{Value, json};
use stockade::{CellOutput, ExecOutput, Judgement};

use super::auth::Caller;
use super::{body, e2b, routing, sandboxes};
use crate::logging::timestamp;
use crate::service::cluster::Place;
use crate::service::expiry::Deadline;
use crate::service::failure::{ApiResult, Failure};
use crate::service::internal_error;
use crate::service::live_sandboxes::{Listed, LiveSandbox, no_such_sandbox};

pub(super) const PROCESSES_ARE_GONE: &str = "A restart of the service ended the processes from before it";
const NOTE: &str = "the service restarted since the last command. The workspace and the home folder were kept, and the \
                    processes, the shell's state and the interpreters' variables are gone";

/// The request that would make it again, and how it is shown meanwhile.
pub(crate) fn describe_for_parking(
    live: &LiveSandbox,
    deadline: Option<Deadline>,
    is_paused: bool,
) -> (Value, Value) {
    let (mut request, mut description) = (Value::clone(&live.request), sandboxes::describe(live));
    request["labels"] = json!(live.labels);
    (description.parked, description.paused) = (true, is_paused);
    description.deadline = deadline.map(|it| timestamp(it.at));
    (request, json!(description))
}

/// As `GET /v1/sandboxes/{id}` shows it.
pub(crate) fn describe_sandbox(live: &LiveSandbox) -> Value {
    json!(sandboxes::describe(live))
}

/// What a cluster knows of a sandbox that this node lacks.
pub(super) async fn elsewhere(caller: &Caller, id: &str) -> ApiResult<Option<Place>> {
    let Some(cluster) = caller.service.state.cluster() else { return Ok(None) };
    routing::place_of(cluster, &caller.tenant, id).await
}

/// One of the caller's sandboxes. If restoring it fails, it stays parked.
pub(super) async fn find(caller: &Caller, id: &str) -> ApiResult<Arc<LiveSandbox>> {
    find_or_restore(caller, id, true).await
}

/// As [`find`], but one that was paused stays so and is not found, unless it was made to resume on use.
pub(super) async fn find_unless_paused(caller: &Caller, id: &str) -> ApiResult<Arc<LiveSandbox>> {
    find_or_restore(caller, id, false).await
}

/// What this node has of a sandbox, once any pause that is under way has ended.
async fn settled(caller: &Caller, id: &str) -> Option<Listed> {
    loop {
        match caller.tenant.sandboxes.find(id) {
            Some(Listed::Live(live)) if live.is_pausing.load(Ordering::Relaxed) => {
                drop(live.turn.lock().await)
            }
            found => return found,
        }
    }
}

pub(super) async fn is_paused(caller: &Caller, id: &str) -> ApiResult<bool> {
    Ok(match settled(caller, id).await {
        Some(Listed::Live(_)) => false,
        Some(Listed::Parked(parked)) => parked.record.is_paused(),
        None => elsewhere(caller, id).await?.as_ref().is_some_and(stays_paused),
    })
}

/// Whether only a request to resume it restores it.
pub(super) fn stays_paused(place: &Place) -> bool {
    matches!(place, Place::Parked { description } if e2b::stays_paused(description))
}

async fn find_or_restore(caller: &Caller, id: &str, resumes: bool) -> ApiResult<Arc<LiveSandbox>> {
    let parked = match settled(caller, id).await {
        Some(Listed::Live(live)) => return Ok(live),
        Some(Listed::Parked(parked)) if resumes || parked.record.is_restored_on_use() => parked,
        Some(Listed::Parked(_)) => return Err(no_such_sandbox()),
        None => {
            let place = elsewhere(caller, id).await?;
            return Err(routing::absence(place.filter(|place| resumes || !stays_paused(place))));
        }
    };
    let (scope, caller) = (&caller.scope, caller.clone());
    let restore = async move {
        let _turn = parked.turn.lock().await;
        if !caller.tenant.sandboxes.has_parked(&parked) {
            return caller.tenant.sandboxes.get(&parked.id);
        }
        let mut new: sandboxes::NewSandbox = body::read(&parked.record.request, "id")?;
        (new.deadline, new.has_e2b_account) = (parked.record.deadline, parked.record.has_e2b_account);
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
    Failure::invalid(
        "id",
        format!("the sandbox cannot be restored under the present config: {}", failure.message),
    )
    .with_hint("Its files are kept until it expires. Ask the operator")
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
