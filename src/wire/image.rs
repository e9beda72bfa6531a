//! An image's part of a plan, and the calls that make its setup layer.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The ids that an image's files can have. Under root, each sandbox of an image gets this many of the host's.
pub(crate) const IMAGE_IDS: u32 = 65_536;
/// An image's own, those of forks, and the setup layer. Their descriptors must fit in a page of mount options.
pub(crate) const MAX_LAYERS: usize = 256;
/// In a layer's folder: the overlay's upper while it is unpacked, and one of its lowers afterwards.
pub(crate) const LAYER_FILES: &str = "files";
/// Beside it, while it is unpacked: that overlay's work folder.
pub(crate) const LAYER_WORK: &str = "work";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ImagePlan {
    /// The host folder that holds the layers, with no link in its path.
    pub cache: OsString,
    /// Names in that folder, the lowest first.
    pub layers: Vec<String>,
    pub purpose: ImagePurpose,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ImagePurpose {
    /// The layers are the root, beneath an upper on the sandbox's disk.
    Root {
        identity: ImageIdentity,
        is_read_only: bool,
        /// The host folder that holds the sandbox's disk, in place of a tmpfs.
        disk_folder: Option<OsString>,
    },
    /// The layers are the workspace, and what is written there goes to the layer of this name.
    Unpack(String),
    /// The workspace is the folder of this name itself, for a worker to empty.
    Remove(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ids {
    pub uid: u32,
    pub gid: u32,
}

/// Who the guest is in an image.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ImageIdentity {
    /// The image's ids whose files the default user owns.
    pub owner: Ids,
    /// What that user is called inside. It differs from `owner` for one who stands in for root.
    pub shown: Ids,
    /// Root inside. Under host root, that is every id and a few capabilities.
    pub has_root: bool,
}

impl ImagePlan {
    /// A worker that fills or empties a layer is root, so that it can give files their owners.
    pub fn identity(&self) -> ImageIdentity {
        match self.purpose {
            ImagePurpose::Root { identity, .. } => identity,
            _ => ImageIdentity { has_root: true, ..ImageIdentity::default() },
        }
    }

    pub fn is_root(&self) -> bool {
        matches!(self.purpose, ImagePurpose::Root { .. })
    }

    pub fn disk_folder(&self) -> Option<&OsString> {
        match &self.purpose {
            ImagePurpose::Root { disk_folder, .. } => disk_folder.as_ref(),
            _ => None,
        }
    }

    /// The plan without what differs from one image to the next: the names of layers, and the user's ids. `None` if
    /// a name is not that of one entry in the cache, or an id is outside the sandbox's own.
    pub fn for_any_image(&self) -> Option<Self> {
        let (mut names, mut purpose) = (self.layers.clone(), self.purpose.clone());
        match &mut purpose {
            ImagePurpose::Root { identity: ImageIdentity { owner, shown, .. }, .. } => {
                let mut ids = [owner, shown].map(std::mem::take).into_iter();
                ids.all(|ids| ids.uid < IMAGE_IDS && ids.gid < IMAGE_IDS).then_some(())?;
            }
            ImagePurpose::Unpack(name) | ImagePurpose::Remove(name) => names.push(std::mem::take(name)),
        }
        let is_entry = |name: &String| !name.is_empty() && !name.starts_with('.') && !name.contains('/');
        (names.len() <= MAX_LAYERS && names.iter().all(is_entry)).then(|| Self {
            cache: self.cache.clone(),
            layers: Vec::new(),
            purpose,
        })
    }
}

/// Whom a command or a file call runs as, if that is not init's own user.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum User {
    Known(Account),
    /// `NAME|UID[:GROUP|GID]`, to be looked up in the sandbox.
    Named(String),
}

/// A user, as `/etc/passwd` and `/etc/group` describe it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub ids: Ids,
    pub groups: Vec<u32>,
    pub name: String,
    pub home: String,
}

/// What a worker adds to an image to make it a sandbox's root.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct SetupRequest {
    /// As in [`User::Named`].
    pub user: String,
    pub has_root: bool,
    /// The sandbox has a whole range of ids, which takes host root.
    pub has_all_ids: bool,
    pub workspace: String,
    /// These three replace whatever else has their names.
    pub folders: Vec<String>,
    pub files: Vec<(String, String)>,
    pub links: Vec<(String, String)>,
}

/// The answer to a [`SetupRequest`]. The image's author chose all of it. It is stored in the cache.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Setup {
    /// The default user, as it is called inside.
    pub account: Account,
    pub owner: Ids,
    pub bytes: u64,
}
