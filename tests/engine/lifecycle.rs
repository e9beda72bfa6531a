//! Whatever ends a run, nothing of it stays.

use std::time::Duration;

use rustix::process::Signal;
use stockade::{Command, ErrorCode, Limits, Status};

use crate::support::cgroup::OfLauncher;
use crate::support::process::{self, Sleeper};
use crate::support::until;
use crate::{assert_prints, policy, sh, support};

/// Drops `future` once the sleeper's whole tree is up.
async fn abandon<T: std::fmt::Debug>(future: impl Future<Output = T>, sleeper: &Sleeper) {
    tokio::select! {
        early = future => panic!("{early:?}"),
        () = sleeper.until_there_are(Sleeper::TREE) => {}
    }
}

#[tokio::test]
async fn dropping_a_run_removes_its_sandbox() {
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let cgroups = OfLauncher::new(process::launcher());
    abandon(stockade.run(&policy(), sh(sleeper.tree())), &sleeper).await;
    // These block the runtime, so the drop itself has to have done it.
    support::wait_until("the tree is dead", || sleeper.count() == 0);
    support::wait_until("the cgroups are gone", || cgroups.count() == 0);
}

#[tokio::test]
async fn dropping_an_exec_or_a_child_kills_its_tree_and_keeps_the_sandbox() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let sleeper = Sleeper::new();
    abandon(sandbox.exec(sh(format!("echo kept > f; {}", sleeper.tree()))), &sleeper).await;
    sleeper.until_there_are(0).await;
    let child = sandbox.spawn(sh(sleeper.tree())).await.unwrap();
    sleeper.until_there_are(Sleeper::TREE).await;
    drop(child);
    sleeper.until_there_are(0).await;
    assert_prints(&sandbox.exec(sh("cat f")).await.unwrap(), "kept\n");
}

#[tokio::test]
async fn stop_and_shutdown_return_when_nothing_is_left() {
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let cgroups = OfLauncher::new(process::launcher());
    for is_shutdown in [false, true] {
        let sandbox = stockade.sandbox(&policy()).await.unwrap();
        let child = sandbox.spawn(sh(format!("echo before; {}", sleeper.tree()))).await.unwrap();
        sleeper.until_there_are(Sleeper::TREE).await;
        assert_ne!(cgroups.count(), 0);
        if is_shutdown {
            stockade.clone().shutdown().await
        } else {
            sandbox.stop().await
        }
        assert_eq!((sleeper.count(), cgroups.count()), (0, 0));
        let out = child.wait().await.unwrap();
        assert_eq!((out.status, &*out.stdout.text()), (Status::Cancelled, "before\n"));
        assert_eq!(sandbox.exec(sh("true")).await.unwrap_err().code(), ErrorCode::NotFound);
    }
}

#[tokio::test]
async fn exits_timeouts_and_dropped_futures_return_to_the_baseline() {
    if support::ran_in_own_process() {
        return;
    }
    let own = std::process::id();
    let before_launcher = process::descriptors(own);
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let launcher = process::launcher();
    let cgroups = OfLauncher::new(launcher);
    let sandbox = stockade.sandbox(&policy()).await.unwrap();
    let init = process::children(launcher)[0];
    let census = || {
        let descriptors = [own, launcher].map(process::descriptors);
        (descriptors, cgroups.count(), process::children(launcher), process::children(init), sleeper.count())
    };
    let baseline = census();

    let mut jobs = tokio::task::JoinSet::new();
    for index in 0..64 {
        let (stockade, sandbox) = (stockade.clone(), sandbox.clone());
        let moment = Duration::from_millis(index + 1);
        let (command, deadline) = match index / 2 % 4 {
            0 => (sh(format!("{sleeper} & exit 3")), Duration::MAX),
            1 => (sh(sleeper.tree()).limits(Limits::new().timeout(moment)), Duration::MAX),
            2 => (Command::new("no-such-program"), Duration::MAX),
            _ => (sh(sleeper.tree()), moment),
        };
        let job = async move {
            if index % 2 == 0 { stockade.run(&policy(), command).await } else { sandbox.exec(command).await }
        };
        jobs.spawn(async move {
            let outcome = tokio::time::timeout(deadline, job).await.ok();
            let expected = [Some(Ok(3)), Some(Ok(124)), Some(Err(ErrorCode::ProgramNotFound)), None];
            let outcome = outcome.map(|result| result.map(|out| out.exit_code).map_err(|error| error.code()));
            assert_eq!(outcome, expected[usize::try_from(index / 2 % 4).unwrap()]);
        });
        if jobs.len() == 8 {
            jobs.join_next().await.unwrap().unwrap();
        }
    }
    jobs.join_all().await;
    until("all is as it was", || census() == baseline).await;

    drop((stockade, sandbox));
    until("the launcher is reaped", || process::own_children().is_empty()).await;
    assert_eq!((process::descriptors(own), cgroups.count()), (before_launcher, 0));
}

#[tokio::test]
async fn a_killed_launcher_is_replaced_and_what_it_left_is_swept() {
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let launcher = process::launcher();
    let cgroups = OfLauncher::new(launcher);
    let _idle = stockade.sandbox(&policy()).await.unwrap();
    let sandbox = stockade.sandbox(&policy()).await.unwrap();
    let child = sandbox.spawn(sh(sleeper.tree())).await.unwrap();
    sleeper.until_there_are(Sleeper::TREE).await;
    assert_ne!(cgroups.count(), 0);

    process::signal(launcher, Signal::KILL);
    assert_eq!(child.wait().await.unwrap_err().code(), ErrorCode::NotFound);
    sleeper.until_there_are(0).await;
    until("the launcher is dead", || !process::is_alive(launcher)).await;
    assert_prints(&stockade.run(&policy(), sh("echo again")).await.unwrap(), "again\n");
    assert_eq!(sandbox.exec(sh("true")).await.unwrap_err().code(), ErrorCode::NotFound);
    until("its cgroups are swept", || cgroups.count() == 0).await;
}

#[tokio::test]
async fn deadlines_depend_on_neither_the_caller_nor_init() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let limits = Limits::new().timeout(Duration::from_secs(1));
    let init = process::children(process::launcher())[0];
    let child = sandbox.spawn(Command::new("sleep").arg("300").limits(limits)).await.unwrap();
    process::signal(init, Signal::STOP);
    // This blocks the runtime.
    support::wait_until("the guest is dead", || !process::children(init).into_iter().any(process::is_alive));
    process::signal(init, Signal::CONT);
    assert_eq!(child.wait().await.unwrap().status, Status::TimedOut);
}

#[tokio::test]
async fn a_killed_init_ends_only_its_own_sandbox() {
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let doomed = stockade.sandbox(&policy()).await.unwrap();
    let init = process::children(process::launcher())[0];
    let spared = stockade.sandbox(&policy()).await.unwrap();
    let child = doomed.spawn(sh(sleeper.tree())).await.unwrap();
    sleeper.until_there_are(Sleeper::TREE).await;
    process::signal(init, Signal::KILL);
    assert_eq!(child.wait().await.unwrap_err().code(), ErrorCode::Internal);
    assert_eq!(sleeper.count(), 0);
    assert_prints(&spared.exec(sh("echo fine")).await.unwrap(), "fine\n");
}
