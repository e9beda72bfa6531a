//! A policy's `[packages]` table, and the policy of the sandbox that installs them.

mod source;
pub(crate) mod spec;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
pub(crate) use source::{Index, PackageSource, basic};

use super::limits::StageLimits;
use super::network::{Pattern, Scope};
use super::text::Scalar;
use super::{Location, Policy, units};
use crate::{Error, Limits, Result};

/// Where a guest's own installs go: Python's, and npm's.
pub(crate) const VENV: &str = "/home/sandbox/.venv";
pub(crate) const LOCAL: &str = "/home/sandbox/.local";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Manager {
    Pip,
    Npm,
    Nuget,
    /// It installs no set, so no language names it. Only a guest runs it.
    #[serde(skip)]
    Cargo,
}

impl fmt::Display for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pip => "pip",
            Self::Npm => "npm",
            Self::Nuget => "nuget",
            Self::Cargo => "cargo",
        })
    }
}

/// The packages that `Stockade::install` adds to a policy.
#[derive(Debug)]
pub(crate) struct Requirements {
    pub language: String,
    pub specs: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Packages {
    pub indexes: BTreeMap<Manager, PackageSource>,
    download_hosts: Vec<Pattern>,
    /// The bytes of installed sets that are kept.
    pub cache: u64,
    is_writable: bool,
    /// What a sandbox of this policy is given. No file can set it.
    pub required: Option<Arc<Requirements>>,
    /// `Stockade::install` has decided that, even if it is nothing. A resume then does not use a snapshot's list.
    pub is_chosen: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Table {
    pip: Option<SourceText>,
    npm: Option<SourceText>,
    nuget: Option<SourceText>,
    cargo: Option<SourceText>,
    download_hosts: Vec<Pattern>,
    cache: Option<Size>,
    writable: Option<bool>,
}

/// A source, checked as it is read so that an error has its line.
#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
struct SourceText(String);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Scalar", into = "String")]
pub(super) struct Size(pub u64);

impl Packages {
    pub(super) fn apply(&mut self, table: Table, location: &dyn Location) {
        let given = [
            (Manager::Pip, table.pip),
            (Manager::Npm, table.npm),
            (Manager::Nuget, table.nuget),
            (Manager::Cargo, table.cargo),
        ];
        let parsed = |(manager, text): (_, Option<SourceText>)| {
            Some((manager, PackageSource::parse(&text?.0).ok()?.located(location)))
        };
        self.indexes.extend(given.into_iter().filter_map(parsed));
        self.download_hosts.extend(table.download_hosts);
        self.cache = table.cache.map_or(self.cache, |size| size.0);
        self.is_writable = table.writable.unwrap_or(self.is_writable);
    }

    pub(super) fn check(&self) -> Result<()> {
        for manager in [Manager::Npm, Manager::Cargo] {
            if matches!(self.indexes.get(&manager), Some(PackageSource::Folder(_))) {
                return Err(Error::policy(format!("{manager} cannot install from a folder"))
                    .with_hint("Write a registry's URL")
                    .with_field(format!("packages.{manager}")));
            }
        }
        Ok(())
    }

    pub fn download_hosts(&self) -> Vec<String> {
        self.download_hosts.iter().map(Pattern::to_string).collect()
    }

    /// Without credentials.
    pub(super) fn table(&self) -> Table {
        let shown = |manager| self.indexes.get(&manager).map(|source| SourceText(source.to_string()));
        Table {
            pip: shown(Manager::Pip),
            npm: shown(Manager::Npm),
            nuget: shown(Manager::Nuget),
            cargo: shown(Manager::Cargo),
            download_hosts: self.download_hosts.clone(),
            cache: Some(Size(self.cache)),
            writable: Some(self.is_writable),
        }
    }
}

impl Policy {
    /// Has a guest's own `pip install`, `uv pip install`, `npm install -g` and `cargo install` go to its home
    /// folder. Its Python then has none of the caller's packages.
    #[must_use]
    pub fn writable_installs(self, writable: bool) -> Self {
        self.change(|rules| rules.packages.is_writable = writable)
    }

    /// Whether [`writable_installs`](Self::writable_installs) is on.
    pub fn has_writable_installs(&self) -> bool {
        self.0.packages.is_writable
    }

    /// Stockade adds nothing to a host folder, so a mount where installs go turns them off. An image is
    /// writable as it is.
    pub(crate) fn installs_at_home(&self) -> bool {
        let overlaps = |place: &Path| {
            [VENV, LOCAL].iter().any(|own| place.starts_with(own) || Path::new(own).starts_with(place))
        };
        self.has_writable_installs()
            && !self.has_image()
            && !self.mounts().iter().any(|mount| overlaps(&mount.place()))
    }

    /// With its own download hosts on its allowlist.
    pub(crate) fn with_download_hosts(self) -> Self {
        self.change(|rules| rules.network.add(rules.packages.download_hosts.clone(), Scope::Public))
    }

    pub(crate) fn packages(&self) -> &Packages {
        &self.0.packages
    }

    pub(crate) fn with_chosen_packages(self) -> Self {
        self.change(|rules| rules.packages.is_chosen = true)
    }

    pub(crate) fn requiring(self, required: Option<Arc<Requirements>>) -> Self {
        self.change(|rules| rules.packages.required = required)
    }

    /// With the download hosts that `other` lists.
    pub(crate) fn allow_downloads_of(self, other: &Self) -> Self {
        self.change(|rules| {
            rules.network.add(other.0.packages.download_hosts.iter().cloned(), Scope::Public);
            rules.network.is_for_downloads = true;
        })
    }

    /// The install stage's limits and the calls that are denied, and nothing that this policy grants. It has the
    /// same Python, which a set's commands name in their first line.
    pub(crate) fn for_installing(&self) -> Self {
        let install = self.0.limits.install;
        Self::default().change(|rules| {
            rules.limits = StageLimits { run: install, compile: Limits { disk: None, ..install }, install };
            rules.deny.clone_from(&self.0.deny);
            rules.packages.is_writable = self.installs_at_home();
        })
    }
}

impl TryFrom<String> for SourceText {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        PackageSource::parse(&text).map(|_| Self(text))
    }
}

impl TryFrom<Scalar> for Size {
    type Error = String;

    fn try_from(text: Scalar) -> Result<Self, String> {
        units::size(&text.0).map(Self)
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        units::show_size(size.0)
    }
}
