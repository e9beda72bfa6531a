//! A request's sandbox, the user that it acts as, and what its paths mean.

use std::path::{Component, Path, PathBuf};

use axum::extract::FromRequestParts;
use axum::http::header;
use axum::http::request::Parts;
use base64::prelude::{BASE64_STANDARD, Engine};
use stockade::Sandbox;

use super::{ACCOUNT, Target};
use crate::service::api::auth::{Caller, unauthorized};
use crate::service::api::job::Job;
use crate::service::api::{files, image_choice, restore};
use crate::service::failure::{ApiResult, Failure};
use crate::service::live_sandboxes::ActivityGuard;

const HOME: &str = "/home/user";
const USUAL_WORKSPACE: &str = "/workspace";

/// The sandbox that the request's token is for, unless it is paused.
pub(super) struct Running(pub ActivityGuard);

/// As an extractor, it takes the user from `Authorization: Basic`.
pub(super) struct Guest {
    pub caller: Caller,
    pub live: ActivityGuard,
    /// `None` for the sandbox's default.
    pub user: Option<String>,
    /// A handle whose file calls run as `user`.
    pub files: Sandbox,
    home: PathBuf,
}

impl<S: Send + Sync> FromRequestParts<S> for Running {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let caller = Caller::from_request_parts(parts, state).await?;
        let target: &Target = parts.extensions.get().ok_or_else(unauthorized)?;
        Ok(Self(restore::find_unless_paused(&caller, &target.sandbox).await?.mark_active()))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Guest {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let basic = parts
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
        let login = basic.map(|text| BASE64_STANDARD.decode(text)).transpose();
        let login = login.map_err(|_| Failure::invalid("user", "the Authorization header is not base64"))?;
        let user = login.map(|login| String::from_utf8_lossy(&login).trim_end_matches(':').into());
        let caller = Caller::from_request_parts(parts, state).await?;
        Self::new(caller, Running::from_request_parts(parts, state).await?, user).await
    }
}

impl Guest {
    pub async fn new(caller: Caller, Running(live): Running, user: Option<String>) -> ApiResult<Self> {
        let is_default = |user: &str| ["", ACCOUNT].contains(&user) || live.sandbox.user() == Some(user);
        let job = Job { user: user.filter(|user| !is_default(user)), ..Job::default() };
        if job.user.is_some() && live.policy.policy.image_name().is_none() {
            return Err(Failure::invalid("user", "this sandbox has only one user")
                .with_hint("For another, name an image as the template, under a policy with root inside"));
        }
        image_choice::check_job(&job, &live.policy.policy)?;
        let home = live.e2b.home.get_or_try_init(|| find_home(&caller, &live)).await?.clone();
        let files = live.sandbox.with_file_user(job.user.clone());
        Ok(Self { caller, live, user: job.user, files, home })
    }

    /// A relative path, or one that starts with `~`, is beneath the home folder.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let (path, mut located) = (path.as_ref(), PathBuf::new());
        for part in self.home.join(path.strip_prefix("~").unwrap_or(path)).components() {
            match part {
                Component::ParentDir => drop(located.pop()),
                part => located.push(part),
            }
        }
        located
    }
}

/// In an image, that is its `WORKDIR`. One without has `/home/user` made, if its user may do so.
async fn find_home(caller: &Caller, live: &ActivityGuard) -> ApiResult<PathBuf> {
    let (policy, sandbox) = (&live.policy.policy, &live.sandbox);
    if policy.image_name().is_none() {
        return Ok(policy.account_home().unwrap_or_else(|| sandbox.workspace().into()));
    }
    if sandbox.workspace() != Path::new(USUAL_WORKSPACE) {
        return Ok(sandbox.workspace().into());
    }
    let _permit = caller.admit_file_call().await?;
    match sandbox.make_dir(HOME).await {
        Ok(()) => Ok(HOME.into()),
        Err(error) if error.code() == stockade::ErrorCode::PermissionDenied => Ok(USUAL_WORKSPACE.into()),
        Err(error) => Err(files::failure_at(live, "path")(error)),
    }
}
