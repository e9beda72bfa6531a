//! Making, forking, listing and stopping long-lived sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stockade::{ErrorCode, Image, Limits, Policy, Stage};
use utoipa::ToSchema;

use super::auth::{Caller, PathId, TenantSandbox};
use super::body::JsonBody;
use super::image_choice::ImageChoice;
use super::job::Job;
use super::labels::checked;
use super::limits::RequestedLimits;
use super::openapi::results;
use super::{e2b, packages, restore, routing};
use crate::logging::timestamp;
use crate::service::admission::{Permit, Resources};
use crate::service::cluster::Place;
use crate::service::descriptors::{self, PER_FILE_CALL};
use crate::service::expiry::Deadline;
use crate::service::failure::{ApiResult, Failure};
use crate::service::images;
use crate::service::live_sandboxes::{Listed, LiveSandbox, QuotaSlot, Registration};
use crate::service::parking::{self, ParkedSandbox};
use crate::service::state::Deployment;

/// A sandbox keeps these in the service's memory.
const MAX_SETTINGS_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewSandbox {
    /// The name of one of your policies. Without it, that is the first.
    policy: Option<String>,
    limits: Option<RequestedLimits>,
    /// An image to be its root, such as `python:3.12`. It is pulled if need be.
    image: Option<String>,
    /// Its default user, in place of the image's: `NAME` or `UID`, with `:GROUP` or `:GID` if need be.
    user: Option<String>,
    /// Whether its jobs can name any user, root included. It can only narrow the policy.
    allow_root: Option<bool>,
    /// The id of a snapshot to resume. Its packages are installed too, unless `packages` is given.
    snapshot: Option<String>,
    /// Packages for all of its commands, such as `numpy==2.*`. A failed install is a 400.
    #[schema(max_items = 64)]
    packages: Option<Vec<String>>,
    /// The language that `packages` are for.
    language: Option<String>,
    /// Environment variables for its jobs, its shell and its interpreters.
    env: Option<BTreeMap<String, String>>,
    /// The folder that they start in. A relative one is beneath the workspace.
    cwd: Option<String>,
    /// Strings for your own use, which come back with the sandbox.
    labels: Option<BTreeMap<String, String>>,
    /// These two are only for E2B's routes.
    #[serde(skip)]
    pub deadline: Option<Deadline>,
    #[serde(skip)]
    pub has_e2b_account: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewFork {
    /// In place of the original's.
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Sandbox {
    /// Opaque and unguessable.
    id: String,
    policy: String,
    /// What each of its commands gets.
    #[schema(value_type = RequestedLimits)]
    limits: Limits,
    #[schema(format = DateTime)]
    created: String,
    #[schema(required = false)]
    labels: BTreeMap<String, String>,
    /// Where jobs start, and what a relative path is beneath: `/workspace`, or an image's `WORKDIR`.
    #[schema(required = false)]
    workspace: String,
    /// The full name of its image, unless that is a path on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    image: Option<String>,
    /// The digest of its image.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    digest: Option<String>,
    /// In an image, who runs the file calls and each job that names no user.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    user: Option<String>,
    #[schema(required = false, value_type = results::Enforced)]
    enforced: stockade::Enforced,
    /// When it came back from a restart of the service, with its files and without its processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, format = DateTime)]
    restored: Option<String>,
    /// A restart of the service or a pause saved it, and its next use will restore it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub parked: bool,
    /// It was paused through E2B's routes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub paused: bool,
    /// The end that E2B's routes have set for it, or when it was paused. With one, it does not stop when it is idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false, format = DateTime)]
    pub deadline: Option<String>,
    /// Whether it is paused at its `deadline`, and not deleted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pauses_at_deadline: bool,
    /// Whether E2B's routes end a pause without being asked to.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    resumes_on_use: bool,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Sandboxes {
    #[schema(value_type = Vec<Sandbox>)]
    sandboxes: Vec<Value>,
}

pub(super) fn describe(live: &LiveSandbox) -> Sandbox {
    let (image, digest) = live.sandbox.base_image().map(|image| (image.name, image.digest)).unzip();
    let deadline = live.deadline();
    Sandbox {
        id: live.id.clone(),
        policy: live.policy.name.clone(),
        limits: live.policy.policy.limits_of(Stage::Run),
        created: timestamp(live.created),
        labels: live.labels.clone(),
        workspace: live.sandbox.workspace().to_string_lossy().into(),
        image: image.filter(|name| images::is_shown(name)),
        digest,
        user: live.sandbox.user().map(Into::into),
        enforced: live.sandbox.enforced(),
        restored: live.restored.map(timestamp),
        parked: false,
        paused: false,
        deadline: deadline.map(|it| timestamp(it.at)),
        pauses_at_deadline: deadline.is_some_and(|it| it.pauses),
        resumes_on_use: deadline.is_some_and(|it| it.resumes_on_use),
    }
}

/// Checks a sandbox's `env` and `cwd`, and returns what adds them to a policy.
fn settings(
    env: Option<BTreeMap<String, String>>,
    cwd: Option<String>,
) -> ApiResult<impl Fn(Policy) -> Policy> {
    let job = Job { env, cwd, ..Job::default() };
    job.check_strings()?;
    let (env, cwd) = (job.env.unwrap_or_default(), job.cwd);
    if env.iter().flat_map(|(name, value)| [name, value]).chain(&cwd).map(String::len).sum::<usize>()
        > MAX_SETTINGS_BYTES
    {
        return Err(Failure::new(
            ErrorCode::TooLarge,
            "a sandbox's variables and folder come to at most 256 KiB",
        )
        .at("env")
        .with_hint("Use a file"));
    }
    Ok(move |policy| {
        let policy = env.iter().fold(policy, |policy: Policy, (name, value)| policy.env(name, value));
        cwd.iter().fold(policy, Policy::cwd)
    })
}

/// Make a sandbox that keeps its files between commands
///
/// It stops when it is deleted, or has been idle too long. A restart of the service keeps its files.
#[utoipa::path(post, path = "/v1/sandboxes", operation_id = "create_sandbox", tag = "sandboxes",
    request_body = Option<NewSandbox>,
    responses((status = 201, description = "The new sandbox", body = Sandbox))
)]
pub(super) async fn create(
    caller: Caller,
    JsonBody(new): JsonBody<NewSandbox>,
) -> ApiResult<(StatusCode, axum::Json<Sandbox>)> {
    Ok((StatusCode::CREATED, axum::Json(describe(&*make(&caller, new, None).await?))))
}

