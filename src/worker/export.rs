//! Sending out the regular files that commands have made or changed.

use std::collections::HashSet;
use std::fs::Metadata;
use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::fingerprint::{changed_at, fingerprint};
use crate::Error;
use crate::fs::open::PathResolver;
use crate::fs::over_disk_limit;
use crate::fs::stream::{BUFFER, TransferError, send_file};
use crate::fs::walk::{Mounts, Walk};
use crate::wire::files::{Fingerprint, frame};

/// Sends all that it can before it reports a failure, so that one bad file does not cost the rest.
///
/// `roots` are folders, each with the name that it has in the stream.
pub(super) fn send(
    stream: &UnixStream,
    roots: &[(&Path, &Path)],
    seeded: Vec<Fingerprint>,
    since: Option<i128>,
    limit: u64,
) -> Result<(), TransferError> {
    let seeded = HashSet::<_>::from_iter(seeded);
    let is_new = |path: &Path, file: &Metadata| {
        file.is_file()
            && since.is_none_or(|since| changed_at(file) >= since)
            && !seeded.contains(&fingerprint(path, file))
    };
    let mut stream = BufWriter::with_capacity(BUFFER, stream);
    let (mut room, mut outcome) = (limit, Ok(()));
    for (root, name) in roots {
        for found in Walk::new(PathResolver::GUEST, root, Mounts::Skip)? {
            let opened = found.and_then(|found| {
                let source = root.join(&found.path);
                if !is_new(&source, &found.metadata) {
                    return Ok(None);
                }
                let (file, metadata) = match found.open() {
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
                    opened => opened.map_err(|cause| Error::file("export", &source, cause))?,
                };
                room = room.checked_sub(metadata.len()).ok_or_else(|| over_limit(&source, limit))?;
                Ok(Some((name.join(found.path), source, (file, metadata))))
            });
            match opened {
                Ok(Some((path, source, file))) => send_file(&mut stream, &path, &source, file)?,
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
    }
    stream.write_all(&frame(None)?)?;
    stream.flush()?;
    Ok(outcome?)
}

fn over_limit(path: &Path, limit: u64) -> Error {
    over_disk_limit(format!(
        "cannot export {path:?}: with it the files exceed the disk limit of {limit} bytes, \
         as holes and hard links count in full"
    ))
}
