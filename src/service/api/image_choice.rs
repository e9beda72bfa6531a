//! A request's `image`, `user` and `allow_root`. A tenant's can only narrow what the operator allowed.

use stockade::{ErrorCode, Image, Policy};

use super::auth::Caller;
use super::job::Job;
use crate::service::audience::Audience;
use crate::service::failure::{ApiResult, Failure, audience};
use crate::service::images;
use crate::service::tenants::NamedPolicy;

pub(super) struct ImageChoice {
    pub image: Option<String>,
    pub user: Option<String>,
    pub allow_root: Option<bool>,
}

impl ImageChoice {
    /// For a new sandbox, long-lived or not.
    pub fn apply(self, caller: &Caller, named: &mut NamedPolicy) -> ApiResult<()> {
        let own = || Image::canonical_name(named.policy.image_name()?).ok();
        let image = self
            .image
            .as_deref()
            .map(canonical_image)
            .transpose()?
            .filter(|name| Some(name) != own().as_ref());
        if let Some(name) = image.as_ref().filter(|name| !caller.tenant.may_name(name)) {
            return Err(Failure::new(ErrorCode::PermissionDenied, format!("you may not use {name}"))
                .at("image")
                .with_hint("Ask the operator to add it to your tenant's images"));
        }
        let field = if self.user.is_some() { "user" } else { "allow_root" };
        if image.is_none() && self.user.is_none() && self.allow_root.is_none() {
            return Ok(());
        }
        if image.is_none() && named.policy.image_name().is_none() {
            return Err(needs_an_image(field));
        }
        self.user.as_deref().map_or(Ok(()), check_user)?;
        let (had_root, names_root) = (named.policy.allows_root(), self.user.as_deref().is_some_and(is_root));
        let has_root = names_root || self.allow_root.unwrap_or(had_root);
        if audience() == Audience::Tenant && !had_root {
            if has_root {
                return Err(no_root_inside(if names_root { "user" } else { "allow_root" }));
            }
            // The operator may rely on some of that image's files being closed to its user.
            if self.user.is_some() && image.is_none() {
                return Err(Failure::new(
                    ErrorCode::PermissionDenied,
                    "the policy chooses the user of its own image",
                )
                .at("user")
                .with_hint("Leave it out, or name a policy with root inside"));
            }
        }
        let change = |policy: Policy| {
            let policy = image.iter().fold(policy, Policy::image);
            self.user.iter().fold(policy, Policy::user).allow_root(has_root)
        };
        (named.policy, named.original) = (change(named.policy.clone()), change(named.original.clone()));
        if self.allow_root == Some(false) && named.policy.allows_root() {
            return Err(Failure::invalid("allow_root", "it cannot be false while the user is root")
                .with_hint("Name another user"));
        }
        Ok(())
    }
}

/// For a job in a long-lived sandbox of `policy`.
pub(super) fn check_job(job: &Job, policy: &Policy) -> ApiResult<()> {
    if job.image.is_some() {
        return Err(Failure::invalid("image", "a sandbox gets it when it is made").with_hint("Name it there"));
    }
    match job.user.as_deref() {
        None => Ok(()),
        Some(_) if policy.image_name().is_none() => Err(needs_an_image("user")),
        Some(user) if is_root(user) && !policy.allows_root() => Err(no_root_inside("user")),
        Some(user) => check_user(user),
    }
}

/// The canonical form of `name`, which is never a path on the host for a tenant.
pub(super) fn canonical_image(name: &str) -> ApiResult<String> {
    let name = Image::canonical_name(name).map_err(|error| Failure::invalid_value("image", &error))?;
    if !images::is_shown(&name) {
        return Err(Failure::new(ErrorCode::PermissionDenied, "a request cannot name a path on the host")
            .at("image")
            .with_hint("Name an image in a registry"));
    }
    Ok(name)
}

fn check_user(user: &str) -> ApiResult<()> {
    Policy::default().user(user).check().map_err(|error| Failure::invalid_value("user", &error))
}

fn is_root(user: &str) -> bool {
    user.split(':').next().is_some_and(|name| name == "root" || name.parse() == Ok(0_u32))
}

fn needs_an_image(field: &str) -> Failure {
    Failure::invalid(field, "it goes only with an image")
        .with_hint("Leave it out, or name an image for the sandbox")
}

fn no_root_inside(field: &str) -> Failure {
    let (why, hint) = match audience() {
        Audience::Tenant => (
            "root needs a sandbox whose policy has root inside",
            "Name such a policy, or ask the operator for one",
        ),
        Audience::Parent => {
            ("this sandbox has no root inside", "Make it with user=\"root\" or allow_root=True")
        }
    };
    Failure::new(ErrorCode::PermissionDenied, why).at(field).with_hint(hint)
}
