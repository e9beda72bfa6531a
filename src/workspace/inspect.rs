//! `stat` and `list_dir`: their results, and the worker's end of them.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat, fstat, statat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::open::Origin;
use super::stream::{Fault, send_reply};
use crate::Error;
use crate::wire::files::Facts;

/// The most entries that one listing holds.
pub(super) const MAX_LISTED: usize = 100_000;

/// What a name in a sandbox stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A FIFO, a socket or a device.
    Other,
}

/// What [`Sandbox::stat`](crate::Sandbox::stat) finds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes, holes included.
    pub size: u64,
    /// Its permission bits, such as `0o644`.
    pub mode: u32,
    /// When its content last changed. A guest can set this to any time.
    pub modified: SystemTime,
}

/// One name in a folder. A link is described itself, and not followed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DirEntry {
    /// The name, without its folder. A guest chose it, so escape it before showing it.
    pub name: OsString,
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes, holes included.
    pub size: u64,
    /// Its permission bits, such as `0o644`.
    pub mode: u32,
    /// When its content last changed. A guest can set this to any time.
    pub modified: SystemTime,
}

impl Metadata {
    pub(super) fn new(Facts { kind, size, mode, seconds, nanoseconds }: Facts) -> Self {
        let whole = Duration::from_secs(seconds.unsigned_abs());
        let second = if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
        let modified = second.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds.into())));
        Self { kind, size, mode: mode & 0o7777, modified: modified.unwrap_or(UNIX_EPOCH) }
    }
}

impl DirEntry {
    /// `None` if no folder could hold the name, which a caller may well join to a path.
    pub(super) fn new((name, facts): (OsString, Facts)) -> Option<Self> {
        let Metadata { kind, size, mode, modified } = Metadata::new(facts);
        (Path::new(&name).file_name() == Some(&name)).then_some(Self { name, kind, size, mode, modified })
    }
}

pub(super) fn stat(mut stream: impl Write, path: &Path) -> Result<(), Fault> {
    let found = Origin::GUEST.handle(path, OFlags::empty()).and_then(|handle| Ok(fstat(handle)?));
    send_reply(&mut stream, &facts(&found.map_err(|cause| Error::file("inspect", path, cause))?))
}

pub(super) fn list(mut stream: impl Write, path: &Path) -> Result<(), Fault> {
    let failed = |cause: Errno| Error::file("list", path, cause);
    let folder = Origin::GUEST.listing(path).map_err(|cause| Error::file("list", path, cause))?;
    let mut count = 0;
    for entry in Dir::read_from(&folder).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        count += 1;
        if count > MAX_LISTED {
            let why = format!("it has more than {MAX_LISTED} entries. Run a command such as find instead");
            return Err(Error::too_large(format!("cannot list {path:?}: {why}")).into());
        }
        match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => {}
            found => send_reply(&mut stream, &(name, facts(&found.map_err(failed)?)))?,
        }
    }
    Ok(stream.flush()?)
}

fn facts(stat: &Stat) -> Facts {
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Folder,
        FileType::Symlink => FileKind::Link,
        _ => FileKind::Other,
    };
    Facts {
        kind,
        size: stat.st_size.try_into().unwrap_or_default(),
        mode: stat.st_mode,
        seconds: stat.st_mtime,
        nanoseconds: stat.st_mtime_nsec.try_into().unwrap_or_default(),
    }
}
