//! Copying a sandbox's files: to a fork, through a snapshot, and to and from a tar stream.

use serde_json::json;

use crate::client::{Answer, sh};
use crate::harness::tenant;
use crate::support::public_folder;
use crate::{both, prepared, start};

#[test]
fn a_fork_has_a_copy_of_the_files_and_the_settings_and_counts_as_a_resume_does() {
    let server = start(&both("max_sandboxes = 3\nmax_memory = '200MiB'"));
    let acme = server.client("acme");
    let limits = json!({"disk": "64MiB", "memory": "64MiB"});
    let original = acme.sandbox(json!({"limits": limits, "env": {"A": "1"}, "labels": {"step": "1"}}));
    acme.exec(&original, sh("echo old > file; head -c 40M /dev/zero > big")).stdout();
    let fork = |fields| acme.post(&format!("{original}/fork"), fields);
    let holder = acme.occupy("/v1/run");
    fork(json!({})).over_quota("limits.disk");
    drop(holder);
    server.until_metric("commands", 0);

    let copies = [json!({}), json!({"labels": {"step": "2"}})].map(|fields| fork(fields).json(201));
    assert_eq!(copies.each_ref().map(|copy| &copy["labels"]["step"]), ["1", "2"]);
    fork(json!({})).over_quota("3 sandboxes");
    acme.run(sh("true")).over_quota("memory");
    let copy = format!("/v1/sandboxes/{}", copies[0]["id"].as_str().unwrap());
    assert_eq!(acme.get(&copy).json(200)["limits"], acme.get(&original).json(200)["limits"]);
    assert_eq!(acme.exec(&copy, sh("cat file; echo $A; echo new > file")).stdout(), "old\n1\n");
    assert_eq!(acme.exec(&original, sh("cat file")).stdout(), "old\n");
}

#[test]
fn a_folder_goes_down_and_up_as_a_tar_stream() {
    let server = start(&format!("[http]\nmax_file = '1MiB'\n{}", both("")));
    let acme = server.client("acme");
    let [from, to] = [(); 2].map(|()| acme.sandbox(json!({})));
    acme.exec(&from, sh("mkdir -p a/b; echo 'echo hi' > a/b/run; chmod +x a/b/run; ln -s b/run a/link"))
        .stdout();
    let archive = acme.get(&format!("{from}/tar?path=a"));
    assert_eq!(archive.is(200).header("content-type"), Some("application/x-tar"));
    acme.send("PUT", &format!("{to}/tar?path=c/d"), &archive.body).is(204);
    assert_eq!(acme.exec(&to, sh("c/d/link; readlink c/d/link")).stdout(), "hi\nb/run\n");

    let malformed = acme.send("PUT", &format!("{to}/tar"), [b'x'; 1024]);
    assert_eq!(malformed.error(400, "invalid_request")["field"], "body");
    assert_eq!(acme.get(&format!("{to}/tar?path=none")).error(404, "not_found")["field"], "path");
    Answer::read(acme.begin("PUT", &format!("{to}/tar"), 2 << 20)).error(413, "too_large");
    acme.exec(&to, sh("head -c 2M /dev/urandom > big")).stdout();
    assert!(Answer::try_read(acme.open("GET", &format!("{to}/tar"), "")).is_none());
}

#[test]
fn an_unpacked_archive_counts_as_its_tenants_memory() {
    let server = start(&both("max_memory = '150MiB'"));
    let acme = server.client("acme");
    let small = json!({"limits": {"disk": "100MiB"}});
    let from = acme.sandbox(small.clone());
    acme.exec(&from, sh("head -c 30M /dev/zero | tr '\\0' a > big")).stdout();
    let archive = acme.get(&format!("{from}/tar"));
    acme.delete(&from).is(204);
    let (tar, holder) = (acme.sandbox(small) + "/tar", acme.occupy("/v1/run"));
    Answer::read(acme.begin("PUT", &tar, 1024)).over_quota("memory");
    drop(holder);
    server.until_metric("commands", 0);
    acme.send("PUT", &tar, &archive.body).is(204);
    acme.run(sh("true")).over_quota("memory");
}

#[test]
fn a_resume_installs_its_snapshots_packages_only_if_the_tenant_may() {
    let wheels = public_folder();
    let make_wheel = "import zipfile
with zipfile.ZipFile('tiny-1-py3-none-any.whl', 'w') as wheel:
    wheel.writestr('tiny.py', 'print(42)')
    wheel.writestr('tiny-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1')
    wheel.writestr('tiny-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any')
    wheel.writestr('tiny-1.dist-info/RECORD', '')";
    let made = std::process::Command::new("python3").args(["-c", make_wheel]).current_dir(&wheels).status();
    assert!(made.unwrap().success());
    let config = |may: bool| {
        tenant("acme", &format!("policies = ['local.toml']\npackages = {may}\nmax_memory = '1GiB'"))
    };
    let mut server = prepared();
    server.write("local.toml", format!("packages.pip = {:?}", wheels.path()));
    let mut server = server.started(&config(true));
    let acme = server.client("acme");
    let import =
        |sandbox: &str| acme.exec(sandbox, sh("python3 -c 'import tiny'")).json(200)["stdout"].take();

    // The install would fail if it saw this variable.
    let original =
        acme.sandbox(json!({"language": "python", "packages": ["tiny"], "env": {"PIP_REQUIRE_HASHES": "1"}}));
    let snapshot = acme.save(&original).id();
    assert_eq!(import(&acme.sandbox(json!({"snapshot": snapshot}))), "42\n");
    assert_eq!(
        import(&format!("/v1/sandboxes/{}", acme.post(&format!("{original}/fork"), json!({})).id())),
        "42\n"
    );
    server.reload(&config(false));
    let refusal = acme.post("/v1/sandboxes", json!({"snapshot": snapshot}));
    assert_eq!(refusal.error(403, "permission_denied")["field"], "snapshot");
    assert_eq!(import(&acme.sandbox(json!({"snapshot": snapshot, "packages": []}))), "");
}
