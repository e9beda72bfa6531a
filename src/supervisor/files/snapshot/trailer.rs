//! What the host adds to an archive, in frames that zstd skips: the list of its contents, then its checksum and
//! its version.

use std::io::{self, Read, Seek, SeekFrom, Write};

use sha2::{Digest, Sha256};

use super::contents::{self, Contents};
use crate::error::{Context, Origin};
use crate::fs::damaged;
use crate::fs::stream::BUFFER;
use crate::{Error, Result};

/// Only the snapshot of an image has it. Others keep version 2, so that an older release can read them.
const VERSION: u32 = 3;
/// The magic number of the skippable frame that holds the contents.
const CONTENTS_MAGIC: [u8; 4] = [0x51, 0x2a, 0x4d, 0x18];
/// A skippable frame's magic number, and the length of the checksum, the version and `MAGIC`.
const FRAME: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 44, 0, 0, 0];
/// Every version ends with its number and this.
const MAGIC: &[u8; 8] = b"stockade";
const LENGTH: u64 = 52;
pub(super) const READ: &str = "read the archive";

/// Writes an archive's body, and then its trailer.
pub(crate) struct TrailerWriter<W> {
    out: W,
    hash: Sha256,
    contents: Vec<u8>,
    version: u32,
}

/// An archive whose checksum matches.
pub(crate) struct Verified<R> {
    pub body: io::Take<R>,
    pub contents: Contents,
    pub checksum: [u8; 32],
}

impl<W: Write> TrailerWriter<W> {
    /// The frame of the contents ends with their length. So it is found from the file's end, and nothing in the
    /// body can pass for it.
    pub fn new(out: W, contents: &Contents) -> Result<Self> {
        let text = contents.to_text()?;
        let length = u32::try_from(text.len()).ok().filter(|length| *length <= contents::MAX_LENGTH);
        let length = length.ok_or_else(|| Error::too_large("the list of packages is too long"))?;
        let frame = [&CONTENTS_MAGIC, &(length + 4).to_le_bytes(), text.as_bytes(), &length.to_le_bytes()];
        Ok(Self { out, hash: Sha256::new(), contents: frame.concat(), version: version_for(contents) })
    }

    /// How many bytes will follow the body.
    pub fn overhead(&self) -> u64 {
        self.contents.len() as u64 + LENGTH
    }

    pub fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.out.write_all(bytes)
    }

    pub fn finish(mut self) -> io::Result<W> {
        let contents = std::mem::take(&mut self.contents);
        self.add(&contents)?;
        self.out.write_all(
            &[&FRAME[..], &self.hash.finalize()[..], &self.version.to_le_bytes(), MAGIC].concat(),
        )?;
        Ok(self.out)
    }
}

/// Checks a whole archive.
pub(crate) fn verify<R: Read + Seek>(mut archive: R) -> Result<Verified<R>> {
    let no_trailer = || damaged("it is truncated, or is not a Stockade snapshot");
    let length = archive.seek(SeekFrom::End(0)).doing(READ)?.checked_sub(LENGTH).ok_or_else(no_trailer)?;
    let (mut frame, mut checksum, mut version, mut magic) = ([0; 8], [0; 32], [0; 4], [0; 8]);
    archive.seek(SeekFrom::Start(length)).doing(READ)?;
    for field in [&mut frame[..], &mut checksum, &mut version, &mut magic] {
        archive.read_exact(field).doing(READ)?;
    }
    let version = u32::from_le_bytes(version);
    match version {
        _ if magic != *MAGIC => return Err(no_trailer()),
        1..=VERSION if frame == FRAME => {}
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
    let (length, contents) =
        if version == 1 { (length, Contents::default()) } else { read_contents(&mut archive, length)? };
    if version > 1 && version != version_for(&contents) {
        return Err(contents::malformed());
    }
    archive.rewind().doing(READ)?;
    Ok(Verified { body: archive.take(length), contents, checksum })
}

fn version_for(contents: &Contents) -> u32 {
    if contents.image.is_some() { VERSION } else { 2 }
}

/// Reads the frame that ends at `end`, and says where it starts.
fn read_contents(archive: &mut (impl Read + Seek), end: u64) -> Result<(u64, Contents)> {
    let mut last_bytes = |count: u32| {
        let start = end.checked_sub(count.into()).ok_or_else(contents::malformed)?;
        let mut bytes = vec![0; count as usize];
        archive.seek(SeekFrom::Start(start)).and_then(|_| archive.read_exact(&mut bytes)).doing(READ)?;
        Ok::<_, Error>((start, bytes))
    };
    let length = last_bytes(4)?.1.try_into().ok().map(u32::from_le_bytes);
    let length = length.filter(|length| *length <= contents::MAX_LENGTH).ok_or_else(contents::malformed)?;
    let (start, frame) = last_bytes(length + 12)?;
    let rest = frame.strip_prefix([CONTENTS_MAGIC, (length + 4).to_le_bytes()].as_flattened());
    let text = rest.and_then(|rest| rest.strip_suffix(&length.to_le_bytes()));
    Ok((start, Contents::parse(text.ok_or_else(contents::malformed)?)?))
}
