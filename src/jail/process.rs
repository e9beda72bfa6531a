//! Making and ending processes. Every caller is single-threaded, which the launcher checks first.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::Duration;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::time::{TimeVal, TimeValLike};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, WaitOptions};

use crate::wire::ProcessUsage;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const EXIT_FAILED: i32 = 125;

/// The kernel's `struct clone_args`.
#[derive(Default)]
#[repr(C)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// Runs `body` in a new process with new `namespaces`, born into `cgroup` if there is one.
///
/// The child has only the descriptors in `keep` and the standard three. It never returns into its
/// parent's frames, so their destructors never run on the descriptors that it closed.
pub(super) fn spawn(
    namespaces: CloneFlags,
    cgroup: Option<BorrowedFd<'_>>,
    keep: &[BorrowedFd<'_>],
    body: impl FnOnce() -> i32,
) -> io::Result<Pid> {
    let flags = u64::from(namespaces.bits().cast_unsigned());
    let exit_signal = u64::from(libc::SIGCHLD.cast_unsigned());
    let pid = match cgroup {
        Some(cgroup) => {
            let cgroup = u64::from(cgroup.as_raw_fd().cast_unsigned());
            let args =
                CloneArgs { flags: flags | CLONE_INTO_CGROUP, exit_signal, cgroup, ..Default::default() };
            // SAFETY: with no stack and no sharing flags this is a fork. The caller has one thread,
            // so no lock in the copied memory is held and the child may allocate.
            unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) }
        }
        // Container runtimes often refuse clone3, so it is used only where it is needed.
        // SAFETY: a fork of a single-threaded caller, as above. With every pointer null, the order
        // of the arguments, which differs between architectures, does not matter.
        None => unsafe { libc::syscall(libc::SYS_clone, flags | exit_signal, 0_u64, 0_u64, 0_u64, 0_u64) },
    };
    match Pid::from_raw(i32::try_from(Errno::result(pid)?).map_err(io::Error::other)?) {
        Some(child) => Ok(child),
        None => run_and_exit(|| if close_all_but(keep).is_ok() { body() } else { EXIT_FAILED }),
    }
}

/// Ends the process with `body`'s status. A panic must not unwind into a parent's copied frames.
pub(super) fn run_and_exit(body: impl FnOnce() -> i32) -> ! {
    let status = catch_unwind(AssertUnwindSafe(body)).unwrap_or(EXIT_FAILED);
    // SAFETY: _exit runs none of the host program's exit handlers and does not return.
    unsafe { libc::_exit(status) }
}

/// Only for the start of a process that will not return to the owners of the other descriptors.
pub(super) fn close_all_but(keep: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut keep: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd().cast_unsigned()).collect();
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([u32::MAX]) {
        if kept > first {
            // SAFETY: both callers, `spawn` and `launcher::main`, run under `run_and_exit`. So whatever owned
            // these descriptors is never used or dropped in this process.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0_u32) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

/// Closes a descriptor that [`spawn`] kept, once the child is done with it.
pub(super) fn close_inherited(fd: BorrowedFd<'_>) {
    // SAFETY: its owner is in the parent's frames, which this process never returns to, and no caller
    // uses it again.
    unsafe { libc::close(fd.as_raw_fd()) };
}

/// Reads a file of the kernel's. It has no size, so `std::fs::read` would begin with several short reads.
pub(super) fn read_text(path: &str) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    std::fs::File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Gives every signal its default action. An ignored signal would stay ignored in the guest.
pub(super) fn reset_signals() -> io::Result<()> {
    // The kernel's `struct sigaction`, all zero: SIG_DFL, no flags, an empty mask.
    let default = [0_u64; 4];
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: this installs no handler, and `default` is as long as the kernel's struct. The
        // call is raw because libc hides two signals that posix_spawn leaves ignored.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0_usize, 8_usize)
        })?;
    }
    Ok(())
}

/// Sends any signal, the real-time ones too, to a process or (negated) a group.
pub(super) fn kill(target: i32, signal: i32) -> nix::Result<()> {
    // SAFETY: kill takes no pointer. Only init calls this, and it installs no signal handler that could run.
    Errno::result(unsafe { libc::kill(target, signal) }).map(drop)
}

/// The next child that has exited or stopped, with its status and what it used. It does not block.
pub(super) fn reap() -> Option<(Pid, ExitStatus, ProcessUsage)> {
    // SAFETY: a `rusage` is all integers, for which zero is valid.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: wait4 writes only to these two values, which have the types that it expects.
    let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED, &raw mut usage) };
    let micros = (TimeVal::from(usage.ru_utime) + TimeVal::from(usage.ru_stime)).num_microseconds();
    let (cpu, peak_rss) =
        (Duration::from_micros(micros.unsigned_abs()), usage.ru_maxrss.unsigned_abs() << 10);
    Some((Pid::from_raw(pid.max(0))?, ExitStatus::from_raw(status), ProcessUsage { cpu, peak_rss }))
}

/// An idle child that exists so that a namespace can be made without entering it.
pub(super) struct NamespaceHolder {
    pid: Pid,
    /// A fork ends when this closes, even if its parent is killed.
    _write_end: Option<OwnedFd>,
    /// Freed only after `drop` has reaped the child that runs on it.
    _stack: Vec<u8>,
}

impl NamespaceHolder {
    pub fn new(namespace: CloneFlags, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let (read_end, write_end) = rustix::pipe::pipe()?;
        let wait = || i32::from(rustix::io::read(&read_end, &mut [0]).is_err());
        let pid = spawn(namespace, cgroup, &[read_end.as_fd()], wait)?;
        Ok(Self { pid, _write_end: Some(write_end), _stack: Vec::new() })
    }

    /// For init, whose death ends the child too. It shares init's memory, which takes far less time than a fork.
    pub fn of_user_namespace() -> io::Result<Self> {
        extern "C" fn wait(_: *mut libc::c_void) -> libc::c_int {
            loop {
                rustix::event::pause();
            }
        }
        let mut stack = Vec::<u8>::with_capacity(64 << 10);
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end.map_addr(|address| address & !15);
        let flags = libc::CLONE_NEWUSER | libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
        // SAFETY: the child touches no memory but `stack`, which outlives it. Its one call is made without the C
        // library, so it does not even write errno, and init has installed no signal handler that it could run.
        let pid = Errno::result(unsafe { libc::clone(wait, top.cast(), flags, std::ptr::null_mut()) })?;
        Ok(Self { pid: Pid::from_raw(pid).ok_or(Errno::ESRCH)?, _write_end: None, _stack: stack })
    }

    /// Opens a file in the child's folder of `proc`, which must be for this pid namespace.
    pub fn open(&self, proc: impl AsFd, file: &str, flags: OFlags) -> io::Result<OwnedFd> {
        let path = format!("{}/{file}", self.pid.as_raw_nonzero());
        Ok(rustix::fs::openat(proc, path, flags | OFlags::CLOEXEC, Mode::empty())?)
    }
}

impl Drop for NamespaceHolder {
    fn drop(&mut self) {
        // Neither call can fail for a child that has not been reaped.
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}
