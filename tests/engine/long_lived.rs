//! One sandbox through many commands, until its own time is up.

use std::time::Duration;

use stockade::{Command, ErrorCode, Limit, Limits, Policy, Program, Sandbox, Status};

use crate::support::process::Sleeper;
use crate::support::until;
use crate::{MIB, assert_prints, policy, sh, support};

const SECOND: Duration = Duration::from_secs(1);

async fn sandbox(policy: Policy) -> Sandbox {
    support::stockade().await.sandbox(&policy).await.unwrap()
}

async fn assert_stopped_at(sandbox: &Sandbox, key: &str) {
    tokio::time::timeout(support::WAIT_TIMEOUT, sandbox.stopped()).await.unwrap();
    for error in [sandbox.exec(sh("true")).await.unwrap_err(), sandbox.read_file("a").await.unwrap_err()] {
        assert_eq!(error.code(), ErrorCode::NotFound);
        assert!(error.to_string().contains(key), "{error}");
    }
}

#[tokio::test]
async fn commands_at_once_each_get_their_own_verdict() {
    let sandbox = sandbox(policy().limits(Limits::new().disk(4 * MIB))).await;
    let survivor = sandbox.spawn(sh("read line; echo $line")).await.unwrap();
    let hog = Command::new("dd").args(["if=/dev/zero", "of=/dev/null", "bs=32M", "count=1"]);
    let (slow, big, full) = tokio::join!(
        sandbox.exec(sh("sleep 300").limits(Limits::new().timeout(SECOND))),
        sandbox.exec(hog.limits(Limits::new().memory(8 * MIB))),
        sandbox.exec(sh("head -c 8M /dev/zero > full")),
    );
    assert_eq!([slow.unwrap().status, big.unwrap().status], [Status::TimedOut, Status::MemoryLimit]);
    assert_eq!(full.unwrap().limits_hit, [Limit::Disk]);

    assert_prints(&sandbox.exec(sh("rm full; echo again > a; cat a")).await.unwrap(), "again\n");
    survivor.stdin.as_ref().unwrap().write("alive\n").await.unwrap();
    let out = survivor.wait().await.unwrap();
    assert_prints(&out, "alive\n");
    assert!(out.limits_hit.is_empty() && out.usage.peak_memory_bytes < Some(8 * MIB), "{out:#?}");
}

#[tokio::test]
async fn dropping_one_future_kills_its_whole_tree_and_no_other_command() {
    let (sandbox, doomed, spared) = (sandbox(policy()).await, Sleeper::new(), Sleeper::new());
    let _neighbour = sandbox.spawn(sh(spared.tree())).await.unwrap();
    spared.until_there_are(Sleeper::TREE).await;
    tokio::select! {
        out = sandbox.exec(sh(doomed.tree())) => panic!("{out:#?}"),
        () = doomed.until_there_are(Sleeper::TREE) => {}
    }
    doomed.until_there_are(0).await;
    assert_prints(&sandbox.exec(sh("echo usable")).await.unwrap(), "usable\n");
    assert_eq!(spared.count(), Sleeper::TREE);
}

#[tokio::test]
async fn the_lifetime_ends_a_running_command_with_its_output() {
    let (sandbox, sleeper) = (sandbox(policy().lifetime(5 * SECOND)).await, Sleeper::new());
    let command = sh(format!("echo before; {}", sleeper.tree()));
    let out = sandbox.exec(command).await.unwrap();
    assert_eq!((out.status, out.stdout.text().as_ref(), sleeper.count()), (Status::TimedOut, "before\n", 0));
    assert_stopped_at(&sandbox, "lifetime").await;
}

#[tokio::test]
async fn the_idle_timeout_waits_for_the_last_command() {
    let sandbox = sandbox(policy().idle_timeout(2 * SECOND)).await;
    assert_prints(&sandbox.exec(sh("sleep 3; echo busy")).await.unwrap(), "busy\n");
    assert_prints(&sandbox.exec(sh("echo soon")).await.unwrap(), "soon\n");
    assert_stopped_at(&sandbox, "idle_timeout").await;
}

