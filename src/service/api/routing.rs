//! In a cluster, decides which node serves a tenant's request. That node alone admits, counts and audits it.
//!
//! A request from another node is never passed on again. If this node cannot serve it, the other is told so before the
//! body is read, and looks again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use stockade::{ErrorCode, Stage};
use tokio::time::{Instant, sleep};

use super::e2b::{self, Target};
use super::forward::{Forwarding, Hop};
use super::peer::{self, FromPeer};
use super::restore::stays_paused;
use crate::service::Service;
use crate::service::addresses::Grant;
use crate::service::cluster::{Cluster, Location, NewWork, Place, image_hash};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::{ActivityGuard, no_such_sandbox};
use crate::service::parking::ParkedSandbox;
use crate::service::tenants::Tenant;

/// In Stockade's own routes and in E2B's.
const SANDBOX_SEGMENTS: &str = "/sandboxes/{id}";
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) enum Routed {
    Here(Request, Option<LocalSandbox>),
    Answered(Response),
}

/// Keeps a request's sandbox on this node until the handler has found it.
#[expect(dead_code, reason = "they are only held")]
pub(super) enum LocalSandbox {
    Live(ActivityGuard),
    Claimed(Arc<ParkedSandbox>),
}

struct SandboxCall {
    id: String,
    /// Describing or deleting a sandbox does not restore it, and neither does a visit to an address.
    restores: bool,
    /// Most of E2B's routes leave a paused sandbox as it is.
    ends_pause: bool,
    counts_as_use: bool,
    only_describes: bool,
}

/// The fields of a request for new work that say where it runs best.
#[derive(Default, Deserialize)]
struct WorkFields {
    policy: Option<String>,
    image: Option<String>,
    #[serde(rename = "templateID")]
    template: Option<String>,
}

struct Router<'a> {
    service: &'a Arc<Service>,
    cluster: &'a Arc<Cluster>,
    tenant: &'a Arc<Tenant>,
}

pub(super) async fn route(service: &Arc<Service>, tenant: &Arc<Tenant>, request: Request) -> Routed {
    let Some(cluster) = service.state.cluster() else { return Routed::Here(request, None) };
    let router = Router { service, cluster, tenant };
    let routed = match request.extensions().get::<FromPeer>() {
        Some(_) => router.for_peer(request).await,
        None => router.for_client(request).await,
    };
    routed.unwrap_or_else(|failure| Routed::Answered(failure.into_response()))
}

pub(super) fn lease_has_lapsed() -> Failure {
    Failure::new(ErrorCode::Unavailable, "this node has lost touch with the cluster's database")
        .with_hint("Try again")
}

fn is_moving() -> Failure {
    Failure::new(ErrorCode::Unavailable, "the sandbox is moving to another node").with_hint("Try again")
}

/// Why a sandbox is not on this node, for a request that was routed here.
pub(super) fn absence(found: Option<Place>) -> Failure {
    let Some(Place::Lost { last_snapshot }) = found else {
        return found.map_or_else(no_such_sandbox, |_| is_moving());
    };
    let hint = match &last_snapshot {
        Some(id) => {
            format!(
                "Its last snapshot is {id}: make a new sandbox from that, with the same policy and settings"
            )
        }
        None => "It has no snapshot, so make a new one".into(),
    };
    let failure = Failure::new(ErrorCode::NotFound, "the sandbox was lost with its node").at("id");
    failure.with_hint(hint).with_status(StatusCode::GONE).with_last_snapshot(last_snapshot)
}

/// Another tenant's sandbox is nowhere.
pub(super) async fn place_of(cluster: &Cluster, tenant: &Tenant, id: &str) -> ApiResult<Option<Place>> {
    let found = cluster.locate(id).await?;
    Ok(found.and_then(|Location { tenant: owner, place }| (owner == tenant.name).then_some(place)))
}

fn route_of(request: &Request) -> &str {
    request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str)
}

