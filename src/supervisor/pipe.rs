//! The supervisor's end of a pipe or a terminal that it shares with a guest.
//!
//! `splice` and `sendfile` can sleep while they hold a pipe's lock. Every read, write and close of that pipe then
//! waits, in spite of `O_NONBLOCK`. So once a sandbox has made such a call, those run on threads of their own, where a
//! stall costs only that sandbox.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::jail::register_fd;
use crate::{Error, ErrorCode, Result};

/// The most that one read takes, or one thread writes.
const CHUNK: usize = 64 << 10;
/// The most that a pipe holds, unless the host has changed `fs.pipe-max-size`.
const MAX_PIPE_BYTES: u64 = 1 << 20;
/// How long a command's result waits for output behind a lock, which a process that outlives the command may hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// With this many threads waiting for it, a sandbox gets no more pipes.
const MAX_THREADS: usize = 256;
const THREAD_STACK: usize = 128 << 10;
/// How long to wait after a thread could not be made.
const RETRY: Duration = Duration::from_millis(10);

/// Whether a sandbox's guests may call `splice` and `sendfile`. Init holds the first such call until this is open.
#[derive(Debug, Default)]
pub(super) struct SpliceGate {
    is_open: RwLock<bool>,
    threads: AtomicUsize,
}

impl SpliceGate {
    /// Waits for the reads and writes that rely on its being closed.
    pub fn open(&self) {
        *self.is_open.write().unwrap_or_else(PoisonError::into_inner) = true;
    }

    pub fn check_room(&self) -> Result<()> {
        if self.threads.load(Ordering::Relaxed) < MAX_THREADS {
            return Ok(());
        }
        let cause = format!("the sandbox's processes keep {MAX_THREADS} pipes of its commands locked");
        Err(Error::new(ErrorCode::OverQuota, cause).with_hint("Stop its background processes"))
    }

    /// It stays closed while the guard lasts.
    fn keep_closed(&self) -> Option<RwLockReadGuard<'_, bool>> {
        Some(self.is_open.read().unwrap_or_else(PoisonError::into_inner)).filter(|is_open| !**is_open)
    }

    /// Not on the runtime's blocking threads, which all sandboxes share.
    pub fn on_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let ((sender, receiver), gate) = (oneshot::channel(), self.clone());
        let run = move || {
            // A write can outlast the pipe's last reader, and the caller may not ignore the signal.
            let _ = SigSet::from(Signal::SIGPIPE).thread_block();
            gate.threads.fetch_add(1, Ordering::Relaxed);
            let _ = sender.send(work());
            gate.threads.fetch_sub(1, Ordering::Relaxed);
        };
        let _ = std::thread::Builder::new().name("stockade-pipe".into()).stack_size(THREAD_STACK).spawn(run);
        receiver
    }
}

/// `Interrupted` means that no thread could be made.
async fn thread_result<T>(result: &mut oneshot::Receiver<io::Result<T>>) -> io::Result<T> {
    result.await.unwrap_or_else(|_| Err(io::ErrorKind::Interrupted.into()))
}

/// No runtime watches it.
#[derive(Debug)]
pub(super) struct PipeEnd {
    /// Only `drop` takes it.
    fd: Option<Arc<OwnedFd>>,
    gate: Arc<SpliceGate>,
}

impl PipeEnd {
    pub fn new(fd: OwnedFd, gate: &Arc<SpliceGate>) -> Self {
        Self { fd: Some(fd.into()), gate: gate.clone() }
    }

    /// For a pipe that two sandboxes have. Either could hold its lock, so no gate speaks for it.
    pub fn into_shared(mut self) -> Self {
        self.gate = Arc::default();
        self.gate.open();
        self
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_deref().map(AsFd::as_fd)
    }

    /// Whether all of the other end's descriptors are closed. A poll takes no lock.
    pub fn is_hung_up(&self) -> bool {
        let mut fds = Vec::from_iter(self.fd().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::empty())));
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }

    pub fn watch(self, interest: Interest) -> io::Result<Pipe> {
        let fd = self.fd.clone().ok_or(io::ErrorKind::NotConnected)?;
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Pipe { watched: register_fd(fd, interest)?, end: self, read: ThreadRead::None, is_hung_up: false })
    }

    /// For a pipe that is known to have room. It writes nothing if that could wait for the lock.
    pub fn write_now(&self, bytes: &[u8]) -> io::Result<usize> {
        match self.fd.as_ref().zip(self.gate.keep_closed()) {
            Some((fd, _closed)) => Ok(rustix::io::write(fd, bytes)?),
            None => Ok(0),
        }
    }
}

impl Drop for PipeEnd {
    fn drop(&mut self) {
        // If no thread can be made, the descriptor is leaked.
        let fd = ManuallyDrop::new(self.fd.take());
        let close = move || drop(ManuallyDrop::into_inner(fd));
        match self.gate.keep_closed() {
            Some(_closed) => close(),
            None => drop(self.gate.on_thread(close)),
        }
    }
}

