//! A folder of a long-lived sandbox as a tar stream. A worker in the sandbox packs and unpacks it.

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;

use stockade::ErrorCode;

use super::auth::{Caller, TenantSandbox};
use super::body::Query;
use super::files::{
    Content, FolderQuery, disk_in_memory, download, failure_at, file_body, upload, with_reservation,
};
use crate::service::failure::ApiResult;

/// Download a folder as an uncompressed tar archive
///
/// Its names are relative to the folder. A guest chose all of it, so unpack it with care. If it fails half way, the
/// response is cut short.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/tar", operation_id = "read_archive", tag = "files", params(FolderQuery),
    responses((status = 200, description = "The archive", body = Content, content_type = "application/x-tar"))
)]
pub(super) async fn read(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<FolderQuery>,
) -> ApiResult<Response> {
    let permit = caller.admit_file_call().await?;
    let reader = live.sandbox.read_archive(query.into_path()).await.map_err(failure_at(&live, "path"))?;
    Ok(download(&caller, reader, "application/x-tar", (live, permit)))
}

/// Unpack an uncompressed tar archive into a folder
///
/// The folder is made if need be. Each entry replaces a file or a link of its name. An archive that is malformed, or
/// has a name that leads out of the folder, changes nothing.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/tar", operation_id = "write_archive", tag = "files", params(FolderQuery),
    request_body(content = Option<Content>, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is unpacked"))
)]
pub(super) async fn write(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<FolderQuery>,
    body: Body,
) -> ApiResult<StatusCode> {
    let incoming = file_body(&caller, &live, body)?;
    let body_faults = [ErrorCode::TooLarge, ErrorCode::InvalidRequest];
    let unpack = upload(&live, live.sandbox.write_archive(query.into_path()), incoming, &body_faults);
    // Its length does not bound what it adds: each name costs the kernel more than its header.
    with_reservation(&caller, &live, disk_in_memory(&live), unpack).await.map(|()| StatusCode::NO_CONTENT)
}
