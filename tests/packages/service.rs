//! Packages over HTTP, with the launcher restricted and the front not root.

use serde_json::json;

use crate::GREET;
use crate::client::{sh, with};
use crate::harness::{Server, serve, tenant};
use crate::index::Index;

#[test]
fn tenants_that_may_install_packages_share_none() {
    if !crate::support::has_program("npm") {
        return;
    }
    let index = Index::new(false);
    let terms = |name, more| tenant(name, &format!("policies = ['own.toml', 'local.toml']\n{more}"));
    let config = terms("acme", "packages = true") + &terms("bolt", "packages = true\nmax_memory = '1GiB'");
    let mut server = Server::new();
    server
        .write("own.toml", index.table())
        .write("local.toml", format!("packages.pip = {:?}", index.path("files")));
    server.configure(&(config + &terms("cask", ""))).launch(serve());
    let [acme, bolt, cask] = ["acme", "bolt", "cask"].map(|name| server.client(name));
    let job = || json!({"language": "python", "code": GREET, "packages": ["greeter"]});
    let wanted = || json!({"language": "python", "packages": ["greeter"]});

    for refused in [cask.run(job()), cask.post("/v1/sandboxes", wanted())] {
        assert_eq!(refused.error(403, "permission_denied")["field"], "packages");
    }
    let smuggled = acme.run(with(job(), json!({"packages": ["--pre"]})));
    assert_eq!(smuggled.error(400, "invalid_request")["field"], "packages");
    assert_eq!(acme.run(with(job(), json!({"policy": "local"}))).stdout(), "hello\n");
    assert_eq!(index.asked(), [""; 0]);

    for (client, installs) in [(&acme, true), (&acme, false), (&bolt, true)] {
        assert_eq!(client.run(job()).stdout(), "hello\n");
        assert_eq!(!index.asked().is_empty(), installs);
    }
    let sandbox = acme.sandbox(wanted());
    assert_eq!((acme.exec(&sandbox, sh("greet")).stdout(), index.asked()), ("hello\n".into(), vec![]));
    acme.exec(&sandbox, job()).error(400, "invalid_request");

    let import = "import('greeter').then((it) => console.log(it.greet()))";
    assert_eq!(acme.run(with(job(), json!({"language": "js", "code": import}))).stdout(), "hello\n");
    let hasty = with(job(), json!({"packages": ["words"], "limits": {"install": {"timeout": "1ms"}}}));
    let events = acme.header("Accept: text/event-stream").run(hasty).events();
    let (_, result) = events.last().unwrap();
    assert_eq!((&result["stage"], &result["status"]), (&json!("install"), &json!("timed_out")));
}

#[test]
fn an_install_reserves_its_own_memory_limit() {
    let (index, mut server) = (Index::empty(false), Server::new());
    let terms = "policies = ['own.toml']\npackages = true\nmax_memory = '256MiB'";
    server.write("own.toml", index.table() + "[limits]\nmemory = '64MiB'\ntimeout = '10m'");
    server.configure(&tenant("acme", terms)).launch(serve());
    let (acme, wanted) = (server.client("acme"), json!({"language": "python", "packages": ["greeter"]}));
    let _holder = acme.occupy("/v1/run");
    acme.run(sh("true")).stdout();
    acme.run(with(wanted.clone(), json!({"code": ""}))).over_quota("memory");
    acme.post("/v1/sandboxes", wanted).over_quota("memory");
}
