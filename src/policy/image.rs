//! A policy's `[image]` table: which image is the root, and who the guest is in it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::packages::Size;
use super::{Location, Policy};
use crate::{Error, Result};

const MAX_NAME: usize = 4096;
const MAX_USER: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ImageTable {
    pub name: Option<String>,
    pub user: Option<String>,
    allow_root: Option<bool>,
    read_only: Option<bool>,
    pub disk_folder: Option<PathBuf>,
    cache: Option<Size>,
}

impl ImageTable {
    pub(super) fn apply(&mut self, table: Self, location: &dyn Location) {
        let old = std::mem::take(self);
        *self = Self {
            name: table.name.map(|name| located(name, location)).or(old.name),
            user: table.user.or(old.user),
            allow_root: table.allow_root.or(old.allow_root),
            read_only: table.read_only.or(old.read_only),
            disk_folder: table.disk_folder.map(|folder| location.absolute(&folder)).or(old.disk_folder),
            cache: table.cache.or(old.cache),
        };
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.name.as_ref().is_some_and(|name| name.is_empty() || name.len() > MAX_NAME) {
            return Err(
                Error::policy(format!("an image's name has 1 to {MAX_NAME} bytes")).with_field("image")
            );
        }
        self.user
            .as_deref()
            .map_or(Ok(()), check_user)
            .map_err(|error| Error::policy(error.cause()).with_field("user"))
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only == Some(true)
    }

    /// The bytes of unpacked layers that are kept.
    pub fn cache(&self) -> u64 {
        self.cache.as_ref().map_or(0, |size| size.0)
    }
}

/// Makes the path in a local image's name absolute, so that a later change of directory does not move it.
fn located(name: String, location: &dyn Location) -> String {
    match name.split_once(':') {
        Some((kind @ ("oci" | "docker-archive"), path)) if !path.is_empty() => {
            format!("{kind}:{}", location.absolute(Path::new(path)).display())
        }
        _ => name,
    }
}

/// Checks the form `NAME|UID[:GROUP|GID]`.
pub(crate) fn check_user(user: &str) -> Result<()> {
    let is_word =
        |word: &str| !word.is_empty() && !word.contains(|c: char| c.is_control() || c.is_whitespace());
    if user.len() > MAX_USER || user.split(':').count() > 2 || !user.split(':').all(is_word) {
        let why =
            format!("a user is NAME or UID, with :GROUP or :GID if need be, in at most {MAX_USER} bytes");
        return Err(Error::request(why).with_field("user"));
    }
    Ok(())
}

impl Policy {
    /// Sets the user in an [image](Self::image), in place of its `USER`: `NAME` or `UID`, with `:GROUP` or `:GID` if
    /// need be. `root` or `0` also turns on [root inside](Self::allow_root).
    #[must_use]
    pub fn user(self, user: impl Into<String>) -> Self {
        self.change(|rules| rules.image.user = Some(user.into()))
    }

    /// Turns on root inside an [image](Self::image), and leaves its `USER` as the default. A command can then name any
    /// [user](crate::Command::user), and root has the few capabilities that installing packages takes.
    /// A default [`user`](Self::user) of `root` turns it on too, whatever this says.
    #[must_use]
    pub fn allow_root(self, allow: bool) -> Self {
        self.change(|rules| rules.image.allow_root = Some(allow))
    }

    /// Whether a sandbox of an image has [root inside](Self::allow_root).
    pub fn allows_root(&self) -> bool {
        let ImageTable { user, allow_root, .. } = &self.0.image;
        *allow_root == Some(true)
            || matches!(user.as_ref().and_then(|user| user.split(':').next()), Some("root" | "0"))
    }

    /// The [image](Self::image) that it names.
    pub fn image_name(&self) -> Option<&str> {
        self.0.image.name.as_deref()
    }

    pub(crate) fn with_image(self, name: String, location: &dyn Location) -> Self {
        self.change(|rules| rules.image.name = Some(located(name, location)))
    }

    /// For one `RUN` of a build, whose image is not found by its name.
    pub(crate) fn for_build_step(self, user: &str) -> Self {
        self.change(|rules| {
            let (name, user) = (Some("build".into()), Some(user.into()));
            rules.image = ImageTable { name, user, allow_root: None, read_only: None, ..rules.image.clone() };
            rules.network.names_refusals = true;
        })
    }

    pub(crate) fn image_table(&self) -> &ImageTable {
        &self.0.image
    }

    pub(crate) fn has_image(&self) -> bool {
        self.0.image.name.is_some()
    }
}
