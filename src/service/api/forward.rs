//! Passes one request to another node, and streams its answer back. Each side reads only as fast as the other takes.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{MatchedPath, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use stockade::ErrorCode;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::body::{Resumed, cut_short};
use super::{auth, peer, splice};
use crate::service::cluster::{Cluster, Peer, PeerConnection};
use crate::service::connections::{BusyGuard, Connection};
use crate::service::failure::{ApiResult, Failure};
use crate::service::tenants::Tenant;
use crate::service::{Service, lock};

/// A body up to this size is read first, so that it can be sent again if the first node turns out to be the wrong one.
const MAX_BUFFERED_BODY: u64 = 64 << 10;
/// One that takes longer streams instead, since its node may have an answer without it.
const BUFFER_TIMEOUT: Duration = Duration::from_millis(200);

/// Marks a response that another node has given an id, and has counted.
#[derive(Clone)]
pub(super) struct Forwarded;

/// A request that may go to another node.
pub(super) struct Forwarding {
    head: Parts,
    body: Result<Bytes, Body>,
    guard: ForwardGuard,
}

pub(super) enum Hop {
    Answered(Response),
    /// None of it was sent.
    Unreachable(Forwarding, Failure),
    /// The other node did nothing with it.
    Misdirected(Forwarding),
}

/// A body that streams, until the other node asks for it.
type UnreadBody = Arc<Mutex<Option<Body>>>;

/// What a forwarded request takes of this node, until its answer has ended.
struct ForwardGuard {
    service: Arc<Service>,
    cluster: Arc<Cluster>,
    tenant: Arc<Tenant>,
    busy: BusyGuard,
    drain: TaskTrackerToken,
}

struct Answer {
    body: Incoming,
    connection: PeerConnection,
    is_half_closed: bool,
    peer: Arc<Peer>,
    guard: ForwardGuard,
}

impl ForwardGuard {
    /// The owner applies the tenant's caps. These keep a tenant from using up the nodes that it only passes through.
    fn admit(
        service: &Arc<Service>,
        cluster: &Arc<Cluster>,
        tenant: &Arc<Tenant>,
        head: &Parts,
    ) -> ApiResult<Self> {
        let (config, mut traffic) = (&tenant.effective().config, lock(&tenant.traffic));
        if !traffic.forwarding_rate.allows(config.max_requests_per_second, std::time::Instant::now()) {
            return Err(auth::over_rate(config));
        }
        let max = auth::max_requests(config) + u64::from(config.max_port_connections);
        if traffic.forwarded > max {
            return Err(auth::too_many_requests(max));
        }
        let connection = head.extensions.get::<Arc<Connection>>();
        let busy = connection
            .and_then(|connection| connection.mark_busy(traffic.is_idle()))
            .ok_or_else(auth::service_is_busy)?;
        traffic.forwarded += 1;
        let drain = cluster.forwards.token();
        Ok(Self { service: service.clone(), cluster: cluster.clone(), tenant: tenant.clone(), busy, drain })
    }
}

impl Drop for ForwardGuard {
    fn drop(&mut self) {
        lock(&self.tenant.traffic).forwarded -= 1;
    }
}

fn failed(peer: &Peer, why: &str, hint: &str, cause: impl std::fmt::Display) -> Failure {
    tracing::warn!(node = peer.address, "cannot forward a request: {cause}");
    Failure::new(ErrorCode::Unavailable, why).with_hint(hint)
}

/// Whether the request may end only with its sandbox, so that a drain does not wait for it.
fn is_lasting(head: &Parts) -> bool {
    let route = head.extensions.get::<MatchedPath>().map(MatchedPath::as_str);
    // The routers for addresses and for E2B's ports have no routes.
    route.is_none_or(|route| {
        let ends = ["/tunnel", "/output", "/Connect", "/StreamInput", "/WatchDir"];
        super::ports::ROUTES.contains(&route) || ends.iter().any(|end| route.ends_with(end))
    })
}

