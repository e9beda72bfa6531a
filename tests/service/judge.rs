//! `/v1/judge`, and the blobs that hold its test data.

use serde_json::{Value, json};

use crate::client::{EVENTS, sh, with};
use crate::harness::{Server, hash_of};
use crate::support::has_language;
use crate::{both, prepared, start};

fn verdicts(judgement: &Value) -> Vec<&str> {
    judgement["cases"].as_array().unwrap().iter().map(|case| case["verdict"].as_str().unwrap()).collect()
}

fn with_cpp(config: &str) -> Server {
    let mut server = prepared();
    let languages = std::fs::read_to_string(server.path("languages.toml")).unwrap();
    server.write("languages.toml", languages.replace("[cpp", "[unused").replace("'cpp'", "'unused'"));
    server.started(config)
}

#[test]
fn one_request_judges_a_cpp_submission_on_50_cases() {
    if !has_language("cpp") {
        return;
    }
    let server = with_cpp(&both(""));
    let code = "#include <cstdio>\nint main() { int n; scanf(\"%d\", &n); printf(\"%d\\n\", n * FACTOR); }";
    let case = |n: i32| json!({"stdin": n.to_string(), "expected_output": (if n == 31 { 0 } else { 2 * n }).to_string()});
    let request = json!({
        "language": "cpp", "code": code, "compile_args": ["-DFACTOR=2", "-std=c++17"],
        "cases": Vec::from_iter((0..50).map(case)), "labels": {"contest": "final"},
    });
    let judgement = server.client("acme").post("/v1/judge", request.clone()).json(200);
    assert_eq!(verdicts(&judgement), [&["accepted"; 31][..], &["wrong_answer"], &["accepted"; 18]].concat());
    assert_eq!(
        (&judgement["verdict"], &judgement["compile"]["exit_code"]),
        (&json!("wrong_answer"), &json!(0))
    );
    assert_eq!(judgement["cases"][49]["result"]["stdout"], "98\n");
    let line = &server.audit(1)[0];
    assert_eq!(
        json!([line["route"], line["verdict"], line["cases"], line["labels"]]),
        json!(["judge", "wrong_answer", 50, {"contest": "final"}])
    );
    assert!(line["cpu_ms"].as_f64() >= judgement["compile"]["usage"]["cpu_ms"].as_f64());

    for arg in ["-fplugin=x", "-D@options"] {
        let request = with(request.clone(), json!({"compile_args": [arg]}));
        let error = server.client("acme").post("/v1/judge", request).error(400, "invalid_request");
        assert_eq!(error["field"], "compile_args");
    }
}

#[test]
fn cases_stream_and_a_checker_and_an_interactor_are_jobs() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let cases = json!([{"stdin": "a"}, {"stdin": "b"}, {"stdin": "a"}]);
    let request = with(sh("cat"), json!({"cases": cases, "stop_on_failure": true}));
    let checked = with(request.clone(), json!({"checker": sh(r#"grep -q a "$1""#)}));
    let events = acme.header(EVENTS).post("/v1/judge", checked).events();
    assert_eq!(
        Vec::from_iter(events.iter().map(|(name, _)| name.as_str())),
        ["start", "case", "case", "result"]
    );
    assert_eq!(events[2].1["verdict"], "wrong_answer");
    assert_eq!(verdicts(&events[3].1), ["accepted", "wrong_answer", "skipped"]);

    let interactor = sh(r#"cat "$0"; echo; read reply; [ $reply = a ]"#);
    let talking = with(request, with(sh("read line; echo $line"), json!({"interactor": interactor})));
    assert_eq!(verdicts(&acme.post("/v1/judge", talking).json(200)), ["accepted", "wrong_answer", "skipped"]);
}

#[test]
fn a_bad_request_names_its_field() {
    let server = start(&both(""));
    for (more, status, field) in [
        (json!({"cases": []}), 400, "cases"),
        (json!({"cases": vec![json!({}); 10_001]}), 413, "cases"),
        (json!({"cases": [{}, {"stdin": "", "stdin_blob": "x"}]}), 400, "cases[1].stdin_blob"),
        (json!({"cases": [{"expected_blob": "../../version"}]}), 400, "cases[0].expected_blob"),
        (json!({"cases": [{"limits": {"memory": "1TiB"}}]}), 400, "cases[0].limits.memory"),
        (json!({"cases": [{}], "stdin": "x"}), 400, "stdin"),
        (json!({"cases": [{}], "compare": "loose"}), 400, "compare"),
        (json!({"cases": [{}], "checker": with(sh(""), json!({"policy": "x"}))}), 400, "checker.policy"),
    ] {
        let error = server.client("acme").post("/v1/judge", with(sh("cat"), more)).json(status);
        assert_eq!(error["error"]["field"], field, "{error}");
    }
}

#[test]
fn a_blob_is_stored_once_for_its_tenant_within_a_quota() {
    let server = start(&both("max_blob_bytes = '1MiB'"));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let data = "1234567\n".repeat(50_000);
    let id = acme.send("POST", "/v1/blobs", &data).id();
    assert_eq!((&id, acme.send("POST", "/v1/blobs", &data).id()), (&hash_of(&data), id.clone()));
    assert_eq!((acme.list("blobs"), bolt.list("blobs")), (vec![id.clone()], vec![]));
    let request = with(sh("cat"), json!({"cases": [{"stdin_blob": id, "expected_blob": id}]}));
    assert_eq!(acme.post("/v1/judge", request.clone()).json(200)["verdict"], "accepted");

    let path = format!("/v1/blobs/{id}");
    bolt.post("/v1/judge", request.clone()).error(400, "invalid_request");
    bolt.get(&path).error(404, "not_found");
    bolt.delete(&path).error(404, "not_found");

    let other = "x".repeat(700_000);
    acme.send("POST", "/v1/blobs", &other).over_quota("1048576");
    acme.delete(&path).is(204);
    acme.post("/v1/judge", request).error(400, "invalid_request");
    acme.send("POST", "/v1/blobs", &other).id();
    assert_eq!(std::fs::read_dir(server.state().join("blobs/acme")).unwrap().count(), 1);
}

#[test]
fn a_case_that_needs_more_than_its_tenant_can_reserve_is_refused() {
    let server = start(&both("max_memory = '128MiB'"));
    let request = with(sh("true"), json!({"cases": [{}]}));
    assert_eq!(server.client("acme").post("/v1/judge", request.clone()).json(200)["verdict"], "accepted");
    let talking = with(request, json!({"interactor": sh("true")}));
    assert!(server.client("acme").post("/v1/judge", talking).is(400).text().contains("needs 256 MiB"));
}
