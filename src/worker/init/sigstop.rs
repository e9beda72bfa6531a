//! Init stops the guest's processes with SIGSTOP, and lets them continue.
//!
//! A parent is stopped before its children and continues after them, so that a shell never sees a job stop. A parent
//! that reads the details of SIGCHLD still does, so this is used only where the freezer cannot be.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

#[derive(Default)]
pub(super) struct Stopper {
    /// Those that were sent SIGSTOP, in order. One that the guest had stopped itself is not among them.
    stopped: Vec<i32>,
    known: HashSet<i32>,
}

struct ProcessState {
    parent: i32,
    is_running: bool,
}

impl Stopper {
    /// Stops the next generation of processes, all but `exempt`. Call it until it says that none is running.
    pub fn advance(&mut self, exempt: &[i32]) -> io::Result<bool> {
        // Anywhere else, /proc would list the host's processes.
        if !rustix::process::getpid().is_init() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let pids = numeric_entries(Path::new("."))?.filter(|pid| *pid != 1 && !exempt.contains(pid));
        let processes: HashMap<_, _> = pids.filter_map(|pid| Some((pid, read_state(pid)?))).collect();
        let mut is_done = true;
        for (&pid, process) in processes.iter().filter(|(_, process)| process.is_running) {
            is_done = false;
            if processes.get(&process.parent).is_none_or(|parent| !parent.is_running) {
                let _ = kill(Pid::from_raw(pid), Signal::SIGSTOP);
                if self.known.insert(pid) {
                    self.stopped.push(pid);
                }
            }
        }
        // A process that ended after the listing may have left a child that is not in it.
        let is_listed = |pid: i32| pid == 1 || exempt.contains(&pid) || processes.contains_key(&pid);
        Ok(is_done && numeric_entries(Path::new("."))?.all(is_listed))
    }

    pub fn resume(&mut self) {
        for pid in std::mem::take(self).stopped.into_iter().rev() {
            let _ = kill(Pid::from_raw(pid), Signal::SIGCONT);
        }
    }
}

/// `None` if it has gone. It is running while any of its threads is.
fn read_state(pid: i32) -> Option<ProcessState> {
    let tasks = format!("{pid}/task");
    let mut found = None;
    for thread in numeric_entries(tasks.as_ref()).ok()? {
        let Ok(stat) = fs::read(format!("{tasks}/{thread}/stat")) else { continue };
        // The guest chooses `comm`, which may hold a `)`. So the fields are read after the last one.
        let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?);
        let mut fields = fields.split_whitespace();
        let is_running = !matches!(fields.next()?, "T" | "t" | "Z" | "X");
        found = Some(ProcessState { parent: fields.next()?.parse().ok()?, is_running });
        if is_running {
            break;
        }
    }
    found
}

/// The pids or thread ids in a folder of /proc.
pub(super) fn numeric_entries(folder: &Path) -> io::Result<impl Iterator<Item = i32> + use<>> {
    Ok(fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}
