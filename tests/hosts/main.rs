//! Hosts that are set up in other ways. Each module needs its own boot of the emulated guest, so
//! `scripts/test-kernels` runs these and `cargo test` does not.

#[path = "../support/images.rs"]
mod images;
#[path = "../support/mod.rs"]
mod support;

mod cgroups;
mod core_dumps;
mod no_landlock;
mod no_userns;
mod no_writable_layer;
mod systemd;
#[cfg(feature = "service")]
mod unit;

use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use support::caller::STOCKADE;
use support::process::Sleeper;

/// Four times the limit that the tests give it, in pages that could go to swap.
const HOG: &str = "exec dd if=/dev/zero of=/dev/null bs=64M count=1 iflag=fullblock";

/// These tests move processes and start services, which they must not do to a real host.
fn require_guest() {
    let is_guest = std::env::var_os("STOCKADE_EMULATED").is_some()
        && read("/sys/class/dmi/id/product_name") == "stockade-guest";
    assert!(is_guest, "this test runs only through scripts/test-kernels");
}

fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

/// `stockade WORDS`, which `wrapper` starts.
fn command(wrapper: &[&str], words: &str) -> Command {
    require_guest();
    let mut command = Command::new("env");
    command.args(wrapper).arg(STOCKADE).args(words.split_whitespace()).stdin(Stdio::null());
    command
}

fn json(command: &mut Command) -> (i32, Value) {
    let out = command.output().unwrap();
    let Ok(json) = serde_json::from_slice(&out.stdout) else { panic!("not JSON: {out:?}") };
    (out.status.code().unwrap(), json)
}

fn exec(wrapper: &[&str], options: &str, script: &str) -> (i32, Value) {
    json(command(wrapper, &format!("exec --json {options} -- sh -c")).arg(script))
}

#[track_caller]
fn assert_limits_memory(wrapper: &[&str], options: &str) {
    let (status, out) = exec(wrapper, &format!("--memory 16M {options}"), HOG);
    assert!(status == 137 && out["status"] == "memory_limit" && out["enforced"]["cgroup"] == "v2", "{out}");
}

/// No guest code runs, and the error and `doctor` both name the layer and say all of `words`.
#[track_caller]
fn assert_fails_closed(wrapper: &[&str], options: &str, layer: &str, words: &[&str]) {
    let folder = support::public_folder();
    let options_with_mount = format!("{options} --rw {}:/mnt", folder.path().display());
    let (status, out) = exec(wrapper, &options_with_mount, "touch /mnt/ran");
    assert!(status == 125 && out["error"]["code"] == "layer_unavailable", "{out}");
    assert!(!folder.path().join("ran").exists());
    let message = out["error"]["message"].as_str().unwrap();
    assert!(message.starts_with(&format!("the {layer} layer")), "{message}");

    let (status, report) = json(&mut command(wrapper, &format!("doctor --json {options}")));
    let findings = report["layers"].as_array().unwrap();
    let failed: Vec<_> = findings.iter().filter(|finding| finding["status"] == "failed").collect();
    assert!(status == 1 && failed.len() == 1 && failed[0]["layer"] == layer, "{report}");
    for word in words {
        assert!(message.contains(word), "{message:?} should say {word:?}");
        assert!(failed[0].to_string().contains(word), "{report} should say {word:?}");
    }
}

/// A `stockade exec` whose guest has started, and sleeps.
struct Running {
    command: Child,
    launcher: u32,
    guest: u32,
    sleeper: Sleeper,
}

impl Running {
    fn start(wrapper: &[&str], options: &str) -> Self {
        let sleeper = Sleeper::new();
        let mut command =
            command(wrapper, &format!("exec --timeout 5m {options} -- {sleeper}")).spawn().unwrap();
        support::wait_until("the guest sleeps", || {
            assert_eq!(command.try_wait().unwrap(), None);
            sleeper.count() == 1
        });
        let launcher = support::process::children(command.id())[0];
        Self { command, launcher, guest: sleeper.pids()[0], sleeper }
    }

    /// Sends a signal to one of its processes, and waits for all of them to end.
    fn end(mut self, pid: u32, signal: rustix::process::Signal) {
        support::process::signal(pid, signal);
        self.command.wait().unwrap();
        support::wait_until("the launcher and the guest are gone", || {
            !support::process::is_alive(self.launcher) && self.sleeper.count() == 0
        });
    }
}

fn cgroup_of(pid: u32) -> std::path::PathBuf {
    support::cgroup::folder_of(pid, "memory")
}

/// `--cgroup-parent` with the tests' own cgroup, on a boot that has one.
fn parent_option() -> String {
    support::cgroup::named_parent()
        .map(|path| format!("--cgroup-parent {}", path.display()))
        .unwrap_or_default()
}
