//! A validated description of one sandbox. The privileged code applies it and decides nothing.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{ImagePlan, Role, usable_cpus};

/// The guest's uid and gid inside every sandbox that has no image.
pub(crate) const GUEST_ID: u32 = 1000;
pub(crate) const WORKSPACE: &str = "/workspace";
pub(crate) const HOME: &str = "/home/sandbox";
/// Where a set of installed packages is mounted.
pub(crate) const PACKAGES: &str = "/packages";
/// Where the toolchains' prebuilt files are mounted.
pub(crate) const PREBUILT: &str = "/run/prebuilt";
/// Holds the sources and build products that do not belong in the workspace.
pub(crate) const PROGRAMS: &str = "/run/stockade";
/// The soft `RLIMIT_STACK` that each command starts with.
pub(crate) const DEFAULT_STACK: u64 = 8 << 20;
/// On the sandbox's own loopback, above the ports that the kernel hands out.
pub(crate) const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080);
/// Enough for the buffers of all of the proxy's connections.
const PROXY_MEMORY: u64 = 64 << 20;
/// Every kernel has Reno, and lets any user choose it. A host's BBR would pace the packets, which only slows loopback.
pub(crate) const LOOPBACK_CONGESTION_CONTROL: &str = "reno";
/// The most that a TCP receive buffer grows to, which is ample on loopback.
pub(crate) const MAX_TCP_BUFFER: u64 = 256 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// The file tree, each folder before what is beneath it.
    pub nodes: Arc<[Node]>,
    pub guest_filter: Filter,
    pub worker_filter: Filter,
    /// With one, init listens at [`PROXY`], for the supervisor to serve.
    pub proxy_filter: Option<Filter>,
    pub image: Option<ImagePlan>,
    /// The guest's filter lets it change nothing. So that it leaves no other trace for the next guest, the disk keeps
    /// no access times and `/proc` hides init, whose counters include those of its dead children.
    pub is_stateless: bool,
    pub limits: SandboxLimits,
}

pub(crate) type PlanDigest = [u8; 32];

/// The part of a plan that can still be narrowed once the sandbox is built.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct SandboxLimits {
    pub disk: u64,
    pub inodes: u64,
    /// The cap on all commands together, with the files that they leave.
    pub memory: u64,
    pub lifetime: Duration,
    pub idle_timeout: Duration,
    /// The most that a command may ask for, in any stage.
    pub guest: CommandLimits,
    /// The most CPUs that the run stage sees. It only decides which files show them, so it need not narrow.
    pub run_cpus: u32,
    pub worker: CommandLimits,
}

// The patterns below have no `..`, so that a new field cannot go unchecked.

impl Plan {
    pub fn has_proxy(&self) -> bool {
        self.proxy_filter.is_some()
    }

    /// Without a proxy, that role gets the empty filter, which the kernel refuses to load.
    pub fn filter(&self, role: Role) -> &[Instruction] {
        match role {
            Role::Guest => &self.guest_filter,
            Role::Worker => &self.worker_filter,
            Role::Proxy => self.proxy_filter.as_deref().unwrap_or_default(),
        }
    }

    /// Whether a guest can write to a host folder, at once or after a review.
    pub fn has_writable_mount(&self) -> bool {
        self.nodes.iter().any(Node::is_writable_mount)
    }

    pub fn has_review(&self) -> bool {
        self.nodes.iter().any(Node::is_reviewed)
    }

    /// An overlay is mounted while the host's tree is in view, so such a tree has no template.
    pub fn has_overlay(&self) -> bool {
        self.image.is_some() || self.has_review()
    }

    /// It is the same only for plans that differ in nothing but their limits.
    pub fn digest(&self) -> Option<PlanDigest> {
        let Self { nodes, guest_filter, worker_filter, proxy_filter, image, is_stateless, limits: _ } = self;
        let fields = (nodes, guest_filter, worker_filter, proxy_filter, image, is_stateless);
        Some(Sha256::digest(postcard::to_stdvec(&fields).ok()?).into())
    }

    /// Whether this is `other`, with at most its limits.
    pub fn is_within(&self, other: &Self) -> bool {
        let Self { nodes, guest_filter, worker_filter, proxy_filter, image, is_stateless, limits } = other;
        self.limits.is_within(limits)
            && (&self.proxy_filter, &self.image, self.is_stateless) == (proxy_filter, image, *is_stateless)
            && (&self.nodes, &self.guest_filter, &self.worker_filter) == (nodes, guest_filter, worker_filter)
    }
}

impl SandboxLimits {
    /// The most that a process with this role may ask for.
    pub fn of(&self, role: Role) -> CommandLimits {
        match role {
            Role::Guest => self.guest,
            Role::Worker => self.worker,
            // The supervisor ends it with the last command.
            Role::Proxy => CommandLimits {
                timeout: Duration::MAX,
                cpu_time: None,
                cpus: self.guest.cpus,
                memory: PROXY_MEMORY,
                processes: 1,
            },
        }
    }

    /// To tmpfs, a size of zero means no limit.
    pub fn is_within(&self, other: &Self) -> bool {
        let Self { disk, inodes, memory, lifetime, idle_timeout, guest, run_cpus: _, worker } = *other;
        (1..=disk).contains(&self.disk)
            && (1..=inodes).contains(&self.inodes)
            && self.memory <= memory
            && self.lifetime <= lifetime
            && self.idle_timeout <= idle_timeout
            && self.guest.is_within(&guest)
            && self.worker.is_within(&worker)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub at: OsString,
    pub kind: NodeKind,
}

impl Node {
    pub fn is_writable_mount(&self) -> bool {
        matches!(self.kind, NodeKind::Bind { access, .. } if access.is_writable())
    }

