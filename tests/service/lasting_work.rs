//! What a tenant pays for work that outlasts its request.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::client::{Answer, Client, EVENTS, sh};
use crate::harness::Server;
use crate::support::cgroup::folder_of;
use crate::support::process::{Sleeper, signal};
use crate::support::wait_until;
use crate::{both_keeping, start};

/// All of its commands together can have 128 + 48 + 64 MiB.
fn small_sandbox(client: &Client) -> String {
    let stage = json!({"memory": "128MiB"});
    client.sandbox(
        json!({"policy": "keeping", "limits": {"disk": "32MiB", "compile": stage, "install": stage}}),
    )
}

fn reserved_mib(server: &Server) -> u64 {
    let metrics = server.stranger().get("/metrics").text();
    let bytes = metrics.lines().find_map(|line| line.strip_prefix("stockade_memory_reserved_bytes "));
    bytes.unwrap().parse::<u64>().unwrap() >> 20
}

#[test]
fn whatever_is_left_running_keeps_its_memory_reserved_but_no_command_slot() {
    let server = start(&both_keeping("max_memory = '200MiB'\nmax_concurrent = 1"));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let sandbox = small_sandbox(&acme);
    let job = || sh(format!("{sleeper} &"));
    let ways: [&dyn Fn() -> Value; 7] = [
        &|| acme.post(&format!("{sandbox}/processes"), sh(&sleeper)).json(201)["id"].take(),
        &|| acme.exec(&sandbox, job()).json(200)["background"].take(),
        &|| acme.header(EVENTS).exec(&sandbox, job()).events().pop().unwrap().1["background"].take(),
        &|| acme.attach(&sandbox).start(job()).expect("result")["background"].take(),
        &|| acme.shell(&sandbox, format!("{sleeper} & exit")).json(200)["background"].take(),
        // The shell dies between commands, so no result names what it leaves.
        &|| {
            acme.shell(&sandbox, format!("{sleeper} & (until rm go; do sleep 0.01; done; kill -9 $$) &"))
                .stdout();
            acme.send("PUT", &format!("{sandbox}/files?path=go"), "").is(204);
            wait_until("its jobs are a process", || {
                acme.get(&format!("{sandbox}/processes/p6")).status == 200
            });
            acme.shell(&sandbox, "true").over_quota("memory");
            json!("p6")
        },
        &|| {
            let daemon = acme.process(&sandbox, job());
            acme.get(&format!("{daemon}?wait=10m")).json(200)["result"]["background"].take()
        },
    ];
    for leave_running in ways {
        let id = leave_running();
        wait_until("it runs", || sleeper.count() == 1);
        acme.run(sh("true")).over_quota("memory");
        acme.run(json!({"command": ["true"], "limits": {"memory": "32MiB"}})).stdout();
        acme.delete(&format!("{sandbox}/processes/{}", id.as_str().unwrap())).is(200);
        wait_until("it is released", || reserved_mib(&server) < 8);
        acme.run(sh("true")).stdout();
    }
    let processes =
        || Vec::from_iter(server.audit(0).into_iter().filter_map(|line| line.get("process").cloned()));
    wait_until("each has its line", || processes().len() >= 8);
    // A daemon can be numbered before the process that left it.
    let mut processes = processes();
    processes.sort_by_key(Value::to_string);
    assert_eq!(processes, ["p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8"]);
}

#[test]
fn what_a_process_wrote_counts_as_soon_as_its_reservation_ends() {
    let server = start(&both_keeping("max_memory = '150MiB'"));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    // The kernel's count can lag by a few pages for each core, and the account rounds down.
    let process = acme.process(&sandbox, sh("head -c 42M /dev/zero > big"));
    acme.get(&format!("{process}?wait=10m")).is(200);
    let reserved = reserved_mib(&server);
    assert!((40..48).contains(&reserved), "{reserved}");
}

