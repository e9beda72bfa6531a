//! A request's `packages`.

use stockade::{ErrorCode, Language, Limits, Policy, Stage};

use super::auth::Caller;
use super::job::installed_language;
use crate::service::admission::Resources;
use crate::service::descriptors;
use crate::service::failure::{ApiResult, Failure};

/// Checks the request, and returns the install's limits. Its memory is clamped to the tenant's cap, so that a
/// tenant with a small cap can still install.
pub(super) fn check(
    caller: &Caller,
    policy: &Policy,
    language: &Language,
    specs: &[String],
) -> ApiResult<Limits> {
    if !caller.tenant.effective().config.packages {
        return Err(Failure::new(ErrorCode::PermissionDenied, "you may not install any")
            .at("packages")
            .with_hint("Ask the operator to set packages = true for your tenant"));
    }
    if policy.image_name().is_some() {
        return Err(Failure::invalid("packages", "they cannot go with an image")
            .with_hint("Install them in the sandbox, or name an image that has them"));
    }
    language.check_packages(specs).map_err(|error| Failure::invalid_value("packages", &error))?;
    let limits = policy.limits_of(Stage::Install);
    Ok(limits.memory(limits.memory.unwrap_or(0).min(caller.tenant.account.max_memory())))
}

/// `policy`, with the packages that a new sandbox asks for.
pub(super) async fn for_sandbox(
    caller: &Caller,
    policy: &Policy,
    name: Option<&str>,
    specs: Option<&[String]>,
) -> ApiResult<Policy> {
    let language = name.map(|name| installed_language(&caller.service.stockade, policy, name)).transpose()?;
    let Some(specs @ [_, ..]) = specs else { return Ok(policy.clone()) };
    let language = language.ok_or_else(|| {
        Failure::invalid("language", "it is missing").with_hint("Say which one the packages are for")
    })?;
    let limits = check(caller, policy, language, specs)?;
    let need = Resources::command(limits.memory.unwrap_or(0)).with_descriptors(descriptors::PER_INSTALL);
    let _permit = caller.tenant.account.admit(need).await?;
    let policy = policy.clone().stage_limits(Stage::Install, limits);
    let with_packages = caller.tenant.stockade.install(&policy, name.unwrap_or_default(), specs).await;
    with_packages.map_err(|error| Failure::from(error).at("packages"))
}

/// `policy`, with the packages that a snapshot lists. The list is checked as if the request had given it.
pub(super) async fn for_resume(
    caller: &Caller,
    policy: &Policy,
    language: &str,
    specs: &[String],
) -> ApiResult<Policy> {
    if !caller.tenant.effective().config.packages {
        return Err(Failure::new(
            ErrorCode::PermissionDenied,
            "it has packages, and you may not install any",
        )
        .at("snapshot")
        .with_hint("Resume it without them by giving an empty list of packages, or ask the operator"));
    }
    for_sandbox(caller, policy, Some(language), Some(specs)).await
}
