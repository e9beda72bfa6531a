//! The guest's standard streams: fresh pipes or a private terminal, relayed.

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::SpecialCodeIndex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::child::Input;
use super::{Chunk, Event};
use crate::output::Capture;

const EOF_INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);
const CHUNK: usize = 64 << 10;
/// More than a pipe can hold. It bounds the last read if another command was handed the pipe.
const MAX_BACKLOG: usize = 16 << 20;

/// The supervisor's ends of the streams.
#[derive(Debug, Default)]
pub(super) struct StdioPipes {
    pub stdin: Option<StdinPipe>,
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    /// An interpreter's.
    pub replies: Option<OwnedFd>,
}

#[derive(Debug)]
pub(super) struct StdinPipe {
    /// Goes ahead of the input.
    pub preface: Vec<u8>,
    writer: OwnedFd,
    /// A pipe that keeps a reader never raises SIGPIPE, which the caller may not ignore.
    /// A terminal has none.
    reader: Option<OwnedFd>,
}

/// A [`StdinPipe`] for many writes.
pub(super) struct StdinWriter {
    writer: AsyncFd<OwnedFd>,
    _reader: Option<OwnedFd>,
}

impl StdioPipes {
    /// From the descriptors that a command sends, in their order.
    pub fn pipes(fds: Vec<OwnedFd>) -> Self {
        let mut fds = fds.into_iter();
        let stdin = fds.next().map(|writer| StdinPipe { preface: Vec::new(), writer, reader: fds.next() });
        Self { stdin, stdout: fds.next(), stderr: fds.next(), replies: fds.next() }
    }

    pub fn terminal(master: &OwnedFd) -> io::Result<Self> {
        let stdin = Some(StdinPipe { preface: Vec::new(), writer: master.try_clone()?, reader: None });
        Ok(Self { stdin, stdout: Some(master.try_clone()?), ..Self::default() })
    }
}

pub(super) fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    crate::jail::register_fd(fd, interest)
}

impl StdinWriter {
    pub async fn write(&self, bytes: &[u8]) -> io::Result<()> {
        write_all(&self.writer, bytes).await
    }
}

impl StdinPipe {
    pub fn open(self) -> io::Result<StdinWriter> {
        Ok(StdinWriter { writer: watch(self.writer, Interest::WRITABLE)?, _reader: self.reader })
    }

    /// Writes all of `input`, then an end of file.
    pub async fn feed(self, input: Input) -> io::Result<()> {
        let mut preface = &self.preface[..];
        if !preface.is_empty() {
            // Written without yielding to the runtime. The pipe is empty, so it takes `PIPE_BUF` bytes at
            // once.
            preface =
                &preface[rustix::io::write(&self.writer, &preface[..preface.len().min(libc::PIPE_BUF)])?..];
        }
        if preface.is_empty() && matches!(input, Input::Empty) && self.reader.is_some() {
            return Ok(());
        }
        let writer = watch(self.writer, Interest::WRITABLE)?;
        write_all(&writer, preface).await?;
        match input {
            Input::Empty => {}
            Input::Bytes(bytes) => write_all(&writer, &bytes).await?,
            Input::Stream(mut chunks) => {
                while let Some(bytes) = chunks.recv().await {
                    if self.reader.is_none() {
                        // Yield, so that a resize that was requested before this input is applied before it.
                        tokio::task::yield_now().await;
                    }
                    write_all(&writer, &bytes).await?;
                }
            }
        }
        // A pipe's end lasts, but a Ctrl-D is used up by one read, or lost when the mode changes.
        while self.reader.is_none() {
            let end = rustix::termios::tcgetattr(&writer)?.special_codes[SpecialCodeIndex::VEOF];
            write_all(&writer, &[end]).await?;
            tokio::time::sleep(EOF_INTERVAL).await;
        }
        Ok(())
    }
}

