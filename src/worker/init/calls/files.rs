//! The calls that are harmless on the sandbox's own files, and not on the host's. The filter cannot tell which file a
//! call is for. So init opens it, checks that handle, and makes the call on the same handle.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, Statx, StatxFlags, XattrFlags};
use rustix::io::{Errno, Result};

use super::Answer;
use super::caller::{AT_FDCWD, Caller};
use crate::policy::syscalls::low;

/// The kernel's own limit on one attribute.
const MAX_VALUE: u64 = 64 << 10;
/// What init writes is charged to no guest, so all attributes together have this limit.
const MAX_ATTRIBUTE_BYTES: u64 = 4 << 20;
/// The kernel's record of an attribute, without its name and value.
const ATTRIBUTE_OVERHEAD: u64 = 64;
/// tmpfs counts each KiB of attributes as one inode.
const BYTES_PER_INODE: u64 = 1024;
const MAX_LOCKED_FILES: usize = 4096;

pub(super) struct FileCalls<'a> {
    disk: &'a OwnedFd,
    /// The most that the attributes can take.
    attribute_bytes: u64,
    /// The inodes whose lock has been granted.
    locked: HashSet<u64>,
}

struct Target {
    handle: OwnedFd,
    kind: FileType,
    inode: u64,
    is_own: bool,
}

impl<'a> FileCalls<'a> {
    pub fn new(disk: &'a OwnedFd) -> Self {
        Self { disk, attribute_bytes: 0, locked: HashSet::new() }
    }

    pub fn emulate(&mut self, name: &str, call: &libc::seccomp_notif) -> Option<Answer> {
        let (caller, [a, b, c, d, e, _]) = (Caller::of(call), call.data.args);
        let open = || match name {
            "fchmod" | "fsetxattr" | "fremovexattr" | "flock" if low(a).cast_signed() < 0 => Err(Errno::BADF),
            "fchmod" | "fsetxattr" | "fremovexattr" | "flock" => caller.descriptor(a),
            "fchmodat" => caller.path(a, b, 0),
            "fchmodat2" => caller.path(a, b, low(d).cast_signed()),
            "lsetxattr" | "lremovexattr" => caller.path(AT_FDCWD, a, libc::AT_SYMLINK_NOFOLLOW),
            _ => caller.path(AT_FDCWD, a, 0),
        };
        let disk = self.disk;
        let target = || if caller.has_inits_user() { Target::new(open()?, disk) } else { Err(Errno::PERM) };
        // Copying tools go on after ENOTSUP, and after no other error.
        let (refusal, unsupported) = (Answer::Refuse(Errno::PERM), Answer::Fail(Errno::NOTSUP));
        let (done, otherwise) = match name {
            "chmod" | "fchmod" => (target().and_then(|target| target.change_mode(b)), refusal),
            "fchmodat" | "fchmodat2" => (target().and_then(|target| target.change_mode(c)), refusal),
            "flock" => (target().and_then(|target| self.lock(&target, low(b).cast_signed())), refusal),
            "setxattr" | "lsetxattr" | "fsetxattr" => {
                let set = |path: &str, name: &[u8]| {
                    let length = Some(d).filter(|length| *length <= MAX_VALUE).ok_or(Errno::TOOBIG)?;
                    let value = caller.read(c, usize::try_from(length).map_err(|_| Errno::TOOBIG)?)?;
                    self.reserve(ATTRIBUTE_OVERHEAD + name.len() as u64 + length)?;
                    rustix::fs::setxattr(path, name, &value, XattrFlags::from_bits_retain(low(e)))
                };
                (with_attribute(caller, b, target, set), unsupported)
            }
            "removexattr" | "lremovexattr" | "fremovexattr" => {
                let remove = |path: &str, name: &[u8]| rustix::fs::removexattr(path, name);
                (with_attribute(caller, b, target, remove), unsupported)
            }
            _ => return None,
        };
        Some(match done {
            Ok(()) => Answer::Return(0),
            Err(Errno::PERM) => otherwise,
            Err(errno) => Answer::Fail(errno),
        })
    }

    fn reserve(&mut self, bytes: u64) -> Result<()> {
        // Init sees no attribute go, but the inodes in use bound what is left of them.
        let disk = rustix::fs::fstatvfs(self.disk)?;
        let held = self
            .attribute_bytes
            .min(disk.f_files.saturating_sub(disk.f_ffree).saturating_mul(BYTES_PER_INODE));
        self.attribute_bytes =
            Some(held + bytes).filter(|all| *all <= MAX_ATTRIBUTE_BYTES).ok_or(Errno::NOSPC)?;
        Ok(())
    }

    /// Init cannot take a lock for the caller. But a file's first lock conflicts with none, so it is granted without
    /// one, and every later lock is refused. That is enough for a program that locks a file of its own making, as Java
    /// does at each start.
    fn lock(&mut self, target: &Target, operation: i32) -> Result<()> {
        let is_granted = target.is_own
            && (operation & !libc::LOCK_NB == libc::LOCK_UN
                || self.locked.len() < MAX_LOCKED_FILES && self.locked.insert(target.inode));
        if is_granted { Ok(()) } else { Err(Errno::PERM) }
    }
}

/// Calls `change` with a path to the target and the attribute's name, if both are allowed.
fn with_attribute(
    caller: Caller,
    name: u64,
    target: impl FnOnce() -> Result<Target>,
    change: impl FnOnce(&str, &[u8]) -> Result<()>,
) -> Result<()> {
    let name = caller.read_string(name)?.into_bytes();
    // Without host root, an overlay keeps its own records in `user.overlay.*`.
    if !name.starts_with(b"user.") || name.starts_with(b"user.overlay.") {
        return Err(Errno::PERM);
    }
    let target = target()?;
    if target.is_own { change(&target.path(), &name) } else { Err(Errno::PERM) }
}

impl Target {
    fn new(handle: OwnedFd, disk: &OwnedFd) -> Result<Self> {
        let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
        let device = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor);
        let [file, disk] = [&handle, disk].map(|fd| rustix::fs::statx(fd, "", AtFlags::EMPTY_PATH, wanted));
        let (file, root) = (file?, rustix::fs::statx(rustix::fs::CWD, "/", AtFlags::empty(), wanted)?);
        // The root is an image's overlay, or else read-only.
        let is_own = device(&file) == device(&disk?) || file.stx_mnt_id == root.stx_mnt_id;
        Ok(Self { handle, kind: FileType::from_raw_mode(file.stx_mode.into()), inode: file.stx_ino, is_own })
    }

    /// Relative to `/proc`. It is valid while this lasts.
    fn path(&self) -> String {
        format!("self/fd/{}", self.handle.as_raw_fd())
    }

    /// On a folder, setgid only passes its group on to new files, and setuid does nothing.
    fn change_mode(&self, mode: u64) -> Result<()> {
        match self.kind {
            FileType::Symlink => Err(Errno::NOTSUP),
            kind if self.is_own || kind.is_dir() => {
                rustix::fs::chmod(self.path(), Mode::from_raw_mode(low(mode) & 0o7777))
            }
            _ => Err(Errno::PERM),
        }
    }
}
