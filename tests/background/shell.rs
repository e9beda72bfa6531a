//! The lasting shell.

use std::time::Duration;

use stockade::{ErrorCode, Limit, Shell, ShellCommand, Status};

use super::*;

async fn shell_with_state(policy: &Policy) -> (Sandbox, Shell) {
    let sandbox = sandbox(policy).await;
    let shell = sandbox.shell();
    assert_prints(&run(&shell, "cd /tmp; export A=1; declare -a b=(2); f() { echo 3; }").await, "");
    (sandbox, shell)
}

async fn run(shell: &Shell, line: &str) -> ExecOutput {
    shell.run(line).await.unwrap()
}

async fn assert_has_state(shell: &Shell) {
    let out = run(shell, "echo $PWD $(/usr/bin/printenv A) ${b[0]} $(f)").await;
    assert_prints(&out, "/tmp 1 2 3\n");
    assert!(out.notes.is_empty(), "{out:#?}");
}

#[tokio::test]
async fn state_carries_over_and_each_command_has_its_own_result() {
    let (sandbox, shell) = shell_with_state(&policy()).await;
    assert_has_state(&sandbox.shell()).await;
    let out = run(&shell, "printf 'é\\\\ !! '; echo \"it's\" >&2; (exit 7)").await;
    assert_eq!((out.exit_code, &*out.stdout.text(), &*out.stderr.text()), (7, "é\\ !! ", "it's\n"));
    assert_prints(&run(&shell, "echo $?").await, "7\n");
    assert_prints(&run(&shell, "cat <<E\n$A\nE\nls /proc/self/fd # 3 is its own").await, "1\n0\n1\n2\n3\n");
    let merged = shell.run(ShellCommand::new("echo 1; echo 2 >&2; echo 3").merge_output()).await.unwrap();
    assert_prints(&merged, "1\n2\n3\n");
}

#[tokio::test]
async fn an_activated_venv_carries_over_and_prints_no_prompt() {
    let shell = sandbox(&policy()).await.shell();
    assert_prints(&run(&shell, "python3 -m venv --without-pip v && . v/bin/activate").await, "");
    let out = run(&shell, "python -c 'import sys; print(sys.prefix)'").await;
    assert_prints(&out, "/workspace/v\n");
    assert_eq!(out.stderr.text(), "");
}

#[tokio::test]
async fn mistakes_end_the_command_and_not_the_shell() {
    let (_sandbox, shell) = shell_with_state(&policy()).await;
    for (line, code) in [
        ("echo \"unclosed", 2),
        ("echo 'unclosed", 2),
        ("echo $(unclosed", 2),
        ("if true; then", 2),
        ("cat <<E\nunclosed >/dev/null", 0),
        ("cat; read line", 1),
        ("nonesuch", 127),
        ("echo ${nonesuch:?}; echo no", 1),
        ("return 3", 3),
        ("set -e; (exit 4); echo no", 4),
        ("set -eo pipefail; g() { false | true; echo no; }; g; echo no", 1),
        ("set -euo pipefail", 0),
        ("false; : $nonesuch; false | true", 0),
        ("set -e\necho (a)", 2),
        ("exec >/dev/null", 0),
        ("unset -f __stockade_end", 1),
        ("ulimit -n 100", 0),
        ("exec 3>/dev/null 2>&1 0<&-", 0),
        ("IFS=x; unset PATH; false", 1),
        ("unset IFS; export PATH=/usr/bin:/bin; sh -c 'kill -ABRT $$'", 134),
        ("sh -c 'kill -INT $$'", 130),
        ("sh -c 'kill 0'", 143),
        ("set -e; (exit 5); echo no", 5),
    ] {
        let out = run(&shell, line).await;
        assert_eq!((out.exit_code, out.status), (code, Status::Exited), "{line}: {out:#?}");
        assert!(!out.stdout.text().contains("no\n") && !out.stderr.text().contains("tcsetattr"), "{out:#?}");
        assert_has_state(&shell).await;
    }
}

#[tokio::test]
async fn a_timeout_ends_the_commands_processes_and_keeps_the_shell_and_its_jobs() {
    let (sandbox, shell) = shell_with_state(&policy()).await;
    run(&shell, "tail -f /dev/null | cat & tail -f /dev/null & disown").await;
    for line in [
        "sleep 600",
        "sleep 600 & sleep 600 | sleep 600",
        "while :; do :; done",
        "x=$(sleep 600)",
        "g() { while true; do sleep 600; done; }; g",
        "wait",
        "until false; do sleep 600 | sleep 600; done",
        "(while :; do sleep 600; done)",
        "bash -c 'trap exit INT; sleep 600 & wait'",
        "trap '' INT; while true; do sleep 600; done",
    ] {
        let command = ShellCommand::new(format!("echo before; {line}\necho after"));
        let out = shell.run(command.timeout(Duration::from_millis(300))).await.unwrap();
        assert_eq!(
            (out.status, out.exit_code, &*out.stdout.text()),
            (Status::TimedOut, 124, "before\n"),
            "{line}"
        );
        assert_eq!(
            Vec::from_iter(out.notes.iter().map(|note| &note.text)),
            ["timed out after 300ms"],
            "{line}"
        );
        assert_has_state(&shell).await;
        until_count(&sandbox, "sleep", 0).await;
    }
    assert_eq!(run(&shell, "set -e; (exit 4); echo no").await.exit_code, 4);
    assert_has_state(&shell).await;
    assert_eq!((count(&sandbox, "tail").await, count(&sandbox, "cat").await), (2, 2));
    assert!(run(&shell, "kill %tail").await.success());
    until_count(&sandbox, "tail", 1).await;
}

