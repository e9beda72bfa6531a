//! Writes to the caller's streams from a thread, so that a reader that stalls delays no signal.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use rustix::io::Errno;
use stockade::Chunk;
use tokio::sync::Notify;

use super::signals::Signals;
use crate::console::{self, Stream};

/// Pieces that may wait for the reader before the guest has to.
const BACKLOG: usize = 8;
/// A long piece is written in steps, so that a slow reader is told from a stalled one.
const STEP: usize = 64 << 10;

pub enum Piece {
    /// The first so many bytes of a chunk.
    Chunk(Chunk, usize),
    Bytes(Vec<u8>),
}

/// Both streams share a queue, which keeps their order. The thread starts with the first piece.
#[derive(Default)]
pub struct Printer {
    queue: Option<mpsc::Sender<(Stream, Piece)>>,
    shared: Arc<Shared>,
    is_abandoned: bool,
    is_stderr_mid_line: bool,
}

#[derive(Default)]
struct Shared {
    waiting: AtomicUsize,
    failure: OnceLock<(Stream, Errno)>,
    progress: Notify,
}

impl Printer {
    /// Queues a piece. A caller with no end of them first waits for [`Self::has_room`].
    pub fn write(&mut self, stream: Stream, piece: Piece) {
        let Some(last) = piece.bytes().last().filter(|_| !self.is_abandoned) else { return };
        if stream == Stream::Stderr {
            self.is_stderr_mid_line = *last != b'\n';
        }
        let queue = self.queue.get_or_insert_with(|| {
            let (queue, pieces) = mpsc::channel();
            let shared = self.shared.clone();
            // If there is no thread, the send below fails.
            let _ = std::thread::Builder::new().name("output".into()).spawn(move || shared.drain(pieces));
            queue
        });
        self.shared.waiting.fetch_add(1, Ordering::SeqCst);
        if queue.send((stream, piece)).is_err() {
            self.shared.failure.get_or_init(|| (stream, Errno::AGAIN));
            self.shared.progress.notify_one();
            self.abandon();
        }
    }

    /// A note of Stockade's own, on a line of its own.
    pub fn say(&mut self, message: &str) {
        let newline = if self.is_stderr_mid_line { "\n" } else { "" };
        self.write(Stream::Stderr, format!("{newline}{}", console::note(message)).into());
    }

    pub fn has_room(&self) -> bool {
        self.waiting() < BACKLOG
    }

    /// Resolves when something was written or has failed since the last call.
    pub async fn progress(&self) {
        self.shared.progress.notified().await;
    }

    /// The first write that failed.
    pub fn failure(&self) -> Option<(Stream, Errno)> {
        self.shared.failure.get().copied()
    }

    /// Stops waiting for the reader, and drops all later pieces.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
    }

    /// Waits until all is written, or a signal ends the wait.
    pub async fn flush(&mut self, signals: &mut Signals) {
        while self.waiting() > 0 {
            let (is_stopping, patience) = (signals.status().is_some(), signals.patience());
            tokio::select! {
                () = self.progress() => {}
                () = signals.next() => self.is_abandoned = is_stopping,
                () = patience => self.abandon(),
            }
        }
    }

    fn waiting(&self) -> usize {
        if self.is_abandoned { 0 } else { self.shared.waiting.load(Ordering::SeqCst) }
    }
}

impl Shared {
    fn drain(&self, pieces: mpsc::Receiver<(Stream, Piece)>) {
        for (stream, piece) in pieces {
            for (index, step) in piece.bytes().chunks(STEP).enumerate() {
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

impl Piece {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Chunk(chunk, length) => &chunk.bytes()[..*length],
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl From<String> for Piece {
    fn from(text: String) -> Self {
        Self::Bytes(text.into())
    }
}
