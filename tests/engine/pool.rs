//! Sandboxes that are built ahead: each is used once, and nobody can tell it from a cold one.

use std::time::Duration;

use stockade::{
    Command, ErrorCode, ExecOutput, Limits, Policy, Pool, Program, Stage, Status, Stockade, Task,
};

use crate::support::cgroup::OfLauncher;
use crate::support::{self, process, until};
use crate::{MIB, assert_prints, policy, python, sh};

pub async fn pooled(pool: Pool) -> Stockade {
    support::builder().pool(pool).build().await.unwrap()
}

/// Runs `task` in a sandbox that was built for `like`, under the widest limits.
pub async fn from_pool(
    stockade: &Stockade,
    policy: &Policy,
    like: impl Into<Task>,
    task: impl Into<Task>,
) -> ExecOutput {
    stockade.prepare(policy, like).await.unwrap();
    let hits = stockade.pool_stats().hits;
    let out = stockade.run(policy, task).await.unwrap();
    assert_eq!(stockade.pool_stats().hits, hits + 1);
    out
}

async fn narrowed(task: Command, limits: Limits) -> ExecOutput {
    from_pool(&pooled(Pool::new()).await, &policy(), task.clone(), task.limits(limits)).await
}

#[tokio::test]
async fn no_sandbox_and_no_namespace_serves_twice() {
    let stockade = pooled(Pool::new()).await;
    let look = "ls -A /workspace /tmp /dev/shm ~ | grep -c left; ipcs -q | grep -c ^0x; \
                touch left /tmp/left /dev/shm/left ~/left; ipcmk -Q >/dev/null";
    for _ in 0..12 {
        assert_prints(&from_pool(&stockade, &policy(), sh(""), sh(look)).await, "0\n0\n");
    }
}

#[tokio::test]
async fn the_pool_learns_from_a_cold_start_and_refills_while_the_caller_is_blocked() {
    let stockade = pooled(Pool::new()).await;
    for hits in 0..3 {
        assert_prints(&stockade.run(&policy(), sh("echo hi")).await.unwrap(), "hi\n");
        assert_eq!((stockade.pool_stats().hits, stockade.pool_stats().misses), (hits, 1));
        support::wait_until("the pool has refilled", || stockade.pool_stats().ready > 0);
    }
}

#[tokio::test]
async fn every_narrower_limit_holds_in_a_pooled_sandbox() {
    let limits = Limits::new;
    let out = narrowed(sh("sleep 60"), limits().timeout(Duration::from_millis(200))).await;
    assert_eq!(out.status, Status::TimedOut);
    let spin = python("import time\nwhile time.process_time() < 20: pass");
    assert_eq!(narrowed(spin, limits().cpu_time(Duration::from_millis(200))).await.status, Status::CpuLimit);
    assert_eq!(
        narrowed(python("b'x' * (128 << 20)"), limits().memory(32 * MIB)).await.status,
        Status::MemoryLimit
    );
    let out = narrowed(sh("for i in 1 2 3 4 5 6 7 8; do sleep 5 & done"), limits().processes(4)).await;
    assert_eq!(out.limits_hit, [stockade::Limit::Processes]);
    let out =
        narrowed(sh("head -c 16M /dev/zero > big; stat -c %s big; stat -fc %c ."), limits().disk(4 * MIB))
            .await;
    assert_eq!(
        (out.stdout.text().as_ref(), &out.limits_hit[..]),
        ("4194304\n2048\n", &[stockade::Limit::Disk][..])
    );
    assert_eq!(narrowed(sh("seq 1000"), limits().output(10)).await.stdout.bytes().len(), 10);
    assert_eq!(narrowed(sh("echo hi"), limits().memory(4096)).await.status, Status::MemoryLimit);
}

#[tokio::test]
async fn a_narrower_cpu_rate_reaches_the_cgroup() {
    let (stockade, sleeper) = (pooled(Pool::new()).await, process::Sleeper::new());
    stockade.prepare(&policy(), sh("")).await.unwrap();
    let task = sh(format!("exec {sleeper}")).limits(Limits::new().cpus(0.5)).into();
    let _child = stockade.sandbox_for(&policy(), &task).await.unwrap().spawn(task).await.unwrap();
    sleeper.until_there_are(1).await;
    assert_eq!((support::cgroup::cpu_rate(sleeper.pids()[0]), stockade.pool_stats().hits), (Some(0.5), 1));
}

