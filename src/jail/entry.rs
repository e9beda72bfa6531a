//! Turns any executable that links this crate into the launcher, before its `main` runs.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use rustix::net::{SocketType, sockopt};

use super::{launcher, process};

/// Set in the environment of a process that is to become the launcher. Its socket is its stdin.
pub(crate) const LAUNCHER_ENV_VAR: &str = "STOCKADE_LAUNCHER";

// The low priority puts this ahead of the program's own constructors, which may start threads.
#[used]
#[unsafe(link_section = ".init_array.00100")]
static CONSTRUCTOR: extern "C" fn() = run_launcher_if_requested;

extern "C" fn run_launcher_if_requested() {
    if std::env::var_os(LAUNCHER_ENV_VAR).is_none() || is_setuid() {
        return;
    }
    if sockopt::socket_type(rustix::stdio::stdin().as_fd()) != Ok(SocketType::SEQPACKET) {
        return;
    }
    process::run_and_exit(|| run_launcher(|| ()))
}

/// For a process whose stdin is the supervisor's socket, and which never returns to `main`. `wipe` clears what the
/// process has from its caller.
pub(super) fn run_launcher(wipe: impl FnOnce()) -> i32 {
    // SAFETY: both callers have made sure that descriptor 0 is open, and run under `run_and_exit`. So nothing else in
    // this process will use it as stdin or close it.
    let socket = unsafe { OwnedFd::from_raw_fd(0) };
    launcher::main(socket.into(), wipe)
}

/// Whether running this process's own executable again would reach the launcher.
pub(crate) fn can_reexec() -> bool {
    // Reading the static also keeps the linker from dropping it.
    let hook = *std::hint::black_box(&CONSTRUCTOR) as usize;
    !is_setuid()
        && usize::try_from(getauxval(libc::AT_PHDR)).is_ok_and(|main| object_base(main) == object_base(hook))
}

/// A setuid program's environment comes from someone less trusted, who must not get a launcher.
pub(super) fn is_setuid() -> bool {
    getauxval(libc::AT_SECURE) != 0
}

fn getauxval(key: libc::c_ulong) -> libc::c_ulong {
    // SAFETY: getauxval takes no pointer and reads a table that is fixed before any code runs.
    unsafe { libc::getauxval(key) }
}

/// Where the loaded object that holds `address` begins. A static executable has no such record.
fn object_base(address: usize) -> Option<usize> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: dladdr only compares `address`, never reads through it, and has filled `info`
    // whenever it returns non-zero.
    unsafe {
        (libc::dladdr(address as *const libc::c_void, info.as_mut_ptr()) != 0)
            .then(|| info.assume_init().dli_fbase as usize)
    }
}
