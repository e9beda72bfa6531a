//! Reading a blob, with its size and its digest checked.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::damaged;
use crate::error::{Context, excerpt};
use crate::fs::stream::TransferError;
use crate::{Error, Result};

/// The most bytes in a manifest, an index or a configuration. Registries take no larger manifest.
const MAX_DOCUMENT: u64 = 4 << 20;
const CHUNK: u64 = 512 << 10;
/// A read this small takes less time than handing it to another thread.
const MAX_INLINE_READ: usize = 32 << 10;

pub(super) enum Blob {
    File(FileRange),
    #[cfg(feature = "registry")]
    Http(super::registry::Response),
}

/// The whole of a file, or one member of an archive.
#[derive(Clone)]
pub(super) struct FileRange {
    pub file: Arc<File>,
    pub path: PathBuf,
    pub range: Range<u64>,
}

impl Blob {
    /// All of a document whose digest is not known.
    pub async fn read(mut self, what: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next_chunk().await? {
            bytes.extend(chunk);
            check_document_size(what, bytes.len() as u64)?;
        }
        Ok(bytes)
    }

    pub async fn read_checked(self, what: &str, digest: &str, size: u64) -> Result<Vec<u8>> {
        check_document_size(what, size)?;
        let mut bytes = Vec::new();
        self.copy(digest, size, &mut bytes, &|_| ()).await?;
        Ok(bytes)
    }

    /// The last bytes are written only if the digest is right, so `to` never gets the whole of a wrong blob.
    pub async fn copy(
        mut self,
        digest: &str,
        size: u64,
        to: &mut (impl AsyncWrite + Unpin + Send),
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(), TransferError> {
        let (mut hasher, mut count, mut last) = (Sha256::new(), 0, Vec::new());
        while let Some(chunk) = self.next_chunk().await? {
            hasher.update(&chunk);
            count += chunk.len() as u64;
            if count > size {
                return Err(damaged(format_args!("{digest} is longer than its {size} bytes")).into());
            } else if count == size {
                last.extend(chunk);
            } else {
                to.write_all(&chunk).await?;
                progress(count);
            }
        }
        if count < size {
            return Err(damaged(format_args!("{digest} is truncated, at {count} of its {size} bytes")).into());
        }
        check_digest(digest, &finish(hasher))?;
        to.write_all(&last).await?;
        to.flush().await?;
        progress(count);
        Ok(())
    }

    async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::File(file) => file.next_chunk().await,
            #[cfg(feature = "registry")]
            Self::Http(response) => response.next_chunk().await,
        }
    }
}

impl FileRange {
    pub fn len(&self) -> u64 {
        self.range.end.saturating_sub(self.range.start)
    }

    async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        let (file, offset) = (self.file.clone(), self.range.start);
        let length = usize::try_from(self.len().min(CHUNK)).doing("read an image")?;
        let read = move || {
            let mut chunk = vec![0; length];
            file.read_at(&mut chunk, offset).map(|count| chunk.truncate(count)).map(|()| chunk)
        };
        let chunk = match length {
            0 => return Ok(None),
            1..=MAX_INLINE_READ => read(),
            _ => tokio::task::spawn_blocking(read).await.doing("read an image")?,
        };
        let chunk = chunk.map_err(|cause| Error::file("read", &self.path, cause))?;
        self.range.start += chunk.len() as u64;
        Ok((!chunk.is_empty()).then_some(chunk))
    }
}

pub(super) fn digest_of(bytes: &[u8]) -> String {
    finish(Sha256::new_with_prefix(bytes))
}

pub(super) fn check_digest(expected: &str, actual: &str) -> Result<()> {
    if expected != actual {
        return Err(damaged(format_args!("what should have the digest {expected} has {actual}")));
    }
    Ok(())
}

pub(super) fn parse_json<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(without_bom(bytes))
        .map_err(|why| damaged(format_args!("cannot read its {what}: {}", excerpt(&why.to_string()))))
}

pub(super) fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn finish(hasher: Sha256) -> String {
    format!("sha256:{}", hex::encode(hasher.finalize()))
}

fn check_document_size(what: &str, size: u64) -> Result<()> {
    if size > MAX_DOCUMENT {
        return Err(Error::too_large(format!("its {what} is over {} MiB", MAX_DOCUMENT >> 20)));
    }
    Ok(())
}
