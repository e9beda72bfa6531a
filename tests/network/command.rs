//! `--allow-host`, and what the command takes from its host.

use crate::support::caller::{Caller, STOCKADE};
use crate::*;

fn finish(command: &mut Command) -> (i32, String, String) {
    let out = command.output().unwrap();
    let [stdout, stderr] = [out.stdout, out.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (out.status.code().unwrap(), stdout, stderr)
}

fn exec(caller: &Caller, server: &Server, script: &str) -> Command {
    let mut command = caller.command("exec");
    command.args(["--allow-host", &server.host, "--", "sh", "-c", script]);
    command
}

#[test]
fn a_refusal_says_why_and_which_option_would_allow_it() {
    let (allowed, other) = (Server::http(""), Server::http(""));
    let hint = format!("--allow-host {}\n", other.host);
    let (code, stdout, stderr) =
        finish(&mut exec(&Caller::new(), &allowed, &format!("curl -si {}", other.url)));
    assert!(code == 0 && stdout.starts_with("HTTP/1.1 403 ") && stdout.ends_with(&hint), "{stdout}");
    assert!(stderr.starts_with("stockade: refused") && stderr.ends_with(&hint), "{stderr}");
    let (_, json) = Caller::new().json("exec", &["--allow-host", &allowed.host, "--", "curl", &other.url]);
    assert_eq!(json["denials"], serde_json::json!([{"kind": "network", "name": other.host, "count": 1}]));
}

#[test]
fn the_hint_on_the_hosts_loopback_keeps_the_guests_own_servers_working() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let (own, alias) = (format!("127.0.0.1:{port}"), format!("host.stockade.internal:{port}"));
    let run = |allowed: &str, script: &str| {
        finish(Caller::new().command("exec").args(["--allow-host", allowed, "--", "sh", "-c", script]))
    };
    let (code, _, stderr) = run(&own, &format!("curl -sf {own}"));
    assert!(code == 7 && stderr.ends_with(&format!("{alias}\n")), "{stderr}");
    // The name opens no more than the address does.
    for allowed in ["127.0.0.1:1", &alias, "*"] {
        let (_, stdout, stderr) = run(allowed, &format!("curl -si {alias}"));
        assert!(
            stdout.starts_with("HTTP/1.1 403 ") && stderr.contains(&format!("--allow-host {own}")),
            "{stderr}"
        );
    }

    let server = std::thread::spawn(move || {
        let (stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        std::io::Write::write_all(&mut &stream, b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhost\n")
            .unwrap();
    });
    let script = format!(
        "echo own > index.html; python3 -m http.server -b 127.0.0.1 {port} >/dev/null 2>&1 &
         until curl -sf {own}; do sleep 0.1; done; curl -sf localhost:{port} {alias}"
    );
    assert_eq!(run(&own, &script).1, "own\nown\nhost\n");
    server.join().unwrap();
}

#[test]
fn it_works_without_root() {
    let Some(cgroup) = support::cgroup::Cgroup::new() else { return };
    let server = Server::http("");
    let script = format!("curl -sS {}/hello", server.url);
    assert_eq!(
        finish(&mut exec(&Caller::unprivileged(&cgroup), &server, &script)),
        (0, "hello\n".into(), "".into())
    );
}

#[test]
fn the_hosts_certificates_are_trusted_and_its_secrets_stay_out() {
    let server = Server::https(git::REPOSITORY);
    let script = format!(
        "curl -sS {0}/hello && git clone -q {0}/r.git && cat r/file $CURL_CA_BUNDLE && env",
        server.url
    );
    let caller = Caller::new();
    assert!(finish(&mut exec(&caller, &server, &script)).2.contains("certificate"));
    let mut command = exec(&caller, &server, &script);
    command.envs(["CURL_CA_BUNDLE", "GIT_SSL_CAINFO"].map(|name| (name, server.path("both.pem"))));
    let (code, stdout, stderr) =
        finish(command.env("https_proxy", format!("http://me:secret@{}", server.host)));
    assert!(code == 0 && stdout.starts_with("hello\ntwo\n-----BEGIN CERTIFICATE"), "{stdout}{stderr}");
    assert!(!stdout.contains("PRIVATE") && !stdout.contains("secret"), "{stdout}");

    let (code, _, stderr) = finish(command.env("https_proxy", format!("socks5://me:secret@{}", server.host)));
    assert!(code == 125 && stderr.contains("https_proxy") && !stderr.contains("secret"), "{stderr}");
}

#[test]
fn policy_show_prints_the_merged_lists_and_refuses_a_bad_host() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("a.toml"),
        "network = { allow = ['A.test.'], allow_private = ['p.test'] }",
    )
    .unwrap();
    std::fs::write(folder.path().join("b.toml"), "extends = 'a.toml'\nnetwork.allow = ['*.b.test:22']")
        .unwrap();
    let show = |host| {
        finish(
            Command::new(STOCKADE)
                .args(["policy", "show", "b.toml", "--allow-host", host])
                .current_dir(&folder),
        )
    };
    let lists = "[network]\nallow = [\"a.test\", \"*.b.test:22\", \"[::1]\"]\nallow_private = [\"p.test\"]\n";
    assert!(show("::1").1.contains(lists));
    let (code, _, stderr) = show("https://a.test");
    assert!(code == 125 && stderr.contains("no scheme"), "{stderr}");
}

#[test]
fn flags_allow_any_public_host_a_private_one_and_the_registries() {
    let show = |flags: &str| finish(Command::new(STOCKADE).args(["policy", "show"]).args(flags.split(' ')));
    let (_, shown, _) = show("--allow-host * --allow-private-host p.test:81 --allow-registries");
    let table = "[network]\nallow = [\"*\"]\nallow_private = [\"p.test:81\"]\nallow_registries = true\n";
    assert!(shown.contains(table), "{shown}");
    let (code, _, stderr) = show("--allow-private-host *");
    assert!(code == 125 && stderr.starts_with("stockade: --allow-private-host: * stands for"), "{stderr}");
}
