//! Keeps long-lived sandboxes across a restart or a pause. Each is parked as a snapshot and a record, and is restored
//! under the same id.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use stockade::{Error, ErrorCode, Result, Sandbox};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{error, info};

use super::cluster::Ownership;
use super::config::TenantConfig;
use super::database::Database;
use super::expiry::Deadline;
use super::live_sandboxes::LiveSandbox;
use super::state::Deployment;
use super::store::{DiskStore, OpenSnapshot, SnapshotStore};
use super::tenants::Tenant;
use super::{Service, api, internal_error};

/// A younger snapshot that no record names may be one that another process is about to record.
const MIN_ORPHAN_AGE: Duration = Duration::from_secs(3600);
/// What a sandbox that had no deadline gets when it resumes from a pause.
const RESUMED_TIMEOUT: Duration = Duration::from_secs(300);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct ParkingStore {
    /// They count against no quota: a tenant's sandboxes and their disks have caps already.
    snapshots: DiskStore,
    database: Database,
}

pub(super) struct ParkedSandbox {
    pub id: String,
    pub record: ParkedRecord,
    /// Held while it is restored or deleted.
    pub turn: tokio::sync::Mutex<()>,
    /// Its idle time starts anew with the service.
    since: Instant,
    /// In a cluster, this node has claimed it.
    pub ownership: Option<Arc<Ownership>>,
}

/// This is stored, so a later version must read it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ParkedRecord {
    /// The body of a `POST /v1/sandboxes` that would make it again, without a snapshot.
    pub request: Value,
    /// As `GET /v1/sandboxes/{id}` showed it.
    pub description: Value,
    pub created: SystemTime,
    /// There is none if its workspace is a host folder.
    pub snapshot: Option<String>,
    /// For one that was paused, its `at` is when.
    #[serde(default)]
    pub deadline: Option<Deadline>,
    #[serde(default)]
    was_paused: bool,
    #[serde(default)]
    pub has_e2b_account: bool,
}

/// Why a sandbox is parked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Drain,
    /// A client has asked for a pause.
    Request,
    /// It was made to pause at its deadline.
    Deadline,
}

impl ParkedSandbox {
    pub fn new(id: String, record: ParkedRecord, ownership: Option<Arc<Ownership>>) -> Self {
        Self { id, record, turn: Default::default(), since: Instant::now(), ownership }
    }
}

impl ParkedRecord {
    pub fn of(live: &LiveSandbox, snapshot: Option<String>, cause: Cause) -> Self {
        let (mut deadline, was_paused) = (live.deadline(), cause != Cause::Drain);
        if was_paused {
            let before = deadline.unwrap_or(Deadline::after(RESUMED_TIMEOUT));
            deadline = Some(Deadline { at: SystemTime::now(), ..before });
        }
        let (request, description) = api::describe_for_parking(live, deadline, was_paused);
        let has_e2b_account = live.policy.policy.account_home().is_some();
        Self { request, description, created: live.created, snapshot, deadline, was_paused, has_e2b_account }
    }

    /// One that a drain parked can reach its deadline meanwhile.
    pub fn is_paused(&self) -> bool {
        self.was_paused || self.deadline.is_some_and(|it| it.pauses && it.time_left().is_zero())
    }

    pub fn is_restored_on_use(&self) -> bool {
        !self.is_paused() || self.deadline.is_some_and(|it| it.resumes_on_use)
    }

    /// How much longer it is kept, if it has been parked for `parked_for`.
    pub fn time_left(&self, config: &TenantConfig, parked_for: Duration) -> Duration {
        let Some(deadline) = self.deadline else { return config.idle_timeout.0.saturating_sub(parked_for) };
        let retention =
            if self.was_paused || deadline.pauses { config.paused_retention.0 } else { Duration::ZERO };
        Deadline { at: deadline.at + retention, ..deadline }.time_left()
    }

    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| internal_error("read a saved sandbox's record", cause))
    }
}

/// The files of a parked sandbox, by its record's `snapshot`.
pub(super) async fn open(service: &Service, tenant: &str, snapshot: &str) -> Result<OpenSnapshot> {
    match &service.state.deployment {
        Deployment::LoneHost(store) => store.snapshots.open(tenant, snapshot).await,
        Deployment::Cluster(cluster) => cluster.open_parked(tenant, snapshot).await,
    }
}

impl ParkingStore {
    pub fn new(snapshots: DiskStore, database: Database) -> Self {
        Self { snapshots, database }
    }

