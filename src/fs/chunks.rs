//! A file's content as a series of chunks, which leaves out its holes.
//!
//! Each chunk is an offset in 8 bytes, a length in 4, and the data. An empty one is the last.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::stream::{BUFFER, TransferError};
use crate::Error;
use crate::wire::review::ContentDigest;

/// A chunk starts at a multiple of this.
const BLOCK: usize = 4096;
pub(crate) const END: [u8; 12] = [0; 12];

/// Skips the blocks that are all zeros, so that a file's digest does not depend on where its holes are.
#[derive(Default)]
pub(crate) struct ContentHasher(Sha256);

impl ContentHasher {
    pub fn add(&mut self, offset: u64, bytes: &[u8]) {
        for (block, offset) in bytes.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            if block != &[0; BLOCK][..block.len()] {
                self.0.update(offset.to_le_bytes());
                self.0.update(block);
            }
        }
    }

    pub fn finish(self) -> ContentDigest {
        self.0.finalize().into()
    }
}

pub(crate) fn encode(offset: u64, bytes: &[u8]) -> Vec<u8> {
    [&offset.to_le_bytes()[..], &(bytes.len() as u64).to_le_bytes()[..4], bytes].concat()
}

/// Calls `each` with the chunks in the first `size` bytes of a file. If that has shrunk, the rest counts as a hole.
pub(crate) fn of_file(
    (file, size): (&File, u64),
    path: &Path,
    mut each: impl FnMut(u64, &[u8]) -> Result<(), TransferError>,
) -> Result<(), TransferError> {
    let unreadable = |cause| Error::file("read", path, cause);
    let (mut buffer, mut offset) = (vec![0; length_within(size)], 0);
    while let Some((start, end)) = next_data(file, offset, size).map_err(unreadable)? {
        offset = start;
        while offset < end {
            let chunk = &mut buffer[..length_within(end - offset)];
            match file.read_exact_at(chunk, offset) {
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => return Ok(()),
                read => read.map_err(unreadable)?,
            }
            each(offset, chunk)?;
            offset += chunk.len() as u64;
        }
    }
    Ok(())
}

fn length_within(bytes: u64) -> usize {
    usize::try_from(bytes).unwrap_or(BUFFER).min(BUFFER)
}

/// The next run of blocks that have data.
fn next_data(file: &File, from: u64, size: u64) -> io::Result<Option<(u64, u64)>> {
    const ALIGNMENT: u64 = BLOCK as u64;
    if from >= size {
        return Ok(None);
    }
    let data =
        seek(file, SeekFrom::Data(from)).and_then(|start| Ok((start, seek(file, SeekFrom::Hole(start))?)));
    match data {
        Ok((start, end)) if start < size => {
            Ok(Some((start - start % ALIGNMENT, end.max(start + 1).next_multiple_of(ALIGNMENT).min(size))))
        }
        Ok(_) | Err(Errno::NXIO) => Ok(None),
        Err(cause) => Err(cause.into()),
    }
}

/// Reads the chunks of a file of this size from a source that may be hostile.
pub(crate) fn decode(
    source: &mut impl Read,
    size: u64,
    mut each: impl FnMut(u64, &[u8]) -> Result<(), TransferError>,
) -> Result<ContentDigest, TransferError> {
    let (mut hasher, mut buffer, mut reached) = (ContentHasher::default(), Vec::new(), 0);
    loop {
        let (mut offset, mut length) = ([0; 8], [0; 4]);
        source.read_exact(&mut offset).and_then(|()| source.read_exact(&mut length))?;
        let (offset, length) = (u64::from_le_bytes(offset), u32::from_le_bytes(length) as usize);
        if length == 0 {
            return Ok(hasher.finish());
        }
        let is_whole = |end: &u64| *end == size || *end < size && length.is_multiple_of(BLOCK);
        let is_in_place = offset >= reached && offset.is_multiple_of(BLOCK as u64) && length <= BUFFER;
        let end = offset.checked_add(length as u64).filter(|end| is_in_place && is_whole(end));
        reached =
            end.filter(|end| i64::try_from(*end).is_ok()).ok_or(io::Error::from(ErrorKind::InvalidData))?;
        buffer.resize(length, 0);
        source.read_exact(&mut buffer)?;
        hasher.add(offset, &buffer);
        each(offset, &buffer)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(chunks: &[(u64, &[u8])], size: u64) -> Option<ContentDigest> {
        let bytes = chunks.iter().flat_map(|(offset, bytes)| encode(*offset, bytes)).chain(END);
        decode(&mut &Vec::from_iter(bytes)[..], size, |_, _| Ok(())).ok()
    }

    #[test]
    fn a_hole_has_the_digest_of_zeros() {
        let sparse = digest(&[(4096, b"end")], 4099).unwrap();
        assert_eq!(digest(&[(0, &[0; 4096]), (4096, b"end")], 4099), Some(sparse));
        assert_ne!(digest(&[(8192, b"end")], 8195), Some(sparse));
    }

    #[test]
    fn chunks_that_overlap_or_overrun_are_refused() {
        let block = &[1; 4096][..];
        for chunks in [
            &[(0, block), (0, block)][..],
            &[(1, block)],
            &[(0, b"short")],
            &[(8192, block)],
            &[(u64::MAX - 4095, block)],
        ] {
            assert_eq!(digest(chunks, 8192), None);
        }
    }
}
