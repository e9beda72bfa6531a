//! Copies one host's state folder into a cluster. It can be run again after a failure, and adds nothing twice.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rusqlite::types::FromSql;
use serde::Serialize;
use serde_json::json;
use stockade::{Result, Snapshots};

use super::admin::{not_a_cluster, read_config};
use super::membership::{Identity, NodeStatus};
use super::objects::{Kind, NewObject, ObjectQuota, Uploaded};
use super::postgres::{interval, params};
use super::{Cluster, ClusterSetup, node_was_removed};
use crate::service::config::Config;
use crate::service::database::{Database, from_millis};
use crate::service::parking::ParkedRecord;
use crate::service::privilege::{self, ServiceUser};
use crate::service::state::{HostState, StateFolder};
use crate::service::store::open_folder;
use crate::service::{config_error, internal_error};

/// What was new to the cluster.
#[derive(Default, Serialize)]
pub struct ImportReport {
    pub snapshots: u64,
    pub blobs: u64,
    pub sandboxes: u64,
    pub jobs: u64,
}

struct Import {
    cluster: Arc<Cluster>,
    host: HostState,
    config: Config,
    /// Tells this folder from another host's, which may have the same blobs and tenants.
    source: String,
}

/// A row of SQLite's, by column name.
struct HostRow(Vec<(String, rusqlite::types::Value)>);

pub async fn import(config_file: &Path, folder: &Path) -> Result<ImportReport> {
    privilege::prepare()?;
    let config = read_config(config_file)?;
    let setup = ClusterSetup::read(&config.settings)?.ok_or_else(|| not_a_cluster(config_file))?;
    if !folder.join("version").exists() {
        return Err(
            config_error(format!("{folder:?} is not a state folder")).with_hint("Name the host's state_dir")
        );
    }
    let user = ServiceUser::choose(config.settings.user.as_deref())?;
    let folder = StateFolder::open(folder.into(), &user)?;
    user.switch_to()?;
    let (host, spool) = folder.into_import()?;
    let (source, cluster) = (host.database.identity().await?, setup.connect(spool).await?);
    // It joins as a node that takes no work, so that what it leaves half done is cleared away.
    let identity = Identity {
        address: "import".into(),
        cluster_hash: cluster.cluster_hash.clone(),
        setup_hash: String::new(),
    };
    cluster.membership.join(&identity, NodeStatus::default()).await?;
    let import = Import { cluster: cluster.clone(), host, config, source };
    let report = tokio::select! {
        report = import.run() => report,
        () = cluster.membership.keep_lease(&identity, NodeStatus::default) => Err(node_was_removed()),
    };
    cluster.leave().await;
    report
}

async fn host_rows(database: &Database, sql: &'static str, after: i64) -> Result<Vec<HostRow>> {
    let read = move |db: &rusqlite::Connection| {
        let mut statement = db.prepare(sql)?;
        let names = Vec::from_iter(statement.column_names().map(str::to_owned));
        let row = |row: &rusqlite::Row<'_>| {
            names.iter().map(|name| Ok((name.clone(), row.get(&**name)?))).collect()
        };
        statement.query_map([after], row)?.map(|row| row.map(HostRow)).collect()
    };
    database.call(read).await
}

impl HostRow {
    fn get<T: FromSql>(&self, name: &str) -> Result<T> {
        let found = self
            .0
            .iter()
            .find(|(own, _)| own == name)
            .map_or(rusqlite::types::ValueRef::Null, |(_, it)| it.into());
        T::column_result(found).map_err(|cause| internal_error("read the state folder's database", cause))
    }

    fn time(&self, name: &str) -> Result<Option<SystemTime>> {
        Ok(self.get::<Option<i64>>(name)?.map(from_millis))
    }
}

