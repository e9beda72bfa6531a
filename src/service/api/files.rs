//! A long-lived sandbox's files. Every path is the guest's, and is opened inside the sandbox.

use std::os::unix::ffi::OsStrExt;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde::{Deserialize, Serialize};
use stockade::{ChangeKind, Error, ErrorCode, FileKind, Stage};
use utoipa::{IntoParams, ToSchema};

use super::auth::{Caller, TenantSandbox};
use super::body::{self, BodyReader, GuestPath, Query};
use super::events::escaped_length;
use crate::logging::timestamp;
use crate::service::admission::Resources;
use crate::service::failure::{ApiResult, Failure};
use crate::service::internal_error;
use crate::service::live_sandboxes::ActivityGuard;
use crate::service::reservation::Reservation;

/// The patch worker's own memory. It also holds the old and the new version of each file, up to the disk
/// limit.
const PATCH_WORKER_MEMORY: u64 = 64 << 20;

/// Measured as JSON.
const MAX_LISTING_BYTES: usize = 16 << 20;

/// All but the unreserved characters of RFC 3986.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct PathQuery {
    /// Relative to the workspace, or absolute as the guest sees it.
    #[param(min_length = 1, example = "notes.txt", value_type = String)]
    path: GuestPath,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct FolderQuery {
    /// Without it, the workspace.
    #[param(min_length = 1, example = ".", nullable = false, value_type = Option<String>)]
    path: Option<GuestPath>,
}

