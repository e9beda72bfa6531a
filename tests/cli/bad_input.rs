//! A wrong request is refused with its cause, before anything runs.

use crate::harness::{Launch, Scene, assert_has, stockade};

/// With these options, the guest never gets to leave its mark.
#[track_caller]
fn assert_refused(scene: &Scene, options: &str, code: &str, parts: &[&str]) {
    scene.write("marks/keep", "");
    let attempt =
        |json| scene.shell(&format!("{json} --rw marks:/marks {options}"), "touch /marks/ran").finish();
    attempt("").assert_refused(parts);
    let ended = attempt("--json");
    let error = &ended.json()["error"];
    assert_eq!((ended.code, &*ended.stderr, error["code"].as_str()), (125, "", Some(code)), "{options}");
    assert_has(error["message"].as_str().unwrap(), parts);
    assert!(!scene.path("marks/ran").exists());
}

#[test]
fn a_sound_request_does_leave_the_mark() {
    let scene = Scene::new();
    scene.write("marks/keep", "").shell("--rw marks:/marks", "touch /marks/ran").finish().ok();
    assert!(scene.path("marks/ran").exists());
}

#[test]
fn arguments_without_the_two_dashes_get_a_hint() {
    let ended = stockade("run --json hello.py a");
    assert_eq!(ended.json()["error"]["hint"], "A program's own arguments go after --");
}

#[test]
fn bad_options() {
    let cases: [(&str, &[&str]); 16] = [
        ("--memory 5parsecs", &["--memory", "\"5parsecs\"", "512MiB"]),
        ("--memory 512", &["--memory", "add a unit"]),
        ("--cpu-time -1", &["--cpu-time", "not a time"]),
        ("--timeout 0", &["--timeout", "at least 1ms"]),
        ("--output-limit 5T", &["--output-limit", "at most 4GiB"]),
        ("--timeot 5", &["--timeot", "--timeout"]),
        ("--env NEVER_SET", &["NEVER_SET", "not set", "NAME=VALUE"]),
        ("--publish 0", &["--publish", "1 to 65535"]),
        ("--publish 70000:80", &["--publish", "1 to 65535"]),
        ("--publish 0.0.0.0:80:80", &["--publish", "always 127.0.0.1"]),
        ("--allow-private-host https://a.test", &["--allow-private-host", "no scheme"]),
        ("--env =x", &["cannot name a variable"]),
        ("--without seccomp", &["seccomp", "cgroup, landlock"]),
        ("--uid-range 5", &["--uid-range", "200000:65536"]),
        ("--uid-range 4294967295:2", &["32 bits"]),
        ("--uid-range 0:10", &["from 1000 up"]),
    ];
    for (options, parts) in cases {
        assert_refused(&Scene::new(), options, "invalid_request", parts);
    }
}

#[test]
fn bad_policies() {
    let scene = Scene::new();
    scene
        .write("typo.toml", "[limits]\ntimeout = 5\nmemroy = '1G'")
        .write("unit.toml", "[limits]\ndisk = 'lots'");
    scene.write("huge.toml", "#".repeat(300_000)).write("mine", "");
    assert_refused(
        &scene,
        "--policy typo.toml",
        "invalid_policy",
        &["typo.toml", "line 3", "mean \"memory\""],
    );
    assert_refused(&scene, "--policy unit.toml", "invalid_policy", &["line 2", "\"lots\" is not a size"]);
    assert_refused(&scene, "--policy huge.toml", "too_large", &["256 KiB"]);
    assert_refused(&scene, "--policy none.toml", "invalid_policy", &["none.toml", "not found"]);
    assert_refused(&scene, "--policy strikt", "invalid_policy", &["mean \"strict\""]);
    assert_refused(&scene, "--policy mine", "invalid_policy", &["put ./ in front"]);
    assert_refused(&scene, "--languages none.toml", "invalid_policy", &["none.toml"]);
}