#[tokio::test]
async fn another_group_or_a_wider_or_different_policy_starts_cold() {
    let (stockade, folder) = (pooled(Pool::new()).await, support::public_folder());
    let narrow = policy().limits(Limits::new().memory(64 * MIB));
    stockade.prepare(&narrow, sh("")).await.unwrap();
    let denying: Policy = "[limits]\nmemory = '64M'\n[syscalls]\ndeny = ['flock']".parse().unwrap();
    let others = [
        (&stockade.group(), &narrow),
        (&stockade, &denying),
        (&stockade, &narrow.clone().read(folder.path())),
        (&stockade, &policy()),
    ];
    for (stockade, policy) in others {
        assert!(stockade.run(policy, sh("")).await.unwrap().success());
    }
    assert_eq!((stockade.pool_stats().hits, stockade.pool_stats().misses), (0, 4));
}

#[tokio::test]
async fn a_mount_that_was_replaced_is_not_shown_stale() {
    let (stockade, folder) = (pooled(Pool::new()).await, support::public_folder());
    let (file, fresh) = (folder.path().join("data"), folder.path().join("fresh"));
    std::fs::write(&file, "old").unwrap();
    let policy = policy().read_at(&file, "/data");
    stockade.prepare(&policy, sh("")).await.unwrap();
    std::fs::write(&fresh, "new").unwrap();
    std::fs::rename(fresh, file).unwrap();
    assert_prints(&stockade.run(&policy, sh("cat /data")).await.unwrap(), "new");
}

#[tokio::test]
async fn a_mask_holds_after_the_host_has_replaced_the_file_beneath_it() {
    let folder = crate::repeats::templated_folder();
    let (stockade, path) = (pooled(Pool::new()).await, |name| folder.path().join(name));
    std::fs::write(path("mask"), "masked").unwrap();
    let policy = policy().read_at(&folder, "/project").read_at(path("mask"), "/project/secret");
    for _ in 0..5 {
        std::fs::write(path("new"), "secret").unwrap();
        std::fs::rename(path("new"), path("secret")).unwrap();
        assert_prints(&stockade.run(&policy, sh("cat /project/secret")).await.unwrap(), "masked");
        assert!(stockade.prepare(&policy, sh("")).await.unwrap_err().to_string().contains("inside another"));
    }
}

#[tokio::test]
async fn the_time_in_the_pool_is_not_on_any_clock() {
    let (stockade, second) = (pooled(Pool::new()).await, Duration::from_secs(1));
    let brief =
        policy().limits(Limits::new().timeout(2 * second)).lifetime(2 * second).idle_timeout(2 * second);
    stockade.prepare(&brief, sh("")).await.unwrap();
    tokio::time::sleep(3 * second).await;
    assert_prints(&stockade.run(&brief, sh("echo hi")).await.unwrap(), "hi\n");
    assert_eq!(stockade.pool_stats().hits, 1);

    // Once it is taken they run, although its first process has never begun.
    let idle = policy().idle_timeout(second / 10);
    stockade.prepare(&idle, sh("")).await.unwrap();
    let sandbox = stockade.sandbox_for(&idle, &sh("").into()).await.unwrap();
    until("the sandbox has stopped", || sandbox.is_stopped()).await;
    assert_eq!(stockade.pool_stats().hits, 2);
}

#[tokio::test]
async fn a_compiled_program_a_terminal_and_a_missing_program_work_as_in_a_cold_sandbox() {
    let stockade = pooled(Pool::new()).await;
    let policy = policy().stage_limits(Stage::Compile, Limits::new().timeout(support::WAIT_TIMEOUT));
    let program = Program::new("c", "int main() { return 3; }");
    assert_eq!(from_pool(&stockade, &policy, program.clone(), program).await.exit_code, 3);
    assert_prints(&from_pool(&stockade, &policy, sh(""), sh("stty size").terminal(7, 9)).await, "7 9\r\n");
    stockade.prepare(&policy, sh("")).await.unwrap();
    assert_eq!(
        stockade.run(&policy, Command::new("nowhere")).await.unwrap_err().code(),
        ErrorCode::ProgramNotFound
    );
}

#[tokio::test]
async fn the_pool_is_bounded_and_one_group_cannot_take_it_all() {
    let stockade = pooled(Pool::new().size(4)).await;
    let (launcher, greedy, modest) = (process::launcher(), stockade.group(), stockade.group());
    modest.prepare(&policy(), sh("")).await.unwrap();
    for step in 1..10 {
        greedy.prepare(&policy().limits(Limits::new().memory(step * 64 * MIB)), sh("")).await.unwrap();
        assert!(stockade.pool_stats().ready <= 4);
    }
    until("only four sandboxes are left", || process::children(launcher).len() == 4).await;
    modest.run(&policy(), sh("")).await.unwrap();
    assert_eq!(stockade.pool_stats().hits, 1);
}

