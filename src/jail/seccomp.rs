//! Loads a compiled filter, and takes and answers the calls that it refers to init.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

use super::layer_switch::{TestLayer, is_off};
use crate::wire::Instruction;

/// Puts the calling process under `filter` for good, and returns the filter's listener.
pub(super) fn install(filter: &[Instruction]) -> io::Result<OwnedFd> {
    // 6 is `BPF_RET | BPF_K`.
    let allow_all = [Instruction { code: 6, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW }];
    let filter = if is_off(TestLayer::Seccomp) { &allow_all } else { filter };
    let len = u16::try_from(filter.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    let load = |more: libc::c_ulong| {
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | more;
        // SAFETY: `Instruction` is laid out as `sock_filter`, and the kernel only copies `len` of them.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        })
    };
    // With this flag of Linux 5.19, no signal handler runs while init writes a call's result to the caller's memory.
    let fd = match load(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(Errno::EINVAL) => load(0),
        loaded => loaded,
    };
    let fd = RawFd::try_from(fd?).map_err(io::Error::other)?;
    // SAFETY: with `NEW_LISTENER`, a successful call returns a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// It ignores `O_NONBLOCK`, but does not block after a poll has seen a call.
pub(super) fn receive(listener: BorrowedFd<'_>) -> nix::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the request number encodes the size of `seccomp_notif`, which is all that is written.
    Errno::result(unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
    })?;
    Ok(call)
}

pub(super) fn respond(listener: BorrowedFd<'_>, answer: libc::seccomp_notif_resp) -> nix::Result<()> {
    // SAFETY: the request number encodes the size of `seccomp_notif_resp`, which is only read.
    Errno::result(unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer)
    })
    .map(drop)
}

/// Has the caller and init wake each other on the same CPU, which saves most of a round trip. It needs Linux 6.6.
pub(super) fn wake_in_sync(listener: BorrowedFd<'_>) -> nix::Result<()> {
    const SECCOMP_IOCTL_NOTIF_SET_FLAGS: libc::Ioctl = 0x4008_2104;
    const SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP: libc::c_ulong = 1;
    // SAFETY: on a seccomp listener, this request takes its flags by value and touches no memory.
    Errno::result(unsafe {
        libc::ioctl(listener.as_raw_fd(), SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
    })
    .map(drop)
}
