//! Reaching a server in a sandbox: with a key, through a tunnel, and at a signed address.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::{Value, json};
use tungstenite::Message;
use tungstenite::protocol::frame::coding::CloseCode;

use crate::client::{Answer, Client, UPGRADE};
use crate::harness::{Server, key_of};
use crate::support::wait_until;
use crate::{both, start};

pub const ORIGIN: &str = "[ports]\norigin = 'http://*.localhost:7878'\n";

/// The path of a new sandbox in which `guest_server.py` listens.
pub fn serving(client: &Client) -> String {
    let sandbox = client.sandbox(json!({}));
    let server =
        client.process(&sandbox, json!({"language": "python", "code": include_str!("guest_server.py")}));
    let said = client.get(&format!("{server}/output?wait=10m")).json(200);
    assert!(said["stdout"].as_str().unwrap().starts_with("ready"), "{said}");
    sandbox
}

/// A client with no key, for a new address.
fn visitor(server: &Server, sandbox: &str, fields: Value) -> (Client, String) {
    let address = server.client("acme").post(&format!("{sandbox}/addresses"), fields).json(201);
    let origin = address["url"].as_str().unwrap().strip_suffix('/').unwrap();
    (server.stranger().host(origin.strip_prefix("http://").unwrap()), origin.into())
}

/// Has the guest answer with these headers.
fn answered(client: &Client, path: &str, headers: &str) -> Answer {
    client.send("POST", path, format!("HTTP/1.1 307 Guest's words\r\n{headers}\r\nContent-Length: 0\r\n\r\n"))
}

/// A request whose answer repeats each chunk of its body, and has repeated one.
fn streaming(client: &Client, path: &str) -> TcpStream {
    let mut stream = client.header("Transfer-Encoding: chunked").begin("PATCH", path, 0);
    stream.write_all(b"5\r\nfirst\r\n").unwrap();
    let mut seen = Vec::new();
    while !seen.ends_with(b"first") {
        seen.push(0);
        stream.read_exact(seen.last_chunk_mut::<1>().unwrap()).unwrap();
    }
    stream
}

#[test]
fn a_request_reaches_the_port_as_it_was_sent_but_without_the_key() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let port = serving(&acme) + "/ports/8000";
    let headers = [
        "Cookie: a=1",
        "Connection: X-Hop",
        "X-Hop: 1",
        "Proxy-Authorization: x",
        "TE: trailers",
        "X-Own: 1",
    ];
    let client = headers.iter().fold(acme.clone(), |client, line| client.header(line));
    let answer = client.send("PUT", &format!("{port}/a%2Fb//%FF?q=%20&r"), vec![1; 20 << 20]);
    let headers = json!({"host": "localhost:8000", "x-own": "1", "content-length": "20971520"});
    assert_eq!(
        answer.json(200),
        json!({"path": "/a%2Fb//%FF?q=%20&r", "headers": headers, "length": 20 << 20})
    );
    assert_eq!(answer.header("stockade-port"), Some("8000"));
    for (rest, path) in [("", "/"), ("/", "/"), ("?a", "/?a")] {
        assert_eq!(acme.get(&format!("{port}{rest}")).json(200)["path"], path);
    }
    streaming(&acme, &port);
    let mut socket = acme.websocket(&format!("{port}/socket"));
    socket.0.send(Message::text("hello")).unwrap();
    assert_eq!(socket.0.read().unwrap(), Message::text("hello"));
    let parallel = [(); 16].map(|()| acme.open("GET", &port, ""));
    parallel.into_iter().for_each(|stream| _ = Answer::read(stream).is(200));
}

#[test]
fn a_guests_answer_cannot_act_on_the_apis_origin() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let port = serving(&acme) + "/ports/8000";
    let harmful = [
        "set-cookie",
        "clear-site-data",
        "access-control-allow-origin",
        "service-worker-allowed",
        "strict-transport-security",
        "alt-svc",
        "refresh",
        "www-authenticate",
        "x-accel-redirect",
        "stockade-run-id",
        "content-security-policy",
        "x-content-type-options",
        "cache-control",
        "x-request-id",
    ];
    let answer =
        answered(&acme, &port, &(harmful.map(|name| format!("{name}: forged\r\n")).concat() + "X-Own: 1"));
    assert!(
        !format!("{answer:?}").contains("forged") && !format!("{answer:?}").contains("words"),
        "{answer:?}"
    );
    assert!(answer.is(307).header("content-security-policy").unwrap().starts_with("sandbox;"));
    assert_eq!(
        ["x-content-type-options", "x-own"].map(|name| answer.header(name)),
        [Some("nosniff"), Some("1")]
    );

    let redirect = |location| answered(&acme, &port, &format!("Location: {location}"));
    for location in ["/v1/run?a=..", "http://localhost:8000/v1/run?a=.."] {
        assert_eq!(redirect(location).header("location"), Some(&*format!("{port}/v1/run?a=..")));
    }
    for location in
        ["../../exec", "/../../exec", "/%2e%2E/x", "/.\t./x", "//test/v1/run", "http://test/v1/run"]
    {
        let answer = redirect(location);
        assert_eq!(["location", "stockade-location"].map(|name| answer.header(name)), [None, Some(location)]);
    }
}

