//! Words a failed step of building a sandbox: the likely cause on this host, and its fix.
//!
//! Nothing here decides what a guest can do: the most that it does is refuse to start.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::errno::Errno;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

use super::{Error, ErrorCode, Hint, Layer, Origin, Result, Setting};

pub(crate) const ALLOW_MOUNTS: &str = "let this process make mounts (see docs/getting-started/host-setup.md)";

/// The error for a step that failed for a shortage, which the step's usual advice would not cure.
pub(crate) fn shortage_error(what: &str, cause: &io::Error) -> Option<Error> {
    let fix = match cause.raw_os_error()? {
        libc::EMFILE => "raise the hard limit on descriptors (ulimit -Hn, or LimitNOFILE= in a systemd unit)",
        libc::ENFILE => "raise the fs.file-max sysctl",
        libc::ENOMEM => "free memory on the host, or raise the limit of the cgroup that Stockade runs in",
        _ => return None,
    };
    Some(Error::internal(what, cause).with_host_fix(fix))
}

/// The shortage, if it is one, and otherwise the layer's refusal with `fix`.
pub(crate) fn layer_error(layer: Layer, what: &str, cause: &io::Error, fix: &str) -> Error {
    shortage_error(what, cause)
        .unwrap_or_else(|| Error::unavailable(layer, format_args!("cannot {what}: {cause}"), fix))
}

