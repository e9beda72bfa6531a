//! What a client can hold by being slow, idle or large.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::client::{Answer, EVENTS, sh};
use crate::support::wait_until;
use crate::{both, start};

#[track_caller]
fn assert_is_closed(mut stream: TcpStream) {
    let end = stream.read_to_end(&mut Vec::new()).map_err(|cause| cause.kind());
    assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

#[test]
fn idle_connections_make_way_and_busy_ones_are_capped() {
    let server = start(&format!("[http]\nmax_connections = 2\nclient_timeout = '10m'\n{}", both("")));
    let acme = server.client("acme");
    let (_first, sleeper) = acme.occupy("/v1/run");
    let mut idle = Vec::from_iter((0..60).map(|_| server.stranger().connect()));
    idle.drain(..20).for_each(assert_is_closed);
    let second = acme.occupy("/v1/run");
    acme.get("/v1/sandboxes").over_quota("too many requests");
    // No tenant can keep another out altogether.
    server.client("bolt").get("/v1/sandboxes").is(200);
    server.stranger().get("/healthz").is(200);
    assert_eq!(sleeper.count(), 1);
    drop(second);
    wait_until("there is room again", || acme.get("/v1/sandboxes").status == 200);
}

#[test]
fn bodies_files_and_headers_have_limits() {
    let server = start(&format!("[http]\nmax_body = '64KiB'\nmax_file = '128KiB'\n{}", both("")));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let (file, job) = (format!("{sandbox}/files?path=file"), sh("true").to_string());
    let padded = |length: usize| job.clone() + &" ".repeat(length - job.len());
    acme.send("POST", "/v1/run", padded(64 << 10)).stdout();
    acme.send("PUT", &file, padded(128 << 10)).is(204);
    let chunked = acme.header("Transfer-Encoding: chunked");
    for (method, path, most) in [("POST", "/v1/run", 64 << 10), ("PUT", &file, 128 << 10)] {
        let chunk = format!("{:x}\r\n{}\r\n0\r\n\r\n", most + 1, padded(most + 1));
        let announced = Answer::read(acme.begin(method, path, 1 << 40));
        for answer in [announced, acme.send(method, path, padded(8 << 20)), chunked.send(method, path, chunk)]
        {
            assert_eq!(answer.error(413, "too_large")["field"], "body");
        }
    }
    assert_eq!(acme.exec(&sandbox, sh("wc -c < file; echo >> file")).stdout(), "131072\n");
    acme.get(&file).error(413, "too_large");
    acme.header(&format!("Long: {}", "a".repeat(40 << 10))).get("/healthz").is(431);
    acme.header(&["Many: a"; 101].join("\r\n")).get("/healthz").is(431);
}

#[test]
fn a_tenants_unfinished_requests_are_capped_in_number_and_in_bytes() {
    let http = "[http]\nmax_body = '4KiB'\nclient_timeout = '10m'\n";
    let server = start(&(http.to_owned() + &both("max_concurrent = 1\nmax_queued = 0")));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let _held = [(); 65].map(|()| {
        let stream = acme.header("Expect: 100-continue").begin("POST", "/v1/run", 9);
        Answer::read(&stream).is(100);
        stream
    });
    acme.get("/v1/sandboxes").over_quota("65 requests");
    bolt.get("/v1/sandboxes").is(200);

    // Eight fit, and any of the nine may be the one that does not.
    let large = [(); 9].map(|()| {
        let mut stream = bolt.begin("POST", "/v1/run", 4096);
        stream.write_all(&[b' '; 4095]).and(stream.set_nonblocking(true)).unwrap();
        stream
    });
    let answered = || large.iter().find(|stream| stream.peek(&mut [0]).is_ok());
    wait_until("one is refused", || answered().is_some());
    let refused = answered().unwrap();
    refused.set_nonblocking(false).unwrap();
    Answer::read(refused).over_quota("large requests");
}

#[test]
fn a_slow_head_body_or_reader_is_cut_off() {
    let server = start(&format!("[http]\nclient_timeout = '2s'\n{}", both("")));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    acme.exec(&sandbox, sh("truncate -s 200M large")).stdout();
    let (silent, mut head) = (acme.connect(), acme.connect());
    head.write_all(b"GET /healthz HTTP/1.1\r\nSlow: ").unwrap();
    let bodies = [acme.begin("POST", "/v1/run", 9), acme.begin("PUT", &format!("{sandbox}/files?path=a"), 9)];
    let mut mute = acme.attach(&sandbox);
    let download = acme.open("GET", &format!("{sandbox}/files?path=large"), "");
    // Each of these bytes takes six in JSON, which is more than the sockets' buffers hold.
    let job = sh("head -c 64M /dev/zero; sleep 200");
    let _events = acme.header(EVENTS).open("POST", "/v1/run", job.to_string());

    wait_until("a head that drips is cut off", || head.write_all(b"a").is_err());
    assert_is_closed(silent);
    bodies.into_iter().for_each(|stream| _ = Answer::read(stream).error(408, "invalid_request"));
    mute.expect("error");
    drop(mute);
    assert_eq!(server.audit(2)[1]["outcome"], "disconnected");
    server.until_metric("connections", 1);
    assert!(Answer::try_read(download).is_none());
}

#[test]
fn a_flood_of_strangers_does_not_close_a_tenants_connection() {
    let server = start(&format!("[http]\nmax_connections = 8\nclient_timeout = '10m'\n{}", both("")));
    let mut own = std::io::BufReader::new(server.stranger().connect());
    let mut ask = || {
        let key = crate::harness::key_of("acme");
        write!(own.get_mut(), "HEAD /v1/sandboxes HTTP/1.1\r\nHost: x\r\nAuthorization: {key}\r\n\r\n")
            .unwrap();
        let head = std::io::BufRead::lines(&mut own).map(Result::unwrap);
        assert_eq!(Vec::from_iter(head.take_while(|line| !line.is_empty()))[0], "HTTP/1.1 200 OK");
    };
    ask();
    let mut flood = Vec::from_iter((0..100).map(|_| server.stranger().connect()));
    flood.drain(..50).for_each(assert_is_closed);
    ask();
}

#[test]
fn in_a_crowd_every_request_gets_a_200_or_a_429() {
    crate::support::raise_open_file_limit();
    let server = start(&format!("[http]\nmax_connections = 100\n{}", both("")));
    let (acme, start) = (server.client("acme"), std::sync::Barrier::new(600));
    let request =
        format!("GET /v1/sandboxes HTTP/1.1\r\nAuthorization: {}\r\n\r\n", crate::harness::key_of("acme"));
    let client = || {
        // All connect before any sends, and each keeps its connection if it may.
        let mut stream = acme.connect();
        start.wait();
        for _ in 0..3 {
            stream.write_all(request.as_bytes()).unwrap();
            let answer = Answer::read(&stream);
            assert!(matches!(answer.status, 200 | 429), "{answer:?}");
            if answer.header("connection") == Some("close") {
                drop(stream);
                stream = acme.connect();
            }
        }
    };
    std::thread::scope(|scope| (0..600).for_each(|_| _ = scope.spawn(client)));
}

#[test]
fn a_connection_that_is_evicted_before_its_request_gets_a_429_and_is_counted() {
    let server = start(&format!("[http]\nmax_connections = 1\nclient_timeout = '10m'\n{}", both("")));
    let silent = [(); 33].map(|()| server.stranger().connect());
    let metrics = server.stranger().get("/metrics").text();
    assert!(
        metrics.contains("\nstockade_evictions_total ") && !metrics.contains("evictions_total 0"),
        "{metrics}"
    );
    Answer::read(&silent[0]).over_quota("too many connections");
}

#[test]
fn an_answer_that_comes_before_the_whole_body_says_that_the_connection_closes() {
    let server = start(&both(""));
    let (acme, path) = (server.client("acme"), "/v1/sandboxes/absent/files?path=a");
    assert_eq!(Answer::read(acme.begin("PUT", path, 10)).is(404).header("connection"), Some("close"));
    assert_eq!(acme.get(path).is(404).header("connection"), None);
    assert_eq!(acme.run(sh("true")).is(200).header("connection"), None);
}
