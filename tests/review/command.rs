//! `--review` and `stockade changes`, a crash in the middle of an apply, and the stored format.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use serde_json::{Value, json};

use crate::support::wait_until;
use crate::{Scene, id, listed, tree};

#[track_caller]
fn json_of(command: &mut Command, status: i32) -> Value {
    let out = command.output().unwrap();
    assert_eq!(out.status.code(), Some(status), "{out:?}");
    serde_json::from_slice(&out.stdout).unwrap()
}

fn exec(scene: &Scene, options: &str, script: &str) -> Command {
    let mut command = scene.command(format!("exec --review project:/workspace {options}").trim_end());
    command.args(["--", "sh", "-c", script]);
    command
}

#[tokio::test]
async fn the_result_names_the_changes_and_each_subcommand_takes_json() {
    let Some(scene) = Scene::new("touch a b").await else { return };
    let changes =
        json_of(&mut exec(&scene, "--json", "echo 1 > a; rm b; touch c; exit 3"), 3)["changes"].take();
    let file = |path, kind| json!({"path": path, "kind": kind});
    assert_eq!(changes["files"], json!([file("a", "modified"), file("b", "deleted"), file("c", "created")]));
    let id = changes["id"].as_str().unwrap();
    let call =
        |words: &str, rest: &[&str], status| json_of(scene.command(words).arg("--json").args(rest), status);
    assert_eq!(call("changes list", &[], 0), json!([changes]));
    let table = String::from_utf8(scene.command("changes list").output().unwrap().stdout).unwrap();
    assert!(
        table.lines().nth(1).is_some_and(|row| row.starts_with(id) && row.ends_with("/project")),
        "{table}"
    );
    assert!(call("changes show", &[id, "a"], 0)["diff"].as_str().unwrap().ends_with("\n+1\n"));
    assert_eq!(call("changes apply", &[id, "a"], 0)["files"], json!([file("a", "modified")]));
    scene.host("touch c");
    assert_eq!(call("changes apply", &[id], 125)["error"]["code"], "conflict");
    assert_eq!(call("changes discard", &[id], 0), json!({"ok": true}));
    assert_eq!(call("changes show", &[id], 125)["error"]["code"], "not_found");
    assert_eq!(scene.host("cat a; ls"), "1\na\nb\nc\n");
    assert_eq!(json_of(&mut exec(&scene, "--json", "true"), 0)["changes"]["files"], json!([]));
}

#[tokio::test]
async fn ctrl_c_keeps_the_changes() {
    let Some(scene) = Scene::new("").await else { return };
    let mut command = exec(&scene, "", "touch made; echo ready; sleep 300");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let (out, sets) = (child.wait_with_output().unwrap(), scene.store.list().await.unwrap());
    assert_eq!((out.status.code(), listed(&sets[0])), (Some(130), "+made".into()));
    assert!(
        String::from_utf8_lossy(&out.stderr).contains(&format!("stockade changes show {}", id(&sets[0])))
    );
}

#[tokio::test]
async fn on_a_terminal_the_person_is_asked_and_what_was_typed_earlier_is_no_answer() {
    for (answer, files, sets) in [("a\n", "made\n", 0), ("d\n", "", 0), ("\n", "", 1)] {
        let Some(scene) = Scene::new("").await else { return };
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let (run, end) =
            (exec(&scene, "", "echo ready; read line; echo $line > made"), || slave.try_clone().unwrap());
        let mut command = Command::new("setsid");
        command.arg("--ctty").arg(run.get_program()).args(run.get_args()).current_dir(scene.top.path());
        command.env("XDG_STATE_HOME", scene.path("../state")).stdin(end()).stdout(end()).stderr(end());
        let mut child = command.spawn().unwrap();
        let mut type_at = |prompt: &str, keys: &str| {
            let mut screen = Vec::new();
            wait_until(&format!("the screen shows {prompt:?}"), || {
                assert_eq!(master.read_to_end(&mut screen).unwrap_err().kind(), ErrorKind::WouldBlock);
                String::from_utf8_lossy(&screen).contains(prompt)
            });
            master.write_all(keys.as_bytes()).unwrap();
        };
        // Until its newline, the `d` stays in the terminal.
        type_at("ready", "typed\nd");
        type_at("for later? ", "s\n");
        type_at("+typed\r\n\r\n1 change in", "");
        // The question follows the diff, and input is dropped just before it.
        wait_until("the answer is taken", || {
            master.write_all(answer.as_bytes()).unwrap();
            _ = master.read_to_end(&mut Vec::new());
            child.try_wait().unwrap().is_some()
        });
        assert!(child.wait().unwrap().success());
        assert_eq!((&*scene.host("ls"), scene.store.list().await.unwrap().len()), (files, sets));
    }
}

