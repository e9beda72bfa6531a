//! One tenant's long-lived sandboxes: their number, their memory and their use.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use stockade::{Error, ErrorCode, Sandbox};
use tokio::sync::{Notify, OwnedSemaphorePermit, RwLock, Semaphore, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::admission::Permit;
use super::api::E2bState;
use super::cluster::Ownership;
use super::expiry::{self, Deadline};
use super::failure::{ApiResult, Failure};
use super::interpreters::Interpreters;
use super::parking::ParkedSandbox;
use super::reservation::Adoptions;
use super::sandbox_account::SandboxAccount;
use super::shell_reservation::ShellReservation;
use super::tenants::{NamedPolicy, Tenant};
use super::{Service, keys, lock};

const MAX_PORT_CONNECTIONS: usize = 128;

#[derive(Default)]
pub(super) struct SandboxTable {
    entries: Mutex<Entries>,
    /// The sandboxes are being parked, and a new one would be lost. Its lock keeps that from starting while one is added.
    is_closed: RwLock<bool>,
}

#[derive(Default)]
struct Entries {
    by_id: HashMap<String, Arc<LiveSandbox>>,
    /// They count against the tenant's cap too.
    parked: HashMap<String, Arc<ParkedSandbox>>,
    /// Those that this node has taken from the cluster, for as long as a request is restoring them.
    claimed: HashMap<String, Weak<ParkedSandbox>>,
    pending: usize,
}

pub(super) struct LiveSandbox {
    pub id: String,
    pub created: SystemTime,
    /// With the limits that the request narrowed, and its variables and folder.
    pub policy: NamedPolicy,
    pub sandbox: Sandbox,
    pub labels: BTreeMap<String, String>,
    /// The request that would make it again.
    pub request: Arc<serde_json::Value>,
    /// When it came back after a restart.
    pub restored: Option<SystemTime>,
    /// Its client has yet to be told that a restart ended its commands, and its interpreters.
    pub must_tell_command: AtomicBool,
    pub must_tell_cell: AtomicBool,
    /// Only in a cluster.
    pub ownership: Option<Arc<Ownership>>,
    pub account: Arc<SandboxAccount>,
    pub adoptions: Adoptions,
    pub interpreters: Interpreters,
    pub shell: ShellReservation,
    pub e2b: E2bState,
    /// Held while it is being parked, and while its deadline is changed or acted on.
    pub turn: tokio::sync::Mutex<()>,
    deadline: Mutex<Option<Deadline>>,
    port_connections: Arc<Semaphore>,
    /// The requests that use it now, and when the last one ended.
    activity: watch::Sender<(usize, Instant)>,
    /// Its deadline, or its tenant's config.
    pub expiry_changed: Notify,
    /// Its slot under the host's cap, held until it has stopped.
    slot: Mutex<Option<OwnedSemaphorePermit>>,
    /// For the descriptors that keep its image in the cache.
    image_permit: Mutex<Option<Permit>>,
    /// It was deleted, expired, or lost its policy.
    is_removed: AtomicBool,
    /// It was saved and stopped, and is now a parked sandbox.
    pub is_paused: AtomicBool,
    /// A pause has begun, and has not failed.
    pub is_pausing: AtomicBool,
    stopped: CancellationToken,
}

pub(super) enum Listed {
    Live(Arc<LiveSandbox>),
    Parked(Arc<ParkedSandbox>),
}

/// What a sandbox is listed with.
pub(super) struct Registration {
    pub policy: NamedPolicy,
    pub labels: BTreeMap<String, String>,
    pub request: Arc<serde_json::Value>,
    /// The one that it takes the place of.
    pub parked: Option<Arc<ParkedSandbox>>,
    /// The tenant's snapshot that it was made from.
    pub snapshot: Option<String>,
    pub deadline: Option<Deadline>,
}

/// A slot under the tenant's and the host's caps, for a sandbox that is being created.
pub(super) struct QuotaSlot {
    service: Arc<Service>,
    tenant: Arc<Tenant>,
    on_host: Option<OwnedSemaphorePermit>,
    in_cluster: Option<Arc<Ownership>>,
}

/// Keeps a sandbox from counting as idle.
pub(super) struct ActivityGuard(Arc<LiveSandbox>);

impl Entries {
    fn parked(&self, id: &str) -> Option<Arc<ParkedSandbox>> {
        self.parked.get(id).cloned().or_else(|| self.claimed.get(id)?.upgrade())
    }

    fn remove_parked(&mut self, id: &str) {
        self.parked.remove(id);
        self.claimed.remove(id);
    }
}

impl SandboxTable {
    pub fn get(&self, id: &str) -> ApiResult<Arc<LiveSandbox>> {
        lock(&self.entries).by_id.get(id).cloned().ok_or_else(no_such_sandbox)
    }

    pub fn has(&self, id: &str) -> bool {
        lock(&self.entries).by_id.contains_key(id)
    }

    /// Leaves out one that the cluster counts as lost.
    pub fn find(&self, id: &str) -> Option<Listed> {
        let table = lock(&self.entries);
        let live = || table.by_id.get(id).filter(|live| !live.is_disowned()).cloned().map(Listed::Live);
        table.parked(id).map(Listed::Parked).or_else(live)
    }

    /// Takes `live` off the list, and puts `parked` in its place. Returns false if it was not there, as when another
    /// has been restored under its id.
    pub fn replace(&self, live: &LiveSandbox, parked: Option<ParkedSandbox>) -> bool {
        let mut table = lock(&self.entries);
        let is_listed = table.by_id.get(&live.id).is_some_and(|listed| std::ptr::eq(&**listed, live));
        if is_listed {
            table.by_id.remove(&live.id);
            table.parked.extend(parked.map(|parked| (parked.id.clone(), parked.into())));
        }
        is_listed
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Arc<LiveSandbox>> {
        let mut all = Vec::from_iter(lock(&self.entries).by_id.values().cloned());
        all.sort_unstable_by_key(|live| live.created);
        all
    }

    /// Both at one moment, so that one that is paused or restored is not missed.
    pub fn list_with_parked(&self) -> (Vec<Arc<LiveSandbox>>, Vec<Arc<ParkedSandbox>>) {
        let table = lock(&self.entries);
        (table.by_id.values().cloned().collect(), table.parked.values().cloned().collect())
    }

    /// Lists them for the last time.
    pub async fn close(&self) -> Vec<Arc<LiveSandbox>> {
        *self.is_closed.write().await = true;
        self.list()
    }

    pub fn count(&self) -> usize {
        lock(&self.entries).by_id.len()
    }

    /// It has no effect on one that is listed already.
    pub fn add_parked(&self, parked: ParkedSandbox) {
        let mut table = lock(&self.entries);
        if !table.by_id.contains_key(&parked.id) {
            table.parked.entry(parked.id.clone()).or_insert(parked.into());
        }
    }

    pub fn add_claimed(&self, parked: ParkedSandbox) -> Arc<ParkedSandbox> {
        let (mut table, parked) = (lock(&self.entries), Arc::new(parked));
        table.claimed.retain(|_, claimed| claimed.strong_count() > 0);
        table.claimed.insert(parked.id.clone(), Arc::downgrade(&parked));
        parked
    }

    pub fn parked(&self, id: &str) -> Option<Arc<ParkedSandbox>> {
        lock(&self.entries).parked(id)
    }

    /// False once it has been restored, even if it has been paused again since.
    pub fn has_parked(&self, parked: &ParkedSandbox) -> bool {
        self.parked(&parked.id).is_some_and(|listed| std::ptr::eq(&*listed, parked))
    }

    pub fn remove_parked(&self, id: &str) {
        lock(&self.entries).remove_parked(id);
    }

    pub fn list_parked(&self) -> Vec<Arc<ParkedSandbox>> {
        lock(&self.entries).parked.values().cloned().collect()
    }

    /// Makes each sandbox check its idle timeout and its policy again, after a reload.
    pub fn notify_config_changed(&self) {
        lock(&self.entries).by_id.values().for_each(|live| live.expiry_changed.notify_one());
    }
}

/// One error for an unknown id, a stopped sandbox and another tenant's, so that ids cannot be probed.
pub(super) fn no_such_sandbox() -> Failure {
    let why = "there is no such sandbox. It may have been deleted, or stopped after being idle";
    Failure::new(ErrorCode::NotFound, why).at("id")
}

impl QuotaSlot {
    /// A parked sandbox has its place under the tenant's cap already.
    pub async fn reserve(
        service: &Arc<Service>,
        tenant: &Arc<Tenant>,
        parked: Option<&ParkedSandbox>,
    ) -> ApiResult<Self> {
        let at_cap = |max| {
            Failure::over_quota(format!("you are at your cap of {max} sandboxes")).with_hint("Delete one")
        };
        let (effective, mut in_cluster) =
            (tenant.effective(), parked.and_then(|parked| parked.ownership.clone()));
        if let (Some(cluster), None) = (service.state.cluster(), parked) {
            let max = effective.cluster_sandboxes;
            in_cluster =
                Some(cluster.reserve_sandbox(&tenant.name, max).await?.ok_or_else(|| at_cap(max))?.into());
        }
        let (max, mut table) = (effective.config.max_sandboxes, lock(&tenant.sandboxes.entries));
        if parked.is_none() && table.by_id.len() + table.parked.len() + table.pending >= max as usize {
            return Err(at_cap(max));
        }
        let on_host = Some(tenant.account.admit_sandbox()?);
        table.pending += 1;
        Ok(Self { service: service.clone(), tenant: tenant.clone(), on_host, in_cluster })
    }

    /// `restore_permit` covers the files restored from a snapshot until they are measured. The sandbox is
    /// listed after the last await, so a cancelled request leaves none behind.
    pub async fn register(
        mut self,
        sandbox: Sandbox,
        Registration { policy, labels, request, parked, snapshot, deadline }: Registration,
        restore_permit: Option<Permit>,
        image_permit: Option<Permit>,
    ) -> ApiResult<Arc<LiveSandbox>> {
        let known_id =
            parked.as_ref().map(|parked| &parked.id).or(self.in_cluster.as_ref().map(|owned| &owned.id));
        let live = Arc::new(LiveSandbox {
            id: known_id.cloned().map_or_else(keys::new_id, Ok)?,
            ownership: self.in_cluster.take(),
            created: parked.as_ref().map_or_else(SystemTime::now, |parked| parked.record.created),
            restored: parked.is_some().then(SystemTime::now),
            must_tell_command: parked.is_some().into(),
            must_tell_cell: parked.is_some().into(),
            request,
            account: SandboxAccount::new(&self.tenant.account, sandbox.clone(), &policy.policy),
            policy,
            sandbox,
            labels,
            adoptions: Adoptions::default(),
            interpreters: Interpreters::default(),
            shell: ShellReservation::default(),
            port_connections: Semaphore::new(MAX_PORT_CONNECTIONS).into(),
            stopped: CancellationToken::new(),
            activity: watch::Sender::new((0, Instant::now())),
            e2b: E2bState::default(),
            turn: tokio::sync::Mutex::default(),
            deadline: deadline.into(),
            expiry_changed: Notify::new(),
            is_paused: AtomicBool::new(false),
            is_pausing: AtomicBool::new(false),
            slot: Mutex::new(self.on_host.take()),
            image_permit: Mutex::new(image_permit),
            is_removed: AtomicBool::new(false),
        });
        if restore_permit.is_some() {
            live.account.measure().await;
        }
        let is_closed = self.tenant.sandboxes.is_closed.read().await;
        if *is_closed {
            return Err(Failure::draining());
        }
        // Before any request can change its files, which a crash would then silently undo.
        if let Some(ownership) = &live.ownership {
            let description = super::api::describe_sandbox(&live);
            match parked {
                Some(_) => ownership.confirm_restored(&description).await?,
                None => ownership.confirm_new(&description, live.created, snapshot).await?,
            }
        }
        let mut table = lock(&self.tenant.sandboxes.entries);
        table.remove_parked(&live.id);
        table.by_id.insert(live.id.clone(), live.clone());
        drop(table);
        tokio::spawn(expiry::stop_when_expired(self.service.clone(), self.tenant.clone(), live.clone()));
        Ok(live)
    }
}

impl Drop for QuotaSlot {
    fn drop(&mut self) {
        lock(&self.tenant.sandboxes.entries).pending -= 1;
    }
}

impl LiveSandbox {
    pub fn mark_active(self: &Arc<Self>) -> ActivityGuard {
        self.activity.send_modify(|(users, _)| *users += 1);
        ActivityGuard(self.clone())
    }

    /// Resolves once no request uses it.
    pub async fn unused(&self) {
        // It fails only without a sender, and `self` has one.
        let _ = self.activity.subscribe().wait_for(|(users, _)| *users == 0).await;
    }

    /// `None` while a request uses it.
    pub fn idle_since(&self) -> Option<Instant> {
        let (users, since) = *self.activity.borrow();
        // Nobody could use it while the node's lease had lapsed.
        (users == 0)
            .then(|| self.ownership.as_ref().map_or(since, |owned| owned.node().last_lapse().max(since)))
    }

    pub fn deadline(&self) -> Option<Deadline> {
        *lock(&self.deadline)
    }

    /// `change` gets the present deadline.
    pub async fn set_deadline(
        &self,
        change: impl FnOnce(Option<Deadline>) -> Option<Deadline>,
    ) -> ApiResult<()> {
        let _turn = self.turn.lock().await;
        if self.is_removed() || self.sandbox.is_stopped() {
            return Err(no_such_sandbox());
        }
        let old = self.deadline();
        *lock(&self.deadline) = change(old);
        self.expiry_changed.notify_one();
        if let Some(ownership) = &self.ownership {
            let stored = ownership.set_description(&super::api::describe_sandbox(self)).await;
            stored.inspect_err(|_| *lock(&self.deadline) = old)?;
        }
        Ok(())
    }

    /// It does not depend on a cluster's database, which may be why a pause has failed.
    pub fn postpone_deadline(&self, until: SystemTime) {
        lock(&self.deadline).iter_mut().for_each(|deadline| deadline.at = deadline.at.max(until));
    }

    pub fn mark_removed(&self) {
        self.is_removed.store(true, Ordering::Relaxed);
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(Ordering::Relaxed)
    }

    /// Whether the cluster counts it as lost. It is about to be stopped.
    pub fn is_disowned(&self) -> bool {
        self.ownership.as_ref().is_some_and(|owned| owned.node().removed.is_cancelled())
    }

    pub async fn delete(&self) {
        self.mark_removed();
        self.stop().await;
        if let Some(ownership) = &self.ownership {
            // So that the client's next request finds the place free. `stop_when_expired` keeps trying.
            let _ = ownership.delete().await;
        }
    }

    pub async fn stop(&self) {
        self.sandbox.stop().await;
        self.account.close();
        // First, so that a command that waits for room gives up the shell's lock.
        self.stopped.cancel();
        self.interpreters.clear();
        self.shell.reserved.lock().await.take();
        lock(&self.slot).take();
        lock(&self.image_permit).take();
    }

    /// Unlike [`Sandbox::stopped`], it takes no descriptor.
    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }

    pub fn admit_port_connection(&self) -> ApiResult<OwnedSemaphorePermit> {
        self.port_connections.clone().try_acquire_owned().map_err(|_| {
            Failure::over_quota(format!("the sandbox has {MAX_PORT_CONNECTIONS} port connections"))
                .with_hint("Close one")
        })
    }

    /// A call's error becomes a 404 if the sandbox stopped under it. Other errors go through `otherwise`.
    pub fn to_failure(&self, error: Error, otherwise: impl FnOnce(Error) -> Failure) -> Failure {
        if self.is_removed() || self.is_paused.load(Ordering::Relaxed) {
            return no_such_sandbox();
        }
        let failure = otherwise(error);
        if failure.status().is_client_error() && self.sandbox.is_stopped() {
            no_such_sandbox()
        } else {
            failure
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
        self.0.activity.send_modify(|activity| *activity = (activity.0 - 1, Instant::now()));
    }
}
