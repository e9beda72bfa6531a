//! Copying a sandbox in one call.

use tokio::task::JoinSet;

use crate::home::{describe_home, fill_home};
use crate::support::cgroup::OfLauncher;
use crate::*;

#[tokio::test]
async fn a_fork_has_the_same_files_and_limits_and_outlasts_its_source() {
    let rig = Rig::new().await;
    let sandbox = rig.stockade.sandbox(&policy_with_4_mib()).await.unwrap();
    python(&sandbox, ODD_TREE).await;
    fill_home(&sandbox).await;
    let describe = async |sandbox| python(sandbox, DESCRIBE).await + &describe_home(sandbox).await;
    let (before, fork) = (describe(&sandbox).await, sandbox.fork().await.unwrap());
    assert_same(&describe(&sandbox).await, &before);
    sandbox.stop().await;
    assert_fails(sandbox.fork().await, NotFound, "stopped");
    assert_same(&describe(&fork).await, &before);
    assert_fails(fork.write_file("large", vec![1; 5 << 20]).await, TooLarge, "limits.disk");
}

#[tokio::test]
async fn many_forks_at_once_each_hold_one_moment_and_are_independent() {
    // The home folder's count is never ahead of the workspace's, and never more than one behind.
    const COUNT: &str = "
import itertools, os
files = [os.open(path, os.O_CREAT | os.O_WRONLY) for path in ('count', '/home/sandbox/count')]
for n in itertools.count():
    for file in files: os.pwrite(file, b'%d' % n, 0)";
    let sandbox = Rig::new().await.sandbox().await;
    let _counter = sandbox.spawn(Command::new("python3").args(["-c", COUNT])).await.unwrap();
    sh(&sandbox, "head -c 1M /dev/urandom > noise; until [ -s ~/count ]; do sleep 0.01; done").await;
    let forks = JoinSet::from_iter((0..16).map(|n| {
        let sandbox = sandbox.clone();
        async move {
            let fork = sandbox.fork().await.unwrap();
            sh(&fork, &format!("echo {n} | tee -a own >> ~/own")).await;
            (n, fork)
        }
    }));
    let sum = sh(&sandbox, "cksum noise").await;
    for (n, fork) in forks.join_all().await {
        let look = "echo $(( $(cat count) - $(cat ~/count) < 2 && $(cat count) >= $(cat ~/count) )); \
                    cat own ~/own; cksum noise";
        assert_eq!(sh(&fork, look).await, format!("1\n{n}\n{n}\n{sum}"));
    }
    assert_eq!(sh(&sandbox, "find . ~ -name own").await, "");
}

#[tokio::test]
async fn a_fork_that_fails_or_is_dropped_leaves_no_sandbox_and_its_source_as_it_was() {
    let rig = Rig::new().await;
    let cgroups = OfLauncher::new(support::process::launcher());
    let sandbox = rig.sandbox().await;
    sh(&sandbox, "mkdir locked; head -c 16M /dev/urandom > locked/noise; chmod 0 locked").await;
    let alone = cgroups.list();
    // Each is dropped later than the last, until one has the time to finish.
    let mut patience = std::time::Duration::from_micros(200);
    while tokio::time::timeout(patience, sandbox.fork()).await.map(Result::unwrap).is_err() {
        assert_eq!(sandbox.stat("locked").await.unwrap().mode, 0);
        patience *= 2;
    }
    sh(&sandbox, "mkdir -p ~/$(printf 'd/%.0s' {1..200})").await;
    assert_fails(sandbox.fork().await, TooLarge, "names deep");
    support::until("only the source is left", || cgroups.list().iter().all(|it| alone.contains(it))).await;
}

#[tokio::test]
async fn a_host_workspace_is_not_forked_and_other_mounts_are_shared() {
    let (rig, folder) = (Rig::new().await, tempdir().unwrap());
    let sandbox = rig.stockade.sandbox(&policy().write_at(&folder, "/workspace")).await.unwrap();
    assert_fails(sandbox.fork().await, InvalidRequest, "host folder");

    let sandbox = rig.stockade.sandbox(&policy().write_at(&folder, "/workspace/data")).await.unwrap();
    sh(&sandbox.fork().await.unwrap(), "touch own data/shared").await;
    assert_eq!(sh(&sandbox, "find . -type f").await, "./data/shared");
}
