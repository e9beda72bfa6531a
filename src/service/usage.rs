//! What each tenant has used. The launcher counts the CPU time, so work counts even if nobody took its result.
//!
//! The totals are added to the database every few seconds and at a drain, so only a crash loses any.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use rusqlite::{OptionalExtension, params};
use serde::Serialize;
use stockade::Result;
use utoipa::ToSchema;

use super::Service;
use super::audit::milliseconds;
use super::database::{Database, signed};
use super::store::StoreFuture;
use super::tenants::Tenant;

const SAVE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct UsageCounters {
    /// Since this process started.
    runs: AtomicU64,
    /// How much of the runs and the CPU time the database has.
    saved: tokio::sync::Mutex<(u64, Duration)>,
}

/// Totals since the state folder was made.
#[derive(Serialize, ToSchema)]
#[schema(as = TenantUsage)]
pub(super) struct Usage {
    /// The commands, cells and judges that have ended or were abandoned.
    pub runs: u64,
    /// Of all that ran in your sandboxes, with compiles, installs, cells, checkers and file calls.
    pub cpu_ms: f64,
    pub queued_jobs: u64,
    pub stored_bytes: StoredBytes,
}

/// What counts against each quota now.
#[derive(Serialize, ToSchema)]
pub(super) struct StoredBytes {
    pub snapshots: u64,
    pub blobs: u64,
    pub jobs: u64,
}

/// What the database has for one tenant.
#[derive(Default)]
pub(super) struct Totals {
    pub runs: u64,
    pub cpu: Duration,
    pub queued_jobs: u64,
    pub blob_bytes: u64,
    pub job_bytes: u64,
}

pub(super) trait UsageStore: Send + Sync {
    fn totals<'a>(&'a self, tenant: &'a str) -> StoreFuture<'a, Totals>;
    fn add<'a>(&'a self, tenant: &'a str, runs: u64, cpu: Duration) -> StoreFuture<'a, ()>;
}

impl UsageStore for Database {
    fn totals<'a>(&'a self, tenant: &'a str) -> StoreFuture<'a, Totals> {
        let sql =
            "SELECT runs, cpu_microseconds, queued_jobs, blob_bytes, job_bytes FROM tenants WHERE name = ?";
        let name = [tenant.to_owned()];
        self.call(|db| {
            let row: (i64, i64, i64, i64, i64) =
                db.query_row(sql, name, |row| row.try_into()).optional()?.unwrap_or_default();
            let [runs, cpu, queued_jobs, blob_bytes, job_bytes] =
                <[i64; 5]>::from(row).map(i64::unsigned_abs);
            Ok(Totals { runs, cpu: Duration::from_micros(cpu), queued_jobs, blob_bytes, job_bytes })
        })
        .boxed()
    }

    fn add<'a>(&'a self, tenant: &'a str, runs: u64, cpu: Duration) -> StoreFuture<'a, ()> {
        let sql = "INSERT INTO tenants (name, runs, cpu_microseconds) VALUES (?1, ?2, ?3)
                   ON CONFLICT DO UPDATE SET runs = runs + ?2, cpu_microseconds = cpu_microseconds + ?3";
        let name = tenant.to_owned();
        self.call(move |db| db.execute(sql, params![name, signed(runs), signed(cpu.as_micros())]).map(drop))
            .boxed()
    }
}

impl UsageCounters {
    pub fn count_run(&self) {
        self.runs.fetch_add(1, Ordering::Relaxed);
    }
}

async fn unsaved(tenant: &Tenant, (runs, cpu): (u64, Duration)) -> Result<(u64, Duration)> {
    Ok((
        tenant.usage.runs.load(Ordering::Relaxed) - runs,
        tenant.stockade.cpu_time().await?.saturating_sub(cpu),
    ))
}

pub(super) async fn of(service: &Service, tenant: &Tenant) -> Result<Usage> {
    let saved = tenant.usage.saved.lock().await;
    let Totals { runs, cpu, queued_jobs, blob_bytes: blobs, job_bytes: jobs } =
        service.state.usage.totals(&tenant.name).await?;
    let (more_runs, more_cpu) = unsaved(tenant, *saved).await?;
    let snapshots = service.state.snapshots.list(&tenant.name).await?.iter().map(|saved| saved.size).sum();
    Ok(Usage {
        runs: runs + more_runs,
        cpu_ms: milliseconds(cpu + more_cpu),
        queued_jobs,
        stored_bytes: StoredBytes { snapshots, blobs, jobs },
    })
}

async fn save(service: &Service, tenant: &Tenant) -> Result<()> {
    let mut saved = tenant.usage.saved.lock().await;
    let (runs, cpu) = unsaved(tenant, *saved).await?;
    if (runs, cpu) == (0, Duration::ZERO) {
        return Ok(());
    }
    service.state.usage.add(&tenant.name, runs, cpu).await?;
    *saved = (saved.0 + runs, saved.1 + cpu);
    Ok(())
}

pub(super) async fn save_all(service: &Service) {
    for tenant in service.tenants.table().tenants.values() {
        if let Err(error) = save(service, tenant).await {
            return tracing::warn!("cannot save the tenants' usage: {error}");
        }
    }
}

/// It ends at a drain, which saves once more.
pub(super) async fn keep_saving(service: Arc<Service>) {
    loop {
        tokio::time::sleep(SAVE_INTERVAL).await;
        if service.requests.is_closed() {
            return;
        }
        save_all(&service).await;
    }
}
