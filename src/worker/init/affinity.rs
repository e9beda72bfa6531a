//! Keeps the guest's threads off one CPU while the launcher reserves that for other groups.
//!
//! This is for latency only, so it is best effort: a thread that has chosen other CPUs for itself is left alone.

use std::time::{Duration, Instant};

use rustix::process::{Pid, getpid};
use rustix::thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity, sched_setaffinity};

use super::sigstop::numeric_entries;

/// When the threads are visited after a change, last first. A child that is being forked has its parent's old mask,
/// and is not yet in `/proc`.
const PASSES: [Duration; 3] = [Duration::from_secs(2), Duration::from_millis(200), Duration::ZERO];

pub(super) struct Affinity {
    all: CpuSet,
    /// All but the last, unless that is the only one.
    unreserved: CpuSet,
    is_reserved: bool,
    passes: Vec<Instant>,
}

impl Affinity {
    pub fn new() -> Self {
        let all = sched_getaffinity(None).unwrap_or_default();
        Self { all, unreserved: all, is_reserved: false, passes: Vec::new() }
    }

    pub fn reserve(&mut self, is_reserved: bool) {
        // A process that changed its user meanwhile could not be given the CPU back. And outside a pid namespace of
        // its own, /proc would list the host's processes.
        let keeps_user = capabilities(None).is_ok_and(|sets| !sets.permitted.contains(CapabilitySet::SETUID));
        if !keeps_user || !getpid().is_init() {
            return;
        }
        let Some(last) = (0..CpuSet::MAX_CPU).filter(|cpu| self.all.is_set(*cpu)).skip(1).last() else {
            return;
        };
        self.unreserved.unset(last);
        self.is_reserved = is_reserved;
        self.passes = PASSES.map(|delay| Instant::now() + delay).into();
    }

    /// Makes a pass if one is due, and returns how soon the next is. Init is among the threads, so a new command
    /// inherits its mask.
    pub fn advance(&mut self) -> Option<Duration> {
        if self.passes.pop_if(|due| *due <= Instant::now()).is_some() {
            let (old, new) =
                if self.is_reserved { (self.all, self.unreserved) } else { (self.unreserved, self.all) };
            let entries = |folder: String| numeric_entries(folder.as_ref()).into_iter().flatten();
            for thread in
                entries(".".into()).flat_map(|pid| entries(format!("{pid}/task"))).filter_map(Pid::from_raw)
            {
                if sched_getaffinity(Some(thread)) == Ok(old) {
                    // It may have exited.
                    let _ = sched_setaffinity(Some(thread), &new);
                }
            }
        }
        self.passes.last().map(|due| due.saturating_duration_since(Instant::now()))
    }

    pub fn is_reserved(&self) -> bool {
        self.is_reserved
    }

    /// The mask that a guest is told of. A thread pool that is sized now will outlast the reservation.
    pub fn shown(&self, real: CpuSet) -> CpuSet {
        if self.is_reserved && real == self.unreserved { self.all } else { real }
    }
}
