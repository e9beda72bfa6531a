//! File fingerprints, by which an export skips the files that the caller put in and no command has changed.

use std::fs::Metadata;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::fs::paths;
use crate::wire::files::Fingerprint;

/// The fingerprint of the file at an absolute path. A guest that forges one only hides its own file.
pub(super) fn fingerprint(path: &Path, file: &Metadata) -> Fingerprint {
    let state = (file.ino(), file.len(), file.mode(), file.mtime(), file.mtime_nsec(), changed_at(file));
    Fingerprint { name: digest(paths::normalize(path)), state: digest(state) }
}

/// The ctime, in nanoseconds of Unix time. Unlike the mtime, no program can set it back.
pub(super) fn changed_at(file: &Metadata) -> i128 {
    i128::from(file.ctime()) * 1_000_000_000 + i128::from(file.ctime_nsec())
}

pub(super) fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}
