//! Keys, listeners, and configs that are refused.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::client::{Answer, sh};
use crate::harness::{self, BINARY, Server, hash_of, key_of};
use crate::support::process::Sleeper;
use crate::support::wait_until;
use crate::{both, prepared, start, tenant};

#[test]
fn with_no_config_the_key_is_new_at_each_start_or_is_the_given_one() {
    let mut servers = [Server::new(), prepared(), prepared()];
    servers[0].launch(harness::serve());
    servers[1].launch(servers[1].serve());
    let keys = [0, 1].map(|index| servers[index].said("the API key is ").unwrap());
    let job = json!({"language": "python", "code": "print(6 * 7)"});
    assert_eq!(servers[0].with_key(&keys[0]).run(job).stdout(), "42\n");
    servers[1].with_key(&keys[0]).run(sh("true")).is(401);
    servers[1].stranger().run(sh("true")).is(401);

    let [.., mut given] = servers;
    let serve = |server: &Server, key| {
        let mut serve = server.serve();
        serve.env("STOCKADE_API_KEY", key);
        serve
    };
    assert!(given.try_launch(serve(&given, "")).is_err() && given.log().contains("STOCKADE_API_KEY"));
    given.launch(serve(&given, "my-own-key"));
    given.with_key("my-own-key").run(sh("true")).stdout();
    assert!(!given.log().contains("key"), "{}", given.log());
}

#[test]
fn keygen_prints_a_key_and_the_line_for_the_config() {
    let keygen = |args: &[&str]| Command::new(BINARY).arg("keygen").args(args).output().unwrap().stdout;
    let json: Value = serde_json::from_slice(&keygen(&["--json"])).unwrap();
    assert_eq!(json["key_sha256"], hash_of(json["key"].as_str().unwrap()));
    let text = String::from_utf8(keygen(&[])).unwrap();
    let key = text.split('"').nth(1).unwrap();
    assert!(json["key"] != key && key.len() > 64);
    // As a Windows editor saves it.
    let server = start(&format!("\u{feff}[tenants.acme]\r\n{}\r\n", text.lines().last().unwrap()));
    server.with_key(key).run(sh("true")).stdout();
}

#[test]
fn a_unix_socket_serves_and_is_taken_over_only_when_it_is_stale() {
    let (mut server, mut rival) = (prepared(), prepared());
    let socket = server.path("socket");
    let serve = |server: &Server| {
        let mut serve = server.serve();
        serve.args(["--listen", &format!("unix:{}", socket.display())]);
        serve
    };
    server.configure(&both(""));
    for _ in 0..2 {
        server.launch(serve(&server));
        assert!(rival.try_launch(serve(&rival)).is_err() && rival.log().contains("cannot listen"));
        let (mut stream, job, key) =
            (UnixStream::connect(&socket).unwrap(), sh("echo hi").to_string(), key_of("acme"));
        let head =
            format!("POST /v1/run HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {}", job.len());
        write!(stream, "{head}\r\n\r\n{job}").unwrap();
        assert_eq!(Answer::read(stream).stdout(), "hi\n");
        server.signal(Signal::KILL);
        server.wait();
    }
}

const TLS: &str = "[tls]\ncertificate = 'chain.pem'\nkey = 'key.pem'\n";

fn certify(server: &Server) {
    let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test \
                 -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out chain.pem";
    let made = Command::new("openssl").args(words.split(' ')).current_dir(server.path("")).output().unwrap();
    assert!(made.status.success(), "{made:?}");
}

/// curl, to run `job` for a tenant, trusting only the certificate in the file `trusted`.
fn curl(server: &Server, tenant: &str, trusted: &str, job: Value) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-q", "-s", "--noproxy", "*", "--oauth2-bearer", &key_of(tenant), "--cacert"]);
    curl.arg(server.path(trusted)).args(["-d", &job.to_string()]).arg(format!("{}/v1/run", server.url));
    curl
}

fn serves(server: &Server, tenant: &str, trusted: &str) -> bool {
    let out = curl(server, tenant, trusted, sh("echo hi")).output().unwrap();
    serde_json::from_slice::<Value>(&out.stdout).is_ok_and(|result| result["stdout"] == "hi\n")
}

