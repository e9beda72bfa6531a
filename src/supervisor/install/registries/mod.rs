//! Serving a guest's own downloads: the relay behind an alias, and the hosts that only a manager can name.
//!
//! ```text
//! guest ──> its proxy ──> the relay, in a sandbox of its own ──> that one's proxy ──> the index
//! ```
//!
//! All of it starts at the guest's first request, on its proxy's thread, and ends with that thread.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::{Mutex, OnceCell};

use super::relay::{self, Connectivity};
use super::run::Install;
use crate::egress::{IndexRoutes, Pending};
use crate::error::Context;
use crate::packages::registries::{DefaultIndex, ManagerIndexes, Registries};
use crate::policy::network::{Host, Target};
use crate::policy::packages::{Index, Manager};
use crate::{Error, Language, Limits, Policy, Result, Sandbox, Stage, Stockade};

/// A guest decides how hard its relay works, and that memory is outside the guest's own limits.
const MAX_HELPER_MEMORY: u64 = 256 << 20;
const HELPER_DISK: u64 = 16 << 20;

/// One sandbox's routes.
#[derive(Debug)]
pub(in crate::supervisor) struct GuestRoutes {
    stockade: Stockade,
    policy: Policy,
    registries: Arc<Registries>,
    relays: BTreeMap<String, Mutex<Weak<Relay>>>,
    /// The managers' own indexes that the guest may use. A manager that cannot tell is not asked again.
    defaults: OnceCell<Vec<(Manager, DefaultIndex)>>,
    has_used_cargo: AtomicBool,
    cargo_downloads: OnceCell<Vec<(Index, Index)>>,
}

#[derive(Debug)]
struct Relay {
    sandbox: Sandbox,
    port: u16,
}

/// Of the sandboxes that talk to an index for a guest. A plan does not say which hosts are allowed.
pub(super) fn helper_policy(policy: &Policy, endpoint: &str) -> Policy {
    let memory = policy.limits_of(Stage::Install).memory.unwrap_or(0).min(MAX_HELPER_MEMORY);
    let small = Limits::new().memory(memory);
    let helper = [Stage::Compile, Stage::Install]
        .into_iter()
        .fold(policy.for_installing(), |helper, stage| helper.stage_limits(stage, small));
    let lasting = small.timeout(Duration::MAX).disk(HELPER_DISK);
    helper.writable_installs(false).limits(lasting).allow_index_host(endpoint)
}

/// The built-in language whose toolchain has the manager.
pub(super) fn language_of(stockade: &Stockade, manager: Manager) -> Result<&Language> {
    stockade.language(match manager {
        Manager::Pip => "python",
        Manager::Npm => "javascript",
        Manager::Nuget => "csharp",
        Manager::Cargo => "rust",
    })
}

impl GuestRoutes {
    pub fn new(stockade: Stockade, policy: Policy, registries: Arc<Registries>) -> Self {
        Self {
            relays: registries.aliases.keys().map(|alias| (alias.clone(), Mutex::default())).collect(),
            stockade,
            policy,
            registries,
            defaults: OnceCell::new(),
            has_used_cargo: AtomicBool::new(false),
            cargo_downloads: OnceCell::new(),
        }
    }

    async fn connect(&self, target: &Target, index: &Index, slot: &Mutex<Weak<Relay>>) -> Result<TcpStream> {
        let mut slot = slot.lock().await;
        let relay = match slot.upgrade() {
            Some(relay) => relay,
            None => self.start_relay(&target.host, index).await?,
        };
        *slot = Arc::downgrade(&relay);
        drop(slot);
        TcpStream::from_std(relay.sandbox.connect(relay.port).await?).doing("connect to the relay")
    }

    async fn start_relay(&self, alias: &Host, index: &Index) -> Result<Arc<Relay>> {
        let (sandbox, connectivity) = self.helper(index).await?;
        let (child, origins) =
            relay::start(&sandbox, &connectivity, &[index], Some(&alias.to_string())).await?;
        let port = origins.first().and_then(|origin| Target::parse(&origin.endpoint(), None).ok());
        let port = port.ok_or_else(|| Error::internal("read the relay's address", "it gave none"))?.port;
        let relay = Arc::new(Relay { sandbox, port });
        // The task is its one lasting owner, so the request after its death starts another.
        let owned = relay.clone();
        tokio::spawn(async move { drop((child.wait().await, owned)) });
        Ok(relay)
    }

    /// A sandbox with Python, which reaches only this index.
    async fn helper(&self, index: &Index) -> Result<(Sandbox, Connectivity)> {
        let python = language_of(&self.stockade, Manager::Pip)?;
        python.locate().map_err(|error| error.within("this index needs Python"))?;
        let policy = helper_policy(&self.policy, &index.endpoint());
        let sandbox = self.stockade.sandbox_to_install(policy, python).await?;
        let mut all = self.registries.managers.values().map(|indexes| &indexes.sources);
        let own = all.find(|sources| sources.indexes().any(|own| own == index));
        let own = own.or(self.registries.managers.get(&Manager::Cargo).map(|indexes| &indexes.sources));
        let connectivity = Connectivity::new(&sandbox, own.map_or("", |own| &own.certificates)).await?;
        Ok((sandbox, connectivity))
    }

