//! Which sandbox a request is for, and whether it has that sandbox's token or a signature made with it.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::RequestExt;
use axum::extract::{Request, State};
use axum::http::{self, Method};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use stockade::ErrorCode;
use subtle::ConstantTimeEq;
use tokio::time::Instant;

use super::guest::Running;
use super::{ENVD_PORT, INTERPRETER_PORT, not_supported};
use crate::service::Service;
use crate::service::addresses::Grant;
use crate::service::api::auth::{self, Caller};
use crate::service::api::body::{GuestPath, Query};
use crate::service::api::{ServiceState, ports};
use crate::service::config::NO_TIMEOUT;
use crate::service::failure::{ApiResult, Failure};
use crate::service::keys::KeyHash;
use crate::service::tenants::Tenant;
use crate::service::tokens::{TokenScope, Tokens};

const ID_HEADER: &str = "e2b-sandbox-id";
const PORT_HEADER: &str = "e2b-sandbox-port";
const TOKEN_HEADERS: [(&str, TokenScope); 2] =
    [("x-access-token", TokenScope::All), ("e2b-traffic-access-token", TokenScope::Ports)];

/// A signature cannot be checked before its sandbox is found. So that a flood of false ones takes at most one core or one
/// connection to the database, those that need a search are checked one at a time.
static SIGNATURE_CHECK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(Clone)]
pub(crate) struct Target {
    pub sandbox: String,
    /// 0 if what the request gave is no port.
    pub(super) port: u16,
    /// The first label of its host, if that named them.
    label: Option<String>,
}

#[derive(Deserialize)]
struct SignedQuery {
    path: Option<GuestPath>,
    username: Option<String>,
    signature: String,
    signature_expiration: Option<u64>,
}

/// A request's sandbox and tenant, and the key that stands behind it.
type Identity = (Target, Arc<Tenant>, KeyHash);

impl Target {
    /// Beneath `ports.origin` only the host counts, as `PORT-ID`.
    pub(super) fn of<B>(label: Option<&str>, request: &http::Request<B>) -> Option<Self> {
        let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let (port, sandbox) = match label {
            Some(label) => label.split_once('-').map(|(port, id)| (Some(port), id))?,
            None => (header(PORT_HEADER), header(ID_HEADER)?),
        };
        let port = port.map_or(ENVD_PORT, |port| port.parse().unwrap_or(0));
        Some(Self { sandbox: sandbox.into(), port, label: label.map(Into::into) })
    }
}

/// Whether it is for a URL that the SDK signed with a token.
pub(super) fn is_signed<B>(request: &http::Request<B>) -> bool {
    let mut pairs = request.uri().query().unwrap_or_default().split('&');
    request.uri().path() == "/files" && pairs.any(|pair| pair.starts_with("signature="))
}

/// Middleware that takes a token in place of a key. The request counts against the tenant that owns the sandbox.
pub(super) async fn require_token(
    State(service): ServiceState,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let tokens = service.tokens.as_ref().ok_or_else(wrong_token)?;
    let target = Target::of(ports::signed::label(&service, &request).as_deref(), &request);
    let (target, tenant, key) = match target {
        Some(target) if target.port != ENVD_PORT || !is_signed(&request) => {
            by_token(&service, tokens, target, request.uri().path(), request.headers()).await?
        }
        target => {
            let Query(query) = request.extract_parts().await?;
            by_signature(&service, tokens, target, request.method(), query).await?
        }
    };
    request.extensions_mut().insert(target);
    request.extensions_mut().insert(key);
    Ok(auth::admit_and_run(service, Some(tenant), request, next).await)
}

fn wrong_token() -> Failure {
    Failure::new(ErrorCode::Unauthorized, "the sandbox's token is missing or wrong, or its key was revoked")
        .with_hint("Send it as X-Access-Token, or to a port as E2B-Traffic-Access-Token")
}

