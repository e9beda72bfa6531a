//! The state folder, across crashes and versions.

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use rustix::process::Signal;
use serde_json::json;

use crate::client::{Answer, sh};
use crate::harness::Server;
use crate::support::caller::Caller;
use crate::support::cgroup::Cgroup;
use crate::support::{is_root, wait_until};
use crate::{both, prepared};

#[test]
fn after_sigkill_no_guest_is_left_and_every_acknowledged_snapshot_resumes_whole() {
    let Some(cgroup) = Cgroup::new() else { return };
    let mut server = prepared();
    server.configure(&both("max_sandboxes = 1000"));
    server.launch(server.with_languages(Caller::inside(&cgroup).command("serve")));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let sandbox = acme.sandbox(json!({}));
    let sum = acme.exec(&sandbox, sh("head -c 2M /dev/urandom > noise; cksum noise")).stdout();
    let guests = [bolt.occupy("/v1/run"), bolt.occupy(&(bolt.sandbox(json!({})) + "/exec"))];
    // Saves take turns, so the later ones are under way or waiting when the kill comes.
    let saves = Vec::from_iter((0..20).map(|_| acme.open("POST", &format!("{sandbox}/snapshots"), "")));
    let acknowledged = Mutex::new(Vec::new());
    std::thread::scope(|scope| {
        for save in saves {
            scope.spawn(|| {
                Answer::try_read(save).map(|answer| acknowledged.lock().unwrap().push(answer.id()))
            });
        }
        wait_until("some are saved", || acknowledged.lock().unwrap().len() >= 3);
        server.signal(Signal::KILL);
    });
    server.wait();
    cgroup.assert_left_clean();
    assert!(guests.iter().all(|(_, sleeper)| sleeper.count() == 0));

    server.launch(server.serve());
    let acme = server.client("acme");
    let listed = acme.list("snapshots");
    assert!(acknowledged.into_inner().unwrap().iter().all(|id| listed.contains(id)));
    assert_eq!(std::fs::read_dir(server.state().join("snapshots/acme")).unwrap().count(), listed.len());
    acme.get(&sandbox).error(404, "not_found");
    for id in listed {
        assert_eq!(acme.exec(&acme.sandbox(json!({"snapshot": id})), sh("cksum noise")).stdout(), sum);
    }
}

/// A service on a copy of a state folder that a release wrote.
fn restored(fixture: &str) -> Server {
    let mut server = prepared();
    let (fixture, state) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/service").join(fixture), server.state());
    let run = |command: &mut Command| assert!(command.arg(&state).status().unwrap().success());
    run(Command::new("cp").args(["-r", "--no-preserve=mode"]).arg(fixture));
    server.configure(&both(""));
    if is_root() {
        assert!(server.try_launch(server.serve()).is_err());
        let advice = server.said("Run `chown -R ").unwrap();
        run(Command::new("chown").args(["-R", advice.split('`').next().unwrap()]));
    }
    server.launch(server.serve());
    server
}

#[test]
fn a_state_folder_of_version_2_opens_whole() {
    let server = restored("state-2");
    let acme = server.client("acme");
    let usage = acme.get("/v1/usage").json(200);
    assert!(usage["runs"].as_u64() >= Some(3) && usage["stored_bytes"]["blobs"] == 4096, "{usage}");

    let [sandbox, snapshot] = ["sandboxes", "snapshots"].map(|kind| acme.list(kind).remove(0));
    let look = |sandbox: &str| acme.exec(sandbox, sh("cat kept; echo $NAME")).stdout();
    assert_eq!(look(&format!("/v1/sandboxes/{sandbox}")), "parked\nvalue\n");
    assert_eq!(look(&acme.sandbox(json!({"snapshot": snapshot}))), "saved\n\n");

    // The judge, which reads a blob, and the submission were still queued.
    let jobs: [_; 4] = acme.list("jobs").try_into().unwrap();
    let [submission, judge, interrupted, run] = jobs.map(|id| acme.ended(&format!("/v1/jobs/{id}")));
    assert_eq!([&judge["result"]["verdict"], &run["result"]["stdout"]], ["accepted", "finished\n"]);
    assert_eq!(interrupted["attempts"], 2);
    let shown = acme.get(&format!("/judge0/submissions/{}", submission["id"].as_str().unwrap())).json(200);
    assert_eq!(shown["stdout"], "queued\n");
    let again = acme.header("Idempotency-Key: first").submit(sh("echo finished"));
    assert!(again.ends_with(run["id"].as_str().unwrap()));
}

#[test]
fn a_state_folder_of_version_1_opens_whole_and_a_newer_one_is_refused() {
    let mut server = restored("state-1");
    let state = server.state();
    server.client("acme").submit(sh("true"));
    for name in ["acme", "bolt"] {
        let client = server.client(name);
        let [id] = &client.list("snapshots")[..] else { panic!("{name} has one snapshot") };
        let look = client.exec(&client.sandbox(json!({"snapshot": id})), sh("./bin/greet; readlink link"));
        assert_eq!(look.stdout(), format!("hello from {name}\nbin/greet\n"));
    }
    server.signal(Signal::TERM);
    server.wait();

    server.write("stockade/version", "3\n");
    assert!(server.try_launch(server.serve()).is_err());
    assert!(server.log().contains("version \"3\""), "{}", server.log());
    assert_eq!(std::fs::read_to_string(state.join("version")).unwrap(), "3\n");
}
