//! Counts the open connections, and chooses which to evict when there are too many.
//!
//! A connection is busy while it carries an authenticated request, and idle otherwise. The one that has been
//! idle longest is evicted. If many have never authenticated, those go first.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::service::lock;

/// Connections beyond `max_connections`, for sending 429s and answering health checks while the service is
/// full.
pub(crate) const SPARE_CONNECTIONS: usize = 32;
/// How long a connection has to send a request before it can be evicted.
const EVICTION_GRACE: Duration = Duration::from_secs(2);
/// The grace while evictions are frequent. It is short, so that silent connections cannot block the listen
/// backlog.
const FLOOD_EVICTION_GRACE: Duration = Duration::from_millis(50);

pub(super) struct ConnectionTable {
    state: Mutex<TableState>,
    /// A connection has closed, or its eviction was cancelled.
    changed: Notify,
}

#[derive(Default)]
struct TableState {
    max_connections: usize,
    open: usize,
    busy: usize,
    idle: EvictionQueue,
    /// Idle connections that have never carried an authenticated request.
    unauthenticated: EvictionQueue,
    last_sequence: u64,
}

#[derive(Default)]
struct EvictionQueue {
    /// By sequence number, so oldest first. Each has the time when it became idle, and its eviction flag.
    entries: BTreeMap<u64, (Instant, watch::Sender<bool>)>,
    last_eviction: Option<Instant>,
}

/// One connection. It is in the extensions of each of its requests.
pub(crate) struct Connection {
    table: Arc<ConnectionTable>,
    is_evicted: watch::Sender<bool>,
    sequence: Mutex<u64>,
    /// The client has stopped sending. Only a write can tell whether it still reads.
    pub half_closed: CancellationToken,
}

/// Keeps a connection from being evicted.
pub(crate) struct BusyGuard(pub Arc<Connection>);

impl ConnectionTable {
    pub fn new(max_connections: usize) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(TableState { max_connections, ..TableState::default() }),
            changed: Notify::new(),
        })
    }

    pub fn count(&self) -> usize {
        lock(&self.state).open
    }

    /// Waits until there is room for one more.
    pub async fn open(self: &Arc<Self>) -> Arc<Connection> {
        while let Some(retry) = self.make_room() {
            let _ = timeout_at(retry, self.changed.notified()).await;
        }
        let connection = Connection {
            table: self.clone(),
            is_evicted: watch::Sender::new(false),
            sequence: Mutex::new(0),
            half_closed: CancellationToken::new(),
        };
        let mut state = lock(&self.state);
        let sequence = connection.next_sequence(&mut state);
        state.unauthenticated.entries.insert(sequence, (Instant::now(), connection.is_evicted.clone()));
        state.open += 1;
        Arc::new(connection)
    }

    /// `None` if there is room, or else when to look again.
    fn make_room(&self) -> Option<Instant> {
        let mut state = lock(&self.state);
        if state.open < state.max_connections.max(state.busy).saturating_add(SPARE_CONNECTIONS) {
            return None;
        }
        // A tenant's new connection is unauthenticated too, so these go first only when there are many.
        let are_many = state.unauthenticated.entries.len() > SPARE_CONNECTIONS.max(state.max_connections / 2);
        if are_many || !state.idle.evict() {
            state.unauthenticated.evict();
        }
        Some(Instant::now() + FLOOD_EVICTION_GRACE)
    }
}

impl EvictionQueue {
    /// Evicts the oldest, if its grace is over.
    fn evict(&mut self) -> bool {
        let is_flood = self.last_eviction.is_some_and(|last| last.elapsed() < EVICTION_GRACE);
        let grace = if is_flood { FLOOD_EVICTION_GRACE } else { EVICTION_GRACE };
        let Some(oldest) = self.entries.first_entry().filter(|entry| entry.get().0.elapsed() >= grace) else {
            return false;
        };
        oldest.remove().1.send_replace(true);
        self.last_eviction = Some(Instant::now());
        true
    }
}

impl TableState {
    fn unqueue(&mut self, sequence: u64) {
        self.idle.entries.remove(&sequence).or_else(|| self.unauthenticated.entries.remove(&sequence));
    }
}

impl Connection {
    /// `None` if too many connections are busy. A tenant's only request always has room.
    pub fn mark_busy(self: &Arc<Self>, is_tenants_only_request: bool) -> Option<BusyGuard> {
        let mut state = lock(&self.table.state);
        (is_tenants_only_request || state.busy < state.max_connections).then(|| {
            state.unqueue(*lock(&self.sequence));
            state.busy += 1;
            if self.is_evicted.send_replace(false) {
                self.table.changed.notify_one();
            }
            BusyGuard(self.clone())
        })
    }

    pub(super) async fn evicted(&self) {
        let _ = self.is_evicted.subscribe().wait_for(|is_evicted| *is_evicted).await;
    }

    /// Whether to offer keep-alive. Near the limit it is not, because an eviction could race with the
    /// client's next request and lose it.
    pub(super) fn may_stay_open(&self) -> bool {
        let state = lock(&self.table.state);
        let is_unauthenticated = state.unauthenticated.entries.contains_key(&lock(&self.sequence));
        let competing = if is_unauthenticated { state.open } else { state.busy + state.idle.entries.len() };
        competing <= state.max_connections
    }

    fn next_sequence(&self, state: &mut TableState) -> u64 {
        state.last_sequence += 1;
        let old = std::mem::replace(&mut *lock(&self.sequence), state.last_sequence);
        state.unqueue(old);
        state.last_sequence
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        let mut state = lock(&self.0.table.state);
        state.busy -= 1;
        let sequence = self.0.next_sequence(&mut state);
        state.idle.entries.insert(sequence, (Instant::now(), self.0.is_evicted.clone()));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut state = lock(&self.table.state);
        state.unqueue(*lock(&self.sequence));
        state.open -= 1;
        self.table.changed.notify_one();
    }
}
