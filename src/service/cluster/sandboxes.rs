//! Which node has each long-lived sandbox, and how one passes from node to node.
//!
//! A sandbox is `creating`, then `running`. A drain or a pause makes it `parked`, and its next use `restoring` and then `running`
//! again. One that is `running` when its node is removed is `lost`, and stays so: older files never stand in for it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use stockade::{Result, Sandbox};
use tokio_postgres::Row;

use super::node::{Node, Token};
use super::objects::{Kind, ObjectQuota, Uploaded};
use super::postgres::{Postgres, column, comparable, interval, params};
use super::{Cluster, node_was_removed};
use crate::service::database::signed;
use crate::service::live_sandboxes::LiveSandbox;
use crate::service::parking::{Cause, ParkedRecord, ParkedSandbox};
use crate::service::store::OpenSnapshot;
use crate::service::tenants::Tenant;
use crate::service::{internal_error, keys};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// This node's hold on a sandbox's row. Dropping it frees the row: see `release_tokens` in the schema.
pub(crate) struct Ownership {
    pub id: String,
    token: Token,
    database: Postgres,
}

pub(crate) struct Location {
    pub tenant: String,
    pub place: Place,
}

pub(crate) enum Place {
    Node {
        id: String,
        address: String,
        is_draining: bool,
        description: Value,
    },
    Parked {
        description: Value,
    },
    Restoring {
        description: Value,
    },
    /// With the newest of the tenant's snapshots that it was saved to or made from.
    Lost {
        last_snapshot: Option<String>,
    },
}

fn json_column<T: serde::de::DeserializeOwned>(row: &Row, name: &str) -> Result<T> {
    serde_json::from_str(column(row, name)?).map_err(|cause| internal_error("read a sandbox's record", cause))
}

