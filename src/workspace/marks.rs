//! Telling the files that the caller put in a sandbox from those that commands made or changed.

use std::collections::HashMap;
use std::fs::Metadata;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{MAX_ENTRIES, names};
use crate::wire::files::{Call, Mark};

/// The kernel stamps files from a clock that can be one tick behind.
const LONGEST_TICK: Duration = Duration::from_millis(10);

/// What the file calls remember about one sandbox. It is made before any command runs.
#[derive(Debug)]
pub(crate) struct Notes {
    made: SystemTime,
    seeded: Mutex<HashMap<u64, u64>>,
}

impl Default for Notes {
    fn default() -> Self {
        Self { made: SystemTime::now(), seeded: Mutex::default() }
    }
}

impl Notes {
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
        let since = self.made.duration_since(UNIX_EPOCH).unwrap_or_default().saturating_sub(LONGEST_TICK);
        Call::Export { seeded, since: since.as_nanos().cast_signed(), limit }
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
