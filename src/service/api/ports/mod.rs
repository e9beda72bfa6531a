//! Reaching a server in a sandbox: over HTTP with a key, over HTTP at a signed address, or through a tunnel.

mod headers;
mod proxy;
pub(super) mod signed;
pub(super) mod tunnel;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use headers::Entrance;
use stockade::ErrorCode;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until};

use super::auth::Caller;
use crate::service::addresses::Grant;
use crate::service::admission::{Permit, Resources};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::ActivityGuard;
use crate::service::{descriptors, internal_error};

/// The router's wildcard does not match an empty path. OpenAPI can describe neither it nor "any method".
pub(super) const ROUTES: [&str; 3] = [
    "/v1/sandboxes/{id}/ports/{port}",
    "/v1/sandboxes/{id}/ports/{port}/",
    "/v1/sandboxes/{id}/ports/{port}/{*path}",
];

/// What a connection to a port holds while it is open. It keeps the sandbox from counting as idle.
struct PortGuard {
    caller: Caller,
    live: ActivityGuard,
    expires: Option<Instant>,
    _slot: OwnedSemaphorePermit,
    _descriptors: Permit,
}

/// Serves [`ROUTES`]. The path is split here, because the router decodes it and the guest gets it as it was sent.
pub(super) async fn pass(caller: Caller, request: Request) -> ApiResult<Response> {
    let mut parts = request.uri().path().splitn(7, '/').skip(3);
    let [id, _, port, path] = std::array::from_fn(|_| parts.next().unwrap_or_default().to_owned());
    let live = super::restore::find(&caller, &id).await?.mark_active();
    let port = port.parse().map_err(|_| Failure::invalid("port", "a port is a number from 1 to 65535"))?;
    let entrance = Entrance::Api { prefix: format!("/v1/sandboxes/{id}/ports/{port}") };
    proxy::pass(caller, live, port, &format!("/{path}"), entrance, request).await
}

/// For a request whose path is all the guest's. `grant` says that it came to an origin of its own.
pub(super) async fn pass_whole(
    caller: Caller,
    live: ActivityGuard,
    port: u16,
    grant: Option<Grant>,
    request: Request,
) -> ApiResult<Response> {
    let entrance = grant.map_or(Entrance::Api { prefix: String::new() }, Entrance::Address);
    let path = request.uri().path().to_owned();
    proxy::pass(caller, live, port, &path, entrance, request).await
}

async fn connect(
    caller: Caller,
    live: ActivityGuard,
    port: u16,
    expires: Option<Instant>,
) -> ApiResult<(TcpStream, PortGuard)> {
    let slot = live.admit_port_connection()?;
    caller.count_as_port_connection()?;
    // A worker makes the socket.
    let mut permit = caller.admit_file_call().await?;
    let stream = live.sandbox.connect(port).await.map_err(|error| {
        let is_refused = error.code() == ErrorCode::NotFound && !live.sandbox.is_stopped();
        match live.to_failure(error, Failure::from) {
            failure if is_refused => failure.with_status(StatusCode::BAD_GATEWAY),
            failure => failure,
        }
    })?;
    let stream = TcpStream::from_std(stream).map_err(|cause| internal_error("watch a connection", cause))?;
    permit.set(Resources::default().with_descriptors(descriptors::PER_PORT_CONNECTION));
    Ok((stream, PortGuard { caller, live, expires, _slot: slot, _descriptors: permit }))
}

impl PortGuard {
    /// Resolves when the connection has to close, because its sandbox has stopped or its address has expired.
    async fn revoked(&self) {
        tokio::select! {
            () = self.live.stopped() => {}
            Some(()) = async { sleep_until(self.expires?).await; Some(()) } => {}
        }
    }

    fn client_timeout(&self) -> std::time::Duration {
        self.caller.service.settings.http.client_timeout.0
    }
}
