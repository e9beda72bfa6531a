//! Mounts as descriptors: made detached, locked down, and only then attached.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags, openat2};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_reconfigure, fsconfig_set_string, fsmount, fsopen, fspick, move_mount, open_tree,
};

pub(super) const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;
pub(super) const NODEV: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NODEV;
pub(super) const NOEXEC: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOEXEC;
const NOSUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;

/// A new filesystem, never setuid.
pub(super) fn new(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        fsconfig_set_string(&context, *key, *value)?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags | NOSUID)?)
}

/// How the mount at `path` keeps access times, as the flags for a new one.
pub(super) fn atime_flags(path: &str) -> io::Result<MountAttrFlags> {
    // rustix gives this name the value of MS_RELATIME, and libc lacks it on musl.
    const ST_RELATIME: StatVfsMountFlags = StatVfsMountFlags::from_bits_retain(0x1000);
    let found = rustix::fs::statvfs(path)?.f_flag;
    let mut flags = if found.contains(StatVfsMountFlags::NOATIME) {
        MountAttrFlags::MOUNT_ATTR_NOATIME
    } else if found.contains(ST_RELATIME) {
        MountAttrFlags::MOUNT_ATTR_RELATIME
    } else {
        MountAttrFlags::MOUNT_ATTR_STRICTATIME
    };
    flags.set(MountAttrFlags::MOUNT_ATTR_NODIRATIME, found.contains(StatVfsMountFlags::NODIRATIME));
    Ok(flags)
}

pub(super) fn open_fs_context(mount: impl AsFd) -> io::Result<OwnedFd> {
    Ok(fspick(mount, "", FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH)?)
}

/// Resizes a tmpfs. `context` is from `open_fs_context`.
pub(super) fn resize_tmpfs(context: impl AsFd, bytes: u64, inodes: u64) -> io::Result<()> {
    fsconfig_set_string(&context, "size", bytes.to_string())?;
    fsconfig_set_string(&context, "nr_inodes", inodes.to_string())?;
    Ok(fsconfig_reconfigure(context)?)
}

/// Opens a host path without following any link, so that a swapped one cannot redirect a mount.
pub(super) fn open_source(path: &OsStr) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// A detached copy of `source` and of all mounts beneath it.
pub(super) fn clone_tree(source: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(open_tree(source, "", flags)?)
}

/// A detached mount of one file in `folder`, with the flags of that folder's mount.
pub(super) fn clone_file(folder: impl AsFd, name: &str) -> io::Result<OwnedFd> {
    Ok(open_tree(folder, name, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

/// Sets `flags` and nosuid on a mount and on every mount beneath it. It also makes them `MS_PRIVATE`, so that
/// nothing that the host mounts later propagates in without those flags.
pub(super) fn restrict(mount: impl AsFd, flags: MountAttrFlags) -> io::Result<()> {
    set_attributes(mount.as_fd(), libc::AT_RECURSIVE, flags | NOSUID, None)
}

/// Makes one mount read-only, and leaves those beneath it as they are.
pub(super) fn set_read_only(mount: impl AsFd) -> io::Result<()> {
    set_attributes(mount.as_fd(), 0, READ_ONLY, None)
}

/// Shows a detached mount's files under the ids that the user namespace `mapping` gives them.
pub(super) fn idmap(mount: impl AsFd, mapping: BorrowedFd<'_>) -> io::Result<()> {
    set_attributes(mount.as_fd(), libc::AT_RECURSIVE, MountAttrFlags::MOUNT_ATTR_IDMAP, Some(mapping))
}

pub(super) fn attach(mount: impl AsFd, point: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(mount, "", point, "", flags)?)
}

/// Attaches to a name in `folder`, and follows no link.
pub(super) fn attach_at(mount: impl AsFd, folder: impl AsFd, name: &Path) -> io::Result<()> {
    Ok(move_mount(mount, "", folder, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn set_attributes(
    mount: BorrowedFd<'_>,
    depth: libc::c_int,
    set: MountAttrFlags,
    mapping: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: set.bits().into(),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: mapping.map_or(0, |fd| fd.as_raw_fd().cast_unsigned().into()),
    };
    let (fd, flags, size) = (mount.as_raw_fd(), libc::AT_EMPTY_PATH | depth, size_of_val(&attributes));
    // SAFETY: the kernel only reads the empty path and `size` bytes of `attributes`, and both
    // descriptors are borrowed for the length of the call.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const attributes, size)
    })?;
    Ok(())
}
