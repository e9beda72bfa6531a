//! Programs that people use, with nothing but the variables that a sandbox sets.

use stockade::{Command, Program};

use crate::*;

const WHEEL: &str = r#"
    mkdir -p simple/tiny tiny-1.dist-info; echo 'print("imported")' > tiny.py
    printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > tiny-1.dist-info/WHEEL; touch tiny-1.dist-info/RECORD
    python3 -m zipfile -c simple/tiny/tiny-1-py3-none-any.whl tiny.py tiny-1.dist-info"#;
const TARBALL: &str = r#"
    mkdir package; echo '{"name": "tiny", "version": "1.0.0"}' > package/package.json
    echo 'console.log("imported")' > package/index.js; tar czf tiny.tgz package"#;

/// Runs `task` where only another server is allowed, and then where this one is.
async fn only_when_allowed(server: &Server, task: impl Into<stockade::Task> + Clone, says: &str) {
    let (stockade, other) = (support::stockade().await, Server::http(""));
    let out = stockade.run(&other.policy(), task.clone()).await.unwrap();
    assert_eq!(
        (out.success(), refused(&out), server.connections()),
        (false, vec![&*server.host], 0),
        "{out:?}"
    );
    let out = stockade.run(&server.policy(), task).await.unwrap();
    assert_says(&out, says);
    assert!(refused(&out).is_empty() && server.connections() > 0);
}

#[tokio::test]
async fn curl_reaches_a_server_only_when_it_is_allowed() {
    let server = Server::http("");
    only_when_allowed(&server, server.curl(), "hello\n").await;
}

#[tokio::test]
async fn pip_installs_from_an_index_only_when_it_is_allowed() {
    let server = Server::http(WHEEL);
    let code = format!(
        "import subprocess, sys\n\
         pip = 'pip install -q --disable-pip-version-check --retries 0 -t . --trusted-host {} -i {}/simple tiny'\n\
         subprocess.run([sys.executable, '-m', *pip.split()], check=True)\nimport tiny",
        server.host, server.url
    );
    only_when_allowed(&server, Program::new("python", code), "imported\n").await;
}

#[tokio::test]
async fn npm_installs_from_a_registry_only_when_it_is_allowed() {
    if !crate::support::has_program("npm") {
        return;
    }
    let server = Server::http(TARBALL);
    let version = serde_json::json!({"name": "tiny", "version": "1.0.0", "dist": {"tarball": server.url.clone() + "/tiny.tgz"}});
    let listing =
        serde_json::json!({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}});
    std::fs::write(server.path("tiny"), listing.to_string()).unwrap();
    let code = format!(
        "require('child_process').execSync('npm i --no-audit --no-update-notifier --fetch-retries 0 --registry {} tiny');
         require('tiny')",
        server.url
    );
    only_when_allowed(&server, Program::new("javascript", code), "imported\n").await;
}

#[tokio::test]
async fn a_server_that_is_not_allowed_sees_nothing_by_proxy_by_redirect_or_directly() {
    let (allowed, other, stockade) = (Server::http(""), Server::http(""), support::stockade().await);
    let sandbox = stockade.sandbox(&allowed.policy()).await.unwrap();
    let by_redirect = format!("-L {}/to/", allowed.url);
    for (way, is_seen) in [("", true), ("-p ", true), (&by_redirect, true), ("--noproxy '*' ", false)] {
        let out = sandbox.exec(Command::shell(format!("curl -fsS {way}{}/hello", other.url))).await.unwrap();
        assert_eq!((out.success(), refused(&out)), (false, Vec::from_iter(is_seen.then_some(&*other.host))));
    }
    assert!(!sandbox.exec(allowed.curl().args(["--noproxy", "*"])).await.unwrap().success());
    assert_eq!((allowed.connections(), other.connections()), (1, 0));
}

#[tokio::test]
async fn a_real_hello_for_another_name_is_refused() {
    let (server, stockade) = (Server::https(""), support::stockade().await);
    let elsewhere = format!("other.test:443:{}", server.host);
    let curl = Command::new("curl").args(["-ksS", "--connect-to", &elsewhere, "https://other.test/hello"]);
    let out = stockade.run(&server.policy(), curl).await.unwrap();
    assert_eq!(
        (out.success(), refused(&out)),
        (false, vec![&*server.host.replace("127.0.0.2", "other.test")])
    );
}

#[tokio::test]
async fn large_and_parallel_downloads_arrive_whole() {
    let server = Server::http("head -c 3000000 /dev/urandom > big; sha256sum < big > sum");
    let script = "curl -fsS -Z -o 'part#1' \"$U/big?[1-4]\" && curl -fsSp -o part5 $U/big && \
                  for part in part*; do sha256sum < $part; done";
    let download = Command::shell(script).env("U", &server.url);
    let out = support::stockade().await.run(&server.policy(), download).await.unwrap();
    assert_says(&out, &std::fs::read_to_string(server.path("sum")).unwrap().repeat(5));
}
