//! One member of a tar archive, up to where its content starts.

use std::ops::Range;
use std::path::PathBuf;

pub(in crate::worker) const BLOCK: u64 = 512;
pub(in crate::worker) const SECOND: i128 = 1_000_000_000;
/// What ends an archive.
pub(in crate::worker) const END: [u8; 1024] = [0; 1024];
/// The pax record for [`Member::is_literal`].
pub(super) const LITERAL: &str = "STOCKADE.literal";

pub(in crate::worker) struct Member {
    pub path: PathBuf,
    /// The permissions, with the set-id and sticky bits.
    pub mode: u32,
    pub owner: Owner,
    /// In nanoseconds of Unix time.
    pub modified: i128,
    /// In a layer, no name in its paths is a whiteout, whatever it starts with.
    pub is_literal: bool,
    pub kind: MemberKind,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::worker) struct Owner {
    pub uid: u32,
    pub gid: u32,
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
pub(in crate::worker) fn stored(extents: &[Range<u64>]) -> u64 {
    extents.iter().map(|extent| extent.end - extent.start).sum()
}

/// The zeros that fill the last block of `length` bytes.
pub(in crate::worker) fn padding(length: u64) -> Vec<u8> {
    vec![0; usize::try_from(length.wrapping_neg() % BLOCK).unwrap_or(0)]
}
