//! E2B's protocol, translated onto the service's own sandboxes, processes, file calls and cells.
//!
//! Its control API takes a key, and shares the router of Stockade's own routes. All else names a sandbox and a port, by
//! header or by `Host`, and takes that sandbox's token. Two ports stand for E2B's daemons, which the service answers
//! for: `envd` has the processes and files, and the other is the code interpreter.

mod access;
mod connect;
mod control;
mod envelope;
mod errors;
mod filesystem;
#[cfg(test)]
mod fuzzing;
mod guest;
mod interpreter;
mod listing;
mod multipart;
mod process;
mod transfer;
mod watch;

use std::sync::Arc;

pub(super) use access::Target;
use axum::Router;
use axum::extract::{MatchedPath, Request};
use axum::http::{self, StatusCode};
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post};
pub(super) use control::resolve_template;
pub(super) use listing::stays_paused;
use stockade::{ErrorCode, Policy};

use super::{auth, wrong_method};
use crate::service::Service;
use crate::service::failure::Failure;

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;
/// The SDKs choose their features by it. They refuse later ones by name, such as metadata on files.
const ENVD_VERSION: &str = "0.5.7";
const ACCOUNT: &str = "user";
/// The first label of the control API's host.
const API_LABEL: &str = "api";

const UNSUPPORTED: [&str; 18] = [
    "/sandboxes/metrics",
    "/sandboxes/{id}/fork",
    "/sandboxes/{id}/logs",
    "/sandboxes/{id}/metrics",
    "/sandboxes/{id}/network",
    "/sandboxes/{id}/paused-retention",
    "/sandboxes/{id}/snapshots",
    "/secrets",
    "/secrets/{*rest}",
    "/snapshots",
    "/templates",
    "/templates/{*rest}",
    "/v2/sandboxes/{id}/logs",
    "/v2/templates",
    "/v2/templates/{*rest}",
    "/v3/templates",
    "/volumes",
    "/volumes/{*rest}",
];

/// What the protocol has to remember about one running sandbox.
#[derive(Default)]
pub(crate) struct E2bState {
    home: tokio::sync::OnceCell<std::path::PathBuf>,
    processes: process::Processes,
    watchers: watch::Watchers,
    contexts: interpreter::Contexts,
}

#[derive(Clone)]
pub(super) struct Routers {
    control: Router,
    envd: Router,
    interpreter: Router,
    ports: Router,
}

/// E2B's users expect to be `user`, in `/home/user`.
pub(crate) fn with_e2b_account(policy: &Policy) -> Policy {
    policy.clone().account(ACCOUNT)
}

pub(super) fn control_router(service: &Arc<Service>) -> Router<Arc<Service>> {
    if service.tokens.is_none() {
        return Router::new();
    }
    UNSUPPORTED
        .iter()
        .fold(Router::new(), |router, path| router.route(path, any(unsupported)))
        .route("/sandboxes", post(control::create))
        .route("/v2/sandboxes", post(control::create).get(listing::list))
        .route("/sandboxes/{id}", get(listing::show).delete(super::sandboxes::delete))
        .route("/sandboxes/{id}/connect", post(control::connect))
        .route("/v2/sandboxes/{id}/connect", post(control::connect))
        .route("/sandboxes/{id}/timeout", post(control::set_timeout))
        .route("/sandboxes/{id}/pause", post(control::pause))
        .route_layer(from_fn_with_state((service.clone(), "x-api-key"), auth::require_key_in))
        .route_layer(from_fn(errors::for_control))
        .route_layer(map_response(forbid_caching))
}

impl Routers {
    pub fn new(service: &Arc<Service>, finish: impl Fn(Router) -> Router) -> Self {
        let envd = Router::new()
            .route("/health", get(async |_: guest::Running| StatusCode::NO_CONTENT))
            .route("/files", get(transfer::download).post(transfer::upload))
            .route("/process.Process/Start", post(process::start))
            .route("/process.Process/Connect", post(process::connect))
            .route("/process.Process/List", post(process::list))
            .route("/process.Process/Update", post(process::update))
            .route("/process.Process/SendInput", post(process::send_input))
            .route("/process.Process/StreamInput", post(process::stream_input))
            .route("/process.Process/SendSignal", post(process::send_signal))
            .route("/process.Process/CloseStdin", post(process::close_stdin))
            .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
            .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_dir))
            .route("/filesystem.Filesystem/Move", post(filesystem::rename))
            .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
            .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
            .route("/filesystem.Filesystem/WatchDir", post(watch::follow))
            .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
            .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::events))
            .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove));
        let interpreter = Router::new()
            .route("/execute", post(interpreter::execute))
            .route("/contexts", post(interpreter::create_context).get(interpreter::list_contexts))
            .route("/contexts/{context}", delete(interpreter::remove_context))
            .route("/contexts/{context}/restart", post(interpreter::restart_context));
        let with_fallbacks =
            |router: Router<_>| router.method_not_allowed_fallback(wrong_method).fallback(no_route);
        let for_sandbox = |router: Router<_>| {
            let router = router.layer(from_fn_with_state(service.clone(), access::require_token));
            finish(
                router
                    .layer(from_fn(errors::for_sandbox))
                    .layer(map_response(forbid_caching))
                    .with_state(service.clone()),
            )
        };
        Self {
            control: finish(with_fallbacks(control_router(service)).with_state(service.clone())),
            envd: for_sandbox(with_fallbacks(envd)),
            interpreter: for_sandbox(with_fallbacks(interpreter)),
            ports: for_sandbox(Router::new().fallback(access::pass_to_port)),
        }
    }

    /// `label` is the first of its host, if that is beneath `ports.origin`.
    pub fn for_request<B>(&self, label: Option<&str>, request: &http::Request<B>) -> Option<&Router> {
        if label == Some(API_LABEL) {
            return Some(&self.control);
        }
        // In case a cache in front ignores `no-store`, no guest answers for the page that holds a key.
        if label.is_none() && request.uri().path().starts_with("/playground") {
            return None;
        }
        match Target::of(label, request).map(|target| target.port) {
            Some(ENVD_PORT) => Some(&self.envd),
            Some(INTERPRETER_PORT) => Some(&self.interpreter),
            Some(_) => Some(&self.ports),
            None => (label.is_none() && access::is_signed(request)).then_some(&self.envd),
        }
    }
}

/// A shared cache takes a request with no `Authorization` to be anyone's, and one URL serves every sandbox.
async fn forbid_caching(response: Response) -> Response {
    ([(http::header::CACHE_CONTROL, "no-store")], response).into_response()
}

async fn no_route() -> Failure {
    not_supported("this route").with_status(StatusCode::NOT_IMPLEMENTED)
}

async fn unsupported(request: Request) -> Failure {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let hint = match route.rsplit('/').next() {
        Some("fork" | "snapshots") => {
            "Its own routes, beneath /v1/sandboxes/{id}, can fork and save snapshots"
        }
        Some("metrics") => "GET /v1/usage has the tenant's totals",
        _ => "Its guide to E2B's SDKs lists what it has",
    };
    not_supported(route.trim_end_matches("/{*rest}")).with_hint(hint).with_status(StatusCode::NOT_IMPLEMENTED)
}

fn not_supported(what: &str) -> Failure {
    Failure::new(ErrorCode::InvalidRequest, format!("Stockade does not support {what}"))
}
