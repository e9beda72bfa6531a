//! The calls that a service for many tenants is built on.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use rustix::thread::{CpuSet, sched_getaffinity};
use stockade::{ErrorCode, Limits, Policy, Program, Snapshots, Stage};

use crate::support::cgroup::OfLauncher;
use crate::support::process::{Sleeper, launcher, signal};
use crate::support::{WAIT_TIMEOUT, public_folder, skip, stockade, until};
use crate::{MIB, assert_prints, policy, sh};

#[tokio::test]
async fn a_restricted_launcher_refuses_another_mount_filter_or_wider_limit() {
    let (stockade, shown, other) = (stockade().await, public_folder(), public_folder());
    let file = other.path().join("policy.toml");
    std::fs::write(&file, "[syscalls]\nallow = ['ptrace']").unwrap();
    let allowed = policy().read_at(&shown, "/data");
    let wider = [
        policy().read_at(&other, "/data"),
        policy().write_at(&shown, "/data"),
        allowed.clone().read_at(&other, "/more"),
        Policy::load(file).unwrap().read_at(&shown, "/data"),
        allowed.clone().limits(Limits::new().memory(4096 * MIB)),
        allowed.clone().limits(Limits::new().disk(1024 * MIB)),
        allowed.clone().limits(Limits::new().processes(1000)),
        allowed.clone().limits(Limits::new().timeout(Duration::from_secs(3600))),
    ];
    for policy in &wider {
        assert_prints(&stockade.run(policy, sh("echo before")).await.unwrap(), "before\n");
    }
    stockade.restrict_to(std::slice::from_ref(&allowed)).await.unwrap();
    assert_eq!(stockade.restrict_to(&wider).await.unwrap_err().code(), ErrorCode::InvalidRequest);
    for policy in &wider {
        let refusals =
            [stockade.run(policy, sh("true")).await.err(), stockade.group().sandbox(policy).await.err()];
        for refusal in refusals.map(Option::unwrap) {
            assert_eq!(refusal.code(), ErrorCode::PermissionDenied, "{refusal}");
            assert!(refusal.to_string().starts_with("the launcher builds only"), "{refusal}");
        }
    }
    let narrower = allowed.limits(Limits::new().memory(64 * MIB).disk(MIB));
    assert_prints(&stockade.run(&narrower, Program::new("python", "print(1)")).await.unwrap(), "1\n");
}

#[tokio::test]
async fn a_restricted_launcher_that_dies_is_not_replaced() {
    let stockade = stockade().await;
    stockade.restrict_to(&[policy()]).await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(20), stockade.stopped()).await.is_err());
    signal(launcher(), Signal::KILL);
    tokio::time::timeout(WAIT_TIMEOUT, stockade.stopped()).await.unwrap();
    assert!(stockade.run(&policy(), sh("true")).await.is_err());
}

#[tokio::test]
async fn a_groups_sandboxes_share_a_cgroup_until_the_last_one_stops() {
    let stockade = stockade().await;
    let (cgroups, group, policy) = (OfLauncher::new(launcher()), stockade.group(), policy());
    let first = group.sandbox(&policy).await.unwrap();
    let of_one = cgroups.list().len();
    let second = group.clone().sandbox(&policy).await.unwrap();
    let apart = stockade.group().sandbox(&policy).await.unwrap();
    assert!(of_one > 0 && cgroups.list().len() == 2 * of_one, "{:?}", cgroups.list());
    first.stop().await;
    assert_prints(&second.exec(sh("echo on")).await.unwrap(), "on\n");
    drop((second, apart));
    until("the groups' cgroups are gone", || cgroups.count() == 0).await;
}

#[tokio::test]
async fn a_sandbox_tells_what_it_holds_and_whether_it_has_stopped() {
    let sandbox = stockade().await.sandbox(&policy()).await.unwrap();
    for (line, range) in [("head -c 32M /dev/zero > /tmp/file", 30..40), ("rm /tmp/file", 0..8)] {
        assert_prints(&sandbox.exec(sh(line)).await.unwrap(), "");
        let held = sandbox.memory_held().await.unwrap().unwrap() / MIB;
        assert!(range.contains(&held), "{held} MiB after {line}");
    }
    assert!(!sandbox.is_stopped());
    sandbox.clone().stop().await;
    assert!(sandbox.is_stopped());
    assert_eq!(sandbox.memory_held().await.unwrap_err().code(), ErrorCode::NotFound);
}

#[tokio::test]
async fn a_language_is_found_by_any_of_its_names() {
    let stockade = stockade().await;
    assert_eq!(["python", "PY"].map(|name| stockade.language(name).unwrap().name()), ["python"; 2]);
    assert!(stockade.language("pyhton").unwrap_err().to_string().contains("python"));
}

