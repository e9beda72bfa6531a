//! Connections to other nodes, and which of them had each sandbox when last asked.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use axum::body::Body;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use stockade::Result;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::postgres::{Postgres, params};
use super::tls::node_name;
use crate::service::connections::Transport;
use crate::service::{listener, lock};

/// For all peers together.
pub(crate) const MAX_IDLE_CONNECTIONS: usize = 64;
/// With the TLS handshake, which a paused node does not answer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const FORGET_AFTER: Duration = Duration::from_secs(30);
const MAX_ROUTES: usize = 100_000;
/// Those of a guest's server, and those that its node adds.
const MAX_HEADERS: usize = 128;
const BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct Peers {
    connector: TlsConnector,
    /// Well under the time after which the other end closes an idle connection, which could lose a request.
    idle_timeout: Duration,
    idle_slots: Arc<Semaphore>,
    by_id: Mutex<HashMap<String, Arc<Peer>>>,
    /// By sandbox, with its tenant. One that is out of date costs a hop, since only the owner serves a sandbox.
    routes: Mutex<HashMap<String, (String, Weak<Peer>)>>,
}

pub(crate) struct Peer {
    id: String,
    pub address: String,
    /// It has left the cluster, so it is not waited for.
    pub gone: CancellationToken,
    idle: Mutex<Vec<(PeerConnection, Instant, OwnedSemaphorePermit)>>,
    used: Mutex<Instant>,
}

/// Dropping it closes the connection, which cancels the request on the other node.
pub(crate) struct PeerConnection {
    pub sender: SendRequest<Body>,
    pub transport: Transport,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Peers {
    pub(super) fn new(connector: TlsConnector, client_timeout: Duration) -> Self {
        Self {
            connector,
            idle_timeout: client_timeout / 2,
            idle_slots: Semaphore::new(MAX_IDLE_CONNECTIONS).into(),
            by_id: Mutex::default(),
            routes: Mutex::default(),
        }
    }

    pub fn get(&self, id: String, address: String) -> Arc<Peer> {
        let new = |id: &String| {
            let (gone, used) = (CancellationToken::new(), Instant::now().into());
            Arc::new(Peer { id: id.clone(), address, gone, idle: Mutex::default(), used })
        };
        lock(&self.by_id).entry(id).or_insert_with_key(new).clone()
    }

    pub fn route(&self, tenant: &str, sandbox: &str) -> Option<Arc<Peer>> {
        let owner = lock(&self.routes).get(sandbox).filter(|(own, _)| own == tenant)?.1.upgrade();
        owner.filter(|peer| !peer.gone.is_cancelled())
    }

    pub fn tenant_of(&self, sandbox: &str) -> Option<String> {
        lock(&self.routes).get(sandbox).map(|(tenant, _)| tenant.clone())
    }

    pub fn set_route(&self, tenant: &str, sandbox: &str, owner: Option<&Arc<Peer>>) {
        let mut routes = lock(&self.routes);
        if routes.len() >= MAX_ROUTES {
            routes.clear();
        }
        routes.insert(sandbox.into(), (tenant.into(), owner.map(Arc::downgrade).unwrap_or_default()));
    }

    pub async fn connect(&self, peer: &Peer) -> io::Result<PeerConnection> {
        *lock(&peer.used) = Instant::now();
        let take_idle = || lock(&peer.idle).pop();
        while let Some((connection, since, _)) = take_idle() {
            if since.elapsed() < self.idle_timeout && connection.sender.is_ready() {
                return Ok(connection);
            }
        }
        let open = async {
            let socket = TcpStream::connect(&peer.address).await?;
            listener::set_tcp_options(&socket)?;
            let transport = Transport::connect(socket, &self.connector, node_name(&peer.id)).await?;
            let handshake = http1::Builder::new()
                .max_buf_size(BUFFER_BYTES)
                .max_headers(MAX_HEADERS)
                .handshake(TokioIo::new(transport.clone()));
            let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
            let _driver = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
            sender.ready().await.map_err(io::Error::other)?;
            Ok(PeerConnection { sender, transport, _driver })
        };
        timeout(CONNECT_TIMEOUT, open).await?
    }

    /// For a connection whose answer has been read to its end.
    pub fn keep(&self, peer: &Peer, connection: PeerConnection) {
        if let Ok(slot) = self.idle_slots.clone().try_acquire_owned() {
            lock(&peer.idle).push((connection, Instant::now(), slot));
        }
    }

    /// Finds out which of the peers in use have gone. TCP cannot tell, since a paused node's kernel still answers.
    pub(super) async fn check(&self, database: &Postgres) -> Result<()> {
        let in_use = {
            let mut by_id = lock(&self.by_id);
            by_id.retain(|_, peer| {
                lock(&peer.idle).retain(|(_, since, _)| since.elapsed() < self.idle_timeout);
                Arc::strong_count(peer) > 1 || lock(&peer.used).elapsed() < FORGET_AFTER
            });
            Vec::from_iter(by_id.values().map(|peer| peer.id.clone()))
        };
        if in_use.is_empty() {
            return Ok(());
        }
        let sql = "SELECT ARRAY(SELECT unnest($1) EXCEPT SELECT id FROM nodes WHERE id = ANY ($1))";
        for id in database.value::<Vec<String>>(sql, params![in_use]).await? {
            lock(&self.by_id).remove(&id).inspect(|peer| peer.gone.cancel());
        }
        Ok(())
    }
}