    async fn ask_for_defaults(&self) -> Vec<(Manager, DefaultIndex)> {
        let mut found = Vec::new();
        let policy = self.policy.clone().writable_installs(false);
        for (&manager, ManagerIndexes { sources, default }) in &self.registries.managers {
            let Ok(language) = language_of(&self.stockade, manager) else { continue };
            let install = Install { stockade: &self.stockade, policy: &policy, language, manager };
            let ask = || async { install.defaults().await.map_err(drop)?.map_err(drop) };
            if sources.needs_default(manager)
                && let Ok(default) = default.get_or_try_init(ask).await
                && sources.includes(&default.index)
            {
                found.push((manager, default.clone()));
            }
        }
        found
    }

    /// Each index that has answered, with its download host.
    async fn ask_for_downloads(&self, indexes: &[&Index]) -> Vec<(Index, Index)> {
        let mut found = Vec::new();
        for &index in indexes {
            let ask = async {
                let (sandbox, connectivity) = self.helper(index).await?;
                let command = connectivity.python(&sandbox, include_str!("../scripts/downloads.py"))?;
                sandbox.install(command.arg(format!("{}{}", index.origin(), index.path))).await
            };
            let downloads = ask.await.ok().and_then(|out| Index::parse(&out.stdout.text()).ok());
            found.extend(downloads.map(|downloads| (index.clone(), downloads)));
        }
        found
    }

    async fn widen(&self, mut policy: Policy, target: &Target) -> Policy {
        let cargo = self.registries.managers.get(&Manager::Cargo).into_iter();
        let mut cargo = Vec::from_iter(cargo.flat_map(|indexes| indexes.sources.indexes()));
        cargo.retain(|index| self.registries.direct.contains(&index.endpoint()));
        if !policy.allowlist().names(target) {
            for (manager, default) in self.defaults.get_or_init(|| self.ask_for_defaults()).await {
                let sources = self.registries.managers.get(manager).map(|indexes| &indexes.sources);
                let index = sources.is_some_and(|sources| sources.with_default).then_some(&default.index);
                let hosts = index.into_iter().chain(&default.downloads);
                policy = hosts.fold(policy, |policy, host| policy.allow_index_host(&host.endpoint()));
                cargo.extend(index.filter(|_| *manager == Manager::Cargo));
            }
        }
        if cargo.iter().any(|index| index.endpoint() == target.to_string()) {
            self.has_used_cargo.store(true, Ordering::Relaxed);
        }
        // Asking is a request to the index, so it waits for a sign that cargo is at work.
        let is_cargo_at_work = self.has_used_cargo.load(Ordering::Relaxed)
            || cargo.iter().any(|index| is_sibling(index, &target.to_string()));
        if is_cargo_at_work && !policy.allowlist().names(target) {
            for (index, downloads) in
                self.cargo_downloads.get_or_init(|| self.ask_for_downloads(&cargo)).await
            {
                policy = allow_downloads(policy, index, downloads);
            }
        }
        policy
    }
}

impl IndexRoutes for GuestRoutes {
    fn relayed<'a>(&'a self, target: &'a Target) -> Option<Pending<'a, Result<TcpStream>>> {
        let alias = target.to_string();
        let (index, slot) = self.registries.aliases.get(&alias).zip(self.relays.get(&alias))?;
        Some(Box::pin(async move { self.connect(target, index.as_ref().map_err(Error::clone)?, slot).await }))
    }

    fn widened<'a>(&'a self, policy: &'a Policy, target: &'a Target) -> Pending<'a, Policy> {
        let direct = self.registries.direct.iter().map(String::as_str);
        Box::pin(
            self.widen(direct.fold(policy.clone(), Policy::allow_index_host).with_download_hosts(), target),
        )
    }
}

/// The index chose this host, and not the operator. So outside the index's own domain, it is only a name that has
/// to be public.
fn allow_downloads(policy: Policy, index: &Index, downloads: &Index) -> Policy {
    let endpoint = downloads.endpoint();
    match Target::parse(&endpoint, None).map(|target| target.host) {
        Ok(Host::Name(_)) if is_sibling(index, &endpoint) => policy.allow_private_host(endpoint),
        Ok(Host::Name(_)) => policy.allow_host(endpoint),
        _ => policy,
    }
}

/// Whether two `HOST:PORT` differ only in their first label, beneath a domain of two or more.
fn is_sibling(index: &Index, endpoint: &str) -> bool {
    let own = index.endpoint();
    let parents = own.split_once('.').zip(endpoint.split_once('.'));
    parents.is_some_and(|((_, own), (_, other))| own == other && own.contains('.'))
}

#[cfg(test)]
mod tests;
