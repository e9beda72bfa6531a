//! Finding a test's own processes among the host's.

use std::fmt;
use std::fs::{read, read_dir, read_to_string};

use rustix::process::{Pid, Signal};

/// Displays as a `sleep` command that no other test runs, so its processes can be counted from outside.
pub struct Sleeper(String);

impl Sleeper {
    /// It outlasts [`WAIT_TIMEOUT`](super::WAIT_TIMEOUT), and ends by itself if nothing kills it.
    pub fn new() -> Self {
        Self(format!("300.{}", super::unique()))
    }

    /// A shell line with [`Self::TREE`] sleepers: a child, an orphan in a session of its own, and one
    /// that ignores the polite signals.
    pub fn tree(&self) -> String {
        format!("{self} & (setsid {self} &); (trap '' TERM HUP INT; {self}) & wait")
    }

    pub const TREE: usize = 3;

    pub fn pids(&self) -> Vec<u32> {
        let wanted = format!("sleep\0{}\0", self.0);
        let pids =
            read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|pid| read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == wanted.as_bytes()))
            .collect()
    }

    pub fn count(&self) -> usize {
        self.pids().len()
    }

    pub async fn until_there_are(&self, count: usize) {
        super::until(&format!("there are {count} sleepers"), || self.count() == count).await;
    }
}

impl fmt::Display for Sleeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sleep {}", self.0)
    }
}

/// The children of a single-threaded process, zombies included.
pub fn children(pid: u32) -> Vec<u32> {
    pids_in(&format!("/proc/{pid}/task/{pid}/children"))
}

/// The children that this thread started, zombies included.
pub fn own_children() -> Vec<u32> {
    pids_in("/proc/thread-self/children")
}

/// The launcher of the one `Stockade` that this thread made.
pub fn launcher() -> u32 {
    let live: Vec<_> = own_children().into_iter().filter(|pid| is_alive(*pid)).collect();
    assert_eq!(live.len(), 1, "this thread's children are {live:?}");
    live[0]
}

pub fn is_alive(pid: u32) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

/// One field of `/proc/PID/status`.
pub fn status(pid: u32, key: &str) -> Option<String> {
    let text = read_to_string(format!("/proc/{pid}/status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().into()))
}

pub fn descriptors(pid: u32) -> usize {
    read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Only for a process that the test started, and that cannot have been reaped.
pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

fn pids_in(file: &str) -> Vec<u32> {
    read_to_string(file).unwrap().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// The memory that a process holds for itself.
pub fn heap_kb(pid: u32) -> u64 {
    status(pid, "RssAnon").unwrap().trim_end_matches(" kB").parse().unwrap()
}
