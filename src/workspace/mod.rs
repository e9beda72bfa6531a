//! Files into and out of a sandbox.
//!
//! Each call is served by a worker inside the sandbox, with the guest's identity and view, so no
//! host code walks a tree that the guest has written. The host trusts nothing that a worker sends.
//!
//! `calls`, `exchange`, `queue`, `transfer`, `manifest`, `export` and `host` run on the host; `worker`,
//! `place`, `upload` and `remove` run in the sandbox. The rest serves both.

mod calls;
mod draft;
mod exchange;
mod export;
pub(crate) mod git;
mod host;
mod inspect;
mod manifest;
mod marks;
mod names;
mod open;
pub(crate) mod patch;
mod place;
mod queue;
mod remove;
pub(crate) mod snapshot;
mod stream;
mod transfer;
mod upload;
mod walk;
mod worker;

pub(crate) use host::Writable;
pub use inspect::{DirEntry, FileKind, Metadata};
pub use manifest::Manifest;
pub(crate) use marks::Notes;
pub(crate) use names::tidy;
pub(crate) use open::{Origin, own_link};
pub use patch::{Change, ChangeKind};
pub use snapshot::{Snapshot, Snapshots};
pub use transfer::{FileReader, FileWriter};
pub(crate) use worker::serve;

/// The most files, folders and links that one call moves.
const MAX_ENTRIES: usize = 200_000;

/// The largest file that is read into memory whole.
const MAX_READ: u64 = 64 << 20;

const RAISE_DISK: &str = "Raise the limit with --disk, or limits.disk in the policy";

fn too_many() -> crate::Error {
    crate::Error::too_large(format!(
        "there are more than {MAX_ENTRIES} files and folders to copy. Mount the folder instead, with --ro or --rw"
    ))
}
