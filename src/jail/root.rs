//! Builds the sandbox's file tree from the plan and makes it the root.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, fstat};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::identity;
use super::landlock::{Grant, Rules};
use super::mounts::{self, NO_DEVICES, NO_EXEC, READ_ONLY};
use super::process::Holder;
use super::switch::{Wall, is_off};
use crate::error::Context;
use crate::wire::{Access, GUEST_ID, Node, NodeKind, Plan};
use crate::{Error, Layer, Result};

const CHECK_HOST: &str = "let this process make mounts (see docs/host-setup.md)";

/// The tree under construction.
pub(super) struct Root {
    top: OwnedFd,
    scratch: OwnedFd,
    proc: OwnedFd,
    /// Device numbers of `top` and `scratch`: the only filesystems that init may add names to.
    own: [u64; 2],
    host_uid: Option<u32>,
}

impl Root {
    /// Places every node of the plan, and grants each in `rules` as it goes.
    pub fn build(plan: &Plan, host_uid: Option<u32>, rules: &mut Rules) -> Result<Self> {
        let root = Self::empty(plan, host_uid)?;
        // Host paths are all opened before the staging mounts can hide or join any of them.
        let sources = plan.nodes.iter().map(|node| root.copy_source(node)).collect::<Result<Vec<_>>>()?;
        root.stage().applying(Layer::Root, "attach the new root", CHECK_HOST)?;
        rules.grant(&root.top, Grant::List)?;
        for (index, (node, source)) in plan.nodes.iter().zip(sources).enumerate() {
            let placed = root.place(index, node, source).map_err(|cause| misplaced(node, cause))?;
            if let Some((fd, grant)) = placed {
                rules.grant(fd, grant)?;
            }
        }
        mounts::freeze(&root.top).applying(Layer::Root, "make the root read-only", CHECK_HOST)?;
        Ok(root)
    }

    /// Swaps the host's tree for this one.
    pub fn enter(&self) -> Result<()> {
        let pivot = || -> io::Result<()> {
            if is_off(Wall::Mounts) {
                return mounts::attach(&self.proc, &self.top);
            }
            rustix::process::fchdir(&self.top)?;
            // With both at ".", the old root lands on top of the new one and needs no folder.
            rustix::process::pivot_root(".", ".")?;
            rustix::mount::unmount(".", UnmountFlags::DETACH)?;
            // ".." steps onto anything still stacked there.
            if rustix::fs::stat("/..")?.st_dev == self.own[0] { Ok(()) } else { Err(Errno::BUSY.into()) }
        };
        pivot().applying(
            Layer::Root,
            "enter the new root",
            "run from a mounted root, not a chroot or an initramfs",
        )
    }

    /// With this, a process that has the launcher's privilege can change the size of the writable tmpfs.
    pub fn disk_settings(&self) -> Result<OwnedFd> {
        mounts::settings(&self.scratch).applying(Layer::Root, "open the settings of a tmpfs", CHECK_HOST)
    }

    /// The writable tmpfs, which init checks for space after each command.
    pub fn into_scratch(self) -> OwnedFd {
        self.scratch
    }

    fn empty(plan: &Plan, host_uid: Option<u32>) -> Result<Self> {
        let tmpfs = |options: &[(&str, &str)]| {
            let mount = mounts::new("tmpfs", options, NO_DEVICES)?;
            io::Result::Ok((fstat(&mount)?.st_dev, mount))
        };
        let (size, inodes) = (plan.terms.disk.to_string(), plan.terms.inodes.to_string());
        let (top_device, top) =
            tmpfs(&[("mode", "755")]).applying(Layer::Root, "make a tmpfs", CHECK_HOST)?;
        let (scratch_device, scratch) = tmpfs(&[("mode", "700"), ("size", &size), ("nr_inodes", &inodes)])
            .applying(Layer::Root, "make a tmpfs", CHECK_HOST)?;
        let proc = mounts::new("proc", &[], NO_DEVICES | NO_EXEC).applying(
            Layer::Root,
            "mount a new /proc, which the kernel refuses while parts of this /proc are masked",
            "unmask /proc (in Docker, --security-opt systempaths=unconfined)",
        )?;
        Ok(Self { top, scratch, proc, own: [top_device, scratch_device], host_uid })
    }

    /// Older kernels mount only from and onto attached mounts. Every host has a /proc to stack them
    /// on, and it goes away with the old root.
    fn stage(&self) -> io::Result<()> {
        mounts::attach(&self.scratch, mounts::open_source("/proc".as_ref())?)?;
        mounts::attach(&self.top, &self.scratch)
    }

