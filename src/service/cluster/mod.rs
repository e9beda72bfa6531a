//! Many nodes as one service. PostgreSQL has ownership, quotas and the queue, and an object store has the files.
//!
//! `migrations/1.sql` is the protocol: the nodes agree on nothing among themselves. `docs/guides/cluster.md` says what
//! each fault does.

pub mod admin;
mod blobs;
pub(super) mod config;
mod grants;
mod import;
mod jobs;
mod membership;
mod node;
mod objects;
mod peers;
mod placement;
mod postgres;
mod sandboxes;
mod schema;
mod shares;
mod snapshots;
mod spool;
mod storage;
mod tls;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use config::{ClusterConfig, StorageConfig};
pub(super) use grants::{GrantRecord, RECALL_ROUTE};
use membership::{Identity, Membership};
pub(super) use node::{Node, Token};
use objects::Objects;
use peers::Peers;
pub(super) use peers::{Peer, PeerConnection};
pub(super) use placement::{NewWork, RecentImages, image_hash};
use postgres::{Pools, params};
pub(super) use sandboxes::{Location, Ownership, Place};
use sha2::{Digest, Sha256};
pub(super) use spool::{Spool, SpoolEntry};
use stockade::{Error, ErrorCode, Result};
use tls::{ClusterSecret, PeerTls};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::config::Settings;
use super::jobs::Jobs;
use super::listener::Listener;
use super::state::{Deployment, State};
use super::{Service, config_error};

/// The idle connections to peers, and those to the store and the database.
pub(super) const DESCRIPTORS: u64 = (peers::MAX_IDLE_CONNECTIONS + 2 * objects::MAX_TRANSFERS + 8) as u64;

pub(super) struct Cluster {
    pub peers: Peers,
    pub acceptor: TlsAcceptor,
    /// The requests that are being passed to other nodes. A drain waits for them last, since they may be waiting for it.
    pub forwards: TaskTracker,
    pools: Pools,
    membership: Arc<Membership>,
    objects: Objects,
    spool: Spool,
    cluster_hash: String,
    /// As of this node's last sweep.
    node_count: AtomicU64,
    /// Ends the background tasks.
    leaving: CancellationToken,
}

/// All that has to be read before root is given up.
pub(super) struct ClusterSetup {
    pub secret: ClusterSecret,
    pools: Pools,
    objects: Objects,
    lease: std::time::Duration,
    blob_cache: u64,
    cluster_hash: String,
    client_timeout: std::time::Duration,
}

impl ClusterSetup {
    /// `None` for a lone host. It connects to nothing.
    pub fn read(settings: &Settings) -> Result<Option<Self>> {
        let both = settings.cluster.as_ref().zip(settings.storage.as_ref());
        both.map(|(cluster, storage)| Self::new(cluster, storage, settings)).transpose()
    }

    fn new(config: &ClusterConfig, storage: &StorageConfig, settings: &Settings) -> Result<Self> {
        let secret =
            ClusterSecret::read(&config.secret_file).map_err(|error| error.within("cluster.secret_file"))?;
        let pools = Pools::new(config)?;
        Ok(Self {
            objects: Objects::new(storage::open(storage)?, pools.general.clone()),
            cluster_hash: hex::encode(secret.derive(&format!("store {}", storage.url.trim_end_matches('/')))),
            lease: config.lease.0,
            blob_cache: storage.blob_cache.0,
            client_timeout: settings.http.client_timeout.0,
            secret,
            pools,
        })
    }

    /// Whether the database and the store can be used. It leaves nothing in either.
    pub async fn check(&self) -> Result<()> {
        let database = &self.pools.general;
        let has_tables = schema::version(database).await? > 0;
        match has_tables {
            true => membership::check_others(database, &self.cluster_hash).await?,
            false => schema::check_privilege(database).await?,
        }
        self.objects.probe().await?;
        if has_tables { self.objects.check_contents().await } else { Ok(()) }
    }

    /// Brings the schema up to date.
    async fn connect(self, spool: Spool) -> Result<Arc<Cluster>> {
        self.check().await?;
        schema::migrate(&self.pools.general).await?;
        let membership = Arc::new(Membership::new(self.pools.lease.clone(), self.lease)?);
        let PeerTls { acceptor, connector } = self.secret.peer_tls(membership.clone())?;
        Ok(Arc::new(Cluster {
            peers: Peers::new(connector, self.client_timeout),
            membership,
            pools: self.pools,
            objects: self.objects,
            cluster_hash: self.cluster_hash,
            node_count: AtomicU64::new(1),
            leaving: CancellationToken::new(),
            forwards: TaskTracker::new(),
            acceptor,
            spool,
        }))
    }

