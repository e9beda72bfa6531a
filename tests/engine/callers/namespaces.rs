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
