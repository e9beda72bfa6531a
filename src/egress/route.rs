//! From a target to a socket: check it, resolve it once, check each address, and connect to one of those.

use std::collections::HashMap;
use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::lock;
use super::upstream::{Upstream, UpstreamProxy};
use crate::Policy;
use crate::output::RefusalReason;
use crate::policy::network::{Allowlist, Host, Scope, Target, scope};
use crate::worker::proxy::ProxyError;
use crate::worker::proxy::protocol::Traffic;

/// Each blocks a thread, which cannot be stopped.
pub(super) const MAX_LOOKUPS: usize = 4;
/// A lookup outlasts its sandbox, so a tenant's short runs could otherwise pile up any number.
pub(super) const MAX_GROUP_LOOKUPS: usize = 64;
const MAX_ADDRESSES: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(20);
/// Behind a proxy, the host may have no name server that answers.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// How long one address has before the next is tried beside it.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

pub(super) type Resolver = fn(&str) -> io::Result<Vec<IpAddr>>;

pub(crate) type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The ways to the package indexes, under `allow_registries`.
pub(crate) trait IndexRoutes: Debug + Send + Sync {
    /// A connection to the relay, if `target` is an index's alias.
    fn relayed<'a>(&'a self, target: &'a Target) -> Option<Pending<'a, crate::Result<TcpStream>>>;

    /// `policy` with the hosts of the indexes, as far as they are needed to judge `target`.
    fn widened<'a>(&'a self, policy: &'a Policy, target: &'a Target) -> Pending<'a, Policy>;
}

#[derive(Debug)]
pub(super) struct Router {
    pub policy: Policy,
    upstream: Arc<Upstream>,
    pub resolver: Resolver,
    pub indexes: Option<Box<dyn IndexRoutes>>,
    /// The limits on concurrent lookups: the sandbox's, and its group's.
    lookups: [Arc<Semaphore>; 2],
}

/// Each group's limit on concurrent lookups, for as long as a sandbox or a lookup uses them.
#[derive(Debug, Default)]
pub(super) struct Lookups(Mutex<HashMap<Option<u64>, Weak<Semaphore>>>);

impl Lookups {
    pub fn of(&self, group: Option<u64>) -> Arc<Semaphore> {
        let mut groups = lock(&self.0);
        groups.get(&group).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(MAX_GROUP_LOOKUPS));
            groups.retain(|_, slots| slots.strong_count() > 0);
            groups.insert(group, Arc::downgrade(&slots));
            slots
        })
    }
}

impl Router {
    pub fn new(policy: Policy, upstream: Arc<Upstream>, group_lookups: Arc<Semaphore>) -> Self {
        let resolver = |name: &str| Ok((name, 0).to_socket_addrs()?.map(|found| found.ip()).collect());
        Self {
            policy,
            upstream,
            resolver,
            indexes: None,
            lookups: [Arc::new(Semaphore::new(MAX_LOOKUPS)), group_lookups],
        }
    }

    /// A socket to `target`. For plain traffic it may lead to the host's proxy instead, and then comes with a header
    /// line for that, which may be empty.
    pub async fn open(
        &self,
        target: &Target,
        traffic: Traffic,
    ) -> Result<(TcpStream, Option<String>), ProxyError> {
        match (self.connect(target, traffic).await?, traffic) {
            ((mut stream, Some(proxy)), Traffic::Tunnel) => {
                proxy.extend(&mut stream, target).await.map(|()| (stream, None))
            }
            ((stream, proxy), _) => Ok((stream, proxy.map(|proxy| proxy.credentials().into()))),
        }
    }

