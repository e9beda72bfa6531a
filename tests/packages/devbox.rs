//! A guest's own installs, typed as on a developer's machine. Every policy here names all of its indexes.

use std::path::Path;

use stockade::{Command, ExecOutput, Policy, Pool, Program, Sandbox, Snapshots};

use crate::GREET;
use crate::command::{Launch, Scene, assert_has};
use crate::index::Index;
use crate::support::{self, has_language, has_program};

/// A project that is its own build backend, and whose editable install is a `.pth` file.
const BACKEND: &str = r#"
import os, zipfile
def build_editable(folder, *_, **__):
    with zipfile.ZipFile(folder + "/own-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("own.pth", os.getcwd() + "/src")
        wheel.writestr("own-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1.0\n")
        wheel.writestr("own-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("own-1.0.dist-info/RECORD", "")
    return "own-1.0-py3-none-any.whl"
"#;

pub async fn sh(sandbox: &Sandbox, script: &str) -> String {
    let out = sandbox.exec(Command::shell(script)).await.unwrap();
    assert!(out.success(), "{script}: {}{}{:?}", out.stdout.text(), out.stderr.text(), out.notes);
    out.stdout.text().into()
}

fn notes(out: &ExecOutput) -> String {
    String::from_iter(out.notes.iter().map(|note| format!("{}\n", note.text)))
}

#[tokio::test]
async fn what_pip_installs_is_on_path_and_seen_by_a_running_interpreter() {
    let index = Index::new(true);
    let sandbox = support::stockade().await.sandbox(&index.devbox()).await.unwrap();
    let (interpreter, shell) = (sandbox.interpreter(), sandbox.shell());
    assert_eq!(interpreter.run("import greeter").await.unwrap().error.unwrap().name, "ModuleNotFoundError");

    let build = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    for (file, text) in [("pyproject.toml", build), ("backend.py", BACKEND), ("src/own.py", "print('own')")] {
        sandbox.write_file(file, text).await.unwrap();
    }
    let out = shell.run("pip install -q greeter -e . && greet").await.unwrap();
    assert_eq!((out.stdout.text(), out.stderr.text()), ("hello\n".into(), "".into()));
    let code = format!("import own; {GREET}");
    assert_eq!(interpreter.run(code.as_str()).await.unwrap().stdout.text(), "own\nhello\n");
    assert_eq!(sandbox.exec(Program::new("python", code)).await.unwrap().stdout.text(), "own\nhello\n");
    assert_eq!(sh(&sandbox, "command -v greet").await, "/home/sandbox/.venv/bin/greet\n");
}

#[tokio::test]
async fn a_resumed_sandbox_and_a_fork_need_no_install() {
    let (scene, index, stockade) = (Scene::new(), Index::new(true), support::stockade().await);
    let sandbox = stockade.sandbox(&index.devbox()).await.unwrap();
    sh(&sandbox, "python -m pip install -q greeter").await;
    let snapshots = Snapshots::open(scene.path("snapshots")).unwrap();
    let saved = snapshots.save(&sandbox).await.unwrap();
    index.asked();
    let resumed = snapshots.resume(&stockade, &index.devbox(), &saved.id).await.unwrap();
    for copy in [resumed, sandbox.fork().await.unwrap()] {
        assert_eq!(sh(&copy, "greet").await, "hello\n");
    }
    assert_eq!(index.asked(), [""; 0]);
}

#[test]
fn the_callers_own_packages_are_not_shown_and_a_package_set_is() {
    let (scene, index) = (Scene::new(), Index::new(false));
    let mut venv = scene.program("/usr/bin/python3");
    venv.args(["-m", "venv", "--without-pip", "--copies", "venv"]).finish().ok();
    let library = std::fs::read_dir(scene.path("venv/lib")).unwrap().next().unwrap().unwrap().path();
    scene.write(library.join("site-packages/canary.py"), "").write("own.toml", index.devbox_text());
    let script = format!(
        "python -c 'import canary' 2>&1 | tail -1; test -e {library:?} || python -m pip list --format=freeze; greet"
    );
    let mut command = scene.at_home("exec --policy own.toml --package greeter -- python3 -c");
    command.args(["import os, sys; os.system(sys.argv[1])", &script]).env("VIRTUAL_ENV", scene.path("venv"));
    let ended = command.finish();
    let lines = Vec::from_iter(ended.ok().lines().filter_map(|line| line.split(['=', ':']).next()));
    assert_eq!(lines, ["ModuleNotFoundError", "greeter", "pip", "words", "hello"]);
}

#[tokio::test]
async fn a_venv_of_the_guests_own_has_a_pip_that_works() {
    let index = Index::on("127.0.0.2");
    let script =
        "python -m venv .venv && .venv/bin/pip install -q greeter && .venv/bin/greet; pip config list";
    let out = support::stockade().await.run(&index.devbox(), Command::shell(script)).await.unwrap();
    // With no credentials, the index goes by its own URL.
    assert_has(&out.stdout.text(), &["hello\n", &index.url("/simple")]);
}

#[test]
fn uv_installs_into_the_same_venv() {
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/venv/bin");
    if !tools.join("uv").exists() {
        return support::skip("scripts/install-venv has not installed uv");
    }
    let (scene, index) = (Scene::new(), Index::new(true));
    scene.write("own.toml", index.devbox_text());
    let script = "uv pip install -q words && python -c 'import words' && uv init -q --bare && uv add -q greeter && uv run -q greet";
    let mut command = scene.at_home("exec --policy own.toml -- sh -c");
    let path = format!("{}:{}", std::env::var("PATH").unwrap(), tools.display());
    let script = format!("{script} && ls -d .venv");
    let ended = command.arg(script).env("PATH", path).finish();
    let (code, stdout, stderr) = ended.all();
    assert_eq!((code, stdout), (0, "hello\n.venv\n"), "{stderr}");
}

#[tokio::test]
async fn npm_and_cargo_install_commands_at_the_same_time() {
    if !(has_program("npm") && has_language("rust")) {
        return;
    }
    let index = Index::new(true);
    let sandbox = support::stockade().await.sandbox(&index.devbox()).await.unwrap();
    tokio::join!(sh(&sandbox, "npm install -g greeter"), sh(&sandbox, "cargo install --debug salute"));
    let places = "/home/sandbox/.local/bin/greet\n/home/sandbox/.cargo/bin/salute\n";
    assert_eq!(sh(&sandbox, "command -v greet; command -v salute").await, places);
    assert_eq!(sh(&sandbox, "greet; salute").await, "hello\nhello\n");
}

#[tokio::test]
async fn the_pool_keeps_sandboxes_with_a_venv_apart_from_the_others() {
    let (index, stockade) =
        (Index::empty(false), support::builder().pool(Pool::new()).build().await.unwrap());
    let program = || Program::new("python", "import sys; print(sys.prefix == '/home/sandbox/.venv')");
    let with_venv = index.devbox();
    stockade.prepare(&with_venv, program()).await.unwrap();
    for (policy, said, hits) in
        [(with_venv.clone().writable_installs(false), "False\n", 0), (with_venv, "True\n", 1)]
    {
        assert_eq!(stockade.run(&policy, program()).await.unwrap().stdout.text(), said);
        assert_eq!(stockade.pool_stats().hits, hits);
    }
}

#[tokio::test]
async fn a_home_folder_of_the_hosts_gets_no_venv() {
    let (index, home) = (Index::empty(false), support::public_folder());
    let policy = index.devbox().write_at(home.path(), "/home/sandbox");
    let out = support::stockade().await.run(&policy, Program::new("python", "print(1)")).await.unwrap();
    assert_eq!((&*out.stdout.text(), home.path().read_dir().unwrap().count()), ("1\n", 0));
}

#[tokio::test]
async fn a_guest_can_commit_and_trace_its_own_child() {
    if !(has_program("git") && has_language("c")) {
        return;
    }
    let index = Index::empty(false);
    let sandbox = support::stockade().await.sandbox(&index.devbox()).await.unwrap();
    let commit = "git commit -qm one --allow-empty && git log -1 --format='%an <%ae>'";
    assert_eq!(
        sh(&sandbox, &format!("git init -q && {commit}")).await,
        "sandbox <sandbox@stockade.invalid>\n"
    );
    sh(&sandbox, "git config --global user.name Own && git config user.email own@a.test").await;
    assert_eq!(sh(&sandbox, commit).await, "Own <own@a.test>\n");

    let trace = r#"
        #include <signal.h>
        #include <sys/ptrace.h>
        #include <sys/wait.h>
        #include <unistd.h>
        long word = 7;
        int main(void) {
            int child = fork();
            if (!child) return word = 42, ptrace(PTRACE_TRACEME, 0, 0, 0) || raise(SIGSTOP);
            wait(0);
            word = ptrace(PTRACE_PEEKDATA, child, &word, 0);
            kill(child, SIGKILL);
            return word;
        }"#;
    assert_eq!(sandbox.exec(Program::new("c", trace)).await.unwrap().exit_code, 42);
}

#[tokio::test]
async fn an_install_that_cannot_work_gets_a_note() {
    if !(has_program("apt-get") && has_program("npm")) {
        return;
    }
    let sandbox = support::stockade().await.sandbox(&Policy::default()).await.unwrap();
    let index = Index::new(false);
    sandbox
        .write_file(
            "words-1.0-py3-none-any.whl",
            std::fs::read(index.path("files/words-1.0-py3-none-any.whl")).unwrap(),
        )
        .await
        .unwrap();
    sandbox.write_file("own/package.json", r#"{"name": "own", "version": "1.0.0"}"#).await.unwrap();
    for (script, advice) in [
        ("sudo true", "without sudo"),
        ("apt-get install -y jq 2>&1 | tail -3", "only on the host"),
        ("pip install --no-index --no-user *.whl", "read-only"),
        ("npm install -g --offline ./own", "read-only"),
    ] {
        assert_has(&notes(&sandbox.exec(Command::shell(script)).await.unwrap()), &[advice]);
    }
    assert_has(&notes(&sandbox.shell().run("sudo true").await.unwrap()), &["without sudo"]);
    let cell = sandbox.interpreter().run("import os; os.system('sudo true')").await.unwrap();
    assert_has(&cell.notes[0].text, &["without sudo"]);
    assert_eq!(notes(&sandbox.exec(Command::shell("echo sudo apt-get; touch /usr/a")).await.unwrap()), "");
}
