//! Background processes: their routes, their audit lines, and what ends them.

use std::io::Read;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::client::{Answer, EVENTS, sh, with};
use crate::support::process::Sleeper;
use crate::support::wait_until;
use crate::{both, both_keeping, start};

#[test]
fn a_process_takes_input_and_signals_and_keeps_its_output_and_result() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let cat = acme.process(&sandbox, sh("cat; echo done >&2; exit 3"));
    let stdin = format!("{cat}/stdin");
    acme.post(&stdin, json!({"data": "one "})).is(204);
    assert_eq!(
        acme.get(&format!("{cat}/output?wait=10m")).json(200),
        json!({"stdout": "one ", "stderr": "", "encoding": "utf8", "next_offset": 4, "skipped": 0, "state": "running"})
    );
    for wait in ["0", "20ms"] {
        let running = acme.get(&format!("{cat}?wait={wait}")).json(200);
        assert_eq!((&running["state"], running.get("result")), (&json!("running"), None));
    }
    acme.post(&stdin, json!({"data": "/w==", "encoding": "base64", "eof": true})).is(204);
    let ended = acme.get(&format!("{cat}?wait=10m&encoding=base64")).json(200);
    assert_eq!((&ended["result"]["exit_code"], &ended["result"]["stdout"]), (&json!(3), &json!("b25lIP8=")));
    assert_eq!(
        acme.get(&format!("{cat}/output?offset=4&encoding=base64")).json(200),
        json!({"stdout": "/w==", "stderr": "ZG9uZQo=", "encoding": "base64", "next_offset": 10, "skipped": 0, "state": "ended"})
    );
    acme.post(&stdin, json!({"data": "late"})).error(409, "invalid_request");

    let [signaled, stopped] = [(); 2].map(|()| acme.process(&sandbox, sh("echo up; exec sleep 200")));
    acme.get(&format!("{signaled}/output?wait=10m")).is(200);
    acme.post(&format!("{signaled}/signal"), json!({"signal": 10})).is(204);
    assert_eq!(acme.get(&format!("{signaled}?wait=10m")).json(200)["result"]["signal"], 10);
    assert_eq!(acme.delete(&stopped).json(200)["result"]["status"], "cancelled");
    let listed = acme.get(&format!("{sandbox}/processes")).json(200);
    let listed = listed["processes"].as_array().unwrap().iter().map(|one| json!([one["id"], one["state"]]));
    assert_eq!(Value::from_iter(listed), json!([["p1", "ended"], ["p2", "ended"], ["p3", "ended"]]));
    let audit =
        server.audit(3).into_iter().map(|line| json!([line["route"], line["process"], line["status"]]));
    assert_eq!(
        Value::from_iter(audit),
        json!([["process", "p1", "exited"], ["process", "p2", "signaled"], ["process", "p3", "cancelled"]])
    );
}

#[test]
fn a_bad_request_about_a_process_names_its_field() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let (cat, processes) = (acme.process(&sandbox, sh("cat")), format!("{sandbox}/processes"));
    let start = |more| acme.post(&processes, with(sh("true"), more));
    for (answer, field) in [
        (start(json!({"limits": {"timeout": "1h"}})), "limits.timeout"),
        (start(json!({"limits": {"timeout": "unlimited"}})), "limits.timeout"),
        (start(json!({"limits": {"memory": "1GiB"}})), "limits.memory"),
        (start(json!({"encoding": "utf8"})), "encoding"),
        (start(json!({"terminal": {"rows": 1}})), "terminal.columns"),
        (acme.get(&format!("{cat}?wait=11m")), "wait"),
        (acme.get(&format!("{cat}/output?offset=-1")), "offset"),
        (acme.post(&format!("{cat}/signal"), json!({"signal": 0})), "signal"),
        (acme.post(&format!("{cat}/stdin"), json!({"data": "!", "encoding": "base64"})), "data"),
    ] {
        assert_eq!(answer.error(400, "invalid_request")["field"], field);
    }
    assert_eq!(acme.get(&format!("{processes}/p9")).error(404, "not_found")["field"], "process");
    assert_eq!(
        start(json!({"command": ["no-such-program"]})).error(400, "program_not_found")["field"],
        "command"
    );
}

#[test]
fn only_a_policy_that_keeps_processes_lets_them_outlast_its_timeout() {
    let server = start(&both_keeping(""));
    let acme = server.client("acme");
    let [kills, keeps] = ["patient", "keeping"]
        .map(|policy| acme.sandbox(json!({"policy": policy, "limits": {"timeout": "50ms"}})));
    let status = |sandbox, more| {
        let process = acme.process(sandbox, with(sh("sleep 0.3"), more));
        acme.get(&format!("{process}?wait=10m")).json(200)["result"]["status"].take()
    };
    assert_eq!(status(&kills, json!({})), "timed_out");
    assert_eq!(status(&keeps, json!({})), "exited");
    assert_eq!(status(&keeps, json!({"limits": {"timeout": "9d"}})), "exited");
    assert_eq!(status(&keeps, json!({"limits": {"timeout": "20ms"}})), "timed_out");
}