async fn by_token(
    service: &Service,
    tokens: &Tokens,
    target: Target,
    path: &str,
    headers: &http::HeaderMap,
) -> ApiResult<Identity> {
    // The Python SDK sends only the traffic token with its calls on contexts.
    let needs_all =
        target.port == ENVD_PORT || target.port == INTERPRETER_PORT && !path.starts_with("/contexts");
    let offered = TOKEN_HEADERS.iter().filter(|(_, scope)| *scope == TokenScope::All || !needs_all);
    let mut offered = offered.filter_map(|(name, scope)| Some((headers.get(*name)?.as_bytes(), *scope)));
    let (token, scope) =
        offered.find(|(token, _)| tokens.names(token, &target.sandbox)).ok_or_else(wrong_token)?;
    let tenant = auth::owner_of_sandbox(service, &target.sandbox).await?;
    let key = tokens.verify(token, &target.sandbox, scope, &tenant.effective().config.key_sha256);
    Ok((target, tenant, key.ok_or_else(wrong_token)?))
}

/// Where `E2B_SANDBOX_URL` is set, a signed URL does not name its sandbox, so each is tried.
async fn by_signature(
    service: &Service,
    tokens: &Tokens,
    target: Option<Target>,
    method: &Method,
    query: SignedQuery,
) -> ApiResult<Identity> {
    let refusal = |why| Failure::new(ErrorCode::Unauthorized, why);
    let start = Sha256::new()
        .chain_update(query.path.as_ref().map_or(&b""[..], |path| path.0.as_os_str().as_bytes()))
        .chain_update(if method == Method::POST { ":write:" } else { ":read:" })
        .chain_update(query.username.unwrap_or_default() + ":");
    let end = query.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
    let signer = |tenant: &Arc<Tenant>, sandbox: String| {
        let has_signed = |key: &&KeyHash| {
            let hash =
                start.clone().chain_update(tokens.issue(&sandbox, TokenScope::All, key) + &end).finalize();
            format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash))
                .as_bytes()
                .ct_eq(query.signature.as_bytes())
                .into()
        };
        let key = *tenant.effective().config.key_sha256.iter().find(has_signed)?;
        Some((Target { sandbox, port: ENVD_PORT, label: None }, tenant.clone(), key))
    };
    let is_quick = target.as_ref().is_some_and(|it| {
        service.state.cluster().is_none() || auth::local_owner(service, &it.sandbox).is_some()
    });
    let _turn = if is_quick { None } else { Some(SIGNATURE_CHECK.lock().await) };
    let identity = match target {
        Some(Target { sandbox, .. }) => match auth::owner_of_sandbox(service, &sandbox).await {
            Err(failure) if failure.code == ErrorCode::NotFound => None,
            tenant => signer(&tenant?, sandbox),
        },
        None if service.state.cluster().is_some() => {
            return Err(not_supported("a signed URL that names no sandbox in a cluster")
                .with_hint("Set E2B_DOMAIN in place of E2B_SANDBOX_URL"));
        }
        None => tokio::task::block_in_place(|| {
            service.tenants.table().tenants.values().find_map(|tenant| {
                let (live, parked) = tenant.sandboxes.list_with_parked();
                let mut ids = live.iter().map(|it| &it.id).chain(parked.iter().map(|it| &it.id));
                ids.find_map(|id| signer(tenant, id.clone()))
            })
        }),
    };
    let identity = identity.ok_or_else(|| refusal("the signature is wrong, or its sandbox is gone"))?;
    match query.signature_expiration {
        Some(time) if time < UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() => {
            Err(refusal("signature is already expired"))
        }
        _ => Ok(identity),
    }
}

pub(super) async fn pass_to_port(
    caller: Caller,
    Running(live): Running,
    mut request: Request,
) -> ApiResult<Response> {
    let Target { sandbox, port, label } = request.extensions_mut().remove().ok_or_else(wrong_token)?;
    if port == 0 {
        return Err(Failure::invalid("port", "a port is a number from 1 to 65535"));
    }
    let origin =
        caller.service.addresses.as_ref().zip(label).map(|(addresses, label)| addresses.origin_of(&label));
    let grant = origin.map(|origin| Grant { sandbox, port, expires: Instant::now() + NO_TIMEOUT, origin });
    ports::pass_whole(caller, live, port, grant, request).await
}