#[test]
fn a_port_that_gives_no_answer_is_a_502_with_the_cause() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = serving(&acme);
    let tunnel = acme.header(UPGRADE).get(&format!("{sandbox}/tunnel?port=9"));
    for answer in [acme.get(&format!("{sandbox}/ports/9/")), tunnel] {
        assert!(
            answer.error(502, "not_found")["message"].as_str().unwrap().contains("nothing listens on port 9")
        );
        assert_eq!(answer.header("stockade-port"), None);
    }
    let endless = format!("HTTP/1.1 200 OK\r\nA: {}", "a".repeat(1 << 20));
    for nonsense in ["", "nonsense\r\n\r\n", "HTTP/1.1 101 OK\r\n\r\n", &endless] {
        acme.send("POST", &format!("{sandbox}/ports/8000"), nonsense).error(502, "unavailable");
    }
    let cut_short = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n";
    assert!(Answer::try_read(acme.open("POST", &format!("{sandbox}/ports/8000"), cut_short)).is_none());
    for port in ["0", "65536", "http"] {
        assert_eq!(
            acme.get(&format!("{sandbox}/ports/{port}/")).error(400, "invalid_request")["field"],
            "port"
        );
    }
}

#[test]
fn a_tunnel_carries_bytes_and_a_half_close() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let path = serving(&acme) + "/tunnel?port=8001";
    let (mut tunnel, sent) = (acme.websocket(&path), Vec::from_iter((0..=250).cycle().take(3 << 20)));
    sent.chunks(1 << 20).for_each(|piece| tunnel.0.send(Message::binary(piece.to_vec())).unwrap());
    tunnel.say("eof", json!({}));
    let mut received = Vec::<u8>::new();
    let end = loop {
        match tunnel.0.read().unwrap() {
            Message::Binary(bytes) => received.extend(bytes),
            Message::Text(text) => break text,
            _ => {}
        }
    };
    assert!(received == sent && end == r#"{"type":"eof"}"#);
    assert_eq!(tunnel.close_code(), CloseCode::Normal);
    assert_eq!(acme.websocket(&path).say("shout", json!({})).close_code(), CloseCode::Protocol);
}

#[test]
fn port_connections_stop_at_their_caps_and_leave_room_for_other_requests() {
    let server = start(&both("max_port_connections = 130"));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let listen = "import socket, time; s = socket.create_server(('127.0.0.1', 8001), backlog=200); print(); time.sleep(200)";
    let [full, other] = [(); 2].map(|()| {
        let sandbox = acme.sandbox(json!({}));
        acme.get(
            &(acme.process(&sandbox, json!({"language": "python", "code": listen})) + "/output?wait=10m"),
        );
        sandbox + "/tunnel?port=8001"
    });
    let mut open = Vec::from_iter((0..128).map(|_| acme.websocket(&full)));
    acme.header(UPGRADE).get(&full).over_quota("128 port connections");
    open.extend([acme.websocket(&other), acme.websocket(&other)]);
    acme.header(UPGRADE).get(&other).over_quota("130 port connections");
    acme.get("/v1/sandboxes").is(200);
    bolt.get(&(serving(&bolt) + "/ports/8000")).is(200);
    open.remove(0);
    wait_until("there is room again", || acme.header(UPGRADE).get(&full).status == 101);
}

#[test]
fn a_port_connection_keeps_its_sandbox_from_being_idle_until_its_client_leaves() {
    let config = |terms| format!("[http]\nclient_timeout = '1s'\n{}", both(terms));
    let mut server = start(&config(""));
    let acme = server.client("acme");
    let sandboxes = [(); 4].map(|()| serving(&acme));
    let open = (
        streaming(&acme, &format!("{}/ports/8000", sandboxes[1])),
        acme.websocket(&format!("{}/ports/8000/socket", sandboxes[2])),
        acme.websocket(&format!("{}/tunnel?port=8001", sandboxes[3])),
    );
    server.reload(&config("idle_timeout = '50ms'"));
    wait_until("the unused one is stopped", || acme.get(&sandboxes[0]).status == 404);
    assert_eq!(acme.list("sandboxes").len(), 3);
    drop(open);
    wait_until("all are stopped", || acme.list("sandboxes").is_empty());
}

