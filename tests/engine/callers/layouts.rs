//! Hosts whose folders are laid out in other ways, made in mount namespaces of the test's own.

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use super::{assert_refused, assert_runs, exec, try_exec};
use crate::support;
use crate::support::caller::Caller;
use crate::support::cgroup::Cgroup;

/// Fills the current folder with all of the host's root but `/home`, whose entries go to `users`.
const MIRROR: &str = r#"mirror() {
    if [ -L "$1" ]; then cp -P "$1" "$2"; elif [ -d "$1" ]; then mkdir "$2" && mount --rbind "$1" "$2"; fi
} && mkdir -p users && for at in /* /home/*; do
    case $at in /home) ;; /home/*) mirror "$at" "users/${at#/home/}" ;; *) mirror "$at" ".$at" ;; esac || exit
done && ln -s users home"#;

/// Runs `body` in a thread with mounts of its own, which root has changed by a shell line.
fn with_mounts(set_up: &str, body: impl FnOnce() + Send) {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let line = format!("mount --make-rprivate / && {set_up}");
        assert!(std::process::Command::new("sh").args(["-c", &line]).status().unwrap().success());
        body();
    };
    std::thread::scope(|scope| drop(scope.spawn(run)));
}

#[test]
fn the_hosts_application_and_its_settings_are_hidden_unless_they_are_mounted() {
    let Some(cgroup) = Cgroup::new() else { return };
    let set_up = "mount -t tmpfs none /usr/src && mount -t tmpfs none /usr/local &&
        for at in /usr/src/app /usr/local/src /usr/local/etc /usr/local/share; do mkdir $at && echo $at > $at/canary; done";
    let caller = Caller::unprivileged(&cgroup).in_own_namespaces(set_up);
    let seen = |options| exec(&caller, options, "cat /usr/src/*/canary /usr/local/*/canary")["stdout"].take();
    assert_eq!(seen(&[]), "/usr/local/share\n");
    assert_eq!(seen(&["--ro=/usr/local/etc"]), "/usr/local/etc\n/usr/local/share\n");
    assert_eq!(seen(&["--rw=/usr/src/app"]), "/usr/src/app\n/usr/local/share\n");
}

#[test]
fn a_venv_in_a_hidden_folder_comes_without_its_application() {
    let Some(cgroup) = Cgroup::new() else { return };
    let set_up = "mount -t tmpfs none /usr/src && /usr/bin/python3 -m venv --without-pip /usr/src/app/venv &&
        touch /usr/src/app/canary && export VIRTUAL_ENV=/usr/src/app/venv";
    let caller = Caller::unprivileged(&cgroup).in_own_namespaces(set_up);
    let code = "import os, sys; print(sys.prefix, *os.listdir('/usr/src/app'))";
    let (_, json) = caller.json("run", &["--timeout=2m", "--lang=python", "-c", code]);
    assert_eq!(json["stdout"], "/usr/src/app/venv venv\n", "{json}");
}

#[test]
fn a_writable_folder_beneath_a_system_folder_is_its_owners_and_a_whole_one_is_refused() {
    // The folder is the test's own, and only appears in these places.
    let folder = support::public_folder();
    let source = folder.path().display();
    for parent in ["/usr/local", "/etc", "/run"] {
        let place = format!("{parent}/app");
        let user = ["--user", "--map-root-user"].into_iter().filter(|_| !support::is_root());
        let line = format!(
            r#"mount -t tmpfs none {parent} && mkdir {place} && mount --bind '{source}' {place} && exec "$@""#
        );
        let caller = Caller::new().under(["unshare"]).under(user).under(["--mount", "sh", "-c", &line, "sh"]);
        let json = exec(&caller, &[&format!("--rw={place}:/data")], "echo made > /data/file");
        assert_eq!(json["exit_code"], 0, "{json}");
        let file = folder.path().join("file");
        assert_eq!(crate::mounts::owner(&file), crate::mounts::owner(&folder));
        std::fs::remove_file(file).unwrap();
    }
    for whole in ["/usr", "/etc", "/run", "/var"] {
        let (_, json) = try_exec(&Caller::new(), &[&format!("--rw={whole}:/data")], "true");
        assert!(json["error"]["message"].to_string().contains("Name a folder beneath it"), "{json}");
    }
}

#[test]
fn a_venv_works_where_home_is_a_link() {
    let Some(cgroup) = Cgroup::new() else { return };
    let root = support::public_folder();
    let set_up = format!(
        "mount -t tmpfs none '{0}' && cd '{0}' && {MIRROR} && mkdir old && pivot_root . old && umount -l /old && mkdir /home/ann &&
        /usr/bin/python3 -m venv --without-pip /home/ann/venv && touch /home/ann/canary && export VIRTUAL_ENV=/home/ann/venv",
        root.path().display()
    );
    let caller = Caller::unprivileged(&cgroup).in_own_namespaces(&set_up);
    let code = "import os, sys; open('/home/sandbox/own', 'w'); print(sys.prefix, *os.listdir('/home/ann'))";
    let (_, json) = caller.json("run", &["--timeout=2m", "--lang=python", "-c", code]);
    assert_eq!(json["stdout"], "/home/ann/venv venv\n", "{json}");
}

#[test]
fn doctor_fails_when_a_toolchain_keeps_sandboxes_from_being_built() {
    let folder = support::public_folder();
    let file = folder.path().join("languages.toml");
    // The sandbox's own /etc/passwd would have to go into the host's folder.
    let language =
        "[odd]\nextensions = ['odd']\n[[odd.toolchain]]\nprogram = ['sh']\nrun = ['sh']\nmount = ['/etc']";
    std::fs::write(&file, language).unwrap();
    let (status, report) = Caller::new().json("doctor", &["--languages", file.to_str().unwrap()]);
    assert_eq!((status, &report["ok"]), (1, &json!(false)), "{report}");
    assert!(report["layers"][2]["detail"].to_string().contains("toolchains"), "{report}");
}

#[test]
fn a_chroot_is_named_as_the_cause() {
    let Some(cgroup) = Cgroup::new() else { return };
    let root = support::public_folder();
    let set_up = format!(
        "mount -t tmpfs none '{0}' && mkdir '{0}/jail' && cd '{0}/jail' && {MIRROR}",
        root.path().display()
    );
    let chroot = ["unshare", "--root=."];
    assert_refused(
        &Caller::unprivileged(&cgroup).in_own_namespaces(&set_up).under(chroot),
        "namespaces",
        "pivot_root",
    );
    if support::is_root() {
        let line = format!(r#"{set_up} && exec "$@""#);
        let caller = Caller::new().under(["unshare", "--mount", "sh", "-c", &line, "sh"]).under(chroot);
        assert_refused(&caller, "namespaces", "pivot_root");
    }
}

#[test]
fn a_user_can_run_however_proc_keeps_access_times() {
    let Some(cgroup) = Cgroup::new() else { return };
    let caller = Caller::unprivileged(&cgroup);
    assert_runs(&caller, &[]);
    // Only the host's root can change these flags.
    for flags in ["noatime", "strictatime", "nodiratime"].into_iter().filter(|_| support::is_root()) {
        let set_up =
            format!("for at in $(findmnt -lnt proc -o target); do mount -o remount,bind,{flags} $at; done");
        with_mounts(&set_up, || drop(assert_runs(&caller, &[])));
    }
}

#[test]
fn fedoras_java_certificates_are_shown_and_its_keys_are_not() {
    let Some(cgroup) = Cgroup::new() else { return };
    let set_up = "mount -t tmpfs none /etc && mkdir -p /etc/pki/java /etc/pki/tls/private &&
        touch /etc/pki/java/cacerts /etc/pki/tls/private/canary";
    let caller = Caller::unprivileged(&cgroup).in_own_namespaces(set_up);
    assert_eq!(exec(&caller, &[], "find /etc/pki -type f")["stdout"], "/etc/pki/java/cacerts\n");
}

#[test]
fn doctor_warns_of_a_core_dump_socket_and_a_dump_would_hold_no_memory() {
    let Some(cgroup) = Cgroup::new() else { return };
    let folder = support::public_folder();
    let pattern = folder.path().join("pattern");
    // This covers the file, and leaves the kernel's setting as it is.
    let set_up = format!("mount --bind '{}' /proc/sys/kernel/core_pattern", pattern.display());
    let caller = Caller::unprivileged(&cgroup).in_own_namespaces(&set_up);
    for (text, warnings) in [("@@/run/socket\n", 1), ("@/run/socket\n", 1), ("|/bin/false\n", 0)] {
        std::fs::write(&pattern, text).unwrap();
        let (_, report) = caller.json("doctor", &[]);
        assert_eq!(report["warnings"].as_array().map(Vec::len), Some(warnings), "{report}");
    }
    assert_eq!(exec(&Caller::new(), &[], "cat /proc/self/coredump_filter")["stdout"], "00000000\n");
}

#[test]
fn instances_with_their_own_run_folder_and_pids_start_at_different_uids() {
    let host_uid = |caller: &Caller| -> Value {
        exec(caller, &[], "read _ uid _ < /proc/self/uid_map; echo $uid")["stdout"].take()
    };
    if !support::is_root() {
        // A plain user's guests have no uids of their own. The map shows the launcher's name for that user.
        return assert_eq!(host_uid(&Caller::new()), "1000\n");
    }
    let line = r#"mkdir -p /run/stockade && mount -t tmpfs none /run/stockade && exec "$@""#;
    let container =
        Caller::new().under(["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", line, "sh"]);
    // Three are the same by chance once in 2^32 runs.
    let uids = [(); 3].map(|()| host_uid(&container));
    assert!(uids.iter().any(|uid| *uid != uids[0]), "{uids:?}");
}
