//! Claiming a prewarmed sandbox and its command. The caller's limits can only be narrower.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::Launcher;
use super::command_state::Clock;
use super::sandboxes::send_to_init;
use crate::error::Context;
use crate::jail::mounts;
use crate::wire::{self, CommandLimits, SandboxLimits, ToInit};
use crate::{Error, ErrorCode, Result};

pub(super) fn not_narrowing_error() -> Error {
    Error::new(ErrorCode::PermissionDenied, "only what waits for a caller can be changed, and only narrowed")
}

impl Launcher {
    /// It happens once, so no sandbox serves two callers.
    pub(super) fn claim(&mut self, id: u64, limits: SandboxLimits) -> Result<()> {
        let sandbox = self.sandboxes.get_mut(&id).filter(|sandbox| limits.is_within(&sandbox.limits));
        let sandbox = sandbox.ok_or_else(not_narrowing_error)?;
        let context = sandbox.state.claim()?;
        let old = std::mem::replace(&mut sandbox.limits, limits);
        sandbox.created_at = Instant::now();
        sandbox.last_used = sandbox.created_at;
        self.timers.set_now(id);
        if (limits.disk, limits.inodes) != (old.disk, old.inodes) {
            mounts::resize_tmpfs(context.ok_or_else(not_narrowing_error)?, limits.disk, limits.inodes)
                .doing("shrink the disk")?;
        }
        match &self.cgroups {
            Some(cgroups) if limits.memory != old.memory => {
                cgroups.narrow_guest(&sandbox.cgroup, limits.memory).doing("narrow the sandbox's memory")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn record_cpu_baseline(&mut self, id: u64) {
        if let Some((command, cgroups)) = self.commands.get_mut(&id).zip(self.cgroups.as_ref())
            && command.clock == Clock::Prewarmed
            && command.baseline.cpu.is_none()
        {
            command.baseline.cpu = cgroups.cpu_time(&command.leaf);
            let group = self.sandboxes.get(&command.sandbox).and_then(|sandbox| sandbox.group);
            self.hogs.excuse(group, command.baseline.cpu.unwrap_or_default());
        }
    }

    pub(super) fn narrow(
        &mut self,
        id: u64,
        limits: CommandLimits,
        answer: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        let command = self
            .commands
            .get_mut(&id)
            .filter(|command| command.clock == Clock::Prewarmed && limits.is_within(&command.limits));
        let (command, cgroups) = command.zip(self.cgroups.as_ref()).ok_or_else(not_narrowing_error)?;
        if !limits.has_same_cgroup_limits(&command.limits) {
            cgroups.narrow_command(&command.leaf, &limits).doing("narrow a command's limits")?;
        }
        command.limits = limits;
        let sandbox = command.sandbox;
        send_to_init(
            self.init_of(sandbox).ok_or_else(Error::stopped)?,
            &ToInit::Narrow { id, limits },
            answer.as_slice(),
        )
    }

    /// The job went straight to the command, perhaps before this message was read. So the clock starts at
    /// `at`, the supervisor's time. A time in the future counts as now, and gains the command nothing.
    pub(super) fn start_clocks(&mut self, id: u64, at: Duration) {
        let Some(command) = self.commands.get_mut(&id).filter(|command| command.clock == Clock::Prewarmed)
        else {
            return;
        };
        command.clock = Clock::Running;
        command.started =
            Instant::now().checked_sub(wire::monotonic_now().saturating_sub(at)).unwrap_or(command.started);
        let sandbox = command.sandbox;
        self.schedule_scan(sandbox);
        self.timers.set_now(id);
    }
}
