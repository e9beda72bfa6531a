//! Stored jobs: their states, their quotas, and crashes.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::client::{Answer, Client, sh, with};
use crate::support::wait_until;
use crate::{both, start};

const ONE_AT_A_TIME: &str = "[host]\nmax_running_jobs = 1\n";

#[test]
fn a_run_and_a_judge_are_stored_polled_and_listed_for_their_tenant_alone() {
    let server = start(&both("")).without_fronts();
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let run = acme.submit(sh("echo hi"));
    let judge = json!({"judge": with(sh("cat"), json!({"cases": [{"stdin": "a", "expected_output": "b"}]}))});
    let judge = acme.post("/v1/jobs", judge).is(202).header("location").unwrap().to_owned();
    let ended = acme.ended(&run);
    assert_eq!(
        json!([ended["state"], ended["attempts"], ended["result"]["stdout"]]),
        json!(["finished", 1, "hi\n"])
    );
    assert_eq!(acme.ended(&judge)["result"]["verdict"], "wrong_answer");
    assert!(server.audit(2).iter().any(|line| line["job"] == ended["id"]));

    let missing = acme.ended(&acme.submit(json!({"command": ["no-such-program"]})));
    assert_eq!(json!([missing["state"], missing["error"]["code"]]), json!(["failed", "program_not_found"]));
    let first = acme.get("/v1/jobs?state=finished&limit=1").json(200);
    let second =
        acme.get(&format!("/v1/jobs?state=finished&after={}", first["next"].as_str().unwrap())).json(200);
    assert!(judge.ends_with(first["jobs"][0]["id"].as_str().unwrap()));
    assert_eq!((second["jobs"].as_array().unwrap().len(), &second["jobs"][0]["id"]), (1, &ended["id"]));

    assert!(bolt.list("jobs").is_empty());
    bolt.get(&run).error(404, "not_found");
    bolt.delete(&format!("{run}?purge=true")).error(404, "not_found");
    assert_eq!(acme.get(&run).json(200), ended);
    let bad = acme.post("/v1/jobs", json!({"run": {"language": "nothing", "code": ""}})).json(400);
    assert_eq!(bad["error"]["field"], "run.language");
}

#[test]
fn requests_with_one_idempotency_key_make_one_job() {
    let server = start(&both(""));
    let [acme, bolt] = ["acme", "bolt"].map(|name| server.client(name).header("Idempotency-Key: first"));
    let jobs = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| acme.submit(sh("true")))).map(|thread| thread.join().unwrap())
    });
    assert!(jobs.iter().all(|job| *job == jobs[0]) && acme.list("jobs").len() == 1);
    acme.post("/v1/jobs", json!({"run": sh("false")})).error(409, "already_exists");
    assert_ne!(bolt.submit(sh("true")), jobs[0]);
}

#[test]
fn cancelling_ends_a_job_wherever_it_is_and_frees_the_quota() {
    let server = start(&format!("{ONE_AT_A_TIME}{}", both("max_queued_jobs = 2\nmax_job_bytes = '64KiB'")));
    let acme = server.client("acme");
    let (running, sleeper) = acme.block_queue();
    assert_eq!(acme.get(&format!("{running}?wait=10ms")).json(200)["state"], "running");
    let large = json!({"run": with(sh("true"), json!({"stdin": "x".repeat(70_000)}))});
    acme.post("/v1/jobs", large).over_quota("65536");
    let queued = [(); 2].map(|()| acme.submit(sh("true")));
    acme.post("/v1/jobs", json!({"run": sh("true")})).over_quota("2 queued jobs");

    for job in [&queued[0], &running] {
        assert_eq!(acme.delete(job).json(200)["state"], "cancelled");
    }
    wait_until("its process is gone", || sleeper.count() == 0);
    assert_eq!(acme.ended(&queued[1])["state"], "finished");
    assert_eq!(acme.ended(&queued[0])["attempts"], 0);
    assert_eq!(acme.delete(&format!("{}?purge=true", queued[1])).json(200)["state"], "finished");
    acme.get(&queued[1]).error(404, "not_found");
}

#[test]
fn a_result_expires_and_gives_its_bytes_back() {
    let server = start(&both("job_retention = '1s'"));
    let acme = server.client("acme");
    let job = acme.submit(sh("true"));
    wait_until("it expires", || acme.get(&job).status == 404);
    wait_until("it is removed", || acme.get("/v1/usage").json(200)["stored_bytes"]["jobs"] == 0);
}

#[test]
fn one_tenants_long_jobs_do_not_hold_up_anothers() {
    let server = start(&format!("[host]\nmax_running_jobs = 2\n{}", both("")));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let [(first, _sleeper), _second] = [(); 2].map(|()| acme.block_queue());
    let waiting = acme.submit(sh("true"));
    for job in [(); 3].map(|()| bolt.submit(sh("true"))) {
        assert_eq!(bolt.ended(&job)["state"], "finished");
    }
    assert_eq!(acme.get(&waiting).json(200)["state"], "queued");
    acme.delete(&first).is(200);
    assert_eq!(acme.ended(&waiting)["state"], "finished");
}

