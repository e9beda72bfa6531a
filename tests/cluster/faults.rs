//! One fault at a time, and what a client sees of it.

use rustix::process::Signal;
use serde_json::json;

use crate::backends::{Postgres, free_port};
use crate::client::{Answer, sh, with};
use crate::link::Link;
use crate::setup::both;
use crate::support::process::Sleeper;
use crate::support::wait_until;
use crate::{Backends, SHORT_LEASE};

#[test]
fn a_rolling_upgrade_loses_no_file_and_fails_no_request() {
    let Some(cluster) = Backends::if_installed() else { return };
    let front = cluster.node("host.max_sandboxes = 0", &both(""));
    // Each comes back at the same address, as another node.
    let mut nodes = [(); 2]
        .map(|()| cluster.node(&format!("cluster.peer_listen = '127.0.0.1:{}'", free_port()), &both("")));
    let acme = front.client("acme");
    let sandboxes = nodes
        .each_ref()
        .map(|node| node.client("acme").sandbox(json!({"env": {"NAME": "kept"}, "labels": {"a": "b"}})));
    let (created, is_done) =
        (acme.get(&sandboxes[0]).json(200)["created"].take(), std::sync::atomic::AtomicBool::new(false));
    let append = |sandbox: &String| {
        let (mut count, mut notes) = (0, 0);
        loop {
            let is_last = is_done.load(std::sync::atomic::Ordering::Relaxed);
            let answer = acme.exec(sandbox, sh("echo >> lines; echo $NAME $(wc -l < lines)"));
            count += 1;
            assert_eq!(answer.stdout(), format!("kept {count}\n"));
            notes += usize::from(answer.text().contains("the service restarted"));
            if is_last {
                return notes;
            }
        }
    };
    std::thread::scope(|scope| {
        let writers = sandboxes.each_ref().map(|sandbox| scope.spawn(|| append(sandbox)));
        for node in &mut nodes {
            node.signal(Signal::TERM);
            assert!(node.wait().success());
            node.launch(node.serve());
        }
        is_done.store(true, std::sync::atomic::Ordering::Relaxed);
        assert!(writers.into_iter().all(|writer| writer.join().unwrap() > 0));
    });
    let shown = acme.get(&sandboxes[0]).json(200);
    assert!(
        shown["created"] == created && shown["labels"]["a"] == "b" && shown["restored"].is_string(),
        "{shown}"
    );
    wait_until("the saved files are removed", || cluster.sql("SELECT count(*) FROM objects") == "0");
}

#[test]
fn a_parked_sandbox_is_restored_once_however_many_nodes_are_asked() {
    let Some(cluster) = Backends::if_installed() else { return };
    let [mut first, second, third] = cluster.nodes(&both("max_sandboxes = 2"));
    let acme = first.client("acme");
    let [kept, deleted] = [(); 2].map(|()| acme.sandbox(json!({})));
    let (connection, _sleeper) = acme.occupy(&format!("{deleted}/exec"));
    acme.exec(&kept, sh("echo first > lines")).stdout();
    first.signal(Signal::TERM);
    // The idle one does not wait for the busy one.
    wait_until("it is parked", || {
        cluster.sql("SELECT count(*) FROM sandboxes WHERE state = 'parked'") == "1"
    });
    assert_eq!(acme.run(sh("echo passed on")).stdout(), "passed on\n");
    first.stranger().get("/readyz").error(503, "unavailable");
    drop(connection);
    assert!(first.wait().success());

    let clients = [second.client("acme"), third.client("acme")];
    assert_eq!(clients[0].get(&kept).json(200)["parked"], true);
    clients[0].post("/v1/sandboxes", json!({})).over_quota("2 sandboxes");
    second.client("bolt").exec(&kept, sh("true")).error(404, "not_found");
    second.client("bolt").delete(&deleted).error(404, "not_found");
    clients[1].delete(&deleted).is(204);
    // Too large to be buffered, and still repeated for each node that turns out not to have the sandbox.
    let line = with(sh("echo more >> lines"), json!({"stdin": "x".repeat(70_000)})).to_string();
    let racing = Vec::from_iter(
        clients.iter().cycle().take(6).map(|it| it.open("POST", &format!("{kept}/exec"), &line)),
    );
    racing.into_iter().for_each(|request| drop(Answer::read(request).stdout()));
    assert_eq!(clients[0].exec(&kept, sh("cat lines")).stdout(), format!("first\n{}", "more\n".repeat(6)));
    assert_eq!(second.metric("sandboxes") + third.metric("sandboxes"), 1.0);
}

