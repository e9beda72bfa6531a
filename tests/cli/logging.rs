//! The log of the subcommands whose streams belong to a guest or to a protocol.

use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Launch, Scene, assert_has, shell};
use crate::support::process::{children, is_alive, signal};
use crate::support::wait_until;

#[test]
fn a_run_logs_only_when_it_is_asked_to() {
    assert_eq!(shell("", "echo out; echo err >&2").all(), (0, "out\n", "err\n"));
    let ended = shell("--log-level info --log-format json", "echo out");
    assert_eq!((ended.code, ended.stdout()), (0, "out\n"));
    let event: Value = serde_json::from_str(&ended.stderr).unwrap();
    assert_eq!([&event["level"], &event["message"]], ["info", "started the launcher"]);
}

#[test]
fn mcp_logs_a_replaced_launcher_on_stderr_alone() {
    let scene = Scene::new();
    let mut server = scene.command("mcp --log-level debug").stdin(Stdio::piped()).start();
    let launcher = || children(server.child.id()).first().copied();
    wait_until("the launcher starts", || launcher().is_some());
    let launcher = launcher().unwrap();
    let mut ask = |method: &str, params: Value| {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        writeln!(server.child.stdin.as_mut().unwrap(), "{request}").unwrap();
        serde_json::from_str::<Value>(&server.line()).unwrap()["result"].take()
    };
    let client = json!({"name": "SECRET", "version": "1"});
    ask("initialize", json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}));
    signal(launcher, Signal::KILL);
    wait_until("the launcher is dead", || !is_alive(launcher));
    let answer = ask("tools/call", json!({"name": "exec", "arguments": {"command": "echo SECRET"}}));
    assert_has(answer["content"][0]["text"].as_str().unwrap(), &["SECRET"]);

    drop(server.child.stdin.take());
    let ended = server.finish();
    assert_eq!((ended.code, ended.stdout()), (0, ""));
    let lines = Vec::from_iter(ended.stderr.lines());
    let [started, died, replacing, restarted] = lines[..] else { panic!("{}", ended.stderr) };
    assert_has(started, &["INFO  stockade: started the launcher", &format!("pid={launcher}")]);
    assert_has(died, &["ERROR stockade: the launcher died", &format!("pid={launcher}")]);
    assert_has(replacing, &["WARN  stockade: replacing the launcher"]);
    assert_has(restarted, &["INFO  stockade: started the launcher"]);
}
