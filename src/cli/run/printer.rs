//! Writes to the caller's streams from a thread, so that a stalled reader cannot delay signal handling.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use rustix::io::Errno;
use stockade::Chunk;
use tokio::sync::Notify;

use crate::cli::signals::Signals;
use crate::console::{self, StdStream};

/// With this many writes queued, the guest's output is no longer read, which blocks the guest.
const MAX_QUEUED_WRITES: usize = 8;
/// A large payload is written in parts of this size, so that a slow reader still shows progress.
const WRITE_BYTES: usize = 64 << 10;

pub enum Payload {
    /// A chunk, and how many of its bytes to write.
    Chunk(Chunk, usize),
    Bytes(Vec<u8>),
}

/// Both streams share a queue, which keeps their order. The thread starts at the first write.
#[derive(Default)]
pub struct Printer {
    queue: Option<mpsc::Sender<(StdStream, Payload)>>,
    shared: Arc<WriterState>,
    is_abandoned: bool,
    is_stderr_mid_line: bool,
}

#[derive(Default)]
struct WriterState {
    waiting: AtomicUsize,
    failure: OnceLock<(StdStream, Errno)>,
    progress: Notify,
}

impl Printer {
    /// Queues a write. The queue is unbounded, so a caller that streams must check [`Self::has_capacity`]
    /// first.
    pub fn write(&mut self, stream: StdStream, payload: Payload) {
        let Some(last) = payload.bytes().last().filter(|_| !self.is_abandoned) else { return };
        if stream == StdStream::Stderr {
            self.is_stderr_mid_line = *last != b'\n';
        }
        let queue = self.queue.get_or_insert_with(|| {
            let (queue, payloads) = mpsc::channel();
            let shared = self.shared.clone();
            // If there is no thread, the send below fails.
            let _ = std::thread::Builder::new().name("output".into()).spawn(move || shared.drain(payloads));
            queue
        });
        self.shared.waiting.fetch_add(1, Ordering::SeqCst);
        if queue.send((stream, payload)).is_err() {
            self.shared.failure.get_or_init(|| (stream, Errno::AGAIN));
            self.shared.progress.notify_one();
            self.abandon();
        }
    }

    /// Prints one of Stockade's notes on stderr, starting a new line if need be.
    pub fn print_note(&mut self, message: &str) {
        let newline = if self.is_stderr_mid_line { "\n" } else { "" };
        self.write(StdStream::Stderr, format!("{newline}{}", console::format_note(message)).into());
    }

    pub fn has_capacity(&self) -> bool {
        self.waiting() < MAX_QUEUED_WRITES
    }

    /// Resolves when something was written or has failed since the last call.
    pub async fn progress(&self) {
        self.shared.progress.notified().await;
    }

    /// The first write that failed.
    pub fn failure(&self) -> Option<(StdStream, Errno)> {
        self.shared.failure.get().copied()
    }

    /// Stops waiting for the reader, and drops all later writes.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
    }

    /// Waits until all is written, or a signal ends the wait.
    pub async fn flush(&mut self, signals: &mut Signals) {
        while self.waiting() > 0 {
            let (is_stopping, stall_timeout) = (signals.status().is_some(), signals.stall_timeout());
            tokio::select! {
                () = self.progress() => {}
                () = signals.next() => self.is_abandoned = is_stopping,
                () = stall_timeout => self.abandon(),
            }
        }
    }

    fn waiting(&self) -> usize {
        if self.is_abandoned { 0 } else { self.shared.waiting.load(Ordering::SeqCst) }
    }
}

impl WriterState {
    fn drain(&self, payloads: mpsc::Receiver<(StdStream, Payload)>) {
        for (stream, payload) in payloads {
            for (index, step) in payload.bytes().chunks(WRITE_BYTES).enumerate() {
                if index > 0 {
                    self.progress.notify_one();
                }
                // After a failed write the stream gets nothing more, so its reader never sees a gap.
                if self.failure.get().is_none_or(|(failed, _)| *failed != stream)
                    && let Err(cause) = stream.write(step)
                {
                    self.failure.get_or_init(|| (stream, cause));
                }
            }
            self.waiting.fetch_sub(1, Ordering::SeqCst);
            self.progress.notify_one();
        }
    }
}

impl Payload {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Chunk(chunk, length) => &chunk.bytes()[..*length],
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl From<String> for Payload {
    fn from(text: String) -> Self {
        Self::Bytes(text.into())
    }
}

/// Whether stdout and stderr are one terminal, pipe or file, in which the order of the two shows.
pub fn has_one_output() -> bool {
    let [out, err] = [rustix::stdio::stdout(), rustix::stdio::stderr()].map(rustix::fs::fstat);
    out.is_ok_and(|out| err.is_ok_and(|err| (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino)))
}
