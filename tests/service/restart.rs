//! A restart keeps long-lived sandboxes.

use std::io::Write;

use rustix::process::Signal;
use serde_json::json;

use crate::client::{Answer, sh};
use crate::harness::Server;
use crate::support::process::Sleeper;
use crate::support::wait_until;
use crate::{both, start};

impl Server {
    pub fn restart(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success(), "{}", self.log());
        self.launch(self.serve());
    }
}

#[test]
fn across_a_sigterm_100_sandboxes_keep_their_ids_and_files() {
    let mut server = start(
        &both("max_sandboxes = 100\nmax_memory = '64GiB'")
            .replace("[tenants.acme]", "[host]\nmax_memory = '64GiB'\n[tenants.acme]"),
    );
    let acme = server.client("acme");
    let make = |index| {
        let sandbox = acme.sandbox(json!({"limits": {"disk": "1MiB"}}));
        acme.exec(&sandbox, sh(format!("echo {index} > kept; echo home > ~/.kept"))).stdout();
        sandbox
    };
    let sandboxes = Vec::from_iter((0..100).map(make));
    let mut ids = acme.list("sandboxes");
    // The second finds them saved and unused.
    server.restart();
    server.restart();

    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let mut listed = acme.list("sandboxes");
    ids.sort();
    listed.sort();
    assert_eq!(listed, ids);
    acme.post("/v1/sandboxes", json!({})).over_quota("100");
    bolt.exec(&sandboxes[0], sh("true")).error(404, "not_found");
    for (index, sandbox) in sandboxes.iter().enumerate() {
        assert_eq!(acme.exec(sandbox, sh("cat kept ~/.kept")).stdout(), format!("{index}\nhome\n"));
    }
    assert_eq!(std::fs::read_dir(server.state().join("parked/acme")).unwrap().count(), 0);
}

#[test]
fn a_restored_sandbox_has_its_settings_and_says_once_that_its_processes_are_gone() {
    let mut server = start(&both(""));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let sandbox = acme.sandbox(json!({"env": {"NAME": "value"}, "cwd": "/tmp", "labels": {"task": "7"}}));
    let process = acme.process(&sandbox, sh(&sleeper));
    let cell = |server: &Server| {
        server.client("acme").post(&format!("{sandbox}/python"), json!({"code": "1"})).json(200)["state_lost"]
            .take()
    };
    assert_eq!(cell(&server), false);
    server.restart();

    let acme = server.client("acme");
    let shown = acme.get(&sandbox).json(200);
    assert_eq!(json!([shown["parked"], shown["labels"]]), json!([true, {"task": "7"}]));
    // Requests that come at once restore it once.
    let results = std::thread::scope(|scope| {
        let ask = || acme.exec(&sandbox, sh("echo $NAME $PWD; echo >> /workspace/count")).json(200);
        [(); 4].map(|()| scope.spawn(ask)).map(|thread| thread.join().unwrap())
    });
    assert!(results.iter().all(|result| result["stdout"] == "value /tmp\n"), "{results:?}");
    assert_eq!(results.iter().filter(|result| result["notes"].to_string().contains("restarted")).count(), 1);
    assert_eq!(acme.exec(&sandbox, sh("wc -l < /workspace/count")).stdout(), "4\n");
    assert!(acme.get(&process).error(404, "not_found").to_string().contains("restart"));
    assert_eq!([cell(&server), cell(&server)], [true, false]);
    assert_eq!(sleeper.count(), 0);

    // It must not come back as it was at the earlier restart.
    server.signal(Signal::KILL);
    server.wait();
    server.launch(server.serve());
    server.client("acme").get(&sandbox).error(404, "not_found");
}

#[test]
fn a_saved_sandbox_can_be_deleted_and_expires_when_idle() {
    let mut server = start(&both(""));
    let sandboxes = [(); 2].map(|()| server.client("acme").sandbox(json!({})));
    server.restart();
    server.client("acme").delete(&sandboxes[0]).is(204);
    assert_eq!(server.client("acme").list("sandboxes").len(), 1);
    server.configure(&both("idle_timeout = '200ms'")).restart();
    wait_until("it expires", || server.client("acme").list("sandboxes").is_empty());
    assert_eq!(std::fs::read_dir(server.state().join("parked/acme")).unwrap().count(), 0);
}

#[test]
fn no_write_is_acknowledged_during_the_save_and_then_lost() {
    let mut server = start(&format!("[host]\ndrain_timeout = '1ms'\n{}", both("")));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    acme.exec(&sandbox, sh("head -c 8M /dev/urandom > noise")).stdout();
    let counter = sh("n=0; while n=$((n + 1)); echo $n >> count; do echo $n; done");
    let mut socket = acme.attach(&sandbox).start(counter);
    let mut printed = socket.hear()["data"].as_str().unwrap().to_owned();
    let mut late = acme.begin("POST", "/v1/sandboxes", 2);
    server.signal(Signal::TERM);
    let reader = std::thread::spawn(move || {
        while let Ok(message) = socket.0.read() {
            let tungstenite::Message::Text(text) = message else { continue };
            printed +=
                serde_json::from_str::<serde_json::Value>(&text).unwrap()["data"].as_str().unwrap_or("");
        }
        printed.lines().filter_map(|line| line.parse::<u64>().ok()).max().unwrap()
    });
    wait_until("it saves", || server.said("saving the sandboxes").is_some());
    let _ = late.write_all(b"{}");
    assert!(Answer::try_read(late).is_none_or(|answer| answer.status == 503));
    let acknowledged = reader.join().unwrap();
    server.wait();
    server.launch(server.serve());
    let kept = server.client("acme").exec(&sandbox, sh("tail -n 1 count")).stdout();
    assert!(kept.trim().parse::<u64>().unwrap() >= acknowledged, "{kept} of {acknowledged}");
}

#[test]
fn a_tenant_that_a_reload_adds_back_has_its_saved_sandboxes() {
    let mut server = start(&both(""));
    let sandbox = server.client("bolt").sandbox(json!({}));
    server.restart();
    server.reload(&crate::tenant("acme", ""));
    server.reload(&both(""));
    server.client("bolt").exec(&sandbox, sh("true")).stdout();
}
