//! Putting one file, folder or link in place, inside the sandbox and as the guest would.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufRead, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use rustix::fs::{AtFlags, FallocateFlags, OFlags, fallocate, renameat, symlinkat, unlinkat};
use rustix::io::Errno;

use super::upload::Upload;
use crate::fs::open::{PathResolver, is_executable};
use crate::fs::stream::{TransferError, receive_bytes};
use crate::fs::{over_disk_limit, paths};
use crate::wire::files::FileId;
use crate::{Error, ErrorCode, Result};

pub(super) fn folder(path: &Path) -> Result<File> {
    PathResolver::GUEST.make_folders(path, &mut 0).map_err(failed("make the folder", path))
}

/// As [`folder`], but tells a name that is taken from a parent that is no folder.
pub(super) fn new_folder(path: &Path) -> Result<()> {
    folder(path).map(drop).map_err(|error| match error.code() {
        ErrorCode::NotAFolder | ErrorCode::NotFound
            if PathResolver::GUEST.handle(path.components().as_path(), OFlags::NOFOLLOW).is_ok() =>
        {
            Error::file("make the folder", path, Errno::EXIST)
        }
        _ => error,
    })
}

/// Moves a link itself, and not its target.
pub(super) fn rename(from: &Path, to: &Path) -> Result<()> {
    let ((old_parent, old_name), (parent, name)) = (paths::split(from)?, paths::split(to)?);
    // First, so that no folder is made for what is missing.
    PathResolver::GUEST.handle(from, OFlags::NOFOLLOW).map_err(failed("move", from))?;
    let old_parent =
        PathResolver::GUEST.handle(old_parent, OFlags::DIRECTORY).map_err(failed("move", from))?;
    renameat(old_parent, old_name, folder(parent)?, name).map_err(|cause| match cause {
        Errno::XDEV => {
            Error::request(format!("cannot move {from:?} to {to:?}: they are on different mounts"))
                .with_hint("Run mv, which copies")
        }
        _ => failed(&format!("move {from:?} to"), to)(cause.into()),
    })
}

/// Replaces a file or link of the same name.
pub(super) fn link(path: &Path, target: &OsStr) -> Result<()> {
    let (parent, name) = paths::split(path)?;
    let parent = folder(parent)?;
    let made = match unlinkat(&parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => symlinkat(target, &parent, name),
        Err(cause) => Err(cause),
    };
    made.map_err(io::Error::from).map_err(failed("make the link", path))
}

/// Writes `size` bytes of `content` to a file. One that exists keeps its mode and its other names. It is
/// written in place, unless it is `protected`.
pub(super) fn file(
    path: &Path,
    size: u64,
    executable: bool,
    content: &mut impl BufRead,
    protected: &[FileId],
) -> Result<Metadata, TransferError> {
    let failed = failed("write", path);
    let (parent, name) = paths::split(path)?;
    let parent = folder(parent)?;
    let origin = PathResolver::GUEST.at(&parent);
    let file = match origin.create(name, executable) {
        Ok(file) => {
            let filled = reserve(&file, size).map_err(|cause| failed(cause).into());
            filled.and_then(|()| receive_bytes(content, &file, size, &failed)).inspect_err(|_| {
                // The first error is the one to report.
                let _ = unlinkat(&parent, name, AtFlags::empty());
            })?;
            file
        }
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
            let (file, old) = origin.regular(name, OFlags::WRONLY | OFlags::CREATE).map_err(&failed)?;
            let is_protected = protected.contains(&(old.dev(), old.ino()));
            if is_protected && old.nlink() > 1 {
                let why = "it has other hard links, and is being streamed";
                return Err(Error::request(format!("cannot write {path:?}: {why}"))
                    .with_hint("Finish or drop its reader first")
                    .into());
            }
            if is_protected {
                let upload = Upload::begin(path)?;
                receive_bytes(content, upload.file(), size, &failed)?;
                set_executable(&file, &old, executable).map_err(&failed)?;
                return Ok(upload.publish()?.1);
            }
            reserve(&file, size).and_then(|()| set_executable(&file, &old, executable)).map_err(&failed)?;
            receive_bytes(content, &file, size, &failed)?;
            // Emptying it first would give up the room, and the host may be reading this very file.
            file.set_len(size).map_err(&failed)?;
            file
        }
        Err(cause) => return Err(failed(cause).into()),
    };
    // The kernel's timestamp may move only once a tick, which would hide a change made right after this.
    // Only a file's owner may set a finer one, so a failure is ignored.
    let _ = file.set_modified(SystemTime::now());
    Ok(file.metadata().map_err(failed)?)
}

fn set_executable(file: &File, metadata: &Metadata, executable: bool) -> io::Result<()> {
    if executable && !is_executable(metadata) {
        file.set_permissions(Permissions::from_mode(metadata.mode() & 0o777 | 0o111))?;
    }
    Ok(())
}

/// Fails only for lack of room: not every file system can reserve it.
fn reserve(file: &File, size: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, 0, size) {
        Err(cause @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(cause.into()),
        _ => Ok(()),
    }
}

pub(super) fn failed(verb: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        ErrorKind::StorageFull => {
            over_disk_limit(format!("cannot {verb} {path:?}: the disk has no room for it"))
        }
        _ => Error::file(verb, path, cause),
    }
}
