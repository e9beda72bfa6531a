//! A bounded queue of lines that a thread writes to stdout or stderr, so that a full pipe blocks no caller.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use crate::console::StdStream;

/// A flush gives up on a reader that takes no line for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A flush gives up after this long in all, even if the reader makes progress.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

pub struct LineQueue {
    lines: mpsc::Sender<String>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    /// Pushed, and neither written nor dropped yet.
    waiting: AtomicU64,
    dropped: AtomicU64,
}

impl Counts {
    fn finish_line(&self, is_written: bool) {
        self.dropped.fetch_add((!is_written).into(), Ordering::SeqCst);
        self.waiting.fetch_sub(1, Ordering::SeqCst);
    }
}

impl LineQueue {
    pub fn start(thread_name: &str, stream: StdStream, capacity: usize) -> io::Result<Self> {
        let (lines, mut waiting) = mpsc::channel::<String>(capacity);
        let queue = Self { lines, counts: Arc::default() };
        let counts = queue.counts.clone();
        std::thread::Builder::new().name(thread_name.into()).spawn(move || {
            while let Some(line) = waiting.blocking_recv() {
                counts.finish_line(stream.write(line.as_bytes()).is_ok());
            }
        })?;
        Ok(queue)
    }

    /// `line` includes its newline. It is dropped if the queue is full or the write fails.
    pub fn push(&self, line: String) {
        self.counts.waiting.fetch_add(1, Ordering::SeqCst);
        if self.lines.try_send(line).is_err() {
            self.counts.finish_line(false);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Ordering::SeqCst)
    }

    /// Waits for the queue to empty. Returns how many lines were dropped or are still unwritten.
    pub fn flush(&self) -> u64 {
        let (start, waiting) = (Instant::now(), || self.counts.waiting.load(Ordering::SeqCst));
        let (mut left, mut progress) = (waiting(), start);
        while left > 0 && progress.elapsed() < STALL_TIMEOUT && start.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
            if std::mem::replace(&mut left, waiting()) > left {
                progress = Instant::now();
            }
        }
        left + self.dropped()
    }
}
