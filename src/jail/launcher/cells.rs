//! A command that lasts for many turns, each with clocks of its own: an interpreter and its cells.
//!
//! Only the guest knows that a turn is over, and it may lie. So a command at rest has no deadline, but is
//! killed once it has used a turn's worth of CPU time.

use std::time::{Duration, Instant};

use super::Launcher;
use super::commands::CommandRecord;
use crate::wire::{Counters, GRACE, MAX_WAIT, Pace};

impl Launcher {
    pub(super) fn begin_cell(&mut self, id: u64, timeout: Duration) {
        let Some(command) = self.commands.get_mut(&id).filter(|command| command.runs_cells()) else {
            return;
        };
        let used = self.cgroups.as_ref().and_then(|cgroups| cgroups.cpu_time(&command.leaf));
        (command.baseline.cpu, command.started) = (used, Instant::now());
        let was_between_cells = command.cell_timeout.replace(timeout.min(command.limits.timeout)).is_none();
        self.sandboxes
            .entry(command.sandbox)
            .and_modify(|sandbox| sandbox.waiting -= usize::from(was_between_cells));
        self.timers.set_now(id);
    }

    /// Returns what the turn used, unless the command is dying.
    pub(super) fn end_cell(&mut self, id: u64) -> Option<Counters> {
        let command = self.commands.get_mut(&id).filter(|command| command.runs_cells())?;
        command.cell_timeout.take()?;
        let now = self.cgroups.as_ref().map(|cgroups| cgroups.counters(&command.leaf)).unwrap_or_default();
        self.sandboxes.entry(command.sandbox).and_modify(|sandbox| {
            sandbox.waiting += 1;
            sandbox.last_used = Instant::now();
        });
        self.timers.set_now(command.sandbox);
        self.timers.set_now(id);
        Some(now.since(&std::mem::replace(&mut command.baseline, now)))
    }
}

impl CommandRecord {
    fn runs_cells(&self) -> bool {
        self.pace == Pace::Turns && self.is_alive()
    }

    /// Whether it leaves its sandbox idle.
    pub(super) fn is_waiting(&self) -> bool {
        self.pace == Pace::Ahead || self.pace == Pace::Turns && self.cell_timeout.is_none()
    }

    /// The wall time and the CPU time that it has, as things stand.
    pub(super) fn time_limits(&self) -> (Duration, Option<Duration>) {
        let (timeout, cpu_time) = (self.limits.timeout, self.limits.cpu_time);
        match (self.pace, self.cell_timeout) {
            (Pace::Once, _) => (timeout, cpu_time),
            (Pace::Ahead, _) => (MAX_WAIT, cpu_time),
            (Pace::Turns, Some(cell_timeout)) => (cell_timeout.saturating_add(GRACE), cpu_time),
            (Pace::Turns, None) => (Duration::MAX, Some(cpu_time.map_or(timeout, |time| time.min(timeout)))),
        }
    }
}
