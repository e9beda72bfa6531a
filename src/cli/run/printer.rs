//! Writes to the caller's streams from a thread, so that a reader that stalls delays no signal.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use rustix::io::Errno;
use stockade::Chunk;
use tokio::sync::Notify;

use super::signals::Signals;
use crate::console::{self, StdStream};

/// Pieces that may wait for the reader before the guest has to.
const MAX_QUEUED_WRITES: usize = 8;
/// A long piece is written in steps, so that a slow reader is told from a stalled one.
const WRITE_BYTES: usize = 64 << 10;

pub enum Payload {
    /// The first so many bytes of a chunk.
    Chunk(Chunk, usize),
    Bytes(Vec<u8>),
}

/// Both streams share a queue, which keeps their order. The thread starts with the first piece.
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
    /// Queues a piece. A caller with no end of them first waits for [`Self::has_capacity`].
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

    /// A note of Stockade's own, on a line of its own.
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

    /// Stops waiting for the reader, and drops all later pieces.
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
                // Nothing follows a failed write, so what the reader has is never missing its middle.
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
