//! What a command leaves running.

use std::time::Duration;

use stockade::{Limit, Snapshots, Status};

use super::*;

async fn leave(sandbox: &Sandbox, line: &str) -> BackgroundProcess {
    let out = sh(sandbox, line).await;
    assert!(out.notes.is_empty(), "{out:#?}");
    sandbox.process(&out.background.expect("nothing was kept")).unwrap()
}

#[tokio::test]
async fn by_default_it_is_ended_and_a_note_says_how_to_keep_it() {
    let sandbox = sandbox(&policy()).await;
    let out = sh(&sandbox, "sleep 600 &").await;
    assert!(out.success() && out.background.is_none());
    assert!(out.notes[0].text.contains(r#"background = "keep""#), "{out:#?}");
    assert_eq!(out.notes(&policy()), out.notes);
    assert_eq!(count(&sandbox, "sleep").await, 0);
    assert!(sh(&sandbox, "sleep 0.01 & wait").await.notes.is_empty());
}

#[tokio::test]
async fn it_is_kept_with_its_later_output_until_the_last_process_ends() {
    let sandbox = sandbox(&keeping()).await;
    let out = sh(&sandbox, "mkfifo go; nohup sh -c 'cat go; seq 100000' & echo early; exit 4").await;
    assert_eq!((out.exit_code, &*out.stdout.text()), (4, "early\n"));
    let process = sandbox.process(&out.background.unwrap()).unwrap();
    assert!(process.is_running() && process.command().starts_with("mkfifo go"));
    assert!(sh(&sandbox, "echo late >go").await.background.is_none());
    let end = process.wait().await.unwrap();
    assert_eq!((end.status, end.exit_code), (Status::Exited, 4));
    let printed = text(&process.read(0).events);
    assert!(printed.starts_with("late\n1\n") && printed.ends_with("\n100000\n"));
}

#[tokio::test]
async fn a_daemon_gets_signals_and_is_killed_if_it_ignores_a_stop() {
    let sandbox = sandbox(&keeping()).await;
    let daemon = "trap 'echo usr1' USR1; trap '' TERM; echo >ready; while :; do sleep 0.1; done";
    let process = leave(&sandbox, &format!("mkfifo ready; setsid bash -c \"{daemon}\" & cat ready")).await;
    process.signal(libc::SIGUSR1).unwrap();
    until_printed(&process, "usr1").await;
    assert_eq!(process.stop().await.unwrap().status, Status::Cancelled);
    assert_eq!(count(&sandbox, "bash").await + count(&sandbox, "sleep").await, 0);
}

#[tokio::test]
async fn a_command_that_does_not_end_by_itself_keeps_nothing() {
    let sandbox = sandbox(&keeping()).await;
    let line = Command::shell("trap 'exit 0' TERM; setsid sleep 600 & echo started; wait");
    let late =
        sandbox.exec(line.clone().limits(Limits::new().timeout(Duration::from_millis(300)))).await.unwrap();
    assert_eq!((late.status, late.background), (Status::TimedOut, None));
    let mut child = sandbox.spawn(line.clone()).await.unwrap();
    child.next_event().await;
    child.cancel();
    assert_eq!(child.wait().await.unwrap().background, None);
    assert_eq!(count(&sandbox, "sleep").await, 0);
    sandbox.spawn(line).await.unwrap().next_event().await;
    until_count(&sandbox, "sleep", 0).await;
    assert!(sandbox.processes().is_empty());
}

#[tokio::test]
async fn kept_processes_stay_under_the_filter_and_the_limits() {
    let limits = Limits::new().memory(64 << 20).processes(8).cpu_time(Duration::from_secs(5));
    let sandbox = sandbox(&keeping().limits(limits)).await;
    let code = "import ctypes, os, time\n\
                open('go').read()\n\
                libc = ctypes.CDLL(None, use_errno=True)\n\
                print(libc.unshare(0x10000001), ctypes.get_errno())\n\
                try:\n  for _ in range(32): os.fork() or (time.sleep(1), os._exit(0))\n\
                except OSError: b'x' * (256 << 20)";
    let process = leave(&sandbox, &format!("mkfifo go; python3 -c \"{code}\" &")).await;
    sh(&sandbox, "echo >go").await;
    let out = process.wait().await.unwrap();
    assert_eq!((&*out.stdout.text(), &*out.denials[0].name), ("-1 1\n", "unshare"));
    assert_eq!(out.limits_hit, [Limit::Memory, Limit::Processes]);

    let spin = Command::shell("mkfifo spin; { read <spin; while :; do :; done; } &");
    let out = sandbox.exec(spin.limits(Limits::new().cpu_time(Duration::from_millis(500)))).await.unwrap();
    sh(&sandbox, "echo >spin").await;
    assert_eq!(
        sandbox.process(&out.background.unwrap()).unwrap().wait().await.unwrap().status,
        Status::CpuLimit
    );
}

#[tokio::test]
async fn kept_processes_are_paused_for_a_save() {
    let (stockade, folder) = (support::stockade().await, tempfile::tempdir().unwrap());
    let (sandbox, snapshots) =
        (stockade.sandbox(&keeping()).await.unwrap(), Snapshots::open(&folder).unwrap());
    let mover = "import os\nwhile True: os.rename('a/f', 'z/f'); os.rename('z/f', 'a/f')";
    let process =
        leave(&sandbox, &format!("mkdir a m z; touch a/f m/{{1..300}}; python3 -c \"{mover}\" &")).await;
    for _ in 0..8 {
        let saved = snapshots.save(&sandbox).await.unwrap();
        let resumed = snapshots.resume(&stockade, &policy(), &saved.id).await.unwrap();
        assert_prints(&sh(&resumed, "find a z -type f | wc -l").await, "1\n");
    }
    assert!(process.is_running());
}

#[tokio::test]
async fn beyond_the_cap_it_is_ended_with_a_note() {
    support::raise_open_file_limit();
    let sandbox = sandbox(&keeping()).await;
    for _ in 0..32 {
        leave(&sandbox, "sleep 600 &").await;
    }
    let out = sh(&sandbox, "sleep 600 &").await;
    assert!(out.background.is_none() && out.notes[0].text.contains("32 background processes"), "{out:#?}");
    until_count(&sandbox, "sleep", 32).await;
}

#[tokio::test]
async fn a_terminal_outlasts_its_command() {
    let sandbox = sandbox(&keeping()).await;
    let line = "trap '' HUP; mkfifo go; cat go & printf %10000s early";
    let out = sandbox.exec(Command::shell(line).terminal(24, 80)).await.unwrap();
    assert_prints(&out, &format!("{:>10000}", "early"));
    sh(&sandbox, "echo late >go").await;
    until_printed(&sandbox.process(&out.background.unwrap()).unwrap(), "late").await;
}

#[tokio::test]
async fn a_sandbox_for_one_task_keeps_nothing() {
    let out = support::stockade().await.run(&keeping(), Command::shell("sleep 600 &")).await.unwrap();
    assert!(out.success() && out.background.is_none() && out.notes.is_empty(), "{out:#?}");
}

#[tokio::test]
async fn kept_processes_are_held_to_the_allowance_of_uncharged_memory() {
    let sandbox = sandbox(&keeping().limits(Limits::new().memory(32 << 20))).await;
    // About 100 MiB of netlink replies, which no cgroup is charged for.
    let code = "import socket, struct, time\n\
                open('go').read()\n\
                request = struct.pack('IHHIIBBHiII', 32, 18, 1, 1, 0, 0, 0, 0, 1, 0, 0)\n\
                sockets = [socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) for _ in range(500)]\n\
                for netlink in sockets * 100: netlink.send(request)\n\
                time.sleep(60)";
    let process = leave(&sandbox, &format!("mkfifo go; python3 -c \"{code}\" &")).await;
    sh(&sandbox, "echo >go").await;
    assert_eq!(process.wait().await.unwrap().status, Status::MemoryLimit);
}

#[tokio::test]
async fn it_is_listed_and_served_while_its_commands_events_wait() {
    let sandbox = sandbox(&keeping()).await;
    let line = "sleep 600 & for n in 1 2 3 4 5 6 7 8; do echo $n; sleep 0.02; done";
    let mut child = sandbox.spawn(Command::shell(line)).await.unwrap();
    support::until("it is kept", || !sandbox.processes().is_empty()).await;
    let mut events = Vec::new();
    while let Some(event) = child.next_event().await {
        events.push(event);
    }
    assert_eq!(text(&events), "1\n2\n3\n4\n5\n6\n7\n8\n");
    assert_eq!(child.wait().await.unwrap().background.as_deref(), Some(sandbox.processes()[0].id()));
}

#[tokio::test]
async fn an_interpreter_still_gets_one_timeout_of_cpu_time_between_cells() {
    let sandbox = sandbox(&keeping().limits(Limits::new().timeout(Duration::from_secs(3)))).await;
    let python = sandbox.interpreter();
    let spin = "import threading\nthreading.Thread(target=exec, args=['while True: pass']).start()";
    assert!(python.run(spin).await.unwrap().success());
    until_count(&sandbox, "python3", 0).await;
    assert!(python.run("1").await.unwrap().state_lost);
}
