//! What `stat`, `list_dir` and `describe` return.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::fs::paths;
use crate::wire::files::{DescribedEntry, FileKind, FileStat};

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

/// One of the entries that `Sandbox::describe` finds. A guest chose all of its text.
#[doc(hidden)]
#[derive(Debug, Clone)]
pub struct Described {
    /// Relative to the path that was asked about, and empty for that itself.
    pub path: PathBuf,
    pub metadata: Metadata,
    pub owner: String,
    pub group: String,
    /// Where a link leads, and what is there. One that leads nowhere has its own text and no kind.
    pub link: Option<(PathBuf, Option<FileKind>)>,
}

impl Described {
    /// `None` if the path would lead out of the folder.
    pub(super) fn new(
        DescribedEntry { path, stat, owner, group, link }: DescribedEntry,
        is_top: bool,
    ) -> Option<Self> {
        let is_allowed = if is_top { path.is_empty() } else { paths::is_plain(path.as_ref()) };
        let link = link.map(|(target, kind)| (target.into(), kind));
        is_allowed.then(|| Self { path: path.into(), metadata: Metadata::new(stat), owner, group, link })
    }
}

impl Metadata {
    pub(super) fn new(FileStat { kind, size, mode, seconds, nanoseconds }: FileStat) -> Self {
        let whole = Duration::from_secs(seconds.unsigned_abs());
        let second = if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
        let modified = second.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds.into())));
        Self { kind, size, mode: mode & 0o7777, modified: modified.unwrap_or(UNIX_EPOCH) }
    }
}

impl DirEntry {
    /// `None` if no folder could hold the name, which a caller may well join to a path.
    pub(super) fn new((name, file_stat): (OsString, FileStat)) -> Option<Self> {
        let Metadata { kind, size, mode, modified } = Metadata::new(file_stat);
        (Path::new(&name).file_name() == Some(&name)).then_some(Self { name, kind, size, mode, modified })
    }
}
