//! Forks the launcher from a program that has only just started, which saves loading the executable a second time.
//!
//! Every init inherits the launcher's memory. So far the only input in it is the arguments and the environment, which
//! the kernel put on the stack, and the child wipes those.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use super::{entry, process};
use crate::wire::{Channel, LAUNCHER_NAME};

/// Where the kernel put the strings. The variables follow the arguments directly.
struct Strings {
    arguments: Range<usize>,
    end: usize,
}

/// Returns the launcher's socket and pid, unless it has to be started by an exec.
///
/// `is_wanted` gets the first argument. `std::env::args` would leave a copy of every one on the heap.
pub(crate) fn fork_launcher(is_wanted: fn(&[u8]) -> bool) -> Option<(Channel, Pid)> {
    // Such a library would run in every init, and may have made copies of its own.
    let is_preloaded = ["LD_PRELOAD", "LD_AUDIT"].iter().any(|name| std::env::var_os(name).is_some());
    let strings = Strings::of_lone_thread().filter(|_| !is_preloaded && !entry::is_setuid())?;
    if !is_wanted(strings.first_argument()?) {
        return None;
    }
    let (ours, theirs) = Channel::pair().ok()?;
    let launcher = || connect_streams(&theirs).map_or(1, |()| entry::run_launcher(|| strings.wipe()));
    Some((ours, process::spawn(CloneFlags::empty(), None, &[theirs.as_fd()], launcher).ok()?))
}

/// As for a launcher that is started by an exec.
fn connect_streams(socket: &Channel) -> io::Result<()> {
    let null = rustix::fs::open("/dev/null", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::stdio::dup2_stdin(socket)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

impl Strings {
    /// `None` if this process has several threads, since it cannot be forked then.
    fn of_lone_thread() -> Option<Self> {
        let stat = process::read_text("/proc/self/stat").ok()?;
        // proc_pid_stat(5) numbers the fields from 1, and the name is the second.
        let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split_whitespace());
        let [threads, start, arguments_end, variables, end] =
            [20, 48, 49, 50, 51].map(|number| fields.get(number - 3)?.parse::<usize>().ok());
        let is_usual = threads? == 1 && (1..arguments_end?).contains(&start?) && arguments_end == variables;
        (is_usual && variables <= end).then_some(Self { arguments: start?..arguments_end?, end: end? })
    }

    fn first_argument(&self) -> Option<&[u8]> {
        let start = std::ptr::with_exposed_provenance(self.arguments.start);
        // SAFETY: the kernel mapped and filled this part of the stack at the exec. Only `wipe` writes to it, in a
        // child, and no other thread exists.
        let arguments = unsafe { std::slice::from_raw_parts::<u8>(start, self.arguments.len()) };
        arguments.split(|byte| *byte == 0).nth(1)
    }

    fn wipe(&self) {
        let (start, length) =
            (std::ptr::with_exposed_provenance_mut(self.arguments.start), self.end - self.arguments.start);
        // SAFETY: the one thread holds no reference to these strings, and after `clearenv` the C library has no pointer
        // to a variable. Nothing in a launcher asks for the arguments.
        let strings = unsafe {
            libc::clearenv();
            std::slice::from_raw_parts_mut::<u8>(start, length)
        };
        strings.fill(0);
        // With this byte set, the kernel ends `/proc/PID/cmdline` at the first NUL, so it does not even show a length.
        strings[self.arguments.len() - 1] = b' ';
        let name = LAUNCHER_NAME.to_bytes_with_nul();
        strings.iter_mut().zip(name).for_each(|(byte, new)| *byte = *new);
    }
}