    /// For one that has been restored or deleted. After a crash it is then gone, and not back in an older state.
    /// Returns false if another service on the same state folder was first.
    pub async fn forget(&self, tenant: &str, parked: &ParkedSandbox) -> Result<bool> {
        let sql = "DELETE FROM parked_sandboxes WHERE id = ? AND record ->> 'snapshot' IS ?";
        let key = (parked.id.clone(), parked.record.snapshot.clone());
        let was_there = self.database.call(|db| db.execute(sql, key)).await? == 1;
        if let Some(snapshot) = &parked.record.snapshot
            && let Err(error) = self.snapshots.delete(tenant, snapshot).await
            && error.code() != ErrorCode::NotFound
        {
            error!(tenant, sandbox = parked.id, "cannot remove a sandbox's saved files: {error}");
        }
        Ok(was_there)
    }

    async fn park(&self, tenant: &Tenant, live: &LiveSandbox, cause: Cause) -> Result<()> {
        let save = async |sandbox: Sandbox| {
            let snapshot = match sandbox.is_workspace_on_host() {
                true => None,
                false => Some(self.snapshots.save_sandbox(&tenant.name, &sandbox, u64::MAX).await?.id),
            };
            let record = ParkedRecord::of(live, snapshot, cause);
            let row = [live.id.clone(), tenant.name.clone(), serde_json::json!(record).to_string()];
            self.database
                .call(|db| db.execute("REPLACE INTO parked_sandboxes VALUES (?, ?, ?)", row))
                .await?;
            live.is_paused.store(cause != Cause::Drain, Ordering::Relaxed);
            let parked = ParkedSandbox::new(live.id.clone(), record.clone(), None);
            // A request may have deleted it meanwhile.
            if !tenant.sandboxes.replace(live, Some(parked)) {
                self.forget(&tenant.name, &ParkedSandbox::new(live.id.clone(), record, None)).await?;
            }
            Ok(())
        };
        live.sandbox.stop_after(save).await
    }
}

/// Saves a sandbox's files and stops it. If that fails, it goes on. Returns false if it was paused already, or if its
/// deadline has moved meanwhile.
pub(super) async fn pause(
    service: &Arc<Service>,
    tenant: &Arc<Tenant>,
    live: &Arc<LiveSandbox>,
    cause: Cause,
) -> Result<bool> {
    if live.sandbox.is_workspace_on_host() {
        return Err(Error::new(
            ErrorCode::InvalidRequest,
            "a sandbox whose workspace is a host folder cannot be paused",
        )
        .with_hint("Use a policy without that mount"));
    }
    let (drain, service, tenant, live) =
        (service.requests.token(), service.clone(), tenant.clone(), live.clone());
    let pause = async move {
        let _drain = drain;
        let is_parked = park(&service, &tenant, &live, cause).await?;
        if is_parked {
            live.stop().await;
        }
        Ok(is_parked)
    };
    // On a task of its own, so that a client who hangs up cannot leave it neither running nor parked.
    tokio::spawn(pause).await.map_err(|cause| internal_error("pause a sandbox", cause))?
}

async fn park(service: &Service, tenant: &Tenant, live: &LiveSandbox, cause: Cause) -> Result<bool> {
    let _turn = live.turn.lock().await;
    let has_moved = cause == Cause::Deadline && live.deadline().is_some_and(|it| !it.time_left().is_zero());
    if has_moved || live.is_paused.load(Ordering::Relaxed) {
        return Ok(false);
    }
    if live.is_removed() {
        return Err(Error::new(ErrorCode::NotFound, "the sandbox has been deleted"));
    }
    live.is_pausing.store(cause != Cause::Drain, Ordering::Relaxed);
    let parked = match &service.state.deployment {
        Deployment::LoneHost(store) => store.park(tenant, live, cause).await,
        Deployment::Cluster(cluster) => cluster.park(tenant, live, cause).await,
    };
    if live.is_paused.load(Ordering::Relaxed) {
        tenant.sandboxes.replace(live, None);
    } else {
        live.is_pausing.store(false, Ordering::Relaxed);
    }
    parked.map(|()| true)
}

