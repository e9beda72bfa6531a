//! `Sandbox::start`.

use std::time::Duration;

use stockade::{ErrorCode, Program, Status};

use super::*;

#[tokio::test]
async fn a_process_outlasts_its_handle_and_is_found_again() {
    let sandbox = sandbox(&policy()).await;
    let id = start(&sandbox, "read line; echo got $line; echo oops >&2; cat; exit 3").await.id().to_owned();
    let process = sandbox.process(&id).unwrap();
    assert!(process.is_running() && process.command().starts_with("read line;"));
    process.write("one\n").await.unwrap();
    until_printed(&process, "oops\n").await;
    let offset = process.read(0).next_offset;
    process.write("two\n").await.unwrap();
    process.close_stdin().await;
    let out = process.wait().await.unwrap();
    assert_eq!((out.exit_code, &*out.stdout.text(), &*out.stderr.text()), (3, "got one\ntwo\n", "oops\n"));
    let rest = process.read(offset);
    assert_eq!((&*text(&rest.events), rest.has_ended), ("two\n", true));
    assert_eq!(process.write("x").await.unwrap_err().code(), ErrorCode::InvalidRequest);
    assert_eq!(sandbox.processes()[0].wait().await.unwrap(), out);
    assert_eq!(sandbox.process("p99").unwrap_err().code(), ErrorCode::NotFound);
}

#[tokio::test]
async fn output_that_nobody_reads_never_blocks_and_is_bounded() {
    let sandbox = sandbox(&policy()).await;
    let process = start(&sandbox, "head -c 5000000 /dev/zero; echo end").await;
    assert!(process.wait().await.unwrap().success());
    let read = process.read(0);
    assert_eq!((read.next_offset, read.skipped), (5_000_004, 5_000_004 - (1 << 20)));
    assert!(text(&read.events).ends_with("\0end\n"));
    assert!(sandbox.memory_held().await.unwrap().unwrap() >= 2 << 20);
}

#[tokio::test]
async fn a_program_can_be_started_with_a_terminal_and_resized() {
    let sandbox = sandbox(&policy()).await;
    let code = "import os\nwhile input(): print(tuple(os.get_terminal_size()))";
    let process = sandbox.start(Program::new("python", code).terminal(24, 80)).await.unwrap();
    process.resize(30, 100);
    process.write("go\n").await.unwrap();
    until_printed(&process, "(100, 30)").await;
    process.signal(libc::SIGUSR1).unwrap();
    assert_eq!(process.wait().await.unwrap().signal, Some(libc::SIGUSR1));
}

#[tokio::test]
async fn only_a_policy_that_keeps_processes_lets_one_outlast_its_timeout() {
    let short = Limits::new().timeout(Duration::from_millis(200));
    let (killing, keeping) =
        (sandbox(&policy().limits(short)).await, sandbox(&keeping().limits(short)).await);
    let lasting = start(&keeping, "sleep 600").await;
    assert_eq!(start(&killing, "sleep 600").await.wait().await.unwrap().status, Status::TimedOut);
    let longer = Command::new("sleep").arg("600").limits(Limits::new().timeout(Duration::from_millis(400)));
    assert_eq!(killing.start(longer.clone()).await.unwrap_err().field(), Some("timeout"));
    assert_eq!(keeping.start(longer).await.unwrap().wait().await.unwrap().status, Status::TimedOut);
    assert_eq!(sh(&keeping, "sleep 600").await.status, Status::TimedOut);
    assert!(lasting.is_running());
}

