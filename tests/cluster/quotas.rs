//! A tenant's caps hold for all nodes together.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::Backends;
use crate::client::{Answer, sh, with};
use crate::harness::Server;
use crate::setup::both;
use crate::support::process::Sleeper;
use crate::support::wait_until;

/// The statuses of one request to each node, `rounds` times over and all at once.
fn race(nodes: &[Server], rounds: usize, send: impl Fn(&Server, usize) -> Answer + Sync) -> Vec<Answer> {
    std::thread::scope(|scope| {
        let (send, all) = (&send, nodes.iter().cycle().take(rounds * nodes.len()).enumerate());
        let threads = Vec::from_iter(all.map(|(index, node)| scope.spawn(move || send(node, index))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_admits(answers: &[Answer], status: u16, count: usize) {
    let counts = [status, 429].map(|status| answers.iter().filter(|answer| answer.status == status).count());
    assert_eq!(counts, [count, answers.len() - count], "{answers:?}");
}

#[test]
fn commands_and_memory_are_counted_on_all_nodes_and_what_is_idle_moves() {
    let Some(cluster) = Backends::if_installed() else { return };
    let nodes = cluster.nodes::<3>(&both("max_concurrent = 3\nmax_memory = '300MiB'"));
    let small = |job| with(job, json!({"limits": {"memory": "16MiB"}}));
    let mut running = Vec::from_iter(nodes[..2].iter().map(|node| node.client("acme").occupy("/v1/run")));
    for node in &nodes {
        node.client("acme").run(sh("true")).over_quota("300 MiB");
        node.client("acme").run(small(sh("true"))).stdout();
        node.client("bolt").run(sh("true")).stdout();
    }
    let sleeper = Sleeper::new();
    running.push((nodes[2].client("acme").open("POST", "/v1/run", small(sh(&sleeper)).to_string()), sleeper));
    wait_until("it runs", || running[2].1.count() == 1);
    nodes.iter().for_each(|node| node.client("acme").run(small(sh("true"))).over_quota("3 commands"));

    drop(running);
    wait_until("all is given back", || cluster.sql("SELECT sum(commands + memory) FROM grants") == "0");
}

#[test]
fn a_client_that_goes_from_node_to_node_is_never_refused_its_only_slot() {
    let Some(cluster) = Backends::if_installed() else { return };
    let nodes = cluster.nodes::<3>(&both("max_concurrent = 1"));
    nodes.iter().cycle().take(30).for_each(|node| drop(node.client("acme").run(sh("true")).stdout()));
}

#[test]
fn a_busy_node_does_not_starve_the_queue_of_another() {
    let Some(cluster) = Backends::if_installed() else { return };
    let [busy, other] = cluster
        .nodes(&format!("host.queue_timeout = '100s'\n{}", both("max_concurrent = 1\nmax_queued = 8")));
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    busy.client("acme").run(sh("sleep 0.05")).stdout();
                }
            });
        }
        busy.audit(4);
        let answer = other.client("acme").run(sh("true"));
        is_done.store(true, Ordering::Relaxed);
        answer.stdout();
    });
    assert_eq!(other.audit(1).len(), 1);
}

#[test]
fn requests_that_race_on_all_nodes_get_exactly_the_quota() {
    let Some(cluster) = Backends::if_installed() else { return };
    let caps = "max_sandboxes = 4\nmax_blob_bytes = '20KiB'\nmax_queued_jobs = 3\nmax_concurrent = 1\nmax_snapshot_bytes = '250KiB'";
    let nodes = cluster.nodes::<3>(&both(caps));
    let acme = nodes[0].client("acme");
    acme.post("/v1/sandboxes", json!({"snapshot": "0"})).error(404, "not_found");
    assert_admits(&race(&nodes, 4, |node, _| node.client("acme").post("/v1/sandboxes", json!({}))), 201, 4);
    assert_admits(
        &race(&nodes, 4, |node, index| node.client("acme").send("POST", "/v1/blobs", index.to_string())),
        201,
        5,
    );

    let sandboxes = Vec::from_iter(acme.list("sandboxes").iter().map(|id| format!("/v1/sandboxes/{id}")));
    sandboxes.iter().for_each(|it| drop(acme.exec(it, sh("head -c 100K /dev/urandom > noise")).stdout()));
    assert_admits(&race(&nodes, 4, |node, index| node.client("acme").save(&sandboxes[index % 4])), 201, 2);

    let _running = acme.block_queue();
    assert_admits(
        &race(&nodes, 4, |node, _| node.client("acme").post("/v1/jobs", json!({"run": sh("true")}))),
        202,
        3,
    );
    let same = race(&nodes, 4, |node, _| {
        node.client("bolt").header("Idempotency-Key: k").post("/v1/jobs", json!({"run": sh("true")}))
    });
    assert_admits(&same, 202, 12);
    assert_eq!(nodes[1].client("bolt").list("jobs").len(), 1);
}

