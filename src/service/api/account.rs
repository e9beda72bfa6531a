//! What a tenant may do, and has used.

use axum::Json;
use serde::Serialize;
use stockade::{Limits, Stage};
use utoipa::ToSchema;

use super::auth::Caller;
use super::limits::RequestedLimits;
use crate::service::failure::ApiResult;
use crate::service::images;
use crate::service::tenants::NamedPolicy;
use crate::service::usage::{self, Usage};

#[derive(Serialize, ToSchema)]
pub(super) struct Policies {
    /// The first is for a request that names none.
    policies: Vec<Policy>,
    /// What `compile_args` may hold. A `*` at the end matches anything.
    compile_args: Vec<String>,
}

/// It leaves out the mounts and the variables, which are the operator's.
#[derive(Serialize, ToSchema)]
struct Policy {
    name: String,
    #[schema(value_type = RequestedLimits)]
    limits: StageLimits,
    /// The hosts that its sandboxes may reach.
    allow_hosts: Vec<String>,
    /// The variables that hold a placeholder for one of the operator's secrets.
    secrets: Vec<String>,
    allow_registries: bool,
    allow_root: bool,
    /// Its own image, unless that is a path on the host.
    #[schema(required)]
    image: Option<String>,
}

#[derive(Serialize)]
struct StageLimits {
    #[serde(flatten)]
    run: Limits,
    compile: Limits,
    install: Limits,
}

fn describe(NamedPolicy { name, policy, .. }: &NamedPolicy) -> Policy {
    let [run, compile, install] =
        [Stage::Run, Stage::Compile, Stage::Install].map(|stage| policy.limits_of(stage));
    Policy {
        name: name.clone(),
        limits: StageLimits { run, compile, install },
        allow_hosts: policy.allowed_hosts(),
        secrets: policy.secrets().keys().cloned().collect(),
        allow_registries: policy.allows_registries(),
        allow_root: policy.allows_root(),
        image: policy.image_name().filter(|name| images::is_shown(name)).map(Into::into),
    }
}

/// List your policies, with the limits that a request can narrow
#[utoipa::path(get, path = "/v1/policies", operation_id = "list_policies", tag = "account", responses(
    (status = 200, description = "Those that you may name", body = Policies)
))]
pub(super) async fn policies(caller: Caller) -> Json<Policies> {
    let effective = caller.tenant.effective();
    let policies = effective.policies().iter().map(describe).collect();
    Json(Policies { policies, compile_args: effective.config.compile_args.clone() })
}

/// Your runs, CPU time and stored bytes
#[utoipa::path(get, path = "/v1/usage", operation_id = "get_usage", tag = "account", responses(
    (status = 200, description = "The totals so far", body = Usage)
))]
pub(super) async fn usage(caller: Caller) -> ApiResult<Json<Usage>> {
    Ok(Json(usage::of(&caller.service, &caller.tenant).await?))
}
