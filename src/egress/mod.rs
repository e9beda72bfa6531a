//! The supervisor's part of a sandbox's only way out. It decides where a connection may go, and makes it. The guest's
//! bytes are read by the proxy, a confined process in `worker/proxy/`.
//!
//! ```text
//! guest ──> 127.0.0.1 in the sandbox ──> proxy ──> broker ──> route ──> the checked address, or the host's proxy
//! ```
//!
//! A sandbox whose policy lists a host has an [`Egress`]. That is a thread while any of its commands runs,
//! and nothing in between, so it depends on no caller's runtime and no connection outlives the commands.

#[cfg(feature = "secrets")]
mod authority;
mod broker;
pub(crate) mod certificates;
#[cfg(feature = "registry")]
pub(crate) mod client;
mod counts;
#[cfg(feature = "registry")]
pub(crate) mod dial;
mod route;
mod server;
#[cfg(test)]
pub(crate) mod tests;
mod thread;
pub(crate) mod upstream;
#[cfg(feature = "registry")]
pub(crate) mod url;
mod variables;
#[cfg(feature = "service")]
mod webhook;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use broker::Broker;
use certificates::Certificates;
pub(crate) use certificates::only_certificates;
pub(crate) use counts::ProxyReport;
pub(crate) use route::{IndexRoutes, Pending};
use route::{Lookups, Router};
use server::ProxyHandle;
pub(crate) use server::StartProxy;
pub(crate) use thread::ServerThread;
use upstream::Upstream;
pub(crate) use variables::{is_bypassed, variables};

use crate::error::Context;
use crate::host::LoadedSecret;
use crate::wire::Node;
use crate::worker::proxy::protocol::{Interception, ProxyJob, ProxyLimits};
use crate::{Policy, Result};

/// How the host itself reaches the network.
#[derive(Debug, Default)]
pub(crate) struct HostNetwork {
    upstream: Arc<Upstream>,
    lookups: Lookups,
    /// The certificates that a sandbox would otherwise lack, and the variables that name them.
    pub certificates: Certificates,
    /// The same for an image, which keeps its own system store.
    pub image_certificates: Certificates,
    #[cfg(feature = "secrets")]
    roots: OnceLock<Arc<Vec<Vec<u8>>>>,
}

impl HostNetwork {
    /// `system` is what every sandbox has.
    pub fn detect(system: &[Node]) -> Result<Self> {
        let upstream = Arc::new(Upstream::new(|name| std::env::var(name).ok())?);
        let variable = |name: &str| std::env::var_os(name);
        let (certificates, image_certificates) =
            (certificates::detect(system, variable)?, certificates::named(variable)?);
        Ok(Self { upstream, certificates, image_certificates, ..Self::default() })
    }

    /// The authorities that a server is verified against, where the proxy decrypts.
    #[cfg(feature = "secrets")]
    fn roots(&self) -> &Arc<Vec<Vec<u8>>> {
        self.roots.get_or_init(|| authority::host_roots().into())
    }
}

/// One sandbox's way out.
#[derive(Debug, Clone)]
pub(crate) struct Egress {
    broker: Arc<Broker>,
    limits: ProxyLimits,
    #[cfg_attr(not(feature = "secrets"), expect(dead_code))]
    host_network: Arc<HostNetwork>,
    interception: Arc<OnceLock<Interception>>,
    server: Arc<Mutex<Option<ServerThread>>>,
}

/// One command's use of the proxy. The last to be dropped closes every connection.
pub(crate) struct ProxyGuard {
    egress: Egress,
    id: u64,
}

impl Egress {
    pub fn new(
        policy: &Policy,
        secrets: Arc<[LoadedSecret]>,
        host_network: Arc<HostNetwork>,
        group: Option<u64>,
        indexes: Option<Box<dyn IndexRoutes>>,
    ) -> Self {
        let mut router =
            Router::new(policy.clone(), host_network.upstream.clone(), host_network.lookups.of(group));
        router.indexes = indexes;
        Self {
            broker: Arc::new(Broker::new(router, secrets)),
            limits: ProxyLimits::DEFAULT,
            host_network,
            interception: Arc::default(),
            server: Arc::default(),
        }
    }

    /// Makes the sandbox's certificate authority. Returns the files that its programs need in order to trust that.
    #[cfg(feature = "secrets")]
    pub fn issue_certificates(&self) -> Result<crate::Manifest> {
        let Broker { router, secrets, .. } = &*self.broker;
        let (interception, files) =
            authority::issue(&router.policy, secrets, self.host_network.roots().clone())?;
        self.interception.get_or_init(|| interception);
        Ok(files)
    }

    /// Taken before the command can connect, so that the end of another command does not close its
    /// connections.
    pub fn guard(&self) -> ProxyGuard {
        let _server = lock(&self.server);
        let id = lock(&self.broker.counts).open(self.broker.secrets.iter().map(|secret| &*secret.name));
        ProxyGuard { egress: self.clone(), id }
    }
}

impl ProxyGuard {
    /// Serves the sandbox's listening socket, unless that is being done.
    pub fn serve(&self, listener: OwnedFd, start: StartProxy) -> Result<()> {
        let Egress { broker, limits, interception, server, .. } = &self.egress;
        let mut server = lock(server);
        if server.is_none() {
            let rules = broker.router.policy.request_rules().into();
            let job = ProxyJob { limits: *limits, rules, interception: interception.get().cloned() };
            let started = server::start(listener, broker.clone(), ProxyHandle::new(job, start));
            *server = Some(started.doing("start the network proxy")?);
        }
        Ok(())
    }

    pub fn into_report(self) -> ProxyReport {
        lock(&self.egress.broker.counts).take(self.id)
    }
}

impl Drop for ProxyGuard {
    fn drop(&mut self) {
        let mut server = lock(&self.egress.server);
        // The server's thread may be waiting for the counts, and is about to be waited for.
        let is_last = lock(&self.egress.broker.counts).close(self.id);
        server.take_if(|_| is_last);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
