//! E2B's routes on the wire: who may call them, and what they do with bad bytes. `tests/clients` has its SDKs.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::client::{Answer, Client, sh};
use crate::harness::{self, Server, hash_of, key_of};
use crate::ports::ORIGIN;
use crate::support::process::Sleeper;
use crate::support::{is_root, skip, wait_until};
use crate::test_images::Image;
use crate::test_images::registry::{Auth, Registry};
use crate::{POLICY, both, prepared, start, tenant};

const ENVD: u16 = 49983;
const INTERPRETER: u16 = 49999;
const STREAM: &str = "Content-Type: application/connect+json";
const CONTROL_ROUTES: [(&str, &str); 6] = [
    ("GET", "/sandboxes/ID"),
    ("POST", "/sandboxes/ID/connect"),
    ("POST", "/v2/sandboxes/ID/connect"),
    ("POST", "/sandboxes/ID/timeout"),
    ("POST", "/sandboxes/ID/pause"),
    ("DELETE", "/sandboxes/ID"),
];
const PROCESS_CALLS: &str = "Start Connect List Update SendInput StreamInput SendSignal CloseStdin";
const FILE_CALLS: &str =
    "Stat MakeDir Move ListDir Remove WatchDir CreateWatcher GetWatcherEvents RemoveWatcher";

/// What creation answered.
struct Made {
    id: String,
    token: String,
    traffic_token: String,
}

impl Server {
    fn e2b(&self, tenant: &str) -> Client {
        self.stranger().header(&format!("X-API-Key: {}", key_of(tenant)))
    }

    /// With no credential.
    fn port_of(&self, sandbox: &Made, port: u16) -> Client {
        self.stranger().header(&format!("E2b-Sandbox-Id: {}\r\nE2b-Sandbox-Port: {port}", sandbox.id))
    }

    fn envd(&self, sandbox: &Made) -> Client {
        self.port_of(sandbox, ENVD).header(&format!("X-Access-Token: {}", sandbox.token))
    }
}

#[track_caller]
fn make(client: &Client, fields: Value) -> Made {
    let made = client.post("/v2/sandboxes", fields).json(201);
    let [id, token, traffic_token] = ["sandboxID", "envdAccessToken", "trafficAccessToken"]
        .map(|name| made[name].as_str().unwrap().into());
    Made { id, token, traffic_token }
}

fn envelope(message: &Value) -> Vec<u8> {
    let text = message.to_string();
    [&[0][..], &u32::try_from(text.len()).unwrap().to_be_bytes(), text.as_bytes()].concat()
}

/// A stream's messages, and then its trailer.
#[track_caller]
fn frames(answer: &Answer) -> Vec<Value> {
    let (mut rest, mut all) = (&answer.is(200).body[..], Vec::new());
    while let Some(([flags, length @ ..], after)) = rest.split_first_chunk::<5>() {
        let (message, after) = after.split_at(u32::from_be_bytes(*length) as usize);
        assert_eq!(*flags, if after.is_empty() { 2 } else { 0 });
        all.push(serde_json::from_slice(message).unwrap());
        rest = after;
    }
    all
}

fn start_request(line: &str) -> Vec<u8> {
    envelope(&json!({"process": {"cmd": "sh", "args": ["-c", line]}, "stdin": false}))
}

/// A command's output, or the code of the stream's error.
#[track_caller]
fn run(envd: &Client, line: &str) -> Result<String, String> {
    let frames = frames(&envd.header(STREAM).send("POST", "/process.Process/Start", start_request(line)));
    let output = frames.iter().filter_map(|frame| frame["event"]["data"]["stdout"].as_str());
    match frames.last().unwrap()["error"]["code"].as_str() {
        Some(code) => Err(code.into()),
        None => {
            Ok(String::from_utf8(output.flat_map(|it| BASE64_STANDARD.decode(it).unwrap()).collect())
                .unwrap())
        }
    }
}

