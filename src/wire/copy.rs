//! The stream that carries the sources of a Dockerfile's `COPY` to the worker that makes its layer.
//!
//! It is framed as the stream in `files` is, and its entries also have what an image keeps of a file.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::Ids;

/// Where the sources go, and what they get there.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct CopyTarget {
    /// Absolute in the image.
    pub path: String,
    /// Its spelling says so. Otherwise that depends on what is there, and on the sources.
    pub is_folder: bool,
    /// `NAME|UID[:GROUP|GID]`, to be looked up in the image.
    pub owner: Option<String>,
    pub mode: Option<u32>,
    /// A source that is a tar archive stands for its contents.
    pub unpacks: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct CopyEntry {
    /// Relative to the target. It is empty for a source that is a folder, whose contents follow.
    pub path: OsString,
    /// It is a source itself, and not within one.
    pub is_source: bool,
    pub kind: CopyKind,
    pub mode: u32,
    pub owner: Ids,
    /// In nanoseconds of Unix time.
    pub modified: i128,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum CopyKind {
    /// This many bytes follow.
    File(u64),
    Folder,
    Symlink(OsString),
    /// To the path of an earlier entry.
    HardLink(OsString),
}
