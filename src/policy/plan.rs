//! Turns a policy into the plan that the launcher applies.

use std::sync::Arc;
use std::time::Duration;

use super::{Policy, Time, syscalls};
use crate::Result;
use crate::wire::{CommandLimits, Node, Plan, SandboxLimits};

/// Memory for Stockade's file workers, and for the kernel's records of each file.
const HEADROOM: u64 = 64 << 20;
const BYTES_PER_INODE: u64 = 2048;
const FILE_CALL_TIMEOUT: Duration = Duration::from_secs(600);

/// The memory that a command needs to fill a disk of this size.
fn memory_for_files(disk: u64) -> u64 {
    disk + disk / 2 + HEADROOM
}

impl Policy {
    /// Whether `tree` gives the same for both. A network brings the host's certificates, and registries bring
    /// their managers' configuration.
    pub(crate) fn has_mounts_of(&self, other: &Self) -> bool {
        let switches = |it: &Self| (it.has_network(), it.has_writable_installs(), it.allows_registries());
        self.0.mounts == other.0.mounts
            && switches(self) == switches(other)
            && (!self.allows_registries() || self.packages().indexes == other.packages().indexes)
    }

    pub(crate) fn has_mounts(&self) -> bool {
        !self.0.mounts.is_empty()
    }

    pub(crate) fn plan(&self, nodes: Arc<[Node]>) -> Result<Plan> {
        self.check_values()?;
        let limits = &self.0.limits;
        let disk = limits.run.disk.unwrap_or(1);
        let guest = self
            .background_limits()
            .command_limits()
            .union(limits.compile.command_limits())
            .union(limits.install.command_limits());
        let memory = memory_for_files(disk);
        let sandbox_limits = SandboxLimits {
            guest,
            worker: CommandLimits {
                timeout: FILE_CALL_TIMEOUT,
                cpu_time: None,
                cpus: None,
                memory,
                processes: 1,
            },
            disk,
            inodes: (disk / BYTES_PER_INODE).max(1024),
            memory: guest.memory + memory,
            lifetime: Time::or_unlimited(self.0.sandbox.lifetime),
            idle_timeout: Time::or_unlimited(self.0.sandbox.idle_timeout),
        };
        Ok(Plan {
            nodes,
            has_proxy: self.has_network(),
            limits: sandbox_limits,
            guest_filter: self
                .0
                .filter
                .get_or_init(|| syscalls::guest_filter(&self.0.allow, &self.0.deny))
                .clone()?,
            worker_filter: syscalls::worker_filter()?,
        })
    }
}