#[test]
fn followers_get_the_output_from_their_offset_and_are_told_what_is_gone() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let talker = acme.process(&sandbox, sh("printf abc; read line; printf de >&2"));
    acme.get(&format!("{talker}/output?wait=10m")).is(200);
    let follow = |process: &str, offset| {
        acme.header(EVENTS).open("GET", &format!("{process}/output?offset={offset}"), "")
    };
    follow(&talker, 0).read_exact(&mut [0]).unwrap();
    let followers = [(); 3].map(|()| follow(&talker, 1));
    acme.post(&format!("{talker}/stdin"), json!({"data": "\n"})).is(204);
    for events in followers.map(|stream| Answer::read(stream).events()) {
        assert_eq!(
            json!(events[..3]),
            json!([
                ["start", {"id": "p1"}],
                ["stdout", {"data": "bc", "next_offset": 3}],
                ["stderr", {"data": "de", "next_offset": 5}],
            ])
        );
        assert_eq!((events[3].0.as_str(), &events[3].1["status"]), ("result", &json!("exited")));
    }

    let flood = acme.process(&sandbox, sh("head -c 3M /dev/zero | tr '\\0' a"));
    acme.get(&format!("{flood}?wait=10m")).is(200);
    assert_eq!(acme.get(&format!("{flood}/output")).json(200)["skipped"], 2 << 20);
    let events = Answer::read(follow(&flood, 0)).events();
    assert_eq!(json!(events[1]), json!(["skipped", {"bytes": 2 << 20}]));
    assert_eq!(events[2].1["next_offset"], 3 << 20);
}

#[test]
fn a_websocket_joins_a_terminal_and_leaves_it_running() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let job = sh("stty -echo; stty size; while read line; do echo $line $(stty size); done");
    acme.process(&sandbox, with(job, json!({"terminal": {"rows": 10, "columns": 20}})));
    let join = |offset| {
        let mut socket = acme.attach(&sandbox);
        socket.say("join", json!({"process": "p1", "offset": offset})).expect("start");
        socket
    };
    let mut first = join(0);
    first.until_it_prints("10 20").say("resize", json!({"rows": 30, "columns": 40}));
    // What it sends just before it leaves still arrives.
    first.say("stdin", json!({"data": "one\n"})).0.close(None).unwrap();
    let mut second = join("10 20\r\n".len());
    assert!(second.hear()["data"].as_str().unwrap().starts_with("one 30 40"));
    second.say("stdin", json!({"data": "two\n"})).until_it_prints("two 30 40");
    assert_eq!(second.say("cancel", json!({})).expect("result")["status"], "cancelled");

    acme.process(&sandbox, sh("cat"));
    let mut cat = acme.attach(&sandbox);
    cat.say("join", json!({"process": "p2"})).expect("start");
    assert_eq!(
        cat.say("stdin", json!({"data": "hi"})).say("eof", json!({})).expect("result")["stdout"],
        "hi"
    );
    let unknown = acme.attach(&sandbox).say("join", json!({"process": "p9"})).expect("error");
    assert_eq!(unknown["error"]["code"], "not_found");
}

#[test]
fn a_process_alone_does_not_keep_its_sandbox_from_being_idle() {
    let mut server = start(&both(""));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let [alone, followed] = [(); 2].map(|()| acme.sandbox(json!({})));
    acme.process(&alone, sh(&sleeper));
    let mut follower =
        acme.header(EVENTS).open("GET", &(acme.process(&followed, sh(&sleeper)) + "/output"), "");
    follower.read_exact(&mut [0]).unwrap();
    wait_until("both run", || sleeper.count() == 2);
    server.reload(&both("idle_timeout = '50ms'"));
    wait_until("one is stopped", || sleeper.count() == 1);
    acme.get(&alone).is(404);
    acme.get(&followed).is(200);
    drop(follower);
    wait_until("the other is stopped", || sleeper.count() == 0);
}

#[test]
fn a_drain_does_not_wait_for_a_process_or_its_followers_and_audits_it() {
    let mut server = start(&format!("[host]\ndrain_timeout = '10m'\n{}", both("")));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let sandbox = acme.sandbox(json!({}));
    let process = acme.process(&sandbox, sh(&sleeper));
    let follower = acme.header(EVENTS).open("GET", &format!("{process}/output"), "");
    follower.peek(&mut [0]).unwrap();
    let _waiter = acme.open("GET", &format!("{process}?wait=10m"), "");
    let mut joined = acme.attach(&sandbox);
    joined.say("join", json!({"process": "p1"})).expect("start");
    server.signal(Signal::TERM);
    assert!(["result", "error"].contains(&Answer::read(follower).events()[1].0.as_str()));
    drop(joined);
    assert!(server.wait().success());
    assert_eq!((sleeper.count(), &server.audit(1)[0]["process"]), (0, &json!("p1")));
}
