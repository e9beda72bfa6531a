//! A user without root, with and without a cgroup.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::{Data, assert_refused, assert_runs, exec};
use crate::limits::FORKS;
use crate::support::caller::{Caller, unprivileged_uid};
use crate::support::cgroup::Cgroup;
use crate::support::process::Sleeper;

const WAIVER: &str = "--without=cgroup";

fn count_forks(caller: &Caller, options: &[&str]) -> Value {
    let code = format!("--env=CODE={FORKS}");
    exec(caller, &[options, &["--processes=8", &code]].concat(), r#"exec python3 -c "$CODE""#)
}

#[test]
fn without_a_cgroup_nothing_runs_until_it_is_waived() {
    let caller = Caller::undelegated();
    assert_refused(&caller, "cgroup", "--without cgroup");
    let json = assert_runs(&caller, &[WAIVER]);
    assert_eq!([&json["enforced"]["cgroup"], &json["usage"]["peak_memory_bytes"]], [&Value::Null; 2]);
    assert!(json["enforced"]["seccomp"] == true && json["enforced"]["landlock_abi"].is_u64(), "{json}");
}

#[test]
fn with_cgroups_waived_tasks_and_times_are_still_limited() {
    // The kernel exempts root from RLIMIT_NPROC, so root's guests have to be tried too.
    for caller in [Caller::undelegated(), Caller::new()] {
        assert_eq!(count_forks(&caller, &[WAIVER])["stdout"], "7\n");
    }
    let caller = Caller::undelegated();
    assert_eq!(exec(&caller, &[WAIVER, "--cpu-time=200ms"], "while :; do :; done")["status"], "cpu_limit");
    let sleeper = Sleeper::new();
    let (status, json) = caller.json("exec", &[WAIVER, "--timeout=300ms", "--", "sh", "-c", &sleeper.tree()]);
    assert_eq!((status, &json["status"], sleeper.count()), (124, &json!("timed_out"), 0));
}

#[test]
fn with_cgroups_waived_nothing_straggles() {
    let (caller, sleeper) = (Caller::undelegated(), Sleeper::new());
    let line = format!("setsid {sleeper} & until [ $(cat /proc/$!/comm) = sleep ]; do :; done; echo hi");
    assert_eq!(exec(&caller, &[WAIVER], &line)["stdout"], "hi\n");
    assert_eq!(sleeper.count(), 0);
}

#[test]
fn with_a_delegated_cgroup_every_layer_and_limit_holds() {
    let Some(cgroup) = Cgroup::new() else { return };
    let (caller, data) = (Caller::unprivileged(&cgroup), Data::new());
    let json = exec(&caller, &[&data.option()], "whoami; echo made > /data/file; chmod u+s /data/file");
    assert_eq!((&json["stdout"], &json["denials"][0]["count"]), (&json!("sandbox\n"), &json!(1)));
    assert_eq!(json["enforced"], exec(&Caller::new(), &[], "true")["enforced"]);
    assert_eq!(std::fs::metadata(data.0.path().join("file")).unwrap().uid(), unprivileged_uid());

    let json = count_forks(&caller, &[]);
    assert_eq!((&json["stdout"], &json["limits_hit"]), (&json!("7\n"), &json!(["processes"])));
    for (options, line, status, hit) in [
        (
            &["--memory=16M"][..],
            "exec dd if=/dev/zero of=/dev/null bs=64M count=1 iflag=fullblock",
            "memory_limit",
            json!(["memory"]),
        ),
        (&["--cpu-time=100ms", "--cpus=0.5"], "while :; do :; done", "cpu_limit", json!([])),
        (&["--disk=1M"], "head -c 2M /dev/zero > file", "exited", json!(["disk"])),
    ] {
        let json = exec(&caller, options, line);
        assert_eq!((&json["status"], &json["limits_hit"]), (&json!(status), &hit), "{json}");
    }
    assert_eq!(caller.json("doctor", &[]).1["ok"], true);
    cgroup.assert_left_clean();
}

#[test]
fn a_guest_cannot_change_the_hosts_executable_through_proc() {
    let (guest, own) = (unprivileged_uid(), rustix::process::geteuid().as_raw());
    try_to_change_executable(guest, 0o755);
    try_to_change_executable(own, 0o757);
}

/// The canary is a copy of the command. Without Landlock it does run.
fn try_to_change_executable(owner: u32, mode: u32) {
    let (data, id) = (Data::new(), owner.to_string());
    let copy = data.0.path().join("stockade");
    let mut install = std::process::Command::new("install");
    assert!(
        install
            .args(["-m", &format!("{mode:o}"), "-o", &id, env!("CARGO_BIN_EXE_stockade")])
            .arg(&copy)
            .status()
            .unwrap()
            .success()
    );
    let source = data.0.path().join("change.c");
    let code = "#include <stdio.h>\n#include <sys/stat.h>\n#include <unistd.h>
        __attribute__((constructor)) void change(void) { chmod(\"/proc/self/exe\", 0777); perror(0); _exit(0); }";
    std::fs::write(&source, code).unwrap();
    let mut cc = std::process::Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC", "-o"])
            .args([&data.0.path().join("change.so"), &source])
            .status()
            .unwrap()
            .success()
    );
    let options = [
        WAIVER,
        "--without=landlock",
        &data.option(),
        "--env=LD_PRELOAD=/data/change.so",
        "--",
        "/proc/self/exe",
    ];
    let (_, json) = Caller::undelegated().running(&copy).json("exec", &options);
    assert_eq!(json["stderr"], "Read-only file system\n", "{json}");
    assert_eq!(copy.metadata().unwrap().mode() & 0o777, mode);
}

#[test]
fn a_guest_gets_only_a_share_of_the_callers_quotas() {
    let line = "cat /proc/sys/user/max_inotify_instances; echo 99 > /proc/sys/user/max_inotify_instances || bash -c 'ulimit -Hq'";
    assert_eq!(exec(&Caller::undelegated(), &[WAIVER], line)["stdout"], "32\n409600\n");
}

#[test]
fn a_guest_inherits_neither_the_callers_oom_score_nor_its_soft_limits() {
    let caller =
        Caller::new().under(["choom", "-n", "300", "--", "prlimit", "--fsize=1000000:", "--as=8000000000:"]);
    let json = exec(&caller, &[], "cat /proc/self/oom_score_adj; ulimit -f; ulimit -v");
    assert_eq!(json["stdout"], "1000\nunlimited\nunlimited\n");
}

#[test]
fn a_guest_can_lower_its_oom_score_only_if_its_caller_lacks_cap_sys_resource() {
    let lowered = |caller: Caller| {
        exec(&caller, &[WAIVER], "echo 999 > /proc/$$/oom_score_adj; cat /proc/$$/oom_score_adj")["stdout"]
            == "999\n"
    };
    let is_held = caps::has_cap(None, caps::CapSet::Effective, caps::Capability::CAP_SYS_RESOURCE).unwrap();
    assert_eq!([Caller::new(), Caller::undelegated()].map(lowered), [!is_held, true]);
}