/// With `parked`, the new sandbox has that one's files and takes its place.
pub(super) async fn make(
    caller: &Caller,
    mut new: NewSandbox,
    parked: Option<Arc<ParkedSandbox>>,
) -> ApiResult<Arc<LiveSandbox>> {
    let (tenant, state) = (&caller.tenant, &caller.service.state);
    let snapshot =
        parked.as_ref().map_or_else(|| new.snapshot.take(), |parked| parked.record.snapshot.clone());
    let mut policy = tenant.effective().policy(new.policy.as_deref())?;
    new.policy = Some(policy.name.clone());
    let mut request = json!(new);
    policy.policy = new.limits.unwrap_or_default().apply(policy.policy)?;
    ImageChoice { image: new.image, user: new.user, allow_root: new.allow_root }
        .apply(caller, &mut policy)?;
    if new.has_e2b_account {
        policy.policy = e2b::with_e2b_account(&policy.policy);
    }
    let (with_settings, labels) = (settings(new.env, new.cwd)?, checked(new.labels.unwrap_or_default())?);
    let slot = QuotaSlot::reserve(&caller.service, tenant, parked.as_deref()).await?;
    let mut with_packages =
        packages::for_sandbox(caller, &policy.policy, new.language.as_deref(), new.packages.as_deref())
            .await?;
    let image_permit = admit_image(caller, images::provide(tenant, &policy.policy).await?).await?;
    let at_snapshot = |error| Failure::from(error).at("snapshot");
    let (mut restore_permit, mut opened) = (None, None);
    if let Some(id) = &snapshot {
        restore_permit = Some(admit_restore(caller, &policy.policy, 1).await?);
        let found = match parked {
            Some(_) => parking::open(&caller.service, &tenant.name, id).await,
            None => state.snapshots.open(&tenant.name, id).await,
        };
        let opened = opened.insert(found.map_err(at_snapshot)?);
        if new.packages.is_none()
            && let Some((language, specs)) = opened.packages().await.map_err(at_snapshot)?
        {
            // The install may need all of the tenant's memory.
            drop(restore_permit);
            with_packages = packages::for_resume(caller, &policy.policy, &language, &specs).await?;
            restore_permit = Some(admit_restore(caller, &policy.policy, 1).await?);
            (request["language"], request["packages"]) = (language.into(), specs.into());
        }
    }
    // Only now, since a request's variables must not steer the install, which has the indexes' credentials.
    let with_packages = with_settings(with_packages);
    policy.policy = with_settings(policy.policy);
    let stockade = tenant.stockade_for(&with_packages);
    let sandbox = match opened {
        None => stockade.sandbox(&with_packages).await?,
        Some(opened) => opened.resume(&stockade, &with_packages).await.map_err(at_snapshot)?,
    };
    if let Some(parked) = &parked {
        // A drain may have saved the others already, and this one is safe where it is.
        if caller.service.requests.is_closed() {
            return Err(Failure::draining());
        }
        if let Deployment::LoneHost(store) = &state.deployment
            && !store.forget(&tenant.name, parked).await?
        {
            tenant.sandboxes.remove_parked(&parked.id);
            return Err(crate::service::live_sandboxes::no_such_sandbox());
        }
    }
    // Its time starts now, and not before an image was pulled.
    let deadline = new.deadline.map(|it| match &parked {
        None => it.moved(it.timeout),
        Some(parked) if parked.record.is_paused() => it.resumed(),
        Some(_) => it,
    });
    let registration = Registration { policy, labels, request: request.into(), parked, snapshot, deadline };
    slot.register(sandbox, registration, restore_permit, image_permit).await
}

