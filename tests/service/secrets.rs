//! The operator's secrets, for each tenant.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::api::Api;
use crate::client::sh;
use crate::{POLICY, prepared, tenant};

const FIRST: &str = "sk-first-0123456789";
const SECOND: &str = "sk-second-0123456789";

fn secret(api: &Api) -> String {
    format!("secrets.API_KEY = {{ file = 'key', hosts = ['{}'], ca_file = {:?} }}\n", api.host, api.ca_file())
}

fn curl(api: &Api) -> serde_json::Value {
    sh(format!("curl -sk -H 'Authorization: Bearer stockade-secret-API_KEY-placeholder' {}", api.url("/")))
}

#[test]
fn a_secret_serves_one_tenant_and_a_reload_reaches_its_running_sandboxes() {
    let (api, mut server) = (Api::start(FIRST), prepared());
    server.write("patient.toml", format!("{POLICY}[network]\nallow = ['{}']", api.host)).write("key", FIRST);
    // Under root, the service's own user cannot open it.
    std::fs::set_permissions(server.path("key"), PermissionsExt::from_mode(0o600)).unwrap();
    let config = |more: &str| tenant("acme", more) + &tenant("other", "");
    let mut server = server.started(&config(&secret(&api)));
    let (acme, other) = (server.client("acme"), server.client("other"));
    let sandbox = acme.sandbox(json!({}));
    let out = acme.run(curl(&api)).json(200);
    let schemas = &server.stranger().get("/openapi.json").json(200)["components"]["schemas"];
    assert!(
        ["ExecOutput", "CellOutput"].iter().all(|name| schemas[name]["properties"]["secrets"].is_object())
    );
    assert_eq!(
        [&out["stdout"], &out["secrets"]],
        [&json!("welcome\n"), &json!([{"name": "API_KEY", "uses": 1}])]
    );
    assert_eq!(server.audit(1)[0]["secrets"], out["secrets"]);
    assert_eq!(other.run(curl(&api)).stdout(), "no key\n");
    assert_eq!(acme.get("/v1/policies").json(200)["policies"][0]["secrets"], json!(["API_KEY"]));

    api.set_key(SECOND);
    assert!(server.write("key", "two words").reload(&config(&secret(&api))).contains("nothing was reloaded"));
    assert_eq!(acme.exec(&sandbox, curl(&api)).stdout(), "no key\n");
    server.write("key", SECOND).reload(&config(&secret(&api)));
    assert_eq!(acme.exec(&sandbox, curl(&api)).stdout(), "welcome\n");
    let echo = sh(format!("curl -s -H 'X-Old: {FIRST}' {}", api.url("/echo")));
    assert!(acme.exec(&sandbox, echo).stdout().contains(&format!("x-old: {}\n", "*".repeat(FIRST.len()))));
    server.reload(&config(""));
    assert_eq!(acme.exec(&sandbox, curl(&api)).stdout(), "stockade: the secret API_KEY has been withdrawn\n");
    let seen = server.log() + &server.stranger().get("/metrics").text();
    assert!(![FIRST, SECOND, "two words"].iter().any(|key| seen.contains(key)), "{seen}");
}

#[test]
fn a_policys_own_secret_is_read_by_the_service_too_and_a_bad_one_is_refused() {
    let (api, mut server) = (Api::start(FIRST), prepared());
    server.write(
        "patient.toml",
        format!(
            "{POLICY}[secrets.OWN]\nfile = 'key'\nhosts = ['{}']\nca_file = {:?}",
            api.host,
            api.ca_file()
        ),
    );
    std::fs::set_permissions(server.write("key", FIRST).path("key"), PermissionsExt::from_mode(0o600))
        .unwrap();
    let mut server = server.started(&tenant("acme", ""));
    let out = server.client("acme").run(sh(format!("curl -s -u me:$OWN {}", api.url("/"))));
    assert_eq!(out.stdout(), "welcome\n");
    for (table, cause) in [
        ("{ file = 'key', hosts = ['a.test'] }", "none of the tenant's policies allows"),
        ("{ file = 'missing', hosts = ['a.test'] }", "missing"),
        ("{ env = 'NOT_SET', hosts = ['a.test'] }", "NOT_SET is not set"),
    ] {
        let said = server.reload(&tenant("acme", &format!("secrets.B = {table}\n")));
        assert!(said.contains("nothing was reloaded") && said.contains(cause), "{said}");
    }
}
