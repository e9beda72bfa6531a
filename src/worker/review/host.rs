//! Reading the host's side of a reviewed folder. No link is followed and no mount is entered.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, openat2, readlinkat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::fs::chunks::{self, ContentHasher};
use crate::fs::open::{PathResolver, proc_fd_path};
use crate::fs::record;
use crate::wire::review::{FolderIdentity, HOST_FOLDERS, State};
use crate::{Error, Result};

/// What is at one path on the host.
pub(super) struct HostFile {
    pub state: State,
    pub status: Option<Statx>,
    /// For a file or a folder that can be read.
    pub opened: Option<File>,
}

impl HostFile {
    pub const ABSENT: Self = Self { state: State::Absent, status: None, opened: None };

    /// A path that leads through anything but folders is absent.
    pub fn at(path: &Path) -> Result<Self> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(Self::ABSENT) };
        if parent.as_os_str().is_empty() {
            return folder(path)?.map_or(Ok(Self::ABSENT), |root| Self::read(&root, ".".as_ref(), path));
        }
        folder(parent)?.map_or(Ok(Self::ABSENT), |parent| Self::read(&parent, name.as_ref(), path))
    }

    /// `path` is for errors.
    pub fn read(parent: &File, name: &Path, path: &Path) -> Result<Self> {
        let handle = match resolver(parent).handle(name, OFlags::NOFOLLOW) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Self::ABSENT),
            Err(cause) if cause.kind() == ErrorKind::CrossesDevices => {
                return Ok(Self { state: State::Other, ..Self::ABSENT });
            }
            handle => handle.map_err(failed("inspect", path))?,
        };
        let status = status(&handle, "".as_ref()).map_err(failed("inspect", path))?;
        let (mode, mut opened) = (u32::from(status.stx_mode) & 0o7777, None);
        let state = match kind(&status) {
            FileType::Directory => {
                opened =
                    unless_denied(resolver(&handle).listing(".".as_ref())).map_err(failed("open", path))?;
                State::Folder { mode: mode & 0o1777 }
            }
            FileType::RegularFile => {
                opened = unless_denied(File::open(proc_fd_path(&handle))).map_err(failed("open", path))?;
                State::File { mode, size: status.stx_size, digest: digest(opened.as_ref(), &status, path)? }
            }
            FileType::Symlink => {
                let target = readlinkat(&handle, "", Vec::new()).map_err(failed("read", path))?;
                State::Link(OsString::from_vec(target.into_bytes()))
            }
            FileType::Fifo => State::Fifo { mode },
            _ => State::Other,
        };
        Ok(Self { state, status: Some(status), opened })
    }

    /// It, if it is a folder that can be read.
    pub fn listing(&self) -> Option<&File> {
        self.opened.as_ref().filter(|_| self.state.is_folder())
    }

    pub fn identity(&self) -> Option<FolderIdentity> {
        self.status.as_ref().filter(|_| self.state.is_folder()).map(identity)
    }
}

/// A file that cannot be read is known by its inode and its time.
fn digest(file: Option<&File>, status: &Statx, path: &Path) -> Result<[u8; 32]> {
    let Some(file) = file else {
        let time = status.stx_mtime;
        return Ok(Sha256::digest(format!("{} {} {}", status.stx_ino, time.tv_sec, time.tv_nsec)).into());
    };
    let mut hasher = ContentHasher::default();
    chunks::of_file((file, status.stx_size), shown(path), |offset, bytes| {
        hasher.add(offset, bytes);
        Ok(())
    })?;
    Ok(hasher.finish())
}

/// A handle on the folder at `path`, or `None` if anything else is there or on the way.
pub(super) fn folder(path: &Path) -> Result<Option<File>> {
    let (number, relative) = record::split(path);
    let root =
        PathResolver::REAL.handle(&Path::new(HOST_FOLDERS).join(number.to_string()), OFlags::DIRECTORY);
    let root = root.map_err(failed("open", path))?;
    if relative.as_os_str().is_empty() {
        return Ok(Some(root));
    }
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    match openat2(root, relative, flags, Mode::empty(), resolve) {
        Ok(folder) => Ok(Some(folder.into())),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => Ok(None),
        Err(cause) => Err(failed("open", path)(cause)),
    }
}

pub(super) fn resolver(folder: &File) -> PathResolver<'_> {
    PathResolver::beneath(folder).on_one_mount()
}

pub(super) fn names(folder: &File) -> io::Result<BTreeSet<OsString>> {
    fs::read_dir(proc_fd_path(folder))?.map(|entry| Ok(entry?.file_name())).collect()
}

/// An empty name is `folder` itself.
pub(super) fn status(folder: impl AsFd, name: &Path) -> io::Result<Statx> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
    Ok(rustix::fs::statx(folder, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?)
}

pub(super) fn kind(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

pub(super) fn identity(status: &Statx) -> FolderIdentity {
    let has_birth = status.stx_mask & StatxFlags::BTIME.bits() != 0;
    let born = has_birth.then_some((status.stx_btime.tv_sec, status.stx_btime.tv_nsec));
    FolderIdentity { inode: status.stx_ino, born }
}

pub(super) fn unless_denied<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(None),
        result => result.map(Some),
    }
}

/// The path as a person knows it: within its folder.
pub(super) fn shown(path: &Path) -> &Path {
    Some(record::split(path).1).filter(|path| !path.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

pub(super) fn failed<'a, E: Into<io::Error>>(verb: &'a str, path: &'a Path) -> impl Fn(E) -> Error + 'a {
    move |cause| Error::file(verb, shown(path), cause)
}
