//! The host's end of each file call.

use std::io::{self, Write};
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::{Path, PathBuf};

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::UnixStream;

use super::host::Writable;
use super::manifest::{Manifest, Piece, send_copy};
use super::stream::{BUFFER, Fault};
use super::{MAX_ENTRIES, MAX_READ, export, names};
use crate::error::Context;
use crate::wire::decode;
use crate::wire::files::{Call, Mark, frame};
use crate::{Result, Sandbox};

/// File calls run inside the sandbox with the guest's permissions. A path is relative to
/// `/workspace`, or absolute as the guest sees it, and has the limits given at [`Manifest`]. Only
/// regular files are read or written, and none in `/proc`.
impl Sandbox {
    /// Writes a file, making its parent folders. A file that exists keeps its mode.
    ///
    /// Content that does not fit on the disk is [`TooLarge`](crate::ErrorCode::TooLarge), and the
    /// file stays as it was.
    pub async fn write_file(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let piece = Piece::file(path.as_ref(), content.as_ref(), false)?;
        self.put(vec![piece]).await
    }

    /// Reads a whole file. One over 64 MiB is [`TooLarge`](crate::ErrorCode::TooLarge).
    pub async fn read_file(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let call = Call::Read { path: names::locate_file(path.as_ref())?.into() };
        self.exchange(&call, |stream| read_all(stream, MAX_READ)).await
    }

    /// Puts all of a manifest in the sandbox, in order.
    ///
    /// The manifest's paths are checked before anything is written. After any later failure, such
    /// as a full disk, the files before the one that failed remain.
    pub async fn seed(&self, manifest: &Manifest) -> Result<()> {
        if manifest.is_empty() { Ok(()) } else { self.put(manifest.pieces()?).await }
    }

    /// Copies the files in `/workspace` that commands made or changed to a host folder, which is
    /// made if need be. Returns their paths relative to that folder.
    ///
    /// Only regular files and the folders that hold them are written, never through a link. Links,
    /// special files and mounts in the workspace are left out. The limits are 200,000 files and
    /// folders, and the sandbox's disk limit on the sum of the files' lengths. If a file is
    /// unreadable or too large, the rest are copied and the error names it.
    ///
    /// `host_dir` itself may lead through a link, unless that is in a folder that the sandbox can write.
    pub async fn export(&self, host_dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let (destination, limit) = (host_dir.as_ref().to_owned(), self.disk());
        let writable = self.notes().writable.clone();
        let receive = move |stream: &BlockingStream| {
            export::receive(&mut io::BufReader::with_capacity(BUFFER, stream), &destination, limit, &writable)
        };
        let call = self.notes().export_call(limit);
        Ok(self.exchange(&call, |stream| on_thread(stream, receive)).await?.0)
    }

    /// Makes the host folder for a later [`export`](Self::export), and checks that it can be written.
    pub fn prepare_export(&self, host_dir: impl AsRef<Path>) -> Result<()> {
        export::prepare(host_dir.as_ref(), &self.notes().writable)
    }

    async fn put(&self, pieces: Vec<Piece<'_>>) -> Result<()> {
        let marks = self.exchange(&Call::Seed, |stream| send(stream, pieces, &self.notes().writable)).await?;
        self.notes().record(marks);
        Ok(())
    }

    /// Runs a worker while `talk` serves the other end of its stream. That is a socket and not a
    /// pipe, because std writes to a socket without raising SIGPIPE.
    async fn exchange<T, F>(&self, call: &Call, talk: impl FnOnce(UnixStream) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let (ours, theirs) = BlockingStream::pair().doing("make a socket for a file call")?;
        let ours = unblock(ours).doing("watch the socket of a file call")?;
        match tokio::join!(self.work(call, theirs.into()), talk(ours)) {
            // The end that failed first closed the stream, which is all that the other end saw.
            (_, Err(Fault::Here(error))) | (Err(error), _) => Err(error),
            (Ok(()), talked) => Ok(talked?),
        }
    }
}

async fn send(stream: UnixStream, pieces: Vec<Piece<'_>>, writable: &Writable) -> Result<Vec<Mark>, Fault> {
    let mut stream = BufWriter::new(stream);
    for piece in pieces {
        match piece {
            Piece::InMemory(entry, content) => {
                stream.write_all(&frame(Some(&entry))?).await?;
                stream.write_all(content).await?;
            }
            Piece::OnHost { source, at } => {
                stream.flush().await?;
                let writable = writable.clone();
                let copy = move |stream: &BlockingStream| {
                    let mut stream = io::BufWriter::with_capacity(BUFFER, stream);
                    send_copy(&mut stream, &source, &at, &writable)?;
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

async fn read_all(stream: UnixStream, limit: u64) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    if stream.take(limit + 1).read_to_end(&mut bytes).await? as u64 > limit {
        return Err(Fault::Stream(io::ErrorKind::FileTooLarge.into()));
    }
    Ok(bytes)
}

/// Lends the stream to blocking work. If the call is dropped, the worker's death ends that work.
async fn on_thread<T: Send + 'static>(
    stream: UnixStream,
    work: impl FnOnce(&BlockingStream) -> Result<T, Fault> + Send + 'static,
) -> Result<(T, UnixStream), Fault> {
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    let task = tokio::task::spawn_blocking(move || work(&stream).map(|value| (value, stream)));
    let (value, stream) = task.await.doing("copy files")??;
    Ok((value, unblock(stream)?))
}

fn unblock(stream: BlockingStream) -> io::Result<UnixStream> {
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}