#[tokio::test]
async fn compile_limits_narrow_the_compile_stage_and_cannot_widen_it() {
    let (stockade, policy) = (stockade().await, policy());
    let run = |limits| stockade.run(&policy, Program::new("c", "int main(").compile_limits(limits));
    for (limits, is_cut) in [(Limits::new(), false), (Limits::new().output(16), true)] {
        let out = run(limits).await.unwrap();
        assert_eq!((out.stage, out.stderr.is_truncated()), (Stage::Compile, is_cut), "{out:#?}");
    }
    assert_eq!(run(Limits::new().memory(4096 * MIB)).await.unwrap_err().code(), ErrorCode::InvalidRequest);
}

#[tokio::test]
async fn a_save_that_is_over_its_room_keeps_nothing() {
    let (sandbox, folder) = (stockade().await.sandbox(&policy()).await.unwrap(), public_folder());
    let snapshots = Snapshots::open(folder.path()).unwrap();
    assert_prints(&sandbox.exec(sh("head -c 1M /dev/urandom > noise")).await.unwrap(), "");
    let size = snapshots.save(&sandbox).await.unwrap().size;
    for room in [0, size - 1] {
        assert_eq!(snapshots.save_within(&sandbox, room).await.unwrap_err().code(), ErrorCode::OverQuota);
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    assert_eq!(snapshots.save_within(&sandbox, size).await.unwrap().size, size);
}

/// The files of this name in the launcher's own cgroups.
fn read_each(cgroups: &OfLauncher, file: &str) -> Vec<String> {
    let mut all =
        Vec::from_iter(cgroups.list().iter().filter_map(|folder| fs::read_to_string(folder.join(file)).ok()));
    all.sort();
    all
}

/// A group that other tests leave less than half a CPU is no hog.
#[tokio::test]
async fn needs_a_free_cpu_a_group_yields_the_cpu_only_while_it_uses_much_beside_another() {
    let stockade = stockade().await;
    let (hog, quiet) = (stockade.group(), stockade.group());
    let (_quiet, hog) = (quiet.sandbox(&policy()).await.unwrap(), hog.sandbox(&policy()).await.unwrap());
    let cgroups = OfLauncher::new(launcher());
    if read_each(&cgroups, "cpu.idle").is_empty() {
        return skip("the cpu controller is not delegated");
    }
    let spin = || sh("timeout 200 sh -c 'while :; do :; done' & timeout 200 sh -c 'while :; do :; done'");
    let spinning = hog.spawn(spin()).await.unwrap();
    until("one group is idle", || read_each(&cgroups, "cpu.idle") == ["0\n", "1\n"]).await;
    drop(spinning);
    until("neither is", || read_each(&cgroups, "cpu.idle") == ["0\n", "0\n"]).await;
}

/// The CPUs that a process may run on, as the host sees them.
fn cpus_of(pid: u32) -> CpuSet {
    sched_getaffinity(Pid::from_raw(pid.try_into().unwrap())).unwrap()
}

#[tokio::test]
async fn needs_two_cpus_a_hog_with_many_threads_stays_off_one_while_a_quiet_group_is_active() {
    let all = sched_getaffinity(None).unwrap();
    let Some(last) = (0..CpuSet::MAX_CPU).filter(|cpu| all.is_set(*cpu)).skip(1).last() else {
        return skip("there is only one CPU");
    };
    let (mut reserved, mut unreserved) = (CpuSet::new(), all);
    reserved.set(last);
    unreserved.unset(last);
    let (stockade, many) = (stockade().await, 8 * all.count());
    let (policy, hogs) = (policy().limits(Limits::new().processes(4 * many)), stockade.group());
    let (quiet, hog) =
        (stockade.group().sandbox(&policy).await.unwrap(), hogs.sandbox(&policy).await.unwrap());
    let (plain, pinned) = (Sleeper::new(), Sleeper::new());
    let spin = "timeout 200 sh -c 'while :; do :; done'";
    let line =
        format!("taskset -c {last} {pinned} & for i in $(seq {many}); do {plain} & done; {spin} & {spin}");
    let _busy = hog.spawn(sh(line)).await.unwrap();
    plain.until_there_are(many as usize).await;
    pinned.until_there_are(1).await;
    let are_on = |cpus| plain.pids().into_iter().all(|pid| cpus_of(pid) == cpus);

    // A sandbox that is made meanwhile stays off that CPU from its start, and is still told of all.
    let look = || {
        sh(
            "grep Cpus_allowed: /proc/self/status; python3 -c 'import os; print(len(os.sched_getaffinity(0)))'",
        )
    };
    let (start, before) = (Instant::now(), quiet.exec(look()).await.unwrap().stdout.text().into_owned());
    let seen_by_hog = loop {
        assert!(start.elapsed() < WAIT_TIMEOUT, "no CPU was reserved");
        assert_prints(&quiet.exec(look()).await.unwrap(), &before);
        let seen = hogs.run(&policy, look()).await.unwrap().stdout.text().into_owned();
        if seen != before && are_on(unreserved) {
            break seen;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    };
    assert_eq!(seen_by_hog.lines().last(), Some(&*all.count().to_string()));
    assert_eq!(cpus_of(pinned.pids()[0]), reserved);

    until("the hog has every CPU again", || are_on(all)).await;
    assert_eq!(cpus_of(pinned.pids()[0]), reserved);
}
