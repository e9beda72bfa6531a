//! Writing the record of a set of changes, within its limits.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::host::{HostFile, shown};
use crate::error::Context;
use crate::fs::chunks;
use crate::fs::record::{HEADER, MAX_INDEX_BYTES};
use crate::fs::stream::TransferError;
use crate::wire::review::{ContentDigest, Index, MAX_CHANGES, MAX_SHOWN_BYTES, State};
use crate::{Error, Result};

/// How much of the host's text is kept for the diff. Deleted files get only the first quarter.
const MAX_OLD_BYTES: u64 = 256 << 20;

pub(super) struct RecordWriter {
    file: File,
    /// Where the next content goes. Setting it back drops what was written since.
    pub end: u64,
    max_bytes: u64,
    old_bytes: u64,
}

impl RecordWriter {
    /// `max_bytes` is for the new files.
    pub fn new(file: File, max_bytes: u64) -> Result<Self> {
        let mut writer = Self { file, end: 0, max_bytes, old_bytes: 0 };
        writer.append(HEADER).map(|()| writer)
    }

    pub fn add_new(&mut self, source: &mut impl Read, size: u64) -> Result<ContentDigest, TransferError> {
        let digest = chunks::decode(source, size, |offset, bytes| {
            self.append(&chunks::encode(offset, bytes))?;
            match self.end - self.old_bytes > self.max_bytes {
                true => Err(too_large(&format!("{} bytes", self.max_bytes)).into()),
                false => Ok(()),
            }
        })?;
        self.append(&chunks::END)?;
        Ok(digest)
    }

    /// Keeps the host's file if a diff could show it, and returns where.
    pub fn add_old(&mut self, old: &HostFile, path: &Path, is_deleted: bool) -> Result<Option<u64>> {
        let (State::File { size, digest, .. }, Some(file)) = (&old.state, &old.opened) else {
            return Ok(None);
        };
        let room = if is_deleted { MAX_OLD_BYTES / 4 } else { MAX_OLD_BYTES };
        if *size > MAX_SHOWN_BYTES || self.old_bytes + size > room {
            return Ok(None);
        }
        let (mut encoded, mut hasher, mut is_text) = (Vec::new(), chunks::ContentHasher::default(), true);
        chunks::of_file((file, *size), shown(path), |offset, bytes| {
            is_text &= !bytes.contains(&0);
            hasher.add(offset, bytes);
            encoded.extend(chunks::encode(offset, bytes));
            Ok(())
        })?;
        // The host may be writing it.
        if !is_text || hasher.finish() != *digest {
            return Ok(None);
        }
        let start = self.end;
        encoded.extend(chunks::END);
        self.append(&encoded)?;
        self.old_bytes += self.end - start;
        Ok(Some(start))
    }

    pub fn finish(mut self, index: &Index) -> Result<()> {
        let (start, bytes) = (self.end, postcard::to_stdvec(index).doing("store the changes")?);
        check_count(index.entries.len(), bytes.len())?;
        self.append(&bytes)?;
        self.append(&start.to_le_bytes())?;
        self.file.set_len(self.end).map_err(unwritable)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, self.end).map_err(unwritable)?;
        self.end += bytes.len() as u64;
        Ok(())
    }
}

pub(super) fn check_count(entries: usize, index_bytes: usize) -> Result<()> {
    match entries > MAX_CHANGES || index_bytes as u64 > MAX_INDEX_BYTES {
        true => Err(too_large(&format!("{MAX_CHANGES} files, or {} MiB of names", MAX_INDEX_BYTES >> 20))),
        false => Ok(()),
    }
}

fn too_large(limit: &str) -> Error {
    Error::too_large(format!("the changes are over {limit}"))
        .with_hint("Keep build products outside the reviewed folder")
}

fn unwritable(cause: std::io::Error) -> Error {
    Error::internal("write their record", cause)
}