#[test]
fn a_paused_node_loses_its_sandboxes_and_jobs_and_comes_back_empty() {
    let Some(cluster) = Backends::if_installed() else { return };
    let config = format!("{SHORT_LEASE}host.max_running_jobs = 2\n{}", both("max_sandboxes = 2"));
    let paused = cluster.node("", &config);
    let acme = paused.client("acme");
    let [saved, unsaved] = [(); 2].map(|()| acme.sandbox(json!({})));
    acme.exec(&saved, sh("echo saved > file")).stdout();
    let [_, snapshot] = [(); 2].map(|()| acme.save(&saved).id());
    acme.exec(&saved, sh("echo later > file")).stdout();
    let ((repeated, attempts), once) = (acme.block_queue(), Sleeper::new());
    let only_once = acme.post("/v1/jobs", json!({"run": sh(&once), "attempts": 1})).json(202)["id"].take();
    wait_until("it runs", || once.count() == 1);

    let other = cluster.node("", &config);
    let (acme, bolt) = (other.client("acme"), other.client("bolt"));
    let (waiting, command) = acme.occupy(&format!("{unsaved}/exec"));
    paused.signal(Signal::STOP);
    assert!(
        Answer::read(waiting).error(503, "unavailable")["message"]
            .as_str()
            .unwrap()
            .contains("stopped answering")
    );
    let lost = acme.exec(&saved, sh("cat file")).error(410, "not_found");
    assert!(
        lost["last_snapshot"] == snapshot && lost["message"].as_str().unwrap().contains(&snapshot),
        "{lost}"
    );
    assert!(acme.get(&unsaved).error(410, "not_found")["last_snapshot"].is_null());
    bolt.get(&saved).error(404, "not_found");
    assert!(acme.list("sandboxes").is_empty());
    assert_eq!(acme.exec(&acme.sandbox(json!({"snapshot": snapshot})), sh("cat file")).stdout(), "saved\n");
    let failed = acme.ended(&format!("/v1/jobs/{}", only_once.as_str().unwrap()));
    assert!(failed["state"] == "failed" && failed["attempts"] == 1, "{failed}");
    wait_until("the job runs again", || attempts.count() == 2);

    paused.signal(Signal::CONT);
    assert!([410, 503].contains(&paused.client("acme").exec(&saved, sh("cat file")).status));
    wait_until("it kills what it had", || [attempts.count(), once.count(), command.count()] == [1, 0, 0]);
    wait_until("it has joined again", || paused.client("acme").get(&saved).status == 410);
    paused.client("acme").run(sh("true")).stdout();
    assert_eq!(acme.get(&repeated).json(200)["attempts"], 2);
    acme.delete(&saved).is(204);
    acme.get(&saved).error(404, "not_found");
}

