//! What only other nodes can ask, on the socket that needs a certificate of the cluster's.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;

use super::ServiceState;
use super::body::Query;
use crate::service::failure::ApiResult;

/// A guest's server can answer with the status too, but no header of its own that starts like this is passed on.
const MISDIRECTED: &str = "stockade-misdirected";

/// Marks a request that came from another node.
#[derive(Clone)]
pub(crate) struct FromPeer;

/// A later release may send more fields.
#[derive(Deserialize)]
pub(super) struct Recall {
    tenant: String,
    waiting_with: Option<u32>,
}

/// Says that this node has done nothing with the request, and that another has to take it.
pub(super) fn misdirected() -> Response {
    (StatusCode::MISDIRECTED_REQUEST, [(MISDIRECTED, "true")]).into_response()
}

pub(super) fn is_misdirected<B>(response: &axum::http::Response<B>) -> bool {
    response.headers().contains_key(MISDIRECTED)
}

/// Gives back the idle part of a tenant's grant. The answer is 200 if there was any.
pub(super) async fn recall(
    State(service): ServiceState,
    Query(recall): Query<Recall>,
) -> ApiResult<StatusCode> {
    let table = service.tenants.table();
    let Some((cluster, tenant)) = service.state.cluster().zip(table.tenants.get(&recall.tenant)) else {
        return Ok(StatusCode::NO_CONTENT);
    };
    Ok(if cluster.give_back(tenant, recall.waiting_with).await? {
        StatusCode::OK
    } else {
        StatusCode::NO_CONTENT
    })
}
