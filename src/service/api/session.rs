//! Admits a request to a shell or an interpreter, whose process lasts between requests.

use stockade::Stage;

use super::audit_record::AuditRecord;
use super::auth::Caller;
use super::prepared_job::memory_for;
use crate::service::admission::Resources;
use crate::service::descriptors;
use crate::service::failure::ApiResult;
use crate::service::live_sandboxes::{LiveSandbox, no_such_sandbox};
use crate::service::reservation::Reservation;

/// Fills `reserved` with what the process needs, unless it has that. Returns the request's own slot under
/// `max_concurrent`. The caller has the lock on `reserved`, so a request holds no slot while it waits for its turn.
pub(super) async fn admit(
    caller: &Caller,
    live: &LiveSandbox,
    reserved: &mut Option<Reservation>,
    record: &mut AuditRecord,
) -> ApiResult<Reservation> {
    let need = match reserved {
        Some(_) => Resources::command(0),
        None => Resources::command(memory_for(caller, &live.policy.policy.limits_of(Stage::Run))?)
            .with_descriptors(descriptors::PER_COMMAND),
    };
    let mut claim = tokio::select! {
        biased;
        claim = live.account.claim(need) => claim?,
        () = live.stopped() => return Err(no_such_sandbox()),
    };
    let slot = claim.take_slot();
    reserved.get_or_insert_with(|| record.reservation_for(live, claim));
    record.open();
    Ok(slot.into())
}
