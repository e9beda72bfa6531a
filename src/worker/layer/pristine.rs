//! Asking a worker in a pristine sandbox what a folder held before the guest changed it.
//!
//! Each request is a path, and each answer a [`Listing`] or an error. A guest may have taken over the worker that asks, but
//! the pristine sandbox holds only what the guest's own began with.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{FileType, OFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::resolve::{open_folder, resolver};
use crate::fs::open::proc_fd_path;
use crate::fs::stream::TransferError;
use crate::wire::decode;
use crate::worker::archive::{modified_at, set_mode};
use crate::worker::fingerprint::changed_at;
use crate::{Error, Result};

/// Room for a folder of a million entries.
const MAX_MESSAGE: u64 = 128 << 20;

/// A folder's entries by name. `None` is a mount.
pub(super) type Listing = BTreeMap<OsString, Option<Stamp>>;

/// What tells whether an entry has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub inode: u64,
    pub changed: i128,
    pub modified: i128,
    /// The mode with the kind, the uid and the gid.
    pub access: [u32; 3],
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            changed: changed_at(metadata),
            modified: modified_at(metadata),
            access: [metadata.mode(), metadata.uid(), metadata.gid()],
        }
    }

    pub fn is_folder(&self) -> bool {
        FileType::from_raw_mode(self.access[0]).is_dir()
    }
}

/// The other worker's end of [`answer_listings`].
pub(super) struct Pristine(pub UnixStream);

impl Pristine {
    pub fn list(&self, folder: &Path) -> Result<Listing, TransferError> {
        send(&self.0, &folder.as_os_str())?;
        Ok(receive::<Result<Listing>>(&self.0)?.ok_or(io::Error::from(ErrorKind::UnexpectedEof))??)
    }
}

/// Lists folders beneath `root` until the stream ends. Each is asked for after its parent, and the other worker
/// reports any failure.
pub(in crate::worker) fn answer_listings(stream: &UnixStream, root: &File) {
    while let Ok(Some(path)) = receive::<OsString>(stream) {
        let listed = open_folder(root, path.as_ref()).and_then(|folder| match list(&folder) {
            // Nothing else uses this sandbox, so the mode can stay.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                set_mode(&folder, 0o700).and_then(|()| list(&folder))
            }
            listed => listed,
        });
        if send(stream, &listed.map_err(|cause| Error::file("list", Path::new("/").join(path), cause)))
            .is_err()
        {
            return;
        }
    }
}

/// Sockets are left out, as they are from an archive.
pub(super) fn list(folder: &File) -> io::Result<Listing> {
    let mut listing = Listing::new();
    for entry in fs::read_dir(proc_fd_path(folder))? {
        let name = entry?.file_name();
        let stamp = match resolver(folder).handle(name.as_ref(), OFlags::NOFOLLOW) {
            Err(cause) if cause.kind() == ErrorKind::CrossesDevices => None,
            handle => Some(Stamp::of(&handle?.metadata()?)),
        };
        if stamp.is_none_or(|stamp| !FileType::from_raw_mode(stamp.access[0]).is_socket()) {
            listing.insert(name, stamp);
        }
    }
    Ok(listing)
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    stream.write_all(&[&(bytes.len() as u64).to_le_bytes(), bytes.as_slice()].concat())
}

/// `None` at the stream's end.
fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> io::Result<Option<T>> {
    let (mut length, mut bytes) = ([0; 8], Vec::new());
    match stream.read_exact(&mut length) {
        Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => return Ok(None),
        read => read?,
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_MESSAGE {
        return Err(io::Error::other(format!("a folder's list of entries is over {MAX_MESSAGE} bytes")));
    }
    stream.take(length).read_to_end(&mut bytes)?;
    decode(&bytes).map(Some)
}