/// For a write whose outcome has to be known, and that does no harm if it is repeated.
async fn until_answered<T, F: Future<Output = Result<T>>>(node: &Node, write: impl Fn() -> F) -> Result<T> {
    let mut has_warned = false;
    loop {
        match write().await {
            Err(error)
                if error.code() == stockade::ErrorCode::Unavailable && !node.removed.is_cancelled() =>
            {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("{error}. It will be tried again");
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            outcome => return outcome,
        }
    }
}

impl Cluster {
    /// A place under the tenant's cap, and an id. `None` if it is at the cap.
    pub async fn reserve_sandbox(&self, tenant: &str, cap: u32) -> Result<Option<Ownership>> {
        let owned = self.ownership(keys::new_id()?);
        let reserve = async || {
            let (sql, Token { node, number, .. }) =
                ("SELECT reserve_sandbox($1, $2, $3, $4, $5)", &owned.token);
            owned.database.value::<bool>(sql, params![owned.id, node.id, *number, tenant, signed(cap)]).await
        };
        if reserve().await? {
            return Ok(Some(owned));
        }
        // A request that has just failed may not have given its place back yet.
        owned.token.node.release_tokens(&owned.database).await?;
        if reserve().await? {
            return Ok(Some(owned));
        }
        owned.token.settle();
        Ok(None)
    }

    fn ownership(&self, id: String) -> Ownership {
        Ownership { id, token: self.node().token(), database: self.pools.general.clone() }
    }

    /// The caller has to compare the tenant.
    pub async fn locate(&self, id: &str) -> Result<Option<Location>> {
        let sql = "SELECT tenant, state, node, address, is_draining, description,
                       (SELECT id FROM objects
                        WHERE tenant = s.tenant AND kind = 'snapshots' AND state = 'ready' AND id = s.last_snapshot) AS snapshot
                   FROM sandboxes s LEFT JOIN nodes ON nodes.id = node WHERE s.id = $1 AND state <> 'creating'";
        let Some(row) = self.pools.quick.row(sql, params![comparable(id)]).await? else { return Ok(None) };
        let place = match column(&row, "state")? {
            "running" => Place::Node {
                id: column(&row, "node")?,
                address: column(&row, "address")?,
                is_draining: column(&row, "is_draining")?,
                description: json_column(&row, "description")?,
            },
            "parked" => Place::Parked { description: json_column(&row, "description")? },
            "restoring" => Place::Restoring { description: json_column(&row, "description")? },
            _ => Place::Lost { last_snapshot: column(&row, "snapshot")? },
        };
        Ok(Some(Location { tenant: column(&row, "tenant")?, place }))
    }

    /// Oldest first.
    pub async fn describe_sandboxes(&self, tenant: &str) -> Result<Vec<Value>> {
        let sql = "SELECT description FROM sandboxes WHERE tenant = $1 AND state IN ('running', 'parked', 'restoring')
                   ORDER BY created, id";
        self.pools
            .general
            .rows(sql, params![tenant])
            .await?
            .iter()
            .map(|row| json_column(row, "description"))
            .collect()
    }

    /// Deletes one that is parked or lost. Returns whether there was one.
    pub async fn delete_unowned(&self, tenant: &str, id: &str) -> Result<bool> {
        let sql = "DELETE FROM sandboxes WHERE tenant = $1 AND id = $2 AND node IS NULL";
        self.pools.general.execute(sql, params![tenant, comparable(id)]).await
    }

    /// `None` if another node was first. It is parked again if it is dropped before it has been restored.
    pub async fn claim_parked(&self, tenant: &str, id: &str) -> Result<Option<ParkedSandbox>> {
        let owned = self.ownership(id.into());
        let sql = "UPDATE sandboxes SET state = 'restoring', node = $2, token = $3
                   WHERE id = $1 AND tenant = $4 AND state = 'parked' RETURNING record";
        let found = owned
            .database
            .row(sql, params![owned.id, owned.token.node.id, owned.token.number, tenant])
            .await?;
        let Some(row) = found else {
            owned.token.settle();
            return Ok(None);
        };
        Ok(Some(ParkedSandbox::new(id.into(), json_column(&row, "record")?, Some(owned.into()))))
    }

    pub async fn open_parked(&self, tenant: &str, id: &str) -> Result<OpenSnapshot> {
        self.open_archive(tenant, Kind::Parked, id).await
    }

    /// Stops the sandbox, and saves it for any node to restore. A drain waits for a store or a database that is down,
    /// and a pause fails.
    pub async fn park(&self, tenant: &Tenant, live: &LiveSandbox, cause: Cause) -> Result<()> {
        let owned = live.ownership.as_ref().ok_or_else(node_was_removed)?;
        let save = async |sandbox: Sandbox| {
            if sandbox.is_workspace_on_host() {
                return Ok((None, None));
            }
            let (archive, node) = (self.archive(&sandbox, u64::MAX).await?, &owned.token.node);
            let new = archive.as_object(&tenant.name, Kind::Parked);
            let upload = || self.objects.upload(node.token(), &new, ObjectQuota::NONE);
            let uploaded = match cause {
                Cause::Drain => until_answered(node, upload).await?,
                Cause::Request | Cause::Deadline => upload().await?,
            };
            live.is_paused.store(cause != Cause::Drain, Ordering::Relaxed);
            Ok((Some(archive.snapshot.id.clone()), uploaded))
        };
        let (snapshot, uploaded) = live.sandbox.stop_after(save).await?;
        let record = ParkedRecord::of(live, snapshot, cause);
        owned.park(&record, uploaded, record.time_left(&tenant.effective().config, Duration::ZERO)).await
    }
}

impl Ownership {
    pub fn node(&self) -> &Arc<Node> {
        &self.token.node
    }

    /// Marks a new sandbox as running. `snapshot` is the one that it was made from.
    pub async fn confirm_new(
        &self,
        description: &Value,
        created: SystemTime,
        snapshot: Option<String>,
    ) -> Result<()> {
        let sql = "UPDATE sandboxes SET state = 'running', description = $4, created = $5, last_snapshot = $6
                   WHERE id = $1 AND node = $2 AND token = $3";
        let description = description.to_string();
        let values = params![self.id, self.token.node.id, self.token.number, description, created, snapshot];
        self.database.execute(sql, values).await?.then_some(()).ok_or_else(node_was_removed)
    }

    /// This deletes the saved files. So it waits for the database's answer, in case the sandbox has the only copy.
    pub async fn confirm_restored(&self, description: &Value) -> Result<()> {
        let sql = "UPDATE sandboxes SET state = 'running', description = $4, record = NULL, archive = NULL
                   WHERE id = $1 AND node = $2 AND token = $3";
        let description = description.to_string();
        let values = params![self.id, self.token.node.id, self.token.number, description];
        until_answered(self.node(), || self.database.execute(sql, values))
            .await?
            .then_some(())
            .ok_or_else(node_was_removed)
    }

    pub async fn set_description(&self, description: &Value) -> Result<()> {
        let sql = "UPDATE sandboxes SET description = $4 WHERE id = $1 AND node = $2 AND token = $3";
        let description = description.to_string();
        let values = params![self.id, self.token.node.id, self.token.number, description];
        self.database.execute(sql, values).await.map(drop)
    }

    pub(super) async fn set_last_snapshot(&self, snapshot: &str) -> Result<()> {
        let sql = "UPDATE sandboxes SET last_snapshot = $4 WHERE id = $1 AND node = $2 AND token = $3";
        self.database
            .execute(sql, params![self.id, self.token.node.id, self.token.number, snapshot])
            .await
            .map(drop)
    }

    /// A drain may have parked it meanwhile.
    pub async fn delete(&self) -> Result<()> {
        let sql = "DELETE FROM sandboxes WHERE id = $1 AND token = $3 AND (node = $2 OR state = 'parked')";
        self.database
            .execute(sql, params![self.id, self.token.node.id, self.token.number])
            .await
            .map(|_| self.token.settle())
    }

    /// For a sandbox that has been stopped on purpose, which would otherwise count as lost.
    pub async fn delete_eventually(&self) {
        // It fails only once the node has been removed.
        let _ = until_answered(self.node(), || self.delete()).await;
    }

    async fn park(
        &self,
        record: &ParkedRecord,
        archive: Option<Uploaded>,
        idle_timeout: Duration,
    ) -> Result<()> {
        let sql = "SELECT park_sandbox($1, $2, $3, $4, $5, $6::interval, $7, $8, $9)";
        let (description, record, timeout) =
            (record.description.to_string(), json!(record).to_string(), interval(idle_timeout));
        let (key, sha256) = archive.as_ref().map(|it| (it.key.as_str(), it.sha256.as_str())).unzip();
        let (Token { node, number, .. }, upload) = (&self.token, archive.as_ref().map(|it| it.token.number));
        let values = params![self.id, node.id, *number, description, record, timeout, key, upload, sha256];
        if !until_answered(node, || self.database.value::<bool>(sql, values)).await? {
            return Err(node_was_removed());
        }
        archive.iter().map(|it| &it.token).chain([&self.token]).for_each(Token::settle);
        Ok(())
    }
}
