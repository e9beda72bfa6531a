//! The job store and the tenants' usage on PostgreSQL.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use serde::de::DeserializeOwned;
use stockade::Result;
use tokio_postgres::Row;

use super::Cluster;
use super::postgres::{column, comparable, count, interval, params};
use crate::service::database::signed;
use crate::service::jobs::{
    ClaimedJob, Ending, JobInfo, JobQuota, JobStore, NewJob, Page, Refusal, Waiting, name_of,
};
use crate::service::store::StoreFuture;
use crate::service::usage::{Totals, UsageStore};
use crate::service::{internal_error, lock};

const INFO: &str = "sequence, id, kind, state, attempts, created, ended, expires, bytes";

pub(super) struct PostgresJobs {
    cluster: Arc<Cluster>,
    /// When it last looked for callbacks that have no node.
    swept: Mutex<Option<Instant>>,
}

fn named<T: DeserializeOwned>(name: String) -> Result<T> {
    serde_json::from_value(name.into()).map_err(|cause| internal_error("read a job", cause))
}

/// From the columns of [`INFO`].
fn info(row: &Row) -> Result<JobInfo> {
    Ok(JobInfo {
        sequence: column(row, "sequence")?,
        id: column(row, "id")?,
        kind: named(column(row, "kind")?)?,
        state: named(column(row, "state")?)?,
        attempts: count(row, "attempts")?.try_into().unwrap_or(u32::MAX),
        created: column(row, "created")?,
        ended: column(row, "ended")?,
        expires: column(row, "expires")?,
        bytes: count(row, "bytes")?,
    })
}

impl PostgresJobs {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, swept: Mutex::default() }
    }

    fn body(&self, name: &'static str, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>> {
        let (sql, id) = (format!("SELECT (SELECT {name} FROM jobs WHERE id = $1)"), job.id.clone());
        async move { self.cluster.pools.general.with_long_timeout().value(&sql, params![id]).await }.boxed()
    }

    async fn add_all(
        &self,
        tenant: String,
        jobs: Vec<NewJob>,
        quota: JobQuota,
    ) -> Result<Result<Vec<JobInfo>, Refusal>> {
        fn each<T>(jobs: &[NewJob], field: impl Fn(&NewJob) -> T) -> Vec<T> {
            jobs.iter().map(field).collect()
        }
        let (ids, kinds) = (each(&jobs, |job| job.id.clone()), each(&jobs, |job| name_of(job.kind)));
        let (keys, names) =
            (each(&jobs, |job| job.idempotency_key.clone()), each(&jobs, |job| job.key_name.clone()));
        let (request_ids, attempts) =
            (each(&jobs, |job| job.request_id.clone()), each(&jobs, |job| signed(job.max_attempts)));
        let callbacks = each(&jobs, |job| job.needs_callback);
        let requests = Vec::from_iter(jobs.into_iter().map(|job| job.request));
        let (queued, bytes) = (signed(quota.queued), signed(quota.bytes));
        let sql = format!(
            "SELECT refusal, {INFO}
             FROM (SELECT refusal, (job).* FROM add_jobs($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)) added"
        );
        let values = params![
            tenant,
            queued,
            bytes,
            ids,
            kinds,
            keys,
            names,
            request_ids,
            attempts,
            callbacks,
            requests
        ];
        let rows = self.cluster.pools.general.with_long_timeout().rows(&sql, values).await?;
        match rows.first().map(|row| column::<Option<String>>(row, "refusal")).transpose()?.flatten() {
            Some(refusal) => named(refusal).map(Err),
            None => rows.iter().map(info).collect::<Result<_>>().map(Ok),
        }
    }

    async fn claim_oldest(&self, tenant: String, max_running: u32) -> Result<Option<ClaimedJob>> {
        let token = self.cluster.node().token();
        let sql = "SELECT stored_bytes, (job).* FROM claim_job($1, $2, $3, $4)";
        let (database, max_running) = (self.cluster.pools.general.with_long_timeout(), signed(max_running));
        let Some(row) = database.row(sql, params![token.node.id, token.number, tenant, max_running]).await?
        else {
            token.settle();
            return Ok(None);
        };
        Ok(Some(ClaimedJob {
            info: info(&row)?,
            key_name: column(&row, "key_name")?,
            request_id: column(&row, "request_id")?,
            request: column(&row, "request")?,
            needs_callback: column(&row, "needs_callback")?,
            max_attempts: count(&row, "max_attempts")?.try_into().unwrap_or(u32::MAX),
            stored_bytes: count(&row, "stored_bytes")?,
            token: Some(token),
            tenant,
        }))
    }

    async fn end_attempt(
        &self,
        attempt: &ClaimedJob,
        ending: Arc<Ending>,
        retention: Duration,
    ) -> Result<bool> {
        let Some(token) = &attempt.token else { return Ok(false) };
        let (database, id, node) =
            (self.cluster.pools.general.with_long_timeout(), &attempt.info.id, &token.node.id);
        let end = async |state: &str, result: &[u8]| {
            let sql = "SELECT end_job($1, $2, $3, $4, $5, $6::interval)";
            database.value(sql, params![*id, *node, token.number, state, result, interval(retention)]).await
        };
        let is_stored = match &*ending {
            Ending::Finished(result) => end("finished", result).await,
            Ending::Failed(error) => end("failed", error).await,
            Ending::Interrupted | Ending::NotAdmitted => {
                let sql = "UPDATE jobs SET state = 'queued', node = NULL, attempts = attempts - $4::int
                           WHERE id = $1 AND node = $2 AND token = $3 AND state = 'running'";
                database
                    .execute(sql, params![*id, *node, token.number, matches!(*ending, Ending::NotAdmitted)])
                    .await
            }
        };
        is_stored.inspect(|_| token.settle())
    }
}

