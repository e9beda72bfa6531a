//! Packages from pip, npm and NuGet: the host's settings for each, the cache, and an installed set.
//!
//! `policy/packages/` has what a user asks for, and `supervisor/install/` runs the install in a sandbox of
//! its own. A sandbox gets its set read-only at [`PACKAGES`].

pub(crate) mod cache;
pub(crate) mod registries;
pub(crate) mod settings;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use crate::policy::packages::{Index, Manager, PackageSource};
use crate::wire::{Access, Node, NodeKind, PACKAGES};
use crate::{Error, ExecOutput, Result};

/// cargo's name for its own registry.
const CARGO_DEFAULT: &str = "crates-io";

/// All that one manager installs from.
#[derive(Debug, Clone, Default)]
pub(crate) struct PackageSources {
    /// Each with its role: an option of pip's, a key of npm's, or the name of a source of NuGet's or cargo's.
    pub list: Vec<(String, PackageSource)>,
    /// Whether the manager's own index is wanted as well.
    pub with_default: bool,
    /// PEM, for the indexes' TLS.
    pub certificates: String,
    /// NuGet's `packageSourceMapping` element.
    pub mapping: String,
}

/// How an install ended.
#[derive(Debug)]
pub(crate) enum InstallOutcome {
    Ready(PackageSet),
    /// The result of every task in the sandbox.
    Failed(Box<ExecOutput>),
}

/// An installed set. It stays in the cache for as long as this lives.
#[derive(Debug)]
pub(crate) struct PackageSet {
    pub manager: Manager,
    pub specs: Vec<String>,
    pub folder: PathBuf,
    pub _lease: cache::Lease,
}

impl PackageSources {
    pub fn indexes(&self) -> impl Iterator<Item = &Index> {
        self.list.iter().filter_map(|(_, source)| match source {
            PackageSource::Index(index) => Some(index),
            PackageSource::Folder(_) => None,
        })
    }

    /// Whether the manager has to be asked for its own index. pip's has a download host, also where a file
    /// names that index.
    pub fn needs_default(&self, manager: Manager) -> bool {
        self.with_default || manager == Manager::Pip && self.indexes().any(|index| index.is_tls)
    }

    /// Whether the manager's own index is among them.
    pub fn includes(&self, default: &Index) -> bool {
        self.with_default || self.indexes().any(|index| index.endpoint() == default.endpoint())
    }
}

impl Manager {
    /// What an operator's one source is to this manager.
    pub fn role(self, source: &PackageSource) -> &'static str {
        match (self, source) {
            (Self::Pip, PackageSource::Index(_)) => "index-url",
            (Self::Pip, PackageSource::Folder(_)) => "find-links",
            (Self::Npm, _) => "registry",
            (Self::Nuget, _) => "feed",
            (Self::Cargo, _) => CARGO_DEFAULT,
        }
    }

    /// What a sandbox needs beside the mount. An ES import heeds no variable, but looks in every folder above.
    pub fn link(self) -> Option<Node> {
        let kind = NodeKind::Link(format!("{PACKAGES}/node_modules").into());
        (self == Self::Npm).then(|| Node { at: "/node_modules".into(), kind })
    }
}

impl InstallOutcome {
    pub fn set(&self) -> Option<&PackageSet> {
        match self {
            Self::Ready(set) => Some(set),
            Self::Failed(_) => None,
        }
    }
}

impl PackageSet {
    /// `tree` with this set, whose mount comes last: that is where a restricted launcher allows it.
    pub fn added_to(&self, tree: &[Node]) -> Result<Arc<[Node]>> {
        let kind = NodeKind::Bind { source: self.folder.clone().into(), access: Access::Read, idmap: false };
        let own = Vec::from_iter(self.manager.link().into_iter().chain([Node { at: PACKAGES.into(), kind }]));
        let is_taken =
            |own: &&Node| tree.iter().any(|node| std::path::Path::new(&node.at).starts_with(&own.at));
        if let Some(Node { at, .. }) = own.iter().find(is_taken) {
            return Err(Error::request(format!("packages need {at:?}, where a mount is"))
                .with_hint("Give that another place"));
        }
        Ok([tree, &own].concat().into())
    }

    /// Adds the set to the search paths: its commands first, and its modules after the caller's own.
    pub fn extend(&self, env: &mut Vec<(OsString, OsString)>) {
        let paths: &[_] = match self.manager {
            Manager::Pip => &[("PATH", "python/bin"), ("PYTHONPATH", "python")],
            Manager::Npm => &[("PATH", "node_modules/.bin")],
            Manager::Nuget | Manager::Cargo => &[],
        };
        for &(name, folder) in paths {
            let old = env.iter().position(|(set, _)| set == name).map(|index| env.remove(index).1);
            let mut parts = Vec::from_iter(old.filter(|old| !old.is_empty()));
            parts.insert(if name == "PATH" { 0 } else { parts.len() }, format!("{PACKAGES}/{folder}").into());
            env.push((name.into(), parts.join(":".as_ref())));
        }
    }
}
