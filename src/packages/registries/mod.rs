//! The indexes that `allow_registries` opens, and the way that a guest takes to each.
//!
//! A guest is given an index's own URL where it can be, so that lock files stay true outside the sandbox. An index
//! with credentials, or at an address that is the sandbox's own loopback, gets an *alias*: a name that the proxy
//! leads to the relay. A manager whose settings cannot be used gets an alias that leads to the error, so that it
//! does not fall back on its public index.

mod config;

use std::collections::BTreeMap;
use std::path::PathBuf;

use tokio::sync::OnceCell;

use super::PackageSources;
use crate::egress::is_bypassed;
use crate::language::Toolchain;
use crate::policy::network::{Host, Target};
use crate::policy::packages::{Index, Manager, PackageSource};
use crate::{Error, Policy, Result};

/// Those that a guest can use itself.
pub(crate) const MANAGERS: [Manager; 3] = [Manager::Pip, Manager::Npm, Manager::Cargo];
/// Reserved for private use, so that no alias is ever somebody's name.
const ALIAS_DOMAIN: &str = "stockade.internal";

#[derive(Debug, Default)]
pub(crate) struct Registries {
    pub managers: BTreeMap<Manager, ManagerIndexes>,
    /// Each alias's `HOST:PORT`, and what it stands for.
    pub aliases: BTreeMap<String, Result<Index>>,
    /// The `HOST:PORT` of each index that a guest reaches itself.
    pub direct: Vec<String>,
    /// Local folders, each with its place in the sandbox.
    pub feeds: Vec<(PathBuf, String)>,
    /// The managers' configuration.
    pub toolchain: Toolchain,
}

#[derive(Debug)]
pub(crate) struct ManagerIndexes {
    /// Empty if the settings cannot be used.
    pub sources: PackageSources,
    /// The manager's own index, once it has been asked.
    pub default: OnceCell<DefaultIndex>,
}

/// What a manager uses if its settings name no index.
#[derive(Debug, Clone)]
pub(crate) struct DefaultIndex {
    pub index: Index,
    /// Where its files are, if that is another host.
    pub downloads: Option<Index>,
}

impl Registries {
    pub fn new(sources_of: impl Fn(Manager) -> Result<PackageSources>) -> Self {
        let mut registries = Self::default();
        for manager in MANAGERS {
            let (sources, for_guest) = match sources_of(manager).and_then(checked) {
                Ok(sources) => (sources.clone(), registries.open(manager, sources)),
                Err(error) => (PackageSources::default(), registries.close(manager, error)),
            };
            config::add(&mut registries.toolchain, manager, &for_guest);
            registries.managers.insert(manager, ManagerIndexes { sources, default: OnceCell::new() });
        }
        registries
    }

    /// `sources` as the guest is told of them, with no credentials.
    fn open(&mut self, manager: Manager, mut sources: PackageSources) -> PackageSources {
        for (number, (_, source)) in (1..).zip(&mut sources.list) {
            match source {
                PackageSource::Folder(folder) => {
                    let place = format!("/feeds/{manager}-{number}");
                    self.feeds.push((std::mem::replace(folder, place.clone().into()), place));
                }
                PackageSource::Index(index) if needs_relay(index) => {
                    let alias = alias(manager, number, &index.path);
                    self.aliases.insert(alias.endpoint(), Ok(std::mem::replace(index, alias)));
                }
                PackageSource::Index(index) => self.direct.push(index.endpoint()),
            }
        }
        sources
    }

    fn close(&mut self, manager: Manager, error: Error) -> PackageSources {
        let alias = alias(manager, 0, "/");
        self.aliases.insert(alias.endpoint(), Err(error));
        let source = PackageSource::Index(alias);
        PackageSources { list: vec![(manager.role(&source).into(), source)], ..PackageSources::default() }
    }
}

/// What is wrong with one source must not stop the sandbox from starting.
fn checked(sources: PackageSources) -> Result<PackageSources> {
    for (_, source) in &sources.list {
        match source {
            PackageSource::Folder(folder) => Policy::default().read_at(folder, "/feeds").check()?,
            PackageSource::Index(index) => {
                let refusal = |why| Error::policy(format!("cannot use the index {index:?}: {why}"));
                Target::parse(&index.endpoint(), None).map_err(refusal)?;
            }
        }
    }
    Ok(sources)
}

fn needs_relay(index: &Index) -> bool {
    index.authorization.is_some()
        || Host::with_port(&index.authority).is_ok_and(|(host, _)| is_bypassed(&host))
}

fn alias(manager: Manager, number: usize, path: &str) -> Index {
    let authority = format!("{manager}-{number}.{ALIAS_DOMAIN}");
    Index { is_tls: false, authority, path: path.into(), authorization: None }
}