#[test]
fn a_run_waits_for_no_commit() {
    let Some(cluster) = Backends::if_installed() else { return };
    // No such standby exists, so every commit that waits for one waits for ever.
    let mut postgres = crate::backends::Postgres::new("fsync = off\n");
    let cluster = cluster.with_database_on(&postgres);
    let nodes = cluster.nodes::<2>(&both("max_concurrent = 1"));
    cluster.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    cluster.sql("SELECT pg_reload_conf()");
    let waits = || cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'") != "0";
    let mut submitted = Vec::new();
    wait_until("a commit waits", || {
        submitted.push(nodes[0].client("bolt").open(
            "POST",
            "/v1/jobs",
            json!({"run": sh("true")}).to_string(),
        ));
        waits()
    });
    nodes.iter().cycle().take(6).for_each(|node| drop(node.client("acme").run(sh("true")).stdout()));
    assert!(waits());
    postgres.crash();
}

#[test]
fn tenants_take_turns_in_the_queue_of_all_nodes() {
    let Some(cluster) = Backends::if_installed() else { return };
    let nodes = cluster.nodes::<2>(&format!("host.max_running_jobs = 1\n{}", both("")));
    let (acme, bolt) = (nodes[0].client("acme"), nodes[1].client("bolt"));
    let blockers = [(); 2].map(|()| acme.block_queue());
    let waiting = Vec::from_iter((0..5).map(|_| acme.submit(sh("true"))));
    assert_eq!(bolt.ended(&bolt.submit(sh("echo mine")))["result"]["stdout"], "mine\n");
    assert_eq!(
        nodes.each_ref().map(|node| (node.metric("commands"), node.metric("cluster_queued_jobs"))),
        [(1.0, 5.0); 2]
    );
    for (job, sleeper) in &blockers {
        acme.delete(job).is(200);
        wait_until("its node kills it", || sleeper.count() == 0);
    }
    waiting.iter().for_each(|job| assert_eq!(acme.ended(job)["state"], "finished"));
}

#[test]
fn a_rate_is_divided_among_the_nodes_that_serve_the_tenant() {
    let Some(cluster) = Backends::if_installed() else { return };
    let nodes = cluster.nodes::<2>(&both("max_requests_per_second = 4"));
    // By itself, a node that has been left alone for a second would take all four.
    wait_until("each node takes half", || {
        std::thread::sleep(std::time::Duration::from_millis(1050));
        let taken =
            |node: &Server| (0..4).filter(|_| node.client("acme").get("/v1/policies").status == 200).count();
        nodes.each_ref().map(taken) == [2, 2]
    });
}

#[test]
fn a_queued_request_gets_what_another_node_frees_and_a_lower_cap_takes_hold() {
    let Some(cluster) = Backends::if_installed() else { return };
    let config = |memory| {
        format!(
            "host.queue_timeout = '100s'\n{}",
            both(&format!("max_memory = '{memory}MiB'\nmax_queued = 1"))
        )
    };
    let mut nodes = cluster.nodes::<2>(&config(256));
    let [first, second] = [(); 2].map(|()| nodes[0].client("acme").occupy("/v1/run"));
    let queued = nodes[1].client("acme").open("POST", "/v1/run", sh("echo queued").to_string());
    nodes.iter_mut().for_each(|node| drop(node.reload(&config(128))));
    drop(first);
    // For longer than a grant takes to count as idle.
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(nodes[1].metric("queued"), 1.0);
    drop(second);
    assert_eq!(Answer::read(queued).stdout(), "queued\n");
}

#[test]
fn a_tenant_whose_statements_are_stuck_leaves_connections_for_others() {
    let Some(cluster) = Backends::if_installed() else { return };
    let node = cluster.node("", &both(""));
    cluster.sql(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(50); RETURN new; END';
         CREATE TRIGGER slow BEFORE INSERT ON jobs FOR EACH ROW WHEN (new.tenant = 'acme') EXECUTE FUNCTION slow()",
    );
    let stuck = || {
        cluster.sql("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state = 'active' AND query LIKE 'SELECT refusal%'")
    };
    let submit = || node.client("acme").open("POST", "/v1/jobs", json!({"run": sh("true")}).to_string());
    let first = [(); 2].map(|()| submit());
    wait_until("two are stuck", || stuck() == "2");
    // Hanging up does not free their connections for more.
    drop(first);
    let (_more, bolt) = ([(); 8].map(|()| submit()), node.client("bolt"));
    (0..8).for_each(|_| assert_eq!(bolt.ended(&bolt.submit(sh("true")))["state"], "finished"));
    assert_eq!(stuck(), "2");
    cluster.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'");
}
