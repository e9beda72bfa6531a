//! Real clients authenticate to a TLS server and stream its answer, with only the placeholder in their sandbox.

use stockade::{Command, Event, Limits, Manifest, Program, Stockade, Task};

use crate::api::Api;
use crate::secrets::{KEY, policy, uses};
use crate::*;

/// The server holds back the second line until the guest has printed the first.
async fn streams_with(stockade: Stockade, adjust: impl FnOnce(Policy) -> Policy, task: impl Into<Task>) {
    let api = Api::with_name(KEY);
    let policy =
        adjust(policy(&api).env("BASE", api.url("")).limits(Limits::new().timeout(support::WAIT_TIMEOUT)));
    let (mut child, mut said) = (stockade.spawn(&policy, task).await.unwrap(), String::new());
    while !said.contains("one") {
        match child.next_event().await {
            Some(Event::Stdout(chunk)) => said += &chunk.text(),
            Some(_) => {}
            None => break,
        }
    }
    api.release();
    let out = child.wait().await.unwrap();
    assert_says(&out, "one\ntwo\n");
    assert_eq!((uses(&out), api.requests().len(), api.misplaced(KEY).len()), (1, 1, 0));
}

async fn streams(task: impl Into<Task>) {
    streams_with(support::stockade().await, |policy| policy, task).await;
}

fn toolchain(name: &str) -> Option<PathBuf> {
    support::has_toolchain(name)
        .then(|| PathBuf::from(std::env::var_os("STOCKADE_TOOLCHAINS").unwrap()).join(name))
}

async fn streams_in_python(code: &str) {
    let Some(venv) = toolchain("api-clients") else { return };
    let prelude = "import os; KEY, BASE = os.environ['API_KEY'], os.environ['BASE']";
    let python = Command::new(venv.join("bin/python")).args(["-c", &format!("{prelude}\n{code}")]);
    streams_with(support::stockade().await, |policy| policy.read(&venv), python).await;
}

#[tokio::test]
async fn curl_authenticates_in_each_way() {
    for way in [
        r#"-H "Authorization: Bearer $API_KEY""#,
        r#"-H "X-Api-Key: $API_KEY""#,
        "-u me:$API_KEY",
        "-u $API_KEY:",
    ] {
        streams(Command::shell(format!("curl -fsSN {way} $BASE/stream"))).await;
    }
}

#[tokio::test]
async fn requests_authenticates_and_streams() {
    let get = "requests.get(BASE + '/stream', auth=('me', KEY), stream=True)";
    streams_in_python(&format!("import requests\nfor line in {get}.iter_lines(None): print(line.decode())"))
        .await;
}

#[tokio::test]
async fn httpx_authenticates_and_streams() {
    let post = "httpx.stream('POST', BASE + '/stream', headers={'Authorization': 'Bearer ' + KEY}, json={})";
    streams_in_python(&format!(
        "import httpx\nwith {post} as answer:\n for line in answer.iter_lines(): print(line)"
    ))
    .await;
}

#[tokio::test]
async fn the_openai_client_authenticates_and_streams() {
    let code = "import openai\nclient = openai.OpenAI(api_key=KEY, base_url=BASE + '/v1', max_retries=0)\n\
        for part in client.chat.completions.create(model='m', messages=[], stream=True): print(part.choices[0].delta.content)";
    streams_in_python(code).await;
}

#[tokio::test]
async fn the_anthropic_client_authenticates_and_streams() {
    let code = "import anthropic\nclient = anthropic.Anthropic(api_key=KEY, base_url=BASE, max_retries=0)\n\
        for event in client.messages.create(model='m', max_tokens=9, messages=[], stream=True): print(event.delta.text)";
    streams_in_python(code).await;
}

#[tokio::test]
async fn nodes_fetch_authenticates_and_streams() {
    let Some(node) = toolchain("node") else { return };
    let code = "const headers = {Authorization: `Bearer ${process.env.API_KEY}`};
        for await (const part of (await fetch(`${process.env.BASE}/stream`, {headers})).body) process.stdout.write(part)";
    let command = Command::new(node.join("bin/node")).args(["--input-type=module", "-e", code]);
    streams_with(support::stockade().await, |policy| policy.read(&node), command).await;
}

#[tokio::test]
async fn java_authenticates_and_streams() {
    let code = r#"import java.net.URI; import java.net.http.*;
        public class Main { public static void main(String[] args) throws Exception {
            var request = HttpRequest.newBuilder(URI.create(System.getenv("BASE") + "/stream"))
                .header("Authorization", "Bearer " + System.getenv("API_KEY")).build();
            HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofLines()).body().forEach(System.out::println);
        } }"#;
    if support::has_language("java") {
        streams(Program::new("java", code)).await;
    }
}