type Moment = fn([usize; 2]) -> bool;

/// How many of the project's names are an apply's new ones, and how many its old ones.
fn temporary_names(scene: &Scene) -> [usize; 2] {
    let names = Vec::from_iter(fs::read_dir(scene.path("")).unwrap().map(|it| it.unwrap().path()));
    ["new", "old"].map(|end| names.iter().filter(|name| name.extension().is_some_and(|it| it == end)).count())
}

#[tokio::test]
async fn an_apply_that_is_killed_is_finished_or_undone_by_the_next_call() {
    const FILES: usize = 150;
    let set_up = format!("mkdir 0; touch 0/old; for n in $(seq {FILES}); do echo old > $n; done");
    let guest = format!("rm -r 0; mkdir -p z/z; for n in $(seq {FILES}); do echo new > $n; done");
    let moments: [(Moment, _); 3] = [
        (|[new, old]| new > 0 && old == 0, "old\n"),
        (|[new, old]| new > 0 && old > 0, "old\n"),
        (|[new, old]| new == 0 && (1..FILES).contains(&old), "new\n"),
    ];
    for (is_moment, outcome) in moments {
        // A kill can come too late for its moment. The whole is then checked all the same, and tried again.
        for attempt in 1.. {
            let Some(scene) = Scene::new(&set_up).await else { return };
            let (before, changes) = (tree::contents(&scene.path("")), scene.run(&guest).await);
            let mut child =
                scene.command("changes apply").arg(id(&changes)).stdout(Stdio::null()).spawn().unwrap();
            while !is_moment(temporary_names(&scene)) && child.try_wait().unwrap().is_none() {}
            child.kill().unwrap();
            child.wait().unwrap();

            let said = scene.command("changes list").output().unwrap().stderr;
            let was_undone = !scene.store.list().await.unwrap().is_empty();
            if was_undone {
                assert_eq!(tree::differences(&before, &tree::contents(&scene.path(""))), [].into());
                scene.apply(&changes, &[]).await.unwrap();
            }
            assert_eq!(scene.host("cat [0-9]* | uniq; ls -A | grep -v ^[1-9]"), "new\nz\n");
            let was_interrupted = String::from_utf8_lossy(&said).contains("that was interrupted");
            if was_interrupted && was_undone == (outcome == "old\n") {
                break;
            }
            assert!(attempt < 50, "no kill came at its moment");
        }
    }
}

#[tokio::test]
async fn undoing_an_apply_deletes_nothing_that_cannot_be_put_back() {
    for attempt in 1.. {
        let Some(scene) = Scene::new("mkdir 0; echo kept > 0/old; touch $(seq 150)").await else { return };
        let changes = scene.run("rm -r 0; for n in $(seq 150); do echo new > $n; done").await;
        let mut child =
            scene.command("changes apply").arg(id(&changes)).stdout(Stdio::null()).spawn().unwrap();
        while scene.path("0").exists() && child.try_wait().unwrap().is_none() {}
        child.kill().and(child.wait()).unwrap();
        scene.host("mkdir 0");
        let said = String::from_utf8(scene.command("changes list").output().unwrap().stderr).unwrap();
        if said.contains("undoing") {
            assert!(said.contains("what was there before is in"), "{said}");
            assert_eq!(scene.host("cat .stockade-*.old/old 1"), "kept\n");
            return scene.store.discard(id(&changes)).await.unwrap();
        }
        assert!(attempt < 50, "no kill came at its moment");
    }
}

