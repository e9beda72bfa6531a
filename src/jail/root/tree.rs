//! Finding and adding names in the new tree, with no link followed and nothing added to a host folder.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, fstat};
use rustix::io::{Errno, Result};

use crate::jail::mounts;
use crate::wire::{Ids, Node, NodeKind};

pub(super) struct RootTree {
    pub root: OwnedFd,
    pub device: u64,
    /// Who gets the names that are added to an image.
    pub owner: Option<Ids>,
    /// The folder that a name was last added to. Nodes come in order, so the next is usually beside it.
    last_parent: Cell<Option<Parent>>,
}

struct Parent {
    path: PathBuf,
    folder: OwnedFd,
    device: u64,
}

/// The disk: the one filesystem beside the tree's own that names may be added to.
#[derive(Clone, Copy)]
pub(super) struct WritableDisk {
    pub device: u64,
    pub owner: Ids,
}

impl RootTree {
    pub fn new(root: OwnedFd) -> io::Result<Self> {
        Ok(Self { device: fstat(&root)?.st_dev, root, owner: None, last_parent: Cell::new(None) })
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
                self.attach(&mount, at, writable)?;
                Ok(Some(mount))
            }
        }
    }

    fn attach(&self, mount: &OwnedFd, at: &Path, writable: Option<WritableDisk>) -> io::Result<()> {
        let is_folder = is_folder(mount)?;
        // The shared part of a tree is a new tmpfs that no other process can reach, so a name that was just made there
        // needs no second look.
        let on_new_name = |parent: &OwnedFd, name: &Path| {
            create_point(parent, name, is_folder).map(|()| mounts::attach_at(mount, parent, name))
        };
        if writable.is_none()
            && self.owner.is_none()
            && let Ok(attached) = self.add_name(at, None, on_new_name)
        {
            return attached;
        }
        let point = self.mount_point(at, writable, is_folder)?;
        // The mount may cover that folder.
        self.last_parent.take();
        mounts::attach(mount, point)
    }

    /// Finds or makes the place for a mount.
    pub fn mount_point(&self, at: &Path, writable: Option<WritableDisk>, is_folder: bool) -> Result<OwnedFd> {
        match self.open(at) {
            Err(Errno::NOENT) => {
                self.add_name(at, writable, |parent, name| create_point(parent, name, is_folder))?;
                self.open(at)
            }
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
        let (path, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let parent = match self.last_parent.take().filter(|last| last.path == path) {
            Some(last) => last,
            None => {
                let folder = self.mount_point(path, writable, true)?;
                Parent { path: path.into(), device: fstat(&folder)?.st_dev, folder }
            }
        };
        let writable = writable.filter(|writable| writable.device == parent.device);
        // Any other device is a host folder, in which nothing may be created.
        if parent.device != self.device && writable.is_none() {
            return Err(Errno::NOENT);
        }
        let made = create(&parent.folder, name.as_ref())?;
        let owner = writable.map(|writable| writable.owner).or(self.owner);
        owner.map_or(Ok(()), |owner| chown(&parent.folder, name.as_ref(), owner))?;
        self.last_parent.set(Some(parent));
        Ok(made)
    }
}

pub(super) fn chown(parent: &OwnedFd, name: &Path, owner: Ids) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
    rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
}

pub(super) fn is_folder(file: &OwnedFd) -> Result<bool> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode).is_dir())
}

fn create_point(parent: &OwnedFd, name: &Path, is_folder: bool) -> Result<()> {
    match is_folder {
        true => rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)),
        false => rustix::fs::mknodat(parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
    }
}

fn create_file(parent: &OwnedFd, name: &Path) -> Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(0o644))
}
