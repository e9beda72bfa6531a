//! One tenant's long-lived sandboxes: their number, their memory and their idle time.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use stockade::{Error, ErrorCode, Interpreter, Sandbox};
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::admission::Permit;
use super::failure::{ApiResult, Failure};
use super::tenants::{NamedPolicy, Tenant};
use super::{keys, lock};

/// Held memory is rounded down to this, so that an empty sandbox counts as zero and a cap of 1GiB fits two
/// commands of 512MiB.
const MEMORY_GRANULARITY: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct SandboxTable(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_id: HashMap<String, Arc<LiveSandbox>>,
    pending: usize,
}

pub(super) struct LiveSandbox {
    pub id: String,
    pub created: SystemTime,
    /// With the limits that the request narrowed.
    pub policy: NamedPolicy,
    pub sandbox: Sandbox,
    pub interpreter: Interpreter,
    /// Reserves the interpreter's whole memory limit while it lives, since it can allocate between cells too.
    pub interpreter_memory: tokio::sync::Mutex<Option<Permit>>,
    held_memory: tokio::sync::Mutex<Permit>,
    /// The requests that use it now, and when the last one ended.
    activity: Mutex<(usize, Instant)>,
    config_changed: Notify,
    /// Its slot under the host's cap, held until it has stopped.
    slot: Mutex<Option<OwnedSemaphorePermit>>,
    /// It was deleted, was idle, or lost its policy.
    is_removed: AtomicBool,
}

/// A slot under the tenant's and the host's caps, for a sandbox that is being created.
pub(super) struct QuotaSlot(Arc<Tenant>, Option<OwnedSemaphorePermit>);

/// Keeps a sandbox from counting as idle.
pub(super) struct ActivityGuard(Arc<LiveSandbox>);

/// One request's permit. In a long-lived sandbox it is released only after the memory that the request left
/// behind has been measured, so that no memory goes uncounted in between.
pub(super) struct Reservation(Option<(Permit, Option<ActivityGuard>)>);

impl SandboxTable {
    pub fn get(&self, id: &str) -> ApiResult<Arc<LiveSandbox>> {
        lock(&self.0).by_id.get(id).cloned().ok_or_else(no_such_sandbox)
    }

    pub fn remove(&self, id: &str) -> ApiResult<Arc<LiveSandbox>> {
        lock(&self.0).by_id.remove(id).ok_or_else(no_such_sandbox)
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Arc<LiveSandbox>> {
        let mut all = Vec::from_iter(lock(&self.0).by_id.values().cloned());
        all.sort_unstable_by_key(|live| live.created);
        all
    }

    pub fn count(&self) -> usize {
        lock(&self.0).by_id.len()
    }

    /// Makes each sandbox check its idle timeout and its policy again, after a reload.
    pub fn notify_config_changed(&self) {
        lock(&self.0).by_id.values().for_each(|live| live.config_changed.notify_one());
    }
}

/// One error for an unknown id, a stopped sandbox and another tenant's, so that ids cannot be probed.
pub(super) fn no_such_sandbox() -> Failure {
    let why = "there is no such sandbox. It may have been deleted, or stopped after being idle";
    Failure::new(ErrorCode::NotFound, why).at("id")
}

impl QuotaSlot {
    pub fn reserve(tenant: &Arc<Tenant>) -> ApiResult<Self> {
        let max = tenant.effective().config.max_sandboxes;
        let mut table = lock(&tenant.sandboxes.0);
        if table.by_id.len() + table.pending >= max as usize {
            return Err(Failure::over_quota(format!("you are at your cap of {max} sandboxes"))
                .with_hint("Delete one"));
        }
        let slot = tenant.account.admit_sandbox()?;
        table.pending += 1;
        Ok(Self(tenant.clone(), Some(slot)))
    }