/// Parks every sandbox once the requests in progress have `ended`. One that cannot be saved is logged, and is lost.
///
/// In a cluster, each goes as soon as nobody uses it, since its next request is waiting for another node to have it.
pub(super) async fn park_all(service: Arc<Service>, ended: CancellationToken) {
    if service.state.cluster().is_none() {
        ended.cancelled().await;
    }
    let (table, mut all) = (service.tenants.table(), Vec::new());
    for tenant in table.tenants.values() {
        all.extend(
            tenant.sandboxes.close().await.into_iter().enumerate().map(|(turn, live)| (turn, tenant, live)),
        );
    }
    if all.is_empty() {
        return;
    }
    // Tenants take turns, in case there is not time for all.
    all.sort_by_key(|(turn, ..)| *turn);
    info!("saving the sandboxes: {}", all.len());
    let slots = Semaphore::new(std::thread::available_parallelism().map_or(2, |cores| 2 * cores.get()));
    join_all(all.iter().map(|(_, tenant, live)| park_once_unused(&service, tenant, live, &ended, &slots)))
        .await;
}

async fn park_once_unused(
    service: &Service,
    tenant: &Tenant,
    live: &LiveSandbox,
    ended: &CancellationToken,
    slots: &Semaphore,
) {
    ended.run_until_cancelled(live.unused()).await;
    let _slot = slots.acquire().await;
    // A request that was in progress may have deleted it.
    if tenant.sandboxes.has(&live.id)
        && !live.is_removed()
        && let Err(error) = park(service, tenant, live, Cause::Drain).await
    {
        error!(
            tenant = tenant.name,
            sandbox = live.id,
            "cannot save a sandbox, so its files are lost: {error}"
        );
    }
}

/// Lists the parked sandboxes with their tenants. Those of a tenant that the config lacks stay in the store, until
/// a reload adds it.
pub(super) async fn load(service: &Service) -> Result<()> {
    // A cluster's are in its database alone.
    let (Deployment::LoneHost(store), table) = (&service.state.deployment, service.tenants.table()) else {
        return Ok(());
    };
    let sql = "SELECT id, tenant, record FROM parked_sandboxes";
    let rows: Vec<(String, String, String)> =
        store.database.call(|db| db.prepare(sql)?.query_map([], |row| row.try_into())?.collect()).await?;
    let mut named = HashSet::new();
    for (id, tenant, record) in rows {
        let record = ParkedRecord::parse(&record)?;
        named.extend(record.snapshot.clone());
        if let Some(owner) = table.tenants.get(&tenant) {
            owner.sandboxes.add_parked(ParkedSandbox::new(id, record, None));
        }
    }
    for tenant in table.tenants.keys().filter(|tenant| store.snapshots.has_folder(tenant)) {
        for saved in store.snapshots.list(tenant).await? {
            if !named.contains(&saved.id) && saved.created.elapsed().is_ok_and(|age| age > MIN_ORPHAN_AGE) {
                store.snapshots.delete(tenant, &saved.id).await?;
            }
        }
    }
    Ok(())
}

/// Deletes the parked sandboxes whose time is up. It ends at a drain.
pub(super) async fn expire(service: Arc<Service>) {
    while !service.requests.is_closed() {
        for tenant in service.tenants.table().tenants.values() {
            let config = &tenant.effective().config;
            let is_due = |parked: &&Arc<ParkedSandbox>| {
                parked.record.time_left(config, parked.since.elapsed()).is_zero()
            };
            for parked in tenant.sandboxes.list_parked().iter().filter(is_due) {
                if let Err(error) = delete(&service, tenant, parked).await {
                    error!("cannot delete a saved sandbox: {error}");
                    break;
                }
                info!(
                    tenant = tenant.name,
                    sandbox = parked.id,
                    "deleted a saved sandbox that was idle or past its deadline"
                );
            }
        }
        tokio::time::sleep(EXPIRY_INTERVAL).await;
    }
}

/// Returns false if it has been restored or deleted meanwhile.
pub(super) async fn delete(service: &Service, tenant: &Tenant, parked: &ParkedSandbox) -> Result<bool> {
    let _turn = parked.turn.lock().await;
    if !tenant.sandboxes.has_parked(parked) {
        return Ok(false);
    }
    if let Deployment::LoneHost(store) = &service.state.deployment {
        store.forget(&tenant.name, parked).await?;
    }
    if let Some(ownership) = &parked.ownership {
        ownership.delete().await?;
    }
    tenant.sandboxes.remove_parked(&parked.id);
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_paused_sandboxs_record_of_version_1_is_read() {
        let record = ParkedRecord::parse(include_str!("../../tests/service/paused-1.json")).unwrap();
        let deadline = record.deadline.unwrap();
        assert!(record.is_paused() && record.has_e2b_account && !record.is_restored_on_use());
        assert_eq!((deadline.timeout.as_secs(), deadline.pauses), (300, true));
    }
}
