//! Middleware for tenants' routes: authenticates the API key, and applies the tenant's limits on requests.

use std::num::NonZero;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequestParts, MatchedPath, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::{Frame, SizeHint};
use stockade::ErrorCode;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::ServiceState;
use super::events::JobEvent;
use super::routing::{self, Routed};
use crate::service::admission::{Permit, Resources};
use crate::service::config::TenantConfig;
use crate::service::connections::{BusyGuard, Connection};
use crate::service::failure::{ApiResult, Failure};
use crate::service::jobs::ClaimedJob;
use crate::service::keys::KeyHash;
use crate::service::live_sandboxes::{ActivityGuard, no_such_sandbox};
use crate::service::request_scope::RequestScope;
use crate::service::tenants::{Tenant, Traffic};
use crate::service::{Service, lock};

/// How many requests a tenant may have in progress beyond its running and queued commands.
const EXTRA_REQUESTS: u64 = 64;
/// A tenant's request and response bodies in memory may total this many times `max_body`.
pub(super) const MAX_BUFFERED_BODIES: u64 = 8;
const SAVE_ROUTE: &str = "/v1/sandboxes/{id}/snapshots";
const CHUNK_BYTES: usize = 64 << 10;

/// An authenticated request. It counts against its tenant's limits until the last clone is dropped.
#[derive(Clone)]
pub(super) struct Caller(Arc<RequestContext>);

pub(super) struct RequestContext {
    pub service: Arc<Service>,
    pub tenant: Arc<Tenant>,
    pub scope: RequestScope,
    /// The key that it came with, or that its token was issued to.
    pub key: Option<KeyHash>,
    /// The operator's name for the key.
    pub key_name: Option<String>,
    /// The stored job that this stands for, which has no connection and is no request in progress.
    pub job: Option<String>,
    body_bytes: AtomicU64,
    busy: Option<BusyGuard>,
    is_port_connection: AtomicBool,
    drain: Mutex<TaskTrackerToken>,
}

/// The `{id}` of the route.
pub(super) struct PathId(pub String);

/// The sandbox with the route's id, looked up among the caller's only. That is what isolates tenants.
pub(super) struct TenantSandbox(pub ActivityGuard);

pub(super) async fn require_key(State(service): ServiceState, request: Request, next: Next) -> Response {
    let tenant = key_of(request.headers()).and_then(|key| service.tenants.table().owner_of(&key).cloned());
    admit_and_run(service, tenant, request, next).await
}

/// Judge0's and E2B's clients each send the key in a header of their own.
pub(super) async fn require_key_in(
    State((service, name)): State<(Arc<Service>, &'static str)>,
    mut request: Request,
    next: Next,
) -> Response {
    if let Some(key) = request.headers_mut().remove(name) {
        request.headers_mut().insert(header::AUTHORIZATION, key);
    }
    require_key(State(service), request, next).await
}

/// A wrong key is refused here too. Otherwise a mistyped key would run as the keyless tenant.
pub(super) async fn require_key_or_keyless(
    State(service): ServiceState,
    request: Request,
    next: Next,
) -> Response {
    let table = service.tenants.table();
    // With CORS, a browser no longer keeps other sites' pages away.
    let is_from_page =
        request.headers().contains_key(header::ORIGIN) && !service.settings.http.cors_origins.is_empty();
    let keyless = table.keyless.as_ref().filter(|_| !is_from_page);
    let tenant = key_of(request.headers()).map_or(keyless, |key| table.owner_of(&key));
    admit_and_run(service, tenant.cloned(), request, next).await
}

pub(super) fn key_of(headers: &HeaderMap) -> Option<KeyHash> {
    key_hash(headers.get(header::AUTHORIZATION)?)
}

/// Piston's clients send the key with no "Bearer" in front, or an empty header when they have none.
pub(super) fn key_hash(authorization: &HeaderValue) -> Option<KeyHash> {
    let value = authorization.as_bytes();
    let key = match value.split_at_checked(7) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key.trim_ascii(),
        _ => value,
    };
    (!key.is_empty()).then(|| KeyHash::of(key))
}

pub(super) fn unauthorized() -> Failure {
    Failure::new(ErrorCode::Unauthorized, "the key is missing or unknown")
        .with_hint("Send `Authorization: Bearer KEY`")
}

pub(super) fn max_requests(config: &TenantConfig) -> u64 {
    u64::from(config.max_concurrent.get()) + u64::from(config.max_queued) + EXTRA_REQUESTS
}

pub(super) fn over_rate(config: &TenantConfig) -> Failure {
    Failure::over_quota(format!(
        "you are over your cap of {} requests a second",
        config.max_requests_per_second
    ))
    .with_hint("Slow down")
}

pub(super) fn too_many_requests(max: u64) -> Failure {
    Failure::over_quota(format!("you have {max} requests in progress")).with_hint("Wait for one to end")
}