impl JobStore for PostgresJobs {
    fn add(
        &self,
        tenant: &str,
        jobs: Vec<NewJob>,
        quota: JobQuota,
    ) -> StoreFuture<'_, Result<Vec<JobInfo>, Refusal>> {
        self.add_all(tenant.into(), jobs, quota).boxed()
    }

    fn get(&self, tenant: &str, id: &str) -> StoreFuture<'_, Option<JobInfo>> {
        let ([tenant, id], sql) =
            ([tenant, id].map(comparable), format!("SELECT {INFO} FROM jobs WHERE tenant = $1 AND id = $2"));
        async move {
            self.cluster.pools.general.row(&sql, params![tenant, id]).await?.as_ref().map(info).transpose()
        }
        .boxed()
    }

    fn request(&self, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>> {
        self.body("request", job)
    }

    fn result(&self, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>> {
        self.body("result", job)
    }

    fn list(&self, tenant: &str, Page { state, before, limit }: Page) -> StoreFuture<'_, Vec<JobInfo>> {
        let (tenant, state, before, limit) =
            (tenant.to_owned(), state.and_then(name_of), before.unwrap_or(i64::MAX), signed(limit));
        let sql = format!(
            "SELECT {INFO} FROM jobs WHERE tenant = $1 AND ($2 IS NULL OR state = $2) AND sequence < $3
             ORDER BY sequence DESC LIMIT $4"
        );
        async move {
            self.cluster
                .pools
                .general
                .rows(&sql, params![tenant, state, before, limit])
                .await?
                .iter()
                .map(info)
                .collect()
        }
        .boxed()
    }

    fn cancel(&self, tenant: &str, id: &str, retention: Duration) -> StoreFuture<'_, ()> {
        let ([tenant, id], retention) = ([tenant, id].map(comparable), interval(retention));
        let sql = "UPDATE jobs SET state = 'cancelled', node = NULL, needs_callback = false, ended = clock_timestamp(),
                                   expires = clock_timestamp() + $3::interval
                   WHERE tenant = $1 AND id = $2 AND ended IS NULL";
        async move { self.cluster.pools.general.execute(sql, params![tenant, id, retention]).await.map(drop) }
            .boxed()
    }

    fn remove(&self, tenant: &str, id: &str) -> StoreFuture<'_, ()> {
        let [tenant, id] = [tenant, id].map(comparable);
        let sql = "DELETE FROM jobs WHERE tenant = $1 AND id = $2 AND ended IS NOT NULL";
        async move { self.cluster.pools.general.execute(sql, params![tenant, id]).await.map(drop) }.boxed()
    }

    fn waiting_tenants(&self) -> StoreFuture<'_, Vec<Waiting>> {
        let waiting = |row: &Row| {
            let running = count(row, "running_jobs")?.try_into().unwrap_or(u32::MAX);
            Ok(Waiting { tenant: column(row, "name")?, running, last_claim: column(row, "last_claim")? })
        };
        async move {
            if !self.cluster.node().admits_work() {
                return Ok(Vec::new());
            }
            let sql = "SELECT name, running_jobs, last_claim FROM tenants WHERE queued_jobs > 0";
            self.cluster.pools.quick.rows(sql, params![]).await?.iter().map(waiting).collect()
        }
        .boxed()
    }

    fn claim(&self, tenant: &str, max_running: u32) -> StoreFuture<'_, Option<ClaimedJob>> {
        self.claim_oldest(tenant.into(), max_running).boxed()
    }

    fn end<'a>(
        &'a self,
        attempt: &'a ClaimedJob,
        ending: Arc<Ending>,
        retention: Duration,
    ) -> StoreFuture<'a, bool> {
        self.end_attempt(attempt, ending, retention).boxed()
    }

    /// The cluster's own sweep does the rest.
    fn sweep(&self) -> StoreFuture<'_, Vec<(String, String)>> {
        async {
            let (node, lease) = (self.cluster.node(), self.cluster.membership.lease);
            if !node.admits_work() || lock(&self.swept).is_some_and(|swept| swept.elapsed() < lease) {
                return Ok(Vec::new());
            }
            *lock(&self.swept) = Some(Instant::now());
            let sql = "UPDATE jobs SET node = $1 WHERE id IN (
                           SELECT id FROM jobs WHERE needs_callback AND node IS NULL AND ended IS NOT NULL
                           LIMIT 1000 FOR UPDATE SKIP LOCKED
                       ) RETURNING tenant, id";
            let rows = self.cluster.pools.general.rows(sql, params![node.id]).await?;
            rows.iter().map(|row| Ok((column(row, "tenant")?, column(row, "id")?))).collect()
        }
        .boxed()
    }

    fn mark_called_back(&self, id: &str) -> StoreFuture<'_, ()> {
        let (sql, id) = ("UPDATE jobs SET needs_callback = false, node = NULL WHERE id = $1", id.to_owned());
        async move { self.cluster.pools.general.execute(sql, params![id]).await.map(drop) }.boxed()
    }
}

