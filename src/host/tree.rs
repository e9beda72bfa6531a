//! A sandbox's file tree: the system's files, then the toolchains, then the policy's mounts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::wire::{Access, Node, NodeKind};
use crate::{Policy, Result};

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
        self.add_uppers(&mut tree)?;
        Ok(tree.into_iter().map(|(at, kind)| Node { at: at.into(), kind }).collect())
    }
}

/// Whether the tree has `path` already, or has a host folder or a link above it.
pub(super) fn is_provided(tree: &BTreeMap<PathBuf, NodeKind>, path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|folder| tree.get(folder));
    tree.contains_key(path) || nearest.is_some_and(|kind| !matches!(kind, NodeKind::Tmpfs { .. }))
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

/// Bind mounts for the folders between a writable host folder and a read-only mount at `path`. A mount point
/// cannot be renamed. Without these, a guest could rename one and make a new folder where the host expects
/// the old.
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
