//! Ordinary programs, and the files of the host's that they need.

#[path = "../support/mod.rs"]
mod support;

mod cases;
mod missing;
mod packaged;

use std::process::Command;

/// The exit status, stdout and stderr.
fn finish(command: &mut Command) -> (i32, String, String) {
    let out = command.output().unwrap();
    let [stdout, stderr] = [out.stdout, out.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    (out.status.code().unwrap(), stdout, stderr)
}

/// `stockade exec OPTIONS -- sh -c SCRIPT`.
fn shell(options: &[&str], script: &str) -> Command {
    let mut command = support::caller::Caller::new().command("exec");
    command.args(options).args(["--", "sh", "-c", script]);
    command
}
