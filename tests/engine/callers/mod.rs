//! What depends on who starts Stockade, and where. These tests go through the command.

mod fail_closed;
mod killed;
mod layouts;
mod namespaces;
mod rootless;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::caller::{Caller, unprivileged_uid};
use crate::support::{self, WAIT_TIMEOUT};

/// The JSON of a shell line's run, which had to start.
#[track_caller]
fn exec(caller: &Caller, options: &[&str], line: &str) -> Value {
    let (_, json) = try_exec(caller, options, line);
    assert_eq!(json["error"], Value::Null);
    json
}

#[track_caller]
fn try_exec(caller: &Caller, options: &[&str], line: &str) -> (i32, Value) {
    let timeout = format!("--timeout={}", WAIT_TIMEOUT.as_secs());
    caller.json("exec", &[options, &[&timeout, "--", "sh", "-c", line]].concat())
}

/// A folder that every caller can write, and that its guest has at `/data`.
struct Data(TempDir);

impl Data {
    fn new() -> Self {
        let folder = support::public_folder();
        std::os::unix::fs::chown(&folder, Some(unprivileged_uid()), None).unwrap();
        Self(folder)
    }

    fn option(&self) -> String {
        format!("--rw={}:/data", self.0.path().display())
    }
}

/// Tries to run a guest that leaves a file. Returns whether it did, and the command's answer.
#[track_caller]
fn send_canary(caller: &Caller, options: &[&str]) -> (bool, i32, Value) {
    let data = Data::new();
    let (status, json) = try_exec(caller, &[options, &[&data.option()]].concat(), ": > /data/canary");
    (data.0.path().join("canary").exists(), status, json)
}

#[track_caller]
fn assert_runs(caller: &Caller, options: &[&str]) -> Value {
    let (ran, status, json) = send_canary(caller, options);
    assert_eq!((ran, status), (true, 0), "{json}");
    json
}

/// No guest code runs, and both the error and `doctor` name the layer and a fix that mentions `fix`.
#[track_caller]
fn assert_refused(caller: &Caller, layer: &str, fix: &str) {
    let (ran, status, json) = send_canary(caller, &[]);
    assert_eq!(
        (ran, status, json["error"]["code"].as_str()),
        (false, 125, Some("layer_unavailable")),
        "{json}"
    );
    let message = json["error"]["message"].as_str().unwrap();
    assert!(message.starts_with(&format!("the {layer} layer cannot be applied: ")), "{message}");
    assert!(message.split_once(". Fix: ").is_some_and(|(_, given)| given.contains(fix)), "{message}");

    let (status, report) = caller.json("doctor", &[]);
    let finding = report["layers"].as_array().into_iter().flatten().find(|found| found["layer"] == layer);
    let is_named = |found: &Value| found["status"] == "failed" && found["fix"].to_string().contains(fix);
    assert!(status == 1 && finding.is_some_and(is_named), "{report}");
}
