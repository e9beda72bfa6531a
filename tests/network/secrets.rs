//! Secrets and rules, judged by what the server was sent. `tests/guards/snippets/secrets.toml` has the attempts to get a key.

use std::fs;

use stockade::{Cell, Command, ErrorCode, Manifest, Pool, Program, Secret};

use crate::api::Api;
use crate::support::caller::Caller;
use crate::*;

pub const KEY: &str = "sk-test-5f0c2a9e41d7b3860a1c";
const CURL: &str = r#"curl -sS -H "Authorization: Bearer $API_KEY""#;

pub fn policy(api: &Api) -> Policy {
    Policy::default().secret("API_KEY", api.secret())
}

pub fn uses(out: &ExecOutput) -> u64 {
    out.secrets.iter().map(|secret| secret.uses).sum()
}

/// Prints each status.
fn statuses(api: &Api, requests: &[&str]) -> Command {
    let line = |request: &&str| format!("{CURL} -o /dev/null -w '%{{http_code}} ' --path-as-is {request}\n");
    Command::shell(String::from_iter(requests.iter().map(line))).env("U", api.url(""))
}

fn with_rules(api: &Api, rules: &str) -> Policy {
    let text = format!("[[network.rules]]\nhost = 'HOST'\n{rules}").replace("HOST", &api.host);
    text.parse::<Policy>().unwrap().secret("API_KEY", api.secret())
}

fn paths(api: &Api) -> Vec<String> {
    api.requests().iter().map(|request| format!("{} {}", request.method, request.path)).collect()
}

#[tokio::test]
async fn each_result_counts_the_uses_of_each_secret() {
    let (api, other) = (Api::start(KEY), Api::start("another-key"));
    let policy = policy(&api).secret("OTHER", other.secret());
    let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
    let out = sandbox
        .exec(Command::shell(format!("{CURL} $U/a $U/b; curl -s $U/c")).env("U", api.url("")))
        .await
        .unwrap();
    assert_says(&out, "welcome\nwelcome\nno key\n");
    let counts = serde_json::json!([{"name": "API_KEY", "uses": 2}, {"name": "OTHER", "uses": 0}]);
    assert_eq!(serde_json::json!(out)["secrets"], counts);
    let code = format!("import os; os.system({:?})", format!("{CURL} {}", api.url("/")));
    let cell = sandbox.interpreter().run(Cell::new(code)).await.unwrap();
    assert_eq!((&*cell.stdout.text(), cell.secrets[0].uses), ("welcome\n", 1));
}

