//! Sending a manifest's files to a sandbox.

use std::io::{self, Write};
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::UnixStream;

use super::calls::read_all;
use super::exchange::{Mode, on_thread};
use super::git::Checkout;
use crate::fs::host::Writable;
use crate::fs::open::Origin;
use crate::fs::stream::{BUFFER, Fault, send_entry, send_file};
use crate::fs::walk::{Mounts, Walk};
use crate::fs::{MAX_ENTRIES, names, too_many};
use crate::task::manifest::{Source, is_folder, name_of_copy};
use crate::wire::decode;
use crate::wire::files::{Call, Entry, Kind, Mark, frame};
use crate::{Error, Manifest, Result, Sandbox};

/// What is done in one go.
enum Step<'a> {
    Put(Vec<Piece>),
    Clone(Checkout<'a>),
}

/// Sends a host path as entries beneath a path in the sandbox. This blocks.
type Sender = fn(&mut dyn Write, &Path, &Path, &Writable) -> Result<(), Fault>;

/// One checked item, with its absolute path in the sandbox.
pub(super) enum Piece {
    InMemory(Entry, Arc<Vec<u8>>),
    OnHost { source: PathBuf, at: PathBuf, send: Sender },
}

impl Sandbox {
    /// Puts all of a manifest in the sandbox, in order.
    ///
    /// The manifest's paths are checked before anything is written. After any later failure, such
    /// as a full disk, the files before the one that failed remain.
    pub async fn seed(&self, manifest: &Manifest) -> Result<()> {
        for step in steps(manifest)? {
            match step {
                Step::Put(pieces) => self.put(pieces).await?,
                Step::Clone(checkout) => checkout.run(self).await?,
            }
        }
        Ok(())
    }

    pub(super) async fn put(&self, pieces: Vec<Piece>) -> Result<()> {
        let sandbox = self.clone();
        let talk = |stream| async move {
            sandbox.notes().record(send(stream, pieces, &sandbox.notes().writable).await?);
            Ok(())
        };
        self.exchange(Mode::Write, |notes| Call::Seed { protected: notes.queue.protected() }, talk).await
    }
}

fn steps(manifest: &Manifest) -> Result<Vec<Step<'_>>> {
    if manifest.items().len() > MAX_ENTRIES {
        return Err(too_many());
    }
    let mut steps = Vec::new();
    for (path, source) in manifest.items() {
        let piece = match source {
            Source::Bytes { content, executable } => Piece::file(path, Arc::clone(content), *executable)?,
            Source::Folder => {
                let entry = Entry { path: names::locate(path)?.into(), kind: Kind::Folder };
                Piece::InMemory(entry, Arc::default())
            }
            Source::Host(source) => {
                Piece::OnHost { source: source.clone(), at: names::locate(path)?, send: send_copy }
            }
            Source::Git { repository, revision } => {
                steps.push(Step::Clone(Checkout::new(
                    repository,
                    names::locate(path)?,
                    revision.as_deref(),
                )?));
                continue;
            }
        };
        match steps.last_mut() {
            Some(Step::Put(pieces)) => pieces.push(piece),
            _ => steps.push(Step::Put(vec![piece])),
        }
    }
    Ok(steps)
}

impl Piece {
    pub fn file(path: &Path, content: Arc<Vec<u8>>, executable: bool) -> Result<Self> {
        let kind = Kind::File { size: content.len() as u64, executable };
        Ok(Self::InMemory(Entry { path: names::locate_file(path)?.into(), kind }, content))
    }
}

async fn send(stream: UnixStream, pieces: Vec<Piece>, writable: &Writable) -> Result<Vec<Mark>, Fault> {
    let mut stream = BufWriter::new(stream);
    for piece in pieces {
        match piece {
            Piece::InMemory(entry, content) => {
                stream.write_all(&frame(Some(&entry))?).await?;
                stream.write_all(&content).await?;
            }
            Piece::OnHost { source, at, send } => {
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
    let reply = read_all(stream.into_inner(), ((MAX_ENTRIES + 1) * Mark::SIZE) as u64).await?;
    Ok(decode(&reply)?)
}

fn send_copy(mut stream: &mut dyn Write, source: &Path, at: &Path, writable: &Writable) -> Result<(), Fault> {
    let stream = &mut stream;
    let failed = |cause| Error::file("copy", source, cause);
    let real = writable.real_path(source).map_err(failed)?;
    if !is_folder(source)? {
        let file = Origin::REAL.regular(&real, OFlags::RDONLY).map_err(failed)?;
        return send_file(stream, &name_of_copy(source, at), source, file);
    }
    send_entry(stream, at, Kind::Folder)?;
    for found in Walk::new(Origin::REAL, &real, Mounts::Enter)? {
        let found = found?;
        let (source, path) = (source.join(&found.path), at.join(&found.path));
        let failed = |cause| Error::file("copy", &source, cause);
        names::check_form(&path)?;
        if found.metadata.is_dir() {
            send_entry(stream, &path, Kind::Folder)?;
        } else if found.metadata.is_symlink() {
            send_entry(stream, &path, Kind::Link(found.target().map_err(failed)?))?;
        } else {
            send_file(stream, &path, &source, found.open().map_err(failed)?)?;
        }
    }
    Ok(())
}
