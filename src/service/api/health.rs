//! The routes for an operator's probes and scrapers, which need no key.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use serde::Serialize;
use stockade::{Command, ErrorCode, Policy, Result, Stockade};
use tracing::Instrument;
use utoipa::ToSchema;

use super::{ServiceState, auth};
use crate::service::failure::{ApiResult, Failure};
use crate::service::internal_error;

/// The route needs no key, so a check's result is reused for this long.
const CACHE_TTL: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Readiness {
    stockade: Stockade,
    policies: Vec<Policy>,
    stand_in: Option<Policy>,
    last: tokio::sync::Mutex<(Instant, bool)>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Health {
    status: &'static str,
}

impl Readiness {
    /// Fails if a policy's sandbox cannot be built on this host. Those with an image are left out: each tenant has its
    /// own copy of that, and a registry's outage is not this host's.
    pub async fn new(stockade: &Stockade, policies: impl Iterator<Item = &Policy>) -> Result<Self> {
        let policies = Vec::from_iter(policies.filter(|policy| policy.image_name().is_none()).cloned());
        let (stand_in, last) = (policies.is_empty().then(Policy::default), (Instant::now(), true).into());
        let readiness = Self { stockade: stockade.group(), policies, stand_in, last };
        readiness.check().await.map(|()| readiness)
    }

    /// The policy that is checked if all of the operator's have an image. The launcher has to allow it.
    pub fn stand_in(&self) -> Option<&Policy> {
        self.stand_in.as_ref()
    }

    /// The command's exit status is ignored: it depends on the policy's limits, and not on the host's health.
    async fn check(&self) -> Result<()> {
        for policy in self.policies.iter().chain(&self.stand_in) {
            // A prewarmed sandbox would not prove that one can be built now.
            let run = async {
                self.stockade.cold_sandbox(policy).await?.exec(Command::new("/bin/true").cwd("/")).await
            };
            tokio::time::timeout(CHECK_TIMEOUT, run)
                .await
                .map_err(|cause| internal_error("build a sandbox", cause))??;
        }
        Ok(())
    }

    async fn is_ready(&self) -> bool {
        let mut last = self.last.lock().await;
        if last.0.elapsed() > CACHE_TTL {
            let checked = self.check().await.inspect_err(|error| tracing::error!("not ready: {error}"));
            *last = (Instant::now(), checked.is_ok());
        }
        last.1
    }
}

/// Whether the process answers
#[utoipa::path(get, path = "/healthz", tag = "operations", security(), responses(
    (status = 200, description = "It does", body = Health)
))]
pub(super) async fn alive() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Whether a command runs in a real sandbox of each policy, and the service is not draining
#[utoipa::path(get, path = "/readyz", tag = "operations", security(), responses(
    (status = 200, description = "It does", body = Health)
))]
pub(super) async fn ready(State(service): ServiceState) -> ApiResult<Json<Health>> {
    if service.requests.is_closed() {
        return Err(Failure::draining());
    }
    if service.state.cluster().is_some_and(|cluster| !cluster.node().admits_work()) {
        return Err(super::routing::lease_has_lapsed());
    }
    // On a task of its own, so that a client who hangs up does not cancel the check for the others.
    let check = async move { service.readiness.is_ready().await };
    if !tokio::spawn(check.in_current_span()).await.unwrap_or(false) {
        return Err(Failure::new(
            ErrorCode::Unavailable,
            "a sandbox cannot be built. The service's log has the cause",
        ));
    }
    Ok(alive().await)
}

/// Prometheus metrics
///
/// With no key, the host's totals. A tenant's key adds that tenant's series, and the metrics key adds every tenant's.
#[utoipa::path(get, path = "/metrics", tag = "operations", security((), ("key" = [])), responses(
    (status = 200, description = "In the text format", body = String, content_type = "text/plain")
))]
pub(super) async fn metrics(
    State(service): ServiceState,
    headers: HeaderMap,
) -> ApiResult<impl IntoResponse> {
    let table = service.tenants.table();
    let shown = match auth::key_of(&headers) {
        None => Vec::new(),
        Some(key) if key.is_among(&table.metrics_keys) => table.tenants.values().cloned().collect(),
        Some(key) => vec![table.owner_of(&key).ok_or_else(auth::unauthorized)?.clone()],
    };
    let text = crate::service::metrics::render(&service, &shown)
        .await
        .map_err(|cause| internal_error("gather the metrics", cause))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
