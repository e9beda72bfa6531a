//! How many sandboxes of each kind to keep, and which to build next.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Order, Pool, PoolStats, Ready};
use crate::host::Identity;
use crate::wire::MAX_WAIT;
use crate::{Error, Result};

/// A sandbox shows the host's system files as they were mounted, so an old one is replaced.
const MAX_AGE: Duration = Duration::from_secs(MAX_WAIT.as_secs() / 2);
/// How long a kind whose build failed is left alone.
const REST: Duration = Duration::from_secs(60);
/// The same if the launcher had died, which a request may be replacing just then.
const SHORT_REST: Duration = Duration::from_secs(1);
const MAX_PER_SHELF: usize = 8;
const MAX_SHELVES_PER_GROUP: usize = 16;

#[derive(Debug)]
pub(super) struct Shelves {
    pub is_closed: bool,
    size: usize,
    idle_timeout: Duration,
    /// The one that was asked for last comes first.
    shelves: VecDeque<Shelf>,
    building: usize,
    hits: u64,
    misses: u64,
}

#[derive(Debug)]
struct Shelf {
    order: Arc<Order>,
    ready: VecDeque<Ready>,
    is_building: bool,
    wanted: usize,
    used: Instant,
    failure: Option<(Instant, Error)>,
}

impl Shelf {
    /// A launcher that died is no fault of the order's, so that build is tried again unasked.
    fn retry_at(&self) -> Option<Instant> {
        self.failure.as_ref().filter(|(_, error)| *error == Error::stopped()).map(|(at, _)| *at + SHORT_REST)
    }
}

impl Shelves {
    pub fn new(options: &Pool) -> Self {
        let Pool { size, idle_timeout, .. } = *options;
        Self {
            is_closed: false,
            size,
            idle_timeout,
            shelves: VecDeque::new(),
            building: 0,
            hits: 0,
            misses: 0,
        }
    }

    pub fn stats(&self) -> PoolStats {
        PoolStats {
            ready: self.shelves.iter().map(|shelf| shelf.ready.len()).sum(),
            hits: self.hits,
            misses: self.misses,
        }
    }

    pub fn clear(&mut self) {
        self.shelves.clear();
    }

    /// Serves the first of `orders` that can be built. Also says whether its shelf is now empty.
    pub fn take(&mut self, orders: Vec<Order>, mounts: &[Identity]) -> (Option<Ready>, bool) {
        for order in orders {
            let shelf = self.shelf_for(&order);
            if shelf.retry_at().is_none() && shelf.failure.as_ref().is_some_and(|(at, _)| at.elapsed() < REST)
            {
                continue;
            }
            shelf.failure = None;
            let is_good = |ready: &Ready| ready.mounts == mounts && ready.standby.is_waiting();
            let ready = std::iter::from_fn(|| shelf.ready.pop_front()).find(is_good);
            // A kind that was asked for once gets one sandbox, and each miss after that gets it another.
            shelf.wanted =
                if ready.is_some() { shelf.wanted.max(2) } else { (shelf.wanted + 1).min(MAX_PER_SHELF) };
            let is_low = shelf.ready.is_empty();
            *if ready.is_some() { &mut self.hits } else { &mut self.misses } += 1;
            return (ready, is_low);
        }
        self.misses += 1;
        (None, false)
    }

    /// `None` until the order's shelf has a sandbox, or a build has failed since `start`.
    pub fn prepare(&mut self, order: &Order, mounts: &[Identity], start: Instant) -> Option<Result<()>> {
        let shelf = self.shelf_for(order);
        shelf.wanted = shelf.wanted.max(1);
        shelf.ready.retain(|ready| ready.mounts == mounts && ready.standby.is_waiting());
        shelf.failure.take_if(|(at, _)| *at < start);
        match &shelf.failure {
            Some((_, error)) => Some(Err(error.clone())),
            _ => (!shelf.ready.is_empty()).then_some(Ok(())),
        }
    }

