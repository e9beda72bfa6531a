//! Which limits a cell survives, and what the result says when it does not.

use std::time::Duration;

use stockade::{Cell, CellStatus, Command, ErrorCode, Limit, Limits, OnOutputLimit};

use crate::support::process::Sleeper;
use crate::support::until;
use crate::{assert_lost, ok, policy, start, start_under, value};

const SHORT: Duration = Duration::from_millis(300);

#[tokio::test]
async fn a_timeout_interrupts_the_cell_and_keeps_the_state() {
    let python = start(Limits::new()).await;
    ok(&python, "import asyncio, os, time").await;
    for wait in ["while True: pass", "time.sleep(500)", "await asyncio.sleep(500)", "os.system('sleep 500')"]
    {
        let out = python.run(Cell::new(format!("print('begun')\n{wait}")).timeout(SHORT)).await.unwrap();
        assert_eq!(
            (out.status, out.state_lost, &*out.stdout.text()),
            (CellStatus::TimedOut, false, "begun\n")
        );
        assert_eq!(value(&python, "await asyncio.sleep(0.01, kept)").await, "42");
    }
    // However the interrupt and the end of a cell race, the next one is not hit.
    for _ in 0..10 {
        let out = python.run(Cell::new("time.sleep(0.001)").timeout(Duration::from_millis(1))).await.unwrap();
        assert!(!out.state_lost, "{out:#?}");
        ok(&python, "time.sleep(0.01)").await;
    }
}

#[tokio::test]
async fn a_cell_that_ignores_the_interrupt_is_killed() {
    let python = start(Limits::new()).await;
    let deaf = "import signal, time; print('begun'); signal.signal(2, signal.SIG_IGN); time.sleep(500)";
    let out = python.run(Cell::new(deaf).timeout(SHORT)).await.unwrap();
    assert_eq!(out.stdout.text(), "begun\n");
    assert_lost(&python, &out, CellStatus::TimedOut).await;
}

#[tokio::test]
async fn dropping_a_call_interrupts_its_cell_and_dropping_the_interpreter_kills_it() {
    let (_sandbox, python) = start_under(&policy(Limits::new())).await;
    let sleeper = Sleeper::new();
    tokio::select! {
        out = python.run(format!("import os; os.system('{sleeper}')")) => panic!("{out:#?}"),
        () = until("it sleeps", || sleeper.count() == 1) => {}
    }
    assert_eq!((value(&python, "kept").await, sleeper.count()), ("42".into(), 0));
    ok(&python, &format!("os.system('{sleeper} &')")).await;
    until("it sleeps again", || sleeper.count() == 1).await;
    drop(python);
    until("it is gone", || sleeper.count() == 0).await;
}

#[tokio::test]
async fn running_out_of_memory_loses_the_state_unless_a_child_does_it() {
    let python = start(Limits::new().memory(64 << 20)).await;
    let hog = "[bytes([1]) * (1 << 20) for _ in range(256)]";
    let out = ok(&python, &format!("import os, sys; os.system(sys.executable + ' -c \"{hog}\"')")).await;
    assert_eq!(out.limits_hit, [Limit::Memory]);
    assert_eq!(ok(&python, "kept").await.limits_hit, []);
    assert_lost(&python, &python.run(format!("x = {hog}")).await.unwrap(), CellStatus::MemoryLimit).await;
}

#[tokio::test]
async fn each_cell_has_the_whole_cpu_time() {
    // Starting Python has to fit too.
    let limit = if std::env::var_os("STOCKADE_EMULATED").is_some() { 5 } else { 1 };
    let python = start(Limits::new().cpu_time(Duration::from_secs(limit))).await;
    ok(&python, "import time\ndef burn(s):\n    end = time.process_time() + s\n    while time.process_time() < end: pass").await;
    for _ in 0..3 {
        ok(&python, &format!("burn(0.4 * {limit})")).await;
    }
    assert_lost(&python, &python.run(format!("burn(5 * {limit})")).await.unwrap(), CellStatus::CpuLimit)
        .await;
}