#[test]
fn a_repeat_gets_its_job_although_its_blob_is_gone() {
    let server = start(&both(""));
    let acme = server.client("acme").header("Idempotency-Key: first");
    let blob = acme.send("POST", "/v1/blobs", "data").id();
    let request = json!({"judge": with(sh("cat"), json!({"cases": [{"stdin_blob": blob}]}))});
    let id = acme.post("/v1/jobs", request.clone()).json(202)["id"].take();
    acme.delete(&format!("/v1/blobs/{blob}")).is(204);
    assert_eq!(acme.post("/v1/jobs", request.clone()).json(202)["id"], id);
    server.client("acme").header("Idempotency-Key: second").post("/v1/jobs", request).is(400);
}

#[test]
fn across_20_sigkills_every_acknowledged_job_ends_with_exactly_one_result() {
    let mut server = start(&both(""));
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    // Each attempt has another output, so a second result would show.
    let job =
        |mark: &str| json!({"run": sh(format!("echo {mark}; cat /proc/sys/kernel/random/uuid; sleep 0.01"))});
    let (acknowledged, seen) = (Mutex::new(BTreeMap::new()), Mutex::new(BTreeMap::new()));
    let ask = |client: &Client, method, path: &str, body: String| {
        let answer = Answer::try_read(client.try_open(method, path, body)?)?;
        Some(answer.json(if method == "POST" { 202 } else { 200 }))
    };
    for round in 0..20 {
        std::thread::scope(|scope| {
            for tenant in ["acme", "bolt"] {
                let (client, acknowledged, seen) = (server.client(tenant), &acknowledged, &seen);
                scope.spawn(move || {
                    for index in 0..200 {
                        let mark = format!("{tenant}-{round}-{index}");
                        let stored = ask(&client, "POST", "/v1/jobs", job(&mark).to_string())?;
                        let path = format!("/v1/jobs/{}", stored["id"].as_str().unwrap());
                        acknowledged.lock().unwrap().insert(path.clone(), (tenant, mark));
                        if index % 4 == 3 {
                            let ended = ask(&client, "GET", &format!("{path}?wait=100s"), String::new())?;
                            seen.lock().unwrap().insert(path, ended);
                        }
                    }
                    Some(())
                });
            }
            let before = acknowledged.lock().unwrap().len();
            wait_until("the load has begun", || acknowledged.lock().unwrap().len() > before);
            std::thread::sleep(Duration::from_millis(random.u64(..250)));
            server.signal(Signal::KILL);
        });
        server.wait();
        server.launch(server.serve());
    }
    let (seen, mut most_attempts) = (seen.into_inner().unwrap(), 0);
    for (path, (tenant, mark)) in acknowledged.into_inner().unwrap() {
        let ended = server.client(tenant).ended(&path);
        let first_line = ended["result"]["stdout"].as_str().and_then(|text| text.lines().next());
        assert_eq!((&ended["state"], first_line), (&json!("finished"), Some(&*mark)), "{ended}");
        assert_eq!(seen.get(&path).unwrap_or(&ended), &ended);
        most_attempts = most_attempts.max(ended["attempts"].as_u64().unwrap());
    }
    assert!(most_attempts > 1, "no kill interrupted a job");
    for tenant in ["acme", "bolt"] {
        wait_until("none is queued", || server.client(tenant).get("/v1/usage").json(200)["queued_jobs"] == 0);
    }
}

#[test]
fn a_job_that_a_drain_cuts_short_runs_again() {
    let mut server = start(&format!("[host]\ndrain_timeout = '100ms'\n{}", both(""))).without_fronts();
    let (job, sleeper) = server.client("acme").block_queue();
    server.restart();
    wait_until("it runs again", || server.client("acme").get(&job).json(200)["attempts"] == 2);
    wait_until("only that attempt runs", || sleeper.count() == 1);
}

#[test]
fn a_job_runs_again_each_time_that_the_launcher_dies() {
    let mut server = start(&both(""));
    let (job, sleeper) = server.client("acme").block_queue();
    for attempt in 2..=5 {
        let launcher = rustix::process::Pid::from_raw(server.launcher().cast_signed()).unwrap();
        rustix::process::kill_process(launcher, Signal::KILL).unwrap();
        server.wait();
        wait_until("its process is gone", || sleeper.count() == 0);
        server.launch(server.serve());
        wait_until("it runs again", || sleeper.count() == 1);
        assert_eq!(server.client("acme").get(&job).json(200)["attempts"], attempt);
    }
}
