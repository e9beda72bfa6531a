//! SIGKILL of the supervisor, at any moment, leaves nothing.
//!
//! Every process that a run makes is in the test's own cgroup, so the checks are exact. A sandbox's
//! mounts are in a namespace that ends with its last process.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::Data;
use crate::support::caller::Caller;
use crate::support::cgroup::{self, Cgroup};
use crate::support::process::{self, Sleeper};
use crate::support::{WAIT_TIMEOUT, wait_until};

/// A supervisor whose guest has a tree of processes, and runs until its input ends.
struct Run(Child);

impl Run {
    /// Returns as the command itself begins, after its wrappers.
    fn start(caller: &Caller, options: &[&str], sleeper: &Sleeper) -> Self {
        let line = format!("({}) & echo up; cat", sleeper.tree());
        let mut command = caller.command("exec");
        command.args(options).args(["--timeout=unlimited", "--", "sh", "-c", &line]);
        let run = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let start = Instant::now();
        while process::status(run.0.id(), "Name").as_deref() != Some("stockade") {
            assert!(start.elapsed() < WAIT_TIMEOUT, "the command never began");
            std::thread::sleep(Duration::from_micros(100));
        }
        run
    }

    fn wait_for_guest(&mut self) {
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0; 3]).unwrap();
    }

    /// Its input stays open, so the guest has no reason of its own to end.
    fn kill(&mut self) {
        self.0.kill().unwrap();
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.kill();
        self.0.wait().unwrap();
    }
}

fn kill_at_many_moments(cgroup: &Cgroup, caller: &Caller, options: &[&str], moments: u32) {
    let (data, sleeper) = (Data::new(), Sleeper::new());
    let mount = data.option();
    let start = || Run::start(caller, &[options, &[&mount]].concat(), &sleeper);
    let kill_and_check = |mut run: Run| {
        run.kill();
        cgroup.assert_left_clean();
        assert_eq!(sleeper.count(), 0);
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(!mounts.contains(data.0.path().file_name().unwrap().to_str().unwrap()), "{mounts}");
    };

    // One undisturbed run shows how long each phase takes on this machine, to spread the kills over.
    let (mut run, clock) = (start(), Instant::now());
    run.wait_for_guest();
    let setting_up = clock.elapsed();
    let clock = Instant::now();
    assert!(run.0.wait().unwrap().success());
    cgroup.assert_left_clean();
    let cleaning_up = clock.elapsed();

    for moment in 0..moments {
        let run = start();
        std::thread::sleep(setting_up * moment / (moments - 2));
        kill_and_check(run);

        let mut run = start();
        run.wait_for_guest();
        run.0.stdin = None;
        std::thread::sleep(cleaning_up * moment / moments);
        kill_and_check(run);
    }
    let run = start();
    wait_until("the tree is up", || sleeper.count() == Sleeper::TREE);
    assert!(sleeper.pids().iter().all(|pid| cgroup.processes().contains(pid)));
    assert_eq!(cgroup.additions().is_empty(), options.contains(&"--without=cgroup"));
    kill_and_check(run);
}

#[test]
fn a_killed_supervisor_leaves_nothing() {
    let Some(cgroup) = Cgroup::new() else { return };
    kill_at_many_moments(&cgroup, &Caller::inside(&cgroup), &[], 30);
}

#[test]
fn a_killed_supervisor_without_root_leaves_nothing() {
    let Some(cgroup) = Cgroup::new() else { return };
    let caller = Caller::unprivileged(&cgroup);
    kill_at_many_moments(&cgroup, &caller, &[], 12);
    kill_at_many_moments(&cgroup, &caller, &["--without=cgroup"], 8);
}

#[test]
fn when_the_launcher_dies_too_the_guest_does_and_the_next_run_sweeps() {
    let Some(cgroup) = Cgroup::new() else { return };
    let (caller, sleeper) = (Caller::inside(&cgroup), Sleeper::new());
    let mut run = Run::start(&caller, &[], &sleeper);
    wait_until("the tree is up", || sleeper.count() == Sleeper::TREE);
    let leaf = cgroup::folder_of(sleeper.pids()[0], "pids");
    // Stopped, it can neither reap its launcher nor replace it.
    process::signal(run.0.id(), Signal::STOP);
    process::signal(process::children(run.0.id())[0], Signal::KILL);
    run.kill();
    wait_until("every process is dead", || cgroup.processes().is_empty());

    // This stands for a guest that is slow to die, and is still there when the next launcher starts.
    let mut slow = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    std::fs::write(leaf.join("cgroup.procs"), slow.id().to_string()).unwrap();
    let mut next = Run::start(&caller, &[], &sleeper);
    next.wait_for_guest();
    slow.wait().unwrap();
    wait_until("the old sandbox is swept", || !leaf.exists());
    next.kill();
    cgroup.assert_left_clean();
}
