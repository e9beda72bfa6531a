//! What one tenant can do to another's things, and to its own policy.

use serde_json::{Value, json};

use crate::client::{Answer, Client, UPGRADE, sh, with};
use crate::harness::{hash_of, key_of};
use crate::ports::{ORIGIN, serving};
use crate::{both, start};

const UNKNOWN: &str = "0123456789abcdef0123456789abcdef";

/// Every method and path of the service, from its own document, so that a new route is tried too.
fn operations(client: &Client) -> Vec<(String, String)> {
    let document = client.get("/openapi.json").json(200);
    let mut all = Vec::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        let methods = item.as_object().unwrap().iter().filter(|(_, one)| one["responses"].is_object());
        all.extend(methods.map(|(method, _)| (method.to_uppercase(), path.clone())));
    }
    // OpenAPI cannot describe these.
    all.extend(
        [("GET", ""), ("PUT", "/"), ("GET", "/a/b")]
            .map(|(method, rest)| (method.into(), format!("/v1/sandboxes/{{id}}/ports/8000{rest}"))),
    );
    all
}

/// A request that would work for the id's owner.
fn attempt(client: &Client, method: &str, path: &str, id: &str) -> Answer {
    let (client, query, body) = match (method, path.rsplit('/').next().unwrap()) {
        (_, "attach") => (client.header(UPGRADE), "", String::new()),
        (_, "tunnel") => (client.header(UPGRADE), "?port=8000", String::new()),
        (_, "addresses") => (client.clone(), "", json!({"port": 8000}).to_string()),
        ("POST", "processes") => (client.clone(), "", sh("echo changed > file").to_string()),
        ("POST", "shell") => (client.clone(), "", json!({"command": "echo changed > file"}).to_string()),
        (_, "signal") => (client.clone(), "", json!({"signal": 9}).to_string()),
        (_, "stdin") => (client.clone(), "", json!({"data": "x"}).to_string()),
        (_, "exec") => (client.clone(), "", sh("echo changed > file").to_string()),
        ("POST", "python") => (client.clone(), "", json!({"code": "open('file', 'w')"}).to_string()),
        (_, "patch") => (client.clone(), "", "--- /dev/null\n+++ added\n@@ -0,0 +1 @@\n+hi\n".into()),
        (_, "files" | "stat") => (client.clone(), "?path=file", String::new()),
        ("PUT", "tar") => (client.clone(), "", "\0".repeat(1024)),
        (_, "dir") => (client.clone(), "?path=folder", String::new()),
        _ => (client.clone(), "", String::new()),
    };
    client.send(method, &(path.replace("{id}", id).replace("{process}", "p1") + query), body)
}

const KINDS: [&str; 4] = ["sandboxes", "snapshots", "blobs", "jobs"];

/// The ids of a new sandbox, whose process `p1` listens on a port, of a snapshot of it, of a blob and of a stored job.
fn belongings(client: &Client) -> [String; 4] {
    let sandbox = serving(client);
    let id = sandbox.rsplit('/').next().unwrap().to_owned();
    client.exec(&sandbox, sh("echo secret > file; mkdir folder")).stdout();
    let job = client.submit(sh("true")).rsplit('/').next().unwrap().into();
    [id, client.save(&sandbox).id(), client.send("POST", "/v1/blobs", &sandbox).id(), job]
}

#[test]
fn on_every_route_another_tenants_id_is_an_unknown_id() {
    let server = start(&(ORIGIN.to_owned() + &both("max_sandboxes = 100")));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let (theirs, own) = (belongings(&acme), belongings(&bolt));
    let with_id = Vec::from_iter(operations(&bolt).into_iter().filter(|(_, path)| path.contains('{')));
    assert!(with_id.len() >= 31, "{with_id:?}");
    let disguised = [format!("..%2Facme%2F{}", theirs[1]), format!("%2E%2E%2Facme%2F{}.tar.zst", theirs[1])];
    for (method, path) in &with_id {
        let unknown = attempt(&bolt, method, path, UNKNOWN).error(404, "not_found").to_string();
        for id in &theirs {
            let error = attempt(&bolt, method, path, id).error(404, "not_found").to_string();
            assert_eq!(error.replace(id, UNKNOWN), unknown, "{method} {path}");
        }
        disguised.iter().for_each(|id| _ = attempt(&bolt, method, path, id).error(404, "not_found"));
    }
    let resume = |id: &str| bolt.post("/v1/sandboxes", json!({"snapshot": id})).error(404, "not_found");
    assert_eq!(resume(&theirs[1]).to_string().replace(&theirs[1], UNKNOWN), resume(UNKNOWN).to_string());
    resume(&format!("../acme/{}", theirs[1]));

    for (client, ids) in [(&acme, &theirs), (&bolt, &own)] {
        assert_eq!(KINDS.map(|kind| client.list(kind)).concat(), ids);
    }
    let look = acme.exec(&format!("/v1/sandboxes/{}", theirs[0]), sh("ls; cat file"));
    assert_eq!(look.stdout(), "file\nfolder\nsecret\n");
    let processes = acme.get(&format!("/v1/sandboxes/{}/processes", theirs[0])).json(200);
    assert_eq!(
        (&processes["processes"][0]["state"], &processes["processes"][1]),
        (&json!("running"), &Value::Null)
    );
    // A port and a process's id mean something only within one sandbox.
    let empty = bolt.sandbox(json!({}));
    bolt.get(&format!("{empty}/ports/8000")).error(502, "not_found");
    bolt.get(&format!("{empty}/processes/p1")).error(404, "not_found");
    // The same requests work for the owner, so it is the id that was refused.
    for (method, path) in &with_id {
        let ids = belongings(&acme);
        let id = &ids[KINDS.iter().position(|kind| path[4..].starts_with(kind)).unwrap()];
        let answer = attempt(&acme, method, path, id);
        assert!(answer.status < 300, "{method} {path}: {}", answer.text());
        acme.delete(&format!("/v1/sandboxes/{}", ids[0]));
    }
}

