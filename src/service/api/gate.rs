//! Every tenant's request passes here: whose it is, and whether that tenant may have one more.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::{Frame, SizeHint};
use stockade::ErrorCode;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Shared;
use super::events::Notice;
use crate::service::admission::{Need, Permit};
use crate::service::connections::{Busy, Line};
use crate::service::failure::{Failure, Reply};
use crate::service::keys::Hash;
use crate::service::live::Use;
use crate::service::tenants::{Tenant, Traffic};
use crate::service::{Service, lock};

/// Requests beside those for commands that a tenant may have in progress.
const OTHER_REQUESTS: u64 = 64;
/// Once a tenant's bodies in memory come to this many of the largest request, it gets no more.
const BODIES: u64 = 8;
const PIECE: usize = 64 << 10;

/// A request that has been let in. It counts until its last clone is dropped.
#[derive(Clone)]
pub(super) struct Caller(Arc<Visit>);

pub(super) struct Visit {
    pub service: Arc<Service>,
    pub tenant: Arc<Tenant>,
    body_bytes: AtomicU64,
    busy: Busy,
    _drain: TaskTrackerToken,
}

/// The `{id}` of the route.
pub(super) struct Id(pub String);

/// The caller's own sandbox with the route's id. There is no other way from an id to a sandbox.
pub(super) struct Own(pub Use);

pub(super) async fn with_key(State(service): Shared, request: Request, next: Next) -> Response {
    let tenant = key_in(request.headers()).and_then(|key| service.tenants.roll().owner_of(&key).cloned());
    pass(service, tenant, request, next).await
}

/// A wrong key is refused here too, or a slip would run as the keyless tenant.
pub(super) async fn with_key_or_keyless(State(service): Shared, request: Request, next: Next) -> Response {
    let roll = service.tenants.roll();
    let tenant = key_in(request.headers()).map_or(roll.keyless.as_ref(), |key| roll.owner_of(&key));
    pass(service, tenant.cloned(), request, next).await
}

/// Piston's clients send the key with no "Bearer" in front, or an empty header when they have none.
pub(super) fn key_in(headers: &HeaderMap) -> Option<Hash> {
    let value = headers.get(header::AUTHORIZATION)?.as_bytes();
    let key = match value.split_at_checked(7) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key.trim_ascii(),
        _ => value,
    };
    (!key.is_empty()).then(|| Hash::of(key))
}

pub(super) fn unauthorized() -> Failure {
    Failure::new(ErrorCode::Unauthorized, "the key is missing or unknown. Send `Authorization: Bearer KEY`")
}

async fn pass(
    service: Arc<Service>,
    tenant: Option<Arc<Tenant>>,
    mut request: Request,
    next: Next,
) -> Response {
    let Some(tenant) = tenant else { return unauthorized().into_response() };
    let response = match Caller::admit(&service, &tenant, request.extensions().get()) {
        Ok(caller) => {
            request.extensions_mut().insert(caller.clone());
            let response = next.run(request).await;
            caller.count(&mut lock(&tenant.traffic), response.body().size_hint().lower());
            response.map(|body| Body::new(Paced { body, rest: Bytes::new(), _caller: caller }))
        }
        Err(failure) => failure.into_response(),
    };
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        service.metrics.count_refusal(&tenant.name);
    }
    response
}

