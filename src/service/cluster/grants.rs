//! Holds a tenant's `max_concurrent` and `max_memory` across the cluster, with no commit on a run's path.
//!
//! The database gives a node a grant, which is a part of both. The node admits work within it by itself, and gives back
//! what it has not used for a second. A node that gets too little first asks the holders to give back what is idle.
//!
//! The database's figure is raised before the scheduler's and lowered after it, so it is never the smaller.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use futures_util::future::join_all;
use stockade::Result;
use tokio::time::{Instant, sleep_until, timeout};

use super::Cluster;
use super::postgres::{column, count, params};
use crate::service::admission::{Demand, Resources};
use crate::service::database::signed;
use crate::service::failure::Failure;
use crate::service::tenants::Tenant;

pub(crate) const RECALL_ROUTE: &str = "/peer/v1/recall";
const IDLE_TIME: Duration = Duration::from_secs(1);
/// How often a grant that has not changed is written, which tells the other nodes that this one serves the tenant.
const REFRESH_INTERVAL: Duration = Duration::from_secs(3);
/// How often a node with queued requests asks again.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const RECALL_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_RECALLED: i64 = 32;
/// How long a node keeps a busy tenant's only slot while another node waits for it.
const TIME_SLICE: Duration = Duration::from_secs(1);

/// What the database has been told of one tenant's grant on this node. Its lock orders the writes.
#[derive(Default)]
pub(crate) struct GrantRecord {
    version: i64,
    /// `None` if a write has failed, and the database may have either figure.
    stored: Option<Resources>,
    written: Option<Instant>,
    /// Since when it has had any slot.
    holding_since: Option<Instant>,
    /// It keeps to this many slots until then, so that a waiting node gets one.
    ceiling: Option<(u32, Instant)>,
}

impl Cluster {
    /// Never returns. It makes no call while the tenant does not use this node.
    pub(super) async fn keep_grant(&self, tenant: &Tenant) {
        let (account, mut trim_at) = (&tenant.account, Instant::now());
        account.grant_link().wanted.notified().await;
        loop {
            let (demand, node) = (account.demand(), self.node());
            let is_short = !demand.granted.covers(demand.wanted) && self.grow(tenant, demand).await;
            let mut is_idle = false;
            if Instant::now() >= trim_at {
                (is_idle, trim_at) = (self.trim(tenant).await, Instant::now() + IDLE_TIME);
            }
            let next =
                if is_short { Some(Instant::now() + RETRY_INTERVAL) } else { (!is_idle).then_some(trim_at) };
            // The grant went with the node's row.
            if node.removed.is_cancelled() {
                account.set_grant(Resources::default());
            }
            tokio::select! {
                () = account.grant_link().wanted.notified() => {}
                () = sleep_until(next.unwrap_or(trim_at)), if next.is_some() => {}
                () = node.removed.cancelled(), if !node.removed.is_cancelled() => account.set_grant(Resources::default()),
            }
        }
    }

    /// Returns whether requests are left waiting.
    async fn grow(&self, tenant: &Tenant, demand: Demand) -> bool {
        let take = async || {
            let mut record = tenant.grant.lock().await;
            let ceiling = record.ceiling.filter(|(_, until)| *until > Instant::now());
            let commands =
                ceiling.map_or(demand.wanted.commands, |(most, _)| most.min(demand.wanted.commands));
            let granted = self.write(tenant, &mut record, Resources { commands, ..demand.wanted }).await?;
            let granted = Resources {
                commands: granted.commands.min(ceiling.map_or(u32::MAX, |(most, _)| most)),
                ..granted
            };
            tenant.account.set_grant(granted);
            Result::<_>::Ok(granted.covers(demand.wanted))
        };
        let taken = async {
            // Twice, since another node may take what the first recall frees, or hold a part that it cannot use.
            for _ in 0..2 {
                if take().await? {
                    return Ok(true);
                }
                if !self.recall(tenant, demand).await? {
                    break;
                }
            }
            take().await
        };
        match taken.await {
            Ok(true) => return false,
            Ok(false) => tenant.account.refuse_beyond_grant(demand, None),
            Err(error) => tenant.account.refuse_beyond_grant(demand, Some(Failure::from(error))),
        }
        true
    }

    /// Gives back what has been idle since the last time. Returns whether the tenant has stopped using this node.
    async fn trim(&self, tenant: &Tenant) -> bool {
        let (mut record, link) = (tenant.grant.lock().await, tenant.account.grant_link());
        let (kept, is_active) = (tenant.account.trim_grant_to_peak(), link.take_activity());
        let is_in_use = is_active || kept != Resources::default();
        let is_due = is_in_use && record.written.is_none_or(|written| written.elapsed() >= REFRESH_INTERVAL);
        if (record.stored != Some(kept) || is_due) && self.write(tenant, &mut record, kept).await.is_err() {
            return false;
        }
        if !is_in_use {
            link.set_nodes(1);
        }
        !is_in_use
    }

