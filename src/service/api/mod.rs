//! The routes. Each is declared once, for the router and for the OpenAPI document.

mod account;
mod archives;
mod attach;
mod audit_record;
mod auth;
mod blobs;
mod body;
mod cells;
mod e2b;
mod events;
mod files;
mod forward;
mod health;
mod image_choice;
mod images;
mod job;
mod jobs;
mod judge;
mod judge0;
mod labels;
mod limits;
mod offload;
mod openapi;
mod pacing;
mod packages;
mod paging;
mod peer;
mod piston;
mod playground;
mod ports;
mod prepared_job;
mod process_output;
mod processes;
mod restore;
mod routing;
mod run;
mod sandboxes;
mod session;
mod shell;
mod snapshots;
mod splice;
mod sse;
mod stored;
mod websocket;

use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{any, get, post};
use axum::{Extension, Router};
pub(super) use e2b::{E2bState, with_e2b_account};
pub(super) use health::Readiness;
pub(super) use judge0::call_back;
pub(super) use restore::{describe_for_parking, describe_sandbox};
use stockade::ErrorCode;
pub(super) use stored::run_stored;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::Service;
use super::audit::milliseconds;
use super::connections::Side;
use super::failure::Failure;
use super::request_scope::{self, RequestScope};

type ServiceState = State<Arc<Service>>;

/// A request's host chooses between them, so that the API is never served on an origin that has a guest's pages.
#[derive(Clone)]
pub(super) struct Routers {
    pub side: Side,
    service: Arc<Service>,
    api: Router,
    addresses: Router,
    e2b: e2b::Routers,
}

impl Routers {
    pub fn new(service: &Arc<Service>, side: Side) -> Self {
        let finish = |router: Router| {
            let router = router.layer(from_fn_with_state(service.clone(), observe));
            if side == Side::Peers { router.layer(Extension(peer::FromPeer)) } else { router }
        };
        let addresses = Router::new()
            .fallback(ports::signed::pass)
            .layer(from_fn_with_state(service.clone(), ports::signed::require_address));
        let api = finish(router(service));
        let api = match side {
            // The node that the client talks to adds CORS's headers.
            Side::Clients => {
                super::cors::layer(&service.settings.http.cors_origins).into_iter().fold(api, Router::layer)
            }
            Side::Peers => {
                api.route(super::cluster::RECALL_ROUTE, post(peer::recall).with_state(service.clone()))
            }
        };
        Self {
            side,
            service: service.clone(),
            api,
            addresses: finish(addresses),
            e2b: e2b::Routers::new(service, finish),
        }
    }

    pub fn for_request<B>(&self, request: &Request<B>) -> Router {
        let label = ports::signed::label(&self.service, request);
        let usual = if label.is_some() { &self.addresses } else { &self.api };
        let for_e2b =
            self.service.tokens.as_ref().and_then(|_| self.e2b.for_request(label.as_deref(), request));
        for_e2b.unwrap_or(usual).clone()
    }
}

fn router(service: &Arc<Service>) -> Router {
    let for_tenants = ports::ROUTES
        .iter()
        .fold(OpenApiRouter::new(), |router, path| router.route(path, any(ports::pass)))
        .routes(routes!(run::run))
        .routes(routes!(run::languages))
        .routes(routes!(judge::judge))
        .routes(routes!(blobs::create, blobs::list))
        .routes(routes!(blobs::show, blobs::delete))
        .routes(routes!(jobs::submit, jobs::list))
        .routes(routes!(jobs::show, jobs::cancel))
        .routes(routes!(account::policies))
        .routes(routes!(account::usage))
        .routes(routes!(sandboxes::create, sandboxes::list))
        .routes(routes!(sandboxes::show, sandboxes::delete))
        .routes(routes!(sandboxes::fork))
        .routes(routes!(run::exec))
        .routes(routes!(cells::run, cells::restart))
        .routes(routes!(shell::run, shell::reset))
        .routes(routes!(attach::attach))
        .routes(routes!(processes::start, processes::list))
        .routes(routes!(processes::show, processes::stop))
        .routes(routes!(process_output::read))
        .routes(routes!(processes::write_stdin))
        .routes(routes!(processes::signal))
        .routes(routes!(ports::tunnel::open))
        .routes(routes!(ports::signed::create))
        .routes(routes!(files::read, files::write, files::remove))
        .routes(routes!(files::list, files::make_dir, files::remove_dir))
        .routes(routes!(archives::read, archives::write))
        .routes(routes!(files::stat))
        .routes(routes!(files::patch))
        .routes(routes!(snapshots::save))
        .routes(routes!(snapshots::list))
        .routes(routes!(snapshots::delete))
        .routes(routes!(images::list, images::pull, images::remove))
        .route_layer(from_fn_with_state(service.clone(), auth::require_key));
    let piston = OpenApiRouter::new()
        .routes(routes!(piston::runtimes))
        .routes(routes!(piston::execute))
        // Piston's router takes these too.
        .route("/api/v2/runtimes/", get(piston::runtimes))
        .route("/api/v2/execute/", post(piston::execute))
        .route_layer(from_fn_with_state(service.clone(), auth::require_key_or_keyless))
        .route_layer(map_response(piston::convert_error));
    let (router, document) = OpenApiRouter::with_openapi(openapi::base_document())
        .merge(for_tenants)
        .merge(piston)
        .routes(routes!(health::alive))
        .routes(routes!(health::ready))
        .routes(routes!(health::metrics))
        .split_for_parts();
    let document = Bytes::from(openapi::finish(&document, service));
    router
        .merge(judge0::router(service))
        .merge(e2b::control_router(service))
        .merge(playground::router(service))
        .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], document)))
        .method_not_allowed_fallback(wrong_method)
        .fallback(async || {
            Failure::new(ErrorCode::NotFound, "there is no such route").with_hint("/openapi.json lists them")
        })
        .with_state(service.clone())
}

async fn wrong_method(method: Method) -> Failure {
    let why = format!("this route has no {method}");
    Failure::new(ErrorCode::InvalidRequest, why)
        .with_hint("The Allow header lists what it has")
        .with_status(StatusCode::METHOD_NOT_ALLOWED)
}

/// Gives every request an id, and counts and logs its response.
async fn observe(State(service): ServiceState, request: Request, next: Next) -> Response {
    let (scope, start, method) =
        (RequestScope::new(service.audience), Instant::now(), request.method().clone());
    // The route's pattern is logged, and never the path or the query, which the client chose.
    let route = request.extensions().get::<MatchedPath>().cloned();
    let route = route.as_ref().map_or("none", MatchedPath::as_str);
    let mut response = scope.run(next.run(request)).await;
    if response.extensions().get::<forward::Forwarded>().is_some() {
        return response;
    }
    service.metrics.count_response(route, response.status());
    scope.run_sync(|| {
        let (status, duration_ms) = (response.status().as_u16(), milliseconds(start.elapsed()));
        // Only the code: a message may quote the client.
        let error = response.extensions().get::<Failure>().map(|failure| serde_json::json!(failure.code));
        let error = error.as_ref().and_then(serde_json::Value::as_str);
        tracing::debug!(%method, route, status, error, duration_ms, "responded");
    });
    if let Ok(id) = HeaderValue::from_str(&scope.id) {
        response.headers_mut().insert(request_scope::HEADER, id);
    }
    response
}
