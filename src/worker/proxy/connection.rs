//! One connection from a guest: a single plain request, or a tunnel.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use super::ProxyError;
use super::broker::Broker;
use super::http::{self, Body, Opening, Request};
#[cfg(feature = "secrets")]
use super::intercept::Interceptor;
use super::protocol::{ProxyJob, ProxyLimits, Traffic};
use super::sni::{self, TunnelProtocol};
use super::stream::{Inbound, Peer};
use crate::policy::network::{RequestRule, Target};

/// Closing with unread bytes resets the connection, and the guest could lose its answer.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    limits: ProxyLimits,
    rules: Vec<RequestRule>,
    /// Canonical.
    secret_hosts: Vec<Target>,
    #[cfg(feature = "secrets")]
    interceptor: Option<Interceptor>,
}

impl Shared {
    pub fn new(ProxyJob { limits, rules, interception }: ProxyJob) -> io::Result<Self> {
        let secrets = interception.iter().flat_map(|interception| &interception.secrets);
        Ok(Self {
            limits,
            rules,
            secret_hosts: secrets.flat_map(|secret| secret.hosts.clone()).collect(),
            #[cfg(feature = "secrets")]
            interceptor: interception.map(Interceptor::new).transpose()?,
        })
    }

    fn intercepts(&self, target: &Target) -> bool {
        let target = target.canonical();
        self.secret_hosts.contains(&target) || self.rules.iter().any(|rule| rule.is_for(&target))
    }
}

/// A tunnel in which the guest has started TLS that is to be decrypted.
#[cfg_attr(not(feature = "secrets"), expect(dead_code))]
struct Intercepted {
    target: Target,
    server: Peer,
}

struct Connection<'a> {
    shared: &'a Shared,
    broker: &'a Broker,
    guest: Peer,
    pulse: &'a Arc<Notify>,
    /// The guest no longer expects HTTP.
    is_opaque: bool,
    /// The guest has sent its request and closed its side. It may be waiting, or may have gone.
    is_half_closed: &'a AtomicBool,
}

/// `slots` counts the further connections that the sandbox may open.
pub(super) async fn serve(stream: TcpStream, broker: &Broker, shared: &Shared, slots: &Semaphore) {
    let (pulse, is_half_closed) = (&Arc::new(Notify::new()), &AtomicBool::new(false));
    let guest = Peer::new(stream, pulse);
    let connection = Connection { shared, broker, guest, pulse, is_opaque: false, is_half_closed };
    // Or requests that the guest gave up on would keep it off the network until they fell idle.
    let must_yield = || is_half_closed.load(Ordering::Relaxed) && slots.available_permits() == 0;
    tokio::select! {
        () = connection.run(slots) => {}
        () = fall_idle(pulse, shared.limits, must_yield) => {}
    }
}

async fn fall_idle(pulse: &Notify, limits: ProxyLimits, must_yield: impl Fn() -> bool) {
    let mut since = Instant::now();
    loop {
        if timeout(limits.idle.min(limits.half_closed), pulse.notified()).await.is_ok() {
            since = Instant::now();
        } else if since.elapsed() >= limits.idle || must_yield() {
            return;
        }
    }
}

