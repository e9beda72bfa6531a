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
const MAX_RELEASE_INTERVAL: Duration = Duration::from_secs(60);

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

    /// Never returns. The statement that wrote a token may commit after its caller has given up, so each release is
    /// repeated, ever less often.
    pub(super) async fn keep_releasing_tokens(&self) {
        let mut pause = MAX_RELEASE_INTERVAL;
        loop {
            let node = self.node();
            match node.removed.run_until_cancelled(timeout(pause, node.has_stale_token.notified())).await {
                Some(Ok(())) => pause = 10 * MIN_RELEASE_INTERVAL,
                Some(Err(_)) => pause = MAX_RELEASE_INTERVAL.min(2 * pause),
                None => {}
            }
            if !node.removed.is_cancelled() && node.release_tokens(&self.pools.general).await.is_err() {
                sleep(self.membership.renewal_interval()).await;
                node.has_stale_token.notify_one();
            }
            sleep(MIN_RELEASE_INTERVAL).await;
        }
    }
}
