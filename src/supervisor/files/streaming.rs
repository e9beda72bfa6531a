//! The host's end of a file, or of a folder's archive, that is streamed into or out of a sandbox.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::task::JoinHandle;

use super::calls::read_all;
use super::exchange::{Caller, ShutdownOnDrop, WorkerSockets, detach};
use super::queue::Queue;
use crate::error::Context;
use crate::fs::stream::{BUFFER, TransferError};
use crate::fs::{archive_too_long, max_archive_length, paths};
use crate::wire::decode;
use crate::wire::files::{FileCall, FileId, Fingerprint};
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// Opens a file of any size, to be read in chunks within 10 minutes. No later file call changes
    /// what is read.
    ///
    /// A sandbox has up to 63 streams open, and another waits for one to end. If all of them are idle for
    /// 5 seconds, that is [`OverQuota`](crate::ErrorCode::OverQuota).
    pub async fn open_file(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        let call = FileCall::Open { path: paths::locate_file(self.workspace(), path.as_ref())?.into() };
        let reader = |mut connection: Connection| async move {
            let stream = &mut connection.stream;
            let header = async {
                Ok((stream.read_u64_le().await?, (stream.read_u64_le().await?, stream.read_u64_le().await?)))
            };
            let header = header.await;
            let (size, file) = connection.check(header).await?;
            Ok(FileReader {
                protection: (size > 0).then(|| connection.queue.protect(file)),
                connection,
                size,
                left: size,
                archive_disk: None,
            })
        };
        self.open_stream(call, reader).await
    }

    /// Starts a file of any size, to be written in chunks within 10 minutes.
    ///
    /// The file and its parent folders appear at [`FileWriter::finish`]. A file that exists is then
    /// replaced in one step and keeps its permission bits. So the disk needs room for both versions,
    /// the guest must be able to write the file and its folder, and hard links keep the old content.
    pub async fn create_file(&self, path: impl AsRef<Path>) -> Result<FileWriter> {
        self.open_writer(FileCall::Create {
            path: paths::locate_file(self.workspace(), path.as_ref())?.into(),
        })
        .await
    }

    /// Opens a folder as an uncompressed tar archive of all that is in it, to be read within 10 minutes. Its
    /// names are relative to the folder, and it keeps what a [snapshot](crate::Snapshots) keeps: links as links,
    /// modes, times and holes, but no sockets or mounts. A guest chose all of it, so unpack it with care.
    ///
    /// Commands and other calls go on meanwhile, and each file is taken as it is when its turn comes. One that
    /// shrinks or is unreadable fails the stream. The limits are the sandbox's disk limit and 1,000,000 names.
    pub async fn read_archive(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        let disk = self.disk();
        let call = FileCall::ReadArchive {
            path: paths::locate(self.workspace(), path.as_ref())?.into(),
            limit: disk,
        };
        let reader = move |mut connection: Connection| async move {
            connection.ready().await?;
            let left = max_archive_length(disk);
            Ok(FileReader { connection, size: 0, left, archive_disk: Some(disk), protection: None })
        };
        self.open_stream(call, reader).await
    }

    /// Starts an uncompressed tar archive, to be written within 10 minutes. [`FileWriter::finish`] unpacks it
    /// into a folder, which is made if need be. The limits are those of [`read_archive`](Self::read_archive).
    ///
    /// Each entry replaces a file or a link of its name, and never a folder. No link in the folder is followed,
    /// and no mount in it is entered. An archive that is malformed, or has a name that leads out of the folder,
    /// changes nothing. If an entry cannot be written, or `finish` is dropped, the earlier ones stay.
    pub async fn write_archive(&self, path: impl AsRef<Path>) -> Result<FileWriter> {
        let path = paths::locate(self.workspace(), path.as_ref())?.into();
        self.open_writer(FileCall::WriteArchive { path, limit: self.disk() }).await
    }

    async fn open_writer(&self, call: FileCall) -> Result<FileWriter> {
        let sandbox = self.clone();
        let writer = |mut connection: Connection| async move {
            connection.ready().await?;
            Ok(FileWriter { connection, sandbox, is_write_unfinished: false })
        };
        self.open_stream(call, writer).await
    }

    /// Holds the lock only until `opened` knows that the worker has its file.
    pub(super) async fn open_stream<T: Send + 'static, F>(
        &self,
        call: FileCall,
        opened: impl FnOnce(Connection) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let sandbox = self.clone();
        let open = async move {
            let queue = &sandbox.file_state().queue;
            let slot = queue.acquire_stream_slot().await?;
            let _activity = queue.activity();
            let _lock = queue.lock.read().await;
            opened(Connection::start(&sandbox, call, slot)?).await
        };
        detach(|caller| async move { caller.unless_gone(open).await? }).await
    }
}

/// A file on its way out of a sandbox, which it keeps alive. See [`Sandbox::open_file`] and
/// [`Sandbox::read_archive`].
#[derive(Debug)]
pub struct FileReader {
    connection: Connection,
    size: u64,
    /// For an archive, the most that may still come.
    left: u64,
    /// For an archive, the sandbox's disk limit.
    archive_disk: Option<u64>,
    /// Held while bytes are left.
    protection: Option<Arc<FileId>>,
}

// Part of the released API. The file queue's lock would take them away, though it guards no data.
impl std::panic::UnwindSafe for FileReader {}
impl std::panic::RefUnwindSafe for FileReader {}