#[tokio::test]
#[ignore = "Go is heavy: scripts/test-release languages"]
async fn go_authenticates_and_streams() {
    let code = r#"package main
        import ("io"; "net/http"; "os")
        func main() {
            request, _ := http.NewRequest("GET", os.Getenv("BASE") + "/stream", nil)
            request.Header.Set("Authorization", "Bearer " + os.Getenv("API_KEY"))
            answer, err := http.DefaultClient.Do(request)
            if err != nil { panic(err) }
            io.Copy(os.Stdout, answer.Body)
        }"#;
    if support::has_language("go") {
        streams(Program::new("go", code)).await;
    }
}

#[tokio::test]
async fn a_websocket_authenticates_and_its_messages_are_blanked() {
    let (Some(venv), api) = (toolchain("api-clients"), Api::start(KEY)) else { return };
    let code = "import os, sys; from websockets.sync.client import connect
with connect(sys.argv[1], additional_headers={'Authorization': 'Bearer ' + os.environ['API_KEY']}) as socket:
    for text in 'hello', 'a' * 200_000:
        socket.send(text)
        print(socket.recv().removeprefix(text))";
    let python =
        Command::new(venv.join("bin/python")).args(["-c", code, &format!("wss://{}/socket", api.host)]);
    let out = support::stockade().await.run(&policy(&api).read(&venv), python).await.unwrap();
    assert_says(&out, &format!(" Bearer {}\n", "*".repeat(KEY.len())).repeat(2));
}

#[test]
fn the_guides_line_gives_an_agent_a_key_and_holds_back_its_changes() {
    let guide = include_str!("../../docs/guides/coding-agents.md");
    let line = guide.lines().find(|line| line.starts_with("stockade exec")).unwrap();
    let (api, project, state) = (Api::start(KEY), support::public_folder(), tempfile::tempdir().unwrap());
    let options = line.split(" -- ").next().unwrap().replace("api.anthropic.com", &api.host);
    let agent =
        format!(r#"curl -sS -H "x-api-key: $ANTHROPIC_API_KEY" {} > answer; cat answer"#, api.url("/"));
    let mut exec = support::caller::Caller::new().command("exec --json");
    exec.args(options.split(' ').skip(2)).args(["--", "sh", "-c", &agent]).current_dir(&project);
    exec.env("ANTHROPIC_API_KEY", KEY)
        .env("SSL_CERT_FILE", api.ca_file())
        .env("XDG_STATE_HOME", state.path());
    let out: serde_json::Value = serde_json::from_slice(&exec.output().unwrap().stdout).unwrap();
    assert_eq!([&out["stdout"], &out["changes"]["files"][0]["path"]], ["welcome\n", "answer"], "{out}");
    assert!(!project.path().join("answer").exists());
}

#[tokio::test]
async fn a_private_repository_is_cloned_by_a_manifest_and_takes_a_push() {
    let (api, stockade) = (Api::start(KEY), support::stockade().await);
    let on_host = |script: &str| {
        let out = std::process::Command::new("sh")
            .args(["-ec", script])
            .current_dir(api.folder())
            .output()
            .unwrap();
        assert!(out.status.success(), "{out:?}");
        String::from_utf8(out.stdout).unwrap()
    };
    on_host(git::REPOSITORY);
    let manifest = Manifest::new().git(api.url("/r.git"), "r");
    let wrong = Policy::default()
        .secret("API_KEY", stockade::Secret::from_value("wrong").host(&api.host).ca_file(api.ca_file()));
    let error = stockade.sandbox(&wrong).await.unwrap().seed(&manifest).await.unwrap_err();
    assert!(error.to_string().contains("Authentication failed"), "{error}");

    let sandbox = stockade.sandbox(&policy(&api)).await.unwrap();
    sandbox.seed(&manifest).await.unwrap();
    // A pack of this size is sent in chunks.
    let push = "cd r; cat file; head -c 2000000 /dev/urandom > big; git add big
        git -c user.name=t -c user.email=t@test commit -qm three; git push -q; cat .git/config >&2";
    let out = sandbox.exec(Command::shell(push)).await.unwrap();
    assert_says(&out, "two\n");
    assert!(uses(&out) > 0 && !out.stderr.text().contains(KEY) && api.misplaced(KEY).is_empty());
    assert_eq!(on_host("git -C r.git log -1 --format=%s"), "three\n");
}
