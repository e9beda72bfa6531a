//! The guest's standard streams: fresh pipes or a private terminal, relayed.

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::termios::SpecialCodeIndex;
use tokio::io::Interest;
use tokio::sync::mpsc;

use super::child::Input;
use super::pipe::{Pipe, PipeEnd, SpliceGate};
use super::{Chunk, Event};
use crate::output::Capture;

const EOF_INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);
/// More than a pipe can hold. It bounds the last read if another command was handed the pipe.
const MAX_BACKLOG: u64 = 16 << 20;

/// The supervisor's ends of the streams.
#[derive(Debug, Default)]
pub(super) struct StdioPipes {
    pub stdin: Option<StdinPipe>,
    pub stdout: Option<PipeEnd>,
    pub stderr: Option<PipeEnd>,
    /// An interpreter's.
    pub replies: Option<PipeEnd>,
}

#[derive(Debug)]
pub(super) struct StdinPipe {
    /// Goes ahead of the input.
    pub preface: Vec<u8>,
    writer: PipeEnd,
    /// A pipe that keeps a reader never raises SIGPIPE, which the caller may not ignore.
    /// A terminal has none.
    reader: Option<PipeEnd>,
}

/// A [`StdinPipe`] for many writes.
pub(super) struct StdinWriter {
    writer: Pipe,
    _reader: Option<PipeEnd>,
}

impl StdioPipes {
    /// From the descriptors that a command sends, in their order.
    pub fn pipes(fds: Vec<OwnedFd>, gate: &Arc<SpliceGate>) -> Self {
        let mut fds = fds.into_iter().map(|fd| PipeEnd::new(fd, gate));
        let stdin = fds.next().map(|writer| StdinPipe { preface: Vec::new(), writer, reader: fds.next() });
        Self { stdin, stdout: fds.next(), stderr: fds.next(), replies: fds.next() }
    }

    /// Nothing holds a terminal's lock while it sleeps, so its gate never opens.
    pub fn terminal(master: &OwnedFd) -> io::Result<Self> {
        let end = || master.try_clone().map(|fd| PipeEnd::new(fd, &Arc::default()));
        let stdin = Some(StdinPipe { preface: Vec::new(), writer: end()?, reader: None });
        Ok(Self { stdin, stdout: Some(end()?), ..Self::default() })
    }
}

impl StdinWriter {
    pub async fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await
    }
}

impl StdinPipe {
    /// The ends for writing and for reading, of a pipe that a guest in another sandbox will write to.
    pub fn into_shared(self) -> Option<(PipeEnd, PipeEnd)> {
        Some((self.writer.into_shared(), self.reader?.into_shared()))
    }

    pub fn open(self) -> io::Result<StdinWriter> {
        Ok(StdinWriter { writer: self.writer.watch(Interest::WRITABLE)?, _reader: self.reader })
    }

    /// Writes all of `input`, then an end of file.
    pub async fn feed(self, input: Input) -> io::Result<()> {
        let mut preface = &self.preface[..];
        if !preface.is_empty() {
            // Written without yielding to the runtime. The pipe is empty, so it takes `PIPE_BUF` bytes at
            // once.
            preface = &preface[self.writer.write_now(&preface[..preface.len().min(libc::PIPE_BUF)])?..];
        }
        if preface.is_empty() && matches!(input, Input::Empty) && self.reader.is_some() {
            return Ok(());
        }
        let writer = self.writer.watch(Interest::WRITABLE)?;
        writer.write_all(preface).await?;
        match input {
            Input::Empty => {}
            Input::Bytes(bytes) => writer.write_all(&bytes).await?,
            Input::Stream(mut chunks) => {
                while let Some(bytes) = chunks.recv().await {
                    if self.reader.is_none() {
                        // Yield, so that a resize that was requested before this input is applied before it.
                        tokio::task::yield_now().await;
                    }
                    writer.write_all(&bytes).await?;
                }
            }
        }
        // A pipe's end lasts, but a Ctrl-D is used up by one read, or lost when the mode changes.
        while self.reader.is_none() {
            let end = rustix::termios::tcgetattr(&writer)?.special_codes[SpecialCodeIndex::VEOF];
            writer.write_all(&[end]).await?;
            tokio::time::sleep(EOF_INTERVAL).await;
        }
        Ok(())
    }
}

/// One output stream.
struct OutputPipe {
    reader: Option<Pipe>,
    capture: Capture,
    event: fn(Chunk) -> Event,
    /// The start of a character that the last chunk left unfinished.
    carry: Vec<u8>,
}

impl OutputPipe {
    /// Resolves when a read may find something.
    async fn wait(&mut self) {
        match &mut self.reader {
            Some(reader) => reader.readable().await,
            None => pending().await,
        }
    }

    /// Reads once. `is_final` asks the kernel even if the runtime has seen no event yet.
    async fn read(&mut self, buffer: &mut Vec<u8>, is_final: bool) -> usize {
        let Some(reader) = &mut self.reader else { return 0 };
        buffer.clear();
        match if is_final { reader.read_now(buffer).await } else { reader.try_read(buffer) } {
            Ok(1..) => self.capture.push(buffer),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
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
        readers: [Option<PipeEnd>; 2],
        cap: u64,
        events: Option<mpsc::Sender<Event>>,
    ) -> io::Result<Self> {
        let pipe = |reader: Option<PipeEnd>, event: fn(Chunk) -> Event| {
            let reader = reader.map(|end| end.watch(Interest::READABLE)).transpose()?;
            io::Result::Ok(OutputPipe { reader, capture: Capture::new(cap), event, carry: Vec::new() })
        };
        let [stdout, stderr] = readers;
        let pipes = [pipe(stdout, Event::Stdout)?, pipe(stderr, Event::Stderr)?];
        Ok(Self { pipes, events, buffer: Vec::new() })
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

    /// Takes what has been written so far. Dropping the future loses nothing.
    pub async fn relay_waiting(&mut self) {
        for index in 0..2 {
            self.drain(index, self.pipes[index].reader.as_ref().map_or(0, Pipe::waiting)).await;
        }
    }

    /// As [`relay_waiting`](Self::relay_waiting), with no events.
    pub async fn catch_up(&mut self) {
        let events = self.events.take();
        self.relay_waiting().await;
        self.events = events;
    }

    async fn drain(&mut self, index: usize, mut most: u64) {
        while most > 0 {
            match self.relay(index, true).await {
                0 => return,
                length => most = most.saturating_sub(length as u64),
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
            self.drain(index, MAX_BACKLOG).await;
            self.pipes[index].reader = None;
            let pipe = &mut self.pipes[index];
            if let Some(events) = self.events.as_ref().filter(|_| !pipe.carry.is_empty()) {
                let _ = events.send((pipe.event)(Chunk::last(std::mem::take(&mut pipe.carry)))).await;
            }
        }
    }

    async fn relay(&mut self, index: usize, is_final: bool) -> usize {
        if self.pipes[index].reader.is_none() {
            return 0;
        }
        // Reserve room in the channel before reading. That gives backpressure, and a cancelled wait loses no
        // chunk.
        let permit = match &self.events {
            Some(events) => events.reserve().await.ok(),
            None => None,
        };
        let pipe = &mut self.pipes[index];
        let length = pipe.read(&mut self.buffer, is_final).await;
        if let Some(permit) = permit.filter(|_| length > 0) {
            permit.send((pipe.event)(Chunk::after(&mut pipe.carry, &self.buffer)));
        }
        length
    }
}
