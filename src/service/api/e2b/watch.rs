//! The calls of `filesystem.Filesystem` that watch a folder, as a stream or by polling.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use stockade::{ErrorCode, Watch, WatchEvent, WatchEventKind};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connect::{self, Message};
use super::guest::{Guest, Running};
use crate::service::admission::Resources;
use crate::service::api::auth::Caller;
use crate::service::api::files::failure_at;
use crate::service::failure::{ApiResult, Failure};
use crate::service::sandbox_account::Claim;
use crate::service::{keys, lock};

const MAX_WATCHES: usize = 16;
/// The most that a watch's worker keeps, with the kernel's queue of events.
const WATCH_MEMORY: u64 = 32 << 20;
/// For one poll. The rest comes with the next.
const MAX_EVENTS_BYTES: usize = 1 << 20;
const BYTES_PER_EVENT: usize = 48;

pub(super) struct Watchers {
    slots: Arc<Semaphore>,
    polled: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Watcher>>>>,
}

struct Watcher {
    watch: Watch,
    _slot: OwnedSemaphorePermit,
    _claim: Claim,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct NewWatch {
    path: String,
    recursive: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WatcherId {
    watcher_id: String,
}

impl Default for Watchers {
    fn default() -> Self {
        Self { slots: Semaphore::new(MAX_WATCHES).into(), polled: Mutex::default() }
    }
}

impl Watcher {
    async fn start(guest: &Guest, asked: NewWatch) -> ApiResult<Self> {
        let live = &guest.live;
        let slot = live.e2b.watchers.slots.clone().try_acquire_owned().map_err(|_| {
            Failure::over_quota(format!("the sandbox has {MAX_WATCHES} watches")).with_hint("Stop one")
        })?;
        let claim = live.account.claim(Resources::file_call(WATCH_MEMORY)).await?;
        let watch = guest.files.watch(guest.locate(asked.path), asked.recursive).await;
        Ok(Self { watch: watch.map_err(failure_at(live, "path"))?, _slot: slot, _claim: claim })
    }
}

fn describe((path, kind): &WatchEvent) -> Value {
    let kind = match kind {
        WatchEventKind::Created => "EVENT_TYPE_CREATE",
        WatchEventKind::Written => "EVENT_TYPE_WRITE",
        WatchEventKind::Removed => "EVENT_TYPE_REMOVE",
        WatchEventKind::Renamed => "EVENT_TYPE_RENAME",
        WatchEventKind::AttributesChanged => "EVENT_TYPE_CHMOD",
    };
    json!({"name": path.to_string_lossy(), "type": kind})
}

fn no_such_watcher() -> Failure {
    Failure::new(
        ErrorCode::NotFound,
        "there is no such watcher. A pause or a restart of the service ends them",
    )
}

pub(super) async fn follow(guest: Guest, Message(asked): Message<NewWatch>) -> ApiResult<Response> {
    guest.caller.count_as_port_connection()?;
    let watcher = Watcher::start(&guest, asked).await?;
    guest.caller.exempt_from_drain();
    let events = stream::unfold((watcher, guest.live), async |(mut watcher, live)| {
        let event = watcher.watch.next().await.map_err(failure_at(&live, "path"));
        Some((event.map(|event| json!({"filesystem": describe(&event)})), (watcher, live)))
    });
    let start = stream::iter([Ok(json!({"start": {}}))]);
    Ok(connect::respond(guest.caller, &json!({"keepalive": {}}), start.chain(events)))
}

pub(super) async fn create(guest: Guest, Message(asked): Message<NewWatch>) -> ApiResult<Json<Value>> {
    let (id, watcher) = (keys::new_id()?, Watcher::start(&guest, asked).await?);
    lock(&guest.live.e2b.watchers.polled).insert(id.clone(), Arc::new(watcher.into()));
    Ok(Json(json!({"watcherId": id})))
}

pub(super) async fn events(
    caller: Caller,
    Running(live): Running,
    Message(asked): Message<WatcherId>,
) -> ApiResult<Json<Value>> {
    let watcher =
        lock(&live.e2b.watchers.polled).get(&asked.watcher_id).cloned().ok_or_else(no_such_watcher)?;
    let (mut watcher, mut events, mut size) = (watcher.lock().await, Vec::new(), 0);
    while size < MAX_EVENTS_BYTES {
        match watcher.watch.next_waiting().await {
            Ok(Some(event)) => {
                size += BYTES_PER_EVENT + event.0.as_os_str().len();
                events.push(event);
            }
            Err(error) if events.is_empty() => return Err(failure_at(&live, "path")(error)),
            // The next poll gets the same error.
            _ => break,
        }
    }
    caller.throttle_bytes(size).await;
    Ok(Json(json!({"events": Vec::from_iter(events.iter().map(describe))})))
}

pub(super) async fn remove(
    Running(live): Running,
    Message(asked): Message<WatcherId>,
) -> ApiResult<Json<Value>> {
    lock(&live.e2b.watchers.polled)
        .remove(&asked.watcher_id)
        .map(|_| Json(json!({})))
        .ok_or_else(no_such_watcher)
}
