//! Hosts that are set up differently, made in namespaces of the test's own.

use super::{Data, assert_refused, assert_runs, exec};
use crate::support;
use crate::support::caller::Caller;
use crate::support::cgroup::Cgroup;

#[test]
fn a_masked_proc_is_named_as_the_cause() {
    let Some(cgroup) = Cgroup::new() else { return };
    assert_runs(&Caller::unprivileged(&cgroup).in_own_namespaces("true"), &[]);
    // One unmasked /proc, anywhere, satisfies the kernel.
    let mask = "for at in $(findmnt -lnt proc -o target); do mount --bind /dev/null $at/uptime || :; done";
    let docker = Caller::unprivileged(&cgroup).in_own_namespaces(mask);
    assert_refused(&docker, "root", "unmask /proc");
    cgroup.assert_left_clean();
}

#[test]
fn a_limit_of_zero_on_any_namespace_is_named_as_the_cause() {
    let Some(cgroup) = Cgroup::new() else { return };
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        // Each user namespace has its own copy of these settings.
        let set_up = format!("echo 0 > /proc/sys/user/max_{kind}_namespaces");
        let caller = Caller::unprivileged(&cgroup).in_own_namespaces(&set_up);
        assert_refused(&caller, "namespaces", "user.max_user_namespaces");
        cgroup.assert_left_clean();
    }
}

#[test]
fn a_read_only_cgroup_tree_is_named_as_the_cause() {
    let Some(cgroup) = Cgroup::new() else { return };
    let folder = cgroup.parent().map_or_else(|| cgroup.entrances().remove(0), Into::into);
    let set_up = format!("mount --bind -o ro '{0}' '{0}'", folder.display());
    assert_refused(&Caller::unprivileged(&cgroup).in_own_namespaces(&set_up), "cgroup", "--without cgroup");
    cgroup.assert_left_clean();
}

#[test]
fn a_container_with_a_read_only_proc_sys_runs_code() {
    let Some(cgroup) = Cgroup::new() else { return };
    let set_up = "mount --bind -o ro /proc/sys /proc/sys";
    let script = format!(r#"{set_up} && exec "$@""#);
    let user = ["--user", "--map-root-user"].into_iter().filter(|_| !support::is_root());
    let caller =
        Caller::inside(&cgroup).under(["unshare"]).under(user).under(["--mount", "sh", "-c", &script, "sh"]);
    if support::is_root() {
        assert_eq!(exec(&caller, &[], "echo ran")["stdout"], "ran\n");
    } else {
        // The kernel lets a plain user mount /proc only where all of the host's is visible.
        assert_refused(&caller, "root", "unmask /proc");
    }
    cgroup.assert_left_clean();
}

#[test]
fn a_containers_first_process_is_left_nothing_to_reap() {
    let first = "import os, subprocess, sys
subprocess.run(['sh', '-c', '\"$@\"; exit', 'sh', *sys.argv[1:]], check=True)
try: sys.exit(f'an orphan was left: {os.wait()}')
except ChildProcessError: pass";
    let user = ["--user", "--map-root-user"].into_iter().filter(|_| !support::is_root());
    let container = ["--pid", "--fork", "--mount-proc", "/usr/bin/python3", "-c", first];
    let caller = Caller::new().under(["unshare"]).under(user).under(container);
    assert_eq!(exec(&caller, &[], "echo ran")["stdout"], "ran\n");
}

#[test]
fn read_only_covers_the_mounts_beneath_a_folder() {
    let Some(cgroup) = Cgroup::new() else { return };
    let data = Data::new();
    let folder = data.0.path().display();
    let set_up = format!("cd '{folder}' && mkdir -p sub && mount -t tmpfs none sub && echo old > sub/file");
    let caller = Caller::unprivileged(&cgroup).in_own_namespaces(&set_up);
    let line = "(echo new > /data/sub/file); cat /data/sub/file";
    assert_eq!(exec(&caller, &[&data.option()], line)["stdout"], "new\n");
    let json = exec(&caller, &[&format!("--ro={folder}:/data")], line);
    assert_eq!(json["stdout"], "old\n");
    assert!(json["stderr"].to_string().contains("Read-only file system"), "{json}");
}

#[test]
fn no_mount_reaches_a_caller_whose_mounts_are_shared() {
    let Some(cgroup) = Cgroup::new() else { return };
    let data = Data::new();
    // The namespace starts private, so these mounts are shared with nothing of the host's.
    let table = format!("cat /proc/self/mountinfo > '{}'", data.0.path().display());
    let script = format!(r#"mount --make-rshared / && {table}/before && "$@" && {table}/after"#);
    let user = ["--user", "--map-root-user"].into_iter().filter(|_| !support::is_root());
    let caller =
        Caller::inside(&cgroup).under(["unshare"]).under(user).under(["--mount", "sh", "-c", &script, "sh"]);
    assert_eq!(exec(&caller, &[&data.option()], "true")["exit_code"], 0);
    let [before, after] =
        ["before", "after"].map(|name| std::fs::read_to_string(data.0.path().join(name)).unwrap());
    let added: Vec<_> = after.lines().filter(|line| !before.contains(line)).collect();
    assert_eq!(added, [""; 0]);
}

#[test]
fn root_of_a_user_namespace_cannot_idmap_and_runs_nothing() {
    // As in a container: root, with many ids, over filesystems that it does not own.
    let wrapper = "import ctypes, os, sys
parent, (read, write) = os.getpid(), os.pipe()
if os.fork() == 0:
    os.read(read, 1)
    for name in 'uid_map', 'gid_map': open(f'/proc/{parent}/{name}', 'w').write('0 0 2000000000')
    sys.exit()
assert ctypes.CDLL(None).unshare(0x10000000) == 0
os.write(write, b'.'); os.wait(); os.execvp(sys.argv[1], sys.argv[1:])";
    let caller = Caller::new().under(["/usr/bin/python3", "-c", wrapper]);
    if !crate::support::is_root() {
        // A plain user cannot map those ids, and as the folder's owner needs no mapping.
        return assert!(super::send_canary(&Caller::new(), &[]).0);
    }
    assert_eq!(super::exec(&caller, &[], "echo ran")["stdout"], "ran\n");
    let (ran, status, json) = super::send_canary(&caller, &[]);
    assert!(
        !ran && status == 125 && json["error"]["message"].to_string().contains("idmapped mounts"),
        "{json}"
    );
}

#[test]
fn a_low_limit_on_descriptors_is_never_blamed_on_a_layer() {
    let (data, mut advised) = (Data::new(), 0);
    for limit in (20..200).step_by(3) {
        let caller = Caller::new().under(["prlimit", &format!("--nofile={limit}")]);
        let (status, json) = super::try_exec(&caller, &[&data.option()], "true");
        if status == 0 {
            return assert!(advised > 0, "no limit was low enough");
        }
        assert_eq!(json["error"]["code"], "internal", "under {limit}: {json}");
        advised += usize::from(json["error"]["message"].to_string().contains("ulimit -Hn"));
    }
    panic!("no limit was high enough");
}
