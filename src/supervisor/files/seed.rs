//! Sending a manifest's files to a sandbox.

use std::io::{self, Write};
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::UnixStream;

use super::calls::read_all;
use super::exchange::{LockMode, on_thread};
use super::git::Checkout;
use crate::fs::host_paths::WritableMounts;
use crate::fs::open::PathResolver;
use crate::fs::stream::{BUFFER, TransferError, send_entry, send_file};
use crate::fs::walk::{Mounts, Walk};
use crate::fs::{MAX_ENTRIES, paths, too_many};
use crate::task::manifest::{ManifestItem, is_folder, name_of_copy};
use crate::wire::decode;
use crate::wire::files::{EntryKind, FileCall, Fingerprint, StreamEntry, frame};
use crate::{Error, Manifest, Result, Sandbox};

/// The worker holds all of it in memory.
const MAX_ZIP: usize = 64 << 20;

/// What is done in one go.
enum SeedStep<'a> {
    Put(Vec<SeedItem>),
    Clone(Checkout<'a>),
    Unzip(PathBuf, Arc<Vec<u8>>),
}

/// Sends a host path as entries beneath a path in the sandbox. This blocks.
type SendFn = fn(&mut dyn Write, &Path, &Path, &WritableMounts) -> Result<(), TransferError>;

/// One checked item, with its absolute path in the sandbox.
pub(super) enum SeedItem {
    InMemory(StreamEntry, Arc<Vec<u8>>),
    OnHost { source: PathBuf, at: PathBuf, send: SendFn },
}

impl Sandbox {
    /// Puts all of a manifest in the sandbox, in order.
    ///
    /// The manifest's paths are checked before anything is written. After any later failure, such
    /// as a full disk, the files before the one that failed remain.
    pub async fn seed(&self, manifest: &Manifest) -> Result<()> {
        manifest.host_paths().try_for_each(|source| self.policy().check_copy(source))?;
        for step in steps(self.workspace(), manifest)? {
            match step {
                SeedStep::Put(items) => self.put(items).await?,
                SeedStep::Clone(checkout) => checkout.run(self).await?,
                SeedStep::Unzip(folder, archive) => Box::pin(self.unzip(folder, archive)).await?,
            }
        }
        Ok(())
    }

    async fn unzip(&self, folder: PathBuf, archive: Arc<Vec<u8>>) -> Result<()> {
        let call = FileCall::Unzip { path: folder.into(), length: archive.len(), limit: self.disk() };
        self.write_with(call, |mut stream| async move {
            stream.write_all(&archive).await?;
            // It ends when the worker does.
            read_all(stream, 1).await?;
            Ok(())
        })
        .await
    }

    pub(super) async fn put(&self, items: Vec<SeedItem>) -> Result<()> {
        let sandbox = self.clone();
        let host_end = |stream| async move {
            sandbox.file_state().record(send(stream, items, &sandbox.file_state().writable).await?);
            Ok(())
        };
        self.exchange(
            LockMode::Write,
            |state| FileCall::Seed { protected: state.queue.protected() },
            host_end,
        )
        .await
    }
}

fn steps<'a>(workspace: &Path, manifest: &'a Manifest) -> Result<Vec<SeedStep<'a>>> {
    if manifest.items().len() > MAX_ENTRIES {
        return Err(too_many());
    }
    let mut steps = Vec::new();
    for (path, source) in manifest.items() {
        let item = match source {
            ManifestItem::Bytes { content, executable } => {
                SeedItem::file(workspace, path, Arc::clone(content), *executable)?
            }
            ManifestItem::Folder => {
                let entry =
                    StreamEntry { path: paths::locate(workspace, path)?.into(), kind: EntryKind::Folder };
                SeedItem::InMemory(entry, Arc::default())
            }
            ManifestItem::Zip(archive) if archive.len() > MAX_ZIP => {
                return Err(Error::too_large("the zip archive is over 64 MiB"));
            }
            ManifestItem::Zip(archive) => {
                steps.push(SeedStep::Unzip(paths::locate(workspace, path)?, archive.clone()));
                continue;
            }
            ManifestItem::Host(source) => SeedItem::OnHost {
                source: source.clone(),
                at: paths::locate(workspace, path)?,
                send: send_copy,
            },
            ManifestItem::Git { repository, revision } => {
                steps.push(SeedStep::Clone(Checkout::new(
                    repository,
                    paths::locate(workspace, path)?,
                    revision.as_deref(),
                )?));
                continue;
            }
        };
        match steps.last_mut() {
            Some(SeedStep::Put(items)) => items.push(item),
            _ => steps.push(SeedStep::Put(vec![item])),
        }
    }
    Ok(steps)
}

impl SeedItem {
    pub fn file(workspace: &Path, path: &Path, content: Arc<Vec<u8>>, executable: bool) -> Result<Self> {
        let kind = EntryKind::File { size: content.len() as u64, executable };
        Ok(Self::InMemory(StreamEntry { path: paths::locate_file(workspace, path)?.into(), kind }, content))
    }
}

async fn send(
    stream: UnixStream,
    items: Vec<SeedItem>,
    writable: &WritableMounts,
) -> Result<Vec<Fingerprint>, TransferError> {
    let mut stream = BufWriter::new(stream);
    for item in items {
        match item {
            SeedItem::InMemory(entry, content) => {
                stream.write_all(&frame(Some(&entry))?).await?;
                stream.write_all(&content).await?;
            }
            SeedItem::OnHost { source, at, send } => {
                stream.flush().await?;
                let writable = writable.clone();
                let copy = move |stream: &BlockingStream| {
                    let mut stream = io::BufWriter::with_capacity(BUFFER, stream);
                    send(&mut stream, &source, &at, &writable)?;
                    Ok(stream.flush()?)
                };
                stream = BufWriter::new(on_thread(stream.into_inner(), copy).await?.1);
            }
        }
    }
    stream.write_all(&frame(None)?).await?;
    stream.flush().await?;
    let reply = read_all(stream.into_inner(), ((MAX_ENTRIES + 1) * Fingerprint::SIZE) as u64).await?;
    Ok(decode(&reply)?)
}

fn send_copy(
    mut stream: &mut dyn Write,
    source: &Path,
    at: &Path,
    writable: &WritableMounts,
) -> Result<(), TransferError> {
    let stream = &mut stream;
    let failed = |cause| Error::file("copy", source, cause);
    let real = writable.real_path(source).map_err(failed)?;
    if !is_folder(source)? {
        let file = PathResolver::REAL.regular(&real, OFlags::RDONLY).map_err(failed)?;
        return send_file(stream, &name_of_copy(source, at), source, file);
    }
    send_entry(stream, at, EntryKind::Folder)?;
    for found in Walk::new(PathResolver::REAL, &real, Mounts::Enter)? {
        let found = found?;
        let (source, path) = (source.join(&found.path), at.join(&found.path));
        let failed = |cause| Error::file("copy", &source, cause);
        paths::check_limits(&path)?;
        if found.metadata.is_dir() {
            send_entry(stream, &path, EntryKind::Folder)?;
        } else if found.metadata.is_symlink() {
            send_entry(stream, &path, EntryKind::Link(found.target().map_err(failed)?))?;
        } else {
            send_file(stream, &path, &source, found.open().map_err(failed)?)?;
        }
    }
    Ok(())
}