#[tokio::test]
async fn a_policy_can_name_the_headers() {
    let api = Api::start(KEY);
    let policy = Policy::default().secret("API_KEY", api.secret().header("X-Own-Key"));
    let curl =
        Command::shell(format!(r#"{CURL} $U; curl -s -H "x-own-key: $API_KEY" $U"#)).env("U", api.url(""));
    assert_says(&support::stockade().await.run(&policy, curl).await.unwrap(), "no key\nwelcome\n");
}

#[tokio::test]
async fn a_server_that_cannot_be_verified_gets_no_request() {
    let (stockade, other) = (support::stockade().await, Api::start(KEY));
    let expired = Api::with_certificate(KEY, |params| params.not_after = rcgen::date_time_ymd(2001, 1, 1));
    let misnamed = Api::with_certificate(KEY, |params| {
        params.subject_alt_names = vec![rcgen::SanType::IpAddress([127, 0, 0, 3].into())]
    });
    let (unknown, of_another) = (Api::start(KEY), Api::start(KEY));
    for (api, secret) in [
        (&expired, expired.secret()),
        (&misnamed, misnamed.secret()),
        (&unknown, Secret::from_value(KEY).host(&unknown.host)),
        (&of_another, of_another.secret().ca_file(other.ca_file())),
    ] {
        let curl = Command::shell(format!("{CURL} -k {}", api.url("/")));
        let out = stockade.run(&Policy::default().secret("API_KEY", secret), curl).await.unwrap();
        assert!(out.stdout.text().starts_with("stockade: the certificate of"), "{out:?}");
        assert_eq!((refused(&out), uses(&out), api.requests().len()), (vec![&*api.host], 0, 0));
    }
}

#[tokio::test]
async fn only_the_secrets_hosts_are_decrypted_and_each_sandbox_has_its_own_authority() {
    let (api, other, stockade) = (Api::start(KEY), Api::start(KEY), support::stockade().await);
    let policy = policy(&api).allow_host(&other.host).read(other.ca_file());
    let script = format!(
        "curl -s --cacert {:?} {other}; curl -s {other} || echo $?; sed -n 2,6p $SSL_CERT_FILE >&2",
        other.ca_file(),
        other = other.url("/")
    );
    let run = async || stockade.run(&policy, Command::shell(&script)).await.unwrap();
    let (first, second) = (run().await, run().await);
    assert_says(&first, "no key\n60\n");
    assert_ne!(first.stderr, second.stderr);
}

#[tokio::test]
async fn a_connection_is_kept_but_a_body_ends_the_servers_side() {
    let api = Api::start(KEY);
    let each = "-sS -H \"Authorization: Bearer $API_KEY\" -w '%{num_connects} %{http_code}\n' -o /dev/null";
    let steps =
        ["$U/1", "-I $U/2", "-d a $U/3", "-X POST -H 'Content-Length: 0' $U/4", "$U/unframed", "$U/6"];
    let curl = format!("curl {}", steps.map(|step| format!("{each} {step}")).join(" --next "));
    let out = support::stockade()
        .await
        .run(&policy(&api), Command::shell(curl).env("U", api.url("")))
        .await
        .unwrap();
    assert_says(&out, &format!("1 200\n{}", "0 200\n".repeat(5)));
    let requests = api.requests();
    assert_eq!(Vec::from_iter(requests.iter().map(|request| request.connection)), [0, 0, 0, 1, 1, 2]);
    assert_eq!((&requests[2].body[..], requests[3].header("content-length")), (&b"a"[..], "0"));
}

#[tokio::test]
async fn a_body_arrives_whole_after_an_early_answer_and_a_stale_connection_is_tried_again() {
    let api = Api::start(KEY);
    let code = "import http.client, os, sys
api = http.client.HTTPSConnection('127.0.0.1', 61080); api.set_tunnel(sys.argv[1])
for _ in range(3):
    api.request('POST', '/early', b'a' * 1_000_000); api.getresponse().read()
os.system(sys.argv[2])";
    let curl = format!("{CURL} {} {}", api.url("/"), api.url("/stale"));
    let python = Command::new("/usr/bin/python3").args(["-c", code, &api.host, &curl]);
    let sandbox = support::stockade().await.sandbox(&policy(&api)).await.unwrap();
    // The shell keeps the proxy once the client has exited.
    sandbox.shell().run("true").await.unwrap();
    assert_says(&sandbox.exec(python).await.unwrap(), "welcome\nwelcome\n");
    let sizes =
        || Vec::from_iter(api.requests().iter().filter(|it| it.path == "/early").map(|it| it.body.len()));
    support::until("the bodies have been read", || sizes().len() == 3).await;
    assert_eq!(sizes(), [1_000_000; 3]);
}

#[tokio::test]
async fn an_answer_that_cannot_be_blanked_is_withheld() {
    let api = Api::start(KEY);
    let curl = Command::shell(format!("{CURL} --compressed $U/gzip $U/unframed")).env("U", api.url(""));
    let out = support::stockade().await.run(&policy(&api), curl).await.unwrap();
    assert_says(
        &out,
        "stockade: the server compressed its answer unasked, so it cannot be checked for a secret\nunframed",
    );
    assert_eq!(api.requests()[0].header("accept-encoding"), "identity");
}

#[tokio::test]
async fn rules_let_a_key_read_and_not_delete() {
    let api = Api::start(KEY);
    let rules = "methods = ['get']\npaths = ['/v1/models/*']\n[[network.rules]]\nhost = 'HOST'\nmethods = ['POST']\npaths = ['/v1/*/run']";
    let allowed = ["$U/v1/models/a/b?method=/..", "$U//v1/./x/../%6dodels/%7e", "-d a $U/v1/x/run"];
    let refusals = [
        "-X DELETE $U/v1/models/a",
        "-X get $U/v1/models/a",
        "$U/v1/models/",
        "$U/v1/models/../keys",
        "$U/v1/models/%2e%2e/keys",
        "$U/v1/models/a/..%2f..%2fkeys",
        "$U/v1/models/a/..%252f..%252fkeys",
        "$U/v1/models/..\\;/keys",
        "-d a $U/v1/keys%3f/run",
        "-d a -H 'X-HTTP-Method-Override: DELETE' $U/v1/x/run",
        "-d a -H 'X.HTTP_Method.Override: DELETE' $U/v1/x/run",
        "-d a $U/v1/x/run?_method=DELETE",
        "-d a $U/v1/x/run?+.method%00=DELETE",
        "-d a $U/v1/x/run?%24httpMethod=DELETE",
        "-d a $U/v1/x/run?x-http-method-override=DELETE",
        "-X DELETE http://${U#*//}/v1/models/a",
        "-X DELETE -p http://${U#*//}/v1/models/a",
    ];
    let sandbox = support::stockade().await.sandbox(&with_rules(&api, rules)).await.unwrap();
    assert_says(&sandbox.exec(statuses(&api, &allowed)).await.unwrap(), &"200 ".repeat(allowed.len()));
    let out = sandbox.exec(statuses(&api, &refusals)).await.unwrap();
    assert_says(&out, &"403 ".repeat(refusals.len()));
    assert_eq!(
        (out.denials.iter().map(|denial| denial.count).sum::<u64>(), uses(&out)),
        (refusals.len() as u64, 0)
    );
    assert_eq!(paths(&api), ["GET /v1/models/a/b?method=/..", "GET /v1/models/~", "POST /v1/x/run"]);

    let out = sandbox.exec(Command::shell(format!("{CURL} -X DELETE {}", api.url("/v1/a?b")))).await.unwrap();
    let name = format!("DELETE {}/v1/a", api.host);
    assert!(
        out.stdout.text().starts_with(&format!("stockade: refused the request {name}: no rule")),
        "{out:?}"
    );
    assert_eq!(refused(&out), [name]);
}

#[test]
fn rules_hold_for_a_host_without_a_secret() {
    let (api, folder) = (Api::start(KEY), tempfile::tempdir().unwrap());
    let file = folder.path().join("policy.toml");
    fs::write(
        &file,
        format!(
            "[network]\nallow = ['{}']\n[[network.rules]]\nhost = '127.0.0.2'\nmethods = ['GET']",
            api.host
        ),
    )
    .unwrap();
    let mut exec = Caller::new().command("exec");
    exec.env("SSL_CERT_FILE", api.ca_file()).arg("--policy").arg(&file);
    let out = exec.args(["--", "sh", "-c", "curl -s $0; curl -s -d a $0", &api.url("/")]).output().unwrap();
    assert!(out.stdout.starts_with(b"no key\nstockade: refused the request POST"), "{out:?}");
    assert_eq!(paths(&api), ["GET /"]);
}

#[tokio::test]
async fn a_pooled_sandbox_has_its_own_callers_secrets_and_no_others() {
    let (api, other) = (Api::start(KEY), Api::start("another-key"));
    let stockade = support::builder().pool(Pool::new()).build().await.unwrap();
    let script = format!("{CURL} -k {} {} || true", api.url("/"), other.url("/"));
    for (policy, expected) in [
        (policy(&api).allow_host(&other.host), "welcome\nno key\n"),
        (policy(&other).allow_host(&api.host), "no key\nwelcome\n"),
        (Policy::default().allow_host(&api.host).allow_host(&other.host), "no key\nno key\n"),
    ] {
        stockade.prepare(&self::policy(&api), Command::shell("true")).await.unwrap();
        let hits = stockade.pool_stats().hits;
        assert_says(&stockade.run(&policy, Command::shell(&script)).await.unwrap(), expected);
        assert_eq!(stockade.pool_stats().hits, hits + 1);
    }
    assert!(other.misplaced(KEY).is_empty() && api.misplaced("another-key").is_empty());
}

#[tokio::test]
async fn many_requests_at_once_are_all_answered_and_counted() {
    let api = Api::start(KEY);
    let curl = Command::shell(format!(
        "{CURL} -Z --no-progress-meter --parallel-max 100 --parallel-immediate -d a '{}'",
        api.url("/[1-200]")
    ));
    let out = support::stockade().await.run(&policy(&api), curl).await.unwrap();
    assert_says(&out, &"welcome\n".repeat(200));
    assert_eq!(uses(&out), 200);
}

#[test]
fn the_command_takes_a_secret_from_its_environment_and_never_shows_it() {
    let api = Api::start(KEY);
    let run = |subcommand: &str, args: &[&str]| {
        let mut command = std::process::Command::new(support::caller::STOCKADE);
        if subcommand == "exec" {
            command = Caller::new().command("exec --log-level debug");
        } else {
            command.args(subcommand.split(' '));
        }
        command.env("API_KEY", format!("{KEY}\n")).env("EMPTY", "").env("SSL_CERT_FILE", api.ca_file());
        let out = command.args(args).output().unwrap();
        let said = String::from_utf8([out.stdout, out.stderr].concat()).unwrap();
        assert!(!said.contains(KEY), "{said}");
        (out.status.success(), said)
    };
    let (secret, curl) = (format!("API_KEY@{}", api.host), format!("env; {CURL} {}", api.url("/")));
    let (is_ok, said) = run("exec", &["--secret", &secret, "--", "sh", "-c", &curl]);
    assert!(
        is_ok && said.contains("API_KEY=stockade-secret-API_KEY-placeholder\n") && said.contains("welcome"),
        "{said}"
    );
    let (is_ok, said) = run("policy show", &["--secret", &secret]);
    assert!(is_ok && said.contains("[secrets.API_KEY]\nenv = \"API_KEY\""), "{said}");
    for (args, cause) in [
        (&["--secret", "MISSING@a.test"][..], "the variable MISSING is not set"),
        (
            &["--secret", "ghp_0123456789@a.test"],
            "secrets: a secret's variable is not set. Export it, and give its name",
        ),
        (&["--secret", "EMPTY@a.test"], "its value is empty"),
        (&["--secret", "API_KEY"], "a variable's name and a host"),
        (&["--secret", &format!("API_KEY={KEY}@a.test")], "not the name of a variable"),
        (&["--secret", "API_KEY@*.a.test"], "named in full"),
        (&["--secret", "API_KEY@https://a.test/"], "with no scheme or path"),
        (&["--secret", &secret, "-e", "API_KEY"], "is a secret, and the program would read it"),
    ] {
        let (is_ok, said) = run("exec", &[args, &["--", "echo", "it ran"]].concat());
        assert!(!is_ok && said.contains(cause) && !said.contains("it ran"), "{said}");
    }
}

#[tokio::test]
async fn a_secrets_file_is_read_as_people_save_it_and_a_bad_one_stops_the_run() {
    let (api, folder, stockade) = (Api::start(KEY), support::public_folder(), support::stockade().await);
    let run = async |content: &str, more: &str| {
        fs::write(folder.path().join("key"), content).unwrap();
        let table = format!(
            "secrets.API_KEY = {{ file = 'key', hosts = ['{}'], ca_file = {:?} }}",
            api.host,
            api.ca_file()
        );
        fs::write(folder.path().join("policy.toml"), format!("{table}\n{more}")).unwrap();
        let policy = Policy::load(folder.path().join("policy.toml"))?;
        stockade.run(&policy, Command::shell(format!("{CURL} {}", api.url("/")))).await
    };
    fs::create_dir(folder.path().join("m")).unwrap();
    for (link, target) in [("hop", "m/link"), ("m/link", "../key")] {
        std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
    }
    assert_says(&run(&format!("\u{feff}{KEY} \r\n"), "").await.unwrap(), "welcome\n");
    for (content, more, cause) in [
        (&*format!("{KEY}\n{KEY}"), "", "a line break"),
        (&format!("API_KEY={KEY}"), "", "starts with its name"),
        (&KEY.repeat(400), "", "over 8 KiB"),
        (KEY, "filesystem.read = ['.']", "a guest could read"),
        (KEY, "secrets.B = { file = '/usr/bin/env', hosts = ['a.test'] }", "a guest could read"),
        (KEY, &format!("filesystem.write = [{:?}]", api.folder()), "a guest could change"),
        (
            KEY,
            "filesystem.write = ['m']\nsecrets.B = { file = 'hop', hosts = ['a.test'] }",
            "that guests can write",
        ),
        (KEY, "env.A = 'a'\nsecrets.B = { env = 'A', hosts = ['a.test'] }", "set too"),
        (KEY, "env.API_KEY = 'a'", "set too"),
        (KEY, "secrets.B = { file = 'missing', hosts = ['a.test'] }", "missing"),
        (KEY, "secrets.B = { file = '.', hosts = ['a.test'] }", "not a regular file"),
        (KEY, "secrets.B = { file = 'key', hosts = ['a.test'], ca_file = 'key' }", "has no certificate"),
        (KEY, "secrets.B = { file = 'key', env = 'A', hosts = ['a.test'] }", "not both"),
        (KEY, "secrets.B = { file = 'key' }", "needs a host"),
        (KEY, "secrets.B = { file = 'key', hosts = ['a.test'], headers = ['Host'] }", "cannot carry"),
        (KEY, &format!("secrets.B = {{ env = '{KEY}', hosts = ['a.test'] }}"), "and not its value"),
        (KEY, &format!("secrets.B = {{ value = '{KEY}', hosts = ['a.test'] }}"), "value"),
        (KEY, &format!("secrets.B = '{KEY}'"), "takes a table"),
        (KEY, &format!("secrets.B = {{ env = {KEY} }}"), "line 2"),
        (KEY, "network.rules = [{ host = 'a.test' }]", "a.test is not"),
        (KEY, "network.rules = [{ host = '127.0.0.2', methods = [] }]", "leave the key out"),
        (KEY, "network.rules = [{ host = '127.0.0.2', paths = ['/a*'] }]", "whole segment"),
    ] {
        let error = run(content, more).await.unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(
            error.code() == ErrorCode::InvalidPolicy && text.contains(cause) && !text.contains(KEY),
            "{more}: {text}"
        );
    }
    assert_eq!(api.requests().len(), 1);
}

#[tokio::test]
async fn a_secrets_file_is_not_copied_into_the_sandbox() {
    let (folder, stockade) = (support::public_folder(), support::stockade().await);
    fs::write(folder.path().join("key"), KEY)
        .and(fs::write(folder.path().join("main.sh"), "cat key"))
        .unwrap();
    let policy =
        Policy::default().secret("API_KEY", Secret::from_file(folder.path().join("key")).host("a.test"));
    let seeded =
        stockade.sandbox(&policy).await.unwrap().seed(&Manifest::new().copy(folder.path(), ".")).await;
    let run = stockade.run(&policy, Program::load(folder.path()).unwrap()).await;
    for error in [seeded.unwrap_err(), run.unwrap_err()] {
        assert!(error.to_string().contains("the guest would read the secret API_KEY"), "{error}");
    }
}

#[tokio::test]
async fn a_value_is_used_and_blanked_without_the_white_space_around_it() {
    let api = Api::start(KEY);
    let secret = Secret::from_value(format!("{KEY} \n")).host(&api.host).ca_file(api.ca_file());
    let curl = Command::shell(format!("{CURL} $U $U/echo")).env("U", api.url(""));
    let out =
        support::stockade().await.run(&Policy::default().secret("API_KEY", secret), curl).await.unwrap();
    assert!(
        out.stdout.text().starts_with("welcome\nGET /echo") && !out.stdout.text().contains(KEY),
        "{out:?}"
    );
}

#[tokio::test]
async fn the_files_and_the_policy_hold_no_secret_and_a_fork_can_use_it() {
    let api = Api::start(KEY);
    let policy = policy(&api);
    assert!(!format!("{policy} {policy:?} {}", serde_json::json!(policy)).contains(KEY));
    let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
    sandbox.exec(Command::shell(format!("env > env; {CURL} -i {} > echo", api.url("/echo")))).await.unwrap();
    assert!(!format!("{sandbox:?}").contains(KEY));
    let script = format!("grep -rls {} /workspace /home /run /tmp; {CURL} {}", &KEY[3..], api.url("/"));
    assert_says(&sandbox.fork().await.unwrap().exec(Command::shell(script)).await.unwrap(), "welcome\n");
}
