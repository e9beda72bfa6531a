//! A kernel that refuses one step of the set-up gets no guest code to run.

use std::path::PathBuf;
use std::process::Command;

use libc::{ENOSYS, EPERM, c_int, c_long};
use serde_json::Value;
use tempfile::TempDir;

use super::{assert_refused, assert_runs, try_exec};
use crate::support;
use crate::support::caller::Caller;
use crate::support::cgroup::Cgroup;

/// `refuse.c`, built.
struct Wrapper {
    program: PathBuf,
    cgroup: Cgroup,
    _folder: TempDir,
}

impl Wrapper {
    fn new() -> Option<Self> {
        let folder = tempfile::tempdir().unwrap();
        let (source, program) = (folder.path().join("refuse.c"), folder.path().join("refuse"));
        std::fs::write(&source, include_str!("refuse.c")).unwrap();
        assert!(Command::new("cc").arg(source).arg("-o").arg(&program).status().unwrap().success());
        Some(Self { program, cgroup: Cgroup::new()?, _folder: folder })
    }

    fn refusing(&self, call: c_long, errno: c_int) -> Caller {
        Caller::inside(&self.cgroup).under([&self.program]).under([call.to_string(), errno.to_string()])
    }

    #[track_caller]
    fn assert_refused(&self, call: c_long, errno: c_int, layer: &str, fix: &str) {
        println!("refusing call {call}");
        assert_refused(&self.refusing(call, errno), layer, fix);
        self.cgroup.assert_left_clean();
    }
}

#[test]
fn without_landlock_nothing_runs_until_it_is_waived() {
    let Some(wrapper) = Wrapper::new() else { return };
    for (call, errno) in [
        (libc::SYS_landlock_create_ruleset, ENOSYS),
        (libc::SYS_landlock_create_ruleset, libc::EOPNOTSUPP),
        (libc::SYS_landlock_add_rule, EPERM),
        (libc::SYS_landlock_restrict_self, EPERM),
    ] {
        wrapper.assert_refused(call, errno, "landlock", "--without landlock");
        let json = assert_runs(&wrapper.refusing(call, errno), &["--without=landlock"]);
        assert_eq!(json["enforced"]["landlock_abi"], Value::Null);
    }
}

#[test]
fn without_seccomp_nothing_runs() {
    let Some(wrapper) = Wrapper::new() else { return };
    for errno in [ENOSYS, libc::EINVAL, libc::EBUSY] {
        wrapper.assert_refused(libc::SYS_seccomp, errno, "seccomp", "CONFIG_SECCOMP_FILTER");
    }
}

#[test]
fn without_any_step_of_the_root_nothing_runs() {
    let Some(wrapper) = Wrapper::new() else { return };
    for call in [libc::SYS_fsopen, libc::SYS_open_tree, libc::SYS_mount_setattr, libc::SYS_move_mount] {
        wrapper.assert_refused(call, EPERM, "root", "make mounts");
    }
    for call in [libc::SYS_pivot_root, libc::SYS_umount2] {
        wrapper.assert_refused(call, EPERM, "root", "chroot");
    }
}

#[test]
fn without_any_step_of_the_namespaces_nothing_runs() {
    let Some(wrapper) = Wrapper::new() else { return };
    // Only there does a first sandbox enter a namespace that the launcher made.
    let on_v2 = (support::cgroup::version() == stockade::CgroupVersion::V2).then_some(libc::SYS_setns);
    for call in [libc::SYS_unshare, libc::SYS_mount, libc::SYS_sethostname].into_iter().chain(on_v2) {
        wrapper.assert_refused(call, ENOSYS, "namespaces", "user namespaces");
    }
}

#[test]
fn while_a_privilege_cannot_be_shed_nothing_runs() {
    let Some(wrapper) = Wrapper::new() else { return };
    // Only root has a uid and groups to give up.
    let roots = [libc::SYS_setgroups, libc::SYS_setresgid, libc::SYS_setresuid];
    for call in roots.into_iter().filter(|_| support::is_root()).chain([libc::SYS_capset]) {
        wrapper.assert_refused(call, EPERM, "identity", "capabilities");
    }
    wrapper.assert_refused(libc::SYS_close_range, ENOSYS, "identity", "close_range");
    if support::is_root() {
        // A root that lacked the last would run a tree once, and fail when it has a template.
        for capability in ["sys_admin", "net_admin", "sys_chroot"] {
            let lack = format!("--bounding-set=-{capability}");
            let docker = Caller::inside(&wrapper.cgroup).under(["setpriv", &lack]);
            assert_refused(&docker, "namespaces", "--privileged");
        }
    }
}

/// The command's forked launcher exits at once here, in a race with the supervisor's first message to it.
#[test]
fn a_forked_launcher_that_exits_early_never_hides_the_cause() {
    let Some(wrapper) = Wrapper::new() else { return };
    for _ in 0..40 {
        let (_, json) = try_exec(&wrapper.refusing(libc::SYS_close_range, ENOSYS), &[], "true");
        assert!(json["error"]["hint"].as_str().is_some_and(|hint| hint.contains("close_range")), "{json}");
    }
    wrapper.cgroup.assert_left_clean();
}
