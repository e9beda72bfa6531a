//! Storing, listing and deleting a tenant's test data.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use stockade::ErrorCode;
use utoipa::{IntoParams, ToSchema};

use super::auth::{Caller, PathId};
use super::body::{BodyReader, Query};
use super::paging::PageSize;
use crate::logging::timestamp;
use crate::service::blobs::{BlobInfo, Draft, MAX_BLOB_BYTES};
use crate::service::failure::{ApiResult, Failure};

#[derive(Serialize, ToSchema)]
pub(super) struct Blob {
    /// The SHA-256 of its content, in hex.
    id: String,
    size: u64,
    #[schema(format = DateTime)]
    created: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Blobs {
    blobs: Vec<Blob>,
    /// The `after` of the next page, if there may be one.
    #[schema(required)]
    next: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct BlobQuery {
    /// The `next` of the page before.
    after: Option<String>,
    #[param(value_type = Option<u32>, minimum = 1, maximum = 1000)]
    #[serde(default)]
    limit: PageSize,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "only its schema is used")]
struct BlobContent(Vec<u8>);

fn describe(BlobInfo { id, size, created }: BlobInfo) -> Blob {
    Blob { id, size, created: timestamp(created) }
}

/// Store test data, of up to 256 MiB
///
/// A case names it as `stdin_blob` or `expected_blob`. It is kept until it is deleted.
#[utoipa::path(post, path = "/v1/blobs", operation_id = "create_blob", tag = "judging",
    request_body(content = Option<BlobContent>, content_type = "application/octet-stream"),
    responses((status = 201, description = "It is on the disk", body = Blob))
)]
pub(super) async fn create(caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<Blob>)> {
    let mut incoming =
        BodyReader::new(&caller, body, MAX_BLOB_BYTES.min(caller.service.settings.http.max_file.0))?;
    let (_permit, store) = (caller.admit_file_call().await?, &caller.service.state.blobs);
    let mut draft = Draft::begin(&**store, &caller.tenant).await?;
    while let Some(bytes) = incoming.next().await? {
        draft.write(&bytes).await?;
    }
    // On a task of its own, so that a client who hangs up leaves no file that the quota does not count.
    let (scope, own) = (&caller.scope, caller.clone());
    let stored = tokio::spawn(scope.run(async move { own.service.state.blobs.commit(draft).await })).await;
    let stored = stored.map_err(|cause| crate::service::internal_error("keep a blob", cause))??;
    Ok((StatusCode::CREATED, Json(describe(stored))))
}

/// List your blobs
#[utoipa::path(get, path = "/v1/blobs", operation_id = "list_blobs", tag = "judging", params(BlobQuery),
    responses((status = 200, description = "In the order of their ids", body = Blobs))
)]
pub(super) async fn list(
    caller: Caller,
    Query(BlobQuery { after, limit }): Query<BlobQuery>,
) -> ApiResult<Json<Blobs>> {
    let found =
        caller.service.state.blobs.list(&caller.tenant.name, after.unwrap_or_default(), limit.0).await?;
    let next = limit.last_of(&found).map(|last| last.id.clone());
    Ok(Json(Blobs { blobs: found.into_iter().map(describe).collect(), next }))
}

/// Describe a blob, so that it need not be sent again
#[utoipa::path(get, path = "/v1/blobs/{id}", operation_id = "get_blob", tag = "judging", responses(
    (status = 200, description = "You have it", body = Blob)
))]
pub(super) async fn show(caller: Caller, PathId(id): PathId) -> ApiResult<Json<Blob>> {
    let found = caller.service.state.blobs.get(&caller.tenant.name, &id).await?;
    found.map(|blob| Json(describe(blob))).ok_or_else(no_such_blob)
}

/// Delete a blob
#[utoipa::path(delete, path = "/v1/blobs/{id}", operation_id = "delete_blob", tag = "judging", responses(
    (status = 204, description = "It is gone. A job that has yet to read it fails")
))]
pub(super) async fn delete(caller: Caller, PathId(id): PathId) -> ApiResult<StatusCode> {
    let was_there = caller.service.state.blobs.delete(&caller.tenant, &id).await?;
    was_there.then_some(StatusCode::NO_CONTENT).ok_or_else(no_such_blob)
}

fn no_such_blob() -> Failure {
    Failure::new(ErrorCode::NotFound, "you have no such blob").at("id")
}
