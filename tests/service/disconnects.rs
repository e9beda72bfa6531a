//! A client that goes away takes its command, or its place in the queue, with it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use serde_json::json;
use tungstenite::Message;
use tungstenite::protocol::CloseFrame;
use tungstenite::protocol::frame::coding::CloseCode;

use crate::client::{Answer, EVENTS, Socket, sh};
use crate::support::process::Sleeper;
use crate::support::wait_until;
use crate::{both, start};

/// Sends input until the service takes no more.
fn back_up(socket: &mut Socket) {
    socket.0.get_ref().set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    let is_stalled = (0..256).any(|_| socket.0.send(Message::binary(vec![0; 256 << 10])).is_err());
    assert!(is_stalled, "the service took 64 MiB that the command did not read");
}

#[test]
fn a_disconnect_cancels_the_command() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let mut sleepers = Vec::new();
    for client in [acme.clone(), acme.header(EVENTS)] {
        sleepers.extend(["/v1/run", &format!("{sandbox}/exec")].map(|path| client.occupy(path).1));
    }
    for is_backed_up in [false, true] {
        let sleeper = Sleeper::new();
        let mut socket = acme.attach(&sandbox).start(sh(sleeper.tree()));
        wait_until("the command runs", || sleeper.count() == Sleeper::TREE);
        if is_backed_up {
            back_up(&mut socket);
        }
        sleepers.push(sleeper);
    }
    wait_until("every command is gone", || sleepers.iter().all(|sleeper| sleeper.count() == 0));
    server.until_metric("commands", 0);
    assert!(server.audit(6).iter().all(|line| line["outcome"] == "disconnected"));
    assert_eq!(acme.exec(&sandbox, sh("echo alive")).stdout(), "alive\n");
}

#[test]
fn a_request_that_leaves_the_queue_never_runs() {
    let server = start(&format!("[host]\nmax_concurrent = 1\nqueue_timeout = '10m'\n{}", both("")));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let (holder, job) = (server.client("bolt").occupy("/v1/run"), sh("touch ran"));
    let path = format!("{sandbox}/exec");
    let plain = [acme.clone(), acme.header(EVENTS)].map(|client| client.open("POST", &path, job.to_string()));
    let mut sockets = [(); 2].map(|()| acme.attach(&sandbox));
    sockets.iter_mut().for_each(|socket| _ = socket.say("start", job.clone()));
    back_up(&mut sockets[1]);
    server.until_metric("queued", 4);
    drop((plain, sockets));
    server.until_metric("queued", 0);
    drop(holder);
    assert_eq!(acme.exec(&sandbox, sh("ls")).stdout(), "");
}

#[test]
fn an_upload_that_is_cut_short_leaves_the_old_file() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let file = acme.sandbox(json!({})) + "/files?path=kept";
    acme.send("PUT", &file, "old").is(204);
    let mut upload = acme.begin("PUT", &file, 4 << 20);
    upload.write_all(b"new").unwrap();
    server.until_metric("memory_reserved_bytes", 4 << 20);
    upload.shutdown(Shutdown::Write).unwrap();
    assert!(Answer::try_read(upload).is_none_or(|answer| answer.status == 400));
    wait_until("its memory is given back", || !acme.get("/metrics").text().contains("4194304"));
    assert_eq!(acme.get(&file).text(), "old");
}

#[test]
fn a_client_that_half_closes_after_its_request_gets_its_answer() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let ask = |client: &crate::client::Client, method, path: &str, body: &str| {
        let stream = client.open(method, path, body);
        stream.shutdown(Shutdown::Write).unwrap();
        let mut whole = Vec::new();
        (&stream).read_to_end(&mut whole).unwrap();
        assert!(whole.starts_with(b"HTTP/1.1 "), "{:?}", String::from_utf8_lossy(&whole));
        Answer::read(&whole[..])
    };
    let job = sh("sleep 0.1; echo hi").to_string();
    assert_eq!(ask(&acme, "POST", "/v1/run", &job).stdout(), "hi\n");
    assert_eq!(
        ask(&acme.header(EVENTS), "POST", "/v1/run", &job).events().pop().unwrap().1["stdout"],
        "hi\n"
    );
    let file = acme.sandbox(json!({})) + "/files?path=a";
    ask(&acme, "PUT", &file, "kept").is(204);
    assert_eq!(ask(&acme, "GET", &file, "").text(), "kept");
    ask(&server.stranger(), "GET", "/healthz", "").is(200);
}

#[test]
fn a_stream_is_probed_at_its_half_close_and_cancelled_at_its_close() {
    let server = start(&both(""));
    let (mut stream, sleeper) = server.client("acme").header(EVENTS).occupy("/v1/run");
    let mut seen = Vec::new();
    while !seen.ends_with(b"\n\n\r\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
    stream.shutdown(Shutdown::Write).unwrap();
    // Under the 15 seconds after which a comment comes anyway.
    stream.set_read_timeout(Some(Duration::from_secs(12))).unwrap();
    assert_eq!((stream.peek(&mut [0]).unwrap(), sleeper.count()), (1, 1));
    drop(stream);
    wait_until("the command is gone", || sleeper.count() == 0);
}

#[test]
fn a_websocket_close_gets_its_reply_and_cancels_the_command() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let (sandbox, sleeper) = (acme.sandbox(json!({})), Sleeper::new());
    let reply = |socket: &mut Socket| loop {
        if let Message::Close(frame) = socket.0.read().unwrap() {
            return frame.unwrap().code;
        }
    };
    let sockets = [acme.attach(&sandbox), acme.attach(&sandbox).start(sh(&sleeper))];
    wait_until("the command runs", || sleeper.count() == 1);
    for mut socket in sockets {
        socket.0.close(Some(CloseFrame { code: CloseCode::Away, reason: "".into() })).unwrap();
        assert_eq!(reply(&mut socket), CloseCode::Away);
    }
    wait_until("the command is gone", || sleeper.count() == 0);

    let (mut socket, unmasked_frame) = (acme.attach(&sandbox), [0x81, 0]);
    socket.0.get_mut().write_all(&unmasked_frame).unwrap();
    assert_eq!(reply(&mut socket), CloseCode::Protocol);
}