#[test]
fn a_slip_in_a_policy_is_never_read_as_something_else() {
    for (text, words) in [
        ("packages = ['numpy']", "line 1: this takes a table"),
        ("sandbox = ['1s']", "this takes a table"),
        ("network = [['a.test']]", "this takes a table"),
        ("packages = 'https://me:SECRET@a.test'", "this takes a table"),
        ("[network]\nallow = 'a.test'", "line 2: this takes a list"),
        ("[network]\ndeny = []", "\"deny\". The keys here are allow,"),
        ("[env]\nA = 1\nVERSION = 3.10", "line 3: put the variable's value in quotes"),
        ("[packages]\npip = 'a.test/simple'", "packages.pip: there is no folder"),
        ("network.allow = ['']", "it is empty"),
        ("network.allow = ['.a.test']", "write *.example.com"),
        ("network.allow = ['a.test:*']", "each port"),
        ("network.allow = ['a.test:80/x']", "no scheme or path"),
        ("network.allow = ['10.0.0.0/8']", "no range"),
    ] {
        let ended = Scene::new().write("own.toml", text).command("policy check own.toml").finish();
        ended.assert_refused(&[words]);
        assert!(!ended.stderr.contains("SECRET"), "{}", ended.stderr);
    }
}

#[test]
fn a_tilde_is_the_home_folder_in_each_path_of_a_policy() {
    let scene = Scene::new();
    scene.write("home/base.toml", "packages.pip = '~/wheels'\nfilesystem.read = ['~/wheels:/wheels']");
    scene.write("home/wheels/keep", "").write("own.toml", "extends = '~/base.toml'");
    scene.command("policy check own.toml").env("HOME", scene.path("home")).finish().ok();
}

#[test]
fn bad_paths() {
    let scene = Scene::new();
    scene.write("a/x", "1").write("b/x", "2").write("big", vec![1; 2 << 20]);
    assert_refused(&scene, "--ro absent", "invalid_policy", &["absent", "does not exist"]);
    assert_refused(&scene, "--ro a:/data/../proc", "invalid_policy", &["its own /, /dev and /proc"]);
    assert_refused(&scene, "--file absent --out out", "not_found", &["--file", "absent"]);
    assert_refused(&scene, "--file a/x --file b/x", "invalid_request", &["a/x", "b/x"]);
    assert_refused(&scene, "--file big --disk 1M --out out", "too_large", &["big"]);
    assert_refused(&scene, "--out big", "not_a_folder", &["--out", "Not a directory"]);
    assert_refused(&scene, "--cgroup-parent /stockade-absent", "layer_unavailable", &["cgroup", "Fix"]);
    assert!(!scene.path("out").exists());
}

#[test]
fn nothing_to_run() {
    stockade("run").assert_refused(&["nothing to run"]);
    stockade("exec --").assert_refused(&["nothing to run"]);
    stockade("run -c 1").assert_refused(&["--lang"]);
    stockade("run a.py -c 1").assert_refused(&["not both"]);
    stockade("run a.py b").assert_refused(&["'b'", "-- ARGS"]);
    stockade("run a.py").assert_refused(&["a.py", "not found"]);
    stockade("run .").assert_refused(&["main.*"]);
    stockade("run --lang pyton -c 1").assert_refused(&["mean \"python\""]);
    stockade("exec --base64 -- true").assert_refused(&["--json"]);
    Scene::new().write("a.py", "").command("a.py").finish().assert_refused(&["stockade run a.py"]);
    stockade("runn").assert_refused(&["'run'"]);
}

#[test]
fn a_missing_subcommand_gets_the_help_or_a_json_error() {
    let bare = stockade("");
    assert_eq!((bare.code, bare.stdout()), (125, ""));
    assert_has(&bare.stderr, &["Usage:", "doctor"]);
    assert_eq!(stockade("policy --json").json()["error"]["code"], "invalid_request");
}

#[test]
fn a_message_cannot_steer_the_terminal() {
    for words in ["run", "exec --timeout", "exec --uid-range", "exec --languages", ""] {
        let ended =
            Scene::new().command(words).args(["x\x1b]0;t\x07\r\u{202e}\nforged", "--", "true"]).finish();
        ended.assert_refused(&["forged"]);
        assert!(!ended.stderr.contains(['\x1b', '\x07', '\r', '\u{202e}']), "{:?}", ended.stderr);
    }
}
