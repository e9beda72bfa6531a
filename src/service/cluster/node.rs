//! This process as the database knows it, from joining until it is removed: its lease and its fencing tokens.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use stockade::Result;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::postgres::{Postgres, params};
use crate::service::{keys, lock};

pub(crate) struct Node {
    pub id: String,
    /// Another node has removed it, and all that it owned is gone.
    pub removed: CancellationToken,
    lease: Mutex<Lease>,
    tokens: Mutex<Tokens>,
    /// A token was dropped that a row may still have.
    pub(super) has_stale_token: Notify,
}

struct Lease {
    /// By [`boot_time`].
    admits_until: Duration,
    /// When it last began to admit work.
    since: Instant,
}

#[derive(Default)]
struct Tokens {
    last: i64,
    held: HashSet<i64>,
}

/// A fencing token, for one sandbox, upload or attempt at a job. Take it before the statement that writes it.
///
/// Once it is dropped, any row that has it is freed. So a row is not left behind by work that was cancelled, or by a
/// commit whose answer was lost.
pub(crate) struct Token {
    pub node: Arc<Node>,
    pub number: i64,
    is_settled: AtomicBool,
}

/// Unlike `Instant`, it counts the time for which the host was suspended.
pub(super) fn boot_time() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

impl Node {
    pub(super) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            id: keys::new_id()?,
            removed: CancellationToken::new(),
            lease: Mutex::new(Lease { admits_until: Duration::ZERO, since: Instant::now() }),
            tokens: Mutex::default(),
            has_stale_token: Notify::new(),
        }))
    }

    /// While this is true, no other node can have removed it.
    pub fn admits_work(&self) -> bool {
        boot_time() < lock(&self.lease).admits_until && !self.removed.is_cancelled()
    }

    /// The last moment at which it refused work.
    pub fn last_lapse(&self) -> Instant {
        if self.admits_work() { lock(&self.lease).since } else { Instant::now() }
    }

    pub(super) fn admit_work_until(&self, admits_until: Duration) {
        *lock(&self.lease) = Lease { since: self.last_lapse(), admits_until };
    }

    pub(super) fn token(self: &Arc<Self>) -> Token {
        let mut tokens = lock(&self.tokens);
        let number = tokens.last + 1;
        tokens.last = number;
        tokens.held.insert(number);
        Token { node: self.clone(), number, is_settled: false.into() }
    }

    /// Frees the rows of the tokens that have been dropped.
    pub(super) async fn release_tokens(&self, database: &Postgres) -> Result<()> {
        let (last, held) = {
            let tokens = lock(&self.tokens);
            (tokens.last, Vec::from_iter(tokens.held.iter().copied()))
        };
        database.execute("SELECT release_tokens($1, $2, $3)", params![self.id, last, held]).await.map(drop)
    }
}

impl Token {
    /// Says that no row has it, which saves a call when it is dropped.
    pub(super) fn settle(&self) {
        self.is_settled.store(true, Ordering::Relaxed);
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        lock(&self.node.tokens).held.remove(&self.number);
        if !*self.is_settled.get_mut() {
            self.node.has_stale_token.notify_one();
        }
    }
}
