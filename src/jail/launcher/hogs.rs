//! Puts a quiet group's work ahead of that of a hog: a group that has lately used more than its allowance of CPU time.
//!
//! A hog's cgroup is idle, and its events are handled last. It stops being one as soon as it gets less than the
//! allowance, so other groups and the host's own processes cannot starve it.
//!
//! That is not enough against a hog with many threads. A quiet group's process can still wait while each of them takes
//! a turn, or queue behind them for a lock of the kernel's. So such a hog stays off one CPU while quiet groups are active.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::Launcher;
use super::command_state::Clock;
use super::sandboxes::send_to_init;
use crate::wire::{ToInit, usable_cpus};

const INTERVAL: Duration = Duration::from_millis(100);
/// In seconds of CPU time: how far a group can get ahead of its allowance before it is a hog, and at most.
const BURST: f64 = 0.2;
const MAX_EXCESS: f64 = 0.3;
/// A hog with more threads than this for each CPU stays off the reserved one, for this long after a quiet group's start.
const THREADS_PER_CPU: u64 = 8;
const RESERVATION: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Hogs {
    /// Those that have run a command lately.
    groups: HashMap<u64, Account>,
    checked: Option<Instant>,
    /// When each group last started a command or a cell, if that was within [`RESERVATION`].
    starts: HashMap<u64, Instant>,
}

#[derive(Default)]
struct Account {
    /// Its cgroup's CPU time at the last check.
    used: Option<Duration>,
    /// What the pool has used in its name since then.
    prewarming: Duration,
    /// In seconds.
    excess: f64,
    is_hog: bool,
    reserved_until: Option<Instant>,
}

impl Hogs {
    fn is_hog(&self, group: u64) -> bool {
        self.groups.get(&group).is_some_and(|account| account.is_hog)
    }

    pub fn excuse(&mut self, group: Option<u64>, prewarming: Duration) {
        if let Some(account) = group.and_then(|group| self.groups.get_mut(&group)) {
            account.prewarming += prewarming;
        }
    }
}

impl Launcher {
    /// Of the command or sandbox with this id.
    fn group_of(&self, id: u64) -> Option<u64> {
        self.sandboxes.get(&self.commands.get(&id).map_or(id, |command| command.sandbox))?.group
    }

    /// Whether the command or sandbox with this id is a hog's.
    pub(super) fn is_hogs(&self, id: u64) -> bool {
        self.group_of(id).is_some_and(|group| self.hogs.is_hog(group))
    }

    /// For a command, a file call or a cell that starts. One of no group, such as a health check's, reserves no CPU.
    pub(super) fn note_start(&mut self, id: u64) {
        let now = Instant::now();
        self.hogs.starts.retain(|_, start| now - *start < RESERVATION);
        self.hogs.starts.extend(self.group_of(id).map(|group| (group, now)));
    }

    /// Tells init whether its guest is to stay off the reserved CPU, unless it knows.
    pub(super) fn send_reservation(&mut self, id: u64) -> Option<()> {
        let account = self.hogs.groups.get(&self.group_of(id)?);
        let is_reserved = account.is_some_and(|account| account.reserved_until.is_some());
        let sandbox = self.sandboxes.get_mut(&id).filter(|sandbox| sandbox.is_reserved != is_reserved)?;
        let sent = send_to_init(sandbox.state.init()?, &ToInit::ReserveCpu(is_reserved), &[]);
        self.faults
            .check(sent, format_args!("change the CPUs of sandbox {id}"))
            .map(|()| sandbox.is_reserved = is_reserved)
    }

    /// Returns when to call it again, unless it can wait for the next event.
    pub(super) fn check_hogs(&mut self) -> Option<Instant> {
        let (cgroups, now) = (self.cgroups.as_ref()?, Instant::now());
        let elapsed = now - *self.hogs.checked.get_or_insert(now);
        if cgroups.group_count() < 2 && self.hogs.groups.is_empty() {
            return None;
        } else if elapsed < INTERVAL {
            return Some(now + INTERVAL - elapsed);
        }
        let running = self.commands.values().filter(|command| command.clock != Clock::Prewarmed);
        let running =
            HashSet::<_>::from_iter(running.filter_map(|it| Some(self.sandboxes.get(&it.sandbox)?.group)));
        running.iter().flatten().for_each(|group| _ = self.hogs.groups.entry(*group).or_default());
        // A sandbox of no group is never a hog, so none may yield to it.
        let may_yield = cgroups.group_count() > 1 && !running.contains(&None);
        // Half of an equal share, and at most half a CPU.
        let cpus = (f64::from(usable_cpus()) / f64::from(u32::try_from(running.len()).ok()?)).min(1.0) / 2.0;
        let many_threads = THREADS_PER_CPU * u64::from(usable_cpus());
        let quiet = self.hogs.starts.iter().filter(|(group, _)| !self.hogs.is_hog(**group));
        let until = quiet.map(|(_, start)| *start + RESERVATION).max();
        self.hogs.groups.retain(|group, account| {
            let name = cgroups.group_name(*group);
            let Some(used) = cgroups.cpu_time(&name) else { return false };
            let own = used.saturating_sub(account.used.replace(used).unwrap_or(used)).as_secs_f64();
            let change =
                own - std::mem::take(&mut account.prewarming).as_secs_f64() - cpus * elapsed.as_secs_f64();
            account.excess = (account.excess + change).clamp(0.0, MAX_EXCESS);
            let is_hog = account.excess > BURST && may_yield;
            let was_hog = std::mem::replace(&mut account.is_hog, is_hog);
            // Each time, since the cgroup may have been made anew. Without the cpu controller, there is only the order.
            if was_hog || is_hog {
                let _ = cgroups.set_idle(&name, is_hog);
            }
            // If it has only just become a hog, `until` may come from a start of its own.
            if was_hog && is_hog && cgroups.task_count(&name) > many_threads {
                account.reserved_until = account.reserved_until.max(until);
            }
            account.reserved_until.take_if(|until| *until < now);
            let is_busy = account.excess > 0.0 || running.contains(&Some(*group));
            account.reserved_until.is_some() || cgroups.group_count() > 1 && is_busy
        });
        for id in Vec::from_iter(self.sandboxes.keys().copied()) {
            self.send_reservation(id);
        }
        self.hogs.checked = (!self.hogs.groups.is_empty()).then_some(now);
        self.hogs.checked.map(|_| now + INTERVAL)
    }
}
