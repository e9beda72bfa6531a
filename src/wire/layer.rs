//! What the supervisor and a worker tell each other about a layer of an image.

use serde::{Deserialize, Serialize};

/// How a layer is applied.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LayerRules {
    /// The most that its files take on disk, and the longest that its uncompressed stream is.
    pub max_bytes: u64,
    /// Folders that it needs and does not list count too.
    pub max_entries: u64,
    /// Otherwise all is the worker's own, which may read and write each file and has all rights on each folder.
    pub keeps_owners: bool,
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