impl FolderQuery {
    pub fn into_path(self) -> std::path::PathBuf {
        self.path.map_or(".".into(), |path| path.0)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct RemoveQuery {
    /// Relative to the workspace, or absolute as the guest sees it.
    #[param(min_length = 1, example = "notes.txt", value_type = String)]
    path: GuestPath,
    /// Also remove all that a folder holds.
    #[serde(default)]
    #[param(required = false)]
    recursive: bool,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Stat {
    /// `file`, `folder`, `link` or `other`.
    #[schema(value_type = String)]
    kind: FileKind,
    size: u64,
    /// The permission bits, as a number.
    mode: u32,
    #[schema(format = DateTime)]
    modified: String,
}

#[derive(Serialize, ToSchema)]
struct Entry {
    /// With replacement characters if it is not UTF-8.
    name: String,
    /// Only for a name that is not UTF-8: its bytes, percent-encoded, to go into a query's `path` as they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    escaped_name: Option<String>,
    #[serde(flatten)]
    stat: Stat,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Listing {
    entries: Vec<Entry>,
}

#[derive(Serialize, ToSchema)]
struct Change {
    path: String,
    /// `created`, `modified`, `deleted` or `renamed`.
    #[schema(value_type = String)]
    kind: ChangeKind,
    /// The file that it was renamed or copied from.
    from: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Changes {
    changes: Vec<Change>,
}

/// Raw bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub(super) struct Content(#[expect(dead_code, reason = "only its schema is used")] Vec<u8>);

pub(super) fn failure_at<'a>(live: &'a ActivityGuard, field: &'a str) -> impl Fn(Error) -> Failure + 'a {
    move |error| live.to_failure(error, |error| Failure::from(error).at(field))
}

fn escaped_name(entry: &stockade::DirEntry) -> Option<String> {
    entry.name.to_str().is_none().then(|| percent_encode(entry.name.as_bytes(), RESERVED).to_string())
}

/// The most memory that the sandbox's files can take.
pub(super) fn disk_in_memory(live: &ActivityGuard) -> u64 {
    live.policy.policy.disk_in_memory()
}

/// Reserves `growth` bytes for a call that changes files, and afterwards measures the sandbox's memory again.
pub(super) async fn with_reservation<T>(
    caller: &Caller,
    live: &ActivityGuard,
    growth: u64,
    call: impl Future<Output = ApiResult<T>>,
) -> ApiResult<T> {
    let need = Resources::file_call(growth.min(caller.tenant.account.max_memory()));
    let reservation = Reservation::from(live.account.claim(need).await?);
    let result = call.await;
    reservation.release().await;
    result
}

/// `body_faults` are the errors at the end that the content causes, and not the path.
pub(super) async fn upload(
    live: &ActivityGuard,
    open: impl Future<Output = stockade::Result<stockade::FileWriter>>,
    mut incoming: BodyReader,
    body_faults: &[ErrorCode],
) -> ApiResult<()> {
    let mut writer = open.await.map_err(failure_at(live, "path"))?;
    while let Some(bytes) = incoming.next().await? {
        writer.write(bytes).await.map_err(failure_at(live, "body"))?;
    }
    writer.finish().await.map_err(|error| {
        failure_at(live, if body_faults.contains(&error.code()) { "body" } else { "path" })(error)
    })
}

/// Content that will be in a tmpfs cannot be larger than the memory that the tenant can reserve.
pub(super) fn max_upload(caller: &Caller, live: &ActivityGuard) -> u64 {
    let is_on_disk = Some(disk_in_memory(live)) < live.policy.policy.limits_of(Stage::Run).disk;
    let room = if is_on_disk { u64::MAX } else { caller.tenant.account.max_memory() };
    caller.service.settings.http.max_file.0.min(room)
}

pub(super) fn file_body(caller: &Caller, live: &ActivityGuard, body: Body) -> ApiResult<BodyReader> {
    BodyReader::new(caller, body, max_upload(caller, live))
}

/// Streams `reader`, and cuts it short beyond `http.max_file`. `held` lives as long as the stream.
pub(super) fn download(
    caller: &Caller,
    reader: stockade::FileReader,
    content_type: &'static str,
    held: impl Send + 'static,
) -> Response {
    let room = caller.service.settings.http.max_file.0;
    let chunks = futures_util::stream::try_unfold((reader, room, held), async |(mut reader, room, held)| {
        let Some(chunk) = reader.next_chunk().await? else { return Ok(None) };
        let room = room.checked_sub(chunk.len() as u64);
        let room =
            room.ok_or_else(|| Error::new(ErrorCode::TooLarge, "the download is over http.max_file"))?;
        Ok::<_, Error>(Some((chunk, (reader, room, held))))
    });
    // A guest chose the bytes, so a browser must not render them as a page.
    let headers = [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, Body::from_stream(chunks)).into_response()
}

/// Download a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", operation_id = "read_file", tag = "files", params(PathQuery), responses(
    (status = 200, description = "Its bytes", body = Content, content_type = "application/octet-stream")
))]
pub(super) async fn read(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<PathQuery>,
) -> ApiResult<Response> {
    let sandbox = live.sandbox.clone();
    send_file(caller, live, &sandbox, &query.path.0).await
}

/// `sandbox` is a handle on `live`, which may have a user of its own.
pub(super) async fn send_file(
    caller: Caller,
    live: ActivityGuard,
    sandbox: &stockade::Sandbox,
    path: &std::path::Path,
) -> ApiResult<Response> {
    let permit = caller.admit_file_call().await?;
    let reader = sandbox.open_file(path).await.map_err(failure_at(&live, "path"))?;
    let (size, max_bytes) = (reader.size(), caller.service.settings.http.max_file.0);
    if size > max_bytes {
        let why = format!("the file has {size} bytes, and the limit for one transfer is {max_bytes}");
        return Err(Failure::new(ErrorCode::TooLarge, why).at("path").with_hint("Split it"));
    }
    let response = download(&caller, reader, "application/octet-stream", (live, permit));
    Ok(([(header::CONTENT_LENGTH, size)], response).into_response())
}

/// Upload a file
///
/// It appears whole, with its parent folders, or not at all.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", operation_id = "write_file", tag = "files", params(PathQuery),
    request_body(content = Option<Content>, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is in place"))
)]
pub(super) async fn write(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<PathQuery>,
    body: Body,
) -> ApiResult<StatusCode> {
    let incoming = file_body(&caller, &live, body)?;
    let growth = incoming.length().unwrap_or(u64::MAX).min(disk_in_memory(&live));
    let upload = upload(&live, live.sandbox.create_file(&query.path.0), incoming, &[ErrorCode::TooLarge]);
    with_reservation(&caller, &live, growth.max(1), upload).await.map(|()| StatusCode::NO_CONTENT)
}

/// Remove a file, a link or a folder
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", operation_id = "remove_file", tag = "files", params(RemoveQuery),
    responses((status = 204, description = "It is gone"))
)]
pub(super) async fn remove(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<RemoveQuery>,
) -> ApiResult<StatusCode> {
    let call = async {
        let (sandbox, path) = (&live.sandbox, &query.path.0);
        let removed =
            if query.recursive { sandbox.remove_all(path).await } else { sandbox.remove(path).await };
        removed.map_err(failure_at(&live, "path"))
    };
    with_reservation(&caller, &live, 0, call).await.map(|()| StatusCode::NO_CONTENT)
}