pub(super) fn service_is_busy() -> Failure {
    Failure::over_quota("the service has too many requests in progress").with_hint("Try again")
}

/// For a request that names a sandbox and no tenant. In a cluster, this may ask the database.
pub(super) async fn owner_of_sandbox(service: &Service, id: &str) -> ApiResult<Arc<Tenant>> {
    match (local_owner(service, id), service.state.cluster()) {
        (None, Some(cluster)) => {
            let name = match cluster.peers.tenant_of(id) {
                None => cluster.locate(id).await?.map(|found| found.tenant),
                known => known,
            };
            name.and_then(|name| service.tenants.table().tenants.get(&name).cloned())
        }
        (owner, _) => owner,
    }
    .ok_or_else(no_such_sandbox)
}

pub(super) fn local_owner(service: &Service, id: &str) -> Option<Arc<Tenant>> {
    service.tenants.table().tenants.values().find(|tenant| tenant.sandboxes.find(id).is_some()).cloned()
}

pub(super) async fn admit_and_run(
    service: Arc<Service>,
    tenant: Option<Arc<Tenant>>,
    request: Request,
    next: Next,
) -> Response {
    let Some(tenant) = tenant else { return unauthorized().into_response() };
    let scope = RequestScope::current().unwrap_or_else(|| RequestScope::new(service.audience));
    scope.set_tenant(&tenant.name);
    let (mut request, _local_sandbox) = match routing::route(&service, &tenant, request).await {
        Routed::Here(request, sandbox) => (request, sandbox),
        Routed::Answered(response) => return response,
    };
    let response = match Caller::admit(&service, &tenant, scope, &request) {
        Ok(caller) => {
            request.extensions_mut().insert(caller.clone());
            let response = next.run(request).await;
            caller.add_body_bytes(&mut lock(&tenant.traffic), response.body().size_hint().lower());
            response.map(|body| Body::new(TrackedBody { body, rest: Bytes::new(), caller }))
        }
        Err(failure) => failure.into_response(),
    };
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        service.metrics.count_refusal(&tenant.name);
    }
    response
}

impl Caller {
    fn admit(
        service: &Arc<Service>,
        tenant: &Arc<Tenant>,
        scope: RequestScope,
        request: &Request,
    ) -> ApiResult<Self> {
        let (drain, connection) = (service.requests.token(), request.extensions().get::<Arc<Connection>>());
        // A client that learns of the drain may want to take its files to another host.
        let is_save =
            request.extensions().get::<MatchedPath>().is_some_and(|path| path.as_str() == SAVE_ROUTE);
        if service.requests.is_closed() && !is_save {
            return Err(Failure::draining());
        }
        let (effective, mut traffic) = (tenant.effective(), lock(&tenant.traffic));
        let link = tenant.account.grant_link();
        link.note_request();
        let rate = NonZero::new(effective.config.max_requests_per_second.get() / link.nodes());
        if !traffic.rate.allows(rate.unwrap_or(NonZero::<u32>::MIN), Instant::now()) {
            return Err(over_rate(&effective.config));
        }
        let max = max_requests(&effective.config);
        if traffic.requests >= max {
            return Err(too_many_requests(max));
        }
        check_body_budget(service, &traffic, 0)?;
        let busy = connection
            .and_then(|connection| connection.mark_busy(traffic.is_idle()))
            .ok_or_else(service_is_busy)?;
        traffic.requests += 1;
        let (service, tenant) = (service.clone(), tenant.clone());
        let key = request.extensions().get().copied().or_else(|| key_of(request.headers()));
        Ok(Self(Arc::new(RequestContext {
            service,
            tenant,
            scope,
            key,
            key_name: key.and_then(|key| effective.config.key_name(&key)),
            job: None,
            body_bytes: AtomicU64::new(0),
            busy: Some(busy),
            is_port_connection: AtomicBool::new(false),
            drain: Mutex::new(drain),
        })))
    }

    pub fn for_job(service: &Arc<Service>, tenant: &Arc<Tenant>, job: &ClaimedJob) -> Self {
        Self(Arc::new(RequestContext {
            service: service.clone(),
            tenant: tenant.clone(),
            scope: RequestScope::current().unwrap_or_else(|| RequestScope::new(service.audience)),
            key: None,
            key_name: job.key_name.clone(),
            job: Some(job.info.id.clone()),
            body_bytes: AtomicU64::new(0),
            busy: None,
            is_port_connection: AtomicBool::new(false),
            drain: Mutex::new(service.requests.token()),
        }))
    }

    /// Admits a file call that adds nothing to a sandbox's memory.
    pub async fn admit_file_call(&self) -> ApiResult<Permit> {
        self.tenant.account.admit(Resources::file_call(0)).await
    }

