//! The ways to run a program that are compared.

use std::process::{self, Stdio};

use stockade::{Builder, ExecOutput, Policy, Stockade, Task};
use tokio::runtime::Runtime;

use crate::harness::BINARY;
use crate::support;

pub const TRUE: &str = "/usr/bin/true";
const BUBBLEWRAP: &str = "bwrap --unshare-all --die-with-parent --new-session --ro-bind /usr /usr \
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp";
const NSJAIL: &str = "nsjail --mode o --really_quiet -R /usr -R /lib -R /lib64 -T /tmp --";

/// The library, for a caller that blocks.
pub struct Library {
    pub runtime: Runtime,
    pub stockade: Stockade,
}

impl Library {
    pub fn new(configure: impl FnOnce(Builder) -> Builder) -> Self {
        let runtime = new_runtime();
        Self { stockade: runtime.block_on(configure(support::builder()).build()).unwrap(), runtime }
    }

    /// On the same launcher, for another thread.
    pub fn another(&self) -> Self {
        Self { runtime: new_runtime(), stockade: self.stockade.clone() }
    }

    pub fn run(&self, policy: &Policy, task: impl Into<Task>) -> ExecOutput {
        let out = self.runtime.block_on(self.stockade.run(policy, task)).unwrap();
        assert!(out.success(), "{out:#?}");
        out
    }
}

fn new_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn bubblewrap() -> Vec<&'static str> {
    BUBBLEWRAP.split_whitespace().chain([TRUE]).collect()
}

/// If it is on the `PATH`.
pub fn nsjail() -> Option<Vec<&'static str>> {
    let is_installed =
        std::env::split_paths(&std::env::var_os("PATH")?).any(|folder| folder.join("nsjail").is_file());
    is_installed.then(|| NSJAIL.split_whitespace().chain([TRUE]).collect())
}

/// `stockade exec`, ready for options, `--` and a program.
pub fn stockade_exec() -> process::Command {
    stockade("exec")
}

pub fn stockade(subcommand: &str) -> process::Command {
    let mut command = process::Command::new(BINARY);
    command.arg(subcommand).stdin(Stdio::null());
    support::cgroup::named_parent().iter().for_each(|parent| _ = command.arg("--cgroup-parent").arg(parent));
    command
}

pub fn command(argv: &[&str]) -> process::Command {
    let mut command = process::Command::new(argv[0]);
    command.args(&argv[1..]).stdin(Stdio::null());
    command
}

/// Runs it to its end, without the library path that cargo sets, which would slow every loader.
pub fn finish(command: &mut process::Command) {
    let status = command.env_remove("LD_LIBRARY_PATH").status();
    assert!(
        status.unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}")).success(),
        "{command:?} failed"
    );
}