/// The whole body, or else one that still gives all of it.
async fn buffer(mut body: Body) -> ApiResult<Result<Bytes, Body>> {
    let mut start = Vec::new();
    let read = async {
        while let Some(frame) = body.frame().await {
            start.extend(frame.map_err(|_| cut_short())?.into_data().unwrap_or_default());
        }
        Ok(())
    };
    match tokio::time::timeout(BUFFER_TIMEOUT, read).await {
        Ok(outcome) => outcome.map(|()| Ok(start.into())),
        Err(_) => Ok(Err(Body::new(Resumed { start: start.into(), rest: body }))),
    }
}

impl Forwarding {
    pub async fn new(
        service: &Arc<Service>,
        cluster: &Arc<Cluster>,
        tenant: &Arc<Tenant>,
        request: Request,
    ) -> ApiResult<Self> {
        let (head, body) = request.into_parts();
        let guard = ForwardGuard::admit(service, cluster, tenant, &head)
            .inspect_err(|_| service.metrics.count_refusal(&tenant.name))?;
        let is_small = body.size_hint().exact().is_some_and(|length| length <= MAX_BUFFERED_BODY);
        let body = if body.is_end_stream() || is_small && !head.headers.contains_key(header::EXPECT) {
            buffer(body).await?
        } else {
            Err(body)
        };
        Ok(Self { head, body, guard })
    }

    /// Unless it streams.
    pub fn body(&self) -> Option<&[u8]> {
        self.body.as_deref().ok()
    }

    /// For this node to serve after all.
    pub fn into_request(self) -> Request {
        Request::from_parts(self.head, self.body.map_or_else(|body| body, Body::from))
    }

    /// Gives the request back if none of `nodes` takes it.
    pub async fn send_to_any(mut self, nodes: &[Arc<Peer>]) -> Result<Response, Self> {
        for node in nodes {
            match self.send(node).await {
                Hop::Answered(response) => return Ok(response),
                Hop::Unreachable(unsent, _) | Hop::Misdirected(unsent) => self = unsent,
            }
        }
        Err(self)
    }

    pub async fn send(mut self, peer: &Arc<Peer>) -> Hop {
        let mut connection = match self.guard.cluster.peers.connect(peer).await {
            Ok(connection) => connection,
            Err(cause) => {
                let hint = "Try again. If that node is dead, the answer becomes a 410";
                return Hop::Unreachable(
                    self,
                    failed(peer, "the sandbox's node cannot be reached", hint, cause),
                );
            }
        };
        let (request, unread) = self.outgoing();
        let broke = |cause: &dyn std::fmt::Display| {
            let why = "the node that took this request stopped answering";
            Hop::Answered(failed(peer, why, "It may or may not have taken effect", cause).into_response())
        };
        let mut answer =
            match peer.gone.run_until_cancelled(connection.sender.try_send_request(request)).await {
                Some(Ok(answer)) => answer,
                // The other node had just closed a connection that was idle.
                Some(Err(unsent)) if unsent.message().is_some() && self.take_back(&unread) => {
                    return Hop::Misdirected(self);
                }
                Some(Err(error)) if error.error().is_user() => {
                    return Hop::Answered(cut_short().into_response());
                }
                Some(Err(error)) => return broke(&error.into_error()),
                None => return broke(&"it has left the cluster"),
            };
        if peer::is_misdirected(&answer) {
            let failure =
                Failure::new(ErrorCode::Unavailable, "the node for this request changed while it was sent");
            return match self.take_back(&unread) {
                true => Hop::Misdirected(self),
                false => Hop::Answered(failure.with_hint("Send it again").into_response()),
            };
        }
        let Self { mut head, mut guard, .. } = self;
        guard.service.metrics.count_forward();
        let (status, mut headers) = (answer.status(), std::mem::take(answer.headers_mut()));
        if is_lasting(&head) {
            guard.drain = guard.service.lasting.token();
        }
        let body =
            match head.extensions.remove::<OnUpgrade>().filter(|_| status == StatusCode::SWITCHING_PROTOCOLS)
            {
                Some(client) => {
                    let (server, peer) = (hyper::upgrade::on(&mut answer), peer.clone());
                    let spliced = splice::relay(client, server, guard.service.settings.http.client_timeout.0);
                    tokio::spawn(async move {
                        let _held = (connection, guard);
                        peer.gone.run_until_cancelled(spliced).await
                    });
                    Body::empty()
                }
                None => {
                    for name in [header::CONNECTION, header::TRANSFER_ENCODING] {
                        headers.remove(name);
                    }
                    Answer {
                        body: answer.into_body(),
                        connection,
                        is_half_closed: false,
                        peer: peer.clone(),
                        guard,
                    }
                    .into_body()
                }
            };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response.extensions_mut().insert(Forwarded);
        Hop::Answered(response)
    }

