//! Loads a compiled filter, and answers the calls that it refers to the supervisor.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::layer_switch::{TestLayer, is_off};
use crate::wire::Instruction;

const SECCOMP_USER_NOTIF_FLAG_CONTINUE: u32 = 1;

/// Puts the calling process under `filter` for good, and returns the filter's listener.
pub(super) fn install(filter: &[Instruction]) -> io::Result<OwnedFd> {
    // 6 is `BPF_RET | BPF_K`.
    let allow_all = [Instruction { code: 6, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW }];
    let filter = if is_off(TestLayer::Seccomp) { &allow_all } else { filter };
    let len = u16::try_from(filter.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: `Instruction` is laid out as `sock_filter`, and the kernel only copies `len` of them.
    let fd =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    let fd = RawFd::try_from(Errno::result(fd)?).map_err(io::Error::other)?;
    // SAFETY: with that flag, a successful call returns a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The supervisor's end of a filter.
#[derive(Debug)]
pub(crate) struct SeccompListener(OwnedFd);

impl SeccompListener {
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Answers one waiting call: it goes on if `may_continue` says so, and otherwise gets `EPERM`. Returns
    /// which. `None` means that no process is left under the filter, and `WouldBlock` that no call is
    /// waiting.
    ///
    /// The decision may rest only on the registers. With `SECCOMP_USER_NOTIF_FLAG_CONTINUE`, another thread
    /// can change the memory behind a pointer after the check: see seccomp_unotify(2).
    pub fn respond_to_next(
        &self,
        mut may_continue: impl FnMut(&libc::seccomp_notif) -> bool,
    ) -> io::Result<Option<bool>> {
        loop {
            // Receiving ignores O_NONBLOCK, but does not block after a poll has seen a call.
            let mut waiting = [PollFd::new(&self.0, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut waiting, Some(&Timespec::default())))?;
            match waiting[0].revents() {
                events if events.contains(PollFlags::IN) => {}
                events if events.is_empty() => return Err(io::ErrorKind::WouldBlock.into()),
                _ => return Ok(None),
            }
            match self.answer(&mut may_continue) {
                // The caller was interrupted or killed meanwhile.
                Err(Errno::ENOENT | Errno::EINTR) => {}
                other => return Ok(Some(other?)),
            }
        }
    }

    fn answer(&self, may_continue: impl FnOnce(&libc::seccomp_notif) -> bool) -> nix::Result<bool> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: the request number encodes the size of `seccomp_notif`, which is all that is written.
        Errno::result(unsafe {
            libc::ioctl(self.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
        })?;
        let continues = may_continue(&call);
        let (error, flags) =
            if continues { (0, SECCOMP_USER_NOTIF_FLAG_CONTINUE) } else { (-libc::EPERM, 0) };
        let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        loop {
            // SAFETY: the request number encodes the size of `seccomp_notif_resp`, which is only read.
            let sent =
                unsafe { libc::ioctl(self.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
            match Errno::result(sent) {
                Err(Errno::EINTR) => {}
                Ok(_) | Err(Errno::ENOENT) => return Ok(continues),
                Err(cause) => return Err(cause),
            }
        }
    }
}

impl From<OwnedFd> for SeccompListener {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsRawFd for SeccompListener {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
