//! Changes that are held back for review: their stored form, and the calls that collect and apply them.
//!
//! A path here starts with the number of its reviewed folder, as in `0/src/main.rs`. The number alone is the folder.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// Has a read-only view of each reviewed folder's private layer, by number.
pub(crate) const UPPERS: &str = "/run/review";
/// In a sandbox that has no guest: has each reviewed folder itself, by number.
pub(crate) const HOST_FOLDERS: &str = "/review";
/// The most entries in one set of changes.
pub(crate) const MAX_CHANGES: usize = 500_000;
/// The largest file that a diff shows.
pub(crate) const MAX_SHOWN_BYTES: u64 = 4 << 20;

pub(crate) type ContentDigest = [u8; 32];

/// Stored. It lists one set of changes, whose id is its hash.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Index {
    /// Random for each sandbox, so that a guest cannot search for two sets with one id.
    pub salt: [u8; 16],
    /// The real paths of the reviewed folders.
    pub folders: Vec<OsString>,
    /// The host's folders that are changed or lead to a change, in order.
    pub identities: Vec<(OsString, FolderIdentity)>,
    /// In the order of their paths, which puts each folder just before its contents.
    pub entries: Vec<Entry>,
}

/// Stored. The birth time tells a new folder from a deleted one whose inode it got. Device numbers do not outlast a boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FolderIdentity {
    pub inode: u64,
    pub born: Option<(i64, u32)>,
}

/// Stored. One path that differs between the host and the sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub path: OsString,
    pub before: State,
    pub after: State,
    /// Where the record has the host's text, if that was kept for the diff.
    pub old_content: Option<u64>,
    /// Where the record has a new file's content.
    pub content: u64,
    /// A new file's time, in nanoseconds of Unix time.
    pub modified: i128,
    /// For a file with several names: the one of them that stands for all.
    pub first_name: Option<OsString>,
    /// It is a link that leads out of the reviewed folder.
    pub leads_out: bool,
    pub obstacle: Option<Obstacle>,
}

/// Stored. What is at a path.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum State {
    Absent,
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        size: u64,
        digest: ContentDigest,
    },
    Link(OsString),
    Fifo {
        mode: u32,
    },
    /// A socket, a device or a mount of the host's. None is ever made.
    Other,
}

/// Stored. Why an entry can never be applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Obstacle {
    ChangedDuringRun,
    Unreadable,
    OtherMount,
}

impl State {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }
}

impl Entry {
    /// Whether a folder stays, with another mode. Any other entry replaces all that is at its path.
    pub fn keeps_folder(&self) -> bool {
        self.before.is_folder() && self.after.is_folder()
    }
}

impl Obstacle {
    pub fn text(self) -> &'static str {
        match self {
            Self::ChangedDuringRun => "the host changed it during the run",
            Self::Unreadable => "its folder on the host cannot be read",
            Self::OtherMount => "the policy has another mount there",
        }
    }
}

/// Stored, in the journal. One attempt to apply some entries.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Transaction {
    /// Random. It is in the names of the temporary files.
    pub token: u64,
    /// For each entry.
    pub selected: Vec<bool>,
    /// The read-only folders that are writable meanwhile, with their modes.
    pub unlocked: Vec<(OsString, u32)>,
}

/// Each but `Scan` and `Stamp` is served in a sandbox that has no guest. Those get a `Channel`, with one message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ReviewCall {
    /// Notes the state of each file in this many folders, for `Compare`.
    Baseline { folders: usize },
    /// A hash of the private layers' metadata goes out on a `Channel`.
    Stamp { folders: usize },
    /// What the guest wrote in the folders at these places goes out, to a worker that serves `Compare`.
    Scan { places: Vec<OsString> },
    /// The message has a socket to that worker, and an empty file, which becomes the record.
    Compare(CompareRequest),
    /// The message is a `Transaction`, with the record and the store's lock.
    Apply(ApplyStep),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct CompareRequest {
    pub salt: [u8; 16],
    pub folders: Vec<OsString>,
    /// The paths at which the policy has other mounts.
    pub mounts: Vec<OsString>,
    pub max_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ApplyStep {
    /// Changes nothing. The transaction's `unlocked` goes out.
    Check,
    /// Writes all that is new under temporary names.
    Stage,
    /// Renames what is old to temporary names, and what is new to the real ones.
    Commit,
    /// Reverses as much of `Commit` as was done.
    Revert,
    /// Removes what is new and has a temporary name, after `Stage` or `Revert`.
    Abandon,
    /// Removes what is old, after `Commit`. It also gives the folders their new modes.
    Finish,
}
