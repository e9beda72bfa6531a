//! What the operator and a tenant can learn of its use, and what a browser may ask.

use serde_json::json;

use crate::client::{sh, with};
use crate::harness::hash_of;
use crate::support::wait_until;
use crate::{both, prepared, start, tenant};

const BURN: &str = "import time\nwhile time.process_time() < 0.3: pass";

#[test]
fn usage_counts_compiles_cells_and_abandoned_runs_and_lasts_across_a_restart() {
    let mut server = start(&both(""));
    let acme = server.client("acme");
    let cpu = || acme.get("/v1/usage").json(200)["cpu_ms"].as_f64().unwrap();

    let result = acme.run(json!({"language": "c", "code": "#include <stdio.h>\nint main() {}"})).json(200);
    let compile = result["compile"]["usage"]["cpu_ms"].as_f64().unwrap();
    let line = &server.audit(1)[0];
    assert!(cpu() >= compile && line["cpu_ms"].as_f64() >= Some(compile), "{line}");
    assert_eq!(line["compile_ms"], result["compile"]["duration_ms"]);

    let (before, sandbox) = (cpu(), acme.sandbox(json!({})));
    acme.post(&format!("{sandbox}/python"), json!({"code": BURN})).is(200);
    assert!(cpu() >= before + 250.0);

    let before = cpu();
    let sleeper = crate::support::process::Sleeper::new();
    let abandoned = acme.open("POST", "/v1/run", sh(format!("python3 -c '{BURN}'; {sleeper}")).to_string());
    wait_until("it has burned", || sleeper.count() == 1);
    drop(abandoned);
    server.audit(3);
    let used = cpu();
    assert!(used >= before + 250.0);
    assert_eq!(server.client("bolt").get("/v1/usage").json(200)["runs"], 0);

    server.restart();
    let usage = server.client("acme").get("/v1/usage").json(200);
    assert!(usage["runs"] == 3 && usage["cpu_ms"].as_f64() >= Some(used), "{usage}");
}

#[test]
fn the_audit_line_has_the_keys_name_and_the_labels() {
    let server = start(&tenant("acme", &format!("keys.grader = '{}'", hash_of("second"))));
    let client = server.with_key("second");
    let sandbox = client.sandbox(json!({"labels": {"course": "a\"\n"}}));
    client.exec(&sandbox, with(sh("true"), json!({"labels": {"student": "7"}}))).stdout();
    let line = &server.audit(1)[0];
    assert_eq!(json!([line["key"], line["labels"]]), json!(["grader", {"course": "a\"\n", "student": "7"}]));
    let long = with(sh("true"), json!({"labels": {"name": "x".repeat(257)}}));
    assert_eq!(client.run(long).error(400, "invalid_request")["field"], "labels");
}

#[test]
fn a_tenant_sees_its_policies_with_their_limits() {
    let server = start(&both("compile_args = ['-O2']"));
    let shown = server.client("acme").get("/v1/policies").json(200);
    let [policy] = &shown["policies"].as_array().unwrap()[..] else { panic!("{shown}") };
    assert_eq!(shown["compile_args"], json!(["-O2"]));
    // What it shows is what a request may ask for.
    let job = with(sh("true"), json!({"policy": policy["name"], "limits": policy["limits"]}));
    server.client("acme").run(job).stdout();
    assert!(["128MiB".into(), json!(128 << 20)].contains(&policy["limits"]["memory"]), "{policy}");
}

#[test]
fn only_a_listed_origin_may_call_from_a_browser_and_it_needs_a_key() {
    let server = start(&format!(
        "[http]\ncors_origins = ['https://app.example.com/']\n{}",
        tenant("acme", "keyless = true")
    ));
    let from = |origin: &str| server.stranger().header(&format!("Origin: https://{origin}"));
    let allowed = |origin| {
        let preflight =
            from(origin).header("Access-Control-Request-Method: POST").send("OPTIONS", "/v1/run", "");
        preflight.header("access-control-allow-origin").map(String::from)
    };
    assert_eq!(
        [allowed("app.example.com"), allowed("example.com")],
        [Some("https://app.example.com".into()), None]
    );
    let refused = from("app.example.com").run(sh("true"));
    assert!(refused.is(401).header("access-control-allow-origin").is_some());
    server.stranger().get("/api/v2/runtimes").is(200);
    from("app.example.com").get("/api/v2/runtimes").is(401);
}

#[test]
fn check_tries_a_config_beside_a_running_service_and_changes_nothing() {
    let check = |server: &crate::harness::Server, config: &str| {
        std::fs::write(server.path("next.toml"), config).unwrap();
        let mut serve = server.serve();
        serve.args(["--check", "--json", "--config"]).arg(server.path("next.toml"));
        let out = serve.env("XDG_STATE_HOME", server.path("")).output().unwrap();
        (out.status.code().unwrap(), serde_json::from_slice::<serde_json::Value>(&out.stdout).unwrap())
    };
    let unused = prepared();
    let (code, report) = check(&unused, &both(""));
    assert_eq!((code, &report["tenants"], unused.state().exists()), (0, &json!(["acme", "bolt"]), false));

    let server = start(&both(""));
    assert_eq!(check(&server, &format!("listen = '{}'\n{}", server.address(), both(""))).0, 0);
    let (code, report) = check(&server, &both("").replace("patient", "missing"));
    assert!(code == 125 && report["error"]["message"].as_str().unwrap().contains("missing.toml"), "{report}");
    server.client("acme").run(sh("true")).stdout();
}
