//! Addresses for a browser: giving one out, and serving the requests that come to it.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{self, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use stockade::ErrorCode;
use utoipa::ToSchema;

use crate::logging::timestamp;
use crate::service::Service;
use crate::service::addresses::Grant;
use crate::service::api::auth::{self, Caller, TenantSandbox};
use crate::service::api::body::JsonBody;
use crate::service::api::{ServiceState, limits};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::no_such_sandbox;

const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::service::api) struct NewAddress {
    /// Nothing has to listen on it yet.
    #[schema(value_type = u16, minimum = 1, maximum = 65535, example = 8000)]
    port: std::num::NonZero<u16>,
    expires_in: Option<Value>,
}

#[derive(Serialize, ToSchema)]
pub(in crate::service::api) struct Address {
    /// Whoever has it can reach the port, with no key.
    url: String,
    #[schema(format = DateTime)]
    expires: String,
}

/// Make an expiring address at which a browser reaches a port
///
/// It has an origin of its own, and lasts for an hour unless `expires_in` says otherwise. It is a 403 if the operator
/// has set no `ports.origin`.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/addresses", operation_id = "create_address", tag = "ports",
    request_body = NewAddress, responses((status = 201, description = "The new address", body = Address))
)]
pub(in crate::service::api) async fn create(
    State(service): ServiceState,
    TenantSandbox(live): TenantSandbox,
    JsonBody(new): JsonBody<NewAddress>,
) -> ApiResult<(StatusCode, Json<Address>)> {
    let addresses = service.addresses.as_ref().ok_or_else(|| {
        Failure::new(ErrorCode::PermissionDenied, "this service gives no addresses for browsers")
            .with_hint("Forward the port, or ask the operator to set ports.origin")
    })?;
    let max = service.settings.ports.max_lifetime.0;
    let asked = new.expires_in.map(|value| limits::time(&value, "expires_in")).transpose()?;
    let lifetime = asked.unwrap_or(DEFAULT_LIFETIME.min(max));
    if lifetime > max {
        let why = format!("an address lasts at most {} here", humantime::format_duration(max));
        return Err(Failure::invalid("expires_in", why).with_hint("Ask for another when it has expired"));
    }
    let url = addresses.sign(&live.id, new.port.get(), lifetime)? + "/";
    Ok((StatusCode::CREATED, Json(Address { url, expires: timestamp(SystemTime::now() + lifetime) })))
}

/// The address's label, if the request names a host beneath the operator's domain in any way.
pub(in crate::service::api) fn label<B>(service: &Service, request: &http::Request<B>) -> Option<String> {
    let addresses = service.addresses.as_ref()?;
    let hosts = request.headers().get_all(header::HOST).iter().map(|host| host.as_bytes());
    request.uri().host().map(str::as_bytes).into_iter().chain(hosts).find_map(|host| addresses.label_of(host))
}

/// Middleware that takes the address in place of a key. The request counts against the tenant that owns the sandbox.
pub(in crate::service::api) async fn require_address(
    State(service): ServiceState,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let addresses = service.addresses.as_ref().ok_or_else(no_such_sandbox)?;
    let grant = addresses.verify(&label(&service, &request).unwrap_or_default())?;
    let owner = auth::owner_of_sandbox(&service, &grant.sandbox).await?;
    request.extensions_mut().insert(grant);
    Ok(auth::admit_and_run(service, Some(owner), request, next).await)
}

pub(in crate::service::api) async fn pass(caller: Caller, mut request: Request) -> ApiResult<Response> {
    let grant: Grant = request.extensions_mut().remove().ok_or_else(no_such_sandbox)?;
    let live = caller.tenant.sandboxes.get(&grant.sandbox)?.mark_active();
    super::pass_whole(caller, live, grant.port, Some(grant), request).await
}