impl Caller {
    fn admit(service: &Arc<Service>, tenant: &Arc<Tenant>, line: Option<&Arc<Line>>) -> Reply<Self> {
        let drain = service.visits.token();
        if service.visits.is_closed() {
            return Err(Failure::draining());
        }
        let (grant, mut traffic) = (tenant.grant(), lock(&tenant.traffic));
        let rate = grant.terms.max_requests_per_second;
        if !traffic.rate.allows(rate, Instant::now()) {
            return Err(Failure::over_quota(format!(
                "you are over your cap of {rate} requests a second. Slow down"
            )));
        }
        let most =
            u64::from(grant.terms.max_concurrent.get()) + u64::from(grant.terms.max_queued) + OTHER_REQUESTS;
        if traffic.requests >= most {
            return Err(Failure::over_quota(format!(
                "you have {most} requests in progress. Wait for one to end"
            )));
        }
        check_room(service, &traffic, 0)?;
        let busy = line.and_then(|line| line.occupy(traffic.requests == 0));
        let busy = busy
            .ok_or_else(|| Failure::over_quota("the service has too many requests in progress. Try again"))?;
        traffic.requests += 1;
        let (service, tenant) = (service.clone(), tenant.clone());
        Ok(Self(Arc::new(Visit { service, tenant, body_bytes: AtomicU64::new(0), busy, _drain: drain })))
    }

    /// For a call that adds nothing to a sandbox.
    pub async fn admit_file_call(&self) -> Reply<Permit> {
        self.tenant.account.admit(Need::file_call(0)).await
    }

    /// Resolves once the client has stopped sending on this connection. It may or may not have gone.
    pub async fn half_closed(&self) {
        self.busy.0.half_closed.cancelled().await;
    }

    /// Counts more of this request as held in memory, until it ends.
    pub fn hold(&self, bytes: u64) -> Reply<()> {
        let mut traffic = lock(&self.tenant.traffic);
        check_room(&self.service, &traffic, bytes).map(|()| self.count(&mut traffic, bytes))
    }

    fn count(&self, traffic: &mut Traffic, bytes: u64) {
        traffic.body_bytes += bytes;
        self.body_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Waits until the tenant may stream this notice. Encoding it takes the service's CPU time, not the tenant's.
    pub async fn pace(&self, notice: &Notice) {
        let rate = self.tenant.grant().terms.max_stream_bytes_per_second.0;
        let turn = lock(&self.tenant.traffic).stream.turn(notice.weight(), rate, Instant::now());
        if let Some(turn) = turn {
            tokio::time::sleep_until(turn.into()).await;
        }
    }
}

fn check_room(service: &Service, traffic: &Traffic, bytes: u64) -> Reply<()> {
    if traffic.body_bytes + bytes > service.settings.http.max_body.0 * BODIES {
        return Err(Failure::over_quota("you have too many large requests in progress. Wait for one to end"));
    }
    Ok(())
}

impl std::ops::Deref for Caller {
    type Target = Visit;

    fn deref(&self) -> &Visit {
        &self.0
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut traffic = lock(&self.tenant.traffic);
        traffic.requests -= 1;
        traffic.body_bytes -= *self.body_bytes.get_mut();
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        parts.extensions.get().cloned().ok_or_else(unauthorized)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Failure;

    /// An id that is not text is unknown, like any other.
    async fn from_request_parts(parts: &mut Parts, state: &S) -> Reply<Self> {
        let found = RawPathParams::from_request_parts(parts, state).await.ok();
        Ok(Self(found.iter().flatten().map(|(_, id)| id).collect()))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Own {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Reply<Self> {
        let Id(id) = Id::from_request_parts(parts, state).await?;
        Ok(Self(Caller::from_request_parts(parts, state).await?.tenant.sandboxes.get(&id)?.enter()))
    }
}

/// A response that goes out in pieces, and counts against its tenant until the client has taken it.
struct Paced {
    body: Body,
    rest: Bytes,
    _caller: Caller,
}

impl HttpBody for Paced {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame)) if frame.data_ref().is_some_and(|data| data.len() > PIECE) => {
                    self.rest = frame.into_data().unwrap_or_default();
                }
                other => return Poll::Ready(other),
            }
        }
        let length = self.rest.len().min(PIECE);
        // A copy, because a slice would keep the whole response alive after the caller is let go.
        Poll::Ready(Some(Ok(Frame::data(Bytes::copy_from_slice(&self.rest.split_to(length))))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let whole = self.body.size_hint().exact().map(|length| length + self.rest.len() as u64);
        whole.map(SizeHint::with_exact).unwrap_or_default()
    }
}