#[tokio::test]
async fn an_idle_pool_empties() {
    let stockade = pooled(Pool::new().idle_timeout(Duration::from_secs(3))).await;
    let launcher = process::launcher();
    from_pool(&stockade, &policy(), sh(""), sh("")).await;
    let cgroups = OfLauncher::new(launcher);
    until("the pool is empty", || {
        stockade.pool_stats().ready + process::children(launcher).len() + cgroups.count() == 0
    })
    .await;
}

#[tokio::test]
async fn nothing_outlasts_the_last_handle_or_a_shutdown() {
    for is_dropped in [true, false] {
        let stockade = pooled(Pool::new()).await;
        let (launcher, kept) = (process::launcher(), (!is_dropped).then(|| stockade.clone()));
        let cgroups = OfLauncher::new(launcher);
        from_pool(&stockade, &policy(), sh(""), sh("")).await;
        if is_dropped {
            drop(stockade)
        } else {
            stockade.shutdown().await
        }
        until("the launcher has gone", || !process::is_alive(launcher)).await;
        assert_eq!((cgroups.count(), kept.map_or(0, |kept| kept.pool_stats().ready)), (0, 0));
    }
}

#[tokio::test]
async fn a_launcher_that_died_is_replaced_and_the_pool_fills_again() {
    let stockade = pooled(Pool::new()).await;
    stockade.prepare(&policy(), sh("")).await.unwrap();
    process::signal(process::launcher(), rustix::process::Signal::KILL);
    stockade.stopped().await;
    // The pool meets the dead launcher before a request has replaced it.
    while stockade.prepare(&policy(), sh("")).await.is_ok() {}
    assert_prints(&stockade.sandbox(&policy()).await.unwrap().exec(sh("echo new")).await.unwrap(), "new\n");
    until("the pool has tried again", || stockade.pool_stats().ready > 0).await;

    process::signal(process::launcher(), rustix::process::Signal::KILL);
    stockade.stopped().await;
    assert_prints(&stockade.run(&policy(), sh("echo cold")).await.unwrap(), "cold\n");
    until("the pool has refilled", || stockade.pool_stats().ready > 0).await;
    assert_prints(&from_pool(&stockade, &policy(), sh(""), sh("echo warm")).await, "warm\n");
}

#[tokio::test]
async fn bad_options_are_refused() {
    for pool in [
        Pool::new().size(0),
        Pool::new().idle_timeout(Duration::ZERO),
        Pool::new().preload(["os; import sys"]),
        Pool::new().preload([""]),
    ] {
        assert_eq!(
            support::builder().pool(pool).build().await.unwrap_err().code(),
            ErrorCode::InvalidRequest
        );
    }
    let error = support::stockade().await.prepare(&policy(), sh("")).await.unwrap_err();
    assert!(error.to_string().contains("Builder::pool"), "{error}");
}

#[tokio::test]
async fn a_long_lived_sandbox_comes_from_the_pool_new_and_with_its_own_lifetime() {
    let (stockade, policy) = (pooled(Pool::new()).await, policy());
    for hits in 0..3 {
        let sandbox = stockade.sandbox(&policy).await.unwrap();
        assert_eq!((stockade.pool_stats().hits, stockade.pool_stats().misses), (hits, 1));
        assert_prints(
            &sandbox.exec(sh("ls -A . /tmp | grep -c left; touch left /tmp/left")).await.unwrap(),
            "0\n",
        );
        assert_prints(&sandbox.exec(python("import os; print(os.listdir())")).await.unwrap(), "['left']\n");
        until("the pool has refilled", || stockade.pool_stats().ready > 0).await;
    }
    let narrower = policy.lifetime(Duration::from_millis(200)).limits(Limits::new().disk(MIB));
    let sandbox = stockade.sandbox(&narrower).await.unwrap();
    assert_eq!(stockade.pool_stats().hits, 3);
    sandbox.stopped().await;
    assert!(sandbox.exec(sh("")).await.unwrap_err().to_string().contains("lifetime"));
    stockade.group().sandbox(&narrower).await.unwrap();
    assert_eq!(stockade.pool_stats().hits, 3);
}