#[test]
fn every_route_but_the_probes_needs_a_tenants_key() {
    let server = start(&format!("metrics_key_sha256 = ['{}']\n{}", hash_of("scraper"), both("")));
    let [sandbox, ..] = belongings(&server.client("acme"));
    let keys = ["", "wrong", "scraper", &hash_of(&key_of("acme")), &key_of("acm")];
    let clients = Vec::from_iter(keys.map(|key| server.with_key(key)).into_iter().chain([server.stranger()]));
    for (method, path) in operations(&server.stranger()) {
        if ["/healthz", "/readyz", "/metrics", "/openapi.json"].contains(&path.as_str()) {
            server.stranger().get(&path).is(200);
            continue;
        }
        for client in &clients {
            assert_eq!(
                attempt(client, &method, &path, &sandbox).is(401).header("www-authenticate"),
                Some("Bearer")
            );
        }
    }
}

#[test]
fn every_digit_of_a_keys_hash_has_to_match() {
    let hash = hash_of("near");
    let changed =
        |at: usize| format!("{}{}{}", &hash[..at], u8::from(&hash[at..=at] == "0"), &hash[at + 1..]);
    let hashes = Vec::from_iter((0..hash.len()).map(changed).chain([hash_of("exact")]));
    let server = start(&format!("[tenants.acme]\nkey_sha256 = {hashes:?}"));
    server.with_key("near").get("/v1/sandboxes").error(401, "unauthorized");
    server.with_key("exact").get("/v1/sandboxes").is(200);
}

#[test]
fn no_field_widens_a_policy_or_names_a_host_path() {
    let server = start(&(both("") + &crate::harness::tenant("other", "policies = ['agent']")));
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let own_file = server.path("patient.toml");
    let mut widenings: Vec<(Value, String)> = Vec::new();
    let limits = [
        ("timeout", "1h"),
        ("timeout", "unlimited"),
        ("memory", "3GiB"),
        ("processes", "129"),
        ("output", "2MiB"),
    ];
    for (key, value) in limits {
        widenings.push((json!({"limits": {key: value}}), format!("limits.{key}")));
        for stage in ["compile", "install"] {
            widenings.push((json!({"limits": {stage: {key: value}}}), format!("limits.{stage}.{key}")));
        }
    }
    widenings.push((json!({"limits": {"disk": "257MiB"}}), "limits.disk".into()));
    for policy in [json!("agent"), json!("default"), json!(own_file), json!({"extends": "agent"})] {
        widenings.push((json!({"policy": policy}), "policy".into()));
    }
    for key in
        ["filesystem", "read", "write", "network", "syscalls", "without", "extends", "manifest", "tenant"]
    {
        widenings.push((json!({key: [own_file]}), key.into()));
    }
    for (more, field) in widenings {
        let job = with(sh("true"), more.clone());
        for answer in [acme.run(job.clone()), acme.exec(&sandbox, job), acme.post("/v1/sandboxes", more)] {
            assert_eq!(answer.error(400, "invalid_request")["field"], field);
        }
    }
    let narrow = acme.sandbox(json!({"limits": {"memory": "32MiB"}}));
    acme.exec(&narrow, with(sh("true"), json!({"limits": {"memory": "64MiB"}})))
        .error(400, "invalid_request");
    let piston =
        json!({"language": "bash", "version": "*", "files": [{"content": ""}], "run_memory_limit": 1 << 30});
    let refusal = acme.header("Content-Type: application/json").post("/api/v2/execute", piston);
    assert!(refusal.is(400).text().contains("run_memory_limit"));
    acme.get(&format!("{sandbox}/files?path={}", own_file.display())).error(404, "not_found");
}

#[test]
fn metrics_show_a_tenants_name_only_to_it_and_to_the_operator() {
    let server = start(&format!("metrics_key_sha256 = ['{}']\n{}", hash_of("scraper"), both("")));
    ["acme", "bolt"].iter().for_each(|name| _ = server.client(name).run(sh("true")).stdout());
    server.stranger().get("/forged").is(404);
    let names = |client: Client| {
        let text = client.get("/metrics").is(200).text();
        assert!(text.contains(r#"stockade_responses_total{route="/v1/run",status="200"} 2"#), "{text}");
        ["acme", "bolt", "forged"].map(|name| text.contains(name))
    };
    assert_eq!(names(server.stranger()), [false, false, false]);
    assert_eq!(names(server.client("acme")), [true, false, false]);
    assert_eq!(names(server.with_key("scraper")), [true, true, false]);
    server.with_key("wrong").get("/metrics").error(401, "unauthorized");
}
