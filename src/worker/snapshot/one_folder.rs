//! Any one folder as a plain tar archive: the worker's end of `read_archive` and `write_archive`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};

use super::budget::ArchiveBudget;
use super::pack::pack;
use super::tree::Tree;
use super::unpack::{check, unpack};
use crate::error::Origin;
use crate::fs::stream::{BUFFER, TransferError, send_reply};
use crate::fs::temp_file::TempFile;
use crate::fs::{archive_too_long, max_archive_length};
use crate::wire::files::Fingerprint;
use crate::worker::{create, upload};
use crate::{Error, ErrorCode};

pub(in crate::worker) fn send_folder(
    mut stream: &UnixStream,
    path: &Path,
    limit: u64,
) -> Result<(), TransferError> {
    let tree = Tree::folder(path);
    let root = tree.open()?;
    stream.write_all(&[0])?;
    let mut archive = BufWriter::with_capacity(BUFFER, stream);
    pack(&mut archive, (&tree, &root), &mut ArchiveBudget::new(limit), None)?;
    Ok(archive.flush()?)
}

/// The archive waits in a temporary file until all of it has come and has been checked. So one that is dropped
/// or malformed changes nothing, and a slow sender holds up no other call.
pub(in crate::worker) fn receive_folder(
    mut stream: &UnixStream,
    path: &Path,
    limit: u64,
) -> Result<(), TransferError> {
    let tree = Tree::folder(path);
    match tree.open() {
        Err(error) if error.code() != ErrorCode::NotFound => return Err(error.into()),
        _ => {}
    }
    let spool = TempFile::near(&path.join("archive")).map_err(create::failed("write", path))?;
    let fits =
        |length| if length > max_archive_length(limit) { Err(archive_too_long(limit)) } else { Ok(()) };
    upload::receive_chunks(stream, &spool.file, path, fits)?;

    let read =
        |is_last| BufReader::with_capacity(BUFFER, SpoolReader { file: &spool.file, offset: 0, is_last });
    check(&mut read(false), &tree, &mut ArchiveBudget::new(limit)).map_err(as_callers)?;
    let root = create::folder(path)?;
    unpack(&mut read(true), (&tree, &root), &mut ArchiveBudget::new(limit)).map_err(as_callers)?;
    drop(spool);
    send_reply(&mut stream, &Vec::<Fingerprint>::new())
}

struct SpoolReader<'a> {
    file: &'a File,
    offset: u64,
    /// The last reader frees what it has read, so that the disk need not hold the files twice.
    is_last: bool,
}

impl Read for SpoolReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        if self.is_last {
            // Not every file system can.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(self.file, flags, self.offset, count as u64);
        }
        self.offset += count as u64;
        Ok(count)
    }
}

/// The reader's errors speak of a stored snapshot, and this archive came with the request.
fn as_callers(error: Error) -> Error {
    match error.origin() {
        Some(Origin::SnapshotArchive) => {
            Error::request(format!("cannot unpack the archive: {}", error.cause())).with_hint(
                "Send a whole, uncompressed tar archive of files, folders and links, with relative names",
            )
        }
        _ => error,
    }
}
