//! `allow_registries`: whose settings a guest gets, and what it cannot do with their credentials.

use serde_json::json;
use stockade::Command;

use crate::client;
use crate::command::{Launch, Scene, assert_has};
use crate::devbox::sh;
use crate::harness::{Server, serve, tenant};
use crate::index::{ENCODED, Index, PASSWORD};
use crate::support::{self, has_language, has_program};

const ALIAS: &str = "http://pip-1.stockade.internal";

#[tokio::test]
async fn a_guest_can_download_with_the_credentials_and_never_has_them() {
    let index = Index::new(true);
    let sandbox = support::stockade().await.sandbox(&index.devbox()).await.unwrap();
    // The index repeats the credentials at these paths. The processes are listed while the relay runs.
    let loot = format!(
        "curl -sS {ALIAS}/simple/echo {ALIAS}/simple/quote {ALIAS}/simple/missing; env
         cat /etc/pip.conf /etc/uv/uv.toml /etc/npmrc /.cargo/config.toml
         cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2>/dev/null; grep -rh '' ~ /tmp /run/stockade"
    );
    let loot = sh(&sandbox, &loot).await;
    assert_has(&loot, &["Basic ***", &format!("\n{ALIAS}/simple/")]);
    assert!([PASSWORD, ENCODED, "PR_SET_DUMPABLE"].iter().all(|secret| !loot.contains(secret)), "{loot}");
    assert_eq!(index.asked().len(), 3);

    let status = async |request: String| {
        sh(&sandbox, &format!("curl -s --path-as-is -o /dev/null -w '%{{http_code}}' {request}")).await
    };
    for method in ["POST", "PUT", "PATCH", "DELETE"] {
        assert_eq!(status(format!("-X {method} -d x {ALIAS}/simple/words/")).await, "405");
    }
    for path in ["echo", "simple/../echo", "simple/%2e%2e/echo", "simpler/echo", "echo?a.whl", "echo%3Ba.whl"]
    {
        assert_eq!(status(format!("'{ALIAS}/{path}'")).await, "403", "{path}");
    }
    assert_eq!(status(format!("{ALIAS}/simple/-/npm/v1/tokens")).await, "403");
    assert_eq!(status(format!("--noproxy '' {}", index.url("/simple/"))).await, "403");
    assert_eq!(index.asked(), [""; 0]);
}

#[tokio::test]
async fn a_download_that_is_dropped_leaves_the_next_one_working() {
    let (index, stockade) = (Index::new(true), support::stockade().await);
    let sandbox = stockade.sandbox(&index.devbox()).await.unwrap();
    let fetch = format!("curl -fsS {ALIAS}/simple/words/");
    let endless =
        sandbox.spawn(Command::shell(format!("while :; do {fetch} >/dev/null; done"))).await.unwrap();
    support::until("the index is asked", || !index.asked().is_empty()).await;
    drop(endless);
    assert_has(&sh(&sandbox, &fetch).await, &["words-1.0"]);

    let closed = stockade.run(&index.devbox().allow_registries(false), Command::shell(fetch)).await.unwrap();
    assert!(!closed.success());
}

#[test]
fn the_hosts_settings_are_followed_and_broken_ones_fail_only_their_own_manager() {
    if !(has_program("npm") && has_language("rust")) {
        return;
    }
    let (scene, index) = (Scene::new(), Index::new(true));
    let cargo = format!(
        "source.crates-io.replace-with = 'own'\nregistries.own.index = 'sparse+{}'",
        index.url("/cargo/")
    );
    scene.write(".cargo/config.toml", cargo);
    scene.write(".cargo/credentials.toml", format!("registries.own.token = 'Bearer {PASSWORD}'"));
    scene.write(".npmrc", format!("registry={}", index.with_password("/npm/")));
    scene.write(".config/pip/pip.conf", format!("index-url = {}", index.with_password("/simple")));
    let script = "pip install -q greeter; npm view greeter version; cargo install -q --debug --registry own salute && salute";
    let mut command = scene.at_home("exec --json --policy devbox -- sh -c");
    let rustup =
        std::env::var_os("RUSTUP_HOME").map_or(std::env::home_dir().unwrap().join(".rustup"), Into::into);
    // So that a manager that fell back on its public index would still get no further than the test's own.
    command.env("https_proxy", index.url(""));
    let result = command.arg(script).env("RUSTUP_HOME", rustup).finish().json();
    assert_eq!(result["stdout"], "1.0.0\nhello\n", "{result}");
    assert_has(result["notes"][0]["text"].as_str().unwrap(), &["pip.conf", "line 1", "packages.pip"]);
    assert!(!result.to_string().contains(PASSWORD));
}

#[test]
fn a_proxy_of_the_hosts_that_cannot_be_used_fails_only_downloads() {
    let scene = Scene::new();
    let mut command = scene.at_home("exec --policy devbox -- sh -c");
    command.arg("curl -s http://pip-0.stockade.internal/").env("all_proxy", "socks5://127.0.0.1:1");
    assert_has(command.finish().all().1, &["refused a package download", "all_proxy"]);
}

#[test]
fn a_restricted_launcher_serves_an_index_and_a_folder() {
    let (index, mut server) = (Index::new(true), Server::new());
    let folder =
        index.devbox_text().replace(&index.with_password("/simple"), index.path("files").to_str().unwrap());
    server.write("own.toml", index.devbox_text()).write("local.toml", folder);
    server
        .configure(&tenant("acme", "policies = ['own.toml', 'local.toml']\nmax_memory = '16GiB'"))
        .launch(serve());
    let acme = server.client("acme");
    for (policy, is_asked) in [("own", true), ("local", false)] {
        let sandbox = acme.sandbox(json!({"policy": policy}));
        assert_eq!(acme.exec(&sandbox, client::sh("pip install -q greeter && greet")).stdout(), "hello\n");
        assert_eq!(!index.asked().is_empty(), is_asked);
    }
}

#[tokio::test]
async fn the_credentials_fetch_no_archive_elsewhere_on_the_host_unless_the_index_links_to_it() {
    let index = Index::new(true);
    let page = index.path("own/simple/index.html");
    std::fs::create_dir_all(page.parent().unwrap()).unwrap();
    let links =
        format!(r#"<a href="../../files/a.whl#sha256=0"><a href="https://me:{PASSWORD}@b.test/b.whl">"#);
    std::fs::write(page, links).unwrap();
    let policy = index.devbox_text().replace("/simple'", "/own/simple'").parse().unwrap();
    let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
    let paths = "other/archive.zip own/files/a.whl files/a.whl own/simple/ files/a.whl files/b.whl";
    let script =
        format!("for path in {paths}; do curl -s -o - -w '%{{stderr}}%{{http_code}} ' {ALIAS}/$path; done");
    let out = sandbox.exec(Command::shell(script)).await.unwrap();
    assert_eq!(out.stderr.text(), "403 404 403 200 404 403 ");
    assert!(out.stdout.text().contains("https://b.test/b.whl"));
}