/// Each with its port, and whether the traffic token is enough for it.
fn sandbox_routes() -> Vec<(u16, &'static str, String, bool)> {
    let calls = |service, names: &'static str| names.split(' ').map(move |name| format!("/{service}/{name}"));
    let calls = calls("process.Process", PROCESS_CALLS).chain(calls("filesystem.Filesystem", FILE_CALLS));
    let others = [
        (ENVD, "GET", "/health", false),
        (ENVD, "GET", "/files?path=secret", false),
        (ENVD, "POST", "/files?path=secret", false),
        (ENVD, "GET", "/contexts", false),
        (INTERPRETER, "POST", "/execute", false),
        (INTERPRETER, "GET", "/contexts", true),
        (INTERPRETER, "POST", "/contexts", true),
        (INTERPRETER, "DELETE", "/contexts/default", true),
        (INTERPRETER, "POST", "/contexts/default/restart", true),
        (8000, "GET", "/", true),
        (8000, "GET", "/files?signature=v1_", true),
    ];
    let others = others.map(|(port, method, path, is_traffic)| (port, method, path.into(), is_traffic));
    calls.map(|path| (ENVD, "POST", path, false)).chain(others).collect()
}

fn signed(token: &str, path: &str, operation: &str) -> String {
    let hash = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(format!("{path}:{operation}::{token}")));
    format!("/files?path={path}&signature=v1_{}", hash.replace('+', "%2B"))
}

