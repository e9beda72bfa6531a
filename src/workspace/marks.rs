//! Telling the files that the caller put in a sandbox from those that commands made or changed.

use std::collections::HashMap;
use std::fs::Metadata;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::host::Writable;
use super::queue::Queue;
use super::{MAX_ENTRIES, names, snapshot};
use crate::wire::files::{Call, Capacity, Mark};
use crate::wire::{Node, NodeKind, Plan, WORKSPACE};

/// The kernel stamps files from a clock that can be one tick behind.
const LONGEST_TICK: Duration = Duration::from_millis(10);

/// What the file calls remember about one sandbox. It is made before any command runs.
#[derive(Debug)]
pub(crate) struct Notes {
    /// When the sandbox was made, if its workspace is a host folder and so has older files.
    since: Option<i128>,
    seeded: Mutex<HashMap<u64, u64>>,
    pub writable: Writable,
    pub(super) queue: Arc<Queue>,
    pub(super) capacity: Capacity,
}

impl Notes {
    pub fn new(plan: &Plan) -> Self {
        let is_mounted = |node: &Node| node.at == WORKSPACE && matches!(node.kind, NodeKind::Bind { .. });
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let since = now.saturating_sub(LONGEST_TICK).as_nanos().cast_signed();
        Self {
            since: plan.nodes.iter().any(is_mounted).then_some(since),
            seeded: Mutex::default(),
            writable: Writable::of(plan),
            queue: Arc::new(Queue::new()),
            capacity: snapshot::capacity(plan),
        }
    }

    /// Whether the workspace is a host folder.
    pub fn is_on_host(&self) -> bool {
        self.since.is_some()
    }

    /// Past the limit a file goes unrecorded, so it is exported needlessly but never lost.
    pub(super) fn record(&self, marks: Vec<Mark>) {
        let mut seeded = self.seeded.lock().unwrap_or_else(PoisonError::into_inner);
        for Mark { name, state } in marks {
            if seeded.len() < MAX_ENTRIES || seeded.contains_key(&name) {
                seeded.insert(name, state);
            }
        }
    }

    pub(super) fn export_call(&self, limit: u64) -> Call {
        let seeded = self.seeded.lock().unwrap_or_else(PoisonError::into_inner);
        let seeded = seeded.iter().map(|(&name, &state)| Mark { name, state }).collect();
        Call::Export { seeded, since: self.since, limit }
    }
}

/// The mark of the file at an absolute path. A guest that forges one only hides its own file.
pub(super) fn mark(path: &Path, file: &Metadata) -> Mark {
    let state = (file.ino(), file.len(), file.mode(), file.mtime(), file.mtime_nsec(), changed_at(file));
    Mark { name: digest(names::tidy(path)), state: digest(state) }
}

/// In nanoseconds of Unix time. No program can set this time back.
pub(super) fn changed_at(file: &Metadata) -> i128 {
    i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec())
}

fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
