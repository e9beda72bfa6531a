//! Stdin, stdout and stderr.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::Stdio;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::harness::{BINARY, Launch, Scene, arguments, assert_has, shell, stockade};
use crate::support::process::{self, Sleeper};
use crate::support::wait_until;

#[test]
fn output_comes_while_the_guest_waits_for_input() {
    let scene = Scene::new();
    let mut running = scene.shell("", "echo ready; read x; echo got $x; cat").stdin(Stdio::piped()).start();
    assert_eq!(running.line(), "ready\n");
    running.child.stdin.as_mut().unwrap().write_all(b"it\n").unwrap();
    assert_eq!(running.line(), "got it\n");
    running.child.stdin = None;
    assert_eq!(running.finish().ok(), "");
}

#[test]
fn every_byte_passes_through_however_many() {
    let bytes: Vec<u8> = (0..5_000_000_u32).map(|at| (at ^ at >> 11).to_le_bytes()[0]).collect();
    let scene = Scene::new();
    scene.write("input", &bytes);
    let ended = scene.command("exec -- cat").stdin(File::open(scene.path("input")).unwrap()).finish();
    assert_eq!((ended.code, &*ended.stderr), (0, ""));
    assert!(ended.bytes == bytes);
}

#[test]
fn a_file_on_stdin_is_a_file_inside_from_where_the_caller_left_it() {
    let scene = Scene::new();
    scene.write("input", b"read 3 4");
    let mut input = File::open(scene.path("input")).unwrap();
    input.read_exact(&mut [0; 5]).unwrap();
    assert_eq!(
        scene.shell("", "stat -Lc '%F %s' /dev/stdin; cat").stdin(input).finish().ok(),
        "regular file 3\n3 4"
    );
}

#[test]
fn two_streams_that_are_one_file_keep_their_order() {
    let scene = Scene::new();
    let both = File::create(scene.path("both")).unwrap();
    let mut command = scene.shell("", "for i in $(seq 200); do echo out $i; echo err $i >&2; done");
    assert!(command.stdout(both.try_clone().unwrap()).stderr(both).status().unwrap().success());
    let expected: String = (1..=200).map(|line| format!("out {line}\nerr {line}\n")).collect();
    assert_eq!(std::fs::read_to_string(scene.path("both")).unwrap(), expected);
}

#[test]
fn an_open_and_idle_stdin_does_not_hold_the_exit() {
    assert_eq!(Scene::new().command("exec -- echo hi").stdin(Stdio::piped()).finish().ok(), "hi\n");
}

#[test]
fn descriptors_keep_their_flags_and_may_be_non_blocking() {
    for flags in [OFlags::empty(), OFlags::NONBLOCK] {
        let ((stdin, mut feed), (mut drain, stdout)) = (io::pipe().unwrap(), io::pipe().unwrap());
        fcntl_setfl(&stdin, flags).unwrap();
        fcntl_setfl(&stdout, flags).unwrap();
        let scene = Scene::new();
        let mut command = scene.shell("", "echo; read x; head -c $x /dev/zero; read x");
        let running = command.stdin(stdin.try_clone().unwrap()).stdout(stdout.try_clone().unwrap()).start();
        drain.read_exact(&mut [0]).unwrap();
        feed.write_all(b"1000000\n").unwrap();
        drain.read_exact(&mut vec![0; 1_000_000]).unwrap();
        assert_eq!(
            [fcntl_getfl(&stdin), fcntl_getfl(&stdout)].map(|now| now.unwrap() & OFlags::NONBLOCK),
            [flags; 2]
        );
        feed.write_all(b"\n").unwrap();
        assert_eq!(running.finish().ok(), "");
    }
}