    fn copy_source(&self, node: &Node) -> Result<Option<OwnedFd>> {
        let NodeKind::Bind { source, access, idmap } = &node.kind else { return Ok(None) };
        let opened = mounts::open_source(source).map_err(|cause| Error::file("mount", source, cause))?;
        let flags = match access {
            Access::Read => READ_ONLY | NO_DEVICES,
            Access::Write => NO_DEVICES,
            Access::Device => READ_ONLY | NO_EXEC,
        };
        let mount = mounts::copy(opened)
            .and_then(|mount| mounts::restrict(&mount, flags).map(|()| mount))
            .map_err(|cause| {
                Error::unavailable(Layer::Root, format!("cannot bind {source:?}: {cause}"), CHECK_HOST)
            })?;
        if let (true, Some(host_uid)) = (idmap, self.host_uid) {
            let namespace = identity::spare_namespace()?;
            match self.map_owner(&mount, &namespace, host_uid) {
                // Unmapped, the guest reads what any user may read, which is less and so is safe.
                Err(cause) if *access == Access::Write => {
                    let cause = format!("cannot map the owner of {source:?} to the guest: {cause}");
                    let fix = "keep the folder on a filesystem with idmapped mounts (ext4, XFS, Btrfs), outside \
                               any user namespace, or run Stockade as the folder's owner and not as root";
                    return Err(Error::unavailable(Layer::Root, cause, fix));
                }
                _ => {}
            }
        }
        Ok(Some(mount))
    }

    fn map_owner(&self, mount: &OwnedFd, namespace: &Holder, host_uid: u32) -> io::Result<()> {
        let stat = fstat(mount)?;
        let mapping =
            identity::owner_mapping(namespace, self.proc.as_fd(), (stat.st_uid, stat.st_gid), host_uid)?;
        mounts::idmap(mount, mapping.as_fd())
    }

    fn place(
        &self,
        index: usize,
        node: &Node,
        source: Option<OwnedFd>,
    ) -> io::Result<Option<(OwnedFd, Grant)>> {
        let at = Path::new(&node.at).strip_prefix("/").map_err(io::Error::other)?;
        let (mount, grant) = match &node.kind {
            NodeKind::Bind { access, .. } => (source.ok_or(Errno::BADF)?, Grant::Host(*access)),
            NodeKind::Scratch { mode } => (self.scratch_folder(&index.to_string(), *mode)?, Grant::Scratch),
            NodeKind::Proc => (self.proc.try_clone()?, Grant::Proc),
            NodeKind::Terminals => {
                // Terminals come from one pool for the whole host.
                let options = [("ptmxmode", "666"), ("mode", "620"), ("max", "32")];
                (mounts::new("devpts", &options, NO_EXEC)?, Grant::Host(Access::Device))
            }
            NodeKind::File(text) => {
                let file = self.make(at, create_file)?;
                rustix::io::write(&file, text.as_bytes())?;
                return Ok(Some((file, Grant::Host(Access::Read))));
            }
            NodeKind::Link(target) => {
                self.make(at, |parent, name| rustix::fs::symlinkat(target.as_os_str(), parent, name))?;
                return Ok(None);
            }
        };
        let is_folder = FileType::from_raw_mode(fstat(&mount)?.st_mode).is_dir();
        let point = match self.open(at) {
            Err(Errno::NOENT) if is_folder => self.folder(at)?,
            Err(Errno::NOENT) => self.make(at, create_file)?,
            found => found?,
        };
        mounts::attach(&mount, point)?;
        Ok(Some((mount, grant)))
    }

    fn scratch_folder(&self, name: &str, mode: u32) -> io::Result<OwnedFd> {
        rustix::fs::mkdirat(&self.scratch, name, Mode::from_raw_mode(mode))?;
        self.give_to_guest(&self.scratch, name.as_ref())?;
        mounts::copy(rustix::fs::openat(&self.scratch, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
    }

    /// Finds a path in the new tree. No link is followed: a host folder may hold a guest's.
    fn open(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let path = Path::new(".").join(path);
        rustix::fs::openat2(&self.top, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    fn folder(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        match self.open(path) {
            Err(Errno::NOENT) => {
                self.make(path, |parent, name| {
                    rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))
                })?;
                self.open(path)
            }
            found => found,
        }
    }

    /// Adds a name, and the folders above it, but never to a host folder.
    fn make<T>(
        &self,
        path: &Path,
        create: impl FnOnce(&OwnedFd, &Path) -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let parent = self.folder(parent)?;
        let device = fstat(&parent)?.st_dev;
        if !self.own.contains(&device) {
            return Err(Errno::NOENT);
        }
        let made = create(&parent, name.as_ref())?;
        if device == self.own[1] {
            self.give_to_guest(&parent, name.as_ref())?;
        }
        Ok(made)
    }

    fn give_to_guest(&self, parent: &OwnedFd, name: &Path) -> rustix::io::Result<()> {
        let id = self.host_uid.unwrap_or(GUEST_ID);
        rustix::fs::chownat(
            parent,
            name,
            Some(Uid::from_raw(id)),
            Some(Gid::from_raw(id)),
            AtFlags::SYMLINK_NOFOLLOW,
        )
    }
}

fn create_file(parent: &OwnedFd, name: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(0o644))
}

fn misplaced(node: &Node, cause: io::Error) -> Error {
    let at = &node.at;
    let why = match Errno::from_io_error(&cause) {
        Some(Errno::NOENT) => "it is inside a host folder that lacks it. Make it there first",
        Some(Errno::LOOP) => "that path goes through a link. Choose a path that does not",
        Some(Errno::NOTDIR | Errno::ISDIR | Errno::INVAL) => {
            "a file mounts only on a file, and a folder on a folder"
        }
        _ => return Error::unavailable(Layer::Root, format!("cannot set up {at:?}: {cause}"), CHECK_HOST),
    };
    Error::policy(format!("cannot mount at {at:?}: {why}"))
}
