//! What nodes do in the background, beside renewing their leases.

use std::sync::atomic::Ordering;
use std::time::Duration;

use stockade::Result;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Cluster;
use super::postgres::{column, interval, params};

/// About this many nodes remove what has expired in each renewal interval, however many there are.
const SWEEPING_NODES: u64 = 10;
/// So that a flood of failed requests makes no flood of calls.
const MIN_RELEASE_INTERVAL: Duration = Duration::from_millis(20);

impl Cluster {
    /// Never returns.
    pub(super) async fn keep_sweeping(&self) {
        loop {
            sleep(self.membership.renewal_interval()).await;
            self.pools.close_idle();
            let nodes = self.node_count.load(Ordering::Relaxed).max(1);
            if self.node().admits_work() && getrandom::u64().unwrap_or(0) % nodes < SWEEPING_NODES {
                self.sweep().await.unwrap_or_else(|error| warn!("cannot remove what has expired: {error}"));
            }
        }
    }

    pub(super) async fn sweep(&self) -> Result<()> {
        let sql = "SELECT ARRAY(SELECT remove_expired($1::interval)) AS removed, (SELECT count(*) FROM nodes) AS nodes,
                          EXISTS (SELECT FROM objects WHERE delete_after <= now()) AS has_garbage";
        let Some(row) = self.pools.general.row(sql, params![interval(self.membership.in_touch())]).await?
        else {
            return Ok(());
        };
        self.node_count.store(super::postgres::count(&row, "nodes")?, Ordering::Relaxed);
        for address in column::<Vec<String>>(&row, "removed")? {
            warn!(address, "removed a node whose lease had expired");
        }
        if column(&row, "has_garbage")? {
            self.objects.has_garbage.notify_one();
        }
        Ok(())
    }

    /// Never returns. It also runs without a reason now and then, for a statement that took effect long after its caller
    /// had given up.
    pub(super) async fn keep_releasing_tokens(&self) {
        loop {
            let node = self.node();
            let waiting = timeout(self.membership.lease * 4, node.has_stale_token.notified());
            if node.removed.run_until_cancelled(waiting).await.is_some()
                && node.release_tokens(&self.pools.general).await.is_err()
            {
                sleep(self.membership.renewal_interval()).await;
                node.has_stale_token.notify_one();
            }
            sleep(MIN_RELEASE_INTERVAL).await;
        }
    }
}
