//! File operations that are safe in a tree that someone else is changing, and the limits on file calls.
//!
//! Both ends of a file call use them: `worker/` in the sandbox, and `supervisor/files/` on the host.

pub(crate) mod cache;
pub(crate) mod chunks;
pub(crate) mod copy_sources;
pub(crate) mod dockerignore;
pub(crate) mod glob;
pub(crate) mod host_paths;
pub(crate) mod open;
pub(crate) mod paths;
pub(crate) mod record;
pub(crate) mod stream;
pub(crate) mod temp_file;
pub(crate) mod walk;

use crate::Error;
use crate::error::{Hint, Origin, Setting};

/// The most files, folders and links that one call moves.
pub(crate) const MAX_ENTRIES: usize = 200_000;

/// The largest file that is read into memory whole.
pub(crate) const MAX_READ: u64 = 64 << 20;

/// For files that the sandbox's disk cannot hold.
pub(crate) fn over_disk_limit(cause: impl Into<String>) -> Error {
    Error::too_large(cause).with_remedies(Hint::using("Raise the limit", Setting::Limit("disk".into())))
}

/// The longest tar archive of a folder: room for a disk full of files, their maps of holes, and their headers.
pub(crate) fn max_archive_length(disk: u64) -> u64 {
    disk.saturating_mul(2).saturating_add(2 << 30)
}

pub(crate) fn archive_too_long(disk: u64) -> Error {
    let most = max_archive_length(disk);
    over_disk_limit(format!("the archive is over {most} bytes, the most for a disk limit of {disk}"))
}

pub(crate) fn too_many() -> Error {
    Error::too_large(format!("there are more than {MAX_ENTRIES} files and folders to copy")).with_remedies(
        Hint::using("Mount the folder instead,", Setting::Read).or(Hint::using("writably", Setting::Write)),
    )
}

/// For a snapshot that fails its checksum on the host, or cannot be unpacked in the sandbox.
pub(crate) fn damaged(why: impl std::fmt::Display) -> Error {
    Error::request(format!("it is damaged: {why}"))
        .with_hint("Use another snapshot, or a good copy of this one")
        .with_origin(Origin::SnapshotArchive)
}
