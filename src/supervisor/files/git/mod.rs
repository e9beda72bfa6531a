//! Cloning a manifest's repository.
//!
//! A repository's configuration and hooks can run programs and hold credentials. So the host runs no
//! git: it stages the objects and references in the sandbox, and git clones from them there.
//! A remote repository is staged by git itself, in the sandbox.

mod parse;
mod remote;
mod repository;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub(crate) use parse::Location;
#[cfg(any(test, fuzzing))]
pub(crate) use parse::{check_revision, location, pointer};

use super::seed::SeedItem;
use super::snapshot::Id;
use crate::fs::over_disk_limit;
use crate::wire::PROGRAMS;
use crate::{Command, Error, ErrorCode, ExecOutput, Limit, Result, Sandbox, Status};

/// A checked request for one clone.
pub(super) struct Checkout<'a> {
    source: Location,
    at: PathBuf,
    revision: Option<&'a str>,
}

impl<'a> Checkout<'a> {
    pub fn new(repository: &OsStr, at: PathBuf, revision: Option<&'a str>) -> Result<Self> {
        revision.into_iter().try_for_each(parse::check_revision)?;
        Ok(Self { source: parse::location(repository)?, at, revision })
    }

    pub async fn run(&self, sandbox: &Sandbox) -> Result<()> {
        let path = Path::new(PROGRAMS).join(format!("git-{}", Id::random()?));
        let mut staging = StagingFolder { sandbox, path, is_removed: false };
        let cloned = self.clone_through(sandbox, &staging.path).await;
        let removed = remove(sandbox, &staging.path).await;
        staging.is_removed = true;
        let source = match &self.source {
            Location::Host(path) => path.as_os_str(),
            Location::Remote(url, _) => url.as_ref(),
        };
        cloned.and(removed).map_err(|error| error.within(format_args!("cannot clone {source:?}")))
    }

    async fn clone_through(&self, sandbox: &Sandbox, staging: &Path) -> Result<()> {
        let origin = match &self.source {
            Location::Host(path) => {
                let item =
                    SeedItem::OnHost { source: path.clone(), at: staging.into(), send: repository::send };
                sandbox.put(vec![item]).await?;
                ["--unset", "remote.origin.url"]
            }
            Location::Remote(url, target) => {
                remote::fetch(sandbox, url, target, staging).await?;
                ["remote.origin.url", url]
            }
        };
        // Without --no-local, stashes and other objects that no branch or tag reaches would come too.
        let mut clone = git(staging).args(["clone", "--quiet", "--no-local"]);
        let mut commit = None;
        if let Some(revision) = self.revision {
            if is_branch_or_tag(sandbox, staging, revision).await? {
                clone = clone.arg(format!("--branch={revision}"));
            } else {
                let id = commit.insert(resolve(sandbox, staging, revision).await?);
                // A clone has whatever HEAD reaches.
                succeed(sandbox, git(staging).args(["update-ref", "--no-deref", "HEAD", id])).await?;
            }
        }
        succeed(sandbox, clone.arg("--").args([staging, &self.at])).await?;
        if commit.is_some() {
            // Git picks a branch if one is at that commit.
            succeed(sandbox, git(&self.at).args(["checkout", "--quiet", "--detach"])).await?;
        }
        succeed(sandbox, git(&self.at).arg("config").args(origin)).await
    }
}

/// Removes the staged files if the seeding is dropped.
struct StagingFolder<'a> {
    sandbox: &'a Sandbox,
    path: PathBuf,
    is_removed: bool,
}

impl Drop for StagingFolder<'_> {
    fn drop(&mut self) {
        if !self.is_removed
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (sandbox, path) = (self.sandbox.clone(), self.path.clone());
            runtime.spawn(async move { remove(&sandbox, &path).await });
        }
    }
}

async fn remove(sandbox: &Sandbox, staging: &Path) -> Result<()> {
    match sandbox.remove_all(staging).await {
        Err(error) if error.code() == ErrorCode::NotFound => Ok(()),
        removed => removed,
    }
}

async fn is_branch_or_tag(sandbox: &Sandbox, staging: &Path, revision: &str) -> Result<bool> {
    for kind in ["heads", "tags"] {
        let show = git(staging).args(["show-ref", "--verify", "--quiet", &format!("refs/{kind}/{revision}")]);
        if sandbox.install(show).await?.success() {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn resolve(sandbox: &Sandbox, staging: &Path, revision: &str) -> Result<String> {
    let parse = git(staging).args(["rev-parse", "--verify", "--quiet", &format!("{revision}^{{commit}}")]);
    let out = sandbox.install(parse).await?;
    let id = out.stdout.text().trim().to_owned();
    match out.exit_code {
        0 if !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit()) => Ok(id),
        // For a reflog entry that is absent, git exits as if it had failed but says nothing.
        code if code <= 1 || (code == 128 && out.stderr.written() == 0) => Err(Error::new(
            ErrorCode::NotFound,
            format!("the branch, tag or commit {revision:?} was not found"),
        )),
        _ => Err(failure(&out)),
    }
}

/// Git in `folder`, ignoring any configuration that a guest has left in its home.
fn git(folder: &Path) -> Command {
    Command::new("git").cwd(folder).env("GIT_CONFIG_GLOBAL", "/dev/null").env("LC_ALL", "C")
}

async fn succeed(sandbox: &Sandbox, command: Command) -> Result<()> {
    let out = sandbox.install(command).await?;
    if out.success() { Ok(()) } else { Err(failure(&out)) }
}

fn failure(out: &ExecOutput) -> Error {
    let said = out.stderr.text();
    // Git removes what it wrote before it exits, so the disk need not be full any more.
    if out.limits_hit.contains(&Limit::Disk)
        || ["No space left", "unable to write"].iter().any(|s| said.contains(s))
    {
        return over_disk_limit("the disk has no room for the history twice and the files");
    }
    if matches!(out.status, Status::TimedOut | Status::CpuLimit | Status::MemoryLimit) {
        let message = "git ran out of time or memory";
        return Error::new(ErrorCode::OverQuota, message).with_hint("Raise limits.install in the policy");
    }
    if let Some((reason, name)) = out.denials.iter().find_map(|denial| Some((denial.reason?, &denial.name))) {
        return reason.to_error(name);
    }
    let said: String = said.trim().chars().take(500).collect();
    Error::request(format!("it ended with status {} and said {said:?}", out.exit_code))
}
