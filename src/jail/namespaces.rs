//! The namespaces that need no more than a call.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, SocketType};

use super::layer_switch::{TestLayer, is_off};
use crate::error::Context;
use crate::error::diagnosis::namespace_error;
use crate::wire::{LOOPBACK_CONGESTION_CONTROL, MAX_TCP_BUFFER};
use crate::{Layer, Result};

/// Connections in TIME_WAIT, of 256 bytes each. Further ones close at once.
const MAX_TIME_WAIT: &str = "8192";
/// Unless sandboxes are asked for faster than this, the next network waits this long, and so takes no CPU from a short run.
const SHORT_RUN: Duration = Duration::from_millis(15);

/// A copy of the host's mounts in which nothing that init does shows on the host, or the reverse.
pub(super) fn unshare_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).map_err(namespace_error)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).map_err(namespace_error)
}

/// A copy of `template`, or of the present namespace. Their mounts are private already.
pub(super) fn copy_mounts(template: Option<BorrowedFd<'_>>) -> Result<()> {
    template.map_or(Ok(()), |template| setns(template, CloneFlags::CLONE_NEWNS)).map_err(namespace_error)?;
    unshare(CloneFlags::CLONE_NEWNS).map_err(namespace_error)
}

/// Enters the namespace that the launcher rooted at the sandbox's cgroup, or else makes one here.
pub(super) fn enter_cgroup_namespace(prepared: Option<BorrowedFd<'_>>) -> Result<()> {
    match prepared {
        Some(namespace) => setns(namespace, CloneFlags::CLONE_NEWCGROUP),
        None => unshare(CloneFlags::CLONE_NEWCGROUP),
    }
    .map_err(namespace_error)
}

pub(super) fn unshare_ipc_and_uts() -> Result<()> {
    let ipc = if is_off(TestLayer::Pids) { CloneFlags::empty() } else { CloneFlags::CLONE_NEWIPC };
    unshare(ipc | CloneFlags::CLONE_NEWUTS).map_err(namespace_error)?;
    rustix::system::sethostname(b"stockade").map_err(namespace_error)?;
    rustix::system::setdomainname(b"(none)").map_err(namespace_error)
}

/// Sets the limits of the present network namespace that the memory scan relies on, and its congestion control.
/// Init does this through its own `/proc`, since the host's may be read-only.
pub(super) fn limit_network() -> Result<()> {
    let buffers = format!("4096 {} {MAX_TCP_BUFFER}", MAX_TCP_BUFFER / 2);
    [
        ("tcp_rmem", &*buffers),
        ("tcp_max_tw_buckets", MAX_TIME_WAIT),
        ("tcp_congestion_control", LOOPBACK_CONGESTION_CONTROL),
    ]
    .into_iter()
    .filter(|_| !is_off(TestLayer::Network))
    .try_for_each(|(name, value)| std::fs::write(format!("/proc/sys/net/ipv4/{name}"), value))
    .applying(
        Layer::Cgroup,
        "limit the sandbox's TCP buffers",
        "let this process write its own network's sysctls",
    )
}

/// Lets any user of the present network namespace listen below port 1024. No capability could: the guest's user
/// namespace does not own the network.
pub(super) fn allow_low_ports() -> Result<()> {
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").doing("open the ports below 1024")
}

/// The network namespace that the launcher is in, which has only loopback and goes to the next init.
///
/// Making one is the slowest step of a build, so the launcher does it while it is idle.
pub(super) struct SpareNetwork {
    /// `None` once a sandbox has it.
    made: Option<Result<()>>,
    last_taken: Option<Instant>,
    due: Instant,
}

impl SpareNetwork {
    pub fn new() -> Self {
        Self { made: None, last_taken: None, due: Instant::now() }
    }

    /// When to call [`prepare`](Self::prepare).
    pub fn due(&self) -> Option<Instant> {
        self.made.is_none().then_some(self.due)
    }

    /// A failure shows when a sandbox needs the network, and it fails again.
    pub fn prepare(&mut self) {
        self.made = Some(unshare_network());
    }

    /// Afterwards the launcher is in a network that no sandbox has had, and no later one will.
    pub fn take(&mut self) -> Result<()> {
        let now = Instant::now();
        let is_busy = self.last_taken.replace(now).is_some_and(|last| now - last < SHORT_RUN);
        self.due = if is_busy { now } else { now + SHORT_RUN };
        self.made.take().filter(Result::is_ok).unwrap_or_else(unshare_network)
    }
}

fn unshare_network() -> Result<()> {
    if is_off(TestLayer::Network) {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNET).map_err(namespace_error)?;
    set_loopback_up().map_err(namespace_error)
}

fn set_loopback_up() -> io::Result<()> {
    /// The kernel's `struct ifreq`, with its flags member.
    #[repr(C, align(8))]
    struct InterfaceFlags {
        name: [u8; 16],
        flags: i16,
        rest: [u8; 22],
    }
    const _: () = assert!(size_of::<InterfaceFlags>() == size_of::<libc::ifreq>());
    const UP: i16 = 1;

    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let request = InterfaceFlags { name: *b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0", flags: UP, rest: [0; 22] };
    // SAFETY: this request only reads one ifreq, and `request` has that size and a terminated name.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_ioctl, socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request)
    })?;
    Ok(())
}
