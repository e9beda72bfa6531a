//! The mounts that are one sandbox's alone: its tmpfs, its /proc, its terminals and the folders of its policy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, fstat};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::tree::{RootTree, WritableTmpfs, is_folder};
use super::{clone_bind_source, rights_of};
use crate::error::diagnosis::{ALLOW_MOUNTS, SettingUp, layer_error, mount_error};
use crate::jail::identity;
use crate::jail::landlock::LandlockRules;
use crate::jail::mounts::{self, NODEV, NOEXEC};
use crate::wire::{Access, GUEST_ID, Node, NodeKind, Plan};
use crate::{Layer, Result};

pub(super) struct SandboxMounts<'a> {
    /// Each with its mount, once that has been made.
    nodes: Vec<(&'a Node, Option<OwnedFd>)>,
    tmpfs: OwnedFd,
    writable: WritableTmpfs,
    proc: OwnedFd,
    has_tmpfs_folders: bool,
}

impl<'a> SandboxMounts<'a> {
    /// Makes the mounts that need the host's tree in view. None is attached yet.
    pub fn new(plan: &Plan, nodes: Vec<&'a Node>, host_uid: Option<u32>) -> Result<Self> {
        let (size, inodes) = (plan.limits.disk.to_string(), plan.limits.inodes.to_string());
        let tmpfs = mounts::new("tmpfs", &[("mode", "700"), ("size", &size), ("nr_inodes", &inodes)], NODEV);
        let (device, tmpfs) = tmpfs.and_then(|tmpfs| Ok((fstat(&tmpfs)?.st_dev, tmpfs))).setting_up(
            Layer::Root,
            "make a tmpfs",
            ALLOW_MOUNTS,
        )?;
        // Without root, the kernel refuses a /proc whose access times are kept in another way than the host's.
        let proc =
            mounts::atime_flags("/proc").and_then(|atime| mounts::new("proc", &[], NODEV | NOEXEC | atime));
        let proc = proc.setting_up(
            Layer::Root,
            "mount a new /proc, which the kernel refuses while parts of this /proc are masked",
            "unmask /proc (in Docker, --security-opt systempaths=unconfined)",
        )?;
        let mount = |node: &'a Node| {
            let made = match node.kind {
                NodeKind::Proc => proc.try_clone(),
                // Terminals come from one pool for the whole host.
                NodeKind::Devpts => {
                    mounts::new("devpts", &[("ptmxmode", "666"), ("mode", "620"), ("max", "32")], NOEXEC)
                }
                _ => return Ok((node, bind(node, proc.as_fd(), host_uid)?)),
            };
            Ok((node, Some(made.map_err(|cause| mount_error(&node.at, &cause))?)))
        };
        let nodes = nodes.into_iter().map(mount).collect::<Result<_>>()?;
        let writable = WritableTmpfs { device, owner: host_uid.unwrap_or(GUEST_ID) };
        Ok(Self { nodes, tmpfs, writable, proc, has_tmpfs_folders: false })
    }

    pub fn proc(&self) -> BorrowedFd<'_> {
        self.proc.as_fd()
    }

    /// Init checks it for space after each command.
    pub fn into_tmpfs(self) -> OwnedFd {
        self.tmpfs
    }

    /// Older kernels mount only from and onto attached mounts. Every host has a /proc to stack them on,
    /// and it goes away with the old root.
    pub fn stage(&mut self, root: &OwnedFd) -> io::Result<()> {
        mounts::attach(&self.tmpfs, mounts::open_source("/proc".as_ref())?)?;
        self.clone_tmpfs_folders()?;
        mounts::attach(root, &self.tmpfs)
    }

    /// Makes the mount points that lie on the shared tree itself, which must happen before that is read-only.
    pub fn create_mount_points(&self, tree: &RootTree) -> Result<()> {
        let mut subtree: Option<&Path> = None;
        for (node, mount) in &self.nodes {
            let at = Path::new(&node.at);
            if let (false, Some(mount)) = (subtree.is_some_and(|subtree| at.starts_with(subtree)), mount) {
                subtree = Some(at);
                let point = is_folder(mount).and_then(|is_folder| tree.mount_point(at, None, is_folder));
                point.map_err(|cause| mount_error(&node.at, &cause.into()))?;
            }
        }
        Ok(())
    }

    pub fn attach_all(&mut self, tree: &RootTree, rules: &mut LandlockRules) -> Result<()> {
        if !self.has_tmpfs_folders {
            self.clone_tmpfs_folders_in_template().setting_up(
                Layer::Root,
                "divide the tmpfs",
                ALLOW_MOUNTS,
            )?;
        }
        for (node, mount) in self.nodes.drain(..) {
            let added = tree
                .add_node(node, mount, Some(self.writable))
                .map_err(|cause| mount_error(&node.at, &cause))?;
            added.map_or(Ok(()), |added| rules.grant(added, rights_of(node)))?;
        }
        Ok(())
    }

    /// Before Linux 6.15 the tmpfs has to be attached for a moment. A template's /proc is an empty folder.
    fn clone_tmpfs_folders_in_template(&mut self) -> io::Result<()> {
        match self.clone_tmpfs_folders() {
            Err(cause) if Errno::from_io_error(&cause) == Some(Errno::INVAL) => {
                mounts::attach(&self.tmpfs, mounts::open_source("/proc".as_ref())?)?;
                self.clone_tmpfs_folders()?;
                Ok(rustix::mount::unmount("/proc", UnmountFlags::DETACH)?)
            }
            done => done,
        }
    }

    /// Gives each `NodeKind::Tmpfs` a folder of the one tmpfs, as a mount, so that one disk limit covers them
    /// all.
    fn clone_tmpfs_folders(&mut self) -> io::Result<()> {
        for (index, (node, mount)) in self.nodes.iter_mut().enumerate() {
            let (NodeKind::Tmpfs { mode }, name) = (&node.kind, index.to_string()) else { continue };
            match rustix::fs::mkdirat(&self.tmpfs, &name, Mode::from_raw_mode(*mode)) {
                Ok(()) | Err(Errno::EXIST) => self.writable.chown_to_guest(&self.tmpfs, name.as_ref())?,
                Err(cause) => return Err(cause.into()),
            }
            let folder =
                rustix::fs::openat(&self.tmpfs, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            *mount = Some(mounts::clone_tree(folder)?);
        }
        self.has_tmpfs_folders = true;
        Ok(())
    }
}

/// A copy of a bind's source, in which the guest stands in for the owner if the plan says so.
fn bind(node: &Node, proc: BorrowedFd<'_>, host_uid: Option<u32>) -> Result<Option<OwnedFd>> {
    let copy = clone_bind_source(node)?;
    if let (NodeKind::Bind { source, access, idmap: true }, Some(mount), Some(host_uid)) =
        (&node.kind, &copy, host_uid)
    {
        let namespace = identity::new_user_namespace()?;
        let map_owner = || {
            let stat = fstat(mount)?;
            mounts::idmap(
                mount,
                identity::idmap_namespace(&namespace, proc, (stat.st_uid, stat.st_gid), host_uid)?.as_fd(),
            )
        };
        // Unmapped, the guest reads what any user may read, which is less and so is safe.
        if let (Err(cause), Access::Write) = (map_owner(), access) {
            let what = format!("map the owner of {source:?} to the guest");
            let fix = "keep the folder on a filesystem with idmapped mounts (ext4, XFS, Btrfs), outside \
                       any user namespace, or run Stockade as the folder's owner and not as root";
            return Err(layer_error(Layer::Root, &what, &cause, fix));
        }
    }
    Ok(copy)
}
