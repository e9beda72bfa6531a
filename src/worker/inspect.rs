//! The worker's end of `stat` and `list_dir`.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat, fstat, statat};
use rustix::io::Errno;

use crate::Error;
use crate::fs::open::PathResolver;
use crate::fs::stream::{TransferError, send_reply};
use crate::wire::files::{FileKind, FileStat, MAX_LISTED};

pub(super) fn stat(mut stream: impl Write, path: &Path) -> Result<(), TransferError> {
    let found = PathResolver::GUEST.handle(path, OFlags::empty()).and_then(|handle| Ok(fstat(handle)?));
    send_reply(&mut stream, &file_stat(&found.map_err(|cause| Error::file("inspect", path, cause))?))
}

pub(super) fn list(mut stream: impl Write, path: &Path) -> Result<(), TransferError> {
    let failed = |cause: Errno| Error::file("list", path, cause);
    let folder = PathResolver::GUEST.listing(path).map_err(|cause| Error::file("list", path, cause))?;
    let mut count = 0;
    for entry in Dir::read_from(&folder).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        count += 1;
        if count > MAX_LISTED {
            let why = format!("it has more than {MAX_LISTED} entries");
            return Err(Error::too_large(format!("cannot list {path:?}: {why}"))
                .with_hint("Run a command such as find instead")
                .into());
        }
        match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => {}
            found => send_reply(&mut stream, &(name, file_stat(&found.map_err(failed)?)))?,
        }
    }
    Ok(stream.flush()?)
}

pub(super) fn file_stat(stat: &Stat) -> FileStat {
    let kind = match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Folder,
        FileType::Symlink => FileKind::Link,
        _ => FileKind::Other,
    };
    FileStat {
        kind,
        size: stat.st_size.try_into().unwrap_or_default(),
        mode: stat.st_mode,
        seconds: stat.st_mtime,
        nanoseconds: stat.st_mtime_nsec.try_into().unwrap_or_default(),
    }
}
