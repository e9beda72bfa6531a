//! A client that goes away takes its command, or its place in the queue, with it.

use std::time::Duration;

use serde_json::json;
use tungstenite::Message;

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
    std::io::Write::write_all(&mut upload, b"new").unwrap();
    server.until_metric("memory_reserved_bytes", 4 << 20);
    upload.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(Answer::try_read(upload).is_none_or(|answer| answer.status == 400));
    wait_until("its memory is given back", || !acme.get("/metrics").text().contains("4194304"));
    assert_eq!(acme.get(&file).text(), "old");
}
