//! Talking to a command while it runs.

use stockade::{Child, Command, ErrorCode, Event, Limits, Status};

use crate::support::conversation::tell;
use crate::support::process::Sleeper;
use crate::{assert_prints, policy, sh, support};

async fn spawn(command: Command) -> Child {
    support::stockade().await.sandbox(&policy()).await.unwrap().spawn(command).await.unwrap()
}

async fn hear(child: &mut Child) -> (&'static str, String) {
    match child.next_event().await {
        Some(Event::Stdout(chunk)) => ("out", chunk.text().into()),
        Some(Event::Stderr(chunk)) => ("err", chunk.text().into()),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_task_can_be_spawned_in_a_sandbox_that_ends_with_it() {
    let (stockade, sleeper) = (support::stockade().await, Sleeper::new());
    let mut child = stockade.spawn(&policy(), sh(format!("{sleeper} & read a; echo $a"))).await.unwrap();
    tell(&child, "one\n").await;
    assert_eq!(hear(&mut child).await, ("out", "one\n".into()));
    assert_prints(&child.wait().await.unwrap(), "one\n");
    assert_eq!(sleeper.count(), 0);

    let missing = stockade.spawn(&policy(), Command::new("absent")).await.unwrap_err();
    assert_eq!(missing.code(), ErrorCode::ProgramNotFound);
}

#[tokio::test]
async fn a_build_that_fails_gives_its_own_error_to_a_task_that_was_sent_meanwhile() {
    let (stockade, policy) = (support::stockade().await, policy().read_at("/usr", "/usr/lib/absent"));
    // The task reaches the launcher before, during or after the failure.
    for _ in 0..20 {
        let (run, spawn) = tokio::join!(stockade.run(&policy, sh("")), stockade.spawn(&policy, sh("")));
        for error in [run.unwrap_err(), spawn.unwrap_err()] {
            assert_eq!(error.code(), ErrorCode::InvalidPolicy, "{error}");
        }
    }
}

#[tokio::test]
async fn events_come_live_and_the_result_has_them_too() {
    let mut child = spawn(sh("read a; echo $a; read b; echo $b >&2; cat; echo end")).await;
    tell(&child, "one\n").await;
    assert_eq!(hear(&mut child).await, ("out", "one\n".into()));
    tell(&child, "two\n").await;
    assert_eq!(hear(&mut child).await, ("err", "two\n".into()));
    child.stdin = None;
    assert_eq!(hear(&mut child).await, ("out", "end\n".into()));
    assert_eq!(child.next_event().await, None);
    let out = child.wait().await.unwrap();
    assert_prints(&out, "one\nend\n");
    assert_eq!(out.stderr.text(), "two\n");
}

#[tokio::test]
async fn a_character_split_across_two_writes_arrives_whole() {
    let mut child = spawn(sh(r"printf 'a\342\202'; read go; printf '\254b'")).await;
    assert_eq!(hear(&mut child).await.1, "a");
    tell(&child, "\n").await;
    assert_eq!(hear(&mut child).await.1, "€b");
    assert_prints(&child.wait().await.unwrap(), "a€b");
}

#[tokio::test]
async fn events_carry_every_byte_whatever_the_result_keeps() {
    let sent: Vec<u8> = (0..=250).cycle().take(3 << 20).collect();
    let mut child = spawn(Command::new("cat").limits(Limits::new().output(10))).await;
    let stdin = child.stdin.take().unwrap();
    let mut heard = Vec::<u8>::new();
    let listen = async {
        while let Some(Event::Stdout(chunk)) = child.next_event().await {
            heard.extend(chunk.bytes());
        }
    };
    let bytes = &sent;
    tokio::join!(async move { stdin.write(bytes).await.unwrap() }, listen);
    assert!(heard == sent, "{} bytes came back", heard.len());
    assert_eq!(child.wait().await.unwrap().stdout.bytes().len(), 10);
}

#[tokio::test]
async fn input_that_is_never_read_holds_nothing_up() {
    assert_prints(&crate::run(sh("echo done").stdin(vec![0; 4 << 20])).await, "done\n");
    let child = spawn(sh("true")).await;
    let error = child.stdin.as_ref().unwrap().write(vec![0; 4 << 20]).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::NotFound);
    assert_prints(&child.wait().await.unwrap(), "");
}

#[tokio::test]
async fn a_signal_can_be_handled_or_fatal() {
    // It spins, because a shell that gets the signal just before a read runs the trap only after it.
    let mut child = spawn(sh("trap 'echo caught' USR1; echo ready; while :; do :; done")).await;
    assert_eq!(hear(&mut child).await.1, "ready\n");
    for wrong in [0, -1, 65] {
        assert_eq!(child.signal(wrong).unwrap_err().code(), ErrorCode::InvalidRequest);
    }
    child.signal(libc::SIGUSR1).unwrap();
    assert_eq!(hear(&mut child).await.1, "caught\n");
    child.signal(libc::SIGHUP).unwrap();
    let out = child.wait().await.unwrap();
    assert_eq!((out.status, out.signal, out.exit_code), (Status::Signaled, Some(1), 129));
}

#[tokio::test]
async fn cancelling_asks_first_and_then_kills() {
    for (trap, exit_code, said) in [("-", 143, ""), ("'echo bye; exit 3'", 3, "bye\n"), ("''", 137, "")] {
        let sleeper = Sleeper::new();
        let child = spawn(sh(format!("trap {trap} TERM; {}", sleeper.tree()))).await;
        sleeper.until_there_are(Sleeper::TREE).await;
        child.cancel();
        let out = child.wait().await.unwrap();
        assert_eq!((out.status, out.exit_code, &*out.stdout.text()), (Status::Cancelled, exit_code, said));
        assert_eq!(sleeper.count(), 0);
    }
}

#[tokio::test]
async fn cancelling_after_the_end_changes_nothing() {
    let mut child = spawn(sh("true")).await;
    assert_eq!(child.next_event().await, None);
    child.cancel();
    child.signal(libc::SIGKILL).unwrap();
    assert_prints(&child.wait().await.unwrap(), "");
}

#[tokio::test]
async fn a_command_whose_events_wait_still_times_out() {
    let limits = Limits::new().timeout(std::time::Duration::from_millis(500));
    let sleeper = Sleeper::new();
    let mut child = spawn(sh(format!("{sleeper} & yes")).limits(limits)).await;
    // Writing fails only once the command has ended.
    while child.stdin.as_ref().unwrap().write([0; 4096]).await.is_ok() {}
    assert_eq!(sleeper.count(), 0);
    let mut heard = 0;
    while let Some(Event::Stdout(chunk)) = child.next_event().await {
        heard += chunk.bytes().len() as u64;
    }
    let out = child.wait().await.unwrap();
    assert_eq!((out.status, out.stdout.written()), (Status::TimedOut, heard));
}

#[tokio::test]
async fn a_server_lives_through_other_commands() {
    for builder in [support::builder(), support::builder().without(stockade::Layer::Cgroup)] {
        let sandbox = builder.build().await.unwrap().sandbox(&policy()).await.unwrap();
        let (server, stray) = (Sleeper::new(), Sleeper::new());
        let _child = sandbox.spawn(sh(server.tree())).await.unwrap();
        server.until_there_are(Sleeper::TREE).await;
        let other = sandbox.spawn(sh(format!("setsid {stray} & cat"))).await.unwrap();
        stray.until_there_are(1).await;
        assert_prints(&other.wait().await.unwrap(), "");
        stray.until_there_are(0).await;
        assert_eq!(server.count(), Sleeper::TREE);
    }
}

#[tokio::test]
async fn a_sandbox_runs_64_commands_at_once_and_refuses_the_next() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let mut children = Vec::new();
    for _ in 0..64 {
        children.push(sandbox.spawn(Command::new("cat")).await.unwrap());
    }
    assert_eq!(sandbox.exec(sh("true")).await.unwrap_err().code(), ErrorCode::OverQuota);
    assert_prints(&children.pop().unwrap().wait().await.unwrap(), "");
    assert_prints(&sandbox.exec(sh("echo room")).await.unwrap(), "room\n");
}
