//! cgroup v2: one tree, in which a cgroup holds either processes or limited children, never both.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};

use super::locate::Mounted;
use super::residents::{LEAF, Residents};
use super::{Birthplace, Folder, PERIOD_MICROSECONDS, WAIVE, limit_swap, quota, refused};
use crate::jail::namespaces;
use crate::jail::process::Holder;
use crate::wire::Bounds;
use crate::{Error, Layer, Result};

pub(super) struct Tree {
    pub top: Folder,
    /// The controllers to enable, as `cgroup.subtree_control` takes them.
    controllers: &'static str,
    /// Who goes back afterwards. A launcher alone does not: its scope ends with it.
    moved: Option<Residents>,
}

impl Tree {
    pub fn open(mounted: &Mounted, parent: Option<&Path>, may_move_supervisor: bool) -> Result<Self> {
        let unavailable =
            |cause: String, fix: &str| Error::unavailable(Layer::Cgroup, cause, &format!("{fix}, {WAIVE}"));
        let mut path = mounted.find(None, parent).ok_or_else(|| {
            unavailable("no cgroup filesystem is mounted".into(), "mount cgroup2 at /sys/fs/cgroup")
        })?;
        if parent.is_none() && path.ends_with(LEAF) {
            // Another launcher moved the supervisor here.
            path.pop();
        }
        let top = Folder::open(&path).map_err(refused)?;
        if super::locate::is_undelegated_service(&path) {
            // systemd would stop the service at a guest's first out-of-memory kill.
            let cause = format!("{} belongs to a systemd service without Delegate=", path.display());
            return Err(unavailable(cause, "set Delegate=yes in its unit"));
        }
        let available = top.read(".", "cgroup.controllers").map_err(refused)?;
        let has = |controller| available.split_whitespace().any(|name| name == controller);
        if !has("memory") || !has("pids") {
            let cause = format!("{} lacks the memory or the pids controller", path.display());
            return Err(unavailable(cause, "enable both in its parent's cgroup.subtree_control"));
        }
        // CPU time is counted without the cpu controller, which only a rate limit needs.
        let controllers = if has("cpu") { "+memory +pids +cpu" } else { "+memory +pids" };
        let mut tree = Self { top, controllers, moved: None };

        let is_true_root = tree.top.read(".", "cgroup.type").is_err();
        let residents = Residents::new(may_move_supervisor);
        if !is_true_root && residents.step_aside(&tree.top)? {
            tree.moved = Some(residents);
        }
        tree.enable(".").map_err(refused)?;
        Ok(tree)
    }

    pub fn prepare_group(&self, group: &str) -> io::Result<()> {
        self.top.ensure(group)?;
        self.enable(group)
    }

    /// Under `nsdelegate`, init can start a command in a cgroup only if its cgroup namespace holds
    /// both of them. So a short-lived child roots one at the sandbox while that is still a leaf.
    pub fn prepare_init(&self, sandbox: &str, owner: Option<u32>) -> Result<Birthplace> {
        let folder = self.top.make(sandbox).and_then(|()| self.folder(sandbox)).map_err(refused)?;
        let holder = Holder::new(CloneFlags::CLONE_NEWCGROUP, Some(folder.as_fd())).map_err(|cause| {
            match cause.raw_os_error() {
                // The namespace's errors. A cgroup that may not be entered gives EACCES.
                Some(libc::ENOSPC | libc::EPERM) => namespaces::refused(cause),
                _ => refused(io::Error::other(format!(
                    "cannot start a process in {:?}: {cause}",
                    self.top.path
                ))),
            }
        })?;
        self.divide(sandbox, owner, holder).map_err(refused)
    }

    fn divide(&self, sandbox: &str, owner: Option<u32>, holder: Holder) -> io::Result<Birthplace> {
        let proc = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let namespace = holder.open(proc, "ns/cgroup", OFlags::RDONLY)?;
        drop(holder);
        self.enable(sandbox)?;
        self.top.delegate(sandbox, owner)?;
        let init = format!("{sandbox}/init");
        self.top.make(&init)?;
        Ok(Birthplace { cgroup: self.folder(&init)?, namespace })
    }

    pub fn prepare_guest(&self, sandbox: &str, memory: u64) -> io::Result<()> {
        let guest = format!("{sandbox}/guest");
        self.make(&guest)?;
        self.top.write(&guest, "memory.max", memory)?;
        self.enable(&guest)
    }

    pub fn add_command(&self, leaf: &str, limits: &Bounds, owner: Option<u32>) -> io::Result<Vec<OwnedFd>> {
        self.make(leaf)?;
        self.limit(leaf, limits)?;
        self.top.delegate(leaf, owner)?;
        Ok(vec![self.folder(leaf)?])
    }

    pub fn limit(&self, leaf: &str, limits: &Bounds) -> io::Result<()> {
        self.top.write(leaf, "memory.max", limits.memory)?;
        self.top.write(leaf, "pids.max", limits.processes)?;
        if let Some(cpus) = limits.cpus {
            if !self.controllers.contains("cpu") {
                return Err(io::Error::other(
                    "the cpus limit needs the cpu controller, which is not delegated",
                ));
            }
            self.top.write(leaf, "cpu.max", format_args!("{} {PERIOD_MICROSECONDS}", quota(cpus)))?;
        }
        Ok(())
    }

    fn make(&self, group: &str) -> io::Result<()> {
        self.top.make(group)?;
        limit_swap(self.top.write(group, "memory.swap.max", 0))
    }

    fn folder(&self, group: &str) -> io::Result<OwnedFd> {
        self.top.file(group, ".", OFlags::PATH | OFlags::DIRECTORY)
    }

    /// All in one write: alone, `pids` succeeds beside processes and leaves the children unusable.
    fn enable(&self, group: &str) -> io::Result<()> {
        let mut tries = 0;
        loop {
            match self.top.write(group, "cgroup.subtree_control", self.controllers) {
                // Newer kernels count a reaped process until it has left its CPU.
                Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy && tries < 2000 => tries += 1,
                done => return done,
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        if let Some(residents) = &self.moved {
            // At worst an empty leaf stays, and goes when its parent does.
            let _ = residents.step_back(&self.top, self.controllers);
        }
    }
}
