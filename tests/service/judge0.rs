//! Judge0's routes. `tests/clients` runs its own SDK against them.

use std::io::Write;

use serde_json::{Value, json};

use crate::client::{Client, sh, with};
use crate::harness::{Server, key_of};
use crate::support::wait_until;
use crate::test_images::http_server::HttpServer;
use crate::{both, start};

const PYTHON: u32 = 71;

fn client(server: &Server, tenant: &str) -> Client {
    server.stranger().header(&format!("X-Auth-Token: {}", key_of(tenant)))
}

fn script(code: &str) -> Value {
    json!({"language_id": PYTHON, "source_code": code})
}

#[track_caller]
fn judged(client: &Client, submission: Value) -> Value {
    client.post("/judge0/submissions?wait=true", submission).json(201)
}

/// A zip archive in base64, as Python's `zipfile` writes it with these statements.
fn zip(client: &Client, statements: &str) -> String {
    let code = format!(
        "import base64, io, zipfile\nbytes_ = io.BytesIO()\nwith zipfile.ZipFile(bytes_, 'w', 8) as z: {statements}\n\
         print(base64.encodebytes(bytes_.getvalue()).decode())"
    );
    client.run(json!({"language": "python", "code": code})).stdout()
}

#[test]
fn each_outcome_has_judge0s_status() {
    let server = start(&both(""));
    let acme = client(&server, "acme");
    let echo = with(script("print(input())"), json!({"stdin": "a", "expected_output": "a"}));
    for (submission, id) in [
        (echo.clone(), 3),
        (with(echo.clone(), json!({"number_of_runs": 3})), 3),
        (with(echo, json!({"expected_output": "b"})), 4),
        (with(script("while True: pass"), json!({"cpu_time_limit": "0.2"})), 5),
        (json!({"language_id": 50, "source_code": "int main( {"}), 6),
        (script("import os; os.kill(os.getpid(), 11)"), 7),
        (script("import os; os.abort()"), 10),
        (script("exit(3)"), 11),
        (script("print("), 11),
    ] {
        let shown = judged(&acme, submission);
        assert_eq!(shown["status"]["id"], id, "{shown}");
    }
    assert_eq!(acme.get("/judge0/statuses").json(200).as_array().unwrap().len(), 14);
    assert!(acme.get("/judge0/languages").json(200).as_array().unwrap().iter().any(|it| it["id"] == PYTHON));
    let unknown = acme.post("/judge0/submissions", json!({"language_id": 1, "source_code": "x"})).json(422);
    assert_eq!(unknown, json!({"language_id": ["language with id 1 doesn't exist"]}));
    server.stranger().post("/judge0/submissions", script("1")).is(401);
}

#[test]
fn a_batch_is_polled_by_its_tenant_alone_and_bytes_come_in_base64() {
    let server = start(&both(""));
    let (acme, bolt) = (client(&server, "acme"), client(&server, "bolt"));
    // `printf '\377'`
    let binary = json!({"language_id": 46, "source_code": "cHJpbnRmICdcMzc3Jw"});
    let batch = json!({"submissions": [binary, {"language_id": 46}]});
    let made = acme.post("/judge0/submissions/batch?base64_encoded=true", batch).json(201);
    assert_eq!(made[1], json!({"source_code": ["can't be blank"]}));
    let token = made[0]["token"].as_str().unwrap();
    let path =
        format!("/judge0/submissions/batch?tokens={token},none&base64_encoded=true&fields=stdout,status_id");
    let done = json!({"submissions": [{"stdout": "/w==", "status_id": 3}, null]});
    wait_until("it is judged", || acme.get(&path).json(200) == done);
    assert!(acme.get(&format!("/judge0/submissions/{token}")).is(400).text().contains("base64_encoded"));
    assert_eq!(bolt.get(&path).json(200), json!({"submissions": [null, null]}));
}

#[test]
fn a_zip_that_aims_outside_or_is_a_bomb_is_refused() {
    let mut server = crate::prepared();
    server.write("patient.toml", format!("{}output = '4MiB'", crate::POLICY));
    let server = server.started(&both(""));
    let (own, acme) = (server.client("acme"), client(&server, "acme"));
    let with_zip = |statements: &str| {
        let files = json!({"additional_files": zip(&own, statements)});
        judged(&acme, with(script("print(open('data/a').read())"), files))
    };
    assert_eq!(with_zip("z.writestr('data/a', 'inside')")["stdout"], "inside\n");
    let outside = server.path("escaped");
    for (statements, why) in [
        ("z.writestr('../escaped', '')".into(), ".."),
        (format!("z.writestr({outside:?}, '')"), "escaped"),
        (
            "link = zipfile.ZipInfo('data'); link.external_attr = 0o120777 << 16; z.writestr(link, '/')"
                .into(),
            "link",
        ),
        ("z.writestr('a', 'x'); z.filelist[0].file_size = 1 << 40".into(), "disk limit"),
        ("z.writestr('a', bytes(8 << 20)); z.filelist[0].file_size = 1".into(), "zip archive"),
        ("z.writestr('a', bytes(1 << 20)); z.filelist[0].compress_size = 1 << 20".into(), "overlap"),
        ("[z.writestr(str(name), '') for name in range(10_001)]".to_owned(), "10000 entries"),
    ] {
        let shown = with_zip(&statements);
        assert!(shown["status"]["id"] == 13 && shown["message"].as_str().unwrap().contains(why), "{shown}");
    }
    assert!(!outside.exists());
    own.run(sh("true")).stdout();
}

#[test]
fn a_callback_goes_only_to_a_listed_host_and_follows_no_redirect() {
    let unlisted = HttpServer::start(|_, _| {});
    let elsewhere = format!("http://{}/", unlisted.address);
    let redirect = format!("HTTP/1.1 307 Moved\r\nLocation: {elsewhere}\r\nContent-Length: 0\r\n\r\n");
    let listed = HttpServer::start(move |request, stream| {
        let answer = if request.path == "/moved" { &redirect } else { "HTTP/1.1 204 No Content\r\n\r\n" };
        stream.write_all(answer.as_bytes()).unwrap();
    });
    let terms = format!("private_callback_hosts = ['{}']", listed.address);
    let server = start(&(crate::tenant("acme", &terms) + &crate::tenant("bolt", ""))).without_fronts();
    let submit = |tenant, url: &str| {
        client(&server, tenant)
            .post("/judge0/submissions", with(script("print(1)"), json!({"callback_url": url})))
    };
    let url = format!("http://{}", listed.address);
    assert!(submit("bolt", &url).json(422)["callback_url"].is_array());
    assert!(submit("acme", &elsewhere).json(422)["callback_url"].is_array());

    let token = submit("acme", &format!("{url}/done?id=7")).json(201)["token"].take();
    wait_until("it is called", || !listed.requests().is_empty());
    let request = &listed.requests()[0];
    let body: Value = serde_json::from_str(&request.body).unwrap();
    assert_eq!(
        json!([request.method, request.path, body["token"], body["stdout"]]),
        json!(["PUT", "/done?id=7", token, "MQo="])
    );

    submit("acme", &format!("{url}/moved")).is(201);
    wait_until("it gives up", || server.said("gave up on a callback").is_some());
    assert_eq!((listed.requests().len(), unlisted.connections()), (4, 0));
}