impl UsageStore for super::postgres::Postgres {
    fn totals<'a>(&'a self, tenant: &'a str) -> StoreFuture<'a, Totals> {
        async move {
            let Some(row) = self.row("SELECT * FROM tenants WHERE name = $1", params![tenant]).await? else {
                return Ok(Totals::default());
            };
            Ok(Totals {
                runs: count(&row, "runs")?,
                cpu: Duration::from_micros(count(&row, "cpu_microseconds")?),
                queued_jobs: count(&row, "queued_jobs")?,
                blob_bytes: count(&row, "blob_bytes")?,
                job_bytes: count(&row, "job_bytes")?,
            })
        }
        .boxed()
    }

    fn add<'a>(&'a self, tenant: &'a str, runs: u64, cpu: Duration) -> StoreFuture<'a, ()> {
        // Without waiting, since the lock on the row holds up the tenant's jobs.
        let sql = "INSERT INTO tenants (name, runs, cpu_microseconds) SELECT $1, $2, $3 FROM commit_without_waiting()
                   ON CONFLICT (name) DO UPDATE SET runs = tenants.runs + $2, cpu_microseconds = tenants.cpu_microseconds + $3";
        async move { self.execute(sql, params![tenant, signed(runs), signed(cpu.as_micros())]).await.map(drop) }.boxed()
    }
}
