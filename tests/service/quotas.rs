//! Each cap, and fairness between tenants.

use std::path::PathBuf;

use serde_json::json;

use crate::client::{Answer, EVENTS, sh, with};
use crate::support::cgroup::{OfLauncher, folder_of};
use crate::support::process::Sleeper;
use crate::support::wait_until;
use crate::{both, start, tenant};

#[test]
fn a_tenant_at_its_cap_of_commands_or_sandboxes_gets_a_429_and_others_do_not() {
    let server = start(&both("max_concurrent = 1\nmax_sandboxes = 1"));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let (sandbox, holder) = (acme.sandbox(json!({})), acme.occupy("/v1/run"));
    acme.post("/v1/sandboxes", json!({})).over_quota("1 sandboxes");
    for answer in [acme.run(sh("true")), acme.exec(&sandbox, sh("true")), acme.header(EVENTS).run(sh("true"))]
    {
        answer.over_quota("1 commands");
    }
    assert_eq!(acme.attach(&sandbox).say("start", sh("true")).expect("error")["error"]["code"], "over_quota");
    bolt.exec(&bolt.sandbox(json!({})), sh("true")).stdout();
    drop(holder);
    server.until_metric("commands", 0);
    acme.delete(&sandbox).is(204);
    acme.post("/v1/sandboxes", json!({"snapshot": "none"})).is(404);
    let sandbox = acme.sandbox(json!({}));
    (0..10).for_each(|_| _ = acme.exec(&sandbox, sh("true")).stdout());
}

#[test]
fn a_full_host_serves_its_bounded_queue_in_turn() {
    let server =
        start(&format!("[host]\nmax_concurrent = 1\nmax_queued = 5\nqueue_timeout = '10m'\n{}", both("")));
    let holder = server.client("acme").occupy("/v1/run");
    let queue = |(name, place)| {
        let stream = server.client(name).open("POST", "/v1/run", sh("true").to_string());
        server.until_metric("queued", place);
        stream
    };
    let waiting = Vec::from_iter(["acme", "acme", "acme", "bolt", "bolt"].into_iter().zip(1..).map(queue));
    server.client("bolt").run(sh("true")).over_quota("queue");
    drop(holder);
    waiting.into_iter().for_each(|stream| _ = Answer::read(stream).stdout());
    let lines = server.audit(6);
    let order = lines.iter().filter(|line| line["outcome"] == "finished").map(|line| &line["tenant"]);
    assert_eq!(Vec::from_iter(order), ["acme", "bolt", "acme", "bolt", "acme"]);
}

#[test]
fn the_hosts_memory_is_not_overcommitted() {
    let server = start(&format!("[host]\nmax_memory = '200MiB'\nqueue_timeout = '50ms'\n{}", both("")));
    let (_holder, bolt) = (server.client("acme").occupy("/v1/run"), server.client("bolt"));
    bolt.run(sh("true")).over_quota("no room");
    let small = json!({"limits": {"memory": "64MiB"}});
    bolt.run(with(sh("true"), small.clone())).stdout();
    // The compiler has a limit of its own.
    bolt.run(with(small, json!({"language": "c", "code": "int main() {}"}))).over_quota("no room");
}

#[test]
fn a_sandbox_that_is_still_being_made_counts_against_the_cap() {
    let host = "[host]\nmax_memory = '200MiB'\nqueue_timeout = '10m'\n";
    let server = start(&(host.to_owned() + &both("max_sandboxes = 1")));
    let (_holder, acme) = (server.client("bolt").occupy("/v1/run"), server.client("acme"));
    let _waiting = acme.open("POST", "/v1/sandboxes", json!({"snapshot": "none"}).to_string());
    server.until_metric("queued", 1);
    acme.post("/v1/sandboxes", json!({})).over_quota("1 sandboxes");
}

#[test]
fn what_an_idle_sandbox_holds_counts_as_its_tenants_memory() {
    let server = start(&both("max_memory = '150MiB'"));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let segment = "import ctypes as c; l = c.CDLL(None); l.shmat.restype = c.c_void_p; n = 40 << 20\n\
                   c.memset(l.shmat(l.shmget(0, n, 0o600), None, 0), 1, n)";
    let fill = "head -c 40M /dev/zero > /tmp/file";
    let abandon = |sandbox: &str| {
        let sleeper = Sleeper::new();
        let _stream =
            acme.open("POST", &format!("{sandbox}/exec"), sh(format!("{fill}; {sleeper}")).to_string());
        wait_until("the file is written", || sleeper.count() == 1);
    };
    let ways: [&dyn Fn(&str); 4] = [
        &|sandbox| _ = acme.exec(sandbox, sh(fill)).stdout(),
        &|sandbox| _ = acme.exec(sandbox, json!({"language": "python", "code": segment})).stdout(),
        &|sandbox| _ = acme.send("PUT", &format!("{sandbox}/files?path=file"), vec![1; 40 << 20]).is(204),
        &abandon,
    ];
    for leave_behind in ways {
        let sandbox = acme.sandbox(json!({}));
        leave_behind(&sandbox);
        server.until_metric("commands", 0);
        acme.run(sh("true")).over_quota("memory");
        bolt.run(sh("true")).stdout();
        acme.delete(&sandbox).is(204);
        acme.run(sh("true")).stdout();
    }

    let sandbox = acme.sandbox(json!({}));
    acme.exec(&sandbox, sh("head -c 40M /dev/zero > file")).stdout();
    let snapshot = acme.save(&sandbox).id();
    acme.delete(&format!("{sandbox}/files?path=file")).is(204);
    acme.run(sh("true")).stdout();
    acme.delete(&sandbox).is(204);
    acme.sandbox(json!({"snapshot": snapshot}));
    acme.run(sh("true")).over_quota("memory");
}

