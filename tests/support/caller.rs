//! Runs the `stockade` command as different callers would: other users, in other namespaces and cgroups.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::cgroup::{self, Cgroup};

pub const STOCKADE: &str = env!("CARGO_BIN_EXE_stockade");
/// No account has it, and it is outside the range that sandboxes get.
const UNUSED_UID: u32 = 0x6fff_0001;

/// The uid of [`Caller::unprivileged`]: the test's own, unless that is root's.
pub fn unprivileged_uid() -> u32 {
    if super::is_root() { UNUSED_UID } else { rustix::process::geteuid().as_raw() }
}

#[must_use]
pub struct Caller {
    /// Programs that each change something and then exec the rest of the line.
    wrappers: Vec<OsString>,
    program: PathBuf,
    cgroup_parent: Option<PathBuf>,
    copy: Option<TempDir>,
}

impl Caller {
    /// The test's own user, in its own cgroups.
    pub fn new() -> Self {
        Self {
            wrappers: Vec::new(),
            program: STOCKADE.into(),
            cgroup_parent: cgroup::named_parent(),
            copy: None,
        }
    }

    pub fn inside(cgroup: &Cgroup) -> Self {
        let caller = Self { cgroup_parent: cgroup.parent().map(Into::into), ..Self::new() };
        cgroup.entrances().iter().fold(caller, |caller, folder| {
            caller.under(["sh", "-c", r#"echo 0 > "$0/cgroup.procs" && exec "$@""#]).under([folder])
        })
    }

    /// A user without root, to whom `cgroup` is delegated.
    pub fn unprivileged(cgroup: &Cgroup) -> Self {
        if super::is_root() {
            cgroup.hand_to(UNUSED_UID);
        }
        Self::inside(cgroup).without_root()
    }

    /// A user without root, who has no cgroup to write to.
    pub fn undelegated() -> Self {
        // A plain user who can run these tests has one, and so is pointed at the host's.
        Self { cgroup_parent: (!super::is_root()).then(|| "/".into()), ..Self::new() }.without_root()
    }

    /// Runs another copy of the command.
    pub fn running(self, program: &Path) -> Self {
        Self { program: program.into(), ..self }
    }

    pub fn under(mut self, wrapper: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.wrappers.extend(wrapper.into_iter().map(|word| word.as_ref().into()));
        self
    }

    /// Runs a shell line as uid 0 of new user and mount namespaces, then the command in there.
    pub fn in_own_namespaces(self, set_up: &str) -> Self {
        let line = format!(r#"{set_up} && exec "$@""#);
        self.under(["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", &line, "sh"])
    }

    /// `stockade SUBCOMMAND`, with the option that says where its cgroups go.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = self.wrapped(&self.program);
        command.args(subcommand.split(' '));
        if let Some(parent) = &self.cgroup_parent {
            command.arg("--cgroup-parent").arg(parent);
        }
        command
    }

    /// The running test binary, for a caller that root has made unprivileged.
    pub fn own_tests(&self) -> Command {
        let tests = self.program.with_file_name("tests");
        publish(&std::env::current_exe().unwrap(), &tests);
        let mut command = self.wrapped(&tests);
        command.env("STOCKADE_TEST_CGROUP", self.cgroup_parent.clone().unwrap_or_default());
        command
    }

    fn wrapped(&self, program: &Path) -> Command {
        let mut words = self.wrappers.iter().map(OsString::as_os_str).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).stdin(Stdio::null());
        if let Some(copy) = &self.copy {
            command.current_dir(copy).env("HOME", copy.path()).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        }
        command
    }

    /// The exit status and the output of `stockade SUBCOMMAND --json ARGS`.
    #[track_caller]
    pub fn json(&self, subcommand: &str, args: &[&str]) -> (i32, Value) {
        let out = self.command(subcommand).arg("--json").args(args).output().unwrap();
        let Ok(json) = serde_json::from_slice(&out.stdout) else { panic!("not JSON: {out:?}") };
        (out.status.code().unwrap(), json)
    }

    fn without_root(mut self) -> Self {
        if !super::is_root() {
            return self;
        }
        // The build may be in a folder that only root can enter.
        let copy = self.copy.insert(super::public_folder());
        self.program = copy.path().join("stockade");
        publish(STOCKADE.as_ref(), &self.program);
        let id = UNUSED_UID.to_string();
        self.under(["setpriv", "--reuid", &id, "--regid", &id, "--clear-groups"])
    }
}

/// Another process copies it: a fork of this one could hold the file open, and it would not run.
fn publish(program: &Path, to: &Path) {
    assert!(Command::new("install").args(["-m", "755"]).args([program, to]).status().unwrap().success());
}
