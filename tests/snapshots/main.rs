//! Snapshots, forks, archives and git manifests, in real sandboxes.

mod archives;
mod crafted;
mod fitting;
mod fork;
mod git;
mod git_guards;
mod home;
mod packages;
mod round_trip;
mod saving;
mod store;
#[path = "../support/mod.rs"]
mod support;

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use stockade::ErrorCode::{self, InvalidRequest, NotFound, PermissionDenied, TooLarge};
use stockade::{Command, Limits, Policy, Result, Sandbox, Snapshots, Stockade};
use tempfile::{TempDir, tempdir};

const DESCRIBE: &str = include_str!("describe.py");
const ODD_TREE: &str = include_str!("odd_tree.py");
const ID: &str = "0123456789abcdef0123456789abcdef";

/// An engine and an empty store.
struct Rig {
    stockade: Stockade,
    snapshots: Snapshots,
    folder: TempDir,
}

impl Rig {
    async fn new() -> Self {
        let folder = tempdir().unwrap();
        Self { stockade: support::stockade().await, snapshots: Snapshots::open(&folder).unwrap(), folder }
    }

    async fn sandbox(&self) -> Sandbox {
        self.stockade.sandbox(&policy()).await.unwrap()
    }

    async fn save(&self, sandbox: &Sandbox) -> String {
        self.snapshots.save(sandbox).await.unwrap().id
    }

    async fn resume(&self, id: &str) -> Result<Sandbox> {
        self.snapshots.resume(&self.stockade, &policy(), id).await
    }

    /// Puts an archive in the store as `ID`, and resumes it.
    async fn resume_bytes(&self, policy: &Policy, archive: &[u8]) -> Result<Sandbox> {
        fs::write(self.folder.path().join(format!("{ID}.tar.zst")), archive).unwrap();
        self.snapshots.resume(&self.stockade, policy, ID).await
    }
}

fn policy() -> Policy {
    Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT).output(16 << 20))
}

fn policy_with_4_mib() -> Policy {
    policy().limits(Limits::new().disk(4 << 20))
}

/// The output of a command that must succeed.
async fn run(sandbox: &Sandbox, command: Command) -> String {
    let out = sandbox.exec(command).await.unwrap();
    assert!(out.success() && out.limits_hit.is_empty(), "{:?}: {}", out.status, out.stderr.text());
    out.stdout.text().trim_end().to_owned()
}

async fn sh(sandbox: &Sandbox, script: &str) -> String {
    run(sandbox, Command::shell(format!("set -e; {script}"))).await
}

async fn python(sandbox: &Sandbox, code: &str) -> String {
    run(sandbox, Command::new("python3").args(["-c", code])).await
}

/// The output of a script that must succeed on the host, in a folder that the test made.
#[track_caller]
fn on_host(folder: &Path, script: &str, args: &[&str]) -> String {
    let mut shell = std::process::Command::new("bash");
    shell.args(["-ec", script, "bash"]).args(args).current_dir(folder).env_clear();
    shell.env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    for role in ["AUTHOR", "COMMITTER"] {
        shell.env(format!("GIT_{role}_NAME"), "test").env(format!("GIT_{role}_EMAIL"), "test@example.com");
    }
    let out = shell.output().unwrap();
    assert!(out.status.success(), "{script}: {}", String::from_utf8_lossy(&out.stderr));
    String::from_utf8_lossy(&out.stdout).trim_end().to_owned()
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, code: ErrorCode, says: &str) {
    let error = result.map(drop).expect_err(says);
    assert!(error.to_string().contains(says), "{error:?} should say {says:?}");
    assert_eq!(error.code(), code, "{error}");
}

/// Shows only the first difference between two long texts.
#[track_caller]
fn assert_same(found: &str, expected: &str) {
    found.lines().zip(expected.lines()).for_each(|(found, expected)| assert_eq!(found, expected));
    assert_eq!(found.lines().count(), expected.lines().count());
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// A host folder with one file, which must stay as it is.
struct Canary(TempDir);

impl Canary {
    const TEXT: &str = "the canary's text";

    fn new() -> Self {
        let canary = Self(tempdir().unwrap());
        fs::write(canary.path().join("secret"), Self::TEXT).unwrap();
        canary
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(names_in(self.path()), ["secret"]);
        assert_eq!(fs::read_to_string(self.path().join("secret")).unwrap(), Self::TEXT);
    }
}
