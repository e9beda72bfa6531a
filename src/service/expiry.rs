//! When a long-lived sandbox ends by itself: at a deadline if it has one, and otherwise once it is idle.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use stockade::ErrorCode;
use tokio::time::{Instant, sleep_until};
use tracing::{error, info};

use super::live_sandboxes::LiveSandbox;
use super::parking::Cause;
use super::tenants::Tenant;
use super::{Service, parking};

/// After so many, a sandbox that was to pause at its deadline is deleted.
const MAX_FAILED_PAUSES: u32 = 3;
/// With less, a sandbox could pause again before the request that resumed it has reached it.
const MIN_RESUMED_TIME: Duration = Duration::from_secs(5);

/// This is stored, so a later version must read it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Deadline {
    pub at: SystemTime,
    /// How far off it was when it was set. A sandbox gets that long again when it resumes.
    pub timeout: Duration,
    /// Whether the sandbox is paused then, and not deleted.
    pub pauses: bool,
    /// Whether a request to it ends a pause, as connecting to it does.
    pub resumes_on_use: bool,
}

enum Expiry {
    Delete,
    Pause,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { at: SystemTime::now() + timeout, timeout, pauses: false, resumes_on_use: false }
    }

    pub fn moved(self, timeout: Duration) -> Self {
        Self { at: SystemTime::now() + timeout, timeout, ..self }
    }

    pub fn resumed(self) -> Self {
        Self { at: SystemTime::now() + self.timeout.max(MIN_RESUMED_TIME), ..self }
    }

    pub fn time_left(&self) -> Duration {
        self.at.duration_since(SystemTime::now()).unwrap_or_default()
    }
}

/// Takes the sandbox off the list when it stops, expires, or has lost its policy.
pub(super) async fn stop_when_expired(service: Arc<Service>, tenant: Arc<Tenant>, live: Arc<LiveSandbox>) {
    let deleted = async {
        let mut failures = 0;
        while let Expiry::Pause = expiry(&tenant, &live).await {
            let Err(cause) = parking::pause(&service, &tenant, &live, Cause::Deadline).await else {
                continue;
            };
            error!(
                tenant = tenant.name,
                sandbox = live.id,
                "cannot pause a sandbox at its deadline: {cause}"
            );
            // Its guest can make its files impossible to save, and must not stay for ever by that.
            failures += u32::from(!matches!(cause.code(), ErrorCode::Internal | ErrorCode::Unavailable));
            if failures == MAX_FAILED_PAUSES {
                return;
            }
            live.postpone_deadline(SystemTime::now() + tenant.effective().config.idle_timeout.0);
        }
    };
    tokio::select! {
        () = deleted => {
            info!(tenant = tenant.name, sandbox = live.id, "stopping a sandbox that is idle, is past its deadline or has lost its policy or its image");
            live.mark_removed();
        }
        () = live.sandbox.stopped() => {}
        Some(()) = async { live.ownership.as_ref()?.node().removed.cancelled().await; Some(()) } => {}
    }
    tenant.sandboxes.replace(&live, None);
    live.stop().await;
    if let Some(ownership) = live.ownership.as_ref().filter(|_| live.is_removed()) {
        ownership.delete_eventually().await;
    }
}

async fn expiry(tenant: &Tenant, live: &LiveSandbox) -> Expiry {
    while tenant.has(&live.policy) {
        // So that a pause or a new deadline that is under way comes first.
        let turn = live.turn.lock().await;
        if live.sandbox.is_stopped() {
            drop(turn);
            return std::future::pending().await;
        }
        let (deadline, now) = (live.deadline(), Instant::now());
        let due = match deadline {
            Some(deadline) => now + deadline.time_left(),
            None => live.idle_since().unwrap_or(now) + tenant.effective().config.idle_timeout.0,
        };
        if due <= now && deadline.is_some_and(|it| it.pauses) {
            return Expiry::Pause;
        }
        if due <= now {
            live.mark_removed();
            break;
        }
        drop(turn);
        tokio::select! {
            () = sleep_until(due) => {}
            () = live.expiry_changed.notified() => {}
        }
    }
    Expiry::Delete
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_with_a_timeout_of_zero_has_time_left_when_it_resumes() {
        let before = SystemTime::now();
        let resumed = Deadline::after(Duration::ZERO).resumed();
        assert!(resumed.at >= before + MIN_RESUMED_TIME && resumed.timeout.is_zero());
    }
}
