//! Who each process is, with root and without.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::process::Signal;
use serde_json::json;

use crate::client::sh;
use crate::support::caller::{Caller, unprivileged_uid};
use crate::support::cgroup::Cgroup;
use crate::support::is_root;
use crate::support::process::status;
use crate::{both, prepared, start, tenant};

#[test]
fn only_the_launcher_keeps_root() {
    let nobody = nix::unistd::User::from_name("nobody").unwrap().unwrap();
    for user in [""].into_iter().chain(is_root().then_some("user = 'nobody'\n")) {
        let server = start(&(user.to_owned() + &both("")));
        let acme = server.client("acme");
        acme.save(&acme.sandbox(json!({}))).id();
        let state = fs::metadata(server.state()).unwrap();
        assert!(state.uid() != 0 && state.gid() != 0 && state.mode() & 0o777 == 0o700);
        assert_eq!(state.uid() == nobody.uid.as_raw(), !user.is_empty());
        let threads = Vec::from_iter(fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap());
        assert!(threads.len() > 2);
        for thread in threads {
            let thread = thread.unwrap().file_name().to_str().unwrap().parse().unwrap();
            // A thread that has nothing to do ends.
            let check = |key, wanted: &str| {
                let found = status(thread, key).unwrap_or_default();
                assert!(found.split_whitespace().all(|word| word == wanted), "{key} is {found}");
            };
            check("Uid", &state.uid().to_string());
            // Only root can drop supplementary groups.
            for key in ["Gid"].into_iter().chain(is_root().then_some("Groups")) {
                check(key, &state.gid().to_string());
            }
            ["CapInh", "CapPrm", "CapEff", "CapAmb"].into_iter().for_each(|key| check(key, &"0".repeat(16)));
            check("NoNewPrivs", "1");
        }
        assert_eq!(status(server.launcher(), "Uid").unwrap(), status(std::process::id(), "Uid").unwrap());
    }
}

#[test]
fn what_only_root_can_reach_still_mounts_runs_and_reloads() {
    let mut server = prepared();
    let languages = fs::read_to_string(server.path("languages.toml")).unwrap()
        + &format!(
            "[own]\nextensions = ['own']\nsearch = [{:?}]\n[[own.toolchain]]\nprogram = ['own']\n\
             run = ['{{program}}', '{{entry}}']",
            server.path("tool/bin")
        );
    server
        .write("languages.toml", languages)
        .write("tool/bin/own", "#!/bin/sh\necho own 1.0; cat \"$1\" /data/file");
    fs::set_permissions(server.path("tool/bin/own"), Permissions::from_mode(0o755)).unwrap();
    server.write("patient.toml", "[filesystem]\nread = ['./shown:/data']").write("shown/file", "mounted");
    let mut server = server.started(&both(""));
    assert_eq!(fs::metadata(server.path("")).unwrap().mode() & 0o777, 0o700);
    let (acme, job) = (server.client("acme"), json!({"language": "own", "code": "code "}));
    assert_eq!(acme.run(job.clone()).stdout(), "own 1.0\ncode mounted");
    assert_eq!(acme.exec(&acme.sandbox(json!({})), job).stdout(), "own 1.0\ncode mounted");
    server.reload(&tenant("core", ""));
    assert_eq!(server.client("core").run(sh("cat /data/file")).stdout(), "mounted");
}

#[test]
fn the_service_runs_without_root() {
    let Some(cgroup) = Cgroup::new() else { return };
    let (caller, mut server) = (Caller::unprivileged(&cgroup), prepared());
    std::os::unix::fs::chown(server.path(""), Some(unprivileged_uid()), None).unwrap();
    let serve = server.with_languages(caller.command("serve"));
    server.configure(&both("")).launch(serve);
    let acme = server.client("acme");
    let sandbox = acme.sandbox(json!({}));
    let result = acme.exec(&sandbox, sh("echo kept > file")).json(200);
    assert!(result["enforced"]["cgroup"].is_string(), "{result}");
    let resumed = acme.sandbox(json!({"snapshot": acme.save(&sandbox).id()}));
    assert_eq!(acme.exec(&resumed, sh("cat file")).stdout(), "kept\n");
    assert!(status(server.launcher(), "Uid").unwrap().starts_with(&format!("{}\t", unprivileged_uid())));
    server.signal(Signal::TERM);
    assert!(server.wait().success());
    cgroup.assert_left_clean();
}
