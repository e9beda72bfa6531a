//! Turns a policy into the plan that the launcher applies.

use std::sync::Arc;
use std::time::Duration;

use super::syscalls::{self, Modes};
use super::{Mount, Policy, Time};
use crate::Result;
use crate::wire::{Access, CommandLimits, ImagePlan, ImagePurpose, Node, Plan, SandboxLimits};

/// Memory for Stockade's file workers, and for the kernel's records of each file.
const HEADROOM: u64 = 64 << 20;
const BYTES_PER_INODE: u64 = 2048;
const FILE_CALL_TIMEOUT: Duration = Duration::from_secs(600);
/// For one layer, with its download.
const UNPACK_TIMEOUT: Duration = Duration::from_secs(4 * 3600);
/// What a disk that is not in memory counts as. The kernel can write out and drop the rest of its pages.
const DISK_CACHE: u64 = 256 << 20;

/// The memory that a command needs to fill a disk of this size.
fn memory_for_files(disk: u64) -> u64 {
    disk + disk / 2 + HEADROOM
}

impl Policy {
    /// Whether `tree` gives the same for both. A network brings the host's certificates, and registries bring
    /// their managers' configuration.
    pub(crate) fn has_mounts_of(&self, other: &Self) -> bool {
        let switches = |it: &Self| {
            (
                it.has_network(),
                it.has_writable_installs(),
                it.allows_registries(),
                it.has_image().then(|| it.0.image.is_read_only()),
            )
        };
        self.0.mounts == other.0.mounts
            && switches(self) == switches(other)
            && (!self.allows_registries() || self.packages().indexes == other.packages().indexes)
    }

    /// For a call that is refused by default.
    pub(crate) fn allows_call(&self, name: &str) -> bool {
        [&self.0.allow, &self.0.deny].map(|list| list.iter().any(|listed| listed == name)) == [true, false]
    }

    pub(crate) fn denies_call(&self, name: &str) -> bool {
        self.0.deny.iter().any(|listed| listed == name)
    }

    pub(crate) fn has_mounts(&self) -> bool {
        !self.0.mounts.is_empty()
    }

    /// Whether it has a folder whose changes are held back.
    #[doc(hidden)]
    pub fn has_review(&self) -> bool {
        let is_reviewed = |mount: &Mount| mount.access == Access::Review;
        self.0.mounts.iter().any(is_reviewed) && self.live_mounts().any(is_reviewed)
    }

    /// Whether a sandbox stops at some time, without being told to.
    pub(crate) fn has_expiry(&self) -> bool {
        [self.0.sandbox.lifetime, self.0.sandbox.idle_timeout].map(Time::or_unlimited) != [Duration::MAX; 2]
    }

    /// How much of the `disk` limit counts as memory: all of it, or at most 256 MiB of a disk in `image.disk_folder`.
    #[doc(hidden)]
    pub fn disk_in_memory(&self) -> u64 {
        let disk = self.0.limits.run.disk.unwrap_or(1);
        if self.has_image() && self.0.image.disk_folder.is_some() { disk.min(DISK_CACHE) } else { disk }
    }

    /// The most memory that all of one sandbox's commands, file calls and files take together.
    #[doc(hidden)]
    pub fn sandbox_memory(&self) -> u64 {
        self.guest_limits().memory + memory_for_files(self.disk_in_memory())
    }

    /// The widest of all stages.
    fn guest_limits(&self) -> CommandLimits {
        let limits = &self.0.limits;
        self.background_limits()
            .command_limits()
            .union(limits.compile.command_limits())
            .union(limits.install.command_limits())
    }

    /// The plan of a sandbox on the host's root.
    pub(crate) fn plan(&self, nodes: Arc<[Node]>) -> Result<Plan> {
        self.plan_with(nodes, None, false)
    }

    /// One of this policy's plans on the host's root, for guests that can leave nothing behind.
    pub(crate) fn stateless(&self, plan: &Plan) -> Result<Plan> {
        let modes = Modes { is_stateless: true, ..Modes::default() };
        let guest_filter = self.0.filters.for_guest(&self.0.allow, &self.0.deny, modes)?;
        Ok(Plan { guest_filter, is_stateless: true, ..plan.clone() })
    }

    pub(crate) fn plan_with(
        &self,
        nodes: Arc<[Node]>,
        image: Option<ImagePlan>,
        has_host_root: bool,
    ) -> Result<Plan> {
        self.check_values()?;
        let has_root = image.as_ref().is_some_and(
            |image| matches!(image.purpose, ImagePurpose::Root { identity, .. } if identity.has_root),
        );
        let modes = Modes {
            has_writable_layer: image
                .as_ref()
                .is_some_and(|image| matches!(image.purpose, ImagePurpose::Root { is_read_only: false, .. }))
                || nodes.iter().any(Node::is_reviewed),
            has_root,
            allows_set_id: !nodes.iter().any(Node::is_writable_mount),
            has_one_id: has_root && !has_host_root,
            has_guest_id: image.is_none(),
            has_image_id: image.is_some() && !has_root,
            is_stateless: false,
        };
        let disk = self.0.limits.run.disk.unwrap_or(1);
        let sandbox_limits = SandboxLimits {
            guest: self.guest_limits(),
            run_cpus: self.0.limits.run.command_limits().thread_count_on(u32::MAX),
            worker: CommandLimits {
                timeout: if image.as_ref().is_some_and(|image| !image.is_root()) {
                    UNPACK_TIMEOUT
                } else {
                    FILE_CALL_TIMEOUT
                },
                cpu_time: None,
                cpus: None,
                memory: memory_for_files(self.disk_in_memory()),
                processes: 1,
            },
            disk,
            inodes: (disk / BYTES_PER_INODE).max(1024),
            memory: self.sandbox_memory(),
            lifetime: Time::or_unlimited(self.0.sandbox.lifetime),
            idle_timeout: Time::or_unlimited(self.0.sandbox.idle_timeout),
        };
        Ok(Plan {
            nodes,
            proxy_filter: self.has_network().then(syscalls::proxy_filter).transpose()?,
            image,
            is_stateless: false,
            limits: sandbox_limits,
            guest_filter: self.0.filters.for_guest(&self.0.allow, &self.0.deny, modes)?,
            worker_filter: syscalls::worker_filter(modes)?,
        })
    }
}