/// A [`PipeEnd`] that the runtime watches. Dropping the future of a read loses nothing.
pub(super) struct Pipe {
    /// Dropped first, so that it is not the one that closes the descriptor.
    watched: AsyncFd<Arc<OwnedFd>>,
    end: PipeEnd,
    read: ThreadRead,
    /// `EPOLLHUP` never clears, so a pipe that is opened again after one is not waited on.
    is_hung_up: bool,
}

#[derive(Default)]
enum ThreadRead {
    #[default]
    None,
    Running(oneshot::Receiver<io::Result<Vec<u8>>>),
    Done(io::Result<Vec<u8>>),
}

impl Pipe {
    pub fn unwatch(self) -> PipeEnd {
        self.end
    }

    /// Adds the next bytes to `buffer`. It has ended if there are none.
    pub async fn read(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        loop {
            self.readable().await;
            match self.try_read(buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                done => return done,
            }
        }
    }

    /// Resolves when [`try_read`](Self::try_read) may find something.
    pub async fn readable(&mut self) {
        while let ThreadRead::None = self.read {
            let mut ready = match self.watched.readable().await {
                Ok(ready) => ready,
                Err(cause) => return self.read = ThreadRead::Done(Err(cause)),
            };
            self.is_hung_up = ready.ready().is_read_closed();
            if self.end.gate.keep_closed().is_some() {
                return;
            }
            match self.start_thread_read() {
                ThreadRead::None if self.is_hung_up => self.read = ThreadRead::Done(Ok(Vec::new())),
                ThreadRead::None => ready.clear_ready(),
                running => self.read = running,
            }
        }
        self.finish_thread_read().await;
    }

    /// As [`read`](Self::read), or `WouldBlock`.
    pub fn try_read(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        if let (ThreadRead::None, Some(_closed)) = (&self.read, self.end.gate.keep_closed()) {
            // Readiness is cleared only by a read that finds nothing.
            return match self.watched.try_io(Interest::READABLE, |fd| read_chunk(fd, buffer)) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && self.is_hung_up => Ok(0),
                done => done,
            };
        }
        self.take_thread_read(buffer)
    }

    /// As [`try_read`](Self::try_read), and it asks the kernel even if the runtime has seen no event yet.
    pub async fn read_now(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        if let ThreadRead::None = self.read {
            if let Some(_closed) = self.end.gate.keep_closed() {
                return read_chunk(self.watched.get_ref(), buffer);
            }
            self.read = self.start_thread_read();
        }
        let _ = tokio::time::timeout(LOCK_TIMEOUT, self.finish_thread_read()).await;
        self.take_thread_read(buffer)
    }

    /// The most bytes that have been written and not read.
    pub fn waiting(&self) -> u64 {
        match self.end.gate.keep_closed() {
            // A terminal counts its bytes only once a poll or a read has made it process them.
            Some(_closed) if self.has_events() => rustix::io::ioctl_fionread(self).unwrap_or(0),
            Some(_) => 0,
            None => MAX_PIPE_BYTES + CHUNK as u64,
        }
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.watched.writable().await?;
            let inline = self.end.gate.keep_closed().map(|_closed| rustix::io::write(self, bytes));
            let written = match inline {
                Some(written) => written.map_err(Into::into),
                None => {
                    let (fd, chunk) =
                        (self.watched.get_ref().clone(), bytes[..bytes.len().min(CHUNK)].to_vec());
                    thread_result(&mut self.end.gate.on_thread(move || Ok(rustix::io::write(fd, &chunk)?)))
                        .await
                }
            };
            match written {
                Ok(written) => bytes = &bytes[written..],
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => tokio::time::sleep(RETRY).await,
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(cause),
                // `EPOLLHUP` never clears, so waiting for room after one would spin.
                Err(_) if ready.ready().is_write_closed() => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_) => ready.clear_ready(),
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// A poll takes no lock.
    fn has_events(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    fn start_thread_read(&self) -> ThreadRead {
        if !self.has_events() {
            return ThreadRead::None;
        }
        let (fd, mut bytes) = (self.watched.get_ref().clone(), Vec::new());
        ThreadRead::Running(self.end.gate.on_thread(move || read_chunk(&fd, &mut bytes).map(|_| bytes)))
    }

    async fn finish_thread_read(&mut self) {
        let ThreadRead::Running(result) = &mut self.read else { return };
        match thread_result(result).await {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {
                self.read = ThreadRead::None;
                tokio::time::sleep(RETRY).await;
            }
            done => self.read = ThreadRead::Done(done),
        }
    }

    fn take_thread_read(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        match std::mem::take(&mut self.read) {
            ThreadRead::Done(read) => read.inspect(|bytes| buffer.extend(bytes)).map(|bytes| bytes.len()),
            other => {
                self.read = other;
                Err(io::ErrorKind::WouldBlock.into())
            }
        }
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watched.get_ref().as_fd()
    }
}

fn read_chunk(fd: &OwnedFd, buffer: &mut Vec<u8>) -> io::Result<usize> {
    buffer.reserve(CHUNK);
    Ok(rustix::io::read(fd, spare_capacity(buffer))?)
}
