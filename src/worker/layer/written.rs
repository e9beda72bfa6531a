//! The paths that a layer has written so far, which its own whiteouts must leave alone.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    /// A lower layer's file, which the overlay has copied up for a hard link.
    Linked,
    /// A device, which was not made.
    Skipped,
    /// The layer wrote it, or something beneath it.
    Written,
    /// The same, and nothing of a lower layer is left in it.
    Opaque,
    /// A folder that has its last mode and time.
    Finished,
}

/// Paths lead through no link. Each is held as 128 bits of a keyed hash, so that its length costs nothing.
#[derive(Default)]
pub(super) struct Written {
    keys: RandomState,
    marks: HashMap<[u64; 2], Mark>,
}

impl Written {
    pub fn get(&self, path: &Path) -> Option<Mark> {
        self.marks.get(&self.key(path)).copied()
    }

    pub fn has(&self, path: &Path) -> bool {
        matches!(self.get(path), Some(Mark::Written | Mark::Opaque))
    }

    /// Returns the mark that it had.
    pub fn set(&mut self, path: &Path, mark: Mark) -> Option<Mark> {
        self.marks.insert(self.key(path), mark)
    }

    /// Marks it and the folders that lead to it, and says how many were not marked.
    pub fn add(&mut self, path: &Path) -> usize {
        let mut count = 0;
        for path in path.ancestors().filter(|path| !path.as_os_str().is_empty()) {
            if self.has(path) {
                break;
            }
            self.set(path, Mark::Written);
            count += 1;
        }
        count
    }

    fn key(&self, path: &Path) -> [u64; 2] {
        [0_u8, 1].map(|half| self.keys.hash_one((half, path)))
    }
}
