//! Replacing a file in one step, inside the sandbox: the worker's end of `create_file`.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{OFlags, readlinkat};
use rustix::io::Errno;

use super::create;
use super::fingerprint::fingerprint;
use crate::Result;
use crate::fs::open::PathResolver;
use crate::fs::paths;
use crate::fs::stream::{BUFFER, TransferError, receive_bytes, send_reply};
use crate::fs::temp_file::TempFile;

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

/// A new version of the file at a path. Much can happen there before it is whole, so the path is looked
/// up again then.
pub(super) struct Upload<'a> {
    path: &'a Path,
    temp_file: TempFile,
    /// The mode of a file that replaces none.
    new_mode: u32,
}

impl<'a> Upload<'a> {
    pub fn begin(path: &'a Path) -> Result<Self> {
        let failed = create::failed("write", path);
        let (target, old) = look_up(path)?;
        let temp_file = TempFile::near(&target).map_err(&failed)?;
        let new_mode = temp_file.file.metadata().map_err(&failed)?.mode() & 0o777;
        let upload = Self { path, temp_file, new_mode };
        // Set now and not only at the end, because the temporary file may have a name that others can open.
        upload.set_mode(old.as_ref()).map_err(failed)?;
        Ok(upload)
    }

    pub fn file(&self) -> &File {
        &self.temp_file.file
    }

    /// Returns where the file went, and its state there.
    pub fn publish(mut self) -> Result<(PathBuf, Metadata)> {
        let failed = create::failed("write", self.path);
        let (target, old) = look_up(self.path)?;
        let (parent, name) = paths::split(&target)?;
        self.set_mode(old.as_ref()).map_err(&failed)?;
        old.iter().for_each(|old| self.temp_file.keep_owner(old));
        // The kernel's timestamp moves only once a tick. A finer one lets the fingerprint show a change made
        // right after this.
        let _ = self.file().set_modified(SystemTime::now());
        self.temp_file.publish(&create::folder(parent)?, name).map_err(&failed)?;
        Ok((target, self.file().metadata().map_err(failed)?))
    }

    fn set_mode(&self, old: Option<&Metadata>) -> io::Result<()> {
        let mode = old.map_or(self.new_mode, |old| old.mode() & 0o777);
        if self.file().metadata()?.mode() & 0o777 == mode {
            return Ok(());
        }
        self.file().set_permissions(Permissions::from_mode(mode))
    }
}

pub(super) fn receive(mut stream: &UnixStream, path: &Path) -> Result<(), TransferError> {
    let upload = Upload::begin(path)?;
    receive_chunks(stream, upload.file(), path, |_| Ok(()))?;
    let (target, file) = upload.publish()?;
    send_reply(&mut stream, &vec![fingerprint(&target, &file)])
}

/// Fills `file` with all that a `FileWriter` sends for `path`. `check` sees each length that the file is to reach.
pub(super) fn receive_chunks(
    mut stream: &UnixStream,
    file: &File,
    path: &Path,
    check: impl Fn(u64) -> Result<()>,
) -> Result<(), TransferError> {
    stream.write_all(&[0])?;
    let (mut chunks, mut total) = (BufReader::with_capacity(BUFFER, stream), 0_u64);
    loop {
        let mut length = [0; 8];
        chunks.read_exact(&mut length)?;
        let length @ 1.. = u64::from_le_bytes(length) else { return Ok(()) };
        total = total.saturating_add(length);
        check(total)?;
        receive_bytes(&mut chunks, file, length, create::failed("write", path))?;
    }
}

/// Where a path leads, and the mode of the file that is there.
fn look_up(path: &Path) -> Result<(PathBuf, Option<Metadata>)> {
    let failed = create::failed("write", path);
    let old = file_to_replace(path).map_err(&failed)?;
    let target = follow(path).map_err(failed)?;
    paths::check_file(&target)?;
    Ok((target, old))
}

/// Fails unless the guest could write the file that is there, if any.
fn file_to_replace(path: &Path) -> io::Result<Option<Metadata>> {
    match PathResolver::GUEST.regular(path, OFlags::WRONLY) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        opened => Ok(Some(opened?.1)),
    }
}

/// Where the links in the last name lead, which a rename would replace instead.
fn follow(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let link = match PathResolver::GUEST.handle(&path, OFlags::NOFOLLOW) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(path),
            handle => handle?,
        };
        if !link.metadata()?.is_symlink() {
            return Ok(path);
        }
        path.pop();
        path.push(OsStr::from_bytes(readlinkat(&link, "", Vec::new())?.as_bytes()));
    }
    Err(Errno::LOOP.into())
}
