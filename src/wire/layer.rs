//! What the supervisor and a worker tell each other about a layer of an image.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::Ids;

/// How a layer is applied.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LayerRules {
    /// The most that its files take on disk, and the longest that its uncompressed stream is.
    pub max_bytes: u64,
    /// Folders that it needs and does not list count too.
    pub max_entries: u64,
    /// Otherwise all is the worker's own.
    pub keeps_owners: bool,
    /// With neither this nor `keeps_owners`, the owner may read and write each file, and has all rights on each folder.
    pub keeps_modes: bool,
    pub keeps_set_id: bool,
}

/// What a layer turned out to be.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct AppliedLayer {
    /// `sha256:` and the digest of the uncompressed stream, in hex.
    pub diff_id: String,
    /// On disk, where each entry takes at least one block of 4 KiB.
    pub bytes: u64,
    pub entries: u64,
}

/// How a worker writes the changes of its tree as a layer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct DiffRequest {
    /// The same path in both sandboxes.
    pub root: OsString,
    /// The limits that the layer will be applied under.
    pub rules: LayerRules,
    pub is_compressed: bool,
    pub ids: VisibleIds,
    /// Where a new sandbox gets a mount, a file or a link from its plan, relative to `root`.
    pub planned: Vec<OsString>,
}

/// Which of the image's ids a worker can tell from a file's metadata.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum VisibleIds {
    All,
    /// `owner` is seen as `shown`, and every other id as 65534.
    One {
        owner: Ids,
        shown: Ids,
    },
    /// Without host root, every file is the guest's. Its new ones are taken to be `owner`'s.
    None {
        owner: Ids,
    },
}
