//! A fault of the host is a 5xx with a line in the log. It is never the client's, and shows no host path.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::client::{Answer, EVENTS, sh};
use crate::harness::Server;
use crate::support::caller::Caller;
use crate::support::process::signal;
use crate::support::{is_root, skip};
use crate::{both, prepared, start};

/// Makes the request, which has to add a line with `cause` to the log.
#[track_caller]
fn assert_is_the_hosts(server: &Server, cause: &str, request: impl FnOnce() -> Answer) {
    let before = server.log().len();
    let error = request().error(500, "internal");
    assert!(!error.to_string().contains('/') && error["field"].is_null(), "{error}");
    let said = server.log().split_off(before);
    assert!(said.contains(cause) && !said.contains("/proc/self"), "{said}");
}

#[test]
fn requests_that_lose_their_launcher_get_a_5xx() {
    let mut server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let paths = ["/v1/run".to_owned(), format!("{sandbox}/exec")];
    let plain = paths.each_ref().map(|path| acme.occupy(path).0);
    let streamed = paths.each_ref().map(|path| acme.header(EVENTS).occupy(path).0);
    let mut socket = acme.attach(&sandbox).start(sh("sleep 200"));
    signal(server.launcher(), Signal::KILL);
    for answer in plain.map(Answer::read) {
        assert!(answer.status >= 500, "{} {}", answer.status, answer.text());
    }
    let lasts = streamed.map(|stream| Answer::read(stream).events().pop().unwrap().1);
    for last in lasts.into_iter().chain([socket.expect("error")]) {
        assert!(last["error"]["code"] == "unavailable" || last["error"]["code"] == "internal", "{last}");
    }
    drop(socket);
    assert_eq!(server.wait().code(), Some(125));
    assert!(server.log().contains("the launcher died"), "{}", server.log());
    assert_eq!(Vec::from_iter(server.audit(0).iter().map(|line| &line["outcome"])), ["failed"; 5]);
}

#[test]
fn a_snapshot_that_is_unreadable_or_damaged_is_a_500() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let id = acme.save(&sandbox).id();
    let folder = server.state().join("snapshots/acme");
    let file = folder.join(format!("{id}.tar.zst"));
    let resume = || acme.post("/v1/sandboxes", json!({"snapshot": id}));
    fs::write(&file, "no archive").unwrap();
    assert_is_the_hosts(&server, "it is damaged", resume);
    fs::set_permissions(&file, Permissions::from_mode(0o000)).unwrap();
    assert_is_the_hosts(&server, file.to_str().unwrap(), resume);

    fs::set_permissions(&folder, Permissions::from_mode(0o500)).unwrap();
    assert_is_the_hosts(&server, "Permission denied", || acme.delete(&format!("/v1/snapshots/{id}")));
    assert_is_the_hosts(&server, "Permission denied", || acme.save(&sandbox));
    fs::set_permissions(&folder, Permissions::from_mode(0o700)).unwrap();
    acme.delete(&format!("/v1/snapshots/{id}")).is(204);
    resume().error(404, "not_found");
}

#[test]
fn needs_root_a_state_disk_that_is_full_or_read_only_is_a_500() {
    if !is_root() {
        return skip("only root can mount a small disk for the service");
    }
    let mut server = prepared();
    let state = server.state();
    fs::create_dir(&state).unwrap();
    let mount = r#"mount -t tmpfs -o size=512k,mode=700 tmpfs "$0" && exec "$@""#;
    let caller = Caller::new().under(["unshare", "--mount", "sh", "-c", mount]).under([&state]);
    let serve = server.with_languages(caller.command("serve"));
    server.configure(&both("")).launch(serve);
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let id = acme.save(&sandbox).id();
    acme.exec(&sandbox, sh("head -c 1M /dev/urandom > noise")).stdout();
    assert_is_the_hosts(&server, "No space left", || acme.save(&sandbox));
    let large = json!({"run": {"command": ["true"], "stdin": "x".repeat(1 << 20)}});
    assert_is_the_hosts(&server, "disk is full", || acme.post("/v1/jobs", large.clone()));
    assert_is_the_hosts(&server, "No space left", || acme.send("POST", "/v1/blobs", large.to_string()));
    assert_eq!([acme.list("jobs").len(), acme.list("blobs").len()], [0, 0]);

    // The open database keeps the whole disk from being remounted.
    let mut remount = Command::new("nsenter");
    remount.args(["--mount", "--target", &server.pid().to_string(), "mount", "-o", "bind,ro"]);
    assert!(remount.args([state.join("snapshots"), state.join("snapshots")]).status().unwrap().success());
    assert_is_the_hosts(&server, "Read-only", || acme.save(&sandbox));
    assert_is_the_hosts(&server, "Read-only", || acme.delete(&format!("/v1/snapshots/{id}")));
    acme.sandbox(json!({"snapshot": id}));
}

#[test]
fn audit_lines_that_a_stalled_reader_holds_up_are_flushed_or_reported() {
    const RUNS: usize = 30;
    for reads_in_time in [true, false] {
        let mut server = prepared();
        let (mut reader, writer) = std::io::pipe().unwrap();
        rustix::pipe::fcntl_setpipe_size(&writer, 4096).unwrap();
        // A pipe's least size is one page, so this leaves room for a few lines on any host.
        let filler = rustix::pipe::fcntl_getpipe_size(&writer).unwrap() - 4096;
        std::io::Write::write_all(&mut &writer, &vec![b' '; filler]).unwrap();
        let serve = server.serve();
        server.stdout = Some(writer.into());
        server.configure(&both("")).launch(serve);
        (0..RUNS).for_each(|_| _ = server.client("acme").run(sh("true")).stdout());
        server.signal(Signal::TERM);
        let early = (!reads_in_time).then(|| server.wait());
        let mut lines = String::new();
        reader.read_to_string(&mut lines).unwrap();
        let (status, lost) = (early.unwrap_or_else(|| server.wait()), RUNS - lines.lines().count());
        assert_eq!((status.success(), lost == 0), (reads_in_time, reads_in_time), "{}", server.log());
        assert_eq!(server.log().contains(&format!(": {lost} lines were lost")), !reads_in_time);
    }
}
