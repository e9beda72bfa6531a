//! The host's own record of what a snapshot holds. No guest has a part in writing it, but the file may have come
//! from anywhere, so it is bounded when it is read, and an install checks the packages as it does any caller's.

use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::fs::damaged;
use crate::supervisor::images::SavedImage;
use crate::wire::files::SavedHome;
use crate::{Policy, Result, Sandbox};

/// Several times the longest list of packages.
pub(super) const MAX_LENGTH: u32 = 64 << 10;

/// The default is what version 1 holds.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Contents {
    /// Whether an archive of the home folder follows that of the workspace.
    pub home: bool,
    /// Whether the policy had writable installs, so that its home folder started with a venv.
    #[serde(default)]
    pub writable_installs: bool,
    pub packages: Option<PackageList>,
    /// Only in version 3.
    pub image: Option<SavedImage>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PackageList {
    pub language: String,
    pub specs: Vec<String>,
}

impl Contents {
    pub(super) fn of(sandbox: &Sandbox) -> Self {
        let required = sandbox.policy().packages().required.as_deref();
        let image = sandbox.image().map(SavedImage::of);
        Self {
            home: sandbox.file_state().capacity.has_home()
                && image.as_ref().is_none_or(|image| image.read_only),
            image,
            writable_installs: sandbox.policy().has_writable_installs(),
            packages: required
                .map(|it| PackageList { language: it.language.clone(), specs: it.specs.clone() }),
        }
    }

    /// Whether the body is the layer of all that differs from the image.
    pub(super) fn has_layer(&self) -> bool {
        self.image.as_ref().is_some_and(|image| !image.read_only)
    }

    /// A policy with writable installs needs its venv, which a sandbox without them never had.
    pub(super) fn home_under(&self, policy: &Policy) -> SavedHome {
        match self.home {
            false => SavedHome::Absent,
            true if policy.has_writable_installs() && !self.writable_installs => SavedHome::Merge,
            true => SavedHome::Replace,
        }
    }

    pub(super) fn to_text(&self) -> Result<String> {
        toml::to_string(self).doing("write the list of a snapshot's contents")
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        toml::from_slice(bytes).map_err(|_| malformed())
    }
}

pub(super) fn malformed() -> crate::Error {
    damaged("its list of contents is malformed")
}
