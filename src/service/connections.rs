//! Accepting connections, and serving each until it ends, its client has gone, or it is evicted.

mod table;
mod transport;
mod watched_body;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::http::{HeaderValue, Request, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use table::ConnectionTable;
pub(super) use table::{BusyGuard, Connection, SPARE_CONNECTIONS};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub(super) use transport::Transport;
use watched_body::WatchedBody;

use super::Service;
use super::api::Routers;
use super::audience::Audience;
use super::failure::{ErrorBody, Failure};
use super::listener::{ClientStream, Listener};
use super::request_scope::{self, RequestScope};
use super::tls::Tls;

const MAX_HEADER_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
const MAX_BUFFER_BYTES: usize = 128 << 10;
/// Lingering close: unread input is discarded for this long, because closing with it unread sends a TCP reset
/// that can destroy the response.
const LINGER: Duration = Duration::from_secs(5);

pub(super) struct Connections {
    table: Arc<ConnectionTable>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

impl Connections {
    pub fn new(max_connections: usize) -> Self {
        Self {
            table: ConnectionTable::new(max_connections),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.table.count()
    }

    /// Closes the idle connections, and each other one after its current response.
    pub fn start_closing(&self) {
        self.closing.cancel();
    }

    /// Waits until every connection has finished its current response.
    pub async fn close(&self) {
        self.start_closing();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// Who connects to a listener.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Clients,
    /// The cluster's other nodes.
    Peers,
}

/// While the connection table is full, new clients wait in the listen backlog.
pub(super) async fn accept(service: Arc<Service>, listener: Listener, side: Side) {
    let router = Routers::new(&service, side);
    let mut is_failing = false;
    loop {
        let accepted = listener.accept().await;
        let was_failing = std::mem::replace(&mut is_failing, accepted.is_err());
        let stream = match accepted {
            Ok(stream) => stream,
            Err(cause) => {
                if !was_failing {
                    tracing::warn!("cannot accept a connection, and will keep trying: {cause}");
                }
                // Out of descriptors or memory. Retry once other requests have released some.
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            }
        };
        let connection = service.connections.table.open().await;
        service.connections.tasks.spawn(serve_until_evicted(
            service.clone(),
            router.clone(),
            stream,
            connection,
        ));
    }
}

async fn serve_until_evicted(
    service: Arc<Service>,
    router: Routers,
    stream: ClientStream,
    connection: Arc<Connection>,
) {
    let mut transport = None;
    let serving = async {
        let client_timeout = service.settings.http.client_timeout.0;
        let tls = match router.side {
            Side::Clients => service.tls.as_ref().map(Tls::acceptor),
            Side::Peers => Some(service.state.cluster()?.acceptor.clone()),
        };
        let opened = Transport::open(stream, tls, client_timeout).await?;
        serve(&service, router, transport.insert(opened), &connection).await
    };
    tokio::select! {
        // Polled first, because a request that has just arrived cancels the eviction.
        biased;
        _ = serving => return,
        () = connection.evicted() => service.metrics.count_eviction(),
    }
    if let Some(transport) = transport {
        transport.try_send_first(eviction_response().as_bytes());
    }
}

/// The response for a connection that is evicted before its first request has arrived.
fn eviction_response() -> String {
    let scope = RequestScope::new(Audience::Tenant);
    let error = scope.run_sync(|| {
        tracing::debug!("evicted an idle connection");
        Failure::over_quota("the service has too many connections").with_hint("Try again")
    });
    let body = serde_json::json!(ErrorBody { error }).to_string();
    format!(
        "HTTP/1.1 429 Too Many Requests\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\
         {}: {}\r\nretry-after: 1\r\nconnection: close\r\n\r\n{body}",
        body.len(),
        request_scope::HEADER,
        scope.id,
    )
}

/// When the client goes away, the request's future or body is dropped, and that kills its command.
async fn serve(
    service: &Service,
    router: Routers,
    transport: &mut Transport,
    connection: &Arc<Connection>,
) -> Option<()> {
    let (shared, for_requests, requests) = (transport.clone(), connection.clone(), service.requests.clone());
    let is_node = service.state.cluster().is_some();
    let handler = service_fn(move |request: Request<hyper::body::Incoming>| {
        let mut request = request.map(WatchedBody::new);
        let has_read_body = request.body().has_ended.clone();
        request.extensions_mut().insert(for_requests.clone());
        let response = TowerToHyperService::new(router.for_request(&request)).call(request);
        let (transport, connection) = (shared.clone(), for_requests.clone());
        // A draining node passes requests on, and its clients have to find another before it exits.
        let is_leaving = is_node && requests.is_closed();
        transport.expect_response(true);
        async move {
            let response = response.await;
            transport.expect_response(false);
            // hyper may close a connection with unread input. Unless it says so, the client's next request races with that.
            let is_reusable = has_read_body.load(Ordering::Relaxed) && !is_leaving;
            response.map(|mut response| {
                if response.status() != StatusCode::SWITCHING_PROTOCOLS
                    && !(is_reusable && connection.may_stay_open())
                {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                response
            })
        }
    });
    let mut http = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(service.settings.http.client_timeout.0)
        .max_header_size(MAX_HEADER_BYTES)
        .max_headers(MAX_HEADERS)
        .max_buf_size(MAX_BUFFER_BYTES)
        .half_close(true)
        .serve_connection(TokioIo::new(transport.clone()), handler)
        .with_upgrades();
    let closing = &service.connections.closing;
    let serving = async {
        if closing.run_until_cancelled(&mut http).await.is_none() {
            Pin::new(&mut http).graceful_shutdown();
            let _ = (&mut http).await;
        }
    };
    tokio::select! {
        biased;
        () = serving => {}
        () = transport.disconnected(&connection.half_closed) => return None,
    }
    // This drops any unfinished request. After a WebSocket upgrade there are no parts, and another task owns
    // the socket.
    drop(http.into_parts()?);
    let linger = async {
        transport.shutdown().await?;
        tokio::io::copy(transport, &mut tokio::io::sink()).await
    };
    closing.run_until_cancelled(timeout(LINGER, linger)).await;
    None
}
