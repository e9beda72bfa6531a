//! Giving a new file what a member holds, or passing over it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{AtFlags, Timespec, Timestamps, UTIME_OMIT, utimensat};

use super::member::{Member, MemberKind, SECOND, padding, stored};
use crate::fs::damaged;
use crate::fs::open::proc_fd_path;
use crate::fs::stream::{TransferError, receive_bytes};
use crate::{Error, Result};

/// Moves the content of a member that has just been read into an empty file.
pub(in crate::worker) fn fill(
    mut file: &File,
    size: u64,
    extents: &[Range<u64>],
    archive: &mut impl BufRead,
    failed: impl Fn(io::Error) -> Error,
) -> Result<()> {
    for extent in extents {
        if extent.start > 0 {
            file.seek(SeekFrom::Start(extent.start)).map_err(&failed)?;
        }
        receive_bytes(archive, file, extent.end - extent.start, &failed).map_err(|fault| match fault {
            TransferError::Local(error) => error,
            TransferError::Stream(cause) if cause.kind() == ErrorKind::UnexpectedEof => ends_in_file(),
            TransferError::Stream(cause) => damaged(cause),
        })?;
    }
    if stored(extents) < size {
        file.set_len(size).map_err(failed)?;
    }
    skip_padding(archive, stored(extents))
}

/// Passes over the content of a member that has just been read.
pub(in crate::worker) fn skip_content(archive: &mut impl Read, member: &Member) -> Result<()> {
    let MemberKind::File { extents, .. } = &member.kind else { return Ok(()) };
    let length = stored(extents);
    if io::copy(&mut archive.take(length), &mut io::sink()).map_err(damaged)? < length {
        return Err(ends_in_file());
    }
    skip_padding(archive, length)
}

/// Padding that is cut short is left for the next read to find, because a layer may end without it.
pub(super) fn skip_padding(archive: &mut impl Read, length: u64) -> Result<()> {
    io::copy(&mut archive.take(padding(length).len() as u64), &mut io::sink()).map(drop).map_err(damaged)
}

/// By handle, since a command may have made the name a link by now.
pub(in crate::worker) fn set_mode(handle: &File, mode: u32) -> io::Result<()> {
    fs::set_permissions(proc_fd_path(handle), Permissions::from_mode(mode & 0o7777))
}

/// `modified` is in nanoseconds of Unix time. A link is not followed.
pub(in crate::worker) fn set_time(folder: &File, name: &Path, modified: i128) -> io::Result<()> {
    let part = |part: i128| i64::try_from(part).map_err(io::Error::other);
    let (seconds, rest) = (modified.div_euclid(SECOND), modified.rem_euclid(SECOND));
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: part(seconds)?, tv_nsec: part(rest)? },
    };
    Ok(utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn ends_in_file() -> Error {
    damaged("it ends in the middle of a file")
}
