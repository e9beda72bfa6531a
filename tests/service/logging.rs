//! The log on stderr, and the request id that ties it to a response and an audit line.

use std::io::{BufRead, BufReader, PipeReader};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::client::{Answer, EVENTS, sh};
use crate::harness::{Server, hash_of, key_of};
use crate::support::process::{children, signal};
use crate::support::wait_until;
use crate::{both, prepared};

const JSON_DEBUG: &str = "--log-format json --log-level debug";

fn start_with(flags: &str) -> Server {
    start_configured(flags, "")
}

fn start_configured(flags: &str, config: &str) -> Server {
    let mut server = prepared();
    let mut serve = server.serve();
    serve.args(flags.split_whitespace());
    server.configure(&(config.to_owned() + &both(""))).launch(serve);
    server
}

/// Every line of the log, each of which has to be JSON.
fn events(server: &Server) -> Vec<Value> {
    server.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

fn id_of(answer: &Answer) -> &str {
    answer.header("x-request-id").unwrap()
}

#[test]
fn one_id_is_in_the_header_the_error_the_log_and_the_audit_line() {
    let server = start_with(JSON_DEBUG);
    let acme = server.client("acme").header("X-Request-Id: chosen");
    let (ran, failed) = (acme.run(sh("true")), acme.run(json!({"command": ["absent"]})));
    assert!(id_of(&ran) != id_of(&failed) && id_of(&ran).len() == 32);
    assert_eq!(failed.json(400)["error"]["request_id"], id_of(&failed));
    let audit = server.audit(2);
    assert_eq!([&audit[0]["request_id"], &audit[1]["request_id"]], [id_of(&ran), id_of(&failed)]);

    let snapshot = acme.save(&acme.sandbox(json!({}))).id();
    std::fs::write(server.state().join(format!("snapshots/acme/{snapshot}.tar.zst")), "no archive").unwrap();
    let broken = acme.post("/v1/sandboxes", json!({"snapshot": snapshot}));
    let lines = Vec::from_iter(events(&server).into_iter().filter(|it| it["request_id"] == id_of(&broken)));
    let [cause, response] = &lines[..] else { panic!("{lines:?}") };
    assert!(cause["message"].as_str().unwrap().contains("damaged"), "{cause}");
    assert_eq!([&cause["level"], &cause["tenant"]], ["error", "acme"]);
    assert_eq!(
        [&response["level"], &response["method"], &response["route"]],
        ["debug", "POST", "/v1/sandboxes"]
    );
    assert_eq!(response["status"], 500);
}

#[test]
fn errors_outside_a_handler_have_the_id_too() {
    let mut server = start_with(JSON_DEBUG);
    let (acme, stranger) = (server.client("acme"), server.stranger());
    for (answer, status) in
        [(stranger.run(sh("true")), 401), (stranger.get("/absent"), 404), (stranger.delete("/healthz"), 405)]
    {
        assert_eq!(answer.json(status)["error"]["request_id"], id_of(&answer));
    }
    let mut socket = acme.attach(&acme.sandbox(json!({}))).start(sh("sleep 200"));
    let stream = acme.header(EVENTS).occupy("/v1/run").0;
    signal(server.launcher(), Signal::KILL);
    let streamed = Answer::read(stream);
    assert_eq!(streamed.events().pop().unwrap().1["error"]["request_id"], id_of(&streamed));
    let socket_id = socket.expect("error")["error"]["request_id"].take();
    drop(socket);

    assert_eq!(server.wait().code(), Some(125));
    let attached = server.audit(2).into_iter().find(|line| line["route"] == "attach").unwrap();
    assert!(socket_id.is_string() && attached["request_id"] == socket_id, "{attached}");
    let last = events(&server).pop().unwrap();
    assert!(last["level"] == "error" && last["message"].as_str().unwrap().contains("the launcher died"));
}

#[test]
fn the_debug_log_has_no_key_and_nothing_from_a_request_but_its_method() {
    let server = start_with("--log-level debug");
    let acme = server.client("acme");
    acme.run(json!({"language": "bash", "code": "echo SECRET >&2", "env": {"SECRET": "SECRET"}})).stdout();
    acme.run(json!({"SECRET": 1})).is(400);
    acme.get("/v1/sandboxes/SECRET/files?path=SECRET").is(404);
    acme.get("/SECRET").is(404);
    server.with_key("SECRET").run(sh("true")).is(401);
    let log = server.log();
    assert_eq!(log.matches(" DEBUG stockade: responded method=").count(), 5, "{log}");
    assert!(log.contains("unauthorized") && log.contains("invalid_request"), "{log}");
    for secret in ["SECRET", &key_of("acme"), &hash_of(&key_of("acme"))] {
        assert!(!log.contains(secret), "{log}");
    }
}

#[test]
fn the_level_chooses_the_lines_but_the_address_is_always_a_plain_one() {
    for (flags, has_info) in [("", true), ("--log-level warn", false), ("--log-level off", false)] {
        let mut server = start_with(flags);
        server.client("acme").run(sh("true")).stdout();
        server.signal(Signal::TERM);
        assert!(server.wait().success());
        let log = server.log();
        assert!(log.lines().any(|line| line == format!("stockade: listening on {}", server.url)), "{log}");
        assert_eq!(log.contains("Z INFO  stockade: draining"), has_info, "{log}");
        assert!(!log.contains("DEBUG"), "{log}");
    }
}

#[test]
fn a_generated_key_is_printed_and_is_in_no_event() {
    let mut server = prepared();
    let mut serve = server.serve();
    serve.args(JSON_DEBUG.split(' '));
    server.launch(serve);
    let key = server.said("the API key is ").unwrap();
    server.with_key(&key).run(sh("true")).stdout();
    let log = server.log();
    let with_key = Vec::from_iter(log.lines().filter(|line| line.contains(&key)));
    assert_eq!(with_key, [format!("stockade: the API key is {key}")]);
}

#[test]
fn the_launchers_start_and_faults_are_logged_and_a_clean_stop_is_no_death() {
    let mut server = start_configured("--log-format json", "[pool]\nsize = 0\n");
    let launcher = server.launcher();
    wait_until("the start-up checks have ended", || children(launcher).is_empty());
    server.client("acme").sandbox(json!({}));
    let [init] = children(launcher)[..] else { panic!("the launcher has one child for each sandbox") };
    signal(init, Signal::KILL);
    wait_until("the fault is logged", || server.log().contains("launcher: the init process of sandbox"));
    server.signal(Signal::TERM);
    assert!(server.wait().success());
    let about_it = events(&server).into_iter().filter(|event| event["pid"] == launcher);
    let levels = Vec::from_iter(about_it.map(|mut event| event["level"].take()));
    assert_eq!(levels, ["info", "warn"], "{}", server.log());
}

#[test]
fn a_pool_that_cannot_be_refilled_is_logged() {
    let server = start_configured("--log-format json", "[pool]\npreload = ['absent']\n");
    let find = || events(&server).into_iter().find(|event| event["message"] == "cannot refill the pool");
    wait_until("it is logged", || find().is_some());
    assert!(find().unwrap()["error"].as_str().unwrap().contains("No module named 'absent'"));
}

/// A service that logs every request to a pipe, which has been read up to the listening address.
fn start_on_pipe() -> (Server, BufReader<PipeReader>) {
    let (mut server, (reader, writer)) = (prepared(), std::io::pipe().unwrap());
    rustix::pipe::fcntl_setpipe_size(&writer, 4096).unwrap();
    let mut serve = server.serve();
    serve.args(["--log-level", "debug"]);
    server.configure(&both("")).spawn(serve, writer.into());
    let mut reader = BufReader::new(reader);
    let url =
        (&mut reader).lines().find_map(|line| Some(line.unwrap().split_once("listening on ")?.1.to_owned()));
    server.url = url.unwrap();
    (server, reader)
}

#[test]
fn a_stalled_or_closed_stderr_stops_no_request_and_no_exit() {
    // More lines than the queue and the smallest pipe hold, even with pages of 64 KiB.
    for (is_closed, requests) in [(false, 5000), (true, 1)] {
        let (mut server, reader) = start_on_pipe();
        let _stalled = (!is_closed).then_some(reader);
        let acme = server.client("acme");
        (0..requests).for_each(|_| _ = acme.get("/healthz").is(200));
        wait_until("lost lines are counted", || {
            let metrics = acme.get("/metrics").text();
            metrics
                .lines()
                .filter_map(|line| line.strip_prefix("stockade_log_dropped_total "))
                .any(|n| n != "0")
        });
        assert_eq!(acme.run(sh("echo hi")).stdout(), "hi\n");
        signal(server.launcher(), Signal::KILL);
        assert_eq!(server.wait().code(), Some(125));
    }
}

#[test]
fn an_error_has_its_field_and_a_hint_that_a_tenant_can_follow() {
    let server = start_with("");
    let acme = server.client("acme");
    for (job, field, hint) in [
        (json!({"language": "bash"}), "code", "Give code or files"),
        (json!({"command": ["no-such"]}), "command", "Check the name"),
        (
            json!({"command": ["true"], "limits": {"memory": "1TiB"}}),
            "limits.memory",
            "Ask the operator for more",
        ),
    ] {
        let error = &acme.run(job).json(400)["error"];
        assert_eq!((&error["field"], &error["hint"]), (&json!(field), &json!(hint)), "{error}");
        let message = error["message"].as_str().unwrap();
        assert!(message.starts_with(&format!("{field}: ")) && message.ends_with(hint), "{error}");
    }
}