    pub async fn into_state(self, spool: Spool) -> Result<State> {
        let (blob_cache, cluster) = (self.blob_cache, self.connect(spool).await?);
        Ok(State {
            snapshots: Box::new(snapshots::ClusterSnapshots(cluster.clone())),
            blobs: Box::new(blobs::ClusterBlobs::new(cluster.clone(), blob_cache)),
            jobs: Jobs::new(Box::new(jobs::PostgresJobs::new(cluster.clone()))),
            usage: Box::new(cluster.pools.general.clone()),
            deployment: Deployment::Cluster(cluster),
        })
    }
}

/// The socket for other nodes, and the address at which they reach it.
pub(super) async fn bind(settings: &Settings, advertise: Option<&str>) -> Result<Option<(Listener, String)>> {
    let Some(config) = &settings.cluster else { return Ok(None) };
    let listener = Listener::bind(&config.peer_listen, "cluster.peer_listen").await?;
    let address =
        advertise.or(config.advertise.as_deref()).map_or_else(|| listener.host_and_port(), Into::into);
    Ok(Some((listener, address)))
}

pub(super) fn check_advertised(config: &ClusterConfig, advertise: Option<&str>) -> Result<()> {
    let is_on_all =
        config.peer_listen.parse::<std::net::SocketAddr>().is_ok_and(|it| it.ip().is_unspecified());
    if is_on_all && advertise.is_none() && config.advertise.is_none() {
        return Err(config_error(
            "cluster.advertise: it is missing, and peer_listen names no single address",
        )
        .with_hint(
            "Write the HOST:PORT at which the other nodes reach this one, or give it with --advertise",
        ));
    }
    Ok(())
}

impl Cluster {
    pub fn node(&self) -> Arc<Node> {
        self.membership.node()
    }

    /// Makes this a node of the cluster, until [`leave`](Self::leave).
    pub async fn join(self: &Arc<Self>, service: &Arc<Service>, address: String) -> Result<()> {
        let policies = service.tenants.policies().map(ToString::to_string);
        let setup = Sha256::digest(format!("{:?} {:?}", Vec::from_iter(policies), service.versions));
        let identity = Identity {
            address,
            cluster_hash: self.cluster_hash.clone(),
            setup_hash: hex::encode(&setup[..6]),
        };
        self.membership.join(&identity, placement::status(service)).await?;
        self.sweep().await?;
        self.keep_grants(service.tenants.table().tenants.values().cloned());
        let (own, service) = (self.clone(), service.clone());
        self.spawn(async move {
            let check_peers = async {
                loop {
                    tokio::time::sleep(own.membership.renewal_interval()).await;
                    // The lease's renewal reports a database that is down.
                    let _ = own.peers.check(&own.pools.quick).await;
                }
            };
            tokio::join!(
                own.membership.keep_lease(&identity, || placement::status(&service)),
                own.keep_sweeping(),
                own.keep_releasing_tokens(),
                own.objects.keep_collecting_garbage(),
                check_peers,
            );
        });
        Ok(())
    }

    /// Whether `address` leads to this node, which has to be accepting. A network may not let a node reach itself, so it
    /// is an error only if something else answers.
    pub async fn check_address(&self, address: &str) -> Result<()> {
        match self.peers.connect(&self.peers.get(self.node().id.clone(), address.into())).await {
            Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                self.leave().await;
                Err(config_error(format!("cluster.advertise: something else answers at {address}"))
                    .with_hint("Give each node the address of its own peer_listen"))
            }
            Err(cause) => {
                tracing::warn!(
                    "this node cannot reach itself at {address}, so the others may not either: {cause}"
                );
                Ok(())
            }
            Ok(_) => Ok(()),
        }
    }

    /// Tells the other nodes at once that this one takes no more work.
    pub fn announce_drain(&self) {
        self.membership.status_changed.notify_one();
    }

    pub async fn leave(&self) {
        self.leaving.cancel();
        self.membership.leave().await;
    }

    /// How many nodes there are, and how many stored jobs wait in the whole cluster.
    pub async fn totals(&self) -> (u64, Option<i64>) {
        let sql = "SELECT coalesce(sum(queued_jobs), 0)::bigint FROM tenants";
        let queued = match self.node().admits_work() {
            true => self.pools.general.value(sql, params![]).await.ok(),
            false => None,
        };
        (self.node_count.load(Ordering::Relaxed), queued)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.leaving.clone().run_until_cancelled_owned(task));
    }
}

/// A fault of the database or the store, which may pass.
fn unavailable(what: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("cannot {what}: {cause}"))
}

fn node_was_removed() -> Error {
    Error::new(ErrorCode::Unavailable, "the cluster has removed this node, whose lease had expired")
}

/// An error with its sources, where it does not show them itself.
fn causes(error: &dyn std::error::Error) -> String {
    let sources = std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string);
    sources.fold(
        error.to_string(),
        |all, cause| if all.contains(&cause) { all } else { format!("{all}: {cause}") },
    )
}
