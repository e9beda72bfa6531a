//! Finding and adding names in the new tree, with no link followed and nothing added to a host folder.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, fstat};
use rustix::io::{Errno, Result};

use crate::jail::mounts;
use crate::wire::{Ids, Node, NodeKind};

pub(super) struct RootTree {
    pub root: OwnedFd,
    pub device: u64,
    /// Who gets the names that are added to an image.
    pub owner: Option<Ids>,
}

/// The disk: the one filesystem beside the tree's own that names may be added to.
#[derive(Clone, Copy)]
pub(super) struct WritableDisk {
    pub device: u64,
    pub owner: Ids,
}

impl RootTree {
    pub fn new(root: OwnedFd) -> io::Result<Self> {
        Ok(Self { device: fstat(&root)?.st_dev, root, owner: None })
    }

    /// Puts a node in place, with `mount` if it is one. Returns what a rule can be made for.
    pub fn add_node(
        &self,
        node: &Node,
        mount: Option<OwnedFd>,
        writable: Option<WritableDisk>,
    ) -> io::Result<Option<OwnedFd>> {
        let at = Path::new(&node.at);
        match (&node.kind, mount) {
            (NodeKind::File(text), _) => {
                let file = self.add_name(at, writable, |parent, name| {
                    // An image may have a file of its own there.
                    self.owner.map(|_| rustix::fs::unlinkat(parent, name, AtFlags::empty()));
                    create_file(parent, name)
                })?;
                rustix::io::write(&file, text.as_bytes())?;
                Ok(Some(file))
            }
            (NodeKind::Link(target), _) => {
                self.add_name(at, writable, |parent, name| {
                    rustix::fs::symlinkat(target.as_os_str(), parent, name)
                })?;
                Ok(None)
            }
            (_, mount) => {
                let mount = mount.ok_or(Errno::BADF)?;
                mounts::attach(&mount, self.mount_point(at, writable, is_folder(&mount)?)?)?;
                Ok(Some(mount))
            }
        }
    }

    /// Finds or makes the place for a mount.
    pub fn mount_point(&self, at: &Path, writable: Option<WritableDisk>, is_folder: bool) -> Result<OwnedFd> {
        match self.open(at) {
            Err(Errno::NOENT) if is_folder => {
                self.add_name(at, writable, |parent, name| {
                    rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))
                })?;
                self.open(at)
            }
            Err(Errno::NOENT) => self.add_name(at, writable, create_file),
            found => found,
        }
    }

    /// No link is followed, because an earlier guest may have planted one in a writable host folder
    /// (CVE-2021-30465).
    pub fn open(&self, at: &Path) -> Result<OwnedFd> {
        let path = Path::new(".").join(at.strip_prefix("/").map_err(|_| Errno::INVAL)?);
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    /// Adds a name, and the folders above it.
    fn add_name<T>(
        &self,
        at: &Path,
        writable: Option<WritableDisk>,
        create: impl FnOnce(&OwnedFd, &Path) -> Result<T>,
    ) -> Result<T> {
        let (parent, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let parent = self.mount_point(parent, writable, true)?;
        let device = fstat(&parent)?.st_dev;
        let writable = writable.filter(|writable| writable.device == device);
        // Any other device is a host folder, in which nothing may be created.
        if device != self.device && writable.is_none() {
            return Err(Errno::NOENT);
        }
        let made = create(&parent, name.as_ref())?;
        let owner = writable.map(|writable| writable.owner).or(self.owner);
        owner.map_or(Ok(()), |owner| chown(&parent, name.as_ref(), owner)).map(|()| made)
    }
}

pub(super) fn chown(parent: &OwnedFd, name: &Path, owner: Ids) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
    rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
}

pub(super) fn is_folder(file: &OwnedFd) -> Result<bool> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode).is_dir())
}

fn create_file(parent: &OwnedFd, name: &Path) -> Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(0o644))
}
