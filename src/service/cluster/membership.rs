//! Joins the cluster and keeps the lease. The database's clock alone says when a lease has expired.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use stockade::Result;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::node::{Node, boot_time};
use super::postgres::{Postgres, interval, params};
use crate::service::database::signed;
use crate::service::{config_error, lock};

pub(crate) struct Membership {
    database: Postgres,
    pub(super) lease: Duration,
    node: Mutex<Arc<Node>>,
    /// When the present run of successful renewals began, by [`boot_time`].
    in_touch_since: Mutex<Option<Duration>>,
    /// Brings the next renewal forward, for a change that other nodes should see soon.
    pub(super) status_changed: Notify,
}

/// What a node's row has from its start.
pub(super) struct Identity {
    pub address: String,
    pub cluster_hash: String,
    pub setup_hash: String,
}

/// What each renewal tells the other nodes.
#[derive(Default)]
pub(crate) struct NodeStatus {
    pub takes_work: bool,
    pub free_commands: u32,
    pub free_memory: u64,
    pub sandboxes: usize,
    pub max_sandboxes: u32,
    pub utilization: f64,
    pub images: Vec<i64>,
}

fn differs_from(address: &str) -> stockade::Error {
    config_error(format!("the node at {address} has another cluster.secret_file or storage.url"))
        .with_hint("Give every node the same. To change the secret or move the objects, stop all nodes first")
}

/// Whether a node with this hash could join now.
pub(super) async fn check_others(database: &Postgres, cluster_hash: &str) -> Result<()> {
    let sql = "SELECT min(address) FROM nodes WHERE cluster_hash <> $1 AND lease_until > clock_timestamp()";
    database
        .value::<Option<String>>(sql, params![cluster_hash])
        .await?
        .map_or(Ok(()), |other| Err(differs_from(&other)))
}

impl Membership {
    pub(super) fn new(database: Postgres, lease: Duration) -> Result<Self> {
        let node = Mutex::new(Node::new()?);
        Ok(Self { database, lease, node, in_touch_since: Mutex::default(), status_changed: Notify::new() })
    }

    pub fn node(&self) -> Arc<Node> {
        lock(&self.node).clone()
    }

    /// Two seconds of the usual fifteen.
    pub(super) fn renewal_interval(&self) -> Duration {
        self.lease * 2 / 15
    }

    /// For how long every renewal has succeeded, up to now.
    pub(super) fn in_touch(&self) -> Duration {
        let since = lock(&self.in_touch_since).filter(|_| self.node().admits_work());
        since.map_or(Duration::ZERO, |since| boot_time().saturating_sub(since))
    }

    pub(super) async fn join(&self, identity: &Identity, status: NodeStatus) -> Result<()> {
        let (node, Identity { address, cluster_hash, setup_hash }) = (Node::new()?, identity);
        let sql = "SELECT join_cluster($1, $2, $3, $4, $5, $6::interval)";
        let (release, lease) = (env!("CARGO_PKG_VERSION"), interval(self.lease));
        let values = params![node.id, *address, release, *cluster_hash, *setup_hash, lease];
        if let Some(other) = self.database.value::<Option<String>>(sql, values).await? {
            return Err(differs_from(&other));
        }
        info!(node = node.id, address, "joined the cluster");
        *lock(&self.node) = node;
        self.renew(status).await
    }

    /// Never returns. A node that finds itself removed gives up all that it owned, and joins under a new id.
    pub(super) async fn keep_lease(&self, identity: &Identity, status: impl Fn() -> NodeStatus) {
        let mut is_failing = false;
        loop {
            let _ = tokio::time::timeout(self.renewal_interval(), self.status_changed.notified()).await;
            let mut renewed = self.renew(status()).await;
            if renewed.is_ok() && self.node().removed.is_cancelled() {
                renewed = self.join(identity, status()).await;
            }
            match (std::mem::replace(&mut is_failing, renewed.is_err()), renewed) {
                (false, Err(error)) => warn!("cannot renew the lease, and will keep trying: {error}"),
                (true, Ok(())) => info!("renewed the lease again"),
                _ => {}
            }
        }
    }

    async fn renew(&self, status: NodeStatus) -> Result<()> {
        // From before the call, since the database's lease may start at any time during it.
        let (node, sent) = (self.node(), boot_time());
        let NodeStatus {
            takes_work,
            free_commands,
            free_memory,
            sandboxes,
            max_sandboxes,
            utilization,
            images,
        } = status;
        let [commands, memory, sandboxes, most] =
            [signed(free_commands), signed(free_memory), signed(sandboxes), signed(max_sandboxes)];
        let (sql, is_draining) = ("SELECT renew_lease($1, $2, $3, $4, $5, $6, $7, $8)", !takes_work);
        let values = params![node.id, is_draining, commands, memory, sandboxes, most, utilization, images];
        let renewed = self.database.value(sql, values).await;
        let mut in_touch_since = lock(&self.in_touch_since);
        let unbroken = in_touch_since.take().filter(|_| node.admits_work());
        if renewed? {
            *in_touch_since = Some(unbroken.unwrap_or_else(boot_time));
            // The last third is for work that has been admitted to start, and for clocks that run at different rates.
            node.admit_work_until(sent + self.lease * 2 / 3);
        } else if !node.removed.is_cancelled() {
            warn!(
                node = node.id,
                "the cluster removed this node when its lease expired. Its sandboxes are lost"
            );
            node.removed.cancel();
        }
        Ok(())
    }

    /// What it still owns is freed at once, and not when the lease expires.
    pub(super) async fn leave(&self) {
        let node = self.node();
        node.removed.cancel();
        if let Err(error) = self.database.execute("SELECT remove_node($1)", params![node.id]).await {
            warn!("cannot leave the cluster, which will remove this node when its lease expires: {error}");
        }
    }
}
