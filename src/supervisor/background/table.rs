//! The background processes of one sandbox: how many may run, and how long an ended one is remembered.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::BackgroundProcess;
use crate::wire::MAX_COMMANDS;
use crate::{Error, ErrorCode, Result};

/// Leaves room for the commands that look after them.
const MAX_RUNNING: usize = MAX_COMMANDS / 2;
const MAX_ENDED: usize = 32;
const RETENTION: Duration = Duration::from_secs(3600);
/// The supervisor's time on their output is charged to no cgroup, and no timeout bounds it. So after a burst, all of a
/// sandbox's background processes together get one read, of up to 64 KiB, in this time.
const READ_INTERVAL: Duration = Duration::from_millis(1);
const READ_BURST: Duration = Duration::from_millis(256);

#[derive(Debug)]
pub(in crate::supervisor) struct ProcessTable {
    slots: Arc<Semaphore>,
    entries: Mutex<Entries>,
    /// When the reads so far will have been paid for, as in GCRA.
    reads_due: Mutex<Instant>,
}

#[derive(Debug, Default)]
struct Entries {
    /// Oldest first.
    processes: Vec<BackgroundProcess>,
    last_number: u64,
}

impl Default for ProcessTable {
    fn default() -> Self {
        Self {
            slots: Arc::new(Semaphore::new(MAX_RUNNING)),
            entries: Mutex::default(),
            reads_due: Instant::now().into(),
        }
    }
}

impl ProcessTable {
    /// A place for one more running process.
    pub(super) fn reserve(&self) -> Result<OwnedSemaphorePermit> {
        self.slots.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                ErrorCode::OverQuota,
                format!("the sandbox already runs {MAX_RUNNING} background processes"),
            )
            .with_hint("Stop one")
        })
    }

    /// `make` gets the new process's id.
    pub(super) fn insert(&self, make: impl FnOnce(String) -> BackgroundProcess) -> BackgroundProcess {
        let mut entries = self.current();
        entries.last_number += 1;
        // Not a bare number, which would be taken for a pid.
        let process = make(format!("p{}", entries.last_number));
        entries.processes.push(process.clone());
        process
    }

    pub(super) fn list(&self) -> Vec<BackgroundProcess> {
        self.current().processes.clone()
    }

    /// Waits for the next turn to read a background process's output.
    pub async fn pace(&self) {
        let wait = {
            let mut due = self.reads_due.lock().unwrap_or_else(PoisonError::into_inner);
            let now = Instant::now();
            *due = now.max(*due) + READ_INTERVAL;
            (*due - now).saturating_sub(READ_BURST)
        };
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    pub fn bytes_held(&self) -> u64 {
        self.current().processes.iter().map(|process| process.size() as u64).sum()
    }

    /// The entries, without those that are due to be forgotten.
    fn current(&self) -> MutexGuard<'_, Entries> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let mut ends = Vec::from_iter(entries.processes.iter().filter_map(BackgroundProcess::ended_at));
        ends.sort_unstable();
        let too_old = ends.iter().rev().nth(MAX_ENDED).copied();
        let is_remembered = |at: Instant| Some(at) > too_old && at.elapsed() < RETENTION;
        entries.processes.retain(|process| process.ended_at().is_none_or(is_remembered));
        entries
    }
}
