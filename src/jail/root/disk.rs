//! The one filesystem that holds all that a sandbox writes, and so caps it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Command, Stdio};

use nix::errno::Errno;
use rustix::fs::{Mode, OFlags};
use rustix::mount::MountAttrFlags;

use crate::error::diagnosis::{ALLOW_MOUNTS, SettingUp};
use crate::jail::mounts::{self, NODEV};
use crate::wire::{ImagePlan, Plan};
use crate::{Layer, Result};

const LOOP_CTL_GET_FREE: libc::c_ulong = 0x4c82;
const LOOP_CONFIGURE: libc::c_ulong = 0x4c0a;
/// `LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO`. With direct I/O, no page is cached a second time outside the cgroup.
const LOOP_FLAGS: u32 = 4 | 16;

/// The kernel's `struct loop_config`, with the two members that are not zero here.
#[repr(C, align(8))]
struct LoopConfig {
    fd: i32,
    before: [u32; 14],
    flags: u32,
    after: [u32; 60],
}

pub(super) fn new(plan: &Plan) -> Result<OwnedFd> {
    if let Some(folder) = plan.image.as_ref().and_then(ImagePlan::disk_folder) {
        let fix = "run as root, with e2fsprogs and loop devices, and name an existing folder on a local disk";
        return in_file(folder, plan.limits.disk).setting_up(
            Layer::Root,
            &format!("make a disk in {folder:?}"),
            fix,
        );
    }
    let (size, inodes) = (plan.limits.disk.to_string(), plan.limits.inodes.to_string());
    let flags = if plan.is_stateless { NODEV | MountAttrFlags::MOUNT_ATTR_NOATIME } else { NODEV };
    mounts::new("tmpfs", &[("mode", "700"), ("size", &size), ("nr_inodes", &inodes)], flags).setting_up(
        Layer::Root,
        "make a tmpfs",
        ALLOW_MOUNTS,
    )
}

/// An ext4 in a sparse file that has no name. Nothing but the kernel and `mkfs` ever writes that file, and it goes
/// away with the last mount, however the sandbox ends.
fn in_file(folder: &OsStr, size: u64) -> io::Result<OwnedFd> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::EXCL | OFlags::CLOEXEC;
    let file =
        File::from(rustix::fs::openat(mounts::open_source(folder)?, ".", flags, Mode::RUSR | Mode::WUSR)?);
    file.set_len(size)?;
    let options = "-qF -b4096 -m0 -O^has_journal,^resize_inode,sparse_super2 -Enodiscard,num_backup_sb=0 /proc/self/fd/0";
    let mut mkfs = Command::new("mkfs.ext4");
    mkfs.args(options.split(' '))
        .env_clear()
        .env("PATH", "/usr/sbin:/sbin")
        .stdin(Stdio::from(file.try_clone()?));
    if !mkfs.status()?.success() {
        return Err(io::Error::other(
            "mkfs.ext4 failed: the disk limit may be too small, or the folder full",
        ));
    }
    let (path, _device) = attach_loop_device(&file)?;
    mounts::new("ext4", &[("source", &path)], NODEV)
}

fn attach_loop_device(file: &File) -> io::Result<(String, File)> {
    let control = File::open("/dev/loop-control")?;
    let config = LoopConfig { fd: file.as_raw_fd(), before: [0; 14], flags: LOOP_FLAGS, after: [0; 60] };
    loop {
        // SAFETY: this request takes no argument.
        let number =
            Errno::result(unsafe { libc::syscall(libc::SYS_ioctl, control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
        let path = format!("/dev/loop{number}");
        let device = File::options().read(true).write(true).open(&path)?;
        // SAFETY: this request only reads one `loop_config`, and `config` has its size and layout.
        match Errno::result(unsafe {
            libc::syscall(libc::SYS_ioctl, device.as_raw_fd(), LOOP_CONFIGURE, &raw const config)
        }) {
            // Another process took it first. The launcher's deadline for a build bounds the tries.
            Err(Errno::EBUSY) => {}
            done => return Ok(done.map(|_| (path, device))?),
        }
    }
}
