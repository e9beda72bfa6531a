//! The limits and the priority that the launcher and init set, and that every guest inherits.

use std::io;

use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};

use crate::error::Context;
use crate::error::diagnosis::core_dump_error;
use crate::wire::{limit_queues, set_rlimit};
use crate::{Layer, Result};

/// The launcher holds a few descriptors for each sandbox.
pub(super) fn raise_nofile_limit() -> Result<()> {
    set_rlimit(Resource::RLIMIT_NOFILE, u64::MAX, u64::MAX).doing("raise the descriptor limit")
}

/// A host that pipes core dumps to a program ignores every limit but 1. Children inherit this.
///
/// One that sends them to a socket (Linux 6.16) ignores that too. It spares only a process that is not dumpable,
/// which an exec undoes. There the most that can be done is to leave the memory out, and `doctor` warns.
pub(super) fn disable_core_dumps() -> Result<()> {
    // A kernel without core dumps has no such file. A guest can change the filter back, so nothing rests on it.
    let _ = std::fs::write("/proc/self/coredump_filter", "0");
    if setrlimit(Resource::RLIMIT_CORE, 1, 1).is_ok() {
        return Ok(());
    }
    // The hard limit is 0, which is enough where dumps go to files.
    match std::fs::read("/proc/sys/kernel/core_pattern") {
        Ok(pattern) if !pattern.starts_with(b"|") => Ok(()),
        _ => Err(core_dump_error()),
    }
}

/// A real-time or favoured caller must not pass that on to guests.
pub(super) fn reset_priority() -> io::Result<()> {
    // The calls are raw because musl's wrappers only return ENOSYS.
    // SAFETY: sched_getscheduler takes no pointer.
    let class = unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) };
    if [libc::SCHED_FIFO, libc::SCHED_RR].map(libc::c_long::from).contains(&class) {
        let priority: libc::c_int = 0;
        // SAFETY: the kernel only reads its `struct sched_param`, which is this one integer.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_OTHER, &raw const priority)
        })?;
    }
    if rustix::process::getpriority_process(None)? < 0 {
        rustix::process::setpriority_process(None, 0)?;
    }
    Ok(())
}

/// A host that is short of memory kills guests first, even if their caller is exempt.
///
/// The kernel makes the score a floor only if its writer has CAP_SYS_RESOURCE on the host. Otherwise a guest can
/// lower its own as far as its caller could, which is usually to 0.
pub(super) fn set_oom_score_adj() -> Result<()> {
    std::fs::write("/proc/self/oom_score_adj", "1000").doing("set the out-of-memory score")
}

/// Without root, inotify's quotas are the caller's too. These settings belong to the guest's user
/// namespace, and cap its share.
pub(super) fn limit_inotify() -> Result<()> {
    for (name, most) in [("instances", "32"), ("watches", "16384")] {
        match std::fs::write(format!("/proc/sys/user/max_inotify_{name}"), most) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            written => {
                written.applying(Layer::Identity, "cap the sandbox's use of inotify", "run as root")?
            }
        }
    }
    Ok(())
}

/// These limits count each uid apart. But the soft limits of whoever makes a user namespace cap all of its uids.
/// `processes` is for a host without cgroups.
pub(super) fn limit_next_namespace(processes: Option<u32>) -> io::Result<()> {
    processes
        .map_or(Ok(()), |processes| set_rlimit(Resource::RLIMIT_NPROC, u64::from(processes) + 2, u64::MAX))?;
    limit_queues()
}
