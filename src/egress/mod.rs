//! The allowlist proxy, which is a sandbox's only way out.
//!
//! ```text
//! guest ──> 127.0.0.1 in the sandbox ──> request ──> route ──> the checked address, or the host's proxy
//! ```
//!
//! A sandbox whose policy lists a host has a [`Proxy`]. That is a thread while any of its commands runs,
//! and nothing in between, so it depends on no caller's runtime and no connection outlives the commands.

pub(crate) mod certificates;
#[cfg(feature = "registry")]
pub(crate) mod client;
mod connection;
#[cfg(feature = "registry")]
pub(crate) mod dial;
mod error;
pub(crate) mod http;
mod route;
mod server;
pub(crate) mod sni;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod thread;
pub(crate) mod upstream;
#[cfg(feature = "registry")]
pub(crate) mod url;
mod variables;
#[cfg(feature = "service")]
mod webhook;

use std::collections::BTreeMap;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use certificates::Certificates;
pub(crate) use certificates::only_certificates;
pub(crate) use error::ProxyError;
pub(crate) use route::{IndexRoutes, Pending};
use route::{Lookups, Router};
use server::ProxyLimits;
pub(crate) use thread::ServerThread;
use upstream::Upstream;
pub(crate) use variables::{is_bypassed, variables};

use crate::error::Context;
use crate::output::RefusalReason;
use crate::wire::Node;
use crate::{Denial, DenialKind, Policy, Result};

/// The most targets that one result names. The rest are counted together.
const MAX_DENIALS: usize = 32;

/// How the host itself reaches the network.
#[derive(Debug, Default)]
pub(crate) struct HostNetwork {
    upstream: Arc<Upstream>,
    lookups: Lookups,
    /// The certificates that a sandbox would otherwise lack, and the variables that name them.
    pub certificates: Certificates,
    /// The same for an image, which keeps its own system store.
    pub image_certificates: Certificates,
}

impl HostNetwork {
    /// `system` is what every sandbox has.
    pub fn detect(system: &[Node]) -> Result<Self> {
        let upstream = Arc::new(Upstream::new(|name| std::env::var(name).ok())?);
        let variable = |name: &str| std::env::var_os(name);
        let (certificates, image_certificates) =
            (certificates::detect(system, variable)?, certificates::named(variable)?);
        Ok(Self { upstream, lookups: Lookups::default(), certificates, image_certificates })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Proxy {
    router: Arc<Router>,
    limits: ProxyLimits,
    denial_counts: Arc<Mutex<DenialCounts>>,
    server: Arc<Mutex<Option<ServerThread>>>,
}

/// The refusals of each running command. A connection does not say whose it is, so all of them get each.
#[derive(Debug, Default)]
struct DenialCounts {
    next: u64,
    open: BTreeMap<u64, BTreeMap<(String, RefusalReason), u64>>,
}

/// One command's use of the proxy. The last to be dropped closes every connection.
pub(crate) struct ProxyGuard {
    proxy: Proxy,
    id: u64,
}

impl Proxy {
    pub fn new(
        policy: &Policy,
        host_network: &HostNetwork,
        group: Option<u64>,
        indexes: Option<Box<dyn IndexRoutes>>,
    ) -> Self {
        let mut router =
            Router::new(policy.clone(), host_network.upstream.clone(), host_network.lookups.of(group));
        router.indexes = indexes;
        Self::with(router, ProxyLimits::DEFAULT)
    }

    fn with(router: Router, limits: ProxyLimits) -> Self {
        Self { router: Arc::new(router), limits, denial_counts: Arc::default(), server: Arc::default() }
    }

    /// Taken before the command can connect, so that the end of another command does not close its
    /// connections.
    pub fn guard(&self) -> ProxyGuard {
        let _server = lock(&self.server);
        let mut denial_counts = lock(&self.denial_counts);
        let id = denial_counts.next;
        denial_counts.next += 1;
        denial_counts.open.insert(id, BTreeMap::new());
        ProxyGuard { proxy: self.clone(), id }
    }
}

impl DenialCounts {
    fn record(&mut self, name: &str, reason: RefusalReason) {
        for counts in self.open.values_mut() {
            let mut key = (name.to_owned(), reason);
            if counts.len() >= MAX_DENIALS && !counts.contains_key(&key) {
                key = ("(others)".into(), RefusalReason::Others);
            }
            *counts.entry(key).or_default() += 1;
        }
    }
}

impl ProxyGuard {
    /// Serves the sandbox's listening socket, unless that is being done.
    pub fn serve(&self, listener: OwnedFd) -> Result<()> {
        let Proxy { router, limits, denial_counts, server } = &self.proxy;
        let mut server = lock(server);
        if server.is_none() {
            let shared = connection::Shared {
                router: router.clone(),
                limits: *limits,
                denial_counts: denial_counts.clone(),
            };
            *server = Some(server::start(listener, shared).doing("start the network proxy")?);
        }
        Ok(())
    }

    pub fn into_denials(self) -> Vec<Denial> {
        let counts = lock(&self.proxy.denial_counts).open.get_mut(&self.id).map(std::mem::take);
        let denial =
            |((name, reason), count)| Denial { kind: DenialKind::Network, name, count, reason: Some(reason) };
        counts.into_iter().flatten().map(denial).collect()
    }
}

impl Drop for ProxyGuard {
    fn drop(&mut self) {
        let mut server = lock(&self.proxy.server);
        let mut denial_counts = lock(&self.proxy.denial_counts);
        denial_counts.open.remove(&self.id);
        let is_last = denial_counts.open.is_empty();
        // The server's thread may be waiting for this lock, and is about to be waited for.
        drop(denial_counts);
        server.take_if(|_| is_last);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
