//! One connection from a guest: a single plain request, or a tunnel.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use super::http::{self, Body, Opening, Request};
use super::route::Router;
use super::server::ProxyLimits;
use super::sni::{self, TunnelProtocol};
use super::stream::{Inbound, Peer};
use super::upstream::{Traffic, UpstreamProxy};
use super::{DenialCounts, ProxyError, lock};
use crate::policy::network::Target;

/// Closing with unread bytes resets the connection, and the guest could lose its answer.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    pub router: Arc<Router>,
    pub limits: ProxyLimits,
    pub denial_counts: Arc<Mutex<DenialCounts>>,
}

struct Connection<'a> {
    shared: &'a Shared,
    guest: Peer,
    pulse: &'a Arc<Notify>,
    /// The guest no longer expects HTTP.
    is_opaque: bool,
    /// The guest has sent its request and closed its side. It may be waiting, or may have gone.
    is_half_closed: &'a AtomicBool,
}

/// `slots` counts the further connections that the sandbox may open.
pub(super) async fn serve(stream: TcpStream, shared: &Shared, slots: &Semaphore) {
    let (pulse, is_half_closed) = (&Arc::new(Notify::new()), &AtomicBool::new(false));
    let guest = Peer::new(stream, pulse);
    let connection = Connection { shared, guest, pulse, is_opaque: false, is_half_closed };
    // Or requests that the guest gave up on would keep it off the network until they fell idle.
    let must_yield = || is_half_closed.load(Ordering::Relaxed) && slots.available_permits() == 0;
    tokio::select! {
        () = connection.run() => {}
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
    async fn run(mut self) {
        if let Err(error) = self.carry().await {
            if let ProxyError::Refused(name, reason) = &error {
                lock(&self.shared.denial_counts).record(name, *reason);
            }
            let Some(response) = error.response() else { return };
            let answer = if self.is_opaque { &sni::ALERT } else { response.as_bytes() };
            let _ = self.guest.to.write_all(answer).await;
        }
        let _ = self.guest.to.shutdown().await;
        let _ = timeout(LINGER, self.guest.from.discard_rest()).await;
    }

    async fn carry(&mut self) -> Result<(), ProxyError> {
        let opening =
            timeout(self.shared.limits.head, self.guest.from.parse(|bytes| http::opening(bytes, None)));
        match opening
            .await
            .map_err(|_| ProxyError::Failed(408, "the request took too long to arrive".into()))??
        {
            Opening::Plain(request) => {
                let (stream, upstream_proxy) =
                    self.shared.router.open(&request.target, Traffic::Plain).await?;
                self.exchange(&request, Peer::new(stream, self.pulse), upstream_proxy).await
            }
            Opening::Tunnel(target) => {
                let (stream, upstream_proxy) = self.shared.router.open(&target, Traffic::Tunnel).await?;
                let mut server = Peer::new(stream, self.pulse);
                if let Some(upstream_proxy) = upstream_proxy {
                    extend(&mut server, &target, upstream_proxy).await?;
                }
                self.guest.to.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
                self.tunnel(&target, server).await
            }
        }
    }

    async fn tunnel(&mut self, target: &Target, mut server: Peer) -> Result<(), ProxyError> {
        let Peer { from, to } = &mut self.guest;
        let inspect = |bytes: &[u8]| sni::inspect(bytes, target);
        self.is_opaque = true;
        // Some clients tunnel plain HTTP too.
        if target.port == http::PORT && from.parse(inspect).await? == TunnelProtocol::Http {
            self.is_opaque = false;
            return match from.parse(|bytes| http::opening(bytes, Some(target))).await? {
                Opening::Plain(request) => self.exchange(&request, server, None).await,
                Opening::Tunnel(_) => Err(ProxyError::Closed),
            };
        }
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

    /// Nothing after the request's body is sent on, so a second request reaches no one.
    async fn exchange(
        &mut self,
        request: &Request,
        mut server: Peer,
        upstream_proxy: Option<&UpstreamProxy>,
    ) -> Result<(), ProxyError> {
        let Peer { from, to } = &mut self.guest;
        let credentials = upstream_proxy.map(UpstreamProxy::credentials);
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

/// Has the host's proxy carry a tunnel.
pub(super) async fn extend(
    proxy: &mut Peer,
    target: &Target,
    upstream_proxy: &UpstreamProxy,
) -> Result<(), ProxyError> {
    let request =
        format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", upstream_proxy.credentials());
    proxy.to.write_all(request.as_bytes()).await?;
    match hear(&mut proxy.from).await?.status {
        200..300 => Ok(()),
        status => {
            Err(ProxyError::gateway(format_args!("the host's own proxy answered {status} for {target}")))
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
