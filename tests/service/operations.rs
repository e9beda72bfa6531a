//! What an operator does and sees: reloads, the audit log, probes and stopping.

use rustix::process::Signal;
use serde_json::json;

use crate::client::{Answer, sh, with};
use crate::harness::{self, hash_of, key_of};
use crate::support::cgroup::OfLauncher;
use crate::support::process::signal;
use crate::support::wait_until;
use crate::{both, prepared, start, tenant};

#[test]
fn sighup_changes_keys_quotas_and_tenants() {
    let mut server = start(&both(""));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let kept = acme.sandbox(json!({}));
    let (_stream, sleeper) = bolt.occupy(&(bolt.sandbox(json!({})) + "/exec"));
    let rotated = tenant("acme", "max_sandboxes = 1").replace(&hash_of(&key_of("acme")), &hash_of("fresh"));
    assert!(server.reload(&(rotated + &tenant("core", ""))).contains("reloaded the keys"));
    for old in [acme, bolt] {
        old.get("/v1/sandboxes").error(401, "unauthorized");
    }
    let acme = server.with_key("fresh");
    acme.exec(&kept, sh("true")).stdout();
    acme.post("/v1/sandboxes", json!({})).over_quota("1 sandboxes");
    server.client("core").run(sh("true")).stdout();
    wait_until("the removed tenant's sandbox stops", || sleeper.count() == 0);
}

#[test]
fn a_broken_config_changes_nothing_on_sighup() {
    let mut server = start(&both(""));
    let sandbox = server.client("bolt").sandbox(json!({}));
    let closed = tenant("acme", "max_sandboxes = 0");
    let faults = ["[", "max_sandboxen = 1", &harness::tenant("core", "policies = ['agent']")];
    for config in faults.map(|fault| closed.clone() + fault).into_iter().chain([String::new()]) {
        assert!(server.reload(&config).contains("nothing was reloaded"), "{config}");
        server.client("acme").sandbox(json!({}));
        server.client("bolt").get(&sandbox).is(200);
    }
}

#[test]
fn an_audit_line_holds_nothing_that_a_client_or_a_guest_wrote() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let options = json!({"args": ["SECRET"], "env": {"SECRET": "SECRET"}, "stdin": "SECRET"});
    let files = json!([{"path": "SECRET.sh", "content": "echo SECRET; echo SECRET >&2; exit 3"}]);
    let answer = acme.run(with(options.clone(), json!({"language": "SH", "files": files})));
    let sandbox = acme.sandbox(json!({}));
    acme.exec(&sandbox, with(options, json!({"command": ["SECRET\n{}"]}))).is(400);
    server.with_key("SECRET").run(sh("true")).is(401);
    let lines = server.audit(2);
    let expected = json!({
        "id": answer.header("stockade-run-id"), "tenant": "acme", "route": "run", "policy": "patient",
        "language": "bash", "outcome": "finished", "status": "exited", "exit_code": 3, "stdout_bytes": 7,
    });
    assert_eq!(with(lines[0].clone(), expected), lines[0]);
    assert!(lines[1]["outcome"] == "failed" && sandbox.ends_with(lines[1]["sandbox"].as_str().unwrap()));
    let all = format!("{lines:?}{}{}", server.log(), acme.get("/metrics").text());
    for secret in ["SECRET", &key_of("acme"), &hash_of(&key_of("acme"))] {
        assert!(!all.contains(secret), "{all}");
    }
}

#[test]
fn an_idle_sandbox_is_reaped_and_a_busy_one_is_not() {
    let mut server = start(&format!("[pool]\nidle_timeout = '1s'\n{}", both("")));
    let (acme, cgroups) = (server.client("acme"), OfLauncher::new(server.launcher()));
    let busy = acme.sandbox(json!({}));
    let (stream, sleeper) = acme.occupy(&format!("{busy}/exec"));
    let idle = acme.sandbox(json!({}));
    server.reload(&both("idle_timeout = '200ms'"));
    wait_until("the idle one is gone", || acme.get(&idle).status == 404);
    assert_eq!((acme.get(&busy).status, sleeper.count()), (200, 1));
    drop(stream);
    wait_until("the other follows", || acme.list("sandboxes").is_empty() && cgroups.count() == 0);
}

#[test]
fn sigterm_lets_running_commands_finish_and_takes_no_new_one() {
    let mut server = start(&format!("[host]\ndrain_timeout = '10m'\n{}", both("")));
    let (acme, cgroups) = (server.client("acme"), OfLauncher::new(server.launcher()));
    let mut cat = acme.attach(&acme.sandbox(json!({}))).start(sh("cat"));
    server.signal(Signal::TERM);
    wait_until("it is not ready", || acme.get("/readyz").status == 503);
    acme.run(sh("true")).error(503, "unavailable");
    assert_eq!(
        cat.say("stdin", json!({"data": "late"})).say("eof", json!({})).expect("result")["stdout"],
        "late"
    );
    drop(cat);
    assert!(server.wait().success());
    assert_eq!((server.audit(0).len(), cgroups.count()), (1, 0));
}

#[test]
fn a_drain_that_runs_out_kills_what_runs_and_answers_what_waits() {
    let host = "[host]\ndrain_timeout = '50ms'\nmax_concurrent = 1\nqueue_timeout = '10m'\n";
    let mut server = start(&(host.to_owned() + &both("")));
    let (running, sleeper) = server.client("acme").occupy("/v1/run");
    let waiting = server.client("bolt").open("POST", "/v1/run", sh("true").to_string());
    server.until_metric("queued", 1);
    server.signal(Signal::TERM);
    Answer::read(waiting).error(503, "unavailable");
    let answer = Answer::read(running);
    assert!(answer.status == 503 || answer.json(200)["status"] == "cancelled", "{}", answer.text());
    assert!(server.wait().success());
    assert_eq!((sleeper.count(), server.audit(0).len()), (0, 1));
}

#[test]
fn readyz_fails_while_a_sandbox_cannot_be_built() {
    let mut server = prepared();
    server.write("patient.toml", "[filesystem]\nread = ['./shown:/data']").write("shown/file", "");
    let mut server = server.started(&both(""));
    let acme = server.client("acme");
    acme.get("/readyz").is(200);
    std::fs::remove_dir_all(server.path("shown")).unwrap();
    wait_until("it is not ready", || acme.get("/readyz").status == 503);
    acme.get("/healthz").is(200);
    for answer in [acme.run(sh("true")), acme.post("/v1/sandboxes", json!({}))] {
        assert!(!answer.is(503).text().contains("shown"), "{}", answer.text());
    }
    assert!(server.said("not ready").unwrap().contains("shown"));
    server.write("shown/file", "");
    wait_until("it is ready again", || acme.get("/readyz").status == 200);
}

#[test]
fn the_service_exits_with_an_error_when_its_launcher_dies() {
    let mut server = start(&both(""));
    signal(server.launcher(), Signal::KILL);
    assert!(server.wait().code().is_some_and(|code| code != 0));
    assert!(server.log().contains("the launcher died"), "{}", server.log());
}
