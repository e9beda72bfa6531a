//! The ordinary use of each route.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::client::{Answer, EVENTS, sh, with};
use crate::harness::key_of;
use crate::support::process::{Sleeper, heap_kb, signal};
use crate::support::wait_until;
use crate::{both, both_keeping, start, tenant};

#[test]
fn a_run_takes_code_files_or_a_command() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let code = "import os, sys; print(sys.argv[1], input(), os.environ['A'])";
    let job = json!({"language": "py", "code": code, "args": ["x y"], "stdin": "é\n", "env": {"A": "b"}});
    assert_eq!(acme.run(job).stdout(), "x y é b\n");
    let files = json!([
        {"path": "lib/n.sh", "content": "bj00Mg==", "encoding": "base64"},
        {"path": "main.sh", "content": ". \"$(dirname \"$0\")/lib/n.sh\"; echo $n"},
    ]);
    assert_eq!(acme.run(json!({"language": "bash", "files": files})).stdout(), "42\n");
    assert_eq!(acme.run(json!({"command": ["pwd"], "cwd": "/tmp"})).stdout(), "/tmp\n");
    let binary =
        json!({"command": ["cat"], "stdin": "/wD+", "stdin_encoding": "base64", "encoding": "base64"});
    assert_eq!(acme.run(binary).stdout(), "/wD+");

    assert_eq!(acme.run(sh("exit 3")).json(200)["exit_code"], 3);
    let late = acme.run(with(sh("sleep 200"), json!({"limits": {"timeout": "50ms"}})));
    assert_eq!(late.json(200)["status"], "timed_out");
    assert_eq!(acme.run(json!({"language": "c", "code": "int main("})).json(200)["stage"], "compile");
    let languages = acme.get("/v1/languages").json(200);
    let names = languages["languages"].as_array().unwrap().iter().map(|one| one["name"].as_str().unwrap());
    assert_eq!(BTreeSet::from_iter(names), ["bash", "c", "python"].into());
}

#[test]
fn a_real_result_has_the_keys_of_its_schema() {
    let server = start(&both_keeping(""));
    let document = server.stranger().get("/openapi.json").json(200);
    let code = "#include <unistd.h>\nint main(void) { return chroot(\"\") == 0; }";
    let result = server.client("acme").run(json!({"language": "c", "code": code})).json(200);
    let keys = |object: &Value| BTreeSet::from_iter(object.as_object().unwrap().keys().cloned());
    let resolved = |schema: &Value| match schema["$ref"].as_str() {
        Some(place) => document.pointer(&place[1..]).unwrap()["properties"].clone(),
        None => schema["properties"].clone(),
    };
    let fields = resolved(&document["components"]["schemas"]["ExecOutput"]);
    let sandbox = server.client("acme").sandbox(json!({"policy": "keeping"}));
    let with_background = server.client("acme").exec(&sandbox, sh("sleep 200 &")).json(200);
    // A result has `secrets` only under a policy with some.
    assert_eq!(&keys(&result) | &keys(&with_background), &keys(&fields) - &["secrets".into()].into());
    assert_eq!(keys(&result["usage"]), keys(&resolved(&fields["usage"])));
    assert_eq!(keys(&result["denials"][0]), keys(&resolved(&fields["denials"]["items"])));

    let Some(image) = crate::test_images::busybox() else { return };
    let mut server = crate::prepared();
    server.write("patient.toml", format!("[image]\nname = '{image}'\nallow_root = true\n"));
    let in_image = server.started(&both("")).client("acme").run(sh("true")).json(200);
    let enforced = &keys(&result["enforced"]) | &keys(&in_image["enforced"]);
    assert_eq!(enforced, keys(&resolved(&fields["enforced"])));
}

