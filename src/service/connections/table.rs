//! The open connections, and which of them makes room for a new one.
//!
//! A connection is busy while it carries a tenant's request, and idle otherwise. When there are too many,
//! the longest idle is evicted. Those that have never been busy go first, once they are many.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::service::lock;

/// Room to tell clients that the service is full, and to answer health checks meanwhile.
pub(crate) const SPARE: usize = 32;
/// How long a connection has to send a request before it can be evicted.
const GRACE: Duration = Duration::from_secs(2);
/// The same while evictions follow each other, so that silent connections cannot hold up the backlog.
const FLOOD_GRACE: Duration = Duration::from_millis(50);

pub(super) struct Table {
    state: Mutex<State>,
    /// A connection has closed, or has called off its eviction.
    changed: Notify,
}

#[derive(Default)]
struct State {
    most: usize,
    open: usize,
    busy: usize,
    idle: Queue,
    /// Those that have never been busy.
    strangers: Queue,
    last_place: u64,
}

#[derive(Default)]
struct Queue {
    /// In the order in which they fell idle, each with that time.
    entries: BTreeMap<u64, (Instant, watch::Sender<bool>)>,
    last_eviction: Option<Instant>,
}

/// One connection. It is in the extensions of each of its requests.
pub(crate) struct Line {
    table: Arc<Table>,
    is_evicted: watch::Sender<bool>,
    place: Mutex<u64>,
    /// The client has stopped sending. Only a write can tell whether it still reads.
    pub half_closed: CancellationToken,
}

/// Keeps a connection from being evicted.
pub(crate) struct Busy(pub Arc<Line>);

impl Table {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State { most, ..State::default() }), changed: Notify::new() })
    }

    pub fn count(&self) -> usize {
        lock(&self.state).open
    }

    /// Waits until there is room for one more.
    pub async fn open(self: &Arc<Self>) -> Arc<Line> {
        while let Some(retry) = self.make_room() {
            let _ = timeout_at(retry, self.changed.notified()).await;
        }
        let line = Line {
            table: self.clone(),
            is_evicted: watch::Sender::new(false),
            place: Mutex::new(0),
            half_closed: CancellationToken::new(),
        };
        let mut state = lock(&self.state);
        let place = line.next_place(&mut state);
        state.strangers.entries.insert(place, (Instant::now(), line.is_evicted.clone()));
        state.open += 1;
        Arc::new(line)
    }

    /// `None` if there is room, or else when to look again.
    fn make_room(&self) -> Option<Instant> {
        let mut state = lock(&self.state);
        if state.open < state.most.max(state.busy).saturating_add(SPARE) {
            return None;
        }
        // A tenant's new connection is a stranger too, so strangers keep some room.
        let are_many = state.strangers.entries.len() > SPARE.max(state.most / 2);
        if are_many || !state.idle.evict() {
            state.strangers.evict();
        }
        Some(Instant::now() + FLOOD_GRACE)
    }
}

impl Queue {
    /// Evicts the oldest, if its grace is over.
    fn evict(&mut self) -> bool {
        let is_flood = self.last_eviction.is_some_and(|last| last.elapsed() < GRACE);
        let grace = if is_flood { FLOOD_GRACE } else { GRACE };
        let Some(oldest) = self.entries.first_entry().filter(|entry| entry.get().0.elapsed() >= grace) else {
            return false;
        };
        oldest.remove().1.send_replace(true);
        self.last_eviction = Some(Instant::now());
        true
    }
}

impl State {
    fn forget(&mut self, place: u64) {
        self.idle.entries.remove(&place).or_else(|| self.strangers.entries.remove(&place));
    }
}

impl Line {
    /// `None` if too many connections are busy. A tenant's only request always has room.
    pub fn occupy(self: &Arc<Self>, is_only: bool) -> Option<Busy> {
        let mut state = lock(&self.table.state);
        (is_only || state.busy < state.most).then(|| {
            state.forget(*lock(&self.place));
            state.busy += 1;
            if self.is_evicted.send_replace(false) {
                self.table.changed.notify_one();
            }
            Busy(self.clone())
        })
    }

    pub(super) async fn evicted(&self) {
        let _ = self.is_evicted.subscribe().wait_for(|is_evicted| *is_evicted).await;
    }

    /// Whether to offer keep-alive. An eviction could cross the client's next request, and lose it.
    pub(super) fn may_stay_open(&self) -> bool {
        let state = lock(&self.table.state);
        let is_stranger = state.strangers.entries.contains_key(&lock(&self.place));
        let rivals = if is_stranger { state.open } else { state.busy + state.idle.entries.len() };
        rivals <= state.most
    }

    fn next_place(&self, state: &mut State) -> u64 {
        state.last_place += 1;
        let old = std::mem::replace(&mut *lock(&self.place), state.last_place);
        state.forget(old);
        state.last_place
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = lock(&self.0.table.state);
        state.busy -= 1;
        let place = self.0.next_place(&mut state);
        state.idle.entries.insert(place, (Instant::now(), self.0.is_evicted.clone()));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let mut state = lock(&self.table.state);
        state.forget(*lock(&self.place));
        state.open -= 1;
        self.table.changed.notify_one();
    }
}
