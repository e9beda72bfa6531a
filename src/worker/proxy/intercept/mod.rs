//! A tunnel to a host that has secrets or rules. The proxy ends the guest's TLS, and makes each request anew on TLS of
//! its own, once it has verified the server.

pub(crate) mod blank;
mod credentials;
mod request;
mod response;
mod tls;
mod upstream;
pub(crate) mod websocket;

use std::io;

use blank::Blanker;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use response::Answer;
use tls::Connectors;
use tokio::sync::{Mutex, Semaphore};
use tokio_rustls::TlsAcceptor;
use upstream::Upstream;

use super::ProxyError;
use super::broker::Broker;
use super::protocol::{self, Interception, SecretScope, SecretValues};
use super::stream::Peer;
use crate::policy::network::{RequestRule, Target};

/// For each direction of each side, and so the most in a head.
const MAX_BUFFER: usize = 64 << 10;

pub(super) struct Interceptor {
    acceptor: TlsAcceptor,
    connectors: Connectors,
    secrets: Vec<SecretScope>,
}

/// One connection of the guest's.
struct Tunnel<'a> {
    target: &'a Target,
    broker: &'a Broker,
    rules: &'a [RequestRule],
    secrets: Vec<&'a SecretScope>,
    upstream: Upstream<'a>,
    /// Both sides of a WebSocket, once the server has agreed to one.
    upgrade: Option<(OnUpgrade, OnUpgrade, Blanker)>,
}

impl Interceptor {
    pub fn new(interception: Interception) -> io::Result<Self> {
        Ok(Self {
            acceptor: tls::acceptor(&interception)?,
            connectors: Connectors::new(&interception)?,
            secrets: interception.secrets,
        })
    }

    /// `server` is a new connection to `target`. `slots` counts the further connections that the sandbox may open.
    pub async fn serve(
        &self,
        (guest, server): (Peer, Peer),
        target: &Target,
        rules: &[RequestRule],
        broker: &Broker,
        slots: &Semaphore,
    ) -> io::Result<()> {
        let canonical = target.canonical();
        let secrets = Vec::from_iter(self.secrets.iter().filter(|secret| secret.hosts.contains(&canonical)));
        let upstream = Upstream::new(server, target, self.connectors.for_target(&canonical), broker);
        let guest = self.acceptor.accept(guest.joined()).await?;
        let tunnel = Mutex::new(Tunnel { target, broker, rules, secrets, upstream, upgrade: None });
        let service = service_fn(|request| async {
            let mut response = tunnel.lock().await.answer(request).await.ok_or("closed")?;
            // Or a client with a large pool would keep every slot idle, while its other connections waited for one.
            if slots.available_permits() == 0 {
                response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
            }
            Ok::<_, &str>(response)
        });
        let mut builder = http1::Builder::new();
        builder.max_buf_size(MAX_BUFFER).auto_date_header(false).title_case_headers(true);
        let served = builder.serve_connection(TokioIo::new(guest), service).with_upgrades().await;
        let mut tunnel = tunnel.lock().await;
        let Some((guest, server, blanker)) = tunnel.upgrade.take().filter(|_| served.is_ok()) else {
            tunnel.upstream.close().await;
            return served.map_err(io::Error::other);
        };
        let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
        websocket::relay(TokioIo::new(guest), TokioIo::new(server), blanker).await
    }
}

impl Tunnel<'_> {
    /// `None` closes the connection.
    async fn answer(&mut self, request: Request<Incoming>) -> Option<Response<Answer>> {
        match self.forward(request).await {
            Ok(response) => Some(response),
            Err(error) => {
                if let ProxyError::Refused(name, reason) = &error {
                    self.broker.report(name, *reason).await;
                }
                response::failure(&error)
            }
        }
    }

    /// A redirect is an answer like any other. The guest's next request is checked anew.
    async fn forward(&mut self, mut request: Request<Incoming>) -> Result<Response<Answer>, ProxyError> {
        let guest_upgrade = request::is_websocket(&request).then(|| hyper::upgrade::on(&mut request));
        let mut request = request::checked(request, self.target, self.rules, !self.secrets.is_empty())?;
        self.upstream.connect().await?;
        let found = credentials::find(request.headers(), &self.secrets);
        let values = self.values(found.iter().map(|found| found.name.into()).collect()).await?;
        let mut blanker = Blanker::new(values.given.iter().map(String::as_str));
        for found in &found {
            found.replace(request.headers_mut(), &values.current, &mut blanker)?;
        }
        let mut response = self.upstream.send(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let guest =
                guest_upgrade.ok_or_else(|| ProxyError::gateway("the server switched protocols unasked"))?;
            self.upgrade = Some((guest, hyper::upgrade::on(&mut response), blanker.clone()));
        }
        response::blanked(response, blanker, !found.is_empty())
    }

    async fn values(&self, used: Vec<String>) -> Result<SecretValues, ProxyError> {
        match self.secrets.is_empty() {
            true => Ok(SecretValues::default()),
            false => Ok(self.broker.ask(&protocol::Request::Secrets { used }).await?.message),
        }
    }
}