#[test]
fn a_policy_sets_both_times() {
    let policy: Policy = "[sandbox]\nlifetime = '90m'\nidle_timeout = 600".parse().unwrap();
    assert!(policy.to_string().contains("[sandbox]\nlifetime = \"90m\"\nidle_timeout = \"10m\""), "{policy}");
    for (text, said) in
        [("lifetime = 0", "at least 1ms"), ("idle = 1", "\"idle_timeout\""), ("lifetime = 'x'", "line 2")]
    {
        let error = format!("[sandbox]\n{text}").parse::<Policy>().unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
    }
}

#[tokio::test]
async fn a_program_uses_the_workspace_and_leaves_nothing_of_its_own() {
    let (sandbox, sleeper) = (sandbox(policy()).await, Sleeper::new());
    sandbox.write_file("lib.py", "answer = 42").await.unwrap();
    drop(sandbox.spawn(Program::new("bash", sleeper.to_string())).await.unwrap());
    until("the dropped program is dead", || sleeper.count() == 0).await;
    tokio::task::yield_now().await;
    assert_prints(
        &sandbox.exec(Program::new("python", "import lib; print(lib.answer)")).await.unwrap(),
        "42\n",
    );
    assert_prints(&sandbox.exec(sh("find . /run/stockade -mindepth 1")).await.unwrap(), "./lib.py\n");
}

#[tokio::test]
async fn a_programs_folder_that_cannot_be_removed_at_once_goes_later() {
    let (sandbox, sleeper) = (sandbox(policy()).await, Sleeper::new());
    drop(sandbox.spawn(Program::new("bash", sleeper.to_string())).await.unwrap());
    until("the dropped program is dead", || sleeper.count() == 0).await;
    let mut others = Vec::new();
    while others.len() < 64 {
        match sandbox.spawn(Command::new("cat")).await {
            Ok(child) => others.push(child),
            // The dead program counts until it has been reaped.
            Err(error) => assert_eq!(error.code(), ErrorCode::OverQuota),
        }
    }
    assert_eq!(sandbox.exec(Program::new("bash", "true")).await.unwrap_err().code(), ErrorCode::OverQuota);
    for child in others {
        child.wait().await.unwrap();
    }
    assert_prints(&sandbox.exec(Program::new("bash", "true")).await.unwrap(), "");
    assert_prints(&sandbox.exec(sh("ls /run/stockade")).await.unwrap(), "");
}

#[tokio::test]
async fn a_snippet_runs_on_a_full_disk_and_can_free_it() {
    let sandbox = sandbox(policy().limits(Limits::new().disk(MIB))).await;
    for fill in ["mkdir x; head -c 2M /dev/zero > x/big", "mkdir x; cd x; touch $(seq 2000)"] {
        for (language, code) in [
            ("bash", "\u{feff}rm -r x\r\necho $1\r\n"),
            ("python", "\u{feff}import shutil, sys; shutil.rmtree('x'); print(sys.argv[1])"),
            ("javascript", "require('fs').rmSync('x', {recursive: true}); console.log(process.argv[2])"),
        ] {
            if !crate::support::has_language(language) {
                continue;
            }
            assert_eq!(sandbox.exec(sh(fill)).await.unwrap().limits_hit, [Limit::Disk]);
            // The way round gives no more room.
            let out = sandbox.exec(Program::new("bash", "echo more > /run/stockade/$$.more")).await.unwrap();
            assert!(out.stderr.text().contains("No space left"), "{out:#?}");
            let long = Program::new("bash", "#".repeat(200 << 10));
            assert_eq!(sandbox.exec(long).await.unwrap_err().code(), ErrorCode::TooLarge);

            let out = sandbox.exec(Program::new(language, code).arg("--freed")).await.unwrap();
            assert_prints(&out, "--freed\n");
            assert_eq!(out.limits_hit, []);
        }
    }
}

#[tokio::test]
async fn a_variable_can_be_left_out() {
    let command = sh("echo ${HOME-none} ${A-none} $LANG").env("A", "1").env_remove("A").env_remove("HOME");
    assert_prints(&crate::run(command.env_remove("LANG").env("LANG", "C")).await, "none none C\n");
}