impl FileReader {
    /// The file's length when it was opened, which is what the chunks add up to. Holes count, so
    /// this can be far more than the sandbox's disk holds. An archive's length is not known ahead, and this is 0.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The next bytes, at most 64 KiB, or `None` once all have come. A file that shrinks or a sandbox
    /// that stops is an error, never an early end. Dropping the future loses nothing.
    pub async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        if self.left == 0 {
            return Ok(None);
        }
        let _activity = self.connection.queue.activity();
        let mut chunk = Vec::with_capacity(BUFFER);
        let read = match (&mut self.connection.stream).take(self.left).read_buf(&mut chunk).await {
            Ok(0) if self.archive_disk.is_some() => {
                self.connection.end().await?;
                self.left = 0;
                return Ok(None);
            }
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        let left = self.left - self.connection.check(read).await? as u64;
        if let (0, Some(disk)) = (left, self.archive_disk) {
            return Err(self.connection.fail(archive_too_long(disk)));
        }
        self.left = left;
        self.protection.take_if(|_| self.left == 0);
        Ok(Some(chunk))
    }
}

/// A file on its way into a sandbox, which it keeps alive. See [`Sandbox::create_file`] and
/// [`Sandbox::write_archive`].
///
/// Dropping it before [`finish`](Self::finish) leaves the sandbox as it was.
#[derive(Debug)]
#[must_use = "the file appears only when `finish` is called"]
pub struct FileWriter {
    connection: Connection,
    sandbox: Sandbox,
    /// A write began and did not end, so an unknown part of it was sent.
    is_write_unfinished: bool,
}

impl FileWriter {
    /// Adds bytes to the file. A failure, such as a full disk, may show only at a later call. After a
    /// failure, or if this future is dropped half way, every later call fails.
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.check_whole()?;
        let _activity = self.connection.queue.activity();
        self.is_write_unfinished = true;
        for chunk in bytes.as_ref().chunks(BUFFER) {
            let sent = self.send(chunk).await;
            self.connection.check(sent).await?;
        }
        self.is_write_unfinished = false;
        Ok(())
    }

    /// Puts the file in place, or unpacks the archive.
    pub async fn finish(self) -> Result<()> {
        self.check_whole()?;
        detach(|caller| self.publish(caller)).await
    }

    async fn publish(mut self, caller: Caller) -> Result<()> {
        let queue = Arc::clone(&self.connection.queue);
        let _activity = queue.activity();
        let _lock = caller.unless_gone(queue.lock.write()).await?;
        let reply = async {
            self.send(&[]).await?;
            self.connection.stream.flush().await?;
            // A count, and at most one.
            decode::<Vec<Fingerprint>>(
                &read_all(&mut self.connection.stream, 1 + Fingerprint::SIZE as u64).await?,
            )
        };
        // After a failure, the check keeps the lock until the worker is dead.
        let fingerprints = caller.unless_gone(reply).await.map_err(io::Error::other).flatten();
        let fingerprints = self.connection.check(fingerprints).await?;
        self.sandbox.file_state().record(fingerprints);
        Ok(())
    }

    async fn send(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.connection.stream.write_u64_le(chunk.len() as u64).await?;
        self.connection.stream.write_all(chunk).await
    }

    fn check_whole(&self) -> Result<()> {
        match &self.connection.failure {
            Some(error) => Err(error.clone()),
            None if self.is_write_unfinished => {
                Err(Error::request("a write was dropped half way").with_hint("Start the file again"))
            }
            None => Ok(()),
        }
    }
}

/// The stream to a worker that outlasts one call. The worker cleans up and exits when this is dropped.
#[derive(Debug)]
pub(super) struct Connection {
    pub stream: BufWriter<UnixStream>,
    /// Dropping these ends the stream, and later kills the worker.
    hang_up: Option<(ShutdownOnDrop, watch::Sender<()>)>,
    worker: JoinHandle<Result<()>>,
    queue: Arc<Queue>,
    failure: Option<Error>,
}

impl Connection {
    fn start(sandbox: &Sandbox, call: FileCall, slot: OwnedSemaphorePermit) -> Result<Self> {
        let ((stream, sockets), (caller_guard, caller)) = (WorkerSockets::new()?, Caller::pair());
        let (sandbox, queue) = (sandbox.clone(), Arc::clone(&sandbox.file_state().queue));
        let hang_up = Some((sockets.hang_up(), caller_guard));
        let worker = tokio::spawn(async move {
            let _permits = (slot, caller.unless_gone(sandbox.file_state().queue.workers.acquire()).await?);
            sandbox.supervise(&call, sockets, &caller).await
        });
        Ok(Self { stream: BufWriter::new(stream), hang_up, worker, queue, failure: None })
    }

    /// Waits for the byte that says that the worker has begun.
    pub async fn ready(&mut self) -> Result<()> {
        let ready = self.stream.read_u8().await;
        self.check(ready).await.map(drop)
    }

    /// For a stream that has ended, and whose length was not known. Only the worker's exit shows that it was whole.
    async fn end(&mut self) -> Result<()> {
        self.check(Ok(())).await?;
        let ending = (&mut self.worker).await.doing("finish a file call").flatten();
        ending.map_err(|error| self.fail(error))
    }

    /// Every later call gets this error too.
    fn fail(&mut self, error: Error) -> Error {
        self.hang_up = None;
        self.failure.insert(error).clone()
    }

    /// When the stream breaks, it is the worker that knows why.
    pub async fn check<T>(&mut self, result: io::Result<T>) -> Result<T> {
        let cause = match (&self.failure, result) {
            (Some(error), _) => return Err(error.clone()),
            (None, Ok(value)) => return Ok(value),
            (None, Err(cause)) => cause,
        };
        self.hang_up = None;
        let ending = (&mut self.worker).await.doing("finish a file call").flatten();
        Err(self.fail(ending.err().unwrap_or_else(|| TransferError::Stream(cause).into())))
    }
}
