//! Each fault in a request is a 4xx that names the field, and costs no sandbox.

use serde_json::{Value, json};

use crate::client::{Answer, sh, with};
use crate::{both, start};

/// Gathers the faults, so that one run shows them all.
#[derive(Default)]
struct Faults(Vec<String>);

impl Faults {
    fn check(&mut self, request: &str, answer: &Answer, status: u16, field: &str) {
        let body: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        let (error, text) = (&body["error"], answer.text());
        let is_named =
            error["field"] == field && error["message"].as_str().is_some_and(|why| why.contains(field));
        if answer.status != status || !error["code"].is_string() || !is_named || text.len() > 16 << 10 {
            self.0.push(format!(
                "{request:.150} wants {status} at {field}, and got {} {text:.300}",
                answer.status
            ));
        }
    }
}

fn bad_jobs() -> Vec<(String, u16, &'static str)> {
    let command = |more| with(sh("true"), more);
    let files = |files| json!({"language": "bash", "files": files});
    let file = |path: &str| json!({"path": path, "content": ""});
    let invalid = [
        (json!([]), "body"),
        (json!(null), "body"),
        (json!({}), "language"),
        (json!({"language": "cobol", "code": ""}), "language"),
        (json!({"language": "java", "code": ""}), "language"),
        (json!({"language": "bash"}), "code"),
        (json!({"language": "bash", "code": 1}), "code"),
        (json!({"language": "bash", "code": "", "files": []}), "files"),
        (json!({"command": "ls -l"}), "command"),
        (json!({"command": []}), "command"),
        (json!({"command": [""]}), "command"),
        (json!({"command": ["ls", 1]}), "command[1]"),
        (command(json!({"code": ""})), "code"),
        (command(json!({"timeout": 1})), "timeout"),
        (command(json!({"terminal": [1, 1]})), "terminal"),
        (command(json!({"args": ["a\0"]})), "args"),
        (command(json!({"env": {"A=": ""}})), "env"),
        (command(json!({"env": {"A": 1}})), "env.A"),
        (command(json!({"cwd": "a".repeat(5000)})), "cwd"),
        (command(json!({"stdin": "!", "stdin_encoding": "base64"})), "stdin"),
        (command(json!({"encoding": "hex"})), "encoding"),
        (command(json!({"limits": []})), "limits"),
        (command(json!({"limits": {"memroy": "1MiB"}})), "limits.memroy"),
        (command(json!({"limits": {"memory": 64}})), "limits.memory"),
        (command(json!({"limits": {"memory": "99999999999999999999G"}})), "limits.memory"),
        (command(json!({"limits": {"timeout": -1}})), "limits.timeout"),
        (command(json!({"limits": {"timeout": 1e300}})), "limits.timeout"),
        (command(json!({"limits": {"cpus": "NaN"}})), "limits.cpus"),
        (command(json!({"limits": {"processes": 0}})), "limits.processes"),
        (command(json!({"limits": {"disk": 0}})), "limits.disk"),
        (command(json!({"limits": {"compile": 1}})), "limits.compile"),
        (files(json!([])), "files"),
        (files(json!([{"path": "a"}])), "files[0].content"),
        (files(json!([["a", "b"]])), "files[0]"),
        (files(json!([file("")])), "files"),
        (files(json!([file("../up")])), "files"),
        (files(json!([file("/etc/absolute")])), "files"),
        (files(json!([file("a\0")])), "files"),
        (files(json!([file("a"), file("a")])), "files"),
        (files(json!([file("d/a"), file("b"), file("./d//e/../a")])), "files"),
        (with(files(json!([file("a")])), json!({"entry": "b"})), "entry"),
    ];
    // Well formed, but the sandbox's files rule them out.
    let conflicting = [
        (json!({"command": ["no-such-program"]}), "command"),
        (json!({"command": ["/tmp"]}), "command"),
        (json!({"command": ["/etc/passwd/x"]}), "command"),
        (json!({"command": ["a".repeat(5000)]}), "command"),
        (json!({"command": [format!("/{}", "a".repeat(5000))]}), "command"),
        (command(json!({"cwd": "absent"})), "cwd"),
        (command(json!({"cwd": "/etc/passwd"})), "cwd"),
        (files(json!([file(".")])), "files"),
        (files(json!([file("a"), file("a/b")])), "files"),
    ];
    let raw =
        ["{", "code=1", "{} {}", r#"{"command": ["true"],}"#].map(|text| (text.to_owned(), 400, "body"));
    let others = [
        (r#"{"code": "", "code": ""}"#.into(), 400, "code"),
        (r#"{"code": "\ud800"}"#.into(), 400, "code"),
        ("[".repeat(100_000), 413, "body"),
        (command(json!({"args": ["a".repeat(200_000)]})).to_string(), 413, "args"),
    ];
    let answered = |status| move |(job, field): (Value, _)| (job.to_string(), status, field);
    let jobs = invalid.into_iter().map(answered(400)).chain(conflicting.map(answered(400)));
    jobs.chain(raw).chain(others).collect()
}

#[test]
fn bad_input_is_a_4xx_that_names_the_field_and_the_sandbox_lives_on() {
    let server = start(&both(""));
    let (acme, mut faults) = (server.client("acme"), Faults::default());
    let sandbox = acme.sandbox(json!({"limits": {"disk": "1MiB"}}));
    acme.exec(&sandbox, sh("echo kept > file; mkfifo fifo; ln -s loop loop")).stdout();
    for (job, status, field) in bad_jobs() {
        for path in ["/v1/run", &format!("{sandbox}/exec")] {
            faults.check(&format!("{path} {job}"), &acme.send("POST", path, &job), status, field);
        }
    }
    let (long, large) = (format!("files?path={}", "a".repeat(5000)), "a".repeat(2 << 20));
    for (method, rest, body, status, field) in [
        ("GET", "files", "", 400, "path"),
        ("GET", "files?path=", "", 400, "path"),
        ("GET", "files?path=file&mode=1", "", 400, "mode"),
        ("GET", "files?path=a&path=b", "", 400, "path"),
        ("GET", "files?path=file&%FF", "", 400, "query"),
        ("GET", "files?path=%FF", "", 404, "path"),
        ("GET", "files?path=a%00", "", 400, "path"),
        ("GET", "files?path=absent", "", 404, "path"),
        ("GET", "files?path=.", "", 409, "path"),
        ("GET", "files?path=fifo", "", 400, "path"),
        ("GET", "files?path=loop", "", 403, "path"),
        ("GET", &long, "", 413, "path"),
        ("PUT", &long, "", 413, "path"),
        ("PUT", "files?path=/usr/new", "", 403, "path"),
        ("PUT", "files?path=file/under", "", 409, "path"),
        ("PUT", "files?path=file", &large, 413, "body"),
        ("PUT", "dir?path=file", "", 409, "path"),
        ("GET", "dir?path=file", "", 409, "path"),
        ("GET", "stat?path=absent", "", 404, "path"),
        ("DELETE", "files?path=file&recursive=perhaps", "", 400, "recursive"),
        ("POST", "patch", "no diff", 400, "body"),
        ("POST", "patch", "--- file\n+++ file\n@@ -1 +1 @@\n-other\n+new\n", 400, "body"),
        ("POST", "snapshots", r#"{"name": "a"}"#, 400, "name"),
        ("GET", "attach", "", 400, "Upgrade"),
    ] {
        let answer = acme.send(method, &format!("{sandbox}/{rest}"), body);
        faults.check(&format!("{method} {rest}"), &answer, status, field);
    }
    faults.check("an id", &acme.get("/v1/sandboxes/%FF%00"), 404, "id");
    faults.check("a snapshot", &acme.post("/v1/sandboxes", json!({"snapshot": large})), 404, "snapshot");
    assert!(faults.0.is_empty(), "{}", faults.0.join("\n"));
    acme.get("/v2/run").error(404, "not_found");
    acme.get("/v1/run").error(405, "invalid_request");
    assert_eq!(acme.exec(&sandbox, sh("cat file")).stdout(), "kept\n");
    server.until_metric("commands", 0);
}

#[test]
fn the_smallest_limits_are_never_the_services_fault() {
    let server = start(&both("max_sandboxes = 100"));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let sizes =
        ["memory", "disk", "output"].into_iter().flat_map(|key| [(key, "1B"), (key, "4KiB"), (key, "64KiB")]);
    let rest =
        [("timeout", "1ms"), ("cpu_time", "1ms"), ("cpus", "0.0001"), ("cpus", "1e30"), ("processes", "1")];
    let mut faults = Vec::new();
    for (key, value) in sizes.chain(rest) {
        let limits = json!({"limits": {key: value}});
        let job = with(json!({"language": "bash", "code": "echo hi"}), limits.clone());
        for answer in [acme.run(job.clone()), acme.exec(&sandbox, job), acme.post("/v1/sandboxes", limits)] {
            faults.extend((answer.status >= 500).then(|| format!("{key} = {value}: {}", answer.text())));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    acme.exec(&sandbox, sh("true")).stdout();
}

#[test]
fn no_error_echoes_a_control_character() {
    const TEXT: &str = "\x1b[2J\n\u{9b}\u{202e}";
    const IN_URL: &str = "%1B%5B2J%0A%C2%9B%E2%80%AE";
    let server = start(&both("packages = true"));
    let acme = server.client("acme").header("Content-Type: application/json");
    let sandbox = acme.sandbox(json!({}));
    let fields = [
        json!({TEXT: 1}),
        json!({"env": {TEXT: 1}}),
        json!({"limits": {TEXT: 1}}),
        json!({"limits": {"compile": {"memory": TEXT}}}),
        json!({"command": [TEXT]}),
        json!({"command": null, "language": TEXT, "code": ""}),
        json!({"command": null, "language": "python", "code": "", "packages": [TEXT]}),
        json!({"cwd": TEXT}),
    ];
    let mut errors = Vec::from(fields.map(|more| acme.run(with(sh("true"), more)).json(400)["error"].take()));
    errors.push(acme.get(&format!("{sandbox}/files?{IN_URL}=1")).error(400, "invalid_request"));
    errors.push(acme.get(&format!("{sandbox}/files?path={IN_URL}")).error(404, "not_found"));
    errors.push(acme.attach(&sandbox).say("eof", json!({TEXT: 1})).expect("error")["error"].take());
    errors.push(
        acme.post("/api/v2/execute", json!({"language": TEXT, "version": TEXT, "files": []})).json(400),
    );
    for error in errors {
        let text =
            String::from_iter([&error["message"], &error["field"]].into_iter().filter_map(Value::as_str));
        assert!(text.contains("[2J") && !text.contains(['\x1b', '\n', '\u{9b}', '\u{202e}']), "{error}");
    }
}
