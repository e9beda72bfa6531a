//! Limits and counters, on cgroup v1 or v2. A hybrid host uses whichever has the memory controller.
//!
//! ```text
//! v2: stockade-ID/{init, guest/command-N}        v1: stockade-ID/command-N for memory, else stockade-ID.N
//! ```
//!
//! The sandboxes of a group are `stockade-GROUP/ID` instead, so that they share the CPU as one.
//! Init stays outside the guest's limits: in a leaf of its own on v2, in the launcher's cgroups on v1.

mod cgroupfs;
mod locate;
mod retained;
mod self_leaf;
mod v1;
mod v2;

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use cgroupfs::ParentCgroup;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};

use crate::error::Context;
use crate::error::diagnosis::{cgroup_error, command_cgroup_error};
use crate::wire::{CommandLimits, Counters, LauncherOptions};
use crate::{CgroupVersion, Layer, Result};

/// How long the guests of a killed launcher may take to die before their cgroups count as a fault.
const STALE_TIMEOUT: Duration = Duration::from_secs(10);

/// How to start init on v2.
pub(super) struct InitCgroup {
    pub cgroup: OwnedFd,
    pub namespace: OwnedFd,
}

enum Layout {
    V1(v1::Hierarchies),
    V2(v2::UnifiedHierarchy),
}

/// The place where this launcher makes its cgroups.
pub(super) struct Cgroups {
    layout: Layout,
    /// Names the launcher, so that a later one can tell what a killed one left.
    prefix: String,
    /// What killed launchers left, and is not yet removed.
    stale: BTreeSet<String>,
    /// The sandboxes in each group's cgroup, which lasts as long as they do.
    groups: HashMap<String, BTreeSet<String>>,
    opened: Instant,
    next_removal: Instant,
    has_reported_stale: bool,
}

impl Cgroups {
    pub fn open(options: &LauncherOptions) -> Result<Self> {
        let parent = options.cgroup_parent.as_deref().map(OsStr::as_ref);
        let mounted =
            locate::CgroupMounts::read().applying(Layer::Cgroup, "read the mount table", "mount /proc")?;
        let layout = match mounted.find(Some("memory"), parent) {
            Some(_) => Layout::V1(v1::Hierarchies::open(&mounted, parent)?),
            None => Layout::V2(v2::UnifiedHierarchy::open(&mounted, parent, options.may_move_supervisor)?),
        };
        let namespace = std::fs::metadata("/proc/self/ns/pid").doing("identify the pid namespace")?.ino();
        let namespace_prefix = format!("stockade-{namespace:x}-");
        let (prefix, now) = (format!("{namespace_prefix}{}", std::process::id()), Instant::now());
        let mut cgroups = Self {
            layout,
            prefix,
            stale: BTreeSet::new(),
            groups: HashMap::new(),
            opened: now,
            next_removal: now,
            has_reported_stale: false,
        };
        cgroups.stale = cgroups.find_stale(&namespace_prefix);
        cgroups.thaw_stale();
        // What this leaves, the event loop tries again.
        let _ = cgroups.remove_stale();
        Ok(cgroups)
    }

    /// Puts the parent cgroup back as it was found. Dropping does the same, without telling of a failure.
    pub fn close(mut self) -> io::Result<()> {
        match &mut self.layout {
            Layout::V1(_) => Ok(()),
            Layout::V2(unified) => unified.restore(),
        }
    }

    pub fn has_moved_supervisor(&self) -> bool {
        matches!(&self.layout, Layout::V2(unified) if unified.moved.is_some())
    }

    pub fn version(&self) -> CgroupVersion {
        match self.layout {
            Layout::V1(_) => CgroupVersion::V1,
            Layout::V2(_) => CgroupVersion::V2,
        }
    }

    /// The part of a sandbox's cgroups that has to exist before init does.
    pub fn prepare_init(&mut self, sandbox: &str, owner: Option<u32>) -> Result<Option<InitCgroup>> {
        self.join_group(sandbox).map_err(cgroup_error)?;
        match &self.layout {
            Layout::V1(_) => Ok(None),
            Layout::V2(unified) => unified.prepare_init(sandbox, owner).map(Some),
        }
    }