    /// The same request, with its key: the other node authenticates it again.
    fn outgoing(&mut self) -> (Request, UnreadBody) {
        let (mut request, unread) = (Request::new(Body::empty()), UnreadBody::default());
        let Parts { method, uri, headers, .. } = &self.head;
        (*request.method_mut(), *request.uri_mut()) = (method.clone(), uri.clone());
        (*request.headers_mut(), *request.version_mut()) = (headers.clone(), Version::HTTP_11);
        *request.body_mut() = match &mut self.body {
            Ok(bytes) => bytes.clone().into(),
            // None of it is read before the other node's "100 Continue", so a node that refuses it has used none.
            Err(body) => {
                *lock(&unread) = Some(std::mem::take(body));
                let go_on = Arc::new(Notify::new());
                let (is_asked_for, unread) = (go_on.clone(), unread.clone());
                request.headers_mut().insert(header::EXPECT, HeaderValue::from_static("100-continue"));
                hyper::ext::on_informational(&mut request, move |_| go_on.notify_one());
                let gated = async move {
                    is_asked_for.notified().await;
                    lock(&unread).take().unwrap_or_default().into_data_stream()
                };
                Body::from_stream(stream::once(gated).flatten())
            }
        };
        (request, unread)
    }

    /// Returns whether the request is whole, and can be sent again.
    fn take_back(&mut self, unread: &UnreadBody) -> bool {
        self.body.is_ok() || lock(unread).take().map(|body| self.body = Err(body)).is_some()
    }
}

impl Answer {
    fn into_body(self) -> Body {
        match self.unless_ended() {
            Some(answer) => {
                Body::from_stream(stream::try_unfold(Some(answer), async |answer| match answer {
                    Some(answer) => answer.next().await,
                    None => Ok(None),
                }))
            }
            None => Body::empty(),
        }
    }

    /// Hyper does not ask a body of known length for more than that, so its end has to be noticed here.
    fn unless_ended(self) -> Option<Self> {
        if !self.body.is_end_stream() {
            return Some(self);
        }
        self.end();
        None
    }

    fn end(self) {
        if !self.is_half_closed {
            self.guard.cluster.peers.keep(&self.peer, self.connection);
        }
    }

    async fn next(mut self) -> io::Result<Option<(Bytes, Option<Self>)>> {
        loop {
            tokio::select! {
                biased;
                frame = self.body.frame() => {
                    let Some(frame) = frame.transpose().map_err(io::Error::other)? else {
                        self.end();
                        return Ok(None);
                    };
                    return Ok(Some((frame.into_data().unwrap_or_default(), self.unless_ended())));
                }
                () = self.peer.gone.cancelled() => return Err(io::ErrorKind::ConnectionAborted.into()),
                // The other node then writes something, which shows whether the client is still there.
                () = self.guard.busy.0.half_closed.cancelled(), if !self.is_half_closed => {
                    self.is_half_closed = true;
                    self.connection.transport.shutdown().await?;
                }
            }
        }
    }
}
