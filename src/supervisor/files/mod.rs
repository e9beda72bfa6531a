//! The host's end of file calls, snapshots and clones.
//!
//! A worker in the sandbox serves each call: see `worker/`. A guest may have taken that worker over, so
//! all that it sends is bounded and checked here.

mod calls;
mod changes;
mod exchange;
mod export;
pub(crate) mod git;
mod home;
mod metadata;
mod patch;
mod queue;
mod seed;
pub(crate) mod snapshot;
mod state;
mod streaming;
mod watch;
mod worker;

pub(super) use calls::read_all;
pub(super) use changes::Changes;
pub(super) use exchange::on_thread;
pub use metadata::{Described, DirEntry, Metadata};
pub use snapshot::{Snapshot, Snapshots};
pub(crate) use state::{FileState, LONGEST_TICK};
pub use streaming::{FileReader, FileWriter};
pub use watch::{Watch, WatchEvent};
pub(super) use worker::watch;
