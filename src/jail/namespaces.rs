//! The namespaces that need no more than a call, and the reasons why a host refuses any of them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, SocketType};

use super::exhaustion;
use super::layer_switch::{TestLayer, is_off};
use crate::error::Context;
use crate::wire::{Channel, Received, ToInit};
use crate::{Error, Layer, Result};

/// A copy of the host's mounts in which nothing that init does shows on the host, or the reverse.
pub(super) fn unshare_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).map_err(error)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).map_err(error)
}

/// A copy of `template`, or of the present namespace. Their mounts are private already.
pub(super) fn copy_mounts(template: Option<BorrowedFd<'_>>) -> Result<()> {
    template.map_or(Ok(()), |template| setns(template, CloneFlags::CLONE_NEWNS)).map_err(error)?;
    unshare(CloneFlags::CLONE_NEWNS).map_err(error)
}

/// Enters the namespace that the launcher rooted at the sandbox's cgroup, or else makes one here.
pub(super) fn enter_cgroup_namespace(prepared: Option<BorrowedFd<'_>>) -> Result<()> {
    match prepared {
        Some(namespace) => setns(namespace, CloneFlags::CLONE_NEWCGROUP),
        None => unshare(CloneFlags::CLONE_NEWCGROUP),
    }
    .map_err(error)
}

pub(super) fn unshare_ipc_and_uts() -> Result<()> {
    let ipc = if is_off(TestLayer::Pids) { CloneFlags::empty() } else { CloneFlags::CLONE_NEWIPC };
    unshare(ipc | CloneFlags::CLONE_NEWUTS).map_err(error)?;
    rustix::system::sethostname(b"stockade").map_err(error)?;
    rustix::system::setdomainname(b"(none)").map_err(error)
}

/// Init waits here for the network that the launcher has made meanwhile.
pub(super) fn enter_network(launcher: &Channel) -> Result<()> {
    match launcher.receive().doing("hear from the launcher")? {
        Some(Received { message: ToInit::Network, ref fds }) if let [network] = &fds[..] => {
            setns(network, CloneFlags::CLONE_NEWNET).map_err(error)
        }
        _ => Err(Error::internal("enter the network", "the launcher sent none")),
    }
}

/// The network namespace that the launcher is in, which has only loopback and goes to the next init.
///
/// Making one is the slowest step of a build. So the launcher makes the first while init builds the root, and
/// later ones while it is idle.
#[derive(Default)]
pub(super) struct SpareNetwork {
    is_unused: bool,
    has_tried: bool,
}

impl SpareNetwork {
    pub fn is_due(&self) -> bool {
        !self.has_tried
    }

    /// A failure shows when a sandbox needs the network.
    pub fn prepare(&mut self) {
        *self = Self { is_unused: unshare_network().is_ok(), has_tried: true };
    }

    /// Afterwards the launcher is in a network that no sandbox has had.
    pub fn renew(&mut self) -> Result<()> {
        if !self.is_unused {
            unshare_network()?;
            self.is_unused = true;
        }
        Ok(())
    }

    pub fn take(&mut self) -> Result<File> {
        self.renew()?;
        *self = Self::default();
        File::open("/proc/self/ns/net").map_err(error)
    }
}

fn unshare_network() -> Result<()> {
    if is_off(TestLayer::Network) {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNET).map_err(error)?;
    set_loopback_up().map_err(error)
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

/// Explains a refused namespace by the setting that most likely did it.
pub(super) fn error(cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    if let Some(exhausted) = exhaustion::error("make a namespace", &cause) {
        return exhausted;
    }
    let setting = |name: &str| std::fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
    let (why, fix) = match Errno::from_raw(cause.raw_os_error().unwrap_or(0)) {
        Errno::ENOSPC => (
            "the limit on user namespaces or another kind is reached",
            "raise user.max_user_namespaces and the other user.max_*_namespaces sysctls",
        ),
        Errno::EPERM | Errno::EINVAL if is_chroot() => (
            "this process is in a chroot, where the kernel refuses user namespaces",
            "run outside the chroot, or enter its folder with pivot_root, as systemd-nspawn and bubblewrap do",
        ),
        Errno::EINVAL => {
            ("the kernel lacks a namespace", "use a kernel with CONFIG_USER_NS and the other six")
        }
        Errno::EPERM | Errno::EACCES
            if setting("kernel/apparmor_restrict_unprivileged_userns").trim() == "1" =>
        {
            (
                "AppArmor restricts user namespaces",
                "give this program an AppArmor profile with the `userns,` rule (see docs/getting-started/host-setup.md), or run as root",
            )
        }
        Errno::EPERM if setting("kernel/unprivileged_userns_clone").trim() == "0" => (
            "user namespaces are turned off",
            "set the kernel.unprivileged_userns_clone sysctl to 1, or run as root",
        ),
        Errno::EPERM | Errno::EACCES | Errno::ENOSYS => (
            "a container, a chroot or a security module refuses namespaces",
            "let this process make user namespaces and mounts (for Docker, see docs/getting-started/host-setup.md), outside any chroot",
        ),
        _ => ("a namespace could not be made", "check that the host has processes to spare"),
    };
    Error::unavailable(Layer::Namespaces, format!("{why}: {cause}"), fix)
}

/// Whether the root is a plain folder. A chroot into a mount point cannot be told from inside.
fn is_chroot() -> bool {
    rustix::fs::statx(CWD, "/", AtFlags::empty(), StatxFlags::empty()).is_ok_and(|root| {
        (root.stx_attributes_mask - root.stx_attributes).contains(StatxAttributes::MOUNT_ROOT)
    })
}
