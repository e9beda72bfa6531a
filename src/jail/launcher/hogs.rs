//! Puts a quiet group's work ahead of that of a hog: a group that has lately used more than its allowance of CPU time.
//!
//! A hog's cgroup is idle, and its events are handled last. It stops being one as soon as it gets less than the
//! allowance, so other groups and the host's own processes cannot starve it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::Launcher;
use super::command_state::Clock;
use crate::wire::usable_cpus;

const INTERVAL: Duration = Duration::from_millis(100);
/// In seconds of CPU time: how far a group can get ahead of its allowance before it is a hog, and at most.
const BURST: f64 = 0.2;
const MAX_EXCESS: f64 = 0.3;

#[derive(Default)]
pub(super) struct Hogs {
    /// Those that have run a command lately.
    groups: HashMap<u64, Account>,
    checked: Option<Instant>,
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
}

impl Hogs {
    pub fn excuse(&mut self, group: Option<u64>, prewarming: Duration) {
        if let Some(account) = group.and_then(|group| self.groups.get_mut(&group)) {
            account.prewarming += prewarming;
        }
    }
}

impl Launcher {
    /// Whether the command or sandbox with this id is a hog's.
    pub(super) fn is_hogs(&self, id: u64) -> bool {
        let sandbox = self.sandboxes.get(&self.commands.get(&id).map_or(id, |command| command.sandbox));
        sandbox
            .and_then(|sandbox| self.hogs.groups.get(&sandbox.group?))
            .is_some_and(|account| account.is_hog)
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
        self.hogs.groups.retain(|group, account| {
            let name = cgroups.group_name(*group);
            let Some(used) = cgroups.cpu_time(&name) else { return false };
            let own = used.saturating_sub(account.used.replace(used).unwrap_or(used)).as_secs_f64();
            let change =
                own - std::mem::take(&mut account.prewarming).as_secs_f64() - cpus * elapsed.as_secs_f64();
            account.excess = (account.excess + change).clamp(0.0, MAX_EXCESS);
            let is_hog = account.excess > BURST && may_yield;
            // Each time, since the cgroup may have been made anew. Without the cpu controller, there is only the order.
            if std::mem::replace(&mut account.is_hog, is_hog) || is_hog {
                let _ = cgroups.set_idle(&name, is_hog);
            }
            cgroups.group_count() > 1 && (account.excess > 0.0 || running.contains(&Some(*group)))
        });
        self.hogs.checked = (!self.hogs.groups.is_empty()).then_some(now);
        self.hogs.checked.map(|_| now + INTERVAL)
    }
}