#[test]
fn no_e2b_route_works_without_the_tenants_key_or_the_sandboxs_token() {
    let server = start(&(ORIGIN.to_owned() + &both("")));
    let (acme, bolt) = (server.e2b("acme"), server.e2b("bolt"));
    let [ours, sibling, theirs] = [&acme, &acme, &bolt].map(|client| make(client, json!({})));
    run(&server.envd(&ours), "echo kept > secret").unwrap();

    for stranger in [server.stranger(), server.e2b("nobody"), server.with_key(&ours.token)] {
        for client in [stranger.clone(), stranger.host("api.localhost")] {
            for (method, path) in
                CONTROL_ROUTES.into_iter().chain([("POST", "/v2/sandboxes"), ("GET", "/v2/sandboxes")])
            {
                assert_eq!(client.send(method, &path.replace("ID", &ours.id), "").json(401)["code"], 401);
            }
        }
    }
    for (method, path) in CONTROL_ROUTES {
        let [foreign, unknown] = [&ours.id, &"0".repeat(32)]
            .map(|id| bolt.send(method, &path.replace("ID", id), r#"{"timeout": 1}"#).json(404));
        assert_eq!(foreign, unknown);
    }
    assert_eq!(bolt.get("/v2/sandboxes").json(200).as_array().unwrap().len(), 1);

    let spliced = format!("{}{}", &ours.token[..36], &theirs.token[36..]);
    let wrong = [
        "",
        &sibling.token,
        &theirs.token,
        &theirs.traffic_token,
        &ours.token[..36],
        &spliced,
        &key_of("acme"),
    ];
    for (port, method, path, takes_traffic_token) in sandbox_routes() {
        let mut credentials =
            vec![format!("X-API-Key: {}", key_of("acme")), format!("X-Access-Token: {}", ours.traffic_token)];
        credentials.extend(
            wrong.map(|token| format!("X-Access-Token: {token}\r\nE2B-Traffic-Access-Token: {token}")),
        );
        credentials.extend(
            (!takes_traffic_token).then(|| format!("E2B-Traffic-Access-Token: {}", ours.traffic_token)),
        );
        // Beneath the domain, the headers that name another sandbox mean nothing.
        let by_host = server.port_of(&theirs, port).host(&format!("{port}-{}.localhost", ours.id));
        for client in [server.port_of(&ours, port), by_host] {
            for credential in &credentials {
                assert_eq!(
                    client.header(credential).send(method, &path, "").status,
                    401,
                    "{path} {credential}"
                );
            }
        }
    }
    assert_eq!(run(&server.port_of(&ours, ENVD), "true"), Err("unauthenticated".into()));
    assert_eq!(run(&server.envd(&ours), "cat secret").unwrap(), "kept\n");
    let at_api = server.client("acme").host("api.localhost");
    assert_eq!([at_api.get("/v1/sandboxes").status, at_api.get("/playground").status], [501, 501]);
}

#[test]
fn a_signature_allows_one_operation_on_one_path_of_one_sandbox() {
    let server = start(&(ORIGIN.to_owned() + &both("")));
    let [ours, theirs] = ["acme", "bolt"].map(|tenant| make(&server.e2b(tenant), json!({})));
    run(&server.envd(&ours), "echo a > a; echo b > b").unwrap();
    let (at_ours, read) =
        (server.stranger().host(&format!("{ENVD}-{}.localhost", ours.id)), signed(&ours.token, "a", "read"));
    assert_eq!(at_ours.get(&read).is(200).text(), "a\n");
    at_ours.send("POST", &read, "changed").is(401);
    let changed = [
        read.replace("path=a", "path=b"),
        format!("{read}&username=root"),
        format!("{read}&signature_expiration=9999999999"),
    ];
    for path in changed
        .into_iter()
        .chain([signed(&theirs.token, "a", "read"), signed(&ours.traffic_token, "a", "read")])
    {
        at_ours.get(&path).is(401);
    }
    at_ours.post(&read.replace("/files", "/process.Process/List"), json!({})).is(401);
    at_ours.send("POST", &signed(&ours.token, "b", "write"), "new").is(200);
    assert_eq!(run(&server.envd(&ours), "cat a b").unwrap(), "a\nnew");
}

#[test]
fn a_token_ends_with_its_key_and_its_commands_count_against_the_tenant() {
    let with_key = |key| tenant("acme", &format!("max_sandboxes = 1\nkeys.second = '{}'", hash_of(key)));
    let mut server = start(&with_key("old"));
    let sandbox = make(&server.stranger().header("X-API-Key: old"), json!({"metadata": {"task": "7"}}));
    server.e2b("acme").post("/v2/sandboxes", json!({})).is(429);
    run(&server.envd(&sandbox), "exit 3").unwrap();
    let line = &server.audit(1)[0];
    let fields = ["tenant", "key", "sandbox", "exit_code", "labels"].map(|name| &line[name]);
    assert_eq!(json!(fields), json!(["acme", "second", sandbox.id, 3, {"task": "7"}]));

    server.reload(&with_key("new"));
    server.envd(&sandbox).get("/health").is(401);
    let again =
        server.e2b("acme").post(&format!("/v2/sandboxes/{}/connect", sandbox.id), json!({})).json(200);
    let sandbox = Made { token: again["envdAccessToken"].as_str().unwrap().into(), ..sandbox };
    server.envd(&sandbox).get("/health").is(204);
}

#[test]
fn a_port_is_reached_with_the_token_which_its_server_never_sees() {
    let server = start(&(ORIGIN.to_owned() + &both("")));
    let (acme, sandbox) = (server.client("acme"), make(&server.e2b("acme"), json!({})));
    assert_eq!(
        server.e2b("acme").get(&format!("/sandboxes/{}", sandbox.id)).json(200)["domain"],
        "localhost:7878"
    );
    let program = json!({"language": "python", "code": include_str!("guest_server.py")});
    let process = acme.process(&format!("/v1/sandboxes/{}", sandbox.id), program);
    acme.get(&format!("{process}/output?wait=10m")).is(200);
    let credentials = format!(
        "E2B-Traffic-Access-Token: {}\r\nX-Access-Token: {}\r\nX-API-Key: {2}\r\nAuthorization: Bearer {2}",
        sandbox.traffic_token,
        sandbox.token,
        key_of("acme")
    );
    let by_host = server.stranger().host(&format!("8000-{}.localhost:7878", sandbox.id));
    for (client, is_on_the_apis_origin) in [(server.port_of(&sandbox, 8000), true), (by_host.clone(), false)]
    {
        let answer = client.header(&credentials).get("/v1/usage?a=%20");
        assert_eq!(answer.json(200)["path"], "/v1/usage?a=%20");
        assert!(![&sandbox.token[..36], &key_of("acme")].iter().any(|it| answer.text().contains(it)));
        assert_eq!(answer.header("content-security-policy").is_some(), is_on_the_apis_origin);
    }
    let with_token = format!("E2B-Traffic-Access-Token: {}", sandbox.traffic_token);
    let seen = by_host.header(&with_token).header("X-Access-Token: the app's own").get("/").json(200);
    assert_eq!(seen["headers"]["x-access-token"], "the app's own");
    let other = make(&server.e2b("acme"), json!({}));
    let native = acme.header(&format!("X-API-Key: {}\r\nX-Access-Token: {}", key_of("acme"), other.token));
    let seen = native.get(&format!("/v1/sandboxes/{}/ports/8000/", sandbox.id)).json(200);
    assert_eq!(json!([seen["headers"]["x-api-key"], seen["headers"]["x-access-token"]]), json!([null, null]));

    let by_header = server.port_of(&sandbox, 8000).header(&with_token);
    let caching = "Cache-Control: public\r\nEdge-Control: max-age=9\r\nSome-CDN-Cache-Control: public";
    let said = format!("HTTP/1.1 307 Go\r\nLocation: /\\host\r\n{caching}\r\nContent-Length: 0\r\n\r\n");
    let answer = by_header.send("POST", "/", said);
    let headers = ["location", "edge-control", "some-cdn-cache-control", "cache-control"];
    assert_eq!(headers.map(|name| answer.is(307).header(name)), [None, None, None, Some("no-store")]);
    assert_eq!(by_header.get("/playground/app.js").is(200).header("stockade-port"), None);
    for answer in [server.envd(&sandbox).get("/health"), server.e2b("acme").get("/v2/sandboxes")] {
        assert_eq!(answer.header("cache-control"), Some("no-store"));
    }
    server.port_of(&sandbox, 9).header(&with_token).get("/").is(502);
}

#[test]
fn a_restart_keeps_tokens_deadlines_and_pauses() {
    let mut server = start(&format!("[host]\ndrain_timeout = '1s'\n{}", both("")));
    let [running, paused] = [(); 2].map(|()| make(&server.e2b("acme"), json!({"timeout": 3000})));
    for sandbox in [&running, &paused] {
        run(&server.envd(sandbox), "echo kept > file").unwrap();
    }
    let path = |sandbox: &Made, rest| format!("/sandboxes/{}{rest}", sandbox.id);
    server.e2b("acme").post(&path(&running, "/timeout"), json!({"timeout": 2000})).is(204);
    server.e2b("acme").post(&path(&paused, "/pause"), json!({})).is(204);
    let states = |server: &Server| {
        let all = server.e2b("acme").get("/v2/sandboxes").json(200);
        [1, 0].map(|index| (all[index]["state"].clone(), all[index]["endAt"].clone()))
    };
    let before = states(&server);
    assert_eq!([&before[0].0, &before[1].0], ["running", "paused"]);
    let sleeper = Sleeper::new();
    let request = start_request(&sleeper.to_string());
    let cut_off = server.envd(&running).header(STREAM).open("POST", "/process.Process/Start", request);
    wait_until("the command runs", || sleeper.count() == 1);
    server.restart();

    let error = frames(&Answer::read(cut_off)).pop().unwrap()["error"].take();
    assert!(error["message"].as_str().unwrap().contains("shutting down"), "{error}");
    assert_eq!(states(&server), before);
    assert_eq!(run(&server.envd(&running), "cat /home/user/file; id -un").unwrap(), "kept\nuser\n");
    server.envd(&paused).get("/health").is(502);
    assert_eq!(states(&server), before);
    server.e2b("acme").post(&path(&paused, "/connect"), json!({})).is(201);
    assert_eq!(run(&server.envd(&paused), "cat file").unwrap(), "kept\n");
}

#[test]
fn a_deadline_takes_the_place_of_the_idle_timeout_and_a_pause_has_its_retention() {
    let server = start(&tenant("acme", "idle_timeout = '1s'\npaused_retention = '1s'"));
    let (acme, e2b) = (server.client("acme"), server.e2b("acme"));
    let lasting = make(&e2b, json!({}));
    let (idle, paused) = (acme.sandbox(json!({})), make(&e2b, json!({"timeout": 0, "autoPause": true})));
    wait_until("the idle one stops", || acme.get(&idle).status == 404);
    wait_until("the paused one is deleted", || e2b.get(&format!("/sandboxes/{}", paused.id)).status == 404);
    server.envd(&lasting).get("/health").is(204);
}

#[test]
fn a_pause_that_fails_loses_nothing_until_it_has_failed_at_three_deadlines() {
    let server = start(&tenant("acme", "idle_timeout = '2s'"));
    let e2b = server.e2b("acme");
    let [mended, stuck] = [(); 2].map(|()| make(&e2b, json!({"autoPause": true})));
    let path = |sandbox: &Made, rest| format!("/sandboxes/{}{rest}", sandbox.id);
    for sandbox in [&mended, &stuck] {
        run(&server.envd(sandbox), "echo kept > file; mkdir -p $(printf 'd/%.0s' $(seq 140))").unwrap();
        assert!(e2b.post(&path(sandbox, "/pause"), json!({})).status >= 400);
    }
    e2b.post(&path(&mended, "/timeout"), json!({"timeout": 0})).is(204);
    wait_until("the pause fails", || server.said("cannot pause a sandbox at its deadline").is_some());
    run(&server.envd(&mended), "rm -r d").unwrap();
    wait_until("it is paused", || e2b.get(&path(&mended, "")).json(200)["state"] == "paused");
    e2b.post(&path(&mended, "/connect"), json!({})).is(201);
    assert_eq!(run(&server.envd(&mended), "cat file").unwrap(), "kept\n");
    e2b.post(&path(&stuck, "/timeout"), json!({"timeout": 0})).is(204);
    wait_until("it is deleted", || e2b.get(&path(&stuck, "")).status == 404);
}

#[test]
fn pauses_resumes_and_writes_at_once_lose_no_acknowledged_write() {
    let server = start(&tenant("acme", "max_queued = 16"));
    let (e2b, sandbox) = (server.e2b("acme"), make(&server.e2b("acme"), json!({})));
    let (envd, post) =
        (server.envd(&sandbox), |verb| e2b.post(&format!("/sandboxes/{}/{verb}", sandbox.id), json!({})));
    let written = std::thread::scope(|scope| {
        let switch = || {
            for _ in 0..8 {
                for (verb, expected) in [("pause", [204, 409, 503]), ("connect", [200, 201, 503])] {
                    let answer = post(verb);
                    assert!(expected.contains(&answer.status), "{verb}: {}", answer.text());
                }
            }
        };
        let switchers = [(); 2].map(|()| scope.spawn(switch));
        let names = (0..).take_while(|_| !switchers.iter().all(|thread| thread.is_finished()));
        let is_written = |name: &u32| {
            let answer = envd.send("POST", &format!("/files?path=written/{name}"), "x");
            assert!([200, 429, 502, 503].contains(&answer.status), "{}", answer.text());
            answer.status == 200
        };
        Vec::from_iter(names.filter(is_written))
    });
    assert!(post("connect").status < 300);
    let found = run(&envd, "ls written").unwrap();
    assert!(
        written.iter().all(|name| found.lines().any(|line| line == name.to_string())),
        "{written:?} {found}"
    );
    e2b.delete(&format!("/sandboxes/{}", sandbox.id)).is(204);
    assert_eq!(server.client("acme").list("sandboxes"), [""; 0]);
}

#[test]
fn needs_root_a_template_names_an_allowed_image_and_root_takes_its_policys_leave() {
    if !is_root() {
        return skip("a second user needs root");
    }
    let (Some(registry), Some(image)) = (Registry::start(Auth::None), Image::from_busybox()) else { return };
    let (plain, with_workdir) = (image.build(), crate::images::app("one").unwrap());
    let [plain, app] = [(&plain, "team/plain"), (&with_workdir, "team/app")]
        .map(|(layout, name)| registry.push(&layout.reference(), &format!("{name}:latest")));
    let mut server = prepared();
    server.write("rooted.toml", format!("{POLICY}[image]\nallow_root = true\n"));
    let images = format!("images = ['{}/team/*']", registry.address);
    let rooted = harness::tenant("bolt", &format!("policies = ['rooted.toml']\n{images}"));
    let server = server.started(&(tenant("acme", &images) + &rooted + &tenant("core", "")));
    server.e2b("core").post("/v2/sandboxes", json!({"templateID": app})).is(404);

    let envd = |tenant, image| server.envd(&make(&server.e2b(tenant), json!({"templateID": image})));
    assert_eq!(run(&envd("acme", &plain), "pwd").unwrap(), "/home/user\n");
    let (closed, open) = (envd("acme", &app), envd("bolt", &app));
    let as_root = format!("Authorization: Basic {}", BASE64_STANDARD.encode("root:"));
    assert_eq!(run(&closed, "pwd; id -un").unwrap(), "/srv/app\napp\n");
    assert_eq!(run(&closed.header(&as_root), "true"), Err("permission_denied".into()));
    closed.send("POST", "/files?path=/etc/new&username=root", "").is(403);
    assert_eq!(run(&open.header(&as_root), "id -un").unwrap(), "root\n");
    open.send("POST", "/files?path=/etc/new", "").is(403);
    open.send("POST", "/files?path=/etc/new&username=root", "").is(200);
    assert_eq!(
        open.post("/filesystem.Filesystem/Stat", json!({"path": "/etc/new"})).json(200)["entry"]["owner"],
        "root"
    );
}

#[test]
fn watches_and_inflated_uploads_have_limits() {
    let server = start(&format!("[http]\nmax_file = '1MiB'\n{}", both("")));
    let envd = server.envd(&make(&server.e2b("acme"), json!({})));
    let watch = || envd.post("/filesystem.Filesystem/CreateWatcher", json!({"path": "."}));
    let watchers = Vec::from_iter((0..16).map(|_| watch().json(200)));
    assert_eq!(watch().json(429)["code"], "resource_exhausted");
    envd.post("/filesystem.Filesystem/RemoveWatcher", watchers[0].clone()).is(200);
    watch().is(200);

    let upload = |bytes: &[u8]| envd.header("Content-Encoding: gzip").send("POST", "/files?path=file", bytes);
    upload(&gzip(&[0; 2 << 20])).is(413);
    let whole = gzip(b"whole");
    upload(&whole[..whole.len() - 1]).is(400);
    envd.get("/files?path=file").is(404);

    let server = start(&tenant("acme", "max_memory = '128MiB'\nmax_stream_bytes_per_second = '1GiB'"));
    let envd = server.envd(&make(&server.e2b("acme"), json!({})));
    let members = gzip(&[0; 1 << 20]).repeat(129);
    envd.header("Content-Encoding: gzip").send("POST", "/files?path=file", members).is(413);
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// No seed's command can do harm, whatever a change makes of it.
#[test]
fn damaged_frames_and_forms_get_a_clients_error_and_harm_nothing() {
    let server = start(&both("max_requests_per_second = 100000"));
    let sandbox = make(&server.e2b("acme"), json!({}));
    let envd = server.envd(&sandbox);
    let form =
        b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\ntext\r\n--b--\r\n"
            .to_vec();
    let input = [json!({"start": {"process": {"pid": 9}}}), json!({"data": {"input": {"stdin": "YQ=="}}})];
    let multipart = "Content-Type: multipart/form-data; boundary=b";
    let seeds = [
        ("/process.Process/Start", STREAM.to_owned(), start_request(":")),
        ("/process.Process/Connect", STREAM.into(), envelope(&json!({"process": {"pid": 9}}))),
        ("/process.Process/StreamInput", STREAM.into(), input.iter().flat_map(envelope).collect()),
        (
            "/filesystem.Filesystem/ListDir",
            "A: b".into(),
            json!({"path": "/tmp", "depth": 2}).to_string().into(),
        ),
        ("/files", multipart.into(), form.clone()),
        ("/files", format!("{multipart}\r\nContent-Encoding: gzip"), gzip(&form)),
    ];
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for (path, header, mut body) in seeds.iter().cloned().cycle().take(1200) {
        for _ in 0..random.usize(..3) {
            let at = random.usize(..body.len());
            match random.u8(..4) {
                0 => body.truncate(at + 1),
                1 => body.insert(at, random.u8(..)),
                2 => body.extend_from_within(at..),
                _ => body[at] ^= 1 << random.u8(..8),
            }
        }
        let answer = envd.header(&header).send("POST", path, &body);
        let error =
            if header == STREAM { frames(&answer).pop().unwrap()["error"].take() } else { Value::Null };
        assert!(answer.status < 500 && error["code"] != "internal", "{body:?}: {}", answer.text());
        accepted += usize::from(answer.status == 200 && error.is_null());
    }
    assert!((200..1000).contains(&accepted), "{accepted}");
    assert_eq!(
        server.client("acme").exec(&format!("/v1/sandboxes/{}", sandbox.id), sh("echo well")).stdout(),
        "well\n"
    );
    assert!(!server.log().contains("panicked"));
}