#[tokio::test]
async fn the_count_of_processes_is_capped_and_old_results_are_forgotten() {
    support::raise_open_file_limit();
    let sandbox = sandbox(&policy()).await;
    let mut starts = tokio::task::JoinSet::new();
    for sandbox in std::iter::repeat_n(sandbox.clone(), 40) {
        starts.spawn(async move { sandbox.start(Command::new("cat")).await });
    }
    let refusals = Vec::from_iter(starts.join_all().await.into_iter().filter_map(Result::err));
    assert_eq!(refusals.len(), 8);
    assert!(
        refusals.iter().all(|error| error.code() == ErrorCode::OverQuota && error.to_string().contains("32"))
    );
    let first = sandbox.processes();
    for process in &first {
        assert_eq!(process.stop().await.unwrap().status, Status::Cancelled);
    }
    assert_eq!(sandbox.processes().len(), 32);
    start(&sandbox, "true").await.wait().await.unwrap();
    assert_eq!(sandbox.processes().len(), 32);
    assert!(sandbox.process(first[0].id()).is_err());

    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(3601)).await;
    assert!(sandbox.processes().is_empty());
}

#[tokio::test]
async fn a_start_that_fails_is_an_error_and_is_not_listed() {
    let sandbox = sandbox(&policy()).await;
    assert_eq!(sandbox.start(Command::new("nonesuch")).await.unwrap_err().code(), ErrorCode::ProgramNotFound);
    assert!(sandbox.processes().is_empty());
}

#[tokio::test]
async fn nothing_that_runs_in_the_background_keeps_a_dropped_sandbox_alive() {
    let sandbox = sandbox(&keeping()).await;
    sh(&sandbox, "setsid sleep 600 &").await;
    start(&sandbox, "sleep 600").await;
    sandbox.shell().run("sleep 600 &").await.unwrap();
    let (processes, forward) = (sandbox.processes(), sandbox.forward(8000).await.unwrap());
    drop(sandbox);
    assert_eq!(processes.len(), 2);
    for process in processes {
        assert_eq!(process.wait().await.unwrap().status, Status::Cancelled);
    }
    support::until("the port is closed", || std::net::TcpStream::connect(forward.address()).is_err()).await;
}

#[tokio::test]
async fn merged_output_keeps_its_order() {
    let sandbox = sandbox(&policy()).await;
    let out = sandbox.exec(Command::shell("echo 1; echo 2 >&2; echo 3").merge_output()).await.unwrap();
    assert_prints(&out, "1\n2\n3\n");
}

#[tokio::test]
async fn a_policys_working_directory_is_the_default() {
    let sandbox = sandbox(&policy().cwd("app")).await;
    sandbox.make_dir("app").await.unwrap();
    assert_prints(&sh(&sandbox, "pwd").await, "/workspace/app\n");
    assert_prints(&sandbox.shell().run("pwd").await.unwrap(), "/workspace/app\n");
    assert_prints(&sandbox.exec(Command::new("pwd").cwd(".")).await.unwrap(), "/workspace\n");
}

#[tokio::test]
async fn an_output_limit_that_kills_stays_where_the_policy_has_it() {
    let limits = Limits::new().output(3 << 20).on_output_limit(stockade::OnOutputLimit::Kill);
    let sandbox = sandbox(&policy().limits(limits)).await;
    assert!(start(&sandbox, "head -c 2M /dev/zero").await.wait().await.unwrap().success());
    assert_eq!(
        start(&sandbox, "head -c 4M /dev/zero").await.wait().await.unwrap().status,
        Status::OutputLimit
    );
}

#[tokio::test]
async fn a_sandbox_at_its_memory_limit_refuses_calls_as_over_quota() {
    let stage = Limits::new().memory(64 << 20);
    let stages = [stockade::Stage::Compile, stockade::Stage::Install];
    let small =
        stages.into_iter().fold(policy().limits(stage.disk(1 << 20)), |all, it| all.stage_limits(it, stage));
    let sandbox = sandbox(&small).await;
    for _ in 0..5 {
        start(&sandbox, "for _ in $(seq 200); do dd if=/dev/zero of=/dev/null bs=50M count=3; done").await;
    }
    for _ in 0..60 {
        let error = sandbox.exec(Command::new("true")).await.err();
        assert!(error.as_ref().is_none_or(|error| error.code() == ErrorCode::OverQuota), "{error:?}");
    }
}