#[tokio::test]
async fn a_dropped_call_interrupts_its_command() {
    let (sandbox, shell) = shell_with_state(&policy()).await;
    tokio::select! {
        _ = run(&shell, "sleep 600; touch after") => panic!("it ended"),
        () = until_count(&sandbox, "sleep", 1) => {}
    }
    assert_has_state(&shell).await;
    assert!(!run(&shell, "test -e after").await.success());
}

#[tokio::test]
async fn a_shell_that_ends_is_replaced_and_a_note_says_so() {
    for (line, status, code) in [
        ("exit 3", Status::Exited, 3),
        ("exec true", Status::Exited, 0),
        ("kill -9 $$", Status::Signaled, 137),
        ("trap '' RTMAX; while :; do :; done", Status::TimedOut, 124),
    ] {
        let (_sandbox, shell) = shell_with_state(&policy()).await;
        let timeout =
            if status == Status::TimedOut { Duration::from_millis(300) } else { support::WAIT_TIMEOUT };
        let out = shell.run(ShellCommand::new(line).timeout(timeout)).await.unwrap();
        assert_eq!((out.status, out.exit_code, shell.is_running()), (status, code, false), "{line}");
        assert!(out.notes.last().unwrap().text.contains("the shell has ended"), "{out:#?}");
        let next = run(&shell, "echo $PWD $A").await;
        assert_prints(&next, "/workspace\n");
        assert!(next.notes.is_empty());
    }

    let (sandbox, shell) = shell_with_state(&policy()).await;
    sh(&sandbox, &format!("kill -9 {}", run(&shell, "echo $$").await.stdout.text())).await;
    support::until("the shell has ended", || !shell.is_running()).await;
    let notes = run(&shell, "true").await.notes;
    assert!(notes[0].text.contains("ran in a new one") && notes[1].text.contains("SIGKILL"), "{notes:?}");
}

#[tokio::test]
async fn jobs_outlast_an_exit_only_where_processes_are_kept() {
    for (policy, left) in [(policy(), 0), (keeping(), 1)] {
        let sandbox = sandbox(&policy).await;
        let out = run(&sandbox.shell(), "sleep 600 & exit").await;
        assert_eq!(usize::from(out.background.is_some()), left, "{out:#?}");
        until_count(&sandbox, "sleep", left).await;
    }
}

#[tokio::test]
async fn a_reset_ends_a_running_command_and_every_job() {
    let (sandbox, shell) = shell_with_state(&keeping()).await;
    let reset = async {
        until_count(&sandbox, "sleep", 2).await;
        shell.reset().await;
        assert_eq!(count(&sandbox, "sleep").await, 0);
    };
    assert_eq!(tokio::join!(run(&shell, "setsid sleep 600 & sleep 600"), reset).0.status, Status::Cancelled);
    run(&shell, "A=2").await;
    shell.reset().await;
    let out = run(&shell, "echo $PWD $A").await;
    assert_prints(&out, "/workspace\n");
    assert!(out.notes.is_empty(), "{out:#?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn commands_from_many_tasks_run_one_at_a_time() {
    let shell = sandbox(&policy()).await.shell();
    let mut runs = tokio::task::JoinSet::new();
    for (number, shell) in std::iter::repeat_n(shell.clone(), 50).enumerate() {
        let line = format!("n=$((n + 1)); echo {number}");
        runs.spawn(async move { assert_prints(&run(&shell, &line).await, &format!("{number}\n")) });
    }
    runs.join_all().await;
    assert_prints(&run(&shell, "echo $n").await, "50\n");
}

#[tokio::test]
async fn limits_and_refusals_are_reported_for_each_command() {
    let (_sandbox, shell) =
        shell_with_state(&policy().limits(Limits::new().disk(1 << 20).output(1000))).await;
    assert_eq!(run(&shell, "seq 100000").await.limits_hit, [Limit::Output]);
    assert_eq!(run(&shell, "head -c 2M /dev/zero >big").await.limits_hit, [Limit::Disk]);
    assert_eq!(run(&shell, "rm big; unshare -U true").await.denials[0].name, "unshare");
    assert_has_state(&shell).await;
}

#[tokio::test]
async fn a_disk_with_one_inode_left_is_full() {
    let sandbox = sandbox(&policy().limits(Limits::new().disk(1 << 20))).await;
    let shell = sandbox.shell();
    run(&shell, "touch $(seq 2000) 2>/dev/null").await;
    for (free, expected) in [(1, &[Limit::Disk][..]), (2, &[])] {
        let out = run(&shell, &format!("rm {free}; stat -f -c %d .; false")).await;
        assert_eq!((&*out.stdout.text(), &*out.limits_hit), (&*format!("{free}\n"), expected));
        assert_eq!(sh(&sandbox, "false").await.limits_hit, expected);
    }
}

#[tokio::test]
async fn bad_input_is_refused_and_costs_no_state() {
    let (sandbox, shell) = shell_with_state(&policy()).await;
    assert_eq!(shell.run("a\0b").await.unwrap_err().code(), ErrorCode::InvalidRequest);
    assert_eq!(shell.run("#".repeat((1 << 20) + 1)).await.unwrap_err().code(), ErrorCode::TooLarge);
    let too_long = ShellCommand::new("true").timeout(Duration::from_secs(3600));
    assert_eq!(shell.run(too_long).await.unwrap_err().field(), Some("timeout"));
    run(&shell, "set -a").await;
    assert_prints(&run(&shell, &format!("wc -c <<E\n{}\nE", "x".repeat(200_000))).await, "200001\n");
    assert_has_state(&shell).await;
    sandbox.stop().await;
    assert_eq!(shell.run("true").await.unwrap_err().code(), ErrorCode::NotFound);
}
