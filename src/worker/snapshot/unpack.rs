//! Filling a new sandbox's workspace from an archive that may be hostile. No command has run yet.
//!
//! No link is followed, no mount is entered and nothing that exists is replaced.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, chmodat, linkat, mkdirat, mknodat,
    symlinkat, utimensat,
};
use rustix::io::Errno;

use super::budget::ArchiveBudget;
use super::folders::Folders;
use super::member::{Member, MemberKind, SECOND, skip_padding, stored};
use crate::error::Context;
use crate::fs::damaged;
use crate::fs::open::PathResolver;
use crate::fs::stream::{BUFFER, TransferError, receive_bytes};
use crate::fs::{over_disk_limit, paths};
use crate::wire::WORKSPACE;
use crate::{Error, Result};

/// 8 MiB: the most memory that an archive can ask the decoder for.
const MAX_WINDOW_LOG: u32 = 23;
/// The most that may follow the end of the members.
const MAX_TAIL: u64 = 64 << 10;

pub(in crate::worker) fn unpack(stream: impl Read, limit: u64) -> Result<(), TransferError> {
    let mut decoder = zstd::Decoder::new(stream)?;
    decoder.window_log_max(MAX_WINDOW_LOG)?;
    let mut archive = BufReader::with_capacity(BUFFER, decoder);
    let root =
        PathResolver::GUEST.handle(WORKSPACE.as_ref(), OFlags::DIRECTORY).doing("open the workspace")?;
    let root = PathResolver::beneath(&root).on_one_mount();
    let (mut budget, mut folders) = (ArchiveBudget::new(limit), Folders::default());
    while let Some(member) = Member::read(&mut archive, &mut budget)? {
        let (folder, name) = place_of(root, &member.path)?;
        create(root, &folder, &name, &member, &mut archive)?;
        match member.kind {
            MemberKind::Folder => folders.push(&member),
            _ => finish(&folder, &name, &member).map_err(failed(&member.path))?,
        }
    }
    // Only at its end does the decoder compare its own checksum.
    if io::copy(&mut archive.take(MAX_TAIL), &mut io::sink()).map_err(damaged)? == MAX_TAIL {
        return Err(damaged("it goes on after its last member").into());
    }
    // Folders come last and from the inside out, as filling one needs its rights and changes its time.
    while let Some(member) = folders.pop() {
        let (folder, name) = place_of(root, &member.path)?;
        finish(&folder, &name, &member).map_err(failed(&member.path))?;
    }
    Ok(())
}

/// The folder that holds `path`, and the last name.
fn place_of(root: PathResolver<'_>, path: &Path) -> Result<(File, PathBuf)> {
    let normal: PathBuf = path.components().collect();
    if !paths::is_plain(&normal) {
        return Err(damaged(format_args!("it holds the name {path:?}, which is not allowed")));
    }
    let (parent, name) = paths::split(&normal)?;
    let parent = if parent.as_os_str().is_empty() { Path::new(".") } else { parent };
    Ok((root.handle(parent, OFlags::DIRECTORY).map_err(failed(path))?, name.into()))
}

fn create(
    root: PathResolver<'_>,
    folder: &File,
    name: &Path,
    member: &Member,
    archive: &mut impl BufRead,
) -> Result<()> {
    let failed = failed(&member.path);
    let made = match &member.kind {
        MemberKind::File { size, extents } => {
            let file = root.at(folder).create(name, false).map_err(&failed)?;
            fill(&file, *size, extents, archive, &failed)?;
            return file.set_permissions(Permissions::from_mode(member.mode)).map_err(failed);
        }
        MemberKind::Folder => match mkdirat(folder, name, Mode::RWXU) {
            // The folders that lead to a mount are there from the start.
            Err(Errno::EXIST) => {
                return root.at(folder).handle(name, OFlags::DIRECTORY).map(drop).map_err(failed);
            }
            made => made,
        },
        MemberKind::Symlink(target) => symlinkat(target, folder, name),
        MemberKind::HardLink(first) => {
            let (first_folder, first_name) = place_of(root, first)?;
            linkat(first_folder, first_name, folder, name, AtFlags::empty())
        }
        MemberKind::Fifo => mknodat(folder, name, FileType::Fifo, Mode::empty(), 0),
    };
    made.map_err(|cause| failed(cause.into()))
}

fn fill(
    mut file: &File,
    size: u64,
    extents: &[Range<u64>],
    archive: &mut impl BufRead,
    failed: impl Fn(io::Error) -> Error,
) -> Result<()> {
    for extent in extents {
        file.seek(SeekFrom::Start(extent.start)).map_err(&failed)?;
        receive_bytes(archive, file, extent.end - extent.start, &failed).map_err(|fault| match fault {
            TransferError::Local(error) => error,
            TransferError::Stream(cause) => damaged(cause),
        })?;
    }
    file.set_len(size).map_err(failed)?;
    skip_padding(archive, stored(extents))
}

/// Sets the time, and the mode of what has none yet.
fn finish(folder: &File, name: &Path, member: &Member) -> io::Result<()> {
    match member.kind {
        MemberKind::HardLink(_) => return Ok(()),
        MemberKind::Folder | MemberKind::Fifo => {
            chmodat(folder, name, Mode::from_raw_mode(member.mode), AtFlags::empty())?
        }
        MemberKind::File { .. } | MemberKind::Symlink(_) => {}
    }
    let part = |part: i128| i64::try_from(part).map_err(io::Error::other);
    let (seconds, rest) = (member.modified.div_euclid(SECOND), member.modified.rem_euclid(SECOND));
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: part(seconds)?, tv_nsec: part(rest)? },
    };
    Ok(utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        ErrorKind::StorageFull => over_disk_limit(format!("the disk has no room for {path:?}")),
        ErrorKind::OutOfMemory => Error::internal("unpack the archive", cause),
        ErrorKind::CrossesDevices => Error::request(format!("the policy has a mount in the way of {path:?}"))
            .with_hint("Mount it elsewhere"),
        ErrorKind::AlreadyExists => {
            Error::request(format!("{path:?} is in it twice, or the policy has a mount in its way"))
                .with_hint("Mount that elsewhere")
        }
        _ => damaged(format_args!("{path:?} cannot be made: {cause}")),
    }
}