#[tokio::test]
async fn an_exit_or_a_crash_is_told_once_whenever_it_came() {
    let (sandbox, python) = start_under(&policy(Limits::new())).await;
    for (code, status) in [("import os; os._exit(3)", 3), ("import os; os.kill(os.getpid(), 11)", 139)] {
        let out = python.run(code).await.unwrap();
        assert_eq!(out.exit_code, Some(status));
        assert_lost(&python, &out, CellStatus::Died).await;
    }
    let sleeper = Sleeper::new();
    ok(&python, &format!("import os; os.system('({sleeper}; kill -9 %d) &' % os.getpid())")).await;
    until("it sleeps", || sleeper.count() == 1).await;
    crate::support::process::signal(sleeper.pids()[0], rustix::process::Signal::KILL);
    let alone = Command::shell("while grep -qs '^python' /proc/[0-9]*/comm; do sleep 0.01; done; sleep 0.2");
    assert!(sandbox.exec(alone).await.unwrap().success());
    let out = python.run("fresh = 1").await.unwrap();
    assert_eq!((out.status, out.state_lost, out.exit_code), (CellStatus::Ok, true, None));
    assert_eq!(value(&python, "fresh").await, "1");
}

#[tokio::test]
async fn a_disk_with_one_inode_left_is_full() {
    let python = start(Limits::new().disk(1 << 20)).await;
    python.run("import os\nfor n in range(2000): open(str(n), 'w').close()").await.unwrap();
    for (free, expected) in [(1, &[Limit::Disk][..]), (2, &[])] {
        let out = ok(&python, &format!("os.remove('{free}'); os.statvfs('.').f_ffree")).await;
        assert_eq!((out.value.unwrap().text, &*out.limits_hit), (free.to_string(), expected));
    }
}

#[tokio::test]
async fn each_cell_has_its_own_output_limit_and_refusals() {
    let limits = Limits::new().output(4096).disk(1 << 20).processes(4);
    let python = start(limits).await;
    let out = ok(&python, "print('a' * 5000); 'b' * 5000").await;
    assert!(out.truncated && out.stdout.is_truncated() && out.limits_hit == [Limit::Output]);
    assert!(out.value.unwrap().text.contains("bytes truncated"));
    let out = python.run("import os; os.chroot('')").await.unwrap();
    assert_eq!((&*out.denials[0].name, out.truncated), ("chroot", false));
    let out = python.run("open('big', 'wb').write(bytes(2 << 20))").await.unwrap();
    assert_eq!((out.limits_hit, out.denials), (vec![Limit::Disk], vec![]));
    let out = python.run("os.remove('big')\nfor _ in range(9): os.fork() or os._exit(0)").await.unwrap();
    assert!(out.notes(&policy(limits))[0].text.ends_with("refused at the limit of 4"), "{out:#?}");

    let python = start(limits.on_output_limit(OnOutputLimit::Kill)).await;
    assert_lost(&python, &python.run("print('a' * 5000)").await.unwrap(), CellStatus::OutputLimit).await;
}

#[tokio::test]
async fn an_interpreter_at_rest_has_no_deadline_and_leaves_its_sandbox_idle() {
    let timeout = Duration::from_secs(3);
    let (_, python) = start_under(&policy(Limits::new().timeout(timeout))).await;
    tokio::time::sleep(timeout + Duration::from_millis(2500)).await;
    assert_eq!(value(&python, "kept").await, "42");

    let (sandbox, python) = start_under(&policy(Limits::new()).idle_timeout(Duration::from_secs(1))).await;
    ok(&python, "import time; time.sleep(1.5)").await;
    until("the sandbox stops", || sandbox.is_stopped()).await;
    assert_eq!(python.run("1").await.unwrap_err().code(), ErrorCode::NotFound);
}

#[tokio::test]
async fn a_bad_cell_is_refused_and_costs_no_state() {
    let python = start(Limits::new()).await;
    let cells = [
        (Cell::new("#".repeat((4 << 20) + 1)), "4 MiB"),
        (Cell::new("1").timeout(Duration::ZERO), "at least 1ms"),
        (Cell::new("1").timeout(Duration::MAX), "can only narrow"),
    ];
    for (cell, why) in cells {
        assert!(python.run(cell).await.unwrap_err().to_string().contains(why));
    }
    assert_eq!(value(&python, &format!("{}\nkept", "#".repeat((4 << 20) - 5))).await, "42");

    let sandbox =
        crate::support::stockade().await.sandbox(&policy(Limits::new().memory(2 << 20))).await.unwrap();
    let error = sandbox.interpreter().run("1").await.unwrap_err().to_string();
    assert!(error.contains("did not start") && error.contains("memory limit of 2MiB"), "{error}");
}
