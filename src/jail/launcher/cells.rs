//! The clocks of an interpreter: one command that runs many cells, each with its own deadline.
//!
//! Only the guest knows that a cell is over, and it may lie. So between cells there is no deadline, but the
//! command is killed once it has used as much CPU time as one cell may.

use std::time::{Duration, Instant};

use super::Launcher;
use super::command_state::Clock;
use crate::wire::Counters;

impl Launcher {
    pub(super) fn begin_cell(&mut self, id: u64, timeout: Duration) {
        let Some(command) = self.commands.get_mut(&id).filter(|command| command.is_alive()) else { return };
        let (Clock::InCell { .. } | Clock::BetweenCells) = command.clock else { return };
        let used = self.cgroups.as_ref().and_then(|cgroups| cgroups.cpu_time(&command.leaf));
        (command.baseline.cpu, command.started) = (used, Instant::now());
        command.clock = Clock::InCell { timeout: timeout.min(command.limits.timeout) };
        self.timers.set_now(id);
        self.note_start(id);
    }

    /// Returns what the cell used, unless the command is dying.
    pub(super) fn end_cell(&mut self, id: u64) -> Option<Counters> {
        let command = self.commands.get_mut(&id).filter(|command| command.is_alive())?;
        let Clock::InCell { .. } = command.clock else { return None };
        command.clock = Clock::BetweenCells;
        let now = self.cgroups.as_ref().map(|cgroups| cgroups.counters(&command.leaf)).unwrap_or_default();
        self.sandboxes.entry(command.sandbox).and_modify(|sandbox| sandbox.last_used = Instant::now());
        self.timers.set_now(command.sandbox);
        self.timers.set_now(id);
        Some(now.since(&std::mem::replace(&mut command.baseline, now)))
    }
}