impl Import {
    /// Jobs come last, since a node may run one at once, and it needs its blobs.
    async fn run(&self) -> Result<ImportReport> {
        let mut report = ImportReport::default();
        for tenant in self.host.tenants_with_snapshots()? {
            let snapshots = open_folder(self.host.snapshots.join(&tenant)).await?;
            for saved in snapshots.list()? {
                let file = snapshots.path(&saved.id)?;
                let (id, bytes, created) = (&saved.id, saved.size, saved.created);
                report.snapshots += self
                    .object(NewObject {
                        tenant: &tenant,
                        kind: Kind::Snapshot,
                        id,
                        file: &file,
                        bytes,
                        created,
                    })
                    .await?;
            }
        }
        report.blobs = self
            .each_row(
                "SELECT rowid AS position, * FROM blobs WHERE rowid > ? ORDER BY rowid LIMIT 1000",
                Self::blob,
            )
            .await?;
        let parked =
            "SELECT rowid AS position, * FROM parked_sandboxes WHERE rowid > ? ORDER BY rowid LIMIT 10";
        report.sandboxes = self.each_row(parked, Self::sandbox).await?;
        self.each_row(
            "SELECT rowid AS position, * FROM tenants WHERE rowid > ? ORDER BY rowid LIMIT 1000",
            Self::usage,
        )
        .await?;
        let jobs = "SELECT sequence AS position, jobs.*, requests.body AS request, results.body AS result
                    FROM jobs JOIN requests ON requests.job = sequence LEFT JOIN results ON results.job = sequence
                    WHERE sequence > ? ORDER BY sequence LIMIT 4";
        report.jobs = self.each_row(jobs, Self::job).await?;
        Ok(report)
    }

    /// Returns how many rows were new.
    async fn each_row(
        &self,
        sql: &'static str,
        copy: impl AsyncFn(&Self, &HostRow) -> Result<u64>,
    ) -> Result<u64> {
        let (mut after, mut copied) = (i64::MIN, 0);
        loop {
            let rows = host_rows(&self.host.database, sql, after).await?;
            let Some(last) = rows.last() else { return Ok(copied) };
            after = last.get("position")?;
            for row in &rows {
                copied += copy(self, row).await?;
            }
        }
    }

    async fn is_imported(&self, item: &str) -> Result<bool> {
        self.cluster
            .pools
            .general
            .value("SELECT EXISTS (SELECT FROM imported WHERE item = $1)", params![item])
            .await
    }

    /// No quota applies: the tenant has these already.
    async fn upload(&self, new: &NewObject<'_>) -> Result<Uploaded> {
        self.cluster
            .objects
            .upload(self.cluster.node().token(), new, ObjectQuota::NONE)
            .await?
            .ok_or_else(node_was_removed)
    }

    async fn object(&self, new: NewObject<'_>) -> Result<u64> {
        let item = format!("object {} {} {}", self.source, new.tenant, new.id);
        if self.is_imported(&item).await? {
            return Ok(0);
        }
        self.cluster.objects.finish(self.upload(&new).await?).await?;
        let sql = "INSERT INTO imported VALUES ($1) ON CONFLICT DO NOTHING";
        self.cluster.pools.general.execute(sql, params![item]).await.map(u64::from)
    }

    async fn blob(&self, row: &HostRow) -> Result<u64> {
        let (tenant, id): (String, String) = (row.get("tenant")?, row.get("id")?);
        // A delete that failed halfway leaves a row with no file.
        let Some(file) = self.host.blobs.locate(&tenant, &id) else { return Ok(0) };
        let created = from_millis(row.get("created")?);
        self.object(NewObject {
            tenant: &tenant,
            kind: Kind::Blob,
            id: &id,
            file: &file.path,
            bytes: file.size,
            created,
        })
        .await
    }

