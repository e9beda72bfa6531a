//! Reading the files that go into an archive.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{SeekFrom, readlinkat, seek};
use rustix::io::Errno;

use super::content::set_mode;
use super::member::{BLOCK, SECOND, padding, stored};
use super::read::Budget;
use crate::fs::stream::TransferError;
use crate::{Error, Result};

/// In nanoseconds of Unix time.
pub(in crate::worker) fn modified_at(metadata: &Metadata) -> i128 {
    i128::from(metadata.mtime()) * SECOND + i128::from(metadata.mtime_nsec())
}

/// `handle` is that of a symbolic link itself.
pub(in crate::worker) fn link_target(handle: &File) -> io::Result<PathBuf> {
    Ok(OsStr::from_bytes(readlinkat(handle, "", Vec::new())?.as_bytes()).into())
}

/// The parts of a file that are not holes. All but the last are whole blocks, as tar expects.
pub(in crate::worker) fn extents_of(
    (file, metadata): (&File, &Metadata),
    budget: &mut impl Budget,
    unreadable: impl Fn(io::Error) -> Error,
) -> Result<Vec<Range<u64>>> {
    let size = metadata.len();
    let is_dense = metadata.blocks().saturating_mul(BLOCK) >= size;
    let next_data = |from| {
        let start = seek(file, SeekFrom::Data(from))?;
        Ok(start..seek(file, SeekFrom::Hole(start))?)
    };
    let (mut extents, mut reached) = (Vec::new(), 0);
    while reached < size {
        let data = match if is_dense { Ok(0..size) } else { next_data(reached) } {
            Ok(data) if data.start < size => data,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(cause) => return Err(unreadable(cause.into())),
        };
        let start = reached.max(data.start - data.start % BLOCK);
        reached = data.end.clamp(start + 1, size).next_multiple_of(BLOCK).min(size);
        budget.spend_extent(reached - start)?;
        extents.push(start..reached);
    }
    Ok(extents)
}

/// Writes a member's content. A file that has shrunk is padded with zeros, unless `on_shrink` fails.
pub(in crate::worker) fn write_content(
    archive: &mut impl Write,
    (file, extents): (&File, &[Range<u64>]),
    buffer: &mut [u8],
    unreadable: impl Fn(io::Error) -> Error,
    on_shrink: impl Fn() -> Result<()>,
) -> Result<(), TransferError> {
    for &Range { mut start, end } in extents {
        while start < end {
            let length = usize::try_from(end - start).unwrap_or(usize::MAX).min(buffer.len());
            let chunk = &mut buffer[..length];
            let mut count = file.read_at(chunk, start).map_err(&unreadable)?;
            if count == 0 {
                on_shrink()?;
                // The header has promised its old length.
                chunk.fill(0);
                count = chunk.len();
            }
            archive.write_all(&chunk[..count])?;
            start += count as u64;
        }
    }
    Ok(archive.write_all(&padding(stored(extents)))?)
}

/// Puts a mode back, unless another has been set meanwhile.
pub(in crate::worker) struct Unlocked<'a> {
    handle: &'a File,
    before: u32,
    during: u32,
}

impl<'a> Unlocked<'a> {
    /// A worker has only the guest's rights, so it reads a locked file as the guest would have to.
    pub fn new(handle: &'a File, metadata: &Metadata, rights: u32) -> io::Result<Option<Self>> {
        let (before, during) = (metadata.mode(), metadata.mode() | rights);
        if before == during {
            return Ok(None);
        }
        set_mode(handle, during)?;
        Ok(Some(Self { handle, before, during }))
    }
}

impl Drop for Unlocked<'_> {
    fn drop(&mut self) {
        if self.handle.metadata().is_ok_and(|now| now.mode() == self.during) {
            // The same call has just succeeded on this file.
            let _ = set_mode(self.handle, self.before);
        }
    }
}
