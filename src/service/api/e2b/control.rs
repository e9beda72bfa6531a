//! Making a sandbox, connecting to it, moving its deadline and pausing it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use stockade::{ErrorCode, Image};

use super::listing::Description;
use super::not_supported;
use crate::service::api::auth::{Caller, PathId};
use crate::service::api::body::{self, JsonBody};
use crate::service::api::restore;
use crate::service::api::sandboxes::{self, NewSandbox};
use crate::service::expiry::Deadline;
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::LiveSandbox;
use crate::service::parking::{self, Cause};
use crate::service::tenants::Tenant;

/// The SDKs' defaults, which mean the tenant's first policy unless it has one of that name.
const DEFAULT_TEMPLATES: [&str; 2] = ["base", "code-interpreter-v1"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const KEEPING_MEMORY: &str = "a pause that keeps memory";
const FILES_ONLY: &str =
    "A pause keeps the files only. Ask for that with mode=\"filesystem\", or in older SDKs keep_memory=False";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Creation {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Map<String, Value>>,
    auto_resume: Value,
    paused_retention_seconds: Value,
    volume_mounts: Value,
    mcp: Value,
    iam: Value,
}

#[derive(Deserialize)]
pub(super) struct Connection {
    timeout: Option<u64>,
    memory: Option<bool>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(rename = "cpuCount")]
    cpu_count: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct NewTimeout {
    timeout: u64,
}

#[derive(Deserialize)]
pub(super) struct Pause {
    memory: Option<bool>,
}

/// The policy and the image that a template names. An image runs under the tenant's first policy.
pub(crate) fn resolve_template(tenant: &Tenant, name: &str) -> ApiResult<(Option<String>, Option<String>)> {
    let effective = tenant.effective();
    let policies = Vec::from_iter(effective.policies().iter().map(|policy| policy.name.as_str()));
    if policies.contains(&name) {
        return Ok((Some(name.into()), None));
    }
    if DEFAULT_TEMPLATES.contains(&name) {
        return Ok((policies.first().map(|first| (*first).into()), None));
    }
    match Image::canonical_name(name) {
        Ok(image) if tenant.may_name(&image) => Ok((None, Some(image))),
        _ => Err(Failure::new(ErrorCode::NotFound, "there is no such template").at("template").with_hint(
            format!("Name one of the policies {policies:?}, or an image that the operator allows"),
        )),
    }
}

/// Whether a value asks for anything.
fn is_on(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_on),
        _ => true,
    }
}

impl Creation {
    fn refuse_the_unsupported(&self, headers: &HeaderMap) -> ApiResult<()> {
        let options = [
            (self.auto_pause_memory == Some(true), KEEPING_MEMORY, FILES_ONLY),
            (
                is_on(&self.paused_retention_seconds),
                "pausedRetentionSeconds",
                "The operator sets paused_retention",
            ),
            (is_on(&self.volume_mounts), "volumeMounts", "Ask the operator for a policy with that mount"),
            (!self.mcp.is_null(), "mcp", "Start the server with a command"),
            (is_on(&self.iam), "iam", "Ask the operator for a policy with secrets"),
            (headers.contains_key("idempotency-key"), "Idempotency-Key", "List by metadata before a retry"),
        ];
        if let Some((_, what, hint)) = options.into_iter().find(|(is_asked_for, ..)| *is_asked_for) {
            return Err(not_supported(what).with_hint(hint));
        }
        // Every port is on the sandbox's loopback already.
        let mut network = self.network.iter().flatten().filter(|(key, _)| *key != "exposeLocalhostPorts");
        match network.find(|(_, value)| is_on(value)).map(|(key, _)| key.as_str()) {
            Some("allowPublicTraffic") => Err(not_supported("network.allowPublicTraffic").with_hint(
                "Send the traffic token, or get a signed address from /v1/sandboxes/{id}/addresses",
            )),
            Some(key) => Err(not_supported(&format!("network.{}", key.chars().take(40).collect::<String>()))
                .with_hint("The template's policy says which hosts it reaches")),
            None => Ok(()),
        }
    }
}

/// Without `seconds`, E2B's default, or the tenant's cap if that is less.
fn timeout(caller: &Caller, seconds: Option<u64>) -> ApiResult<Duration> {
    let max = caller.tenant.effective().config.max_sandbox_timeout.0;
    match seconds.map(Duration::from_secs) {
        Some(asked) if asked > max => {
            Err(Failure::invalid("timeout", format!("it is at most {} seconds here", max.as_secs()))
                .with_hint("Extend it later, or ask the operator to raise max_sandbox_timeout"))
        }
        asked => Ok(asked.unwrap_or(DEFAULT_TIMEOUT.min(max))),
    }
}

