//! `stockade mcp`, with the slips that models make.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Launch, Running, Scene, assert_has};

fn ask(server: &mut Running, method: &str, params: Value) -> Value {
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    writeln!(server.child.stdin.as_mut().unwrap(), "{request}").unwrap();
    serde_json::from_str::<Value>(&server.line()).unwrap()["result"].take()
}

#[test]
fn the_file_tools_take_a_tilde_and_say_how_to_read_what_is_too_long() {
    let scene = Scene::new();
    let mut server = scene.command("mcp").stdin(Stdio::piped()).start();
    let client = json!({"name": "test", "version": "1"});
    ask(
        &mut server,
        "initialize",
        json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}),
    );
    let mut call = |name: &str, arguments: Value| {
        let result = ask(&mut server, "tools/call", json!({"name": name, "arguments": arguments}));
        result["content"][0]["text"].as_str().unwrap().to_owned()
    };
    call("write_file", json!({"path": "~/note", "content": "hi"}));
    assert_eq!(call("exec", json!({"command": "ls; cat ~/note"})), "hi");
    assert_eq!(call("read_file", json!({"path": "~/note"})), "hi");
    assert_eq!(call("list_dir", json!({"path": "~"})), "note (2 bytes)");

    call("exec", json!({"command": "printf '%30000s\\nnext' > wide; truncate -s 65M huge"}));
    assert_has(&call("read_file", json!({"path": "wide"})), &["line 1 has 30001 bytes", "give line 2"]);
    assert_has(&call("read_file", json!({"path": "huge"})), &["over 64 MiB", "with exec"]);
    drop(server.child.stdin.take());
    server.finish().ok();
}
