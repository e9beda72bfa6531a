//! cgroup v1: a folder for each command, in the hierarchy of each controller.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::OFlags;
use rustix::process::Signal;

use super::locate::CgroupMounts;
use super::{ParentCgroup, limit_swap};
use crate::error::diagnosis::cgroup_error;
use crate::wire::{CommandLimits, cpu_quota};
use crate::{Error, Layer, Result};

/// TCP buffers come from one pool for the whole host, which is far smaller than its memory.
const MAX_TCP: u64 = 64 << 20;
const CONTROLLERS: [&str; 4] = ["memory", "pids", "cpu", "cpuacct"];

pub(super) struct Hierarchies {
    folders: Vec<ParentCgroup>,
    /// The folder of each of `CONTROLLERS`. Controllers that are mounted together share one.
    index: [usize; 4],
    /// Only a pause needs it, so it may be missing or not delegated.
    freezer: Option<usize>,
}

impl Hierarchies {
    pub fn open(mounted: &CgroupMounts, parent: Option<&Path>) -> Result<Self> {
        let mut this = Self { folders: Vec::new(), index: [0; 4], freezer: None };
        for (slot, controller) in this.index.iter_mut().zip(CONTROLLERS) {
            let path = mounted.find(Some(controller), parent).ok_or_else(|| {
                let cause = format!("the {controller} controller is not mounted");
                Error::unavailable(Layer::Cgroup, cause, "mount it")
            })?;
            *slot = this.folders.iter().position(|folder| folder.path == path).unwrap_or(this.folders.len());
            if *slot == this.folders.len() {
                this.folders.push(ParentCgroup::open(&path).map_err(cgroup_error)?);
            }
        }
        if let Some(path) = mounted.find(Some("freezer"), parent) {
            this.freezer = this.folders.iter().position(|folder| folder.path == path).or_else(|| {
                this.folders.push(ParentCgroup::open(&path).ok()?);
                Some(this.folders.len() - 1)
            });
        }
        // Only memory has a limit for the whole sandbox, and each cgroup costs a tenth of a millisecond.
        this.folders.iter_mut().skip(1).for_each(|folder| folder.is_flat = true);
        Ok(this)
    }

    pub fn all(&self) -> &[ParentCgroup] {
        &self.folders
    }

    pub fn memory(&self) -> &ParentCgroup {
        &self.folders[self.index[0]]
    }

    pub fn pids(&self) -> &ParentCgroup {
        &self.folders[self.index[1]]
    }

    pub fn cpu(&self) -> &ParentCgroup {
        &self.folders[self.index[2]]
    }

    pub fn cpuacct(&self) -> &ParentCgroup {
        &self.folders[self.index[3]]
    }

    pub fn freezer(&self) -> Option<&ParentCgroup> {
        self.folders.get(self.freezer?)
    }

    /// On v1, a frozen process does not act on SIGKILL until it is thawed.
    pub fn thaw(&self, cgroup: &str) -> io::Result<()> {
        self.freezer().map_or(Ok(()), |freezer| freezer.write(cgroup, "freezer.state", "THAWED"))
    }

    pub fn prepare_guest(&self, sandbox: &str, memory: u64) -> io::Result<()> {
        self.memory().make(sandbox)?;
        self.limit_memory(sandbox, memory)?;
        // `oom_kill_disable` is inherited from the caller's cgroup, and would make a guest at its limit hang
        // instead of die.
        self.memory().write(sandbox, "memory.oom_control", 0)
    }

    pub fn add_command(&self, leaf: &str, limits: &CommandLimits) -> io::Result<Vec<OwnedFd>> {
        self.folders.iter().try_for_each(|folder| folder.make(leaf))?;
        self.limit(leaf, limits)?;
        self.folders.iter().map(|folder| folder.file(leaf, "tasks", OFlags::WRONLY)).collect()
    }

    pub fn limit(&self, leaf: &str, limits: &CommandLimits) -> io::Result<()> {
        self.limit_memory(leaf, limits.memory)?;
        // v1 counts TCP buffers apart from other memory, and only where this is set.
        self.memory().write(leaf, "memory.kmem.tcp.limit_in_bytes", limits.memory.min(MAX_TCP))?;
        self.pids().write(leaf, "pids.max", limits.processes)?;
        if let Some(cpus) = limits.cpus {
            match self.cpu().write(leaf, "cpu.cfs_quota_us", cpu_quota(cpus)) {
                // v1 refuses a rate above an ancestor's, which then is the tighter limit.
                Err(cause) if cause.kind() == io::ErrorKind::InvalidInput && cpu_quota(cpus) >= 1000 => {}
                other => other?,
            }
        }
        Ok(())
    }

    pub fn tcp_overcharge(&self, sandbox: &str, leaves: &[(&str, u64)]) -> u64 {
        let limit = leaves.iter().map(|(_, memory)| MAX_TCP.min(*memory)).sum();
        self.memory()
            .read_number(sandbox, "memory.kmem.tcp.usage_in_bytes")
            .map_or(0, |used| used.saturating_sub(limit))
    }

    /// v1 has no call to kill a cgroup, so this stops its forks and kills its members one by one.
    pub fn kill(&self, leaf: &str) -> io::Result<()> {
        self.pids().write(leaf, "pids.max", 0)?;
        self.pids().signal(leaf, Signal::KILL)?;
        // Last, so that a paused process wakes with SIGKILL pending and runs no more of its code.
        self.thaw(leaf)
    }

    pub fn limit_memory(&self, cgroup: &str, memory: u64) -> io::Result<()> {
        self.memory().write(cgroup, "memory.limit_in_bytes", memory)?;
        limit_swap(self.memory().write(cgroup, "memory.memsw.limit_in_bytes", memory))
    }
}
