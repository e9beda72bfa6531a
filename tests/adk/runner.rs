//! The real `SandboxRunner`, through each way that a run can end.

use std::sync::Arc;
use std::time::Duration;

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::{
    Capability, Manifest, SandboxClient, SandboxConfig, SandboxSession, SessionHandle, SnapshotId,
};
use async_trait::async_trait;
use serde_json::{Value, json};
use stockade::adk::Client;

use crate::agent::{answers, run};
use crate::rig::{Rig, advance, assert_has, file};
use crate::support::process::Sleeper;

fn config(client: impl SandboxClient + 'static) -> SandboxConfig {
    let manifest = Manifest::new(vec![file("src/sum.sh", "echo $((6 + 7))\n")]);
    SandboxConfig::new(Arc::new(client), manifest, [Capability::Shell, Capability::Filesystem].into())
        .with_snapshot_on_stop(true)
}

fn exec(command: impl ToString) -> (&'static str, Value) {
    ("exec_command", json!({"command": command.to_string()}))
}

/// Drops the run while a command's whole tree is up.
async fn abandon(rig: &Rig, config: &SandboxConfig) {
    let sleeper = Sleeper::new();
    tokio::select! {
        early = run(config, vec![exec(sleeper.tree())]) => panic!("{early:?}"),
        () = sleeper.until_there_are(Sleeper::TREE) => assert!(matches!(rig.census(), (1, 1.., 0))),
    }
    sleeper.until_there_are(0).await;
}

#[tokio::test]
async fn an_agent_runs_and_edits_and_a_resume_shows_its_files() {
    let rig = Rig::new().await;
    let patch = "--- src/sum.sh\n+++ src/sum.sh\n@@ -1 +1 @@\n-echo $((6 + 7))\n+echo $((6 * 7))\n";
    let script = vec![
        exec("sh src/sum.sh"),
        ("apply_patch", json!({"patch": patch})),
        ("exec_command", json!({"command": "sh sum.sh > ../answer", "working_dir": "src"})),
        ("write_file", json!({"path": "notes/done.md", "content": "fixed"})),
        ("read_file", json!({"path": "answer"})),
        ("list_dir", json!({"path": "."})),
    ];
    let config = config(rig.client());
    let result = run(&config, script).await.unwrap();
    let answers = answers(&result);
    assert_eq!(answers[0], json!({"stdout": "13\n", "stderr": "", "exit_code": 0, "timed_out": false}));
    assert_eq!(answers[4], json!({"content": "42\n"}), "{answers:#?}");
    let listed = [("answer", "file"), ("notes", "directory"), ("src", "directory")];
    assert_eq!(answers[5], json!(listed.map(|(name, kind)| json!({"name": name, "type": kind}))));

    assert_eq!(rig.census(), (0, 0, 1));
    assert_eq!(result.snapshot_id.unwrap().as_str(), rig.store().list().unwrap()[0].id);
    assert_eq!([rig.saved("answer").await, rig.saved("notes/done.md").await], ["42\n", "fixed"]);
}

#[tokio::test]
async fn the_tools_tell_our_errors_apart() {
    let rig = Rig::new().await;
    let script = vec![
        ("read_file", json!({"path": "missing"})),
        ("read_file", json!({"path": "src"})),
        ("write_file", json!({"path": "../out", "content": ""})),
        ("apply_patch", json!({"patch": "no patch"})),
    ];
    let result = run(&config(rig.client()), script).await.unwrap();
    let kinds: Vec<_> = answers(&result).iter().map(|answer| answer["error"].clone()).collect();
    assert_eq!(kinds, ["not_found", "read_error", "path_traversal", "patch_error"]);
}

#[tokio::test]
async fn after_an_agent_error_it_snapshots_and_stops() {
    let rig = Rig::new().await;
    let config = config(rig.client());
    let error = run(&config, vec![exec("echo so far > work"), ("misspelled", json!({}))]).await.unwrap_err();
    assert_has(error, "there is no tool misspelled");
    assert_eq!(rig.census(), (0, 0, 1));
    assert_eq!(rig.saved("work").await, "so far\n");
}