    /// `restore_permit` covers the files restored from a snapshot until they are measured. The sandbox is
    /// listed after the last await, so a cancelled request leaves none behind.
    pub async fn register(
        mut self,
        sandbox: Sandbox,
        policy: NamedPolicy,
        restore_permit: Option<Permit>,
    ) -> ApiResult<Arc<LiveSandbox>> {
        let live = Arc::new(LiveSandbox {
            id: keys::new_id()?,
            created: SystemTime::now(),
            policy,
            interpreter: sandbox.interpreter(),
            interpreter_memory: Default::default(),
            sandbox,
            held_memory: tokio::sync::Mutex::new(self.0.account.empty_permit()),
            activity: Mutex::new((0, Instant::now())),
            config_changed: Notify::new(),
            slot: Mutex::new(self.1.take()),
            is_removed: AtomicBool::new(false),
        });
        if restore_permit.is_some() {
            live.update_held_memory().await;
        }
        lock(&self.0.sandboxes.0).by_id.insert(live.id.clone(), live.clone());
        tokio::spawn(stop_when_expired(self.0.clone(), live.clone()));
        Ok(live)
    }
}

impl Drop for QuotaSlot {
    fn drop(&mut self) {
        lock(&self.0.sandboxes.0).pending -= 1;
    }
}

/// Takes the sandbox off the list when it stops, has been idle too long, or has lost its policy.
async fn stop_when_expired(tenant: Arc<Tenant>, live: Arc<LiveSandbox>) {
    let expired = async {
        loop {
            let (effective, now) = (tenant.effective(), Instant::now());
            let (users, since) = *lock(&live.activity);
            let deadline = if users == 0 { since } else { now } + effective.config.idle_timeout.0;
            if deadline <= now || !effective.has(&live.policy) {
                break;
            }
            tokio::select! {
                () = sleep_until(deadline) => {}
                () = live.config_changed.notified() => {}
            }
        }
    };
    tokio::select! {
        () = expired => {
            tracing::info!(tenant = tenant.name, sandbox = live.id, "stopping a sandbox that is idle or has lost its policy");
            live.is_removed.store(true, Ordering::Relaxed);
        }
        () = live.sandbox.stopped() => {}
    }
    let _ = tenant.sandboxes.remove(&live.id);
    live.stop().await;
}

impl LiveSandbox {
    pub fn mark_active(self: &Arc<Self>) -> ActivityGuard {
        lock(&self.activity).0 += 1;
        ActivityGuard(self.clone())
    }

    pub async fn delete(&self) {
        self.is_removed.store(true, Ordering::Relaxed);
        self.stop().await;
    }

    async fn stop(&self) {
        self.sandbox.stop().await;
        self.held_memory.lock().await.resize(0);
        self.interpreter_memory.lock().await.take();
        lock(&self.slot).take();
    }

    /// A call's error becomes a 404 if the sandbox stopped under it. Other errors go through `otherwise`.
    pub fn to_failure(&self, error: Error, otherwise: impl FnOnce(Error) -> Failure) -> Failure {
        if self.is_removed.load(Ordering::Relaxed) {
            return no_such_sandbox();
        }
        let failure = otherwise(error);
        if failure.status().is_client_error() && self.sandbox.is_stopped() {
            no_such_sandbox()
        } else {
            failure
        }
    }

    /// Releases the interpreter's reservation, after measuring what it left in the sandbox.
    pub async fn release_interpreter(&self, reserved: &mut Option<Permit>) {
        self.update_held_memory().await;
        *reserved = None;
    }

    /// Brings the tenant's account up to date with what the sandbox holds.
    pub async fn update_held_memory(&self) {
        let mut held_memory = self.held_memory.lock().await;
        if let Ok(Some(bytes)) = self.sandbox.memory_held().await {
            held_memory.resize(bytes / MEMORY_GRANULARITY * MEMORY_GRANULARITY);
        }
    }
}

impl std::ops::Deref for ActivityGuard {
    type Target = Arc<LiveSandbox>;

    fn deref(&self) -> &Arc<LiveSandbox> {
        &self.0
    }
}

impl Drop for ActivityGuard {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        *activity = (activity.0 - 1, Instant::now());
    }
}

impl Reservation {
    pub fn new(permit: Permit, live: Option<&Arc<LiveSandbox>>) -> Self {
        Self(Some((permit, live.map(LiveSandbox::mark_active))))
    }

    /// Call this before responding, so that the client's next request finds the resources free.
    pub async fn release(mut self) {
        if let Some((_, Some(live))) = &self.0 {
            live.update_held_memory().await;
        }
        self.0 = None;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let (Some((permit, Some(live))), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move {
                live.update_held_memory().await;
                drop(permit);
            });
        }
    }
}