#[test]
fn tls_serves_and_sighup_replaces_the_certificate() {
    let server = prepared();
    certify(&server);
    let server = server.started(&(TLS.to_owned() + &both("")));
    let works = || serves(&server, "acme", "chain.pem");
    assert!(server.url.starts_with("https://") && works());
    assert!(Answer::try_read(server.stranger().open("GET", "/healthz", "")).is_none());
    certify(&server);
    assert!(!works());
    server.signal(Signal::HUP);
    wait_until("the new certificate is served", works);

    let sleeper = Sleeper::new();
    let mut client = curl(&server, "acme", "chain.pem", sh(&sleeper)).spawn().unwrap();
    wait_until("the command runs", || sleeper.count() == 1);
    client.kill().and(client.wait()).unwrap();
    wait_until("the disconnect cancels it", || sleeper.count() == 0);
}

#[test]
fn a_bad_certificate_on_reload_leaves_the_old_one_and_holds_up_no_key() {
    let mut server = prepared();
    let read =
        |server: &Server| ["chain.pem", "key.pem"].map(|name| std::fs::read(server.path(name)).unwrap());
    certify(&server);
    let [_, other_key] = read(&server);
    certify(&server);
    let [chain, key] = read(&server);
    server.write("old.pem", &chain);
    let mut server = server.started(&(TLS.to_owned() + &tenant("acme", "")));
    let faults = [("bolt", &chain[..100], &key[..]), ("core", &chain, &[]), ("dune", &chain, &other_key)];
    for (name, chain, key) in faults {
        server.write("chain.pem", chain).write("key.pem", key);
        let said = server.reload(&(TLS.to_owned() + &tenant(name, "")));
        assert!(said.contains("the old certificate stays") && said.contains("reloaded the keys"), "{said}");
        assert!(serves(&server, name, "old.pem") && !serves(&server, "acme", "old.pem"));
    }
}

#[test]
fn a_faulty_config_is_refused_with_its_place_and_never_shows_a_key() {
    let acme = |terms| tenant("acme", terms);
    for (config, words) in [
        ("lissten = 'x'".into(), "line 1, lissten"),
        ("\n[host".into(), "line 2"),
        (acme("max_concurrent = 0"), "line 4, tenants.acme.max_concurrent"),
        (acme("max_sandboxes = -1"), "tenants.acme.max_sandboxes"),
        (acme("max_memory = 512"), "tenants.acme.max_memory"),
        (acme("max_memory = '64MiB'"), "max_memory is less than one command"),
        (acme("idle_timeout = 'soon'"), "tenants.acme.idle_timeout"),
        (acme("key = 'SECRET'"), "tenants.acme.key"),
        ("[tenants.acme]\nkey_sha256 = ['SECRET']".into(), "not the key"),
        ("[tenants.acme]\nkey_sha256 = 'SECRET'".into(), "tenants.acme.key_sha256"),
        (format!("[tenants.acme]\nkey_sha256 = ['{}']", hash_of("")), "empty key"),
        ("[tenants.'../up']".into(), "name is 1 to 64"),
        (acme("") + &acme("").replace("acme]", "bolt]"), "has one of its keys too"),
        (both("keyless = true"), "only one tenant"),
        (harness::tenant("acme", "policies = []"), "policies is empty"),
        (harness::tenant("acme", "policies = ['absent.toml']"), "tenants.acme.policies"),
        ("user = 'no-such-user'".into(), "no such user"),
        ("user = 'root'".into(), "user = \"root\""),
        ("state_dir = 'patient.toml'".into(), "cannot keep state"),
        ("[tls]\ncertificate = 'patient.toml'\nkey = 'patient.toml'".into(), "has no certificate"),
    ] {
        let mut server = prepared();
        let serve = server.serve();
        assert!(
            server.configure(&config).try_launch(serve).is_err_and(|status| !status.success()),
            "{config}"
        );
        assert!(server.log().contains(words) && !server.log().contains("SECRET"), "{}", server.log());
    }
}

#[test]
fn the_largest_values_in_a_config_overflow_nothing() {
    let (size, count) = ("1024TiB", u32::MAX);
    let server = start(&format!(
        "[host]\nmax_memory = '{size}'\nqueue_timeout = 'unlimited'\ndrain_timeout = 'unlimited'\n\
         [http]\nmax_body = '{size}'\nmax_file = '{size}'\nclient_timeout = 'unlimited'\nmax_connections = {}\n{}",
        i64::MAX,
        both(&format!("max_concurrent = {count}\nmax_queued = {count}\nidle_timeout = 'unlimited'")),
    ));
    let acme = server.client("acme");
    acme.exec(&acme.sandbox(json!({})), sh("true")).stdout();
}