/// List a folder
#[utoipa::path(get, path = "/v1/sandboxes/{id}/dir", operation_id = "list_dir", tag = "files", params(FolderQuery), responses(
    (status = 200, description = "Sorted by name. Links are not followed", body = Listing)
))]
pub(super) async fn list(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<FolderQuery>,
) -> ApiResult<Response> {
    let _lock = caller.tenant.list_lock.lock().await;
    let _permit = caller.admit_file_call().await?;
    let entries = live.sandbox.list_dir(query.into_path()).await.map_err(failure_at(&live, "path"))?;
    let length = |entry: &stockade::DirEntry| {
        100 + escaped_length(entry.name.to_string_lossy().as_bytes())
            + escaped_name(entry).map_or(0, |name| 20 + name.len())
    };
    if entries.iter().map(length).sum::<usize>() > MAX_LISTING_BYTES {
        let why =
            format!("the listing is over {} MiB. List the folder with a command", MAX_LISTING_BYTES >> 20);
        return Err(Failure::new(ErrorCode::TooLarge, why).at("path"));
    }
    caller.reserve_body_bytes(0)?;
    let describe = |entry: stockade::DirEntry| Entry {
        name: entry.name.to_string_lossy().into(),
        escaped_name: escaped_name(&entry),
        stat: Stat {
            kind: entry.kind,
            size: entry.size,
            mode: entry.mode,
            modified: timestamp(entry.modified),
        },
    };
    let respond =
        move || Json(Listing { entries: entries.into_iter().map(describe).collect() }).into_response();
    Ok(tokio::task::spawn_blocking(respond)
        .await
        .map_err(|cause| internal_error("write a listing", cause))?)
}

/// Make a folder and its parents
#[utoipa::path(put, path = "/v1/sandboxes/{id}/dir", tag = "files", params(PathQuery), responses(
    (status = 204, description = "It exists")
))]
pub(super) async fn make_dir(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<PathQuery>,
) -> ApiResult<StatusCode> {
    let call = async { live.sandbox.make_dir(&query.path.0).await.map_err(failure_at(&live, "path")) };
    with_reservation(&caller, &live, 1, call).await.map(|()| StatusCode::NO_CONTENT)
}

/// Remove a folder, as `DELETE` on `files` does
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/dir", tag = "files", params(RemoveQuery), responses(
    (status = 204, description = "It is gone")
))]
pub(super) async fn remove_dir(
    caller: Caller,
    sandbox: TenantSandbox,
    query: Query<RemoveQuery>,
) -> ApiResult<StatusCode> {
    remove(caller, sandbox, query).await
}

/// Describe what is at a path, following links
#[utoipa::path(get, path = "/v1/sandboxes/{id}/stat", tag = "files", params(PathQuery), responses(
    (status = 200, description = "What is there", body = Stat)
))]
pub(super) async fn stat(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    Query(query): Query<PathQuery>,
) -> ApiResult<Json<Stat>> {
    let _permit = caller.admit_file_call().await?;
    let found = live.sandbox.stat(&query.path.0).await.map_err(failure_at(&live, "path"))?;
    Ok(Json(Stat {
        kind: found.kind,
        size: found.size,
        mode: found.mode,
        modified: timestamp(found.modified),
    }))
}

/// Apply a unified diff, whole or not at all
#[utoipa::path(post, path = "/v1/sandboxes/{id}/patch", operation_id = "apply_patch", tag = "files",
    request_body(content = String, content_type = "text/plain", example = "--- /dev/null\n+++ a.txt\n@@ -0,0 +1 @@\n+hi\n"),
    responses((status = 200, description = "What it changed", body = Changes))
)]
pub(super) async fn patch(
    caller: Caller,
    TenantSandbox(live): TenantSandbox,
    body: Body,
) -> ApiResult<Json<Changes>> {
    let diff = body::read_all(&caller, body).await?;
    let call = async { live.sandbox.apply_patch(diff).await.map_err(failure_at(&live, "body")) };
    let changes = with_reservation(&caller, &live, disk_in_memory(&live) + PATCH_WORKER_MEMORY, call).await?;
    let text = |path: std::path::PathBuf| path.to_string_lossy().into_owned();
    let describe = |change: stockade::Change| Change {
        path: text(change.path),
        kind: change.kind,
        from: change.from.map(text),
    };
    Ok(Json(Changes { changes: changes.into_iter().map(describe).collect() }))
}