    /// A socket to `target`, or to the host's proxy if one comes with it.
    async fn connect(
        &self,
        target: &Target,
        traffic: Traffic,
    ) -> Result<(TcpStream, Option<&UpstreamProxy>), ProxyError> {
        let target = &target.canonical();
        let policy = match &self.indexes {
            Some(indexes) => match indexes.relayed(target) {
                Some(relay) => return Ok((relay.await.map_err(|error| ProxyError::no_index(&error))?, None)),
                None => indexes.widened(&self.policy, target).await,
            },
            None => self.policy.clone(),
        };
        let allowlist = policy.allowlist();
        // Before any lookup, which would itself carry a message out.
        if !allowlist.lists(target) {
            return Err(self.refuse(target, RefusalReason::NotListed));
        }
        let Some(upstream_proxy) = self.upstream.proxy_for(target, traffic) else {
            let addresses = self.resolve(&target.host, TIMEOUT).await;
            let addresses = addresses
                .map_err(|why| ProxyError::gateway(format_args!("cannot resolve {target}: {why}")))?;
            self.check(allowlist, target, &addresses)?;
            let stream = connect(&addresses, target.port).await;
            return Ok((
                stream.map_err(|why| ProxyError::gateway(format_args!("cannot reach {target}: {why}")))?,
                None,
            ));
        };
        let addresses = self.resolve(&target.host, PROXIED_LOOKUP_TIMEOUT).await.unwrap_or_default();
        // The host's proxy may know private names, and `*` must not open those.
        if addresses.is_empty() && !allowlist.names(target) {
            return Err(ProxyError::gateway(format_args!(
                "cannot resolve {target} to tell that it is public. Allow it by its name"
            )));
        }
        self.check(allowlist, target, &addresses)?;
        let stream = async {
            connect(&self.resolve(&upstream_proxy.at.host, TIMEOUT).await?, upstream_proxy.at.port).await
        }
        .await;
        Ok((
            stream.map_err(|why| {
                ProxyError::gateway(format_args!("cannot reach the host's own proxy: {why}"))
            })?,
            Some(upstream_proxy),
        ))
    }

    /// One address that is out of bounds refuses them all.
    pub fn check(
        &self,
        allowlist: &Allowlist,
        target: &Target,
        addresses: &[IpAddr],
    ) -> Result<(), ProxyError> {
        let refused = addresses.iter().filter(|address| !allowlist.admits(target, **address));
        match refused.map(|address| scope(*address)).max() {
            None => Ok(()),
            Some(Scope::Private) => Err(self.refuse(target, RefusalReason::Private)),
            Some(_) => Err(self.refuse(target, RefusalReason::Guarded)),
        }
    }

    fn refuse(&self, target: &Target, reason: RefusalReason) -> ProxyError {
        ProxyError::refused(
            target,
            if self.policy.allowlist().is_for_downloads { reason.for_downloads() } else { reason },
        )
    }

    async fn resolve(&self, host: &Host, time_limit: Duration) -> io::Result<Vec<IpAddr>> {
        let (name, resolver) = match host {
            Host::Address(address) => return Ok(vec![*address]),
            Host::Name(name) => (name.clone(), self.resolver),
        };
        let lookup = async {
            let mut slots = Vec::new();
            for lookups in self.lookups.clone() {
                slots.push(lookups.acquire_owned().await.map_err(io::Error::other)?);
            }
            tokio::task::spawn_blocking(move || (resolver(&name), slots).0).await?
        };
        timeout(time_limit, lookup).await?
    }
}

/// Happy Eyeballs (RFC 8305): the first address to answer wins. IPv4 and IPv6 alternate, because one of them
/// may be unreachable.
async fn connect(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    let mut ordered = Vec::from_iter(addresses.iter().enumerate());
    ordered.sort_by_key(|(index, address)| {
        addresses.iter().take(*index).filter(|earlier| earlier.is_ipv4() == address.is_ipv4()).count()
    });
    let mut waiting = ordered.into_iter().take(MAX_ADDRESSES).map(|(_, address)| address.to_canonical());
    let (mut attempts, mut failure) = (JoinSet::new(), io::Error::other("it has no address"));
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(timeout(TIMEOUT, TcpStream::connect(SocketAddr::new(address, port))));
        }
        match timeout(CONNECTION_ATTEMPT_DELAY, attempts.join_next()).await {
            Ok(Some(ended)) => match ended?.unwrap_or_else(|late| Err(late.into())) {
                Ok(stream) => return Ok(stream),
                Err(cause) => failure = cause,
            },
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}
