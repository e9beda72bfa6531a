//! The mounts that are one sandbox's alone: its disk, its /proc, its terminals and the folders of its policy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, fstat};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, UnmountFlags};

use super::tree::{RootTree, WritableDisk, chown, is_folder};
use super::{clone_bind_source, disk, image, limit_files, review, rights_of};
use crate::error::Context;
use crate::error::diagnosis::{ALLOW_MOUNTS, SettingUp, layer_error, mount_error};
use crate::jail::identity;
use crate::jail::landlock::LandlockRules;
use crate::jail::mounts::{self, NODEV, NOEXEC};
use crate::jail::uids::HostIds;
use crate::wire::{Ids, ImagePurpose, LimitFiles, Node, NodeKind, Plan, WORKSPACE};
use crate::{Layer, Result};

pub(super) struct SandboxMounts<'a> {
    plan: &'a Plan,
    host_ids: Option<HostIds>,
    /// Each with its mount, once that has been made.
    nodes: Vec<(&'a Node, Option<OwnedFd>)>,
    disk: OwnedFd,
    writable: WritableDisk,
    proc: OwnedFd,
    has_disk_folders: bool,
}

impl<'a> SandboxMounts<'a> {
    /// Makes the mounts that need the host's tree in view. None is attached yet.
    pub fn new(plan: &'a Plan, nodes: Vec<&'a Node>, host_ids: Option<HostIds>) -> Result<Self> {
        let disk = disk::new(plan)?;
        let device = fstat(&disk).doing("inspect the disk")?.st_dev;
        let options = plan.is_stateless.then_some(("hidepid", "ptraceable"));
        // Without root, the kernel refuses a /proc whose access times are kept in another way than the host's.
        let proc = mounts::atime_flags("/proc")
            .and_then(|atime| mounts::new("proc", options.as_slice(), NODEV | NOEXEC | atime));
        let proc = proc.setting_up(
            Layer::Root,
            "mount a new /proc, which the kernel refuses while parts of this /proc are masked",
            "unmask /proc (in Docker, --security-opt systempaths=unconfined)",
        )?;
        let mount = |node: &'a Node| {
            let made = match node.kind {
                NodeKind::Proc => proc.try_clone(),
                NodeKind::Limits => limit_files::new_tmpfs(),
                // Terminals come from one pool for the whole host.
                NodeKind::Devpts => {
                    let flags =
                        if plan.is_stateless { NOEXEC | MountAttrFlags::MOUNT_ATTR_NOATIME } else { NOEXEC };
                    mounts::new("devpts", &[("ptmxmode", "666"), ("mode", "620"), ("max", "32")], flags)
                }
                _ => return Ok((node, bind(node, proc.as_fd(), host_ids)?)),
            };
            Ok((node, Some(made.map_err(|cause| mount_error(&node.at, &cause))?)))
        };
        let nodes = nodes.into_iter().map(mount).collect::<Result<_>>()?;
        let writable = WritableDisk { device, owner: host_ids.map_or(identity::GUEST, |ids| ids.user) };
        Ok(Self { plan, host_ids, nodes, disk, writable, proc, has_disk_folders: false })
    }

    pub fn proc(&self) -> BorrowedFd<'_> {
        self.proc.as_fd()
    }

    /// Init checks it for space after each command.
    pub fn into_disk(self) -> OwnedFd {
        self.disk
    }

    pub fn image_purpose(&self) -> Option<&ImagePurpose> {
        self.plan.image.as_ref().map(|image| &image.purpose)
    }

    /// Makes the root, and attaches it. Older kernels mount only from and onto attached mounts. Every host has a
    /// /proc to stack them on, and it goes away with the old root.
    pub fn stage(&mut self) -> Result<RootTree> {
        const ATTACH: &str = "attach the new root";
        let image = self.plan.image.as_ref();
        let cache = image.map(|image| image::open_cache(image, self.proc(), self.host_ids)).transpose()?;
        mounts::open_source("/proc".as_ref())
            .and_then(|point| mounts::attach(&self.disk, point))
            .and_then(|()| self.clone_disk_folders())
            .setting_up(Layer::Root, ATTACH, ALLOW_MOUNTS)?;
        self.add_private_layers()?;
        if let Some((image, cache)) = image.zip(cache) {
            let (mount, owner) = image::mount(image, cache, &self.disk, self.proc(), self.host_ids)?;
            if image.is_root() {
                let mut tree = RootTree::new(mount).doing("open the new root")?;
                tree.owner = Some(owner);
                return Ok(tree);
            }
            let workspace = self.nodes.iter_mut().find(|(node, _)| node.at == WORKSPACE);
            workspace.ok_or("the plan has no workspace").doing(ATTACH)?.1 =
                Some(mounts::clone_tree(mount).doing(ATTACH)?);
        }
        let root = mounts::new("tmpfs", &[("mode", "755")], NODEV).setting_up(
            Layer::Root,
            "make a tmpfs",
            ALLOW_MOUNTS,
        )?;
        mounts::attach(&root, &self.disk).and_then(|()| RootTree::new(root)).setting_up(
            Layer::Root,
            ATTACH,
            ALLOW_MOUNTS,
        )
    }

    /// Puts an overlay in place of each reviewed folder's mount, and gives its upper to the node for that.
    fn add_private_layers(&mut self) -> Result<()> {
        let (disk, mut uppers) = ((&self.disk, self.writable.owner), Vec::new());
        for (_, mount) in self.nodes.iter_mut().filter(|(node, _)| node.is_reviewed()) {
            let lower = (uppers.len(), mount.take().ok_or("it is missing").doing("open a reviewed folder")?);
            let [overlay, upper] = review::mount(lower, disk, self.proc.as_fd(), self.host_ids.is_some())?;
            *mount = Some(overlay);
            uppers.push(Some(upper));
        }
        for (node, mount) in &mut self.nodes {
            let NodeKind::Upper(number) = node.kind else { continue };
            *mount = uppers.get_mut(number).and_then(Option::take);
        }
        Ok(())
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

    pub fn attach_all(&mut self, tree: &RootTree, rules: &mut LandlockRules) -> Result<LimitFiles> {
        if !self.has_disk_folders {
            self.clone_disk_folders_in_template().setting_up(
                Layer::Root,
                "divide the tmpfs",
                ALLOW_MOUNTS,
            )?;
        }
        let mut limits = None;
        for (node, mount) in self.nodes.drain(..) {
            let added = tree
                .add_node(node, mount, Some(self.writable))
                .map_err(|cause| mount_error(&node.at, &cause))?;
            added.iter().try_for_each(|added| rules.grant(added, rights_of(node)))?;
            limits = added.filter(|_| node.kind == NodeKind::Limits).or(limits);
        }
        limit_files::mount(self.plan, tree, self.proc(), limits.as_ref()).setting_up(
            Layer::Root,
            "mount the files that show the limits",
            ALLOW_MOUNTS,
        )
    }

    /// Before Linux 6.15 the tmpfs has to be attached for a moment. A template's /proc is an empty folder.
    fn clone_disk_folders_in_template(&mut self) -> io::Result<()> {
        match self.clone_disk_folders() {
            Err(cause) if Errno::from_io_error(&cause) == Some(Errno::INVAL) => {
                mounts::attach(&self.disk, mounts::open_source("/proc".as_ref())?)?;
                self.clone_disk_folders()?;
                Ok(rustix::mount::unmount("/proc", UnmountFlags::DETACH)?)
            }
            done => done,
        }
    }

    /// Gives each `NodeKind::Tmpfs` a folder of the one disk, as a mount, so that one disk limit covers them
    /// all.
    fn clone_disk_folders(&mut self) -> io::Result<()> {
        for (index, (node, mount)) in self.nodes.iter_mut().enumerate() {
            let (NodeKind::Tmpfs { mode }, name) = (&node.kind, index.to_string()) else { continue };
            match rustix::fs::mkdirat(&self.disk, &name, Mode::from_raw_mode(*mode)) {
                Ok(()) | Err(Errno::EXIST) => chown(&self.disk, name.as_ref(), self.writable.owner)?,
                Err(cause) => return Err(cause.into()),
            }
            let folder = rustix::fs::openat(&self.disk, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            *mount = Some(mounts::clone_tree(folder)?);
        }
        self.has_disk_folders = true;
        Ok(())
    }
}

/// A copy of a bind's source, in which the guest stands in for the owner if the plan says so.
fn bind(node: &Node, proc: BorrowedFd<'_>, host_ids: Option<HostIds>) -> Result<Option<OwnedFd>> {
    let copy = clone_bind_source(node)?;
    if let (NodeKind::Bind { source, access, idmap: true }, Some(mount), Some(host_ids)) =
        (&node.kind, &copy, host_ids)
    {
        let stat = fstat(mount).doing("inspect a mount")?;
        let namespace =
            identity::idmap_namespace(proc, Ids { uid: stat.st_uid, gid: stat.st_gid }, host_ids)?;
        // Unmapped, the guest reads what any user may read, which is less and so is safe.
        if let (Err(cause), true) = (mounts::idmap(mount, namespace.as_fd()), access.is_writable()) {
            let what = format!("map the owner of {source:?} to the guest");
            let fix = "keep the folder on a filesystem with idmapped mounts (ext4, XFS, Btrfs), outside \
                       any user namespace, or run Stockade as the folder's owner and not as root";
            return Err(layer_error(Layer::Root, &what, &cause, fix));
        }
    }
    Ok(copy)
}