    /// For a request that may end only with its sandbox. It is still served during a drain, but does not prolong it.
    pub fn exempt_from_drain(&self) {
        *lock(&self.drain) = self.service.lasting.token();
    }

    /// Moves the request from the tenant's cap on requests in progress to that on port connections.
    pub fn count_as_port_connection(&self) -> ApiResult<()> {
        let max = self.tenant.effective().config.max_port_connections;
        let mut traffic = lock(&self.tenant.traffic);
        if traffic.port_connections >= max {
            return Err(Failure::over_quota(format!("you are at your cap of {max} port connections"))
                .with_hint("Close one"));
        }
        if !self.is_port_connection.swap(true, Ordering::Relaxed) {
            traffic.requests -= 1;
            traffic.port_connections += 1;
        }
        Ok(())
    }

    /// Resolves once the client has stopped sending on this connection. It may or may not have gone.
    pub async fn half_closed(&self) {
        match &self.busy {
            Some(busy) => busy.0.half_closed.cancelled().await,
            None => std::future::pending().await,
        }
    }

    /// Counts `bytes` against the tenant's budget for bodies, until the request ends.
    pub fn reserve_body_bytes(&self, bytes: u64) -> ApiResult<()> {
        let mut traffic = lock(&self.tenant.traffic);
        check_body_budget(&self.service, &traffic, bytes).map(|()| self.add_body_bytes(&mut traffic, bytes))
    }

    fn add_body_bytes(&self, traffic: &mut Traffic, bytes: u64) {
        traffic.body_bytes += bytes;
        self.body_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Waits until the tenant's streaming rate allows this event. The rate is limited because encoding uses
    /// the service's CPU time, which no tenant's cgroup counts.
    pub async fn throttle(&self, job_event: &JobEvent) {
        self.throttle_bytes(job_event.throttle_cost()).await;
    }

    /// As [`throttle`](Self::throttle), for output that a client can ask for again and again.
    pub async fn throttle_bytes(&self, bytes: usize) {
        let nodes = u64::from(self.tenant.account.grant_link().nodes());
        let rate = self.tenant.effective().config.max_stream_bytes_per_second.0 / nodes;
        let send_time = lock(&self.tenant.traffic).stream.send_time(bytes, rate, Instant::now());
        if let Some(send_time) = send_time {
            tokio::time::sleep_until(send_time.into()).await;
        }
    }
}

fn check_body_budget(service: &Service, traffic: &Traffic, bytes: u64) -> ApiResult<()> {
    if traffic.body_bytes + bytes > service.settings.http.max_body.0 * MAX_BUFFERED_BODIES {
        return Err(Failure::over_quota("you have too many large requests in progress")
            .with_hint("Wait for one to end"));
    }
    Ok(())
}

impl std::ops::Deref for Caller {
    type Target = RequestContext;

    fn deref(&self) -> &RequestContext {
        &self.0
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        let mut traffic = lock(&self.tenant.traffic);
        match self.is_port_connection.get_mut() {
            _ if self.job.is_some() => {}
            true => traffic.port_connections -= 1,
            false => traffic.requests -= 1,
        }
        traffic.body_bytes -= *self.body_bytes.get_mut();
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        parts.extensions.get().cloned().ok_or_else(unauthorized)
    }
}

/// One that is not UTF-8 becomes the empty string, and so a 404.
pub(super) async fn path_parameter(parts: &mut Parts, name: &str) -> String {
    let found = RawPathParams::from_request_parts(parts, &()).await.ok();
    found.iter().flatten().find(|(key, _)| *key == name).map(|(_, value)| value.into()).unwrap_or_default()
}

impl<S: Send + Sync> FromRequestParts<S> for PathId {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Ok(Self(path_parameter(parts, "id").await))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for TenantSandbox {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let PathId(id) = PathId::from_request_parts(parts, state).await?;
        Ok(Self(
            super::restore::find(&Caller::from_request_parts(parts, state).await?, &id).await?.mark_active(),
        ))
    }
}

/// A response body that is sent in chunks, and counts against its tenant until the last one is sent.
struct TrackedBody {
    body: Body,
    rest: Bytes,
    caller: Caller,
}

impl HttpBody for TrackedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        if self.rest.is_empty() {
            let Self { body, caller, .. } = &mut *self;
            match ready!(caller.scope.run_sync(|| Pin::new(body).poll_frame(context))) {
                Some(Ok(frame)) if frame.data_ref().is_some_and(|data| data.len() > CHUNK_BYTES) => {
                    self.rest = frame.into_data().unwrap_or_default();
                }
                other => return Poll::Ready(other),
            }
        }
        let length = self.rest.len().min(CHUNK_BYTES);
        // Copied, because a slice would keep the whole response in memory after it has stopped being counted.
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