impl Connection<'_> {
    async fn run(mut self, slots: &Semaphore) {
        match self.carry().await {
            Ok(Some(tunnel)) => return self.intercept(tunnel, slots).await,
            Ok(None) => {}
            Err(error) => {
                if let ProxyError::Refused(name, reason) = &error {
                    self.broker.report(name, *reason).await;
                }
                let Some(response) = error.response() else { return };
                let answer = if self.is_opaque { &sni::ALERT } else { response.as_bytes() };
                let _ = self.guest.to.write_all(answer).await;
            }
        }
        let _ = self.guest.to.shutdown().await;
        let _ = timeout(LINGER, self.guest.from.discard_rest()).await;
    }

    #[cfg(feature = "secrets")]
    async fn intercept(self, Intercepted { target, server }: Intercepted, slots: &Semaphore) {
        if let Some(interceptor) = &self.shared.interceptor {
            // Either side may have gone, and there is nobody to tell.
            let _ = interceptor
                .serve((self.guest, server), &target, &self.shared.rules, self.broker, slots)
                .await;
        }
    }

    /// A helper that was built without the feature closes the connection.
    #[cfg(not(feature = "secrets"))]
    async fn intercept(self, _: Intercepted, _: &Semaphore) {}

    async fn carry(&mut self) -> Result<Option<Intercepted>, ProxyError> {
        let opening =
            timeout(self.shared.limits.head, self.guest.from.parse(|bytes| http::opening(bytes, None)));
        match opening
            .await
            .map_err(|_| ProxyError::Failed(408, "the request took too long to arrive".into()))??
        {
            Opening::Plain(request) => {
                let request = request.checked(&self.shared.rules)?;
                let (stream, opened) = self.broker.open(&request.target, Traffic::Plain).await?;
                let server = Peer::new(stream, self.pulse);
                self.exchange(&request, server, opened.proxy_credentials.as_deref()).await.map(|()| None)
            }
            Opening::Tunnel(target) => {
                let (stream, _) = self.broker.open(&target, Traffic::Tunnel).await?;
                self.guest.to.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
                self.tunnel(target, Peer::new(stream, self.pulse)).await
            }
        }
    }

    async fn tunnel(&mut self, target: Target, server: Peer) -> Result<Option<Intercepted>, ProxyError> {
        self.is_opaque = true;
        let is_intercepted = self.shared.intercepts(&target);
        if is_intercepted || target.port == http::PORT {
            match self.guest.from.parse(|bytes| sni::inspect(bytes, &target)).await? {
                TunnelProtocol::Tls if is_intercepted => return Ok(Some(Intercepted { target, server })),
                TunnelProtocol::Tls => {}
                // Some clients tunnel plain HTTP too. A host with secrets or rules gets no other protocol.
                TunnelProtocol::Other => {
                    self.is_opaque = false;
                    let opening = self.guest.from.parse(|bytes| http::opening(bytes, Some(&target))).await?;
                    let Opening::Plain(request) = opening else { return Err(ProxyError::Closed) };
                    return self
                        .exchange(&request.checked(&self.shared.rules)?, server, None)
                        .await
                        .map(|()| None);
                }
            }
        }
        self.pass_unread(&target, server).await.map(|()| None)
    }

    async fn pass_unread(&mut self, target: &Target, mut server: Peer) -> Result<(), ProxyError> {
        let Peer { from, to } = &mut self.guest;
        let inspect = |bytes: &[u8]| sni::inspect(bytes, target);
        // The server may speak first, but is sent nothing until the guest's first bytes have been checked.
        let up = async {
            match from.parse(inspect).await {
                Ok(_) => from.pass_rest(&mut server.to).await,
                // It has only come to listen. What little it sent was not inspected, and stays here.
                Err(ProxyError::Closed) => Ok(server.to.shutdown().await?),
                Err(error) => Err(error),
            }
        };
        tokio::try_join!(up, server.from.pass_rest(to)).map(drop)
    }

    /// Nothing after the request's body is sent on, so a second request reaches no one. There are `credentials`, which
    /// may be empty, if `server` is the host's proxy.
    async fn exchange(
        &mut self,
        request: &Request,
        mut server: Peer,
        credentials: Option<&str>,
    ) -> Result<(), ProxyError> {
        let Peer { from, to } = &mut self.guest;
        server.to.write_all(&request.head(credentials)).await?;
        let up = async {
            match send_body(from, &mut server.to, request.body).await {
                Ok(()) => {}
                // The server has stopped reading, or must learn that the body ends short. It may answer.
                Err(ProxyError::Closed) => drop(server.to.shutdown().await),
                Err(error) => return Err(error),
            }
            from.discard_rest().await?;
            // RFC 9112, section 9.6. It is not passed on, because many servers would drop the request.
            self.is_half_closed.store(true, Ordering::Relaxed);
            std::future::pending().await
        };
        let has_secret = credentials.is_some_and(|lines| !lines.is_empty());
        tokio::select! {
            ended = up => ended,
            ended = send_response(&mut server.from, to, has_secret) => ended,
        }
    }
}

async fn send_body(guest: &mut Inbound, server: &mut OwnedWriteHalf, body: Body) -> Result<(), ProxyError> {
    match body {
        Body::None => Ok(()),
        Body::Length(length) => guest.pass(server, length).await,
        Body::Chunked => loop {
            let size = guest.parse(http::chunk_size).await?;
            server.write_all(format!("{size:x}\r\n").as_bytes()).await?;
            if size == 0 {
                // Trailers are left out.
                return Ok(server.write_all(b"\r\n").await?);
            }
            guest.pass(server, size).await?;
            guest.parse(http::chunk_end).await?;
            server.write_all(b"\r\n").await?;
        },
    }
}

async fn send_response(
    server: &mut Inbound,
    guest: &mut OwnedWriteHalf,
    has_secret: bool,
) -> Result<(), ProxyError> {
    loop {
        let response = hear(server).await?;
        // A proxy's error page may quote the request, with its credentials.
        if has_secret && response.status >= 400 {
            let status = if response.status == 407 { 502 } else { response.status };
            return Err(ProxyError::Failed(
                status,
                format!("the host's own proxy answered {}", response.status),
            ));
        }
        guest.write_all(&response.head).await?;
        if response.status >= 200 {
            return server.pass_rest(guest).await;
        }
    }
}

async fn hear(server: &mut Inbound) -> Result<http::Response, ProxyError> {
    server.parse(http::response).await.map_err(|error| match error {
        ProxyError::Closed => ProxyError::gateway("the server closed the connection without an answer"),
        ProxyError::Failed(_, why) => ProxyError::gateway(why),
        other => other,
    })
}
