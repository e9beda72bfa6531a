//! A low limit on open files lowers the caps, and is never a 500.

use serde_json::json;

use crate::client::{Answer, sh};
use crate::harness::Server;
use crate::support::caller::Caller;
use crate::support::process::{Sleeper, descriptors};
use crate::support::wait_until;
use crate::{prepared, tenant};

const TERMS: &str = "max_sandboxes = 1000\nmax_concurrent = 1000\nmax_memory = '1TiB'";

fn launch(limit: u32) -> (Server, bool) {
    let mut server = prepared();
    let caller = Caller::new().under(["prlimit", &format!("--nofile={limit}")]);
    let serve = server.with_languages(caller.command("serve"));
    let tenants = ["acme", "bolt", "core"].map(|name| tenant(name, TERMS)).concat();
    let is_up =
        server.configure(&format!("[host]\nmax_memory = '2TiB'\n{tenants}")).try_launch(serve).is_ok();
    (server, is_up)
}

/// The number in front of `what`, in the line that the start wrote.
fn cap(server: &Server, what: &str) -> usize {
    let said = server.said("the limit of 1024 open files lowers the caps").unwrap();
    said.split_once(what).unwrap().0.split_whitespace().last().unwrap().parse().unwrap()
}

#[test]
fn past_the_limit_on_open_files_a_tenant_gets_a_429_and_others_go_on() {
    let (server, _) = launch(1024);
    let [acme, bolt, core] = ["acme", "bolt", "core"].map(|name| server.client(name));
    let (sandboxes, commands) = (cap(&server, "sandboxes") / 2, cap(&server, "commands") / 2);
    let [own, others] = [&acme, &bolt].map(|client| {
        let made = Vec::from_iter((0..sandboxes).map(|_| client.sandbox(json!({}))));
        client.post("/v1/sandboxes", json!({})).over_quota(&format!("your cap of {sandboxes} sandboxes"));
        made
    });
    core.post("/v1/sandboxes", json!({})).over_quota("the service is at its cap");

    let sleeper = Sleeper::new();
    let job = sh(&sleeper).to_string();
    let mut running = Vec::from_iter((0..commands).map(|_| acme.open("POST", "/v1/run", &job)));
    wait_until("its commands run", || sleeper.count() == commands);
    acme.run(sh("true")).over_quota("open files");
    acme.get(&format!("{}/dir", own[0])).over_quota("open files");
    core.run(sh("true")).stdout();
    bolt.get(&format!("{}/dir", others[0])).is(200);

    // With every cap reached, both processes still have descriptors for a command that starts.
    running.extend(others[1..commands].iter().map(|path| bolt.open("POST", &format!("{path}/exec"), &job)));
    wait_until("all commands run", || sleeper.count() == running.len());
    let idle = Vec::from_iter((0..cap(&server, "connections")).map(|_| core.open("GET", "/healthz", "")));
    idle.iter().for_each(|stream| _ = Answer::read(stream).is(200));
    core.run(sh("true")).stdout();
    let used = [server.pid(), server.launcher()].map(descriptors);
    assert!(used.iter().all(|used| *used < 1024 - 64), "{used:?}");

    acme.delete(&own[0]).is(204);
    core.sandbox(json!({}));
}

#[test]
fn a_limit_that_is_too_low_to_serve_is_refused_with_its_fix() {
    let (server, is_up) = launch(100);
    assert!(!is_up && server.log().contains("ulimit -n"), "{}", server.log());
}
