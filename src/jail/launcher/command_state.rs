//! The two states of a command: how far it is from dead, and which clock it runs on.
//!
//! Runs in the launcher, with its privilege. It makes no system call: [`commands`](super::commands) does the work that
//! goes with each transition. The exit comes from init and is untrusted. The reason for a kill is the launcher's own.
//!
//! ```text
//! CommandState:  Running ──> Killing ──> Exited        Clock:  Prewarmed ──> Running
//!                   └───────────────────────^                  InCell <──> BetweenCells
//! ```
//!
//! A command whose leftovers are kept stays `Running` after its exit, with the clock `Kept`.

use std::time::{Duration, Instant};

use crate::wire::{ClockMode, CommandLimits, Exit, ExitReport, KillReason, MAX_PREWARM_AGE, STOP_GRACE};

pub(super) enum CommandState {
    Running,
    /// The launcher has decided to kill it, and init has not reported the exit of its main process.
    Killing {
        reason: KillReason,
        kill: CommandKill,
    },
    /// Its main process has exited. The result waits until whatever else is in its cgroup has been killed.
    Exited {
        outcome: ExitReport,
        kill: Option<CommandKill>,
    },
}

/// The progress of a kill, which is repeated until the cgroup is empty.
#[derive(Clone, Copy)]
pub(super) struct CommandKill {
    pub since: Instant,
    /// Read before the first attempt. On v1 a kill sets `pids.max` to 0, and those refusals are not a limit being hit.
    pub forks_refused: Option<u64>,
}

impl CommandKill {
    fn new() -> Self {
        Self { since: Instant::now(), forks_refused: None }
    }
}

impl CommandState {
    /// `Running` to `Killing`. In any other state the verdict is settled already.
    pub fn mark_for_kill(&mut self, reason: KillReason) {
        if let Self::Running = self {
            *self = Self::Killing { reason, kill: CommandKill::new() };
        }
    }

    /// `Running` or `Killing` to `Exited`.
    pub fn exit(&mut self, report: ExitReport) {
        let (kill_reason, kill) = match *self {
            Self::Running => (None, None),
            Self::Killing { reason, kill } => (Some(reason), Some(kill)),
            Self::Exited { .. } => return,
        };
        *self = Self::Exited { outcome: ExitReport { kill_reason, ..report }, kill };
    }

    /// The kill to make another attempt at. After an exit, the first call starts one.
    pub fn kill_mut(&mut self) -> Option<&mut CommandKill> {
        match self {
            Self::Running => None,
            Self::Killing { kill, .. } => Some(kill),
            Self::Exited { kill, .. } => Some(kill.get_or_insert_with(CommandKill::new)),
        }
    }

    pub fn forks_refused_before_kill(&self) -> Option<u64> {
        match self {
            Self::Killing { kill, .. } | Self::Exited { kill: Some(kill), .. } => kill.forks_refused,
            _ => None,
        }
    }

    /// If init reported no exit, the command died with its sandbox after `elapsed`.
    pub fn outcome(&self, elapsed: Duration) -> ExitReport {
        let reason = match *self {
            Self::Running => KillReason::Requested,
            Self::Killing { reason, .. } => reason,
            Self::Exited { outcome, .. } => return outcome,
        };
        ExitReport { kill_reason: Some(reason), ..ExitReport::new(Exit::KILLED, elapsed) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Clock {
    /// The command's own timeout applies.
    Running,
    /// It waits in the pool for a job.
    Prewarmed,
    /// An interpreter that is running a cell.
    InCell { timeout: Duration },
    /// An interpreter that waits for its next cell.
    BetweenCells,
    /// The main process has exited and been reported. What it left running has no timeout.
    Kept,
}

impl Clock {
    pub fn new(clock_mode: ClockMode, limits: &CommandLimits) -> Self {
        match clock_mode {
            ClockMode::FromStart => Self::Running,
            ClockMode::Prewarmed => Self::Prewarmed,
            // The interpreter's start-up is timed as a cell is.
            ClockMode::PerCell => Self::InCell { timeout: limits.timeout },
        }
    }

    /// Whether the command lets its sandbox's idle timeout run.
    pub fn is_idle(self) -> bool {
        matches!(self, Self::Prewarmed | Self::BetweenCells)
    }

    /// The limits on wall time and on CPU time that apply now.
    pub fn limits(self, limits: &CommandLimits) -> (Duration, Option<Duration>) {
        let CommandLimits { timeout, cpu_time, .. } = *limits;
        match self {
            Self::Running => (timeout, cpu_time),
            Self::Prewarmed => (MAX_PREWARM_AGE, cpu_time),
            Self::Kept => (Duration::MAX, cpu_time),
            Self::InCell { timeout } => (timeout.saturating_add(STOP_GRACE), cpu_time),
            Self::BetweenCells => (Duration::MAX, Some(cpu_time.map_or(timeout, |time| time.min(timeout)))),
        }
    }
}