#[test]
fn a_slow_reader_holds_the_guest_back_in_flat_memory() {
    let scene = Scene::new();
    let mut running = scene.shell("", "head -c 200M /dev/zero; read x; true").stdin(Stdio::piped()).start();
    wait_until("stdout is full", || running.is_stuck_writing());
    let mut stdout = running.stdout.as_mut().unwrap().take(200 << 20);
    assert_eq!(io::copy(&mut stdout, &mut io::sink()).unwrap(), 200 << 20);
    let [peak, executable] = ["VmHWM", "RssFile"].map(|field| -> u32 {
        process::status(running.child.id(), field).unwrap().trim_end_matches(" kB").parse().unwrap()
    });
    // The executable's own pages are most of the peak, and depend on the build and the page cache.
    assert!(peak < executable + 12_000, "{peak} kB, of which {executable} kB are files");
    running.child.stdin = None;
    assert_eq!(running.finish().ok(), "");
}

#[test]
fn a_chosen_cap_streams_the_first_half_and_ends_with_the_last() {
    let scene = Scene::new();
    let script = "echo abc; read x; echo 0123456789; printf 123456789 >&2";
    let mut running = scene.shell("--output-limit 8B", script).stdin(Stdio::piped()).start();
    assert_eq!(running.line(), "abc\n");
    running.child.stdin = None;
    let stderr = "1234\n[... 1 bytes truncated ...]\n6789\n\
                  stockade: the output was truncated to 8B. Raise it with --output-limit\n";
    assert_eq!(running.finish().all(), (0, "[... 7 bytes truncated ...]\n789\n", stderr));
}

#[test]
fn output_within_a_chosen_cap_is_whole() {
    assert_eq!(shell("--output-limit 8B", "printf 12345678").ok(), "12345678");
}

#[test]
fn a_policy_can_kill_at_the_cap() {
    let ended = stockade("exec --policy strict -- head -c 8M /dev/zero");
    assert_eq!(ended.code, 137);
    assert!(ended.bytes.len() < (1 << 20) + 100);
    assert_has(&ended.stderr, &["output limit of 1MiB", "--output-limit"]);
}

#[test]
fn a_closed_stdout_kills_the_guest_quietly() {
    let (scene, sleeper) = (Scene::new(), Sleeper::new());
    // It writes again and again, because another test's fork may hold the reader for a moment.
    let script =
        format!("trap '' TERM PIPE; {sleeper} & echo a; read x; while :; do echo b; sleep 0.1; done");
    let mut running = scene.shell("--timeout 5m", script).stdin(Stdio::piped()).start();
    assert_eq!(running.line(), "a\n");
    running.stdout = None;
    running.child.stdin = None;
    assert_eq!(running.finish().all(), (141, "", ""));
    assert_eq!(sleeper.count(), 0);
}

#[test]
fn no_subcommand_panics_on_a_closed_or_full_stdout() {
    for words in ["--help", "completions bash", "policy show", "exec -- echo", "exec --json -- true"] {
        let scene = Scene::new();
        // Another test's fork could keep a pipe's reader open for a moment. A shutdown holds for all.
        let (closed, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        closed.shutdown(std::net::Shutdown::Write).unwrap();
        let ended = scene.command(words).stdout(std::os::fd::OwnedFd::from(closed)).finish();
        assert_eq!(ended.all(), (141, "", ""), "{words}");
        let full = File::options().write(true).open("/dev/full").unwrap();
        scene.command(words).stdout(full).finish().assert_refused(&["stdout", "No space"]);
    }
}

#[test]
fn a_background_job_runs_on_and_reads_its_terminal_once_in_the_foreground() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut master = File::from(openpt(flags).unwrap());
    unlockpt(&master).unwrap();
    let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
    master.write_all(b"typed\n").unwrap();
    let script = r#""$0" "$@" -- sleep 0.3 & wait $!; echo $?
        "$0" "$@" -- head -n 1 & sleep 0.5; fg %+ > /dev/null"#;
    let scene = Scene::new();
    let mut command = scene.program("setsid");
    command.args(["--ctty", "--wait", "bash", "-mc", script, BINARY]).args(arguments("exec"));
    assert_eq!(command.stdin(terminal.try_clone().unwrap()).stderr(terminal).finish().ok(), "0\ntyped\n");
}
