//! Fetching a remote repository, which git does inside the sandbox and through the allowlist.

use std::path::Path;

use super::{git, succeed};
use crate::output::RefusalReason;
use crate::policy::network::Target;
use crate::wire::PROGRAMS;
use crate::{Result, Sandbox};

/// Leaves a bare clone of `url`, which is on `target`, at `staging`.
pub(super) async fn fetch(sandbox: &Sandbox, url: &str, target: &Target, staging: &Path) -> Result<()> {
    if !sandbox.policy().allowlist().lists(target) {
        return Err(RefusalReason::NotListed.to_error(&target.to_string()));
    }
    let clone = git(PROGRAMS.as_ref())
        .args(["clone", "--quiet", "--bare", "--", url])
        .arg(staging)
        .env("GIT_ALLOW_PROTOCOL", "http:https")
        .env("GIT_TERMINAL_PROMPT", "0")
        // To the caller, localhost is the host.
        .env("no_proxy", "")
        .env("NO_PROXY", "");
    succeed(sandbox, clone).await
}
