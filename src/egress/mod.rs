//! The allowlist proxy, which is a sandbox's only way out.
//!
//! ```text
//! guest ──> 127.0.0.1 in the sandbox ──> request ──> route ──> the checked address, or the host's proxy
//! ```
//!
//! A sandbox whose policy lists a host has a [`Proxy`]. That is a thread while any of its commands runs,
//! and nothing in between, so it depends on no caller's runtime and no connection outlives the commands.

pub(crate) mod certificates;
mod connection;
mod fault;
pub(crate) mod hello;
pub(crate) mod http;
mod route;
mod server;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod upstream;
mod variables;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use certificates::only_certificates;
pub(crate) use fault::Fault;
use route::{Lookups, Router};
use server::{Caps, Server};
use upstream::Upstream;
pub(crate) use variables::variables;

use crate::error::Context;
use crate::output::Reason;
use crate::wire::Node;
use crate::{Denial, DenialKind, Policy, Result};

/// The most targets that one result names. The rest are counted together.
const MAX_DENIALS: usize = 32;

/// How the host itself reaches the network.
#[derive(Debug)]
pub(crate) struct Outside {
    upstream: Arc<Upstream>,
    lookups: Lookups,
    /// The certificates that a sandbox would otherwise lack, and the variables that name them.
    pub nodes: Vec<Node>,
    pub env: Vec<(OsString, OsString)>,
}

impl Outside {
    /// `system` is what every sandbox has.
    pub fn survey(system: &[Node]) -> Result<Self> {
        let upstream = Arc::new(Upstream::new(|name| std::env::var(name).ok())?);
        let (nodes, env) = certificates::survey(system, |name| std::env::var_os(name))?;
        Ok(Self { upstream, lookups: Lookups::default(), nodes, env })
    }
}

#[derive(Debug)]
pub(crate) struct Proxy {
    router: Arc<Router>,
    caps: Caps,
    tallies: Arc<Mutex<Tallies>>,
    server: Mutex<Option<Server>>,
}

/// The refusals of each running command. A connection does not say whose it is, so all of them get each.
#[derive(Debug, Default)]
struct Tallies {
    next: u64,
    open: BTreeMap<u64, BTreeMap<(String, Reason), u64>>,
}

/// One command's use of the proxy. The last to be dropped closes every connection.
pub(crate) struct Visit<'a> {
    proxy: &'a Proxy,
    id: u64,
}

impl Proxy {
    pub fn new(policy: &Policy, outside: &Outside, group: Option<u64>) -> Self {
        Self::with(
            Router::new(policy.clone(), outside.upstream.clone(), outside.lookups.of(group)),
            Caps::USUAL,
        )
    }

    fn with(router: Router, caps: Caps) -> Self {
        Self { router: Arc::new(router), caps, tallies: Arc::default(), server: Mutex::default() }
    }

    /// Comes before the command can connect, so that another's end does not cut it off.
    pub fn visit(&self) -> Visit<'_> {
        let _server = lock(&self.server);
        let mut tallies = lock(&self.tallies);
        let id = tallies.next;
        tallies.next += 1;
        tallies.open.insert(id, BTreeMap::new());
        Visit { proxy: self, id }
    }
}

impl Tallies {
    fn record(&mut self, name: &str, reason: Reason) {
        for tally in self.open.values_mut() {
            let mut key = (name.to_owned(), reason);
            if tally.len() >= MAX_DENIALS && !tally.contains_key(&key) {
                key = ("(others)".into(), Reason::Others);
            }
            *tally.entry(key).or_default() += 1;
        }
    }
}

impl Visit<'_> {
    /// Serves the sandbox's listening socket, unless that is being done.
    pub fn serve(&self, listener: OwnedFd) -> Result<()> {
        let Proxy { router, caps, tallies, server } = self.proxy;
        let mut server = lock(server);
        if server.is_none() {
            let shared = connection::Shared { router: router.clone(), caps: *caps, tallies: tallies.clone() };
            *server = Some(Server::start(listener, shared).doing("start the network proxy")?);
        }
        Ok(())
    }

    pub fn into_denials(self) -> Vec<Denial> {
        let tally = lock(&self.proxy.tallies).open.get_mut(&self.id).map(std::mem::take);
        let denial =
            |((name, reason), count)| Denial { kind: DenialKind::Network, name, count, reason: Some(reason) };
        tally.into_iter().flatten().map(denial).collect()
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let mut server = lock(&self.proxy.server);
        let mut tallies = lock(&self.proxy.tallies);
        tallies.open.remove(&self.id);
        let is_last = tallies.open.is_empty();
        // The server's thread may be waiting for this lock, and is about to be waited for.
        drop(tallies);
        server.take_if(|_| is_last);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
