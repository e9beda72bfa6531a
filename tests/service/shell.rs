//! The lasting shell, and the settings that a sandbox gives to all that runs in it.

use serde_json::{Map, json};

use crate::client::{Answer, sh, with};
use crate::support::process::Sleeper;
use crate::support::wait_until;
use crate::{both, start};

#[test]
fn the_shell_keeps_its_state_through_a_timeout_and_a_disconnect_until_a_reset() {
    let server = start(&both(""));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let sandbox = acme.sandbox(json!({}));
    let shell = format!("{sandbox}/shell");
    acme.shell(&sandbox, "cd /tmp && export A=1").stdout();
    let late = acme.post(&shell, json!({"command": sleeper.to_string(), "timeout": "100ms"}));
    assert_eq!(late.json(200)["status"], "timed_out");
    let occupy = || {
        let stream = acme.open("POST", &shell, json!({"command": sleeper.to_string()}).to_string());
        wait_until("it sleeps", || sleeper.count() == 1);
        stream
    };
    drop(occupy());
    let counting =
        [(); 4].map(|()| acme.open("POST", &shell, json!({"command": "A=$((A + 1))"}).to_string()));
    counting.into_iter().for_each(|stream| _ = Answer::read(stream).stdout());
    assert_eq!((acme.shell(&sandbox, "echo $PWD $A").stdout(), sleeper.count()), ("/tmp 5\n".into(), 0));
    let merged = json!({"command": "echo a; echo b >&2", "merge_output": true, "encoding": "base64"});
    assert_eq!(acme.post(&shell, merged).stdout(), "YQpiCg==");
    for (body, field) in
        [(json!({"command": ":", "timeout": "9d"}), "timeout"), (json!({"command": "\0"}), "command")]
    {
        assert_eq!(acme.post(&shell, body).error(400, "invalid_request")["field"], field);
    }

    let running = occupy();
    let waiting = acme.open("POST", &shell, json!({"command": sleeper.to_string()}).to_string());
    acme.get(&sandbox).is(200);
    acme.delete(&shell).is(204);
    drop(waiting);
    assert_ne!(Answer::read(running).json(200)["exit_code"], 0);
    assert_eq!(acme.shell(&sandbox, "echo $PWD $A").stdout(), "/workspace\n");
    assert_eq!(server.audit(1)[0]["route"], "shell");
}

#[test]
fn a_sandbox_has_its_own_variables_folder_and_labels() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({"env": {"A": "1"}, "cwd": "/tmp", "labels": {"user": "é"}}));
    let show = "echo $PWD >&2; echo $A";
    assert_eq!(acme.exec(&sandbox, with(sh(show), json!({"merge_output": true}))).stdout(), "/tmp\n1\n");
    assert_eq!(acme.exec(&sandbox, with(sh(show), json!({"env": {"A": "2"}}))).stdout(), "2\n");
    assert_eq!(acme.shell(&sandbox, "echo $PWD $A").stdout(), "/tmp 1\n");
    let cell = json!({"code": "import os; print(os.getcwd(), os.environ['A'])"});
    assert_eq!(acme.post(&format!("{sandbox}/python"), cell).json(200)["stdout"], "/tmp 1\n");
    assert_eq!(acme.get("/v1/sandboxes").json(200)["sandboxes"][0]["labels"], json!({"user": "é"}));
    assert_eq!(acme.exec(&acme.sandbox(json!({})), sh("echo $PWD $A")).stdout(), "/workspace\n");

    let many = |count: usize, length: usize| {
        Map::from_iter((0..count).map(|it| (format!("A{it}"), "x".repeat(length).into())))
    };
    for (fields, status, field) in [
        (json!({"labels": many(33, 1)}), 400, "labels"),
        (json!({"labels": many(1, 257)}), 400, "labels"),
        (json!({"labels": {"": ""}}), 400, "labels"),
        (json!({"env": many(3, 100 << 10)}), 413, "env"),
        (json!({"env": {"A=": ""}}), 400, "env"),
        (json!({"cwd": "\0"}), 400, "cwd"),
    ] {
        assert_eq!(acme.post("/v1/sandboxes", fields).json(status)["error"]["field"], field);
    }
}
