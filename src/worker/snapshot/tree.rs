//! A folder that is packed or unpacked, and the rules that differ from one such folder to another.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::fs::open::PathResolver;
use crate::fs::{damaged, paths};
use crate::wire::files::Capacity;
use crate::wire::{HOME, WORKSPACE};
use crate::worker::archive::{Member, MemberKind};
use crate::{Error, Result};

/// Downloads that are fetched again when they are missed. The rest of `.cache` is kept, because tools such as
/// Poetry install there.
const CACHES: [&str; 3] = [".cache/pip", ".cache/uv", ".npm/_cacache"];

/// The bits of a mode that are kept: all but setuid and setgid.
pub(super) const PLAIN_MODE: u32 = 0o1777;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The first archive of a snapshot. An entry in the place of a mount is an error.
    Workspace,
    /// The second. An entry in the place of a mount is left out.
    Home,
    /// An archive on its own, of a folder that is in use.
    Folder,
}

pub(super) struct Tree<'a> {
    pub path: &'a Path,
    pub purpose: Purpose,
    /// Whether a mode may be changed for a moment, to read what the guest has locked.
    pub may_unlock: bool,
    /// Where a new sandbox has mounts, relative to `path`.
    mounts: &'a [OsString],
}

impl<'a> Tree<'a> {
    pub fn workspace(capacity: &'a Capacity, is_on_host: bool) -> Self {
        let (path, mounts) = (WORKSPACE.as_ref(), &capacity.mounts);
        Self { path, purpose: Purpose::Workspace, may_unlock: !is_on_host, mounts }
    }

    pub fn home(capacity: &'a Capacity) -> Self {
        Self { path: HOME.as_ref(), purpose: Purpose::Home, may_unlock: true, mounts: &capacity.home_mounts }
    }

    pub fn folder(path: &'a Path) -> Self {
        Self { path, purpose: Purpose::Folder, may_unlock: false, mounts: &[] }
    }

    pub fn open(&self) -> Result<File> {
        let root = PathResolver::GUEST.handle(self.path, OFlags::DIRECTORY);
        root.map_err(|cause| Error::file("open", self.path, cause))
    }

    pub fn mounts(&self) -> impl Iterator<Item = &'a Path> {
        self.mounts.iter().map(Path::new)
    }

    /// What its names start with in an archive.
    pub fn prefix(&self) -> &'static Path {
        Path::new(if self.purpose == Purpose::Home { HOME.trim_start_matches('/') } else { "" })
    }

    /// The path in the tree for a name in an archive.
    pub fn relative(&self, name: &Path) -> Result<PathBuf> {
        let relative = name.strip_prefix(".").unwrap_or(name).strip_prefix(self.prefix()).ok();
        let plain = relative.map(|path| path.components().collect::<PathBuf>());
        plain
            .filter(|path| paths::is_plain(path))
            .ok_or_else(|| damaged(format_args!("it holds the name {name:?}, which is not allowed")))
    }

    pub fn is_cache(&self, path: &Path) -> bool {
        self.purpose == Purpose::Home && CACHES.iter().any(|cache| path == Path::new(cache))
    }

    pub fn is_left_to_mount(&self, path: &Path, is_folder: bool) -> bool {
        self.purpose == Purpose::Home && self.mount_in_way(path, is_folder).is_some()
    }

    /// A command can move a mount away with the folder that holds it, but a resume puts it back.
    pub fn check_place(&self, Member { path, kind, .. }: &Member) -> Result<()> {
        match self.mount_in_way(path, matches!(kind, MemberKind::Folder)) {
            Some(at) => Err(Error::request(format!(
                "{path:?} is where the policy mounts {at:?}, so it could not be resumed"
            ))
            .with_hint("Rename it")),
            None => Ok(()),
        }
    }

    pub fn unreadable(&self, path: &Path) -> impl Fn(io::Error) -> Error {
        move |cause| Error::file("read", self.path.join(path), cause)
    }

    fn mount_in_way(&self, path: &Path, is_folder: bool) -> Option<&Path> {
        self.mounts().find(|at| path.starts_with(at) || at.starts_with(path) && !is_folder)
    }
}
