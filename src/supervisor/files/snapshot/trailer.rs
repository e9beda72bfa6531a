//! The version and checksum that end an archive, in a frame that zstd skips.

use std::io::{self, Read, Seek, SeekFrom, Write};

use sha2::{Digest, Sha256};

use crate::error::{Context, Origin};
use crate::fs::damaged;
use crate::fs::stream::BUFFER;
use crate::{Error, Result};

const VERSION: u32 = 1;
/// A skippable frame's magic number, and the length of the checksum, the version and `MAGIC`.
const FRAME: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 44, 0, 0, 0];
/// Every version ends with its number and this.
const MAGIC: &[u8; 8] = b"stockade";
pub(super) const LENGTH: u64 = 52;

/// Writes an archive's body, and then its trailer.
pub(crate) struct TrailerWriter<W> {
    out: W,
    hash: Sha256,
}

impl<W: Write> TrailerWriter<W> {
    pub fn new(out: W) -> Self {
        Self { out, hash: Sha256::new() }
    }

    pub fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.out.write_all(bytes)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.out
            .write_all(&[&FRAME[..], &self.hash.finalize()[..], &VERSION.to_le_bytes(), MAGIC].concat())?;
        Ok(self.out)
    }
}

/// Checks a whole archive, and returns its body.
pub(crate) fn verify<R: Read + Seek>(mut archive: R) -> Result<io::Take<R>> {
    const READ: &str = "read the archive";
    let no_trailer = || damaged("it is truncated, or is not a Stockade snapshot");
    let length = archive.seek(SeekFrom::End(0)).doing(READ)?.checked_sub(LENGTH).ok_or_else(no_trailer)?;
    let (mut frame, mut checksum, mut version, mut magic) = ([0; 8], [0; 32], [0; 4], [0; 8]);
    archive.seek(SeekFrom::Start(length)).doing(READ)?;
    for field in [&mut frame[..], &mut checksum, &mut version, &mut magic] {
        archive.read_exact(field).doing(READ)?;
    }
    match u32::from_le_bytes(version) {
        _ if magic != *MAGIC => return Err(no_trailer()),
        VERSION if frame == FRAME => {}
        ..=VERSION => return Err(damaged("its seal is malformed")),
        newer => {
            return Err(Error::request(format!(
                "it has format version {newer}, and this build reads up to {VERSION}"
            ))
            .with_hint("Use a newer Stockade")
            .with_origin(Origin::SnapshotArchive));
        }
    }
    archive.rewind().doing(READ)?;
    let (mut body, mut hash, mut buffer) = (archive.by_ref().take(length), Sha256::new(), vec![0; BUFFER]);
    while let count @ 1.. = body.read(&mut buffer).doing(READ)? {
        hash.update(&buffer[..count]);
    }
    if hash.finalize()[..] != checksum {
        return Err(damaged("its checksum does not match"));
    }
    archive.rewind().doing(READ)?;
    Ok(archive.take(length))
}