#[test]
fn port_connections_end_with_their_sandbox_and_do_not_prolong_a_drain() {
    let mut server = start(&format!("[host]\ndrain_timeout = '10m'\n{}", both("")));
    let acme = server.client("acme");
    let [(deleted, mut streams), (_, _others)] = [(); 2].map(|()| {
        let sandbox = serving(&acme);
        let sockets = ["ports/8000/socket", "tunnel?port=8001"]
            .map(|path| acme.websocket(&format!("{sandbox}/{path}")));
        let streams = (streaming(&acme, &format!("{sandbox}/ports/8000")), sockets);
        (sandbox, streams)
    });
    acme.delete(&deleted).is(204);
    streams.0.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(streams.1[0].0.get_mut().read(&mut [0]).unwrap(), 0);
    assert_eq!(streams.1[1].close_code(), CloseCode::Error);
    drop(streams);
    server.signal(Signal::TERM);
    assert!(server.wait().success());
}

#[test]
fn an_address_serves_one_port_with_no_key_and_never_the_api() {
    let server = start(&(ORIGIN.to_owned() + &both("")));
    let sandbox = serving(&server.client("acme"));
    let (browser, origin) = visitor(&server, &sandbox, json!({"port": 8000}));
    let seen = |header: &str, path| browser.header(header).get(path).json(200);
    let key = format!("Authorization: Bearer {}", key_of("acme"));
    for path in ["/", "/v1/sandboxes", "/openapi.json", "/healthz"] {
        let headers = json!({"host": "localhost:8000", "content-length": "0"});
        assert_eq!(seen(&key, path), json!({"path": path, "headers": headers, "length": 0}));
    }
    for (header, name, value) in [
        ("Authorization: Basic own", "authorization", "Basic own"),
        ("Cookie: a=1", "cookie", "a=1"),
        (&format!("Origin: {origin}"), "origin", "http://localhost:8000"),
        ("Origin: http://other.localhost", "origin", "http://other.localhost"),
    ] {
        assert_eq!(seen(header, "/")["headers"][name], value);
    }
    let answer = answered(
        &browser,
        "/",
        "Set-Cookie: a=1; DOMAIN=localhost; Path=/\r\nLocation: http://localhost:8000/b",
    );
    assert_eq!(
        ["set-cookie", "location", "content-security-policy"].map(|name| answer.header(name)),
        [Some("a=1; Path=/"), Some(&*format!("{origin}/b")), None]
    );
    let mut socket = browser.websocket("/socket");
    socket.0.send(Message::text("hello")).unwrap();
    assert_eq!(socket.0.read().unwrap(), Message::text("hello"));

    let (elsewhere, other_origin) = visitor(&server, &sandbox, json!({"port": 9}));
    assert_ne!(origin, other_origin);
    elsewhere.get("/").error(502, "not_found");
    for host in ["forged.localhost", "a.b.LOCALHOST.:1"] {
        server.client("acme").host(host).get("/v1/sandboxes").error(404, "not_found");
    }
    server.client("acme").get("http://forged.localhost/v1/sandboxes").error(404, "not_found");
    server.client("acme").host("localhost:7878").delete(&sandbox).is(204);
    browser.get("/").error(404, "not_found");
}

#[test]
fn an_address_expires_with_its_connections_and_needs_the_operators_consent() {
    let server = start(&format!("{ORIGIN}max_lifetime = '2h'\n{}", both("")));
    let acme = server.client("acme");
    let sandbox = serving(&acme);
    let (browser, _) = visitor(&server, &sandbox, json!({"port": 8000, "expires_in": 3}));
    streaming(&browser, "/").read_to_end(&mut Vec::new()).unwrap();
    assert!(browser.get("/").error(404, "not_found")["message"].as_str().unwrap().contains("expired"));
    for (fields, field) in [
        (json!({"port": 1, "expires_in": "3h"}), "expires_in"),
        (json!({"port": 1, "expires_in": "unlimited"}), "expires_in"),
        (json!({"port": 0}), "port"),
    ] {
        assert_eq!(
            acme.post(&format!("{sandbox}/addresses"), fields).error(400, "invalid_request")["field"],
            field
        );
    }

    let plain = start(&both(""));
    let acme = plain.client("acme");
    let refusal = acme.post(&(acme.sandbox(json!({})) + "/addresses"), json!({"port": 1}));
    assert!(refusal.error(403, "permission_denied")["hint"].as_str().unwrap().contains("ports.origin"));
}