    /// The rest, which the launcher makes while init builds the root.
    pub fn prepare_guest(&self, sandbox: &str, memory: u64) -> Result<()> {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.prepare_guest(sandbox, memory),
            Layout::V2(unified) => unified.prepare_guest(sandbox, memory),
        }
        .map_err(cgroup_error)
    }

    /// Makes a command's cgroup, and returns the descriptors by which it gets in.
    pub fn add_command(
        &self,
        leaf: &str,
        limits: &CommandLimits,
        owner: Option<u32>,
    ) -> Result<Vec<OwnedFd>> {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.add_command(leaf, limits),
            Layout::V2(unified) => unified.add_command(leaf, limits, owner),
        }
        .map_err(command_cgroup_error)
    }

    pub fn narrow_guest(&self, sandbox: &str, memory: u64) -> io::Result<()> {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.limit_memory(sandbox, memory),
            Layout::V2(unified) => unified.parent.write(&format!("{sandbox}/guest"), "memory.max", memory),
        }
    }

    /// Fails if the command has already used more than the new limits, which would have stopped it.
    pub fn narrow_command(&self, leaf: &str, limits: &CommandLimits) -> io::Result<()> {
        let tasks = self.pids().read_number(leaf, "pids.current")?;
        if tasks > limits.processes.into()
            || self.counters(leaf).peak_memory.is_none_or(|peak| peak > limits.memory)
        {
            return Err(io::Error::other("it has used more than that already"));
        }
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.limit(leaf, limits),
            Layout::V2(unified) => unified.limit(leaf, limits),
        }
    }

    pub fn sandbox_name(&self, group: Option<u64>, sandbox: u64) -> String {
        match group {
            Some(group) => format!("{}/{sandbox}", self.group_name(group)),
            None => format!("{}-{sandbox}", self.prefix),
        }
    }

    pub fn group_name(&self, group: u64) -> String {
        format!("{}-g{group}", self.prefix)
    }

    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// An idle cgroup runs only on a CPU that none of its siblings wants, and gives that up at once.
    pub fn set_idle(&self, cgroup: &str, is_idle: bool) -> io::Result<()> {
        let parent = match &self.layout {
            Layout::V1(hierarchies) => hierarchies.cpu(),
            Layout::V2(unified) => &unified.parent,
        };
        parent.write(cgroup, "cpu.idle", u8::from(is_idle))
    }

    fn join_group(&mut self, sandbox: &str) -> io::Result<()> {
        let Some((group, member)) = sandbox.split_once('/') else { return Ok(()) };
        let members = self.groups.entry(group.into()).or_default();
        members.insert(member.into());
        match &self.layout {
            _ if members.len() > 1 => Ok(()),
            Layout::V1(hierarchies) => hierarchies.all().iter().try_for_each(|folder| folder.ensure(group)),
            Layout::V2(unified) => unified.prepare_group(group),
        }
    }

    /// Removes the group's cgroup with its last sandbox.
    pub fn leave_group(&mut self, sandbox: &str) -> io::Result<()> {
        let Some((group, member)) = sandbox.split_once('/') else { return Ok(()) };
        if self.groups.get_mut(group).is_some_and(|members| members.remove(member) && members.is_empty()) {
            self.groups.remove(group);
            self.remove(group)?;
        }
        Ok(())
    }

    pub fn leaf_name(&self, sandbox: &str, command: u64) -> String {
        match self.layout {
            Layout::V1(_) => format!("{sandbox}/command-{command}"),
            Layout::V2(_) => format!("{sandbox}/guest/command-{command}"),
        }
    }

    /// Sends SIGKILL to a command's processes. Call it until [`Self::is_empty`].
    pub fn kill(&self, leaf: &str) -> io::Result<()> {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.kill(leaf),
            Layout::V2(unified) => unified.parent.write(leaf, "cgroup.kill", 1),
        }
    }

    /// Sends a signal that is not a real-time one to each of a command's processes.
    pub fn signal(&self, leaf: &str, signal: i32) -> io::Result<()> {
        self.pids().signal(leaf, Signal::from_named_raw(signal).ok_or(io::ErrorKind::InvalidInput)?)
    }

    pub fn has_processes(&self, leaf: &str) -> bool {
        !self.is_empty(leaf) && self.pids().processes(leaf).is_ok_and(|pids| !pids.is_empty())
    }

    pub fn has_freezer(&self) -> bool {
        !matches!(&self.layout, Layout::V1(hierarchies) if hierarchies.freezer().is_none())
    }

    pub fn freeze(&self, leaf: &str, is_frozen: bool) -> io::Result<()> {
        match &self.layout {
            Layout::V1(hierarchies) => {
                let freezer = hierarchies.freezer().ok_or(io::ErrorKind::Unsupported)?;
                freezer.write(leaf, "freezer.state", if is_frozen { "FROZEN" } else { "THAWED" })
            }
            Layout::V2(unified) => unified.parent.write(leaf, "cgroup.freeze", u8::from(is_frozen)),
        }
    }

    pub fn is_frozen(&self, leaf: &str) -> bool {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.freezer().is_some_and(|freezer| {
                freezer.read(leaf, "freezer.state").is_ok_and(|state| state == "FROZEN\n")
            }),
            Layout::V2(unified) => {
                unified.parent.read_field(leaf, "cgroup.events", "frozen").is_ok_and(|frozen| frozen == 1)
            }
        }
    }

    pub fn is_empty(&self, leaf: &str) -> bool {
        self.pids().read_number(leaf, "pids.current").is_ok_and(|tasks| tasks == 0)
    }

    pub fn cpu_time(&self, leaf: &str) -> Option<Duration> {
        match &self.layout {
            Layout::V1(hierarchies) => {
                hierarchies.cpuacct().read_number(leaf, "cpuacct.usage").map(Duration::from_nanos)
            }
            Layout::V2(unified) => {
                unified.parent.read_field(leaf, "cpu.stat", "usage_usec").map(Duration::from_micros)
            }
        }
        .ok()
    }

    pub fn counters(&self, leaf: &str) -> Counters {
        // Only an OOM kill is a verdict: the other counters rise when page cache is merely reclaimed. The kernel also
        // counts a kill here when it was the host, or a cgroup around Stockade, that ran out.
        let (memory, peak, events) = match &self.layout {
            Layout::V1(hierarchies) => {
                (hierarchies.memory(), "memory.max_usage_in_bytes", "memory.oom_control")
            }
            Layout::V2(unified) => (&unified.parent, "memory.peak", "memory.events"),
        };
        Counters {
            cpu: self.cpu_time(leaf),
            peak_memory: memory.read_number(leaf, peak).ok(),
            peak_rss: None,
            oom_kills: memory
                .read_field(leaf, events, "oom_kill")
                .ok()
                .filter(|kills| *kills > 0 && self.has_hit_memory_limit(leaf))
                .unwrap_or(0),
            // Linux 6.1 counts on the leaf and 6.12 on the cgroup with the limit. Here that is the leaf.
            forks_refused: self.pids().read_field(leaf, "pids.events", "max").unwrap_or(0),
        }
    }

    /// Whether a command has run into its own memory limit, or its sandbox into the one for all commands.
    fn has_hit_memory_limit(&self, leaf: &str) -> bool {
        let counts = |group: &str| match &self.layout {
            Layout::V1(hierarchies) => ["memory.failcnt", "memory.memsw.failcnt"]
                .iter()
                .filter_map(|file| hierarchies.memory().read_number(group, file).ok())
                .sum(),
            Layout::V2(unified) => {
                unified.parent.read_field(group, "memory.events.local", "oom").unwrap_or(0)
            }
        };
        counts(leaf) > 0 || counts(&format!("{leaf}/..")) > 0
    }

    pub fn task_count(&self, leaf: &str) -> u64 {
        self.pids().read_number(leaf, "pids.current").unwrap_or(0)
    }

    /// What has been charged beyond the limits, which the kernel does for a TCP socket's first packets and,
    /// on some versions, for received datagrams. `leaves` are the sandbox's commands, each with its
    /// memory limit.
    pub fn overcharge(&self, sandbox: &str, memory: u64, leaves: &[(&str, u64)]) -> u64 {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.tcp_overcharge(sandbox, leaves),
            Layout::V2(unified) => {
                let over = |&(group, limit): &(&str, u64)| {
                    unified
                        .parent
                        .read_number(group, "memory.current")
                        .map_or(0, |used| used.saturating_sub(limit))
                };
                // A socket that is passed to another command stays charged to the cgroup of the one that made it.
                leaves.iter().map(over).sum::<u64>().max(over(&(&format!("{sandbox}/guest"), memory)))
            }
        }
    }

    /// The memory of a sandbox that is neither a process's own nor cache.
    pub fn retained_memory(&self, sandbox: &str) -> Option<u64> {
        match &self.layout {
            Layout::V1(hierarchies) => retained::on_v1(hierarchies.memory(), sandbox),
            Layout::V2(unified) => retained::on_v2(&unified.parent, &format!("{sandbox}/guest")),
        }
    }

    /// Removes a cgroup and those beneath it, from every hierarchy that it can. `EBUSY` while any has a process.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        self.folders().iter().map(|folder| folder.remove(name)).fold(Ok(()), Result::and)
    }

    /// Removes what killed launchers left. Their guests may still be dying, so it tries again at growing intervals.
    /// It fails only once: at the first try that leaves a cgroup after `STALE_TIMEOUT`.
    pub fn remove_stale(&mut self) -> io::Result<()> {
        let (now, mut failure) = (Instant::now(), None);
        if now < self.next_removal {
            return Ok(());
        }
        let is_left = |name: &&String| self.remove(name).map_err(|cause| failure = Some(cause)).is_err();
        self.stale = self.stale.iter().filter(is_left).cloned().collect();
        self.next_removal = now + ((now - self.opened) / 2).max(Duration::from_millis(1));
        let failure = failure.filter(|_| now - self.opened > STALE_TIMEOUT && !self.has_reported_stale);
        self.has_reported_stale |= failure.is_some();
        failure.map_or(Ok(()), Err)
    }

    pub fn next_stale_removal(&self) -> Option<Instant> {
        (!self.stale.is_empty()).then_some(self.next_removal)
    }

    fn pids(&self) -> &ParentCgroup {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.pids(),
            Layout::V2(unified) => &unified.parent,
        }
    }

    fn folders(&self) -> &[ParentCgroup] {
        match &self.layout {
            Layout::V1(hierarchies) => hierarchies.all(),
            Layout::V2(unified) => std::slice::from_ref(&unified.parent),
        }
    }

    /// On v1, the guests of a launcher that was killed during a pause have not been able to die.
    fn thaw_stale(&self) {
        let Layout::V1(hierarchies) = &self.layout else { return };
        for name in &self.stale {
            let members =
                hierarchies.freezer().and_then(|freezer| freezer.children(name).ok()).unwrap_or_default();
            // A failure shows later, as a cgroup that cannot be removed.
            let _ = hierarchies.thaw(name);
            members.iter().for_each(|member| _ = hierarchies.thaw(&format!("{name}/{member}")));
        }
    }

    fn find_stale(&self, namespace_prefix: &str) -> BTreeSet<String> {
        let is_stale = |name: &String| {
            let launcher =
                name.strip_prefix(namespace_prefix).and_then(|rest| rest.split('-').next()?.parse().ok());
            launcher.and_then(Pid::from_raw).is_some_and(is_gone)
        };
        self.folders()
            .iter()
            .flat_map(|folder| folder.children(".").unwrap_or_default())
            .filter(is_stale)
            .collect()
    }
}

fn is_gone(launcher: Pid) -> bool {
    // This launcher has made nothing yet, so its own pid on a cgroup is a dead one's.
    launcher == rustix::process::getpid()
        || match pidfd_open(launcher, PidfdFlags::empty()) {
            Ok(pidfd) => poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1),
            Err(cause) => cause == rustix::io::Errno::SRCH,
        }
}

/// Swap must count as memory. A kernel that cannot count it will do only while there is none.
fn limit_swap(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            match std::fs::read_to_string("/proc/swaps").unwrap_or_default().lines().count() {
                0 | 1 => Ok(()),
                _ => Err(io::Error::other(
                    "the host has swap that cgroups do not count (boot with swapaccount=1)",
                )),
            }
        }
        other => other,
    }
}