fn connected(caller: &Caller, live: &LiveSandbox) -> ApiResult<Json<Value>> {
    Ok(Json(Description::read(restore::describe_sandbox(live))?.with_tokens(caller)))
}

pub(super) async fn create(
    caller: Caller,
    headers: HeaderMap,
    JsonBody(asked): JsonBody<Creation>,
) -> ApiResult<(StatusCode, Json<Value>)> {
    asked.refuse_the_unsupported(&headers)?;
    let (policy, image) =
        resolve_template(&caller.tenant, asked.template.as_deref().unwrap_or(DEFAULT_TEMPLATES[0]))?;
    if asked.allow_internet_access == Some(false)
        && caller.tenant.effective().policy(policy.as_deref())?.policy.has_network()
    {
        return Err(not_supported("allow_internet_access=false under a policy that has a network")
            .with_hint("Name a policy without one as the template"));
    }
    let memory = asked.memory_mb.map(|size| ("memory", u64::from(size) << 20));
    let limits =
        BTreeMap::from_iter(memory.into_iter().chain(asked.cpu_count.map(|count| ("cpus", count.into()))));
    let request = json!({"policy": policy, "image": image, "limits": limits, "env": asked.env_vars, "labels": asked.metadata});
    let mut new: NewSandbox = body::read(request, "body")?;
    let (pauses, resumes_on_use) = (asked.auto_pause == Some(true), is_on(&asked.auto_resume));
    new.deadline =
        Some(Deadline { pauses, resumes_on_use, ..Deadline::after(timeout(&caller, asked.timeout)?) });
    new.has_e2b_account = true;
    Ok((StatusCode::CREATED, connected(&caller, &*sandboxes::make(&caller, new, None).await?)?))
}

/// It resumes a paused sandbox. A running one's deadline only moves later.
pub(super) async fn connect(
    caller: Caller,
    PathId(id): PathId,
    JsonBody(asked): JsonBody<Connection>,
) -> ApiResult<(StatusCode, Json<Value>)> {
    if asked.memory == Some(true) {
        return Err(not_supported(KEEPING_MEMORY).with_hint(FILES_ONLY));
    }
    if asked.memory_mb.or(asked.cpu_count).is_some() {
        return Err(
            not_supported("a change of memoryMB or cpuCount").with_hint("Set them when you make a sandbox")
        );
    }
    let timeout = timeout(&caller, asked.timeout)?;
    let (live, was_paused) = loop {
        let was_paused = restore::is_paused(&caller, &id).await?;
        let live = restore::find(&caller, &id).await?.mark_active();
        let moved =
            |old: Deadline| if was_paused || old.time_left() < timeout { old.moved(timeout) } else { old };
        match live.set_deadline(|deadline| deadline.map(moved)).await {
            // A pause came between the two.
            Err(_) if live.is_paused.load(Ordering::Relaxed) => {}
            outcome => break outcome.map(|()| (live, was_paused))?,
        }
    };
    Ok((if was_paused { StatusCode::CREATED } else { StatusCode::OK }, connected(&caller, &live)?))
}

pub(super) async fn set_timeout(
    caller: Caller,
    PathId(id): PathId,
    JsonBody(asked): JsonBody<NewTimeout>,
) -> ApiResult<StatusCode> {
    let timeout = timeout(&caller, Some(asked.timeout))?;
    let live = restore::find_unless_paused(&caller, &id).await?.mark_active();
    live.set_deadline(|old| Some(old.map_or(Deadline::after(timeout), |it| it.moved(timeout)))).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn pause(
    caller: Caller,
    PathId(id): PathId,
    JsonBody(asked): JsonBody<Pause>,
) -> ApiResult<StatusCode> {
    if asked.memory == Some(true) {
        return Err(not_supported(KEEPING_MEMORY).with_hint(FILES_ONLY));
    }
    if !restore::is_paused(&caller, &id).await? {
        let (live, _permit) =
            (restore::find(&caller, &id).await?.mark_active(), caller.admit_file_call().await?);
        let paused = parking::pause(&caller.service, &caller.tenant, &live, Cause::Request).await;
        if paused.map_err(|error| live.to_failure(error, not_paused))? {
            return Ok(StatusCode::NO_CONTENT);
        }
    }
    Err(Failure::new(ErrorCode::AlreadyExists, "the sandbox is paused already"))
}

/// The SDKs take a 404 for a sandbox that is gone, and a 409 for one that is paused.
fn not_paused(error: stockade::Error) -> Failure {
    match Failure::from(error) {
        failure if matches!(failure.status().as_u16(), 404 | 409) => {
            failure.with_status(StatusCode::BAD_REQUEST)
        }
        failure => failure,
    }
}