    /// Drops what is old or over its share. Returns the orders to build, and when to look again.
    pub fn review(&mut self) -> (Vec<Arc<Order>>, Option<Instant>) {
        let (now, idle, quiet) = (Instant::now(), self.idle_timeout, self.idle_timeout / 60);
        self.shelves.retain(|shelf| shelf.is_building || now - shelf.used < idle);
        for shelf in &mut self.shelves {
            shelf.ready.retain(|ready| now - ready.since < MAX_AGE);
            if shelf.retry_at().is_some_and(|at| at <= now) {
                shelf.failure = None;
            }
            shelf.wanted = shelf.wanted.min(if now - shelf.used < quiet { MAX_PER_SHELF } else { 1 });
        }
        let shares = self.shares();
        self.shelves.iter_mut().zip(&shares).for_each(|(shelf, share)| shelf.ready.truncate(*share));
        let room = self.size.saturating_sub(self.stats().ready + self.building);
        let short = self
            .shelves
            .iter_mut()
            .zip(shares)
            .filter(|(shelf, share)| shelf.ready.len() < *share && !shelf.is_building);
        let orders = Vec::from_iter(short.take(room).map(|(shelf, _)| {
            shelf.is_building = true;
            shelf.order.clone()
        }));
        self.building += orders.len();
        let times = self.shelves.iter().flat_map(|shelf| {
            let oldest = shelf.ready.front().map(|ready| ready.since + MAX_AGE);
            [shelf.used.checked_add(quiet), shelf.used.checked_add(idle), oldest, shelf.retry_at()]
        });
        (orders, times.flatten().filter(|at| *at > now).min())
    }

    pub fn deliver(&mut self, order: &Arc<Order>, built: Result<Ready>) {
        self.building -= 1;
        let Some(shelf) = self.shelves.iter_mut().find(|shelf| Arc::ptr_eq(&shelf.order, order)) else {
            return;
        };
        shelf.is_building = false;
        match built {
            Ok(ready) => shelf.ready.push_back(ready),
            Err(error) => shelf.failure = Some((Instant::now(), error)),
        }
    }

    /// Deals the places out in rounds: one to each group, whose shelves take turns in the same way.
    fn shares(&self) -> Vec<usize> {
        let working = || self.shelves.iter().enumerate().filter(|(_, shelf)| shelf.failure.is_none());
        let places =
            (0..MAX_PER_SHELF).flat_map(|depth| working().filter(move |(_, shelf)| shelf.wanted > depth));
        let mut dealt = HashMap::new();
        let mut places = Vec::from_iter(places.map(|(index, shelf)| {
            (*dealt.entry(shelf.order.group).and_modify(|round| *round += 1).or_insert(0), index)
        }));
        places.sort_unstable();
        let mut shares = vec![0; self.shelves.len()];
        places.iter().take(self.size).for_each(|(_, index)| shares[*index] += 1);
        shares
    }

    /// Finds or adds a shelf, and counts it as used.
    fn shelf_for(&mut self, order: &Order) -> &mut Shelf {
        let found = self.shelves.iter().position(|shelf| shelf.order.serves(order));
        let mut shelf = found.and_then(|index| self.shelves.remove(index)).unwrap_or_else(|| {
            let mut own =
                self.shelves.iter().enumerate().filter(|(_, shelf)| shelf.order.group == order.group);
            if let Some((last, _)) = own.nth(MAX_SHELVES_PER_GROUP - 1) {
                self.shelves.remove(last);
            }
            // Each group's share is at least one place, so further shelves would get none.
            self.shelves.truncate(self.size * MAX_SHELVES_PER_GROUP);
            let (order, ready) = (Arc::new(order.clone()), VecDeque::new());
            Shelf { order, ready, is_building: false, wanted: 0, used: Instant::now(), failure: None }
        });
        shelf.used = Instant::now();
        self.shelves.push_front_mut(shelf)
    }
}