async fn write_all(writer: &AsyncFd<OwnedFd>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let mut ready = writer.writable().await?;
        // `EPOLLHUP` never clears, so waiting for room after one would spin.
        let is_closed = ready.ready().is_write_closed();
        match ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
            Ok(written) => bytes = &bytes[written?..],
            Err(_) if is_closed => return Err(io::ErrorKind::BrokenPipe.into()),
            Err(_) => {}
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

/// One output stream.
struct OutputPipe {
    reader: Option<AsyncFd<OwnedFd>>,
    capture: Capture,
    event: fn(Chunk) -> Event,
    /// The start of a character that the last chunk left unfinished.
    carry: Vec<u8>,
    /// `EPOLLHUP` never clears, so a stream that is opened again after one is not waited on.
    is_hung_up: bool,
}

impl OutputPipe {
    /// Resolves when a read may find something.
    async fn wait(&mut self) {
        match &self.reader {
            // Readiness is cleared only by a read that finds nothing.
            Some(reader) => {
                self.is_hung_up =
                    reader.readable().await.map_or(true, |ready| ready.ready().is_read_closed());
            }
            None => pending().await,
        }
    }

    /// Reads once. `is_final` asks the kernel even if the runtime has seen no event yet.
    fn read(&mut self, buffer: &mut Vec<u8>, is_final: bool) -> usize {
        let Some(reader) = &self.reader else { return 0 };
        buffer.clear();
        let mut read = |fd: &OwnedFd| Ok(rustix::io::read(fd, rustix::buffer::spare_capacity(buffer))?);
        match if is_final { read(reader.get_ref()) } else { reader.try_io(Interest::READABLE, read) } {
            Ok(1..) => self.capture.push(buffer),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && !is_final && !self.is_hung_up => {}
            // A terminal ends with EIO.
            _ => self.reader = None,
        }
        buffer.len()
    }
}

/// Both output streams, captured and, if anyone listens, passed on as events.
pub(super) struct OutputRelay {
    pipes: [OutputPipe; 2],
    events: Option<mpsc::Sender<Event>>,
    buffer: Vec<u8>,
}

impl OutputRelay {
    pub fn new(
        readers: [Option<OwnedFd>; 2],
        cap: u64,
        events: Option<mpsc::Sender<Event>>,
    ) -> io::Result<Self> {
        let pipe = |reader: Option<OwnedFd>, event: fn(Chunk) -> Event| {
            let reader = reader.map(|fd| watch(fd, Interest::READABLE)).transpose()?;
            io::Result::Ok(OutputPipe {
                reader,
                capture: Capture::new(cap),
                event,
                carry: Vec::new(),
                is_hung_up: false,
            })
        };
        let [stdout, stderr] = readers;
        let pipes = [pipe(stdout, Event::Stdout)?, pipe(stderr, Event::Stderr)?];
        Ok(Self { pipes, events, buffer: Vec::with_capacity(CHUNK) })
    }

    /// Moves one chunk from each stream that has one. Dropping the future loses nothing.
    pub async fn relay_once(&mut self) {
        let [stdout, stderr] = &mut self.pipes;
        tokio::select! {
            () = stdout.wait() => {}
            () = stderr.wait() => {}
        }
        for index in 0..2 {
            self.relay(index, false).await;
        }
        tokio::task::coop::consume_budget().await;
    }

    pub fn is_over(&self) -> bool {
        self.pipes.iter().any(|pipe| pipe.capture.is_over())
    }

    /// Captures what has been written so far, and sends no events.
    pub fn catch_up(&mut self) {
        for pipe in &mut self.pipes {
            let waiting = pipe.reader.as_ref().and_then(|reader| rustix::io::ioctl_fionread(reader).ok());
            let mut left = waiting.unwrap_or(0);
            while left > 0 && pipe.reader.is_some() {
                left = left.saturating_sub(pipe.read(&mut self.buffer, true) as u64);
            }
        }
    }

    /// As [`catch_up`](Self::catch_up), with events. Dropping the future loses nothing.
    pub async fn relay_waiting(&mut self) {
        for index in 0..2 {
            // A terminal counts its bytes only once a poll or a read has made it process them.
            if let Some(reader) = &self.pipes[index].reader {
                let _ = poll(&mut [PollFd::new(reader, PollFlags::IN)], Some(&Timespec::default()));
            }
            let reader = self.pipes[index].reader.as_ref();
            let mut left = reader.and_then(|reader| rustix::io::ioctl_fionread(reader).ok()).unwrap_or(0);
            while left > 0 && self.pipes[index].reader.is_some() {
                left = left.saturating_sub(self.relay(index, true).await as u64);
            }
        }
    }

    /// Sends the events from here on to another listener, or to none.
    pub fn set_events(&mut self, events: Option<mpsc::Sender<Event>>) {
        if events.is_none() {
            // The rest of that character will go to no listener.
            self.pipes.iter_mut().for_each(|pipe| pipe.carry.clear());
        }
        self.events = events;
    }

    /// Forgets what has been captured, and keeps up to `cap` bytes of each stream from here on.
    pub fn set_cap(&mut self, cap: u64) {
        self.pipes.iter_mut().for_each(|pipe| pipe.capture = Capture::new(cap));
    }

    /// What has been captured, with room for as much again.
    pub fn take(&mut self) -> [Capture; 2] {
        self.pipes.each_mut().map(|pipe| pipe.capture.take())
    }

    /// Takes what is left in the streams, now that their writers are dead.
    pub async fn finish(&mut self) {
        for index in 0..2 {
            let mut total = 0;
            while self.pipes[index].reader.is_some() && total < MAX_BACKLOG {
                total += self.relay(index, true).await;
            }
            let pipe = &mut self.pipes[index];
            if let Some(events) = self.events.as_ref().filter(|_| !pipe.carry.is_empty()) {
                let _ = events.send((pipe.event)(Chunk::last(std::mem::take(&mut pipe.carry)))).await;
            }
        }
    }

    async fn relay(&mut self, index: usize, is_final: bool) -> usize {
        // Reserve room in the channel before reading. That gives backpressure, and a cancelled wait loses no
        // chunk.
        let permit = match &self.events {
            Some(events) => events.reserve().await.ok(),
            None => None,
        };
        let pipe = &mut self.pipes[index];
        let length = pipe.read(&mut self.buffer, is_final);
        if let Some(permit) = permit.filter(|_| length > 0) {
            permit.send((pipe.event)(Chunk::after(&mut pipe.carry, &self.buffer)));
        }
        length
    }
}
