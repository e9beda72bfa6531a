//! The worker's end of `create_file`.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{OFlags, readlinkat};
use rustix::io::Errno;

use super::draft::Draft;
use super::marks::mark;
use super::open::Origin;
use super::stream::{BUFFER, Fault, receive_bytes, send_reply};
use super::{names, place};

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

pub(super) fn receive(mut stream: &UnixStream, path: &Path) -> Result<(), Fault> {
    let failed = place::failed("write", path);
    let mode = mode_to_keep(path).map_err(&failed)?;
    let target = follow(path).map_err(&failed)?;
    names::check_file(&target)?;
    let (parent, name) = names::split(&target)?;
    let mut draft = Draft::near(&target).map_err(&failed)?;
    if let Some(mode) = mode {
        draft.file.set_permissions(mode).map_err(&failed)?;
    }
    stream.write_all(&[0])?;

    let mut chunks = BufReader::with_capacity(BUFFER, stream);
    loop {
        let mut length = [0; 8];
        chunks.read_exact(&mut length)?;
        match u64::from_le_bytes(length) {
            0 => break,
            length => receive_bytes(&mut chunks, &draft.file, length, &failed)?,
        }
    }
    // A finer stamp than the kernel's own, so that the mark shows a change made right after this.
    let _ = draft.file.set_modified(SystemTime::now());
    draft.publish(&place::folder(parent)?, name).map_err(&failed)?;
    send_reply(&mut stream, &mark(&target, &draft.file.metadata().map_err(&failed)?))
}

/// Fails unless the guest could write the file that is there, if any.
fn mode_to_keep(path: &Path) -> io::Result<Option<Permissions>> {
    match Origin::GUEST.regular(path, OFlags::WRONLY) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        opened => Ok(Some(Permissions::from_mode(opened?.1.mode() & 0o777))),
    }
}

/// Where the links in the last name lead, which a rename would replace instead.
fn follow(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        let link = match Origin::GUEST.handle(&path, OFlags::NOFOLLOW) {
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