#[tokio::test]
async fn after_a_session_timeout_it_snapshots_and_stops() {
    let (rig, sleeper) = (Rig::new().await, Sleeper::new());
    let config = config(rig.client()).with_command_timeout(Duration::from_secs(6000));
    let script = vec![exec(format!("echo so far > work; {}", sleeper.tree()))];
    let expire = async {
        sleeper.until_there_are(Sleeper::TREE).await;
        advance(config.session_timeout).await;
    };
    let (result, ()) = tokio::join!(run(&config, script), expire);
    assert_eq!(result.unwrap_err().code, "code.sandbox_session_timeout");
    assert_eq!((rig.census(), sleeper.count()), ((0, 0, 1), 0));
    assert_eq!(rig.saved("work").await, "so far\n");
}

#[tokio::test]
async fn the_command_timeout_kills_the_tree_and_the_agent_goes_on() {
    let (rig, sleeper) = (Rig::new().await, Sleeper::new());
    let config = config(rig.client());
    let wait = "while grep -qs '^sleep.300' /proc/[0-9]*/cmdline; do sleep 0.01; done; echo alone";
    let expire = async {
        sleeper.until_there_are(Sleeper::TREE).await;
        advance(config.command_timeout).await;
    };
    let (result, ()) = tokio::join!(run(&config, vec![exec(sleeper.tree()), exec(wait)]), expire);
    let answers = answers(&result.unwrap());
    assert_eq!((&answers[0]["timed_out"], &answers[1]["stdout"]), (&json!(true), &json!("alone\n")));
}

#[tokio::test]
async fn a_failed_provision_leaves_nothing() {
    let rig = Rig::new().await;
    let mut config = config(rig.client());
    config.manifest.entries.push(file("src/sum.sh/beneath-a-file", ""));
    let error = run(&config, vec![]).await.unwrap_err();
    assert_eq!(error.code, "code.sandbox_provision_failed");
    assert_has(error, "sum.sh");
    assert_eq!(rig.census(), (0, 0, 0));
}

/// Starts the wrong handle, which is the only way for a start to fail while its sandbox lives.
struct Forgetful(Client);

#[async_trait]
impl SandboxClient for Forgetful {
    async fn provision(&self, manifest: &Manifest) -> Result<SessionHandle, SandboxError> {
        self.0.provision(manifest).await
    }

    async fn start(&self, _: &SessionHandle) -> Result<Box<dyn SandboxSession>, SandboxError> {
        self.0.start(&SessionHandle::new("wrong")).await
    }

    async fn stop(&self, handle: &SessionHandle) -> Result<(), SandboxError> {
        self.0.stop(handle).await
    }

    async fn snapshot(&self, handle: &SessionHandle) -> Result<SnapshotId, SandboxError> {
        self.0.snapshot(handle).await
    }

    async fn resume(&self, id: &SnapshotId) -> Result<SessionHandle, SandboxError> {
        self.0.resume(id).await
    }
}

#[tokio::test]
async fn a_failed_start_leaves_nothing() {
    let rig = Rig::new().await;
    let config = config(Forgetful(rig.client()));
    assert_eq!(run(&config, vec![]).await.unwrap_err().code, "code.sandbox_session_not_found");
    assert_eq!(rig.census(), (0, 0, 0));
}

#[tokio::test]
async fn a_failed_snapshot_leaves_nothing() {
    let rig = Rig::new().await;
    let config = config(rig.client());
    let error =
        run(&config, vec![exec("seq 9999 > a; mkdir -p $(printf 'deep/%.0s' {1..200})")]).await.unwrap_err();
    assert_has(&error, "snapshot failed");
    assert_has(error, "names deep");
    assert_eq!(rig.census(), (0, 0, 0));
}

#[tokio::test]
async fn a_dropped_runner_leaves_nothing_once_its_client_is_dropped() {
    let rig = Rig::new().await;
    abandon(&rig, &config(rig.client())).await;
    rig.until_nothing_is_left().await;
}

#[tokio::test]
async fn a_dropped_runner_leaves_nothing_in_a_client_that_lives_on() {
    let rig = Rig::new().await;
    let config = config(rig.client().abandon_after(Duration::from_secs(1)));
    abandon(&rig, &config).await;
    rig.until_nothing_is_left().await;
}
