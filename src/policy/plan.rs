//! Turns a policy into the plan that the launcher applies.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{Policy, Time, syscalls};
use crate::wire::{Access, Bounds, Node, NodeKind, Plan, Terms};
use crate::{Error, Result};

/// Memory for Stockade's file workers, and for the kernel's records of each file.
const HEADROOM: u64 = 64 << 20;
const BYTES_PER_INODE: u64 = 2048;
const MAX_MOUNTS: usize = 256;
const FILE_CALL_TIMEOUT: Duration = Duration::from_secs(600);

/// A file's device, inode, owner and group.
pub(crate) type Identity = (u64, u64, u32, u32);

/// The memory that a command needs to fill a disk of this size.
fn memory_for_files(disk: u64) -> u64 {
    disk + disk / 2 + HEADROOM
}

impl Policy {
    /// The sandbox's files, which is the part of a plan that looks at the host. `system` is what every
    /// sandbox has, and `toolchains` what the chosen languages add.
    pub(crate) fn tree<'a>(
        &self,
        system: &[Node],
        toolchains: impl Iterator<Item = &'a Node>,
    ) -> Result<Arc<[Node]>> {
        // Paths sort by their parts, which puts each folder before what is beneath it.
        let mut tree: BTreeMap<PathBuf, NodeKind> =
            system.iter().map(|node| (PathBuf::from(&node.at), node.kind.clone())).collect();
        let mut toolchains: Vec<_> = toolchains.collect();
        toolchains.sort_by_key(|node| Path::new(&node.at));
        let places =
            Vec::from_iter(toolchains.iter().map(|node| beyond_links(&tree, PathBuf::from(&node.at))));
        for (node, at) in toolchains.into_iter().zip(places) {
            if !is_provided(&tree, &at) {
                tree.insert(at, node.kind.clone());
            }
        }
        let mut mounts = self.mount_nodes()?;
        mounts.sort_by(|a, b| Path::new(&a.at).cmp(Path::new(&b.at)));
        for Node { at, kind } in mounts {
            let at = beyond_links(&tree, at.into());
            // Nothing is ever added to a host folder, so a mount hides what was planned beneath it.
            tree.retain(|path, _| !path.starts_with(&at));
            if matches!(kind, NodeKind::Bind { access: Access::Read, .. }) {
                tree.extend(pins(&tree, &at));
            }
            tree.insert(at, kind);
        }
        Ok(tree.into_iter().map(|(at, kind)| Node { at: at.into(), kind }).collect())
    }

    /// Whether [`Self::tree`] gives the same for both. A network brings the host's certificates.
    pub(crate) fn has_mounts_of(&self, other: &Self) -> bool {
        self.0.mounts == other.0.mounts && self.has_network() == other.has_network()
    }

    pub(crate) fn has_mounts(&self) -> bool {
        !self.0.mounts.is_empty()
    }

    /// What each mount's path leads to now, if this process can tell. A sandbox that was built before that
    /// changed shows the old one.
    pub(crate) fn mount_identities(&self) -> Option<Vec<Identity>> {
        let identify = |found: std::fs::Metadata| (found.dev(), found.ino(), found.uid(), found.gid());
        self.0.mounts.iter().map(|mount| mount.source.metadata().map(identify).ok()).collect()
    }

    pub(crate) fn plan(&self, nodes: Arc<[Node]>) -> Result<Plan> {
        self.check_values()?;
        let limits = &self.0.limits;
        let disk = limits.run.disk.unwrap_or(1);
        let guest_bounds = limits.run.bounds().or(limits.compile.bounds()).or(limits.install.bounds());
        let memory = memory_for_files(disk);
        let terms = Terms {
            guest_bounds,
            worker_bounds: Bounds {
                timeout: FILE_CALL_TIMEOUT,
                cpu_time: None,
                cpus: None,
                memory,
                processes: 1,
            },
            disk,
            inodes: (disk / BYTES_PER_INODE).max(1024),
            memory: guest_bounds.memory + memory,
            lifetime: Time::or_unlimited(self.0.lifespan.lifetime),
            idle_timeout: Time::or_unlimited(self.0.lifespan.idle_timeout),
        };
        Ok(Plan {
            nodes,
            has_proxy: self.has_network(),
            terms,
            guest_filter: self
                .0
                .filter
                .get_or_init(|| syscalls::guest_filter(&self.0.allow, &self.0.deny))
                .clone()?,
            worker_filter: syscalls::worker_filter()?,
        })
    }

    pub(super) fn mount_nodes(&self) -> Result<Vec<Node>> {
        if self.0.mounts.len() > MAX_MOUNTS {
            return Err(Error::too_large(format!(
                "a policy has at most {MAX_MOUNTS} mounts: name a parent folder"
            )));
        }
        let writable = self.0.mounts.iter().filter(|mount| mount.access == Access::Write);
        let writable: Vec<_> = writable.filter_map(|mount| mount.source.canonicalize().ok()).collect();
        self.0.live_mounts().map(|mount| mount.node(&writable)).collect()
    }
}

/// Whether the tree has `path` already, or has a host folder or a link above it.
fn is_provided(tree: &BTreeMap<PathBuf, NodeKind>, path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|folder| tree.get(folder));
    tree.contains_key(path) || nearest.is_some_and(|kind| !matches!(kind, NodeKind::Scratch { .. }))
}

/// Follows a link of the plan's own, such as `/lib` or `/var/tmp`, that is above `path`.
fn beyond_links(tree: &BTreeMap<PathBuf, NodeKind>, path: PathBuf) -> PathBuf {
    let followed = path.ancestors().skip(1).find_map(|link| match tree.get(link)? {
        NodeKind::Link(target) => Some(link.parent()?.join(target).join(path.strip_prefix(link).ok()?)),
        _ => None,
    });
    let is_plain = |path: &PathBuf| !path.starts_with("/proc") && !path.iter().any(|part| part == "..");
    followed.filter(is_plain).unwrap_or(path)
}

/// Mounts for the folders between a writable host folder and a read-only mount at `path`. A guest
/// could otherwise rename one of them, and make a new folder where the host expects the old.
fn pins(tree: &BTreeMap<PathBuf, NodeKind>, path: &Path) -> Vec<(PathBuf, NodeKind)> {
    let above = path.ancestors().skip(1).find_map(|folder| tree.get_key_value(folder));
    let Some((top, &NodeKind::Bind { ref source, access: access @ Access::Write, idmap })) = above else {
        return Vec::new();
    };
    let between = path.ancestors().skip(1).take_while(|folder| folder != top);
    let pin = |folder: &Path| {
        let source = Path::new(source).join(folder.strip_prefix(top).ok()?);
        // Without the folder the read-only mount has no place either, and that is the error to give.
        source.symlink_metadata().ok().filter(|found| found.is_dir())?;
        Some((folder.into(), NodeKind::Bind { source: source.into(), access, idmap }))
    };
    between.filter_map(pin).collect()
}
