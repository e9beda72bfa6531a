//! `doctor`, `languages`, `policy` and `completions`.

use serde_json::{Value, json};

use crate::harness::{BINARY, Ended, Launch, Scene, arguments, assert_has, stockade};

/// In a user namespace with no ids, which can make no other, so that no sandbox can start.
fn without_namespaces(words: &str) -> Ended {
    Scene::new().program("unshare").args(["--user", BINARY]).args(arguments(words)).finish()
}

fn entry<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry[key] == value).unwrap()
}

#[test]
fn doctor_shows_every_layer_in_force() {
    let report = stockade("doctor --json").json();
    for layer in ["namespaces", "identity", "root", "landlock", "seccomp", "cgroup"] {
        assert_eq!(entry(&report["layers"], "layer", layer)["status"], "ok", "{report}");
    }
    assert_eq!(report["ok"], true);
    assert_has(stockade("doctor").ok(), &["ABI", "can run sandboxes"]);
}

#[test]
fn doctor_goes_on_past_a_waivable_layer_and_gives_each_fix() {
    let ended = without_namespaces("doctor --json --cgroup-parent /stockade-absent");
    let report = ended.json();
    assert_eq!((ended.code, &report["ok"]), (1, &json!(false)));
    for layer in ["cgroup", "namespaces"] {
        let finding = entry(&report["layers"], "layer", layer);
        assert!(finding["status"] == "failed" && finding["fix"].is_string(), "{report}");
    }
    assert_eq!(entry(&report["layers"], "layer", "seccomp")["status"], "untried");
    assert_has(without_namespaces("doctor").stdout(), &["FAILED", "Fix: "]);
}

#[test]
fn languages_gives_the_version_that_a_program_sees() {
    let list = stockade("languages --json").json();
    let python = entry(&list, "name", "python");
    let version = stockade("run --lang python -c print(__import__('platform').python_version())");
    assert_eq!(python["version"], version.ok().trim());
    assert_has(stockade("languages").ok(), &[version.ok().trim(), python["path"].as_str().unwrap(), ".py"]);
}

#[test]
fn languages_lists_even_when_no_sandbox_can_start() {
    let ended = without_namespaces("languages --json");
    let list = ended.json();
    let bash = entry(&list, "name", "bash");
    assert_eq!((ended.code, &bash["installed"], &bash["version"]), (0, &json!(true), &Value::Null));
    assert_has(&ended.stderr, &["no versions", "Fix"]);
}

#[test]
fn users_add_languages_in_their_config_folder_or_by_option() {
    let language = |name: &str, program: &str| {
        format!(
            "[{name}]\nextensions = ['{name}']\ninstall = 'install the {program} package'\n\
             toolchain = [{{ program = ['{program}'], run = ['{{program}}', '{{entry}}'] }}]"
        )
    };
    let scene = Scene::new();
    scene.write("config/stockade/languages.toml", language("backwards", "tac"));
    scene.write("more.toml", language("absent", "no-such-program")).write("a.backwards", "1\n2\n");
    assert_eq!(scene.command("run a.backwards").finish().ok(), "2\n1\n");
    let list = scene.command("languages --json --languages more.toml").finish().json();
    let absent = entry(&list, "name", "absent");
    assert_eq!(
        (&absent["installed"], &entry(&list, "name", "backwards")["installed"]),
        (&json!(false), &json!(true))
    );
    assert_has(absent["problem"].as_str().unwrap(), &["the no-such-program package"]);
}

#[test]
fn policy_show_merges_the_options_and_reads_back() {
    let scene = Scene::new();
    let shown = scene.command("policy show strict --memory 1G --memory 2G --ro /usr/share:/data").finish();
    scene.write("shown.toml", shown.ok());
    let policy = scene.command("policy show --json --policy shown.toml").finish().json();
    let values =
        json!([policy["limits"]["memory"], policy["limits"]["timeout"], policy["filesystem"]["read"]]);
    assert_eq!(values, json!(["2GiB", "10s", ["/usr/share:/data"]]));
}

#[test]
fn policy_check_looks_at_the_host() {
    let scene = Scene::new();
    scene.write("p.toml", "filesystem.read = ['data']");
    scene.command("policy check p.toml").finish().assert_refused(&["data", "does not exist"]);
    scene.write("data/a", "");
    assert_eq!(scene.command("policy check --json p.toml").finish().json(), json!({"ok": true}));
}

#[test]
fn policy_check_knows_the_languages() {
    let check = |text| Scene::new().write("p.toml", text).command("policy check p.toml").finish();
    check("filesystem.toolchains = ['*', 'SH']").ok();
    check("filesystem.toolchains = ['pyton']").assert_refused(&["no language \"pyton\""]);
}

#[test]
fn a_character_that_only_looks_right_is_named() {
    let check = |text| Scene::new().write("p.toml", text).command("policy check p.toml").finish();
    check("\nextends\u{a0}= 'strict'").assert_refused(&["line 2", "a special space (U+00A0)"]);
    check("extends = “strict”").assert_refused(&["a curly quote"]);
    check("[limits]\rtimeout = 5\r").assert_refused(&["LF or CRLF"]);
}

#[test]
fn a_policy_from_windows_works_like_a_clean_one() {
    let scene = Scene::new();
    let text = "\u{feff}[filesystem]\r\nread = ['données brutes:/data']\r\n[env]\r\nNOM = 'Zoë'\r\n";
    scene.write("mes règles/été 1.toml", text).write("mes règles/données brutes/a", "a\n");
    let mut command = scene.command("exec --policy");
    command.args(["mes règles/été 1.toml", "--", "sh", "-c", "cat /data/a; echo $NOM"]);
    assert_eq!(command.finish().ok(), "a\nZoë\n");
}

#[test]
fn completions_cover_the_subcommands_options() {
    for shell in ["bash", "zsh", "fish"] {
        let ended = stockade(&format!("completions {shell}"));
        assert_has(ended.ok(), &["doctor", "output-limit", "cgroup-parent", "version"]);
        assert!(!ended.ok().contains("engine"), "{shell} offers the hidden subcommand");
    }
}
