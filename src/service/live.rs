//! One tenant's long-lived sandboxes: their number, their memory and their idle time.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use stockade::{Error, ErrorCode, Interpreter, Sandbox};
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::admission::Permit;
use super::failure::{Failure, Reply};
use super::tenants::{NamedPolicy, Tenant};
use super::{keys, lock};

/// A sandbox's first MiB is not counted, so that a cap of 1GiB has room for two commands of 512MiB.
const GRAIN: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Sandboxes(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_id: HashMap<String, Arc<Live>>,
    being_made: usize,
}

pub(super) struct Live {
    pub id: String,
    pub created: SystemTime,
    /// With the limits that the request narrowed.
    pub policy: NamedPolicy,
    pub sandbox: Sandbox,
    pub interpreter: Interpreter,
    /// The interpreter's whole memory limit, which it may come to use between cells too.
    pub interpreter_memory: tokio::sync::Mutex<Option<Permit>>,
    held: tokio::sync::Mutex<Permit>,
    /// The requests that use it now, and when the last one ended.
    activity: Mutex<(usize, Instant)>,
    review: Notify,
    /// Its place under the host's cap, until it has stopped.
    slot: Mutex<Option<OwnedSemaphorePermit>>,
    /// It was deleted, was idle, or lost its policy.
    is_removed: AtomicBool,
}

/// A place under the tenant's cap and the host's, for a sandbox that is being made.
pub(super) struct Vacancy(Arc<Tenant>, Option<OwnedSemaphorePermit>);

/// Keeps a sandbox from counting as idle.
pub(super) struct Use(Arc<Live>);

/// What one request has reserved. In a long-lived sandbox, that goes back only once what the request
/// left there has been measured.
pub(super) struct Claim(Option<(Permit, Option<Use>)>);

impl Sandboxes {
    pub fn get(&self, id: &str) -> Reply<Arc<Live>> {
        lock(&self.0).by_id.get(id).cloned().ok_or_else(gone)
    }

    pub fn remove(&self, id: &str) -> Reply<Arc<Live>> {
        lock(&self.0).by_id.remove(id).ok_or_else(gone)
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Arc<Live>> {
        let mut all = Vec::from_iter(lock(&self.0).by_id.values().cloned());
        all.sort_unstable_by_key(|live| live.created);
        all
    }

    pub fn count(&self) -> usize {
        lock(&self.0).by_id.len()
    }

    /// After the tenant's terms have changed.
    pub fn review(&self) {
        lock(&self.0).by_id.values().for_each(|live| live.review.notify_one());
    }
}

/// The same for an id that never was, one that has stopped, and another tenant's.
pub(super) fn gone() -> Failure {
    let why = "there is no such sandbox. It may have been deleted, or stopped after being idle";
    Failure::new(ErrorCode::NotFound, why).at("id")
}

impl Vacancy {
    pub fn take(tenant: &Arc<Tenant>) -> Reply<Self> {
        let most = tenant.grant().terms.max_sandboxes;
        let mut table = lock(&tenant.sandboxes.0);
        if table.by_id.len() + table.being_made >= most as usize {
            return Err(Failure::over_quota(format!("you are at your cap of {most} sandboxes. Delete one")));
        }
        let slot = tenant.account.admit_sandbox()?;
        table.being_made += 1;
        Ok(Self(tenant.clone(), Some(slot)))
    }

    /// `filling` is the permit under which the sandbox got files. It is listed only when nothing more
    /// can be waited for, so a request that is dropped leaves none behind.
    pub async fn fill(
        mut self,
        sandbox: Sandbox,
        policy: NamedPolicy,
        filling: Option<Permit>,
    ) -> Reply<Arc<Live>> {
        let live = Arc::new(Live {
            id: keys::new_id()?,
            created: SystemTime::now(),
            policy,
            interpreter: sandbox.interpreter(),
            interpreter_memory: Default::default(),
            sandbox,
            held: tokio::sync::Mutex::new(self.0.account.holding()),
            activity: Mutex::new((0, Instant::now())),
            review: Notify::new(),
            slot: Mutex::new(self.1.take()),
            is_removed: AtomicBool::new(false),
        });
        if filling.is_some() {
            live.measure().await;
        }
        lock(&self.0.sandboxes.0).by_id.insert(live.id.clone(), live.clone());
        tokio::spawn(watch(self.0.clone(), live.clone()));
        Ok(live)
    }
}

impl Drop for Vacancy {
    fn drop(&mut self) {
        lock(&self.0.sandboxes.0).being_made -= 1;
    }
}

/// Takes the sandbox off the list when it stops, has been idle too long, or has lost its policy.
async fn watch(tenant: Arc<Tenant>, live: Arc<Live>) {
    let is_due = async {
        loop {
            let (grant, now) = (tenant.grant(), Instant::now());
            let (users, since) = *lock(&live.activity);
            let deadline = if users == 0 { since } else { now } + grant.terms.idle_timeout.0;
            if deadline <= now || !grant.has(&live.policy) {
                break;
            }
            tokio::select! {
                () = sleep_until(deadline) => {}
                () = live.review.notified() => {}
            }
        }
    };
    tokio::select! {
        () = is_due => live.is_removed.store(true, Ordering::Relaxed),
        () = live.sandbox.stopped() => {}
    }
    let _ = tenant.sandboxes.remove(&live.id);
    live.stop().await;
}

impl Live {
    pub fn enter(self: &Arc<Self>) -> Use {
        lock(&self.activity).0 += 1;
        Use(self.clone())
    }

    pub async fn delete(&self) {
        self.is_removed.store(true, Ordering::Relaxed);
        self.stop().await;
    }

    async fn stop(&self) {
        self.sandbox.stop().await;
        self.held.lock().await.resize(0);
        self.interpreter_memory.lock().await.take();
        lock(&self.slot).take();
    }

    /// Tells a sandbox that stopped under a call from a fault in the call, and from a fault of the host.
    pub fn explain(&self, error: Error, otherwise: impl FnOnce(Error) -> Failure) -> Failure {
        if self.is_removed.load(Ordering::Relaxed) {
            return gone();
        }
        let failure = otherwise(error);
        if failure.status().is_client_error() && self.sandbox.is_stopped() { gone() } else { failure }
    }

    /// Gives back an interpreter's memory, less what it has left in the sandbox.
    pub async fn release(&self, reserved: &mut Option<Permit>) {
        self.measure().await;
        *reserved = None;
    }

    /// Brings the tenant's account up to date with what the sandbox holds.
    pub async fn measure(&self) {
        let mut held = self.held.lock().await;
        if let Ok(Some(bytes)) = self.sandbox.memory_held().await {
            held.resize(bytes / GRAIN * GRAIN);
        }
    }
}

impl std::ops::Deref for Use {
    type Target = Arc<Live>;

    fn deref(&self) -> &Arc<Live> {
        &self.0
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        *activity = (activity.0 - 1, Instant::now());
    }
}

impl Claim {
    pub fn new(permit: Permit, live: Option<&Arc<Live>>) -> Self {
        Self(Some((permit, live.map(Live::enter))))
    }

    /// Before the answer is sent, so that the client's next request finds the room free.
    pub async fn release(mut self) {
        if let Some((_, Some(live))) = &self.0 {
            live.measure().await;
        }
        self.0 = None;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let (Some((permit, Some(live))), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move {
                live.measure().await;
                drop(permit);
            });
        }
    }
}
