//! The host's end of a file that is streamed into or out of a sandbox.

use std::io;
use std::path::Path;

use rustix::net::{Shutdown, shutdown};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;

use super::calls::{read_all, socket_pair};
use super::names;
use super::stream::{BUFFER, Fault};
use crate::error::Context;
use crate::wire::decode;
use crate::wire::files::{Call, Mark};
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// Opens a file of any size, to be read in chunks within 10 minutes.
    pub async fn open_file(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        let call = Call::Open { path: names::locate_file(path.as_ref())?.into() };
        let mut line = Line::start(self, call)?;
        let size = line.stream.read_u64_le().await;
        let size = line.check(size).await?;
        Ok(FileReader { line, size, left: size })
    }

    /// Starts a file of any size, to be written in chunks within 10 minutes.
    ///
    /// The file and its parent folders appear at [`FileWriter::finish`]. A file that exists is then
    /// replaced in one step and keeps its permission bits. So the disk needs room for both versions,
    /// the guest must be able to write the file and its folder, and hard links keep the old content.
    pub async fn create_file(&self, path: impl AsRef<Path>) -> Result<FileWriter> {
        let call = Call::Create { path: names::locate_file(path.as_ref())?.into() };
        let mut line = Line::start(self, call)?;
        let ready = line.stream.read_u8().await;
        line.check(ready).await?;
        Ok(FileWriter { line, sandbox: self.clone(), is_torn: false })
    }
}

/// A file on its way out of a sandbox, which it keeps alive. See [`Sandbox::open_file`].
#[derive(Debug)]
pub struct FileReader {
    line: Line,
    size: u64,
    left: u64,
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
        let mut chunk = Vec::with_capacity(BUFFER);
        let read = match (&mut self.line.stream).take(self.left).read_buf(&mut chunk).await {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        self.left -= self.line.check(read).await? as u64;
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
        self.is_torn = true;
        for chunk in bytes.as_ref().chunks(BUFFER) {
            let sent = self.send(chunk).await;
            self.line.check(sent).await?;
        }
        self.is_torn = false;
        Ok(())
    }

    /// Puts the file in place.
    pub async fn finish(mut self) -> Result<()> {
        self.check_whole()?;
        let reply = async {
            self.send(&[]).await?;
            self.line.stream.flush().await?;
            decode::<Mark>(&read_all(&mut self.line.stream, Mark::SIZE as u64).await?)
        };
        let mark = reply.await;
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
    worker: JoinHandle<Result<()>>,
    failure: Option<Error>,
}

impl Line {
    fn start(sandbox: &Sandbox, call: Call) -> Result<Self> {
        let ((ours, theirs), sandbox) = (socket_pair()?, sandbox.clone());
        let worker = tokio::spawn(async move { sandbox.work(&call, theirs).await });
        Ok(Self { stream: BufWriter::new(ours), worker, failure: None })
    }

    /// When the stream breaks, it is the worker that knows why.
    async fn check<T>(&mut self, result: io::Result<T>) -> Result<T> {
        let cause = match (&self.failure, result) {
            (Some(error), _) => return Err(error.clone()),
            (None, Ok(value)) => return Ok(value),
            (None, Err(cause)) => cause,
        };
        self.hang_up();
        let ending = (&mut self.worker).await.doing("finish a file call").flatten();
        Err(self.failure.insert(ending.err().unwrap_or_else(|| Fault::Stream(cause).into())).clone())
    }

    /// Closing would not be enough, since a fork of the caller may hold a copy of the socket.
    fn hang_up(&self) {
        // Fails only when the worker is gone already.
        let _ = shutdown(self.stream.get_ref(), Shutdown::Both);
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.hang_up();
    }
}
