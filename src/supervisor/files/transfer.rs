//! The host's end of a file that is streamed into or out of a sandbox.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::task::JoinHandle;

use super::calls::read_all;
use super::exchange::{Caller, Ends, ShutdownOnDrop, detach};
use super::queue::Queue;
use crate::error::Context;
use crate::fs::names;
use crate::fs::stream::{BUFFER, Fault};
use crate::wire::decode;
use crate::wire::files::{Call, Inode, Mark};
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// Opens a file of any size, to be read in chunks within 10 minutes. No later file call changes
    /// what is read.
    ///
    /// A sandbox has up to 63 streams open, and another waits for one to end. If all of them are idle for
    /// 5 seconds, that is [`OverQuota`](crate::ErrorCode::OverQuota).
    pub async fn open_file(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        let call = Call::Open { path: names::locate_file(path.as_ref())?.into() };
        let reader = |mut line: Line| async move {
            let stream = &mut line.stream;
            let header = async {
                Ok((stream.read_u64_le().await?, (stream.read_u64_le().await?, stream.read_u64_le().await?)))
            };
            let header = header.await;
            let (size, file) = line.check(header).await?;
            Ok(FileReader {
                protection: (size > 0).then(|| line.queue.protect(file)),
                line,
                size,
                left: size,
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
        let call = Call::Create { path: names::locate_file(path.as_ref())?.into() };
        let sandbox = self.clone();
        let writer = |mut line: Line| async move {
            let ready = line.stream.read_u8().await;
            line.check(ready).await?;
            Ok(FileWriter { line, sandbox, is_torn: false })
        };
        self.open_stream(call, writer).await
    }

    /// Holds the lock only until `opened` has heard that the worker has its file.
    async fn open_stream<T: Send + 'static, F>(
        &self,
        call: Call,
        opened: impl FnOnce(Line) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let sandbox = self.clone();
        let open = async move {
            let queue = &sandbox.notes().queue;
            let place = queue.place_for_stream().await?;
            let _activity = queue.activity();
            let _lock = queue.lock.read().await;
            opened(Line::start(&sandbox, call, place)?).await
        };
        detach(|caller| async move { caller.unless_gone(open).await? }).await
    }
}

/// A file on its way out of a sandbox, which it keeps alive. See [`Sandbox::open_file`].
#[derive(Debug)]
pub struct FileReader {
    line: Line,
    size: u64,
    left: u64,
    /// Held while bytes are left.
    protection: Option<Arc<Inode>>,
}

impl FileReader {
    /// The file's length when it was opened, which is what the chunks add up to. Holes count, so
    /// this can be far more than the sandbox's disk holds.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The next bytes, at most 64 KiB, or `None` once all have come. A file that shrinks or a sandbox
    /// that stops is an error, never an early end. Dropping the future loses nothing.
    pub async fn next_chunk(&mut self) -> Result<Option<Vec<u8>>> {
        if self.left == 0 {
            return Ok(None);
        }
        let _activity = self.line.queue.activity();
        let mut chunk = Vec::with_capacity(BUFFER);
        let read = match (&mut self.line.stream).take(self.left).read_buf(&mut chunk).await {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        self.left -= self.line.check(read).await? as u64;
        self.protection.take_if(|_| self.left == 0);
        Ok(Some(chunk))
    }
}

/// A file on its way into a sandbox, which it keeps alive. See [`Sandbox::create_file`].
///
/// Dropping it before [`finish`](Self::finish) leaves the sandbox as it was.
#[derive(Debug)]
#[must_use = "the file appears only when `finish` is called"]
pub struct FileWriter {
    line: Line,
    sandbox: Sandbox,
    /// A write began and did not end, so an unknown part of it was sent.
    is_torn: bool,
}

impl FileWriter {
    /// Adds bytes to the file. A failure, such as a full disk, may show only at a later call. After a
    /// failure, or if this future is dropped half way, every later call fails.
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.check_whole()?;
        let _activity = self.line.queue.activity();
        self.is_torn = true;
        for chunk in bytes.as_ref().chunks(BUFFER) {
            let sent = self.send(chunk).await;
            self.line.check(sent).await?;
        }
        self.is_torn = false;
        Ok(())
    }

    /// Puts the file in place.
    pub async fn finish(self) -> Result<()> {
        self.check_whole()?;
        detach(|caller| self.publish(caller)).await
    }

    async fn publish(mut self, caller: Caller) -> Result<()> {
        let queue = Arc::clone(&self.line.queue);
        let _activity = queue.activity();
        let _lock = caller.unless_gone(queue.lock.write()).await?;
        let reply = async {
            self.send(&[]).await?;
            self.line.stream.flush().await?;
            decode::<Mark>(&read_all(&mut self.line.stream, Mark::SIZE as u64).await?)
        };
        // After a failure, the check keeps the lock until the worker is dead.
        let mark = caller.unless_gone(reply).await.map_err(io::Error::other).flatten();
        let mark = self.line.check(mark).await?;
        self.sandbox.notes().record(vec![mark]);
        Ok(())
    }

    async fn send(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.line.stream.write_u64_le(chunk.len() as u64).await?;
        self.line.stream.write_all(chunk).await
    }

    fn check_whole(&self) -> Result<()> {
        match &self.line.failure {
            Some(error) => Err(error.clone()),
            None if self.is_torn => Err(Error::request("a write was dropped half way. Start the file again")),
            None => Ok(()),
        }
    }
}

/// The stream to a worker that outlasts one call. The worker tidies up and ends when this is dropped.
#[derive(Debug)]
struct Line {
    stream: BufWriter<UnixStream>,
    /// Dropping these ends the stream, and later kills the worker.
    hang_up: Option<(ShutdownOnDrop, watch::Sender<()>)>,
    worker: JoinHandle<Result<()>>,
    queue: Arc<Queue>,
    failure: Option<Error>,
}

impl Line {
    fn start(sandbox: &Sandbox, call: Call, place: OwnedSemaphorePermit) -> Result<Self> {
        let ((stream, ends), (presence, caller)) = (Ends::new()?, Caller::pair());
        let (sandbox, queue) = (sandbox.clone(), Arc::clone(&sandbox.notes().queue));
        let hang_up = Some((ends.hang_up(), presence));
        let worker = tokio::spawn(async move {
            let _permits = (place, caller.unless_gone(sandbox.notes().queue.workers.acquire()).await?);
            sandbox.supervise(&call, ends, &caller).await
        });
        Ok(Self { stream: BufWriter::new(stream), hang_up, worker, queue, failure: None })
    }

    /// When the stream breaks, it is the worker that knows why.
    async fn check<T>(&mut self, result: io::Result<T>) -> Result<T> {
        let cause = match (&self.failure, result) {
            (Some(error), _) => return Err(error.clone()),
            (None, Ok(value)) => return Ok(value),
            (None, Err(cause)) => cause,
        };
        self.hang_up = None;
        let ending = (&mut self.worker).await.doing("finish a file call").flatten();
        Err(self.failure.insert(ending.err().unwrap_or_else(|| Fault::Stream(cause).into())).clone())
    }
}