#[test]
fn the_shell_keeps_its_memory_reserved_until_it_ends() {
    let server = start(&both_keeping("max_memory = '200MiB'"));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    acme.shell(&sandbox, "(until rm go; do sleep 0.01; done; kill -9 $$) &").stdout();
    acme.send("PUT", &format!("{sandbox}/files?path=go"), "").is(204);
    wait_until("its end between commands is noticed", || reserved_mib(&server) < 8);
    let ends: [&dyn Fn() -> Answer; 3] =
        [&|| acme.shell(&sandbox, "exit"), &|| acme.delete(&format!("{sandbox}/shell")), &|| {
            acme.delete(&sandbox)
        }];
    for end in ends {
        (0..2).for_each(|_| _ = acme.shell(&sandbox, "true").stdout());
        acme.run(sh("true")).over_quota("memory");
        assert!(end().status < 300);
        acme.run(sh("true")).stdout();
    }
}

#[test]
fn all_work_in_a_sandbox_reserves_no_more_than_its_cgroup_allows() {
    let server = start(&both_keeping("max_memory = '240MiB'\nmax_concurrent = 16"));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let sandbox = small_sandbox(&acme);
    let racing =
        [(); 6].map(|()| acme.open("POST", &format!("{sandbox}/processes"), sh(&sleeper).to_string()));
    racing.into_iter().for_each(|stream| _ = Answer::read(stream).id());
    acme.shell(&sandbox, "true").stdout();
    for query in ["", "?name=other"] {
        acme.post(&format!("{sandbox}/python{query}"), json!({"code": "1"})).is(200);
    }
    acme.exec(&sandbox, sh("true")).stdout();
    acme.send("POST", &format!("{sandbox}/patch"), "--- /dev/null\n+++ a\n@@ -0,0 +1 @@\n+hi\n").is(200);
    wait_until("they run", || sleeper.count() == 6);

    let around_all = folder_of(sleeper.pids()[0], "memory").parent().unwrap().to_owned();
    let files = ["memory.max", "memory.limit_in_bytes"];
    let limit = files.iter().find_map(|file| std::fs::read_to_string(around_all.join(file)).ok()).unwrap();
    assert_eq!(reserved_mib(&server), limit.trim().parse::<u64>().unwrap() >> 20);

    sleeper.pids().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    ["python", "python?name=other"]
        .iter()
        .for_each(|path| _ = acme.delete(&format!("{sandbox}/{path}")).is(204));
    wait_until("only the shell is paid for", || (128..136).contains(&reserved_mib(&server)));
    acme.delete(&sandbox).is(204);
    assert_eq!(reserved_mib(&server), 0);
}

#[test]
fn a_queued_process_is_paid_for_although_the_work_beside_it_has_ended() {
    let server = start(&format!(
        "[host]\nqueue_timeout = '10m'\n{}",
        both_keeping("max_concurrent = 1\nmax_queued = 1")
    ));
    let acme = server.client("acme");
    let sandbox = small_sandbox(&acme);
    let earlier = [(); 2].map(|()| acme.process(&sandbox, sh("cat")));
    let holder = acme.occupy("/v1/run");
    let queued = acme.open("POST", &format!("{sandbox}/processes"), sh("cat").to_string());
    server.until_metric("queued", 1);
    earlier.iter().for_each(|process| _ = acme.delete(process).is(200));
    drop(holder);
    Answer::read(queued).id();
    assert!((128..136).contains(&reserved_mib(&server)));
}

#[test]
fn a_shell_that_replaces_a_dead_one_keeps_its_own_reservation() {
    let server = start(&both_keeping(""));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let sandbox = small_sandbox(&acme);
    acme.shell(&sandbox, format!("{sleeper} & (until rm go; do sleep 0.01; done; kill -9 $$) &")).stdout();
    acme.send("PUT", &format!("{sandbox}/files?path=go"), "").is(204);
    wait_until("its jobs are a process", || acme.get(&format!("{sandbox}/processes/p1")).status == 200);
    let notes = acme.shell(&sandbox, "true").json(200)["notes"].to_string();
    assert!(notes.contains("background process p1"), "{notes}");
    acme.delete(&format!("{sandbox}/processes/p1")).is(200);
    wait_until("the jobs' part is released", || reserved_mib(&server) < 200);
    assert!(reserved_mib(&server) >= 128);
}