    /// The answer to another node's recall. `waiting_with` is how many slots that node has, if requests are queued there.
    pub async fn give_back(&self, tenant: &Tenant, waiting_with: Option<u32>) -> Result<bool> {
        let (mut record, now) = (tenant.grant.lock().await, Instant::now());
        let in_use = tenant.account.load().reserved.commands;
        let has_had_turn = record.holding_since.is_some_and(|since| since.elapsed() > TIME_SLICE);
        // Otherwise this node's own queue would take each slot that ends, and the other's would starve.
        let should_yield = waiting_with.is_some_and(|theirs| {
            in_use > theirs.saturating_add(1) || theirs == 0 && in_use > 0 && has_had_turn
        });
        record.ceiling = match record.ceiling.filter(|(_, until)| *until > now) {
            Some((most, _)) if should_yield && in_use > most => Some((most, now + 3 * RETRY_INTERVAL)),
            None if should_yield => Some((in_use - 1, now + 3 * RETRY_INTERVAL)),
            ceiling => ceiling,
        };
        let kept = tenant.account.trim_grant_to_use(record.ceiling.map(|(most, _)| most));
        let is_freed = record.stored.is_none_or(|stored| !kept.covers(stored));
        if is_freed {
            self.write(tenant, &mut record, kept).await?;
        }
        Ok(is_freed)
    }

    /// Stores as much of `wanted` as fits, and at least what is granted or in use here. Returns how much of that may be spent.
    async fn write(&self, tenant: &Tenant, record: &mut GrantRecord, wanted: Resources) -> Result<Resources> {
        let (effective, demand, node) = (tenant.effective(), tenant.account.demand(), self.node());
        let pair = |it: Resources| vec![signed(it.commands), signed(it.memory)];
        let (kept, wanted) = (pair(demand.granted.max(demand.reserved)), pair(wanted));
        let caps = vec![
            signed(effective.config.max_concurrent.get()),
            effective.cluster_memory.map_or(i64::MAX, signed),
        ];
        (record.version, record.stored) = (record.version + 1, None);
        let (sql, account) =
            ("SELECT * FROM set_grant($1, $2, $3, $4, $5, $6, $7)", signed(tenant.account.index()));
        let values = params![node.id, account, tenant.name, record.version, kept, wanted, caps];
        let row = self.pools.quick.row(sql, values).await?.ok_or_else(super::node_was_removed)?;
        let amounts = |name| {
            let pair: Vec<i64> = column(&row, name)?;
            let [commands, memory] =
                [0, 1].map(|index| pair.get(index).map_or(0, |amount| amount.unsigned_abs()));
            Result::<_>::Ok(Resources {
                commands: commands.try_into().unwrap_or(u32::MAX),
                memory,
                descriptors: 0,
            })
        };
        let (stored, room) = (amounts("granted")?, amounts("room")?);
        // What runs here may be more than the others leave, after a lower cap or a fault. It is not replaced when it ends.
        tenant.account.set_grant(demand.granted.min(room));
        tenant.account.grant_link().set_nodes(count(&row, "other_nodes")? + 1);
        (record.stored, record.written) = (Some(stored), Some(Instant::now()));
        record.holding_since = record.holding_since.or(record.written).filter(|_| stored.commands > 0);
        Ok(stored.min(room))
    }

    /// Returns whether any holder gave something back.
    async fn recall(&self, tenant: &Tenant, demand: Demand) -> Result<bool> {
        let sql = "SELECT id, address FROM grants JOIN nodes ON id = node
                   WHERE tenant = $1 AND id <> $2 AND (commands > 0 OR memory > 0) ORDER BY random() LIMIT $3";
        let holders = self.pools.quick.rows(sql, params![tenant.name, self.node().id, MAX_RECALLED]).await?;
        let waiting = if demand.has_queue {
            format!("&waiting_with={}", demand.reserved.commands)
        } else {
            String::new()
        };
        let ask = async |row: &tokio_postgres::Row| {
            let peer = self.peers.get(column(row, "id").ok()?, column(row, "address").ok()?);
            let request =
                Request::post(format!("{RECALL_ROUTE}?tenant={}{waiting}", tenant.name)).body(Body::empty());
            let mut connection = self.peers.connect(&peer).await.ok()?;
            let status = connection.sender.send_request(request.ok()?).await.ok()?.status();
            self.peers.keep(&peer, connection);
            Some(status == axum::http::StatusCode::OK)
        };
        let answers = join_all(holders.iter().map(|row| timeout(RECALL_TIMEOUT, ask(row)))).await;
        Ok(answers.contains(&Ok(Some(true))))
    }

    /// For the start and each reload.
    pub fn keep_grants(self: &Arc<Self>, tenants: impl Iterator<Item = Arc<Tenant>>) {
        for tenant in tenants.filter(|tenant| tenant.account.grant_link().start()) {
            let cluster = self.clone();
            self.spawn(async move { cluster.keep_grant(&tenant).await });
        }
    }
}