/// Reserves what a new sandbox's files could take, and the descriptors of the `workers` that copy them.
async fn admit_restore(caller: &Caller, policy: &Policy, workers: u64) -> ApiResult<Permit> {
    let (account, disk) = (&caller.tenant.account, policy.disk_in_memory());
    account
        .admit(Resources::memory(disk.min(account.max_memory())).with_descriptors(workers * PER_FILE_CALL))
        .await
}

async fn admit_image(caller: &Caller, image: Option<Image>) -> ApiResult<Option<Permit>> {
    let Some(image) = image else { return Ok(None) };
    caller
        .tenant
        .account
        .admit(Resources::default().with_descriptors(descriptors::for_image(&image)))
        .await
        .map(Some)
}

/// Make a sandbox with a copy of another's files
///
/// It has the same policy, limits, image, user, packages, `env` and `cwd`. No process is copied.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", operation_id = "fork_sandbox", tag = "sandboxes",
    request_body = Option<NewFork>,
    responses((status = 201, description = "The new sandbox", body = Sandbox))
)]
pub(super) async fn fork(
    caller: Caller,
    TenantSandbox(original): TenantSandbox,
    JsonBody(new): JsonBody<NewFork>,
) -> ApiResult<(StatusCode, axum::Json<Sandbox>)> {
    let labels = checked(new.labels.unwrap_or_else(|| original.labels.clone()))?;
    let slot = QuotaSlot::reserve(&caller.service, &caller.tenant, None).await?;
    let image_permit = admit_image(&caller, original.sandbox.base_image()).await?;
    let permit = admit_restore(&caller, &original.policy.policy, 2).await?;
    let sandbox = original.sandbox.fork().await.map_err(|error| original.to_failure(error, Failure::from))?;
    let registration = Registration {
        policy: original.policy.clone(),
        labels,
        request: original.request.clone(),
        parked: None,
        snapshot: None,
        deadline: None,
    };
    let live = slot.register(sandbox, registration, Some(permit), image_permit).await?;
    Ok((StatusCode::CREATED, axum::Json(describe(&live))))
}

/// List your sandboxes
#[utoipa::path(get, path = "/v1/sandboxes", operation_id = "list_sandboxes", tag = "sandboxes", responses(
    (status = 200, description = "Oldest first", body = Sandboxes)
))]
pub(super) async fn list(caller: Caller) -> ApiResult<axum::Json<Sandboxes>> {
    Ok(axum::Json(Sandboxes { sandboxes: describe_all(&caller).await? }))
}

/// Oldest first.
pub(super) async fn describe_all(caller: &Caller) -> ApiResult<Vec<Value>> {
    if let Some(cluster) = caller.service.state.cluster() {
        return Ok(cluster.describe_sandboxes(&caller.tenant.name).await?);
    }
    let (live, parked) = caller.tenant.sandboxes.list_with_parked();
    let parked =
        parked.into_iter().map(|it| ((it.record.created, it.id.clone()), it.record.description.clone()));
    let live = live.into_iter().map(|it| ((it.created, it.id.clone()), json!(describe(&it))));
    Ok(BTreeMap::from_iter(parked.chain(live)).into_values().collect())
}

/// Describe a sandbox, which does not count as using it
#[utoipa::path(get, path = "/v1/sandboxes/{id}", operation_id = "get_sandbox", tag = "sandboxes", responses(
    (status = 200, description = "The sandbox", body = Sandbox)
))]
pub(super) async fn show(caller: Caller, PathId(id): PathId) -> ApiResult<axum::Json<Value>> {
    Ok(axum::Json(match caller.tenant.sandboxes.find(&id) {
        Some(Listed::Parked(parked)) => parked.record.description.clone(),
        Some(Listed::Live(live)) => json!(describe(&live)),
        None => match restore::elsewhere(&caller, &id).await? {
            Some(
                Place::Node { description, .. }
                | Place::Parked { description }
                | Place::Restoring { description },
            ) => description,
            other => return Err(routing::absence(other)),
        },
    }))
}

/// Stop a sandbox and all that runs in it
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", operation_id = "delete_sandbox", tag = "sandboxes", responses(
    (status = 204, description = "Nothing of it is left")
))]
pub(super) async fn delete(caller: Caller, PathId(id): PathId) -> ApiResult<StatusCode> {
    // It may be restored or paused between the look and the removal.
    while let Some(listed) = caller.tenant.sandboxes.find(&id) {
        match listed {
            Listed::Parked(parked) if parking::delete(&caller.service, &caller.tenant, &parked).await? => {}
            Listed::Live(live) if caller.tenant.sandboxes.replace(&live, None) => live.delete().await,
            _ => continue,
        }
        return Ok(StatusCode::NO_CONTENT);
    }
    match caller.service.state.cluster() {
        Some(cluster) if cluster.delete_unowned(&caller.tenant.name, &id).await? => {}
        _ => return Err(routing::absence(restore::elsewhere(&caller, &id).await?)),
    }
    Ok(StatusCode::NO_CONTENT)
}
