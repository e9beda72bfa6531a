//! cgroup v2: one tree, in which a cgroup holds either processes or limited children, never both.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};

use super::locate::CgroupMounts;
use super::self_leaf::{SELF_LEAF, SelfLeaf};
use super::{InitCgroup, ParentCgroup, limit_swap};
use crate::error::diagnosis::check_delegation;
use crate::error::diagnosis::{cgroup_error, namespace_error};
use crate::jail::process::NamespaceHolder;
use crate::wire::{CommandLimits, PERIOD_MICROSECONDS, cpu_quota};
use crate::{Error, Layer, Result};

pub(super) struct UnifiedHierarchy {
    pub parent: ParentCgroup,
    /// The controllers to enable, as `cgroup.subtree_control` takes them.
    controllers: &'static str,
    /// Set if the supervisor was moved into the self leaf, and has to be moved back. A launcher that moved
    /// alone stays there, because its systemd scope ends with it.
    pub moved: Option<SelfLeaf>,
}

impl UnifiedHierarchy {
    pub fn open(mounted: &CgroupMounts, parent: Option<&Path>, may_move_supervisor: bool) -> Result<Self> {
        let unavailable = |cause: String, fix: &str| Error::unavailable(Layer::Cgroup, cause, fix);
        let mut path = mounted.find(None, parent).ok_or_else(|| {
            unavailable("no cgroup filesystem is mounted".into(), "mount cgroup2 at /sys/fs/cgroup")
        })?;
        if parent.is_none() && path.ends_with(SELF_LEAF) {
            // Another launcher moved the supervisor here.
            path.pop();
        }
        let parent = ParentCgroup::open(&path).map_err(cgroup_error)?;
        check_delegation(&path)?;
        let available = parent.read(".", "cgroup.controllers").map_err(cgroup_error)?;
        let has = |controller| available.split_whitespace().any(|name| name == controller);
        if !has("memory") || !has("pids") {
            let cause = format!("{} lacks the memory or the pids controller", path.display());
            return Err(unavailable(cause, "enable both in its parent's cgroup.subtree_control"));
        }
        // CPU time is counted without the cpu controller, which only a rate limit needs.
        let controllers = if has("cpu") { "+memory +pids +cpu" } else { "+memory +pids" };
        let mut unified = Self { parent, controllers, moved: None };

        // Only the hierarchy's root lacks `cgroup.type`, and it is exempt from "no internal processes".
        let is_true_root = unified.parent.read(".", "cgroup.type").is_err();
        let self_leaf = SelfLeaf::new(may_move_supervisor);
        if !is_true_root && self_leaf.enter(&unified.parent)? {
            unified.moved = Some(self_leaf);
        }
        unified.enable_controllers(".").map_err(cgroup_error)?;
        Ok(unified)
    }

    pub fn prepare_group(&self, group: &str) -> io::Result<()> {
        self.parent.ensure(group)?;
        self.enable_controllers(group)
    }

    /// Under `nsdelegate`, init can start a command in a cgroup only if its cgroup namespace holds
    /// both of them. So a short-lived child roots one at the sandbox while that is still a leaf.
    pub fn prepare_init(&self, sandbox: &str, owner: Option<u32>) -> Result<InitCgroup> {
        let folder = self.parent.make(sandbox).and_then(|()| self.folder(sandbox)).map_err(cgroup_error)?;
        let holder =
            NamespaceHolder::new(CloneFlags::CLONE_NEWCGROUP, Some(folder.as_fd())).map_err(|cause| {
                match cause.raw_os_error() {
                    // The namespace's errors. A cgroup that may not be entered gives EACCES.
                    Some(libc::ENOSPC | libc::EPERM) => namespace_error(cause),
                    _ => cgroup_error(io::Error::other(format!(
                        "cannot start a process in {:?}: {cause}",
                        self.parent.path
                    ))),
                }
            })?;
        self.create_init_leaf(sandbox, owner, holder).map_err(cgroup_error)
    }

    fn create_init_leaf(
        &self,
        sandbox: &str,
        owner: Option<u32>,
        holder: NamespaceHolder,
    ) -> io::Result<InitCgroup> {
        let proc = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let namespace = holder.open(proc, "ns/cgroup", OFlags::RDONLY)?;
        drop(holder);
        self.enable_controllers(sandbox)?;
        self.parent.delegate(sandbox, owner)?;
        let init = format!("{sandbox}/init");
        self.parent.make(&init)?;
        Ok(InitCgroup { cgroup: self.folder(&init)?, namespace })
    }

    pub fn prepare_guest(&self, sandbox: &str, memory: u64) -> io::Result<()> {
        let guest = format!("{sandbox}/guest");
        self.make(&guest)?;
        self.parent.write(&guest, "memory.max", memory)?;
        self.enable_controllers(&guest)
    }

    pub fn add_command(
        &self,
        leaf: &str,
        limits: &CommandLimits,
        owner: Option<u32>,
    ) -> io::Result<Vec<OwnedFd>> {
        self.make(leaf)?;
        self.limit(leaf, limits)?;
        self.parent.delegate(leaf, owner)?;
        Ok(vec![self.folder(leaf)?])
    }

    pub fn limit(&self, leaf: &str, limits: &CommandLimits) -> io::Result<()> {
        self.parent.write(leaf, "memory.max", limits.memory)?;
        self.parent.write(leaf, "pids.max", limits.processes)?;
        if let Some(cpus) = limits.cpus {
            if !self.controllers.contains("cpu") {
                return Err(io::Error::other(
                    "the cpus limit needs the cpu controller, which is not delegated",
                ));
            }
            self.parent.write(leaf, "cpu.max", format_args!("{} {PERIOD_MICROSECONDS}", cpu_quota(cpus)))?;
        }
        Ok(())
    }

    fn make(&self, cgroup: &str) -> io::Result<()> {
        self.parent.make(cgroup)?;
        limit_swap(self.parent.write(cgroup, "memory.swap.max", 0))
    }

    fn folder(&self, cgroup: &str) -> io::Result<OwnedFd> {
        self.parent.file(cgroup, ".", OFlags::PATH | OFlags::DIRECTORY)
    }

    /// All in one write: alone, `pids` succeeds beside processes and leaves the children unusable.
    fn enable_controllers(&self, cgroup: &str) -> io::Result<()> {
        let mut tries = 0;
        loop {
            match self.parent.write(cgroup, "cgroup.subtree_control", self.controllers) {
                // Newer kernels count a reaped process until it has left its CPU.
                Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy && tries < 2000 => tries += 1,
                done => return done,
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Undoes the move into the self leaf. At worst an empty leaf stays, and goes when its parent does.
    pub fn restore(&mut self) -> io::Result<()> {
        self.moved.take().map_or(Ok(()), |self_leaf| self_leaf.leave(&self.parent, self.controllers))
    }
}

impl Drop for UnifiedHierarchy {
    fn drop(&mut self) {
        let _ = self.restore();
    }
}
