//! A command that lasts for many turns, each with clocks of its own: an interpreter and its cells.
//!
//! Only the guest knows that a turn is over, and it may lie. So a command at rest has no deadline, but is
//! killed once it has used a turn's worth of CPU time.

use std::time::{Duration, Instant};

use super::Launcher;
use super::commands::Command;
use crate::wire::{Counters, GRACE, MAX_WAIT, Pace};

impl Launcher {
    pub(super) fn begin_turn(&mut self, id: u64, timeout: Duration) {
        let Some(command) = self.commands.get_mut(&id).filter(|command| command.takes_turns()) else {
            return;
        };
        let used = self.cgroups.as_ref().and_then(|cgroups| cgroups.cpu_time(&command.leaf));
        (command.before.cpu, command.started) = (used, Instant::now());
        let was_resting = command.turn.replace(timeout.min(command.limits.timeout)).is_none();
        self.sandboxes
            .entry(command.sandbox)
            .and_modify(|sandbox| sandbox.waiting -= usize::from(was_resting));
        self.alarms.ring(id);
    }

    /// Returns what the turn used, unless the command is dying.
    pub(super) fn end_turn(&mut self, id: u64) -> Option<Counters> {
        let command = self.commands.get_mut(&id).filter(|command| command.takes_turns())?;
        command.turn.take()?;
        let now = self.cgroups.as_ref().map(|cgroups| cgroups.counters(&command.leaf)).unwrap_or_default();
        self.sandboxes.entry(command.sandbox).and_modify(|sandbox| {
            sandbox.waiting += 1;
            sandbox.used_at = Instant::now();
        });
        self.alarms.ring(command.sandbox);
        self.alarms.ring(id);
        Some(now.since(&std::mem::replace(&mut command.before, now)))
    }
}

impl Command {
    fn takes_turns(&self) -> bool {
        self.pace == Pace::Turns && self.is_alive()
    }

    /// Whether it leaves its sandbox idle.
    pub(super) fn is_waiting(&self) -> bool {
        self.pace == Pace::Ahead || self.pace == Pace::Turns && self.turn.is_none()
    }

    /// The wall time and the CPU time that it has, as things stand.
    pub(super) fn allowance(&self) -> (Duration, Option<Duration>) {
        let (timeout, cpu_time) = (self.limits.timeout, self.limits.cpu_time);
        match (self.pace, self.turn) {
            (Pace::Once, _) => (timeout, cpu_time),
            (Pace::Ahead, _) => (MAX_WAIT, cpu_time),
            (Pace::Turns, Some(turn)) => (turn.saturating_add(GRACE), cpu_time),
            (Pace::Turns, None) => (Duration::MAX, Some(cpu_time.map_or(timeout, |time| time.min(timeout)))),
        }
    }
}