#[test]
fn without_the_database_or_the_store_running_work_ends_and_all_recovers() {
    let Some(cluster) = Backends::if_installed() else { return };
    let (mut postgres, store) = (Postgres::new("fsync = off"), Link::to(cluster.store_port));
    let cluster = Backends { store_port: store.port, ..cluster.with_database_on(&postgres) };
    let config = format!(
        "{SHORT_LEASE}{}{}",
        crate::setup::tenant("acme", ""),
        crate::setup::tenant("bolt", "idle_timeout = '4s'")
    );
    let [mut owner, front] = cluster.nodes(&config);
    let (acme, sandbox) = (front.client("acme"), owner.client("acme").sandbox(json!({})));
    let (snapshot, blob) = (acme.save(&sandbox).id(), acme.send("POST", "/v1/blobs", "x").id());
    // Both end during the outage.
    let sleeper = Sleeper::new();
    let slow = sh(format!("timeout 5 {sleeper}; echo done"));
    let (job, command) =
        (acme.submit(slow.clone()), acme.open("POST", &format!("{sandbox}/exec"), slow.to_string()));
    wait_until("they run", || sleeper.count() == 2);
    let idle = owner.client("bolt").sandbox(json!({}));

    postgres.stop();
    wait_until("the leases lapse", || {
        [&owner, &front].map(|node| node.metric("cluster_lease_valid")) == [0.0; 2]
    });
    for answer in [
        acme.run(sh("true")),
        acme.post("/v1/jobs", json!({"run": sh("true")})),
        front.stranger().get("/readyz"),
    ] {
        answer.error(503, "unavailable");
    }
    front.stranger().get("/healthz").is(200);
    // By then, the lease and the idle timeout have passed.
    assert_eq!(Answer::read(command).stdout(), "done\n");
    postgres.start();
    wait_until("it recovers", || front.client("bolt").exec(&idle, sh("true")).status == 200);
    let ended = acme.ended(&job);
    assert!(ended["state"] == "finished" && ended["attempts"] == 1, "{ended}");

    store.close();
    let judge = json!({"command": ["cat"], "cases": [{"stdin_blob": blob}]});
    for answer in [
        acme.save(&sandbox),
        acme.post("/v1/sandboxes", json!({"snapshot": snapshot})),
        acme.post("/v1/judge", judge.clone()),
    ] {
        answer.error(503, "unavailable");
    }
    acme.exec(&sandbox, sh("echo kept > file")).stdout();
    owner.signal(Signal::TERM);
    wait_until("the drain waits for the store", || owner.said("It will be tried again").is_some());
    store.mend();
    assert!(owner.wait().success());
    assert_eq!(acme.exec(&sandbox, sh("cat file")).stdout(), "kept\n");
    assert_eq!(acme.post("/v1/judge", judge).json(200)["verdict"], "accepted");
    assert_eq!(acme.list("snapshots"), [snapshot]);
}

#[test]
fn what_a_node_writes_after_it_has_given_up_is_freed_again() {
    let Some(cluster) = Backends::if_installed() else { return };
    let link = Link::to(cluster.database_port);
    let node = cluster.through(&link).node("", &both("max_sandboxes = 1"));
    let acme = node.client("acme");
    link.cut_at_next("reserve_sandbox");
    let request = acme.open("POST", "/v1/sandboxes", "");
    wait_until("the statement is on its way", || link.is_holding("reserve_sandbox"));
    drop(request);
    std::thread::sleep(std::time::Duration::from_millis(200));
    link.mend();
    wait_until("it has arrived", || cluster.sql("SELECT count(*) FROM tenants") == "1");
    acme.list("sandboxes").iter().for_each(|id| _ = acme.delete(&format!("/v1/sandboxes/{id}")).is(204));
    acme.sandbox(json!({}));
}

#[test]
fn a_restore_whose_client_hangs_up_before_the_claim_commits_is_undone_soon() {
    let Some(cluster) = Backends::if_installed() else { return };
    let config = format!("host.queue_timeout = '20s'\nhost.drain_timeout = '1s'\n{}", both(""));
    let [mut first, second] = cluster.nodes(&config);
    let sandbox = first.client("acme").sandbox(json!({}));
    first.signal(Signal::TERM);
    first.wait();
    cluster.sql(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1); RETURN new; END';
         CREATE TRIGGER slow BEFORE UPDATE ON sandboxes FOR EACH ROW WHEN (new.state = 'restoring') EXECUTE FUNCTION slow()",
    );
    let request = second.client("acme").open("GET", &format!("{sandbox}/files?path=a"), "");
    let sleeping =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    wait_until("the claim is being made", || cluster.sql(sleeping) == "1");
    drop(request);
    wait_until("it has been made", || cluster.sql(sleeping) == "0");
    second.client("acme").exec(&sandbox, sh("true")).stdout();
}

#[test]
fn a_callback_is_sent_although_the_database_fails_just_then() {
    let Some(cluster) = Backends::if_installed() else { return };
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, link) = (listener.local_addr().unwrap(), Link::to(cluster.database_port));
    let node = cluster.through(&link).node("", &both(&format!("private_callback_hosts = ['{address}']")));
    link.cut_at_next("SELECT request FROM jobs");
    let submission =
        json!({"language_id": 46, "source_code": "true", "callback_url": format!("http://{address}/")});
    node.client("acme").post("/judge0/submissions", submission).is(201);
    wait_until("it reads the submission", || link.is_holding("SELECT request FROM jobs"));
    cluster.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'stockade'");
    link.mend();
    listener.set_nonblocking(true).unwrap();
    wait_until("the callback comes", || listener.accept().is_ok());
}
