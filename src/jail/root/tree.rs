//! Finding and adding names in the new tree, with no link followed and nothing added to a host folder.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, fstat};
use rustix::io::{Errno, Result};

use crate::jail::mounts;
use crate::wire::{Node, NodeKind};

pub(super) struct Tree {
    pub top: OwnedFd,
    pub device: u64,
}

/// The writable tmpfs: the one filesystem beside the tree's own that names may be added to.
#[derive(Clone, Copy)]
pub(super) struct Scratch {
    pub device: u64,
    pub owner: u32,
}

impl Tree {
    pub fn new(top: OwnedFd) -> io::Result<Self> {
        Ok(Self { device: fstat(&top)?.st_dev, top })
    }

    /// Puts a node in place, with `mount` if it is one. Returns what a rule can be made for.
    pub fn place(
        &self,
        node: &Node,
        mount: Option<OwnedFd>,
        scratch: Option<Scratch>,
    ) -> io::Result<Option<OwnedFd>> {
        let at = Path::new(&node.at);
        match (&node.kind, mount) {
            (NodeKind::File(text), _) => {
                let file = self.make(at, scratch, create_file)?;
                rustix::io::write(&file, text.as_bytes())?;
                Ok(Some(file))
            }
            (NodeKind::Link(target), _) => {
                self.make(at, scratch, |parent, name| {
                    rustix::fs::symlinkat(target.as_os_str(), parent, name)
                })?;
                Ok(None)
            }
            (_, mount) => {
                let mount = mount.ok_or(Errno::BADF)?;
                mounts::attach(&mount, self.point(at, scratch, is_folder(&mount)?)?)?;
                Ok(Some(mount))
            }
        }
    }

    /// Finds or makes the place for a mount.
    pub fn point(&self, at: &Path, scratch: Option<Scratch>, is_folder: bool) -> Result<OwnedFd> {
        match self.open(at) {
            Err(Errno::NOENT) if is_folder => {
                self.make(at, scratch, |parent, name| {
                    rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))
                })?;
                self.open(at)
            }
            Err(Errno::NOENT) => self.make(at, scratch, create_file),
            found => found,
        }
    }

    /// No link is followed: a host folder may hold a guest's.
    pub fn open(&self, at: &Path) -> Result<OwnedFd> {
        let path = Path::new(".").join(at.strip_prefix("/").map_err(|_| Errno::INVAL)?);
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.top, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
    }

    /// Adds a name, and the folders above it.
    fn make<T>(
        &self,
        at: &Path,
        scratch: Option<Scratch>,
        create: impl FnOnce(&OwnedFd, &Path) -> Result<T>,
    ) -> Result<T> {
        let (parent, name) = at.parent().zip(at.file_name()).ok_or(Errno::INVAL)?;
        let parent = self.point(parent, scratch, true)?;
        let device = fstat(&parent)?.st_dev;
        let scratch = scratch.filter(|scratch| scratch.device == device);
        if device != self.device && scratch.is_none() {
            return Err(Errno::NOENT);
        }
        let made = create(&parent, name.as_ref())?;
        scratch.map_or(Ok(()), |scratch| scratch.give_to_guest(&parent, name.as_ref())).map(|()| made)
    }
}

impl Scratch {
    pub fn give_to_guest(self, parent: &OwnedFd, name: &Path) -> Result<()> {
        let (uid, gid) = (Uid::from_raw(self.owner), Gid::from_raw(self.owner));
        rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
    }
}

pub(super) fn is_folder(file: &OwnedFd) -> Result<bool> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode).is_dir())
}

fn create_file(parent: &OwnedFd, name: &Path) -> Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(0o644))
}