#[test]
fn events_come_as_the_output_does_and_keep_a_split_character_whole() {
    let server = start(&both(""));
    let (acme, sleeper) = (server.client("acme").header(EVENTS), Sleeper::new());
    let job = sh(format!(r"printf 'a\303'; {sleeper} & wait; printf '\251b'; printf oops >&2"));
    let stream = acme.open("POST", "/v1/run", job.to_string());
    let mut seen = [0; 4096];
    wait_until("the first half has come", || {
        stream.peek(&mut seen).unwrap();
        String::from_utf8_lossy(&seen).contains(r#"{"data":"a"}"#) && sleeper.count() == 1
    });
    signal(sleeper.pids()[0], rustix::process::Signal::KILL);
    let answer = Answer::read(stream);
    let events = answer.events();
    let all = |kind| {
        let pieces = events.iter().filter(|(name, _)| name == kind);
        String::from_iter(pieces.map(|(_, event)| event["data"].as_str().unwrap()))
    };
    assert_eq!(events[0], ("start".into(), json!({"id": answer.header("stockade-run-id")})));
    assert_eq!((all("stdout"), all("stderr")), ("aéb".into(), "oops".into()));
    let (last, result) = events.last().unwrap();
    assert_eq!((last.as_str(), &result["stdout"]), ("result", &json!("aéb")));

    let events = acme.run(with(sh(r"cat; printf '\377'"), json!({"encoding": "base64"}))).events();
    assert_eq!(events[1], ("stdout".into(), json!({"data": "/w=="})));
}

#[test]
fn a_sandbox_keeps_its_files_and_a_snapshot_outlasts_it() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({"limits": {"processes": 20}}));
    let at = |rest: &str| format!("{sandbox}/{rest}");
    assert_eq!(acme.get(&sandbox).json(200)["limits"]["processes"], 20);
    acme.send("PUT", &at("files?path=a%20b/%C3%A9.txt"), "one\n").is(204);
    acme.send("PUT", &at("dir?path=empty"), "").is(204);
    assert_eq!(acme.exec(&sandbox, sh("cat 'a b'/é.txt; echo old > made")).stdout(), "one\n");
    let stat = acme.get(&at("stat?path=made")).json(200);
    assert_eq!((&stat["kind"], &stat["size"]), (&json!("file"), &json!(4)));
    let listing = acme.get(&at("dir")).json(200);
    let names = listing["entries"].as_array().unwrap().iter().map(|entry| entry["name"].as_str().unwrap());
    assert_eq!(Vec::from_iter(names), ["a b", "empty", "made"]);
    let changes = acme.send("POST", &at("patch"), "--- made\n+++ made\n@@ -1 +1 @@\n-old\n+new\n").json(200);
    assert_eq!(changes, json!({"changes": [{"path": "made", "kind": "modified", "from": null}]}));

    let snapshot = acme.save(&sandbox).id();
    acme.delete(&at("files?path=made")).is(204);
    acme.delete(&at("dir?path=a+b")).error(409, "not_empty");
    acme.delete(&at("dir?path=a+b&recursive=true")).is(204);
    assert_eq!(acme.exec(&sandbox, sh("ls")).stdout(), "empty\n");
    acme.delete(&sandbox).is(204);
    acme.get(&sandbox).error(404, "not_found");

    let resumed = acme.sandbox(json!({"snapshot": snapshot}));
    assert_eq!(acme.list("snapshots"), std::slice::from_ref(&snapshot));
    acme.delete(&format!("/v1/snapshots/{snapshot}")).is(204);
    assert!(acme.list("snapshots").is_empty());
    assert_eq!(acme.get(&format!("{resumed}/files?path=made")).text(), "new\n");
}

#[test]
fn a_large_file_streams_both_ways_in_flat_memory() {
    const BLOCKS: usize = 96;
    let server = start(&both(""));
    let acme = server.client("acme");
    let file = acme.sandbox(json!({})) + "/files?path=large";
    let block = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20));
    let (before, mut most) = (heap_kb(server.pid()), 0);
    let mut upload = acme.begin("PUT", &file, BLOCKS << 20);
    for _ in 0..BLOCKS {
        upload.write_all(&block).unwrap();
        most = most.max(heap_kb(server.pid()));
    }
    Answer::read(upload).is(204);
    let mut download = BufReader::new(acme.open("GET", &file, ""));
    assert!(download.by_ref().lines().any(|line| line.unwrap().is_empty()));
    let mut back = vec![0; 1 << 20];
    for _ in 0..BLOCKS {
        download.read_exact(&mut back).unwrap();
        assert!(back == block);
        most = most.max(heap_kb(server.pid()));
    }
    assert!(most < before + (24 << 10), "it grew from {before} to {most} kB");
}

