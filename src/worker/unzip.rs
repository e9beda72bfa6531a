//! Unpacks a zip archive, inside the sandbox.

use std::fmt::Display;
use std::io::{BufReader, Cursor, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use zip::ZipArchive;

use super::create;
use crate::error::excerpt;
use crate::fs::stream::{BUFFER, TransferError};
use crate::fs::{over_disk_limit, paths};
use crate::{Error, Result};

const MAX_ENTRIES: usize = 10_000;

type Archive = ZipArchive<Cursor<Vec<u8>>>;

pub(super) fn serve(
    mut stream: &UnixStream,
    folder: &Path,
    length: usize,
    limit: u64,
) -> Result<(), TransferError> {
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes)?;
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(malformed)?;
    for (index, name) in checked_names(&mut archive, length as u64, limit)?.into_iter().enumerate() {
        let (entry, path) = (archive.by_index(index).map_err(malformed)?, folder.join(&name));
        if paths::is_folder_path(&name) {
            create::folder(&path)?;
            continue;
        }
        let (size, is_executable) = (entry.size(), entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0));
        let mut content = BufReader::with_capacity(BUFFER, entry);
        match create::file(&path, size, is_executable, &mut content, &[]) {
            Err(TransferError::Stream(cause)) => return Err(malformed(cause).into()),
            written => written?,
        };
        // The checksum is compared at the end of the entry.
        if content.read(&mut [0]).map_err(malformed)? != 0 {
            return Err(malformed(format_args!("{name:?} is longer than its header says")).into());
        }
    }
    Ok(())
}

/// Nothing is written unless all of the archive's headers are good.
fn checked_names(archive: &mut Archive, length: u64, limit: u64) -> Result<Vec<PathBuf>> {
    if archive.len() > MAX_ENTRIES {
        return Err(Error::too_large(format!("the zip archive has more than {MAX_ENTRIES} entries")));
    }
    let (mut room, mut unread, count) = (limit, length, archive.len());
    let check = |index| {
        let entry = archive.by_index_raw(index).map_err(malformed)?;
        // Some tools on Windows write backslashes.
        let name = PathBuf::from(entry.name().map_err(malformed)?.replace('\\', "/"));
        paths::check_relative(&name).map_err(|error| error.within("cannot unpack the zip archive"))?;
        if entry.is_symlink() {
            return Err(malformed(format_args!("{name:?} is a link")));
        }
        // Otherwise one long stream could be inflated once for each entry.
        unread =
            unread.checked_sub(entry.compressed_size()).ok_or_else(|| malformed("its entries overlap"))?;
        room = room.checked_sub(entry.size()).ok_or_else(|| {
            over_disk_limit(format!("the zip archive's files exceed the disk limit of {limit} bytes"))
        })?;
        Ok(name)
    };
    (0..count).map(check).collect()
}

fn malformed(cause: impl Display) -> Error {
    Error::request(format!("cannot unpack the zip archive: {}", excerpt(&cause.to_string())))
        .with_hint("Send a whole one, with only files and folders, deflated and not encrypted")
}