#[tokio::test]
async fn the_service_refuses_a_policy_with_a_review() {
    let Some(scene) = Scene::new("").await else { return };
    let config = format!("[tenants.a]\nkey_sha256 = [{:?}]\npolicies = ['./policy.toml']", "0".repeat(64));
    fs::write(scene.path("../config.toml"), config).unwrap();
    fs::write(scene.path("../policy.toml"), "[filesystem]\nreview = ['./project:/workspace']").unwrap();
    for words in ["serve --config config.toml --listen 127.0.0.1:0", "serve --config config.toml --check"] {
        let out = scene.command(words).output().unwrap();
        let is_clear =
            String::from_utf8_lossy(&out.stderr).contains("filesystem.review: the service cannot hold");
        assert!(out.status.code() == Some(125) && is_clear, "{out:?}");
    }
}

#[tokio::test]
async fn an_mcp_client_is_told_of_the_review_and_has_no_way_to_apply() {
    let Some(scene) = Scene::new("mkdir ../direct").await else { return };
    let mut command = scene.command("mcp --review project:/workspace --rw direct:/direct");
    let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) =
        (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()));
    let mut ask = |method: &str, params: Value| {
        writeln!(input, "{}", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
            .unwrap();
        let mut line = String::new();
        output.read_line(&mut line).unwrap();
        serde_json::from_str::<Value>(&line).unwrap()["result"].take()
    };
    let client = json!({"name": "test", "version": "1"});
    let hello =
        ask("initialize", json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}));
    assert!(hello["instructions"].as_str().unwrap().contains("Only the user can apply"), "{hello}");
    let mut call =
        |name: &str, arguments: Value| ask("tools/call", json!({"name": name, "arguments": arguments}));
    call("write_file", json!({"path": "a", "content": "1"}));
    let sets = scene.store.list().await.unwrap();
    let said = call("changes", json!({})).to_string();
    assert!(said.contains(id(&sets[0])) && said.contains(r#"created  \"a\""#), "{said}");
    assert_eq!(call("changes", json!({"action": "apply"}))["isError"], true);
    let late = "until [ -e /direct/go ]; do sleep 0.01; done; touch b /direct/done";
    call("process", json!({"action": "start", "command": late}));
    scene.host("touch ../direct/go");
    wait_until("it has written", || scene.path("../direct/done").exists());
    drop(input);
    assert!(server.wait().unwrap().success());
    let sets = scene.store.list().await.unwrap();
    assert_eq!(
        (Vec::from_iter(sets.iter().map(listed)), scene.host("ls")),
        (vec!["+a +b".into()], String::new())
    );
}

/// The folder that they are for does not exist. One set has a path applied, and the other an open transaction.
#[tokio::test]
async fn changes_of_version_1_are_read() {
    let Some(scene) = Scene::new("").await else { return };
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/review/changes-1");
    scene.host(&format!(
        "mkdir -p ../state/stockade-review; cp -r {fixture:?} ../state/stockade-review/changes; chmod 700 ../state/*/*"
    ));
    let expected = fs::read_to_string(fixture.with_extension("diff")).unwrap();
    assert_eq!(scene.store.diff("1cf2c4b81d4db972", &[]).await.unwrap(), expected);
    let error = scene.store.apply("82e84a4dbb4440a7", &[]).await.unwrap_err();
    assert!(error.cause().starts_with("cannot finish or undo an apply"), "{error}");
    scene.store.discard("82e84a4dbb4440a7").await.unwrap();

    scene.host("cd ../state/stockade-review/changes; chmod u+w *; printf 'stockade changes 2' | dd of=1cf2c4b81d4db972 conv=notrunc");
    assert!(scene.store.diff("1cf2c4b81d4db972", &[]).await.unwrap_err().cause().contains("newer format"));
}

#[tokio::test]
async fn a_path_can_be_left_out_and_git_status_changes_nothing() {
    let Some(scene) = Scene::new("git init -q; mkdir d; touch d/a d/b; git add d; touch -d @1 d/a").await
    else {
        return;
    };
    let changes = scene.run("git status -s; chmod 700 d; echo new | tee d/b d/c").await;
    assert_eq!(crate::listed(&changes), "~d ~d/b +d/c");
    let applied = json_of(scene.command("changes apply --json --except d/b").arg(id(&changes)), 0);
    assert_eq!((applied["files"].as_array().unwrap().len(), scene.host("cat d/b d/c")), (1, "new\n".into()));
}
