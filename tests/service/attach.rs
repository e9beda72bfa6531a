//! A command over a WebSocket.

use serde_json::json;
use tungstenite::Message;

use crate::client::{sh, with};
use crate::{both, start};

#[test]
fn a_websocket_carries_input_a_terminal_and_signals() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let mut cat = acme.attach(&sandbox).start(sh("cat"));
    cat.say("stdin", json!({"data": "one "})).until_it_prints("one ");
    cat.say("stdin", json!({"data": "dHdvIA==", "encoding": "base64"}));
    cat.0.send(Message::binary(&b"three"[..])).unwrap();
    assert_eq!(cat.say("eof", json!({})).expect("result")["stdout"], "one two three");
    assert!(matches!(cat.0.read(), Ok(Message::Close(_))));

    let job = sh("trap 'stty size' WINCH; stty size; while :; do sleep 0.02; done");
    let mut shell = acme.attach(&sandbox).start(with(job, json!({"terminal": {"rows": 10, "columns": 20}})));
    shell.until_it_prints("10 20").say("resize", json!({"rows": 30, "columns": 40})).until_it_prints("30 40");
    assert_eq!(shell.say("cancel", json!({})).expect("result")["status"], "cancelled");

    let mut waiter = acme.attach(&sandbox).start(sh("echo up; exec sleep 200"));
    assert_eq!(
        waiter.until_it_prints("up").say("signal", json!({"signal": 15})).expect("result")["signal"],
        15
    );
}

#[test]
fn a_client_that_is_behind_with_the_output_can_still_resize_and_type() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let job = sh("head -c 64M /dev/zero & sleep 1; echo yes > full; read line; stty size > heard; wait");
    let mut shell = acme.attach(&sandbox).start(with(job, json!({"terminal": {"rows": 10, "columns": 20}})));
    let until = |file| acme.exec(&sandbox, sh(format!("until grep -s . {file}; do sleep 0.02; done")));
    until("full").stdout();
    shell.say("resize", json!({"rows": 30, "columns": 40})).say("stdin", json!({"data": "\n"}));
    assert_eq!(until("heard").stdout(), "30 40\n");
}

#[test]
fn a_bad_message_is_rejected_by_name_and_the_command_goes_on() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let mut cat = acme.attach(&sandbox).start(sh("cat"));
    for (kind, fields, field) in [
        ("shout", json!({}), "type"),
        ("start", sh("true"), "type"),
        ("stdin", json!({}), "data"),
        ("stdin", json!({"data": "!", "encoding": "base64"}), "data"),
        ("resize", json!({"rows": -1, "columns": 1}), "rows"),
        ("signal", json!({"signal": 999}), "signal"),
        ("signal", json!({"signal": -9}), "signal"),
        ("eof", json!({"now": true}), "now"),
    ] {
        assert_eq!(cat.say(kind, fields).expect("rejected")["error"]["field"], field);
    }
    cat.0.send(Message::text("{")).unwrap();
    cat.expect("rejected");
    assert_eq!(
        cat.say("stdin", json!({"data": "ok"})).say("eof", json!({})).expect("result")["stdout"],
        "ok"
    );

    for (kind, fields, field) in [
        ("eof", json!({}), "type"),
        ("start", json!({"command": ["no-such-program"]}), "command"),
        ("start", with(sh("true"), json!({"terminal": [1, 2]})), "terminal"),
        ("start", with(sh("true"), json!({"limits": {"memory": "1GiB"}})), "limits.memory"),
    ] {
        let mut socket = acme.attach(&sandbox);
        let first = socket.say(kind, fields).hear();
        let last = if first["type"] == "start" { socket.hear() } else { first };
        assert_eq!((&last["type"], &last["error"]["field"]), (&json!("error"), &json!(field)), "{last}");
    }
    let mut flooded = acme.attach(&sandbox).start(sh("cat"));
    // The service hangs up without reading it all.
    let _ = flooded.0.send(Message::binary(vec![0; (1 << 20) + 1]));
    assert_eq!(flooded.expect("error")["error"]["code"], "too_large");
    assert_eq!(acme.exec(&sandbox, sh("echo alive")).stdout(), "alive\n");
}

#[test]
fn input_waits_for_a_resize_that_is_held_up() {
    let server = start(&both("max_stream_bytes_per_second = '64KiB'"));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let job = sh("cat /dev/zero & read line; stty size > heard; wait");
    let mut shell = acme.attach(&sandbox).start(with(job, json!({"terminal": {"rows": 10, "columns": 20}})));
    // The next piece of output now waits for its turn. A rejection waits behind that, and later orders too.
    shell.until_it_prints(&"\0".repeat(4000)).say("shout", json!({}));
    shell.say("resize", json!({"rows": 30, "columns": 40})).say("stdin", json!({"data": "\n"}));
    assert_eq!(acme.exec(&sandbox, sh("until grep -s . heard; do sleep 0.02; done")).stdout(), "30 40\n");
}