    async fn sandbox(&self, row: &HostRow) -> Result<u64> {
        let (id, tenant): (String, String) = (row.get("id")?, row.get("tenant")?);
        let (item, record) = (format!("sandbox {id}"), ParkedRecord::parse(&row.get::<String>("record")?)?);
        if self.is_imported(&item).await? {
            return Ok(0);
        }
        let mut archive = None;
        if let Some(id) = &record.snapshot {
            let file = Snapshots::open(self.host.parked.join(&tenant))?.path(id)?;
            let bytes = file.metadata().map_err(|cause| internal_error("read a saved sandbox", cause))?.len();
            let new = NewObject {
                tenant: &tenant,
                kind: Kind::Parked,
                id,
                file: &file,
                bytes,
                created: record.created,
            };
            archive = Some(self.upload(&new).await?);
        }
        let config = self.config.tenants.get(&tenant).cloned().unwrap_or_default();
        let timeout = record.time_left(&config, std::time::Duration::ZERO);
        let sql = "WITH new AS (
                       INSERT INTO imported SELECT $1 WHERE $7 IS NULL OR finish_object($7, $8, $9, $10) RETURNING item
                   ) INSERT INTO sandboxes (id, tenant, state, created, description, record, archive, idle_timeout, since)
                   SELECT $2, $3, 'parked', $4, $5, $6, $7, $11::interval, clock_timestamp() FROM new";
        let (key, sha256) = archive.as_ref().map(|it| (it.key.as_str(), it.sha256.as_str())).unzip();
        let (node, token) = archive.as_ref().map(|it| (it.token.node.id.as_str(), it.token.number)).unzip();
        let (description, text, timeout) =
            (record.description.to_string(), json!(record).to_string(), interval(timeout));
        let values =
            params![item, id, tenant, record.created, description, text, key, node, token, sha256, timeout];
        self.cluster.pools.general.execute(sql, values).await?.then_some(1).ok_or_else(node_was_removed)
    }

    async fn usage(&self, row: &HostRow) -> Result<u64> {
        let (tenant, runs, cpu): (String, i64, i64) =
            (row.get("name")?, row.get("runs")?, row.get("cpu_microseconds")?);
        let sql = "WITH new AS (INSERT INTO imported VALUES ($1) ON CONFLICT DO NOTHING RETURNING item)
                   INSERT INTO tenants (name, runs, cpu_microseconds) SELECT $2, $3, $4 FROM new
                   ON CONFLICT (name) DO UPDATE SET runs = tenants.runs + $3, cpu_microseconds = tenants.cpu_microseconds + $4";
        let item = format!("usage {} {tenant}", self.source);
        self.cluster.pools.general.execute(sql, params![item, tenant, runs, cpu]).await.map(u64::from)
    }

    /// A job keeps its idempotency key, unless one of the tenant's jobs in the cluster has that.
    async fn job(&self, row: &HostRow) -> Result<u64> {
        let sql = "WITH new AS (INSERT INTO imported VALUES ('job ' || $1) ON CONFLICT DO NOTHING RETURNING item)
                   INSERT INTO jobs (id, tenant, sequence, kind, idempotency_key, request_sha256, key_name, request_id, state,
                                     attempts, max_attempts, needs_callback, created, ended, expires, bytes, request, result)
                   SELECT $1, $2,
                       (SELECT min(free) FROM generate_series($3, $3 + 999) free
                        WHERE NOT EXISTS (SELECT FROM jobs WHERE tenant = $2 AND sequence = free)),
                       $4, CASE WHEN NOT EXISTS (SELECT FROM jobs WHERE tenant = $2 AND idempotency_key = $5) THEN $5 END,
                       sha256($16), $6, $7, CASE $8 WHEN 'running' THEN 'queued' ELSE $8 END, $9, $10, $11, $12, $13, $14, $15,
                       $16, $17
                   FROM new";
        let (text, number) = (|name| row.get::<Option<String>>(name), |name| row.get::<i64>(name));
        let database = self.cluster.pools.general.with_long_timeout();
        let is_new = database
            .execute(
                sql,
                params![
                    text("id")?,
                    text("tenant")?,
                    number("sequence")?,
                    text("kind")?,
                    text("idempotency_key")?,
                    text("key_name")?,
                    text("request_id")?,
                    text("state")?,
                    number("attempts")?,
                    number("max_attempts")?,
                    row.get::<bool>("needs_callback")?,
                    row.time("created")?,
                    row.time("ended")?,
                    row.time("expires")?,
                    number("bytes")?,
                    row.get::<Vec<u8>>("request")?,
                    row.get::<Option<Vec<u8>>>("result")?,
                ],
            )
            .await?;
        Ok(is_new.into())
    }
}
