//! What the file calls on one sandbox wait for: the lock, a worker, and a slot for a stream.
//!
//! A call takes its slot first, then the lock, then a worker. Streams never hold every worker, so whoever
//! has the lock gets one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, RwLock, Semaphore};

use crate::error::Context;
use crate::wire::MAX_COMMANDS;
use crate::wire::files::FileId;
use crate::{Error, ErrorCode, Result};

const MAX_STREAMS: usize = MAX_COMMANDS - 1;

/// How long every open stream may lie unused while another waits for a slot.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Queue {
    /// Shared by calls that only look, and held alone by one that changes anything.
    pub lock: RwLock<()>,
    pub workers: Semaphore,
    streams: Arc<Semaphore>,
    /// Counts of the operations on open streams.
    begun: AtomicU64,
    ended: AtomicU64,
    streamed: Mutex<Vec<Weak<FileId>>>,
}

/// An operation on an open stream, which lasts until this is dropped.
pub(super) struct Activity(Arc<Queue>);

impl Queue {
    pub fn new() -> Self {
        Self {
            lock: RwLock::default(),
            workers: Semaphore::new(MAX_COMMANDS),
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
            begun: AtomicU64::default(),
            ended: AtomicU64::default(),
            streamed: Mutex::default(),
        }
    }

    /// Waits only while some stream is in use, since the task that waits may be the one that holds them all.
    pub async fn acquire_stream_slot(&self) -> Result<OwnedSemaphorePermit> {
        let stalled = async {
            loop {
                let ended = self.ended.load(Ordering::SeqCst);
                tokio::time::sleep(STALL_TIMEOUT).await;
                if self.begun.load(Ordering::SeqCst) == ended {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            slot = Arc::clone(&self.streams).acquire_owned() => slot.doing("wait for a stream"),
            () = stalled => Err(Error::new(
                ErrorCode::OverQuota,
                format!("the sandbox has {MAX_STREAMS} streams open, and all are idle"),
            ).with_hint("Finish or drop one")),
        }
    }

    pub fn activity(self: &Arc<Self>) -> Activity {
        self.begun.fetch_add(1, Ordering::SeqCst);
        Activity(Arc::clone(self))
    }

    /// Keeps file calls from writing into this file, until the result is dropped.
    pub fn protect(&self, file: FileId) -> Arc<FileId> {
        let file = Arc::new(file);
        self.live_streams().push(Arc::downgrade(&file));
        file
    }

    pub fn protected(&self) -> Vec<FileId> {
        self.live_streams().iter().filter_map(|file| file.upgrade().as_deref().copied()).collect()
    }

    fn live_streams(&self) -> MutexGuard<'_, Vec<Weak<FileId>>> {
        let mut streamed = self.streamed.lock().unwrap_or_else(PoisonError::into_inner);
        streamed.retain(|file| file.strong_count() > 0);
        streamed
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Ordering::SeqCst);
    }
}
