//! The calls of `filesystem.Filesystem` that do not watch.

use std::path::Path;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use stockade::{Described, Error, ErrorCode, FileKind};

use super::connect::Message;
use super::guest::Guest;
use crate::logging::timestamp;
use crate::service::api::files::{failure_at, with_reservation};
use crate::service::api::offload;
use crate::service::failure::{ApiResult, Failure};

/// Measured as JSON.
const MAX_LISTING_BYTES: usize = 16 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct PathRequest {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
pub(super) struct Move {
    source: String,
    destination: String,
}

fn is_missing(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::NotFound | ErrorCode::NotAFolder)
}

/// A link has the type of its target. The SDKs leave out of a listing what has no type.
fn entry(top: &Path, Described { path, metadata, owner, group, link }: &Described) -> Value {
    let path = std::path::PathBuf::from_iter(top.iter().chain(path));
    let (kind, first) = match metadata.kind {
        FileKind::Link => (link.as_ref().and_then(|(_, kind)| *kind).unwrap_or(FileKind::Link), 'L'),
        kind => (kind, if kind == FileKind::Folder { 'd' } else { '-' }),
    };
    let bit =
        |(index, letter): (usize, char)| if metadata.mode & (0o400 >> index) == 0 { '-' } else { letter };
    json!({
        "name": path.file_name().unwrap_or(path.as_os_str()).to_string_lossy(),
        "type": match kind {
            FileKind::File => "FILE_TYPE_FILE",
            FileKind::Folder => "FILE_TYPE_DIRECTORY",
            FileKind::Link => "FILE_TYPE_SYMLINK",
            _ => "FILE_TYPE_UNSPECIFIED",
        },
        "path": path.to_string_lossy(),
        "size": metadata.size.to_string(),
        "mode": metadata.mode & 0o777,
        "permissions": String::from_iter([first].into_iter().chain("rwxrwxrwx".char_indices().map(bit))),
        "owner": owner,
        "group": group,
        "modifiedTime": timestamp(metadata.modified),
        "symlinkTarget": link.as_ref().map(|(target, _)| target.to_string_lossy()),
        "isSymlink": link.is_some(),
    })
}

/// `None` if nothing is there.
async fn look_up(guest: &Guest, path: &Path) -> ApiResult<Option<Value>> {
    let _permit = guest.caller.admit_file_call().await?;
    match guest.files.describe(path, 0).await {
        Err(error) if is_missing(&error) && !guest.files.is_stopped() => Ok(None),
        found => Ok(found.map_err(failure_at(&guest.live, "path"))?.first().map(|found| entry(path, found))),
    }
}

async fn respond_with_entry(guest: &Guest, path: &Path) -> ApiResult<Json<Value>> {
    let missing = || Failure::new(ErrorCode::NotFound, format!("{path:?} does not exist")).at("path");
    Ok(Json(json!({"entry": look_up(guest, path).await?.ok_or_else(missing)?})))
}

pub(super) async fn stat(guest: Guest, Message(asked): Message<PathRequest>) -> ApiResult<Json<Value>> {
    respond_with_entry(&guest, &guest.locate(asked.path)).await
}

pub(super) async fn make_dir(guest: Guest, Message(asked): Message<PathRequest>) -> ApiResult<Json<Value>> {
    let path = guest.locate(asked.path);
    match look_up(&guest, &path).await? {
        Some(found) if found["type"] == "FILE_TYPE_DIRECTORY" => {
            return Err(Failure::new(ErrorCode::AlreadyExists, format!("the folder {path:?} exists")));
        }
        Some(_) => return Err(Failure::invalid("path", format!("{path:?} exists, and is no folder"))),
        None => {}
    }
    let call = async { guest.files.make_dir(&path).await.map_err(failure_at(&guest.live, "path")) };
    with_reservation(&guest.caller, &guest.live, 1, call).await?;
    respond_with_entry(&guest, &path).await
}

pub(super) async fn rename(guest: Guest, Message(asked): Message<Move>) -> ApiResult<Json<Value>> {
    let (from, to) = (guest.locate(asked.source), guest.locate(asked.destination));
    let call = async { guest.files.rename(from, &to).await.map_err(failure_at(&guest.live, "path")) };
    with_reservation(&guest.caller, &guest.live, 1, call).await?;
    respond_with_entry(&guest, &to).await
}

/// What is missing is no error.
pub(super) async fn remove(guest: Guest, Message(asked): Message<PathRequest>) -> ApiResult<Json<Value>> {
    let call = async {
        match guest.files.remove_all(guest.locate(asked.path)).await {
            Err(error) if is_missing(&error) && !guest.files.is_stopped() => Ok(()),
            removed => removed.map_err(failure_at(&guest.live, "path")),
        }
    };
    with_reservation(&guest.caller, &guest.live, 0, call).await.map(|()| Json(json!({})))
}

pub(super) async fn list(guest: Guest, Message(asked): Message<PathRequest>) -> ApiResult<Response> {
    let (caller, path) = (&guest.caller, guest.locate(asked.path));
    let _lock = caller.tenant.list_lock.lock().await;
    let _permit = caller.admit_file_call().await?;
    let found =
        guest.files.describe(&path, asked.depth.max(1)).await.map_err(failure_at(&guest.live, "path"))?;
    caller.reserve_body_bytes(0)?;
    offload::if_large(found.len() * 256, || {
        let mut body = String::from(r#"{"entries":["#);
        for (index, found) in found.iter().enumerate() {
            body.extend((index > 0).then_some(','));
            body += &entry(&path, found).to_string();
            if body.len() > MAX_LISTING_BYTES {
                let why = format!("the listing is over {} MiB", MAX_LISTING_BYTES >> 20);
                return Err(Failure::new(ErrorCode::TooLarge, why)
                    .at("path")
                    .with_hint("List it with a command"));
            }
        }
        Ok(([("content-type", "application/json")], body + "]}").into_response())
    })
}