    pub fn is_reviewed(&self) -> bool {
        matches!(self.kind, NodeKind::Bind { access: Access::Review, .. })
    }
}

/// The nodes that are the same in every sandbox, and those that are one sandbox's or lie beneath such a one.
pub(crate) fn partition_nodes(nodes: &[Node]) -> (Vec<&Node>, Vec<&Node>) {
    let mut subtree: Option<&Path> = None;
    nodes.iter().partition(|node| {
        let is_common = matches!(
            node.kind,
            NodeKind::Bind { access: Access::Read | Access::Device, idmap: false, .. }
                | NodeKind::File(_)
                | NodeKind::Link(_)
        );
        // Each folder comes just before what is beneath it.
        subtree = subtree
            .filter(|subtree| Path::new(&node.at).starts_with(subtree))
            .or((!is_common).then_some(node.at.as_ref()));
        subtree.is_none()
    })
}

/// Hashes each source's device, inode and mode, to detect one that was replaced. Init does this and not the
/// launcher, because `lstat` can hang on a filesystem that does not answer.
pub(crate) fn hash_sources(nodes: &[Node]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for node in nodes {
        if let NodeKind::Bind { source, .. } = &node.kind {
            rustix::fs::lstat(source.as_os_str())
                .ok()
                .map(|found| (found.st_dev, found.st_ino, found.st_mode))
                .hash(&mut hasher);
        }
    }
    hasher.finish()
}

/// Whether a mount's place is inside a host folder. The kernel detaches it when the host replaces that name,
/// which uncovers what it hid. So such a tree is never made ahead.
pub(crate) fn has_mount_inside_bind<'a>(nodes: impl Iterator<Item = &'a Node> + Clone) -> bool {
    nodes.clone().zip(nodes.skip(1)).any(|(outer, next)| {
        matches!(outer.kind, NodeKind::Bind { .. }) && Path::new(&next.at).starts_with(&outer.at)
    })
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum NodeKind {
    /// A host path with no link in it. With `idmap`, the guest stands in for the path's owner.
    Bind {
        source: OsString,
        access: Access,
        idmap: bool,
    },
    /// A folder of the sandbox's one writable tmpfs.
    Tmpfs {
        mode: u32,
    },
    Proc,
    Devpts,
    /// The files that show a command's limits. Some of them also cover their namesakes in `/proc` and `/sys`.
    Limits,
    File(String),
    Link(OsString),
    /// A read-only view of what was written in the reviewed folder of this number, in the order of the nodes.
    Upper(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Access {
    Read,
    Write,
    Device,
    /// Writes go to a private layer on the sandbox's disk.
    Review,
}

impl Access {
    pub fn is_writable(self) -> bool {
        matches!(self, Self::Write | Self::Review)
    }
}

/// The limits that the launcher holds one command to.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct CommandLimits {
    pub timeout: Duration,
    pub cpu_time: Option<Duration>,
    pub cpus: Option<f64>,
    pub memory: u64,
    pub processes: u32,
}

impl CommandLimits {
    /// How many CPUs a command with these limits sees on this host, and so how many threads a pool should have.
    pub fn thread_count(&self) -> u32 {
        self.thread_count_on(usable_cpus())
    }

    /// A program may load several libraries with a pool each, in several processes, so each gets a small share.
    pub fn thread_count_on(&self, cores: u32) -> u32 {
        let most = cores.min(self.processes / 16).max(1);
        let Some(cpus) = self.cpus else { return most };
        (1..most).find(|count| f64::from(*count) >= cpus).unwrap_or(most)
    }

    pub fn is_within(&self, other: &Self) -> bool {
        fn fits<T: PartialOrd>(limit: Option<T>, most: Option<T>) -> bool {
            most.is_none_or(|most| limit.is_some_and(|limit| limit <= most))
        }
        let Self { timeout, cpu_time, cpus, memory, processes } = *other;
        self.timeout <= timeout
            && fits(self.cpu_time, cpu_time)
            && fits(self.cpus, cpus)
            && self.memory <= memory
            && self.processes <= processes
    }

    /// Whether one cgroup serves for both. The times are kept by a clock.
    pub fn has_same_cgroup_limits(&self, other: &Self) -> bool {
        (self.cpus, self.memory, self.processes) == (other.cpus, other.memory, other.processes)
    }

    /// The narrowest bounds that hold both.
    pub fn union(self, other: Self) -> Self {
        Self {
            timeout: self.timeout.max(other.timeout),
            cpu_time: self.cpu_time.zip(other.cpu_time).map(|(a, b)| a.max(b)),
            cpus: self.cpus.zip(other.cpus).map(|(a, b)| a.max(b)),
            memory: self.memory.max(other.memory),
            processes: self.processes.max(other.processes),
        }
    }
}

/// How much kernel memory that no cgroup counts is allowed to commands whose limits come to `memory`.
pub(crate) fn uncharged_allowance(memory: u64) -> u64 {
    (memory / 4).max(8 << 20)
}

pub(crate) type Filter = Arc<[Instruction]>;

/// One classic BPF instruction, laid out as the kernel's `sock_filter`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Instruction {
    pub code: u16,
    pub jt: u8,
    pub jf: u8,
    pub k: u32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Policy, Stage};

    #[test]
    fn thread_counts_follow_the_limits_on_a_large_host() {
        let default = Policy::default().limits_of(Stage::Run).command_limits();
        assert_eq!(default.thread_count_on(4), 4);
        assert_eq!(default.thread_count_on(256), 8);
        assert_eq!(CommandLimits { processes: 2, ..default }.thread_count_on(256), 1);
        assert_eq!(CommandLimits { cpus: Some(1.5), ..default }.thread_count_on(256), 2);
    }
}
