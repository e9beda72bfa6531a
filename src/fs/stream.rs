//! Moving a file's bytes over the stream, and telling the stream's failures from the file's.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use serde::Serialize;

use super::open::is_executable;
use crate::Error;
use crate::wire::files::{EntryKind, StreamEntry, frame};

pub(crate) const BUFFER: usize = 64 << 10;

#[derive(Debug)]
pub(crate) enum TransferError {
    /// This end failed, for this reason.
    Local(Error),
    /// The stream broke. The cause is most likely an error at the other end.
    Stream(io::Error),
}

impl From<Error> for TransferError {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl From<io::Error> for TransferError {
    fn from(cause: io::Error) -> Self {
        Self::Stream(cause)
    }
}

impl From<TransferError> for Error {
    fn from(fault: TransferError) -> Self {
        match fault {
            TransferError::Local(error) => error,
            TransferError::Stream(cause) => Self::internal("move files to or from the sandbox", cause),
        }
    }
}

pub(crate) fn send_entry(stream: &mut impl Write, path: &Path, kind: EntryKind) -> io::Result<()> {
    stream.write_all(&frame(Some(&StreamEntry { path: path.into(), kind }))?)
}

pub(crate) fn send_reply(stream: &mut impl Write, reply: &impl Serialize) -> Result<(), TransferError> {
    Ok(stream.write_all(&postcard::to_stdvec(reply).map_err(io::Error::other)?)?)
}

/// Sends the file that was opened at `source` as an entry named `path`.
pub(crate) fn send_file(
    stream: &mut impl Write,
    path: &Path,
    source: &Path,
    (file, metadata): (File, Metadata),
) -> Result<(), TransferError> {
    let size = metadata.len();
    send_entry(stream, path, EntryKind::File { size, executable: is_executable(&metadata) })?;
    send_exactly(stream, source, file, size)
}

pub(crate) fn send_exactly(
    stream: &mut impl Write,
    source: &Path,
    file: File,
    size: u64,
) -> Result<(), TransferError> {
    if send_bytes(stream, source, file, size)? < size {
        return Err(shrank(source).into());
    }
    Ok(())
}

pub(crate) fn shrank(source: &Path) -> Error {
    Error::request(format!("{source:?} shrank while it was being copied")).with_hint("Try again")
}

/// Sends up to `limit` bytes of a file, and says how many there were.
pub(crate) fn send_bytes(
    stream: &mut impl Write,
    source: &Path,
    file: File,
    limit: u64,
) -> Result<u64, TransferError> {
    let mut file = io::BufReader::with_capacity(BUFFER, file.take(limit));
    loop {
        let chunk = file.fill_buf().map_err(|cause| Error::file("read", source, cause))?;
        let length = chunk.len();
        if length == 0 {
            return Ok(limit - file.get_ref().limit());
        }
        stream.write_all(chunk)?;
        file.consume(length);
    }
}

/// Moves exactly `size` bytes from the stream into a file.
pub(crate) fn receive_bytes(
    stream: &mut impl BufRead,
    mut file: &File,
    size: u64,
    failed: impl Fn(io::Error) -> Error,
) -> Result<(), TransferError> {
    let mut stream = stream.take(size);
    while stream.limit() > 0 {
        let chunk = match stream.fill_buf() {
            Ok([]) => return Err(TransferError::Stream(io::ErrorKind::UnexpectedEof.into())),
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
            chunk => chunk?,
        };
        let length = chunk.len();
        file.write_all(chunk).map_err(&failed)?;
        stream.consume(length);
    }
    Ok(())
}
