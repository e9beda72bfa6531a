//! What a policy means on this host: its files, its mounts and the system's own files.
//!
//! This needs no privilege, and writes only the cache of `packaged/`. `policy/` has the parts that do not look at the host.

mod account;
mod files;
mod image_system;
mod mounts;
mod packaged;
mod review;
mod secrets;
mod system;
mod tree;

pub(crate) use files::{Folder, read_text};
pub(crate) use image_system::ImageSystem;
pub(crate) use mounts::Identity;
pub(crate) use packaged::{ALL_PARTS, PackagedCopy, PackagedFiles};
pub(crate) use secrets::LoadedSecret;
pub(crate) use system::system_nodes;

use crate::policy::packages::PackageSource;
use crate::{Error, Policy, Result};

impl Policy {
    /// Finds what would keep this policy from being used, such as a mount whose source is missing.
    pub fn check(&self) -> Result<()> {
        self.plan(self.tree(&[], std::iter::empty())?)?;
        self.secrets().iter().try_for_each(|(name, secret)| self.check_hides(name, secret))?;
        self.load_secrets(&[])?;
        // A URL that lacks its scheme was taken for a folder too.
        self.packages().indexes.iter().try_for_each(|(manager, source)| match source {
            PackageSource::Folder(folder) if !folder.is_dir() => {
                Err(Error::policy(format!("there is no folder {folder:?}"))
                    .with_hint("Make it, or start a URL with https://")
                    .with_field(format!("packages.{manager}")))
            }
            _ => Ok(()),
        })
    }
}
