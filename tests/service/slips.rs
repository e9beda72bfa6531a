//! The slips of operators and clients: each is refused with its fix, or does what was meant.

use serde_json::json;

use crate::client::{sh, with};
use crate::support::is_root;
use crate::{both, prepared, start, tenant};

#[test]
fn a_slip_in_a_config_is_refused_with_its_fix() {
    let acme = |terms| tenant("acme", terms);
    for (config, words) in [
        ("[tenants]\nkey_sha256 = []".into(), "tenants.key_sha256: this takes a table"),
        ("pool = [3]".into(), "pool: this takes a table"),
        ("tls = ['a', 'b']".into(), "tls: this takes a table"),
        ("[http]\nmax_body = 0".into(), "http.max_body: 0 would allow nothing"),
        ("[host]\nmax_memory = '0'".into(), "host.max_memory: 0 would allow nothing"),
        (acme("max_concurent = 1"), "did you mean \"max_concurrent\"?"),
        (acme("max_concurrent = '1'"), "a whole number from 1"),
        (acme("max_memory = \u{201c}4G\u{201d}"), "a curly quote"),
    ] {
        let mut server = prepared();
        let serve = server.serve();
        assert!(server.configure(&config).try_launch(serve).is_err(), "{config}");
        assert!(server.log().contains(words), "{}", server.log());
    }
}

#[test]
fn nobody_is_told_to_give_away_a_folder_of_other_things() {
    let mut server = prepared();
    let serve = server.serve();
    // Without root, the folder is the service's own already.
    assert_eq!(server.configure("state_dir = '.'").try_launch(serve).is_err(), is_root());
    assert!(!server.log().contains("chown"), "{}", server.log());
}

#[test]
fn a_tilde_is_the_home_folder_and_a_zero_may_have_a_unit() {
    let mut server = prepared();
    let mut serve = server.serve();
    serve.env("HOME", server.path("home"));
    let config = tenant("acme", "max_snapshot_bytes = '0B'").replace("patient.toml", "~/own.toml");
    server.write("home/own.toml", "").configure(&format!("state_dir = '~/kept'\n{config}")).launch(serve);
    assert!(server.path("home/kept/version").exists());
    let acme = server.client("acme");
    acme.save(&acme.sandbox(json!({}))).error(429, "over_quota");
}

#[test]
fn the_log_says_what_a_config_or_a_reload_does_not_do() {
    let mut server = start(&(both("") + "[tenants.cask]"));
    assert!(server.log().contains("tenants.cask lets nobody in"), "{}", server.log());
    let said = server.reload(&(both("") + "[tenants.dune]"));
    assert!(said.contains("tenants.dune lets nobody in"), "{said}");
    assert!(said.contains("a policy file needs a restart"), "{said}");
}

#[test]
fn a_data_file_is_not_taken_for_the_entry() {
    let server = start(&both(""));
    for (paths, entry, expected) in [
        (["data.txt", "app.sh"], None, "app.sh\n"),
        (["./app.sh", "./main.sh"], None, "./main.sh\n"),
        (["main.sh", "./app.sh"], Some("app.sh"), "./app.sh\n"),
        (["main.sh", "app.sh"], Some("./app.sh"), "app.sh\n"),
        (["first", "second"], None, "first\n"),
    ] {
        let files = paths.map(|path| json!({"path": path, "content": format!("echo {path}")}));
        let job = json!({"language": "bash", "files": files, "entry": entry});
        assert_eq!(server.client("acme").run(job).stdout(), expected);
    }
}

#[test]
fn an_install_has_a_disk_of_its_own_to_narrow() {
    let server = start(&both(""));
    let run = |stage: &str, disk| {
        server.client("acme").run(with(sh("echo hi"), json!({"limits": {stage: {"disk": disk}}})))
    };
    assert_eq!(run("install", "1GiB").stdout(), "hi\n");
    assert_eq!(run("install", "3GiB").error(400, "invalid_request")["field"], "limits.install.disk");
    assert_eq!(run("compile", "1MiB").error(400, "invalid_request")["field"], "limits.compile.disk");
}