/// `Context::applying` for a step that takes descriptors or memory.
pub(crate) trait SettingUp<T> {
    fn setting_up(self, layer: Layer, what: &str, fix: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> SettingUp<T> for Result<T, E> {
    fn setting_up(self, layer: Layer, what: &str, fix: &str) -> Result<T> {
        self.map_err(|cause| layer_error(layer, what, &cause.into(), fix))
    }
}

/// Explains a refused namespace by the setting that most likely did it.
pub(crate) fn namespace_error(cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    if let Some(exhausted) = shortage_error("make a namespace", &cause) {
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

pub(crate) fn cgroup_error(cause: io::Error) -> Error {
    if let Some(error) = shortage_error("make a cgroup", &cause) {
        return error;
    }
    let parent = Hint::using("name a cgroup delegated to this user", Setting::CgroupParent);
    Error::unavailable(Layer::Cgroup, cause, Hint::from("run as root").or(parent))
}

/// For cgroup v2's "no internal processes" rule. `is_alone` says that the processes are all Stockade's.
pub(crate) fn busy_cgroup_error(cgroup: &Path, is_alone: bool) -> Error {
    let (holds, fix) = match is_alone {
        true => ("this program", Hint::using("let it move to a leaf", Setting::MayMoveProcess)),
        false => ("other processes", Hint::default()),
    };
    let other = "name an empty delegated cgroup (see docs/getting-started/host-setup.md)";
    let cause = format!("{} holds {holds}, so it cannot be divided", cgroup.display());
    Error::unavailable(Layer::Cgroup, cause, fix.or(Hint::using(other, Setting::CgroupParent)))
}

/// systemd would stop such a service at a guest's first out-of-memory kill.
pub(crate) fn check_delegation(cgroup: &Path) -> Result<()> {
    if !is_undelegated_service(cgroup) {
        return Ok(());
    }
    let cause = format!("{} belongs to a systemd service without Delegate=", cgroup.display());
    Err(Error::unavailable(Layer::Cgroup, cause, "set Delegate=yes in its unit"))
}

/// Whether systemd keeps this v2 cgroup to itself. It marks each unit's cgroup with an invocation id, and a
/// delegated one with `delegate` too: in `trusted.` for root, and from version 251 in `user.` for everyone.
fn is_undelegated_service(cgroup: &Path) -> bool {
    let has = |name: &&str| rustix::fs::getxattr(cgroup, *name, &mut [0_u8; 64]).is_ok();
    cgroup.extension().is_some_and(|kind| kind == "service")
        && ["trusted.invocation_id", "user.invocation_id"].iter().any(has)
        && !["trusted.delegate", "user.delegate"].iter().any(has)
}

/// The kernel charges a new cgroup to its parent, which for a command is the one with its sandbox's memory limit.
pub(crate) fn command_cgroup_error(cause: io::Error) -> Error {
    if cause.kind() != io::ErrorKind::OutOfMemory {
        return cgroup_error(cause);
    }
    Error::new(ErrorCode::OverQuota, "the sandbox has no memory left for another process")
        .with_hint("Wait for one of its commands to end, or stop one")
}

/// The filesystem of an overlay's upper took no extended attribute. That is the sandbox's disk, or else the cache.
pub(crate) fn overlay_probe_error(is_disk: bool, cause: rustix::io::Errno) -> Error {
    let (what, fix) = match is_disk {
        true => (
            "give the image a writable layer, since this kernel's tmpfs lacks the attributes that an overlay needs",
            "use Linux 6.6 or later, run as root, or set image.read_only in a policy",
        ),
        false => (
            "unpack an image, since its cache's filesystem lacks the attributes that an overlay needs",
            "keep the image cache on ext4, XFS or Btrfs",
        ),
    };
    layer_error(Layer::Root, what, &cause.into(), fix)
}

/// The same for a reviewed folder.
pub(crate) fn review_probe_error(cause: rustix::io::Errno) -> Error {
    let what =
        "hold a folder's changes back, since this kernel's tmpfs lacks the attributes that an overlay needs";
    layer_error(Layer::Root, what, &cause.into(), "use Linux 6.6 or later, or run as root")
}

pub(crate) fn review_mount_error(cause: io::Error) -> Error {
    let fix = "keep the folder on ext4, XFS or Btrfs, and use a kernel with CONFIG_OVERLAY_FS";
    layer_error(Layer::Root, "put a private layer on a reviewed folder", &cause, fix)
}

pub(crate) fn core_dump_error() -> Error {
    let cause = "this host pipes core dumps to a program, and a hard core limit of 0 does not stop that";
    Error::unavailable(Layer::Identity, cause, "start Stockade with a hard core limit of at least 1")
}

/// A guest could change the launcher's executable, or else `cause` kept that from being known.
pub(crate) fn executable_error(cause: Option<io::Error>) -> Error {
    let cause = match cause {
        None => {
            "this program's file can be changed by the guest's uid, and cannot be mounted read-only".into()
        }
        Some(cause) => format!("cannot inspect this program's file: {cause}"),
    };
    Error::unavailable(Layer::Root, cause, format!("{ALLOW_MOUNTS}, or install it as root's file"))
}

pub(crate) fn threaded_launcher_error() -> Error {
    Error::request(
        "a library of this program starts a thread as it loads, so the program cannot be its own launcher",
    )
    .with_hint("Give the path of the stockade command as the helper")
}

pub(crate) fn seccomp_error(cause: &io::Error) -> Error {
    let fix = "use a kernel with CONFIG_SECCOMP_FILTER, outside any sandbox that has a seccomp listener";
    Error::unavailable(Layer::Seccomp, format!("cannot load the filter: {cause}"), fix)
}

pub(crate) fn mount_error(at: &OsStr, cause: &io::Error) -> Error {
    let (why, hint) = match cause.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOENT) => ("it is inside a host folder that lacks it", "Make it there first".into()),
        Some(Errno::ELOOP) => ("that path goes through a link", "Choose a path that does not".into()),
        Some(Errno::ENOTDIR | Errno::EISDIR | Errno::EINVAL) => {
            ("a file mounts only on a file, and a folder on a folder", Hint::default())
        }
        _ => return layer_error(Layer::Root, &format!("set up {at:?}"), cause, ALLOW_MOUNTS),
    };
    Error::policy(format!("cannot mount at {at:?}: {why}")).with_remedies(hint).with_origin(Origin::Mount)
}

/// Runs in the sandbox, where it can look at the file that would not start.
pub(crate) fn exec_error(program: &OsStr, cause: Errno) -> Error {
    let (code, why, hint) = match cause {
        Errno::ENOENT if program.as_bytes().contains(&b'/') && Path::new(program).exists() => {
            let mut magic = [0; 4];
            let read =
                std::fs::File::open(program).and_then(|mut file| io::Read::read_exact(&mut file, &mut magic));
            let (why, hint) = match (read, &magic) {
                (Ok(()), b"\x7fELF") => (
                    "its ELF loader is not in the sandbox, as when it was built for another C library",
                    Hint::using("Mount the loader that `readelf -l` names", Setting::Read)
                        .or("link it statically"),
                ),
                _ => ("its interpreter is not in the sandbox", "Check its #! line".into()),
            };
            (ErrorCode::NotExecutable, why, hint)
        }
        Errno::EMFILE | Errno::ENFILE => (ErrorCode::Internal, cause.desc(), Hint::default()),
        Errno::ENOENT if program == "sudo" => (
            ErrorCode::ProgramNotFound,
            "not found in the sandbox, which has no root user",
            "Run the command without sudo".into(),
        ),
        Errno::ENOENT => (
            ErrorCode::ProgramNotFound,
            "not found in the sandbox",
            Hint::from("Check the name").or(Hint::using("mount its folder", Setting::Read)),
        ),
        Errno::E2BIG => (
            ErrorCode::TooLarge,
            "its arguments and environment are too long",
            "Pass the data on stdin".into(),
        ),
        Errno::ENOEXEC => (
            ErrorCode::NotExecutable,
            "it is neither a binary for this machine nor a #! script",
            Hint::default(),
        ),
        other => (ErrorCode::NotExecutable, other.desc(), Hint::default()),
    };
    Error::new(code, format!("cannot run {program:?}: {why}")).with_remedies(hint)
}
