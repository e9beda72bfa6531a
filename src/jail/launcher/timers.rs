//! When to look at each sandbox or command next, so that no event costs a pass over all of them.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Instant, u64)>,
    by_id: HashMap<u64, Instant>,
}

impl Timers {
    /// Replaces the timer that `id` had.
    pub fn set(&mut self, id: u64, at: Option<Instant>) {
        if let Some(old) = self.by_id.remove(&id) {
            self.by_time.remove(&(old, id));
        }
        self.by_id.extend(at.map(|at| (id, at)));
        self.by_time.extend(at.map(|at| (at, id)));
    }

    /// Keeps a timer that is earlier.
    pub fn set_no_later_than(&mut self, id: u64, at: Instant) {
        self.set(id, Some(self.by_id.get(&id).map_or(at, |old| at.min(*old))));
    }

    /// Has `id` looked at before the launcher next waits.
    pub fn set_now(&mut self, id: u64) {
        self.set(id, Some(Instant::now()));
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn take_due(&mut self) -> Vec<u64> {
        let due = Vec::from_iter(self.by_time.range(..=(Instant::now(), u64::MAX)).map(|(_, id)| *id));
        due.iter().for_each(|id| self.set(*id, None));
        due
    }
}
