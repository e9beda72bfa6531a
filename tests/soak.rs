//! Many mixed runs at once must each get the right result, and leave nothing behind.

mod support;

use std::time::Duration;

use stockade::{Command, Limits, Policy, Status, Stockade};
use support::cgroup::OfLauncher;
use support::process::{self, Sleeper, heap_kb};
use tokio::task::JoinSet;

const AT_ONCE: usize = 32;
/// Runs that bring the allocators to their working size before the baseline is taken.
const WARM_UP: u64 = 500;
/// A leak of 128 bytes in each of 10,000 runs would exceed this.
const MEMORY_SLACK_KB: u64 = 1250;

async fn run(stockade: Stockade, index: u64, sleeper: String) {
    let policy = Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT));
    let sh = |line: String| Command::new("sh").args(["-c", &line]);
    let moment = Duration::from_millis(1 + index * 7 % 150);
    let (command, status) = match index % 4 {
        0 => (sh(format!("{sleeper} & echo {index}; exit 3")), Status::Exited),
        1 => (sh(format!("{sleeper} & {sleeper}")).limits(Limits::new().timeout(moment)), Status::TimedOut),
        2 => {
            // It touches the 16 MiB itself. A read into them could come back short at the limit, with no kill.
            let hog = Command::new("awk").arg("BEGIN { s = 1; for (i = 0; i < 24; i++) s = s s }");
            (hog.limits(Limits::new().memory(2 << 20)), Status::MemoryLimit)
        }
        _ => {
            let dropped =
                tokio::time::timeout(moment, stockade.run(&policy, sh(format!("{sleeper} & {sleeper}"))));
            return assert!(dropped.await.is_err(), "run {index} ended by itself");
        }
    };
    let out = stockade.run(&policy, command).await.unwrap();
    assert_eq!(out.status, status, "run {index}: {out:#?}");
    if status == Status::Exited {
        assert_eq!((out.exit_code, out.stdout.text()), (3, format!("{index}\n").into()));
    }
}

async fn soak(stockade: &Stockade, runs: u64, sleeper: &Sleeper) {
    let mut jobs = JoinSet::new();
    for index in 0..runs {
        if jobs.len() == AT_ONCE {
            jobs.join_next().await.unwrap().unwrap();
        }
        jobs.spawn(run(stockade.clone(), index, sleeper.to_string()));
    }
    jobs.join_all().await;
}

#[tokio::test]
async fn mixed_runs_return_to_the_baseline() {
    let runs = std::env::var("STOCKADE_TEST_RUNS").map_or(1500, |runs| runs.parse().unwrap());
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let pids @ [_, launcher] = [std::process::id(), process::launcher()];
    let cgroups = OfLauncher::new(launcher);
    let census =
        || (pids.map(process::descriptors), cgroups.count(), process::children(launcher), sleeper.count());
    let baseline = census();

    soak(&stockade, WARM_UP, &sleeper).await;
    support::until("the warm-up is cleaned up", || census() == baseline).await;
    let before = pids.map(heap_kb);
    soak(&stockade, runs, &sleeper).await;
    support::until("all is as it was", || census() == baseline).await;
    let after = pids.map(heap_kb);

    println!(
        "descriptors {:?}; heap of the supervisor and the launcher, in kB: {before:?}, then {after:?}",
        baseline.0
    );
    for (before, after) in before.into_iter().zip(after) {
        assert!(after < before + MEMORY_SLACK_KB, "memory grew from {before} kB to {after} kB");
    }
}
