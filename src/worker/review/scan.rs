//! Reporting what a guest wrote in its reviewed folders. Commands are paused.
//!
//! The overlay's upper folder says which names the guest touched, and the merged view says what they are now. So this
//! never interprets a whiteout or an opaque folder, whose attributes no worker could read under root.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::host::{failed, names, resolver, shown, status};
use crate::Error;
use crate::fs::open::{PathResolver, proc_fd_path};
use crate::fs::stream::{BUFFER, TransferError};
use crate::fs::{chunks, paths};
use crate::wire::files::frame_of;
use crate::wire::review::UPPERS;
use crate::worker::archive::{Unlocked, link_target, modified_at};

/// One frame of the report. A folder's contents follow it, up to an empty frame.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub name: OsString,
    pub found: Found,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Found {
    /// If it `is_merged` with the host's folder, only the names that the guest touched follow.
    Folder {
        mode: u32,
        is_merged: bool,
    },
    /// Its chunks follow, unless a file of the same `group` of hard links came earlier.
    File {
        mode: u32,
        size: u64,
        modified: i128,
        group: Option<usize>,
    },
    Link(OsString),
    Fifo {
        mode: u32,
    },
    /// A socket or a device.
    Special,
    Nothing,
    Mount,
}

pub(super) fn send(stream: &UnixStream, places: &[OsString]) -> Result<(), TransferError> {
    let mut scan = Scan { out: BufWriter::with_capacity(BUFFER, stream), groups: HashMap::new() };
    for (number, place) in places.iter().enumerate() {
        let path = &Path::new("").join(number.to_string());
        let open = |at: &Path| PathResolver::REAL.handle(at, OFlags::DIRECTORY).map_err(failed("open", path));
        let root = open(place.as_ref())?;
        if !root.metadata().is_ok_and(|it| it.nlink() == 1) {
            return Err(Error::request(format!("a command has moved {place:?}"))
                .with_hint("Move it back")
                .into());
        }
        scan.add(path, &root, Some(open(&Path::new(UPPERS).join(path))?))?;
    }
    Ok(scan.out.flush()?)
}

struct Scan<'a> {
    out: BufWriter<&'a UnixStream>,
    /// By device and inode.
    groups: HashMap<(u64, u64), usize>,
}

impl Scan<'_> {
    fn report(&mut self, path: &Path, found: Found) -> Result<(), TransferError> {
        let name = path.file_name().unwrap_or_default().into();
        Ok(self.out.write_all(&frame_of(Some(&Report { name, found }))?)?)
    }

    fn add(&mut self, path: &Path, handle: &File, upper: Option<File>) -> Result<(), TransferError> {
        let metadata = handle.metadata().map_err(failed("inspect", path))?;
        let found = match metadata.file_type() {
            kind if kind.is_dir() => return self.add_folder(path, handle, &metadata, upper),
            kind if kind.is_file() => return self.add_file(path, handle, &metadata, upper),
            kind if kind.is_symlink() => {
                Found::Link(link_target(handle).map_err(failed("read", path))?.into())
            }
            kind if kind.is_fifo() => Found::Fifo { mode: metadata.mode() & 0o7777 },
            _ => Found::Special,
        };
        self.report(path, found)
    }

    /// The limit on a path's depth bounds this recursion.
    fn add_folder(
        &mut self,
        path: &Path,
        folder: &File,
        metadata: &Metadata,
        upper: Option<File>,
    ) -> Result<(), TransferError> {
        // An overlay gives a folder that is in both layers one link.
        let is_merged = upper.is_some() && metadata.nlink() == 1;
        self.report(path, Found::Folder { mode: metadata.mode() & 0o1777, is_merged })?;
        let _unlocked = unlock(folder, metadata, 0o500);
        let listed = names(upper.as_ref().filter(|_| is_merged).unwrap_or(folder));
        self.add_contents(path, folder, listed.map_err(failed("list", path))?, upper.as_ref())?;
        Ok(self.out.write_all(&frame_of(None::<&Report>)?)?)
    }

    fn add_contents(
        &mut self,
        path: &Path,
        folder: &File,
        names: BTreeSet<OsString>,
        upper: Option<&File>,
    ) -> Result<(), TransferError> {
        for name in names.iter().map(Path::new) {
            let path = &path.join(name);
            paths::check_limits(shown(path))?;
            match resolver(folder).handle(name, OFlags::NOFOLLOW) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => self.report(path, Found::Nothing)?,
                Err(cause) if cause.kind() == ErrorKind::CrossesDevices => self.report(path, Found::Mount)?,
                handle => {
                    let upper = upper.and_then(|upper| resolver(upper).handle(name, OFlags::NOFOLLOW).ok());
                    self.add(path, &handle.map_err(failed("inspect", path))?, upper)?;
                }
            }
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        path: &Path,
        handle: &File,
        metadata: &Metadata,
        upper: Option<File>,
    ) -> Result<(), TransferError> {
        let (size, next) = (metadata.len(), self.groups.len());
        // Without root, the overlay shows a new name of a copied file with another inode than the old name's.
        let real = upper.and_then(|upper| upper.metadata().ok()).unwrap_or_else(|| metadata.clone());
        let key = (real.nlink() > 1).then(|| (real.dev(), real.ino()));
        let group = key.map(|key| *self.groups.entry(key).or_insert(next));
        let (mode, modified) = (metadata.mode() & 0o7777, modified_at(metadata));
        self.report(path, Found::File { mode, size, modified, group })?;
        if group.is_some_and(|group| group < next) {
            return Ok(());
        }
        let _unlocked = unlock(handle, metadata, 0o400);
        let file = File::open(proc_fd_path(handle)).map_err(failed("read", path))?;
        chunks::of_file((&file, size), shown(path), |offset, bytes| {
            Ok(self.out.write_all(&chunks::encode(offset, bytes))?)
        })?;
        Ok(self.out.write_all(&chunks::END)?)
    }
}

/// If the mode cannot be changed, the read that follows says so.
fn unlock<'a>(handle: &'a File, metadata: &Metadata, rights: u32) -> Option<Unlocked<'a>> {
    Unlocked::new(handle, metadata, rights).ok().flatten()
}

/// A hash that changes with anything in the upper folders, but for a write through a mapping. `None` if some of them
/// cannot be read as they are.
pub(super) fn stamp(folders: usize) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    for number in 0..folders {
        let upper = PathResolver::REAL.listing(&Path::new(UPPERS).join(number.to_string())).ok()?;
        add_stamps(&upper, ".".as_ref(), 0, &mut hasher)?;
    }
    Some(hasher.finish())
}

fn add_stamps(parent: &File, name: &Path, depth: usize, hasher: &mut DefaultHasher) -> Option<()> {
    let found = status(parent, name).ok().filter(|_| depth <= paths::MAX_DEPTH)?;
    let changed = (found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec);
    (depth, name, found.stx_ino, found.stx_mode, found.stx_size, changed).hash(hasher);
    if super::host::kind(&found).is_dir() {
        let folder = resolver(parent).listing(name).ok()?;
        names(&folder)
            .ok()?
            .iter()
            .try_for_each(|name| add_stamps(&folder, name.as_ref(), depth + 1, hasher))?;
    }
    Some(())
}
