//! Puts the copy in a sandbox's tree, as one mount and links into it.
//!
//! A mount for each part would slow every start, and one at `/etc` would have the system's mounts inside it, which
//! rules out templates and the pool.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{PackagedCopy, covers};
use crate::fs::open::PathResolver;
use crate::fs::paths::within_root;
use crate::host::tree::is_provided;
use crate::wire::{Access, Node, NodeKind};

const MOUNT_POINT: &str = "/run/packaged";

impl PackagedCopy {
    /// `nodes` with what the copy has of `parts`. What they have already wins, and a folder that holds one of them
    /// gets a link for each of its other entries.
    pub fn added_to(&self, nodes: Arc<[Node]>, parts: &[&str]) -> Arc<[Node]> {
        let mut tree: BTreeMap<PathBuf, NodeKind> =
            nodes.iter().map(|node| (PathBuf::from(&node.at), node.kind.clone())).collect();
        let mount_point = Path::new(MOUNT_POINT);
        if is_provided(&tree, mount_point) || has_beneath(&tree, mount_point) {
            return nodes;
        }
        let mut waiting = Vec::from(["/etc", "/var"].map(PathBuf::from));
        while let Some(path) = waiting.pop() {
            if is_provided(&tree, &path) {
                continue;
            }
            let is_wanted = parts.iter().any(|part| covers(part, &path));
            if is_wanted && !has_beneath(&tree, &path) {
                let target = mount_point.join(within_root(&path));
                tree.insert(path, NodeKind::Link(target.into()));
            } else if is_wanted || parts.iter().any(|part| Path::new(part).starts_with(&path)) {
                waiting.extend(self.entries_of(&path));
            }
        }
        if tree.len() == nodes.len() {
            return nodes;
        }
        let mount = NodeKind::Bind { source: self.path.clone().into(), access: Access::Read, idmap: false };
        tree.insert(mount_point.into(), mount);
        tree.into_iter().map(|(at, kind)| Node { at: at.into(), kind }).collect()
    }

    /// None unless the copy has a folder at `path`.
    fn entries_of(&self, path: &Path) -> Vec<PathBuf> {
        let folder = PathResolver::beneath(&self.folder).listing(&within_root(path));
        let Ok(names) = folder.and_then(|folder| Ok(rustix::fs::Dir::new(folder)?)) else {
            return Vec::new();
        };
        let names = names.map_while(Result::ok).map(|entry| entry.file_name().to_bytes().to_vec());
        names
            .filter(|name| name != b"." && name != b"..")
            .map(|name| path.join(OsStr::from_bytes(&name)))
            .collect()
    }
}

fn has_beneath(tree: &BTreeMap<PathBuf, NodeKind>, path: &Path) -> bool {
    tree.range(path.to_owned()..).next().is_some_and(|(next, _)| next.starts_with(path))
}
