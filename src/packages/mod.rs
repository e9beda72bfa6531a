//! Packages from pip, npm and NuGet: installed in a sandbox of their own, cached, and mounted read-only.
//!
//! `spec`, `source` and `host` say what to install and from where, `install` does it, and `cache` keeps it.
//! An installed set then travels in the policy, whose sandboxes get it at [`PACKAGES`].

mod cache;
mod host;
mod install;
mod installer;
mod source;
pub(crate) mod spec;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use installer::{Installer, Owner};
use serde::Deserialize;
pub(crate) use source::Source;

use crate::wire::{Access, Node, NodeKind, PACKAGES};
use crate::{Error, ExecOutput, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Manager {
    Pip,
    Npm,
    Nuget,
}

/// How an install ended.
#[derive(Debug)]
pub(crate) enum Installed {
    Ready(Set),
    /// The result of every task in the sandbox.
    Failed(Box<ExecOutput>),
}

/// An installed set. It stays in the cache for as long as this lives.
#[derive(Debug)]
pub(crate) struct Set {
    pub manager: Manager,
    pub specs: Vec<String>,
    folder: PathBuf,
    _lease: cache::Lease,
}

impl Manager {
    /// What an operator's one source is to this manager.
    fn role(self, source: &Source) -> &'static str {
        match (self, source) {
            (Self::Pip, Source::Index(_)) => "index-url",
            (Self::Pip, Source::Folder(_)) => "find-links",
            (Self::Npm, _) => "registry",
            (Self::Nuget, _) => "feed",
        }
    }

    /// What a sandbox needs beside the mount. An ES import heeds no variable, but looks in every folder above.
    pub fn link(self) -> Option<Node> {
        let kind = NodeKind::Link(format!("{PACKAGES}/node_modules").into());
        (self == Self::Npm).then(|| Node { at: "/node_modules".into(), kind })
    }
}

impl fmt::Display for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pip => "pip",
            Self::Npm => "npm",
            Self::Nuget => "nuget",
        })
    }
}

impl Set {
    /// `tree` with this set, whose mount comes last: that is where a restricted launcher allows it.
    pub fn added_to(&self, tree: &[Node]) -> Result<Arc<[Node]>> {
        let kind = NodeKind::Bind { source: self.folder.clone().into(), access: Access::Read, idmap: false };
        let own = Vec::from_iter(self.manager.link().into_iter().chain([Node { at: PACKAGES.into(), kind }]));
        let is_taken =
            |own: &&Node| tree.iter().any(|node| std::path::Path::new(&node.at).starts_with(&own.at));
        if let Some(Node { at, .. }) = own.iter().find(is_taken) {
            return Err(Error::request(format!(
                "packages need {at:?}, where a mount is. Give that another place"
            )));
        }
        Ok([tree, &own].concat().into())
    }

    /// Adds the set to the search paths: its commands first, and its modules after the caller's own.
    pub fn extend(&self, env: &mut Vec<(OsString, OsString)>) {
        let paths: &[_] = match self.manager {
            Manager::Pip => &[("PATH", "python/bin"), ("PYTHONPATH", "python")],
            Manager::Npm => &[("PATH", "node_modules/.bin")],
            Manager::Nuget => &[],
        };
        for &(name, folder) in paths {
            let old = env.iter().position(|(set, _)| set == name).map(|index| env.remove(index).1);
            let mut parts = Vec::from_iter(old.filter(|old| !old.is_empty()));
            parts.insert(if name == "PATH" { 0 } else { parts.len() }, format!("{PACKAGES}/{folder}").into());
            env.push((name.into(), parts.join(":".as_ref())));
        }
    }
}
