//! `stockade cluster`: what an operator does from outside the nodes.

use std::path::Path;

use serde::Serialize;
use stockade::Result;
use tokio_postgres::Row;

pub use super::import::{ImportReport, import};
use super::postgres::{Pools, column, count, params};
use super::schema;
use crate::logging::timestamp;
use crate::service::config::Config;
use crate::service::config_error;
use crate::service::reloadable_file::ReloadableFile;

#[derive(Serialize)]
pub struct NodeReport {
    pub id: String,
    pub address: String,
    /// `live`, `draining`, or `expired` until another node removes it.
    pub state: String,
    pub release: String,
    /// It differs between nodes whose policies or toolchains do.
    pub setup: String,
    pub started: String,
    pub utilization: f64,
    pub sandboxes: u64,
    pub jobs: u64,
}

pub(super) fn read_config(file: &Path) -> Result<Config> {
    Config::read(&ReloadableFile::open(file)?)
}

pub(super) fn not_a_cluster(file: &Path) -> stockade::Error {
    config_error(format!("{file:?} has no [cluster]")).with_hint("Name the config that the nodes have")
}

/// Oldest first.
pub async fn nodes(file: &Path) -> Result<Vec<NodeReport>> {
    let database =
        Pools::new(&read_config(file)?.settings.cluster.ok_or_else(|| not_a_cluster(file))?)?.general;
    if schema::version(&database).await? == 0 {
        return Ok(Vec::new());
    }
    let sql = "SELECT id, address, release, setup_hash, started, utilization,
                   CASE WHEN lease_until < clock_timestamp() THEN 'expired' WHEN is_draining THEN 'draining' ELSE 'live' END AS state,
                   (SELECT count(*) FROM sandboxes WHERE node = n.id) AS sandboxes,
                   (SELECT count(*) FROM jobs WHERE node = n.id AND state = 'running') AS jobs
               FROM nodes n ORDER BY started";
    let report = |row: &Row| {
        Ok(NodeReport {
            id: column(row, "id")?,
            address: column(row, "address")?,
            state: column(row, "state")?,
            release: column(row, "release")?,
            setup: column(row, "setup_hash")?,
            started: timestamp(column(row, "started")?),
            utilization: column(row, "utilization")?,
            sandboxes: count(row, "sandboxes")?,
            jobs: count(row, "jobs")?,
        })
    };
    database.rows(sql, params![]).await?.iter().map(report).collect()
}