#[test]
fn a_file_call_reserves_what_it_could_add() {
    let server = start(&both("max_memory = '150MiB'"));
    let acme = server.client("acme");
    let (roomy, small) = (acme.sandbox(json!({})), acme.sandbox(json!({"limits": {"disk": "16MiB"}})));
    let upload = acme.begin("PUT", &format!("{roomy}/files?path=file"), 151 << 20);
    Answer::read(upload).error(413, "too_large");
    acme.exec(&roomy, sh("head -c 4M /dev/zero > file")).stdout();
    let diff = "--- /dev/null\n+++ a\n@@ -0,0 +1 @@\n+hi\n";
    acme.send("POST", &format!("{roomy}/patch"), diff).over_quota("limits.disk");
    acme.send("POST", &format!("{small}/patch"), diff).is(200);
    let snapshot = json!({"snapshot": acme.save(&roomy).id()});
    acme.post("/v1/sandboxes", snapshot.clone()).over_quota("limits.disk");
    acme.sandbox(with(snapshot, json!({"limits": {"disk": "16MiB"}})));
}

#[test]
fn snapshots_stop_at_their_cap_of_bytes() {
    let server = start(&both("max_snapshot_bytes = '1MiB'"));
    let [(acme, sandbox), (bolt, other)] = ["acme", "bolt"].map(|name| {
        let sandbox = server.client(name).sandbox(json!({}));
        server.client(name).exec(&sandbox, sh("head -c 600K /dev/urandom > noise")).stdout();
        (server.client(name), sandbox)
    });
    let racing = [(); 3].map(|()| acme.open("POST", &format!("{sandbox}/snapshots"), ""));
    let mut answers = racing.map(Answer::read);
    answers.sort_by_key(|answer| answer.status);
    answers[1..].iter().for_each(|answer| answer.over_quota("snapshot"));
    assert_eq!(std::fs::read_dir(server.state().join("snapshots/acme")).unwrap().count(), 1);
    bolt.save(&other).id();
    acme.delete(&format!("/v1/snapshots/{}", answers[0].id())).is(204);
    acme.save(&sandbox).id();
}

#[test]
fn a_tenant_over_its_rate_gets_a_429_and_later_gets_in() {
    let server = start(&(tenant("acme", "max_requests_per_second = 1") + &tenant("bolt", "")));
    let ask = |name| server.client(name).get("/v1/sandboxes");
    (0..100).map(|_| ask("acme")).find(|answer| answer.status != 200).unwrap().over_quota("a second");
    ask("bolt").is(200);
    wait_until("it gets in again", || ask("acme").status == 200);
}

#[test]
fn each_tenants_commands_share_one_cpu_cgroup_that_goes_with_them() {
    let server = start(&format!("[pool]\nsize = 0\n{}", both("")));
    let cgroups = OfLauncher::new(server.launcher());
    let holders = ["acme", "acme", "bolt"].map(|name| server.client(name).occupy("/v1/run"));
    let groups: [PathBuf; 3] = holders.each_ref().map(|(_, sleeper)| {
        let leaf = folder_of(sleeper.pids()[0], "cpu");
        cgroups.list().into_iter().find(|group| leaf.starts_with(group)).unwrap()
    });
    assert!(groups[0] == groups[1] && groups[0] != groups[2], "{groups:?}");
    assert_eq!(groups[0].parent(), groups[2].parent());
    assert!(
        groups.iter().all(|group| ["cpu.shares", "cpu.weight"].iter().any(|file| group.join(file).exists()))
    );
    drop(holders);
    wait_until("the tenants' cgroups are gone", || cgroups.count() == 0);
}

#[test]
fn with_several_tenants_none_gets_more_than_half_of_the_host_unless_it_is_given_more() {
    let server = start(&format!("[host]\nmax_memory = '1GiB'\n{}", both("")));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let _holders = [(); 4].map(|()| acme.occupy("/v1/run"));
    acme.run(sh("true")).over_quota("512 MiB");
    bolt.run(sh("true")).stdout();
}

#[test]
fn a_stream_that_outruns_its_tenants_rate_is_held_back() {
    let server = start(&both("max_stream_bytes_per_second = '64KiB'"));
    let job = with(sh("head -c 20M /dev/zero | tr '\\0' a"), json!({"limits": {"timeout": "1s"}}));
    let events = server.client("acme").header(EVENTS).run(job).events();
    let (name, result) = events.last().unwrap();
    assert_eq!((name.as_str(), &result["status"]), ("result", &json!("timed_out")));
    assert!(result["stdout_bytes"].as_u64().unwrap() < 4 << 20);
}

#[test]
fn a_listing_that_would_swell_as_json_is_refused() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let code = "for n in range(12_000): open(f'{n}' + '\\1' * 250, 'w')";
    acme.exec(&sandbox, json!({"language": "python", "code": code})).stdout();
    acme.get(&format!("{sandbox}/dir")).error(413, "too_large");
}