impl SandboxCall {
    fn of(request: &Request) -> Option<Self> {
        if let Some(grant) = request.extensions().get::<Grant>() {
            return Some(Self {
                id: grant.sandbox.clone(),
                restores: false,
                ends_pause: false,
                counts_as_use: true,
                only_describes: false,
            });
        }
        if let Some(Target { sandbox, .. }) = request.extensions().get() {
            return Some(Self {
                id: sandbox.clone(),
                restores: true,
                ends_pause: false,
                counts_as_use: true,
                only_describes: false,
            });
        }
        let (before, after) = route_of(request).split_once(SANDBOX_SEGMENTS)?;
        let id = request.uri().path().split('/').nth(before.matches('/').count() + 2)?;
        let (id, is_use) = (percent_encoding::percent_decode_str(id).decode_utf8_lossy(), !after.is_empty());
        Some(Self {
            id: id.into(),
            restores: is_use,
            ends_pause: before == "/v1" || after == "/connect",
            counts_as_use: is_use,
            only_describes: !is_use && request.method() == Method::GET,
        })
    }
}

impl Router<'_> {
    async fn for_client(&self, request: Request) -> ApiResult<Routed> {
        if !self.cluster.node().admits_work() {
            return Err(lease_has_lapsed());
        }
        if let Some(call) = SandboxCall::of(&request) {
            return match self.local(&call) {
                Some(local) => Ok(Routed::Here(request, local)),
                None => self.to_sandbox(call, self.forwarding(request).await?).await,
            };
        }
        let is_post = request.method() == Method::POST;
        match route_of(&request).trim_end_matches('/') {
            "/v1/sandboxes" | "/sandboxes" | "/v2/sandboxes" if is_post => {
                self.to_new_work(request, true).await
            }
            "/v1/run" | "/v1/judge" | "/api/v2/execute" if is_post => self.to_new_work(request, false).await,
            _ if self.is_draining() => self.to_new_work(request, false).await,
            _ => Ok(Routed::Here(request, None)),
        }
    }

    async fn for_peer(&self, request: Request) -> ApiResult<Routed> {
        let misdirected = || Ok(Routed::Answered(peer::misdirected()));
        if !self.cluster.node().admits_work() {
            return Err(lease_has_lapsed());
        }
        let Some(call) = SandboxCall::of(&request) else {
            return if self.is_draining() { misdirected() } else { Ok(Routed::Here(request, None)) };
        };
        match self.local(&call) {
            Some(local) => Ok(Routed::Here(request, local)),
            None if call.restores
                && let Some(claimed) = self.claim(&call).await? =>
            {
                Ok(Routed::Here(request, Some(claimed)))
            }
            None => misdirected(),
        }
    }

    fn is_draining(&self) -> bool {
        self.service.requests.is_closed()
    }

    /// `None` unless this node has the sandbox and will keep it.
    fn local(&self, call: &SandboxCall) -> Option<Option<LocalSandbox>> {
        let table = &self.tenant.sandboxes;
        let local = match table.parked(&call.id) {
            Some(claimed) => Some(LocalSandbox::Claimed(claimed)),
            None => {
                let live = table
                    .get(&call.id)
                    .ok()
                    .filter(|live| !live.is_disowned() && !live.is_pausing.load(Ordering::Relaxed))?;
                call.counts_as_use.then(|| LocalSandbox::Live(live.mark_active()))
            }
        };
        // After marking it, since a drain saves each sandbox as soon as nobody uses it.
        (!self.is_draining()).then_some(local)
    }

    async fn claim(
        &self,
        SandboxCall { id, ends_pause, .. }: &SandboxCall,
    ) -> ApiResult<Option<LocalSandbox>> {
        // A claim that came to nothing would start a paused sandbox's retention anew.
        if self.is_draining()
            || !ends_pause
                && place_of(self.cluster, self.tenant, id).await?.as_ref().is_some_and(stays_paused)
        {
            return Ok(None);
        }
        let claimed = self.cluster.claim_parked(&self.tenant.name, id).await?;
        Ok(claimed.map(|parked| LocalSandbox::Claimed(self.tenant.sandboxes.add_claimed(parked))))
    }

    async fn forwarding(&self, request: Request) -> ApiResult<Forwarding> {
        Forwarding::new(self.service, self.cluster, self.tenant, request).await
    }

    /// A request for a sandbox that is moving waits for it, as long as its drain may take and one would wait for room.
    async fn to_sandbox(&self, call: SandboxCall, mut request: Forwarding) -> ApiResult<Routed> {
        let host = &self.service.settings.host;
        let (peers, tenant, id) = (&self.cluster.peers, &self.tenant.name, &call.id);
        let (deadline, mut pause) =
            (Instant::now() + host.drain_timeout.0 + host.queue_timeout.0, Duration::from_millis(5));
        if let Some(owner) = peers.route(tenant, id) {
            match request.send(&owner).await {
                Hop::Answered(response) => return Ok(Routed::Answered(response)),
                Hop::Unreachable(unsent, _) | Hop::Misdirected(unsent) => request = unsent,
            }
            peers.set_route(tenant, id, None);
        }
        let mut unreachable = None;
        loop {
            match place_of(self.cluster, self.tenant, id).await? {
                Some(Place::Node { id: node, .. })
                    if node == self.cluster.node().id && !call.only_describes => {}
                Some(Place::Node { id: node, .. })
                    if let Some((_, failure)) = unreachable.take_if(|(it, _)| *it == node) =>
                {
                    return Err(failure);
                }
                Some(Place::Node { id: node, address, is_draining: false, .. })
                    if node != self.cluster.node().id =>
                {
                    let owner = peers.get(node.clone(), address);
                    match request.send(&owner).await {
                        Hop::Answered(response) => {
                            peers.set_route(tenant, id, Some(&owner));
                            return Ok(Routed::Answered(response));
                        }
                        // It may have parked the sandbox and left, so the database is asked once more.
                        Hop::Unreachable(unsent, failure) => {
                            (request, unreachable) = (unsent, Some((node, failure)))
                        }
                        Hop::Misdirected(unsent) => request = unsent,
                    }
                }
                Some(Place::Node { .. } | Place::Restoring { .. }) if !call.only_describes => {}
                Some(Place::Parked { description })
                    if call.restores && (call.ends_pause || !e2b::stays_paused(&description)) =>
                {
                    let fields = serde_json::from_value(description).unwrap_or_default();
                    let nodes = self.cluster.better_nodes(self.service, &self.work(fields, true)).await?;
                    if nodes.is_empty() && self.is_draining() {
                        return Err(Failure::draining());
                    }
                    request = match request.send_to_any(&nodes).await {
                        Ok(response) => return Ok(Routed::Answered(response)),
                        Err(unsent) => unsent,
                    };
                    if let Some(claimed) = self.claim(&call).await? {
                        return Ok(Routed::Here(request.into_request(), Some(claimed)));
                    }
                }
                // The handler answers from the database, once the request has been admitted.
                _ => {
                    return Ok(Routed::Here(request.into_request(), None));
                }
            }
            if Instant::now() >= deadline {
                return Err(is_moving());
            }
            sleep(pause).await;
            pause = MAX_POLL_INTERVAL.min(pause * 2);
            if let Some(local) = self.local(&call) {
                return Ok(Routed::Here(request.into_request(), local));
            }
        }
    }

    async fn to_new_work(&self, request: Request, is_sandbox: bool) -> ApiResult<Routed> {
        let usual = self.work(WorkFields::default(), is_sandbox);
        // The usual case, in which the body is not looked at and the database is not asked.
        if !self.tenant.effective().has_images() && usual.is_best_on(self.service) {
            return Ok(Routed::Here(request, None));
        }
        let request = self.forwarding(request).await?;
        // The handler says what is wrong with a body.
        let fields = request.body().and_then(|body| serde_json::from_slice(body).ok()).unwrap_or_default();
        let nodes = self.cluster.better_nodes(self.service, &self.work(fields, is_sandbox)).await?;
        Ok(match request.send_to_any(&nodes).await {
            Ok(response) => Routed::Answered(response),
            Err(unsent) => Routed::Here(unsent.into_request(), None),
        })
    }

    fn work(&self, WorkFields { policy, image, template }: WorkFields, is_sandbox: bool) -> NewWork {
        let of_template = template.and_then(|name| e2b::resolve_template(self.tenant, &name).ok());
        let (policy, image) = of_template.unwrap_or((policy, image));
        let effective = self.tenant.effective();
        let named =
            effective.policies().iter().find(|own| policy.as_ref().is_none_or(|name| *name == own.name));
        let policy = named.map(|named| &named.policy);
        NewWork {
            tenant: self.tenant.clone(),
            memory: policy.and_then(|policy| policy.limits_of(Stage::Run).memory).unwrap_or(0),
            image: image
                .as_deref()
                .or(policy.and_then(|it| it.image_name()))
                .map(|name| image_hash(&self.tenant.name, name)),
            is_sandbox,
        }
    }
}