#[test]
fn pistons_routes_take_a_bare_key_and_no_key_only_for_the_keyless_tenant() {
    let mut server = start(&both(""));
    let stranger = server.stranger().header("Content-Type: application/json");
    let job =
        json!({"language": "bash", "version": "*", "files": [{"content": "read a; echo $a"}], "stdin": "hi"});
    let execute = |client: &crate::client::Client| client.post("/api/v2/execute", job.clone());
    assert!(execute(&stranger).json(401)["message"].is_string());
    stranger.get("/api/v2/runtimes").is(401);
    let bare = stranger.header(&format!("Authorization: {}", key_of("acme")));
    assert_eq!(execute(&bare).json(200)["run"]["stdout"], "hi\n");

    server.reload(&(tenant("acme", "") + &tenant("bolt", "keyless = true")));
    let runtimes = stranger.get("/api/v2/runtimes").json(200);
    assert!(runtimes.as_array().unwrap().iter().any(|runtime| runtime["language"] == "python"));
    assert_eq!(execute(&stranger).json(200)["run"]["code"], 0);
    execute(&stranger.header("Authorization: wrong")).is(401);
    // As npm's piston-client sends it, and as a web page could.
    for client in [server.stranger(), server.stranger().header("Content-Type: text/plain;charset=UTF-8")] {
        assert_eq!(execute(&client).json(200)["run"]["stdout"], "hi\n");
        execute(&client.header("Origin: null")).is(415);
    }
    stranger.run(sh("true")).error(401, "unauthorized");
    assert_eq!(
        Vec::from_iter(server.audit(4).iter().map(|line| &line["tenant"])),
        ["acme", "bolt", "bolt", "bolt"]
    );
}

#[test]
fn a_name_that_is_not_utf8_is_listed_in_a_form_that_reaches_it() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    acme.exec(&sandbox, sh(r#"echo raw > "$(printf 'a\377 +&%%41')"; echo text > 'b %FF+'"#)).stdout();
    let entries = acme.get(&format!("{sandbox}/dir")).json(200)["entries"].take();
    assert_eq!((&entries[0]["name"], entries[1].get("escaped_name")), (&json!("a\u{fffd} +&%41"), None));
    let name = entries[0]["escaped_name"].as_str().unwrap();
    let file = format!("{sandbox}/files?path={name}");
    assert_eq!(acme.get(&file).text(), "raw\n");
    assert_eq!(acme.get(&format!("{sandbox}/files?p%61th=b+%25FF%2B")).text(), "text\n");
    acme.delete(&file).is(204);
    acme.send("PUT", &format!("{file}/{name}"), "inner").is(204);
    assert_eq!(acme.get(&format!("{sandbox}/dir?path={name}")).json(200)["entries"][0]["escaped_name"], name);
    assert_eq!(acme.get(&format!("{sandbox}/stat?path={name}/{name}")).json(200)["size"], 5);
}

#[test]
fn every_body_in_the_openapi_document_has_one_type_and_a_schema() {
    let document = start(&both("")).stranger().get("/openapi.json").json(200);
    let values = |object: &serde_json::Value| object.as_object().cloned().unwrap_or_default().into_values();
    let operations = values(&document["paths"]).flat_map(|item| values(&item));
    for response in operations.flat_map(|operation| values(&operation["responses"])) {
        let bodies = Vec::from_iter(values(&response["content"]));
        assert!(bodies.len() <= 1 && bodies.iter().all(|body| body["schema"].is_object()), "{response}");
    }
    let result = &document["paths"]["/v1/run"]["post"]["responses"]["200"]["content"]["application/json"];
    assert_eq!(result["schema"]["$ref"], "#/components/schemas/ExecOutput");
}

#[test]
fn a_version_of_a_language_is_chosen_natively_and_as_piston_does() {
    let mut server = crate::prepared();
    let mut languages = std::fs::read_to_string(server.path("languages.toml")).unwrap();
    for version in ["90.1.2", "90.10.0"] {
        let program = format!("{version}/bin/bash");
        server.write(&program, format!("#!/bin/sh\necho {version}"));
        std::fs::set_permissions(server.path(&program), PermissionsExt::from_mode(0o755)).unwrap();
        languages +=
            &format!("['bash@{version}']\nsearch = [{:?}]\n", server.path(&format!("{version}/bin")));
    }
    server.write("languages.toml", languages);
    let server = server.started(&both(""));
    let acme = server.client("acme");
    let native = |language| {
        acme.run(json!({"language": language, "files": [{"path": "a.sh", "content": "echo first"}]}))
    };
    let piston = |version| {
        acme.post(
            "/api/v2/execute",
            json!({"language": "sh", "version": version, "files": [{"content": "echo first"}]}),
        )
    };
    for (language, range, expected) in
        [("sh", "*", "first\n"), ("sh@90.1", "90.1", "90.1.2\n"), ("bash@90", "90", "90.10.0\n")]
    {
        assert_eq!(native(language).stdout(), expected);
        assert_eq!(piston(range).json(200)["run"]["stdout"], expected);
    }
    for refusal in [native("bash@91"), piston("91")] {
        let refusal = refusal.json(400).to_string();
        assert!(refusal.contains("90.1.2") && refusal.contains("90.10.0"), "{refusal}");
    }
}
