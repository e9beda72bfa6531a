//! Writing exported files on the host. Both the stream and the destination may be hostile.

use std::fs::{File, Permissions};
use std::io::{self, BufRead};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::error::Origin;
use crate::fs::host_paths::WritableMounts;
use crate::fs::open::{PathResolver, check_regular};
use crate::fs::stream::{TransferError, receive_bytes};
use crate::fs::temp_file::TempFile;
use crate::fs::{MAX_ENTRIES, paths, too_many};
use crate::wire::files::{EntryKind, StreamEntry, read_frame};
use crate::{Error, Result};

/// The caller gets every name back, so their sum is what an export costs in memory.
const MAX_NAME_BYTES: usize = 32 << 20;

fn open(destination: &Path, writable: &WritableMounts) -> Result<File> {
    let root =
        writable.real_path(destination).and_then(|real| PathResolver::REAL.make_folders(&real, &mut 0));
    root.map_err(|cause| Error::file("export to", destination, cause))
}

/// Only a real write tells: root passes every check of permissions.
pub(super) fn prepare(destination: &Path, writable: &WritableMounts) -> Result<()> {
    let root = open(destination, writable)?;
    TempFile::new(&root, false).map(drop).map_err(|cause| Error::file("export to", destination, cause))
}

/// Writes the stream's files beneath `destination`, and returns their names relative to it.
pub(super) fn receive(
    stream: &mut impl BufRead,
    destination: &Path,
    limit: u64,
    writable: &WritableMounts,
) -> Result<Vec<PathBuf>, TransferError> {
    receive_into(stream, &open(destination, writable)?, destination, limit)
}

/// As [`receive`], into a folder that is open. `destination` is its name in errors.
pub(super) fn receive_into(
    stream: &mut impl BufRead,
    root: &File,
    destination: &Path,
    limit: u64,
) -> Result<Vec<PathBuf>, TransferError> {
    let mut name_room = MAX_NAME_BYTES;
    let (mut written, mut folders, mut room) = (Vec::new(), 0, limit);
    while let Some(StreamEntry { path, kind }) = read_frame(stream)? {
        let path = PathBuf::from(path);
        let EntryKind::File { size, executable } = kind else {
            return Err(protocol_violation("something that is not a file"));
        };
        if !paths::is_plain(&path) {
            return Err(protocol_violation("a name that is not allowed"));
        }
        room = room.checked_sub(size).ok_or_else(|| protocol_violation("more than the disk limit"))?;
        if written.len() + folders >= MAX_ENTRIES {
            return Err(too_many().into());
        }
        name_room = name_room.checked_sub(path.as_os_str().len()).ok_or_else(|| {
            Error::too_large("the names of the files to export exceed 32 MiB")
                .with_hint("Pack the files into an archive")
        })?;
        let failed = |cause| Error::file("write", destination.join(&path), cause).with_origin(Origin::Export);
        let (parent, name) = paths::split(&path)?;
        let folder = PathResolver::beneath(root).make_folders(parent, &mut folders).map_err(failed)?;
        let old_mode = check_replaceable(&folder, name).map_err(failed)?;
        let mut temp_file = TempFile::new(&folder, executable).map_err(failed)?;
        old_mode.map_or(Ok(()), |mode| keep_private(&temp_file.file, mode)).map_err(failed)?;
        receive_bytes(stream, &temp_file.file, size, failed)?;
        temp_file.publish(&folder, name).map_err(failed)?;
        written.push(path);
    }
    Ok(written)
}

/// Keeps a link or a device of the user's from being replaced. The rename is safe without this.
/// Returns the mode of the file that is there.
fn check_replaceable(folder: &File, name: &Path) -> io::Result<Option<u32>> {
    let existing = match PathResolver::beneath(folder).handle(name, OFlags::empty()) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        existing => existing?.metadata()?,
    };
    check_regular(&existing).map(|()| Some(existing.mode()))
}

/// Shuts out the group and others if they could not read the file that this one replaces.
fn keep_private(file: &File, old_mode: u32) -> io::Result<()> {
    let shut: u32 = [0o070, 0o007].into_iter().filter(|class| old_mode & class & 0o444 == 0).sum();
    let mode = file.metadata()?.mode() & 0o777;
    if mode & shut == 0 { Ok(()) } else { file.set_permissions(Permissions::from_mode(mode & !shut)) }
}

fn protocol_violation(what: &str) -> TransferError {
    Error::internal("export the workspace", format_args!("the sandbox sent {what}")).into()
}

#[cfg(test)]
mod tests;
