//! Ctrl-C and its kin.

use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{BINARY, Launch, Scene, arguments};
use crate::support::process::Sleeper;
use crate::support::wait_until;

#[test]
fn each_signal_stops_the_whole_tree() {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::HUP, 129)] {
        let (scene, sleeper) = (Scene::new(), Sleeper::new());
        let script = format!("trap 'echo bye; exit' TERM; {}", sleeper.tree());
        // The tests themselves may run under `nohup`.
        let mut command = scene.program("env");
        command.args(["--default-signal", BINARY]).args(arguments("exec --timeout 5m -- sh -c"));
        let running = command.arg(script).start();
        wait_until("all sleep", || sleeper.count() == Sleeper::TREE);
        running.signal(signal);
        assert_eq!(running.finish().all(), (status, "bye\n", ""));
        assert_eq!(sleeper.count(), 0);
    }
}

#[test]
fn the_result_and_the_files_still_come() {
    let (scene, sleeper) = (Scene::new(), Sleeper::new());
    let running = scene.shell("--json --out out", format!("echo a | tee made; {sleeper}")).start();
    wait_until("it sleeps", || sleeper.count() == 1);
    running.signal(Signal::INT);
    let ended = running.finish();
    let result = ended.json();
    assert_eq!(
        (ended.code, result["status"].as_str(), result["stdout"].as_str()),
        (130, Some("cancelled"), Some("a\n"))
    );
    assert_eq!(scene.read("out/made"), "a\n");
}

#[test]
fn a_guest_that_goes_on_is_killed_and_the_first_signal_counts() {
    for second in [None, Some(Signal::TERM)] {
        let (scene, sleeper) = (Scene::new(), Sleeper::new());
        let script = format!("trap 'echo no' TERM; echo up; while :; do {sleeper} & wait; done");
        let mut running = scene.shell("--timeout 5m", script).start();
        assert_eq!(running.line(), "up\n");
        running.signal(Signal::INT);
        assert_eq!(running.line(), "no\n");
        second.inspect(|signal| running.signal(*signal));
        assert_eq!((running.finish().code, sleeper.count()), (130, 0));
    }
}

#[test]
fn a_signal_works_while_stdout_is_blocked() {
    // While the guest runs, after its end, and with a result to print.
    for (options, script) in
        [("", "yes"), ("", "head -c 100000 /dev/zero"), ("--json", "yes | head -c 500000")]
    {
        let scene = Scene::new();
        let mut running = scene.shell(&format!("--timeout 5m {options}"), script).start();
        wait_until("stdout is full", || running.is_stuck_writing());
        let _unread = running.stdout.take();
        running.signal(Signal::TERM);
        assert_eq!(running.finish().code, 143);
    }
}

#[test]
fn nohup_keeps_a_run_alive() {
    let scene = Scene::new();
    let mut command = scene.program("nohup");
    command.arg(BINARY).args(arguments("exec -- sh -c")).arg("echo up; cat; echo done");
    let mut running = command.stdin(Stdio::piped()).start();
    assert_eq!(running.line(), "up\n");
    running.signal(Signal::HUP);
    running.child.stdin = None;
    assert_eq!(running.finish().ok(), "done\n");
}
