//! Saving, listing and deleting a tenant's snapshots.

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use super::auth::{Caller, PathId, TenantSandbox};
use super::body;
use crate::logging::timestamp;
use crate::service::failure::{ApiResult, Failure};
use crate::service::store::{MAX_SNAPSHOTS, SnapshotInfo};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NoFields {}

#[derive(Serialize, ToSchema)]
pub(super) struct Snapshot {
    /// Opaque and unguessable.
    id: String,
    /// The bytes that count against your quota.
    size: u64,
    #[schema(format = DateTime)]
    created: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Snapshots {
    snapshots: Vec<Snapshot>,
}

fn describe(saved: SnapshotInfo) -> Snapshot {
    Snapshot { id: saved.id, size: saved.size, created: timestamp(saved.created) }
}

/// Save a sandbox's workspace, home folder and list of packages
///
/// Once this is answered, the snapshot outlasts a crash of the service or its host.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", operation_id = "save_snapshot", tag = "snapshots", responses(
    (status = 201, description = "The new snapshot", body = Snapshot)
))]
pub(super) async fn save(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    _: body::JsonBody<NoFields>,
) -> ApiResult<(StatusCode, Json<Snapshot>)> {
    let (store, tenant) = (&caller.service.state.snapshots, &caller.tenant);
    let _lock = tenant.save_lock.lock().await;
    let _permit = caller.admit_file_call().await?;
    let kept = store.list(&tenant.name).await?;
    if kept.len() >= MAX_SNAPSHOTS {
        return Err(Failure::over_quota(format!("you are at the cap of {MAX_SNAPSHOTS} snapshots"))
            .with_hint("Delete one"));
    }
    let max_bytes = tenant
        .effective()
        .config
        .max_snapshot_bytes
        .0
        .saturating_sub(kept.iter().map(|saved| saved.size).sum());
    let saved = store.save(tenant, &live, max_bytes).await;
    Ok((StatusCode::CREATED, Json(describe(saved.map_err(|error| live.to_failure(error, Failure::from))?))))
}

/// List your snapshots
#[utoipa::path(get, path = "/v1/snapshots", operation_id = "list_snapshots", tag = "snapshots", responses(
    (status = 200, description = "Oldest first", body = Snapshots)
))]
pub(super) async fn list(caller: Caller) -> ApiResult<Json<Snapshots>> {
    let _permit = caller.admit_file_call().await?;
    let kept = caller.service.state.snapshots.list(&caller.tenant.name).await?;
    Ok(Json(Snapshots { snapshots: kept.into_iter().map(describe).collect() }))
}

/// Delete a snapshot
#[utoipa::path(delete, path = "/v1/snapshots/{id}", operation_id = "delete_snapshot", tag = "snapshots", responses(
    (status = 204, description = "It is gone. Sandboxes that were made from it keep their files")
))]
pub(super) async fn delete(caller: Caller, PathId(id): PathId) -> ApiResult<StatusCode> {
    let _permit = caller.admit_file_call().await?;
    caller
        .service
        .state
        .snapshots
        .delete(&caller.tenant.name, &id)
        .await
        .map_err(|error| Failure::from(error).at("id"))?;
    Ok(StatusCode::NO_CONTENT)
}
