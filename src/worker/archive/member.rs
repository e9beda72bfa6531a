//! One member of a tar archive, up to where its content starts.

use std::ops::Range;
use std::path::PathBuf;

pub(in crate::worker) const BLOCK: u64 = 512;
pub(super) const SECOND: i128 = 1_000_000_000;
/// What ends an archive.
pub(in crate::worker) const END: [u8; 1024] = [0; 1024];
/// The pax record for [`Member::is_whiteout`], which is 0 or 1.
pub(super) const WHITEOUT_RECORD: &str = "STOCKADE.whiteout";
/// The pax record for [`Id::is_guess`], which has `u` for the uid and `g` for the gid.
pub(super) const GUESS_RECORD: &str = "STOCKADE.guess";

pub(in crate::worker) struct Member {
    pub path: PathBuf,
    /// The permissions, with the set-id and sticky bits.
    pub mode: u32,
    pub owner: Owner,
    /// In nanoseconds of Unix time.
    pub modified: i128,
    /// In a layer, for a path that would be misread because a file's own name starts with `.wh.`.
    pub is_whiteout: Option<bool>,
    pub kind: MemberKind,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::worker) struct Owner {
    pub uid: Id,
    pub gid: Id,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::worker) struct Id {
    pub number: u32,
    /// The writer could not see it. In a layer, that of the entry which this one replaces is better.
    pub is_guess: bool,
}

pub(in crate::worker) enum MemberKind {
    /// The content is the bytes of each extent in turn. The rest of the file is holes.
    File {
        size: u64,
        extents: Vec<Range<u64>>,
    },
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Fifo,
    /// Or a socket.
    Device,
}

/// How many bytes of content a file has in the archive.
pub(super) fn stored(extents: &[Range<u64>]) -> u64 {
    extents.iter().map(|extent| extent.end - extent.start).sum()
}

/// The zeros that fill the last block of `length` bytes.
pub(super) fn padding(length: u64) -> Vec<u8> {
    vec![0; usize::try_from(length.wrapping_neg() % BLOCK).unwrap_or(0)]
}
