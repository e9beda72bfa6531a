//! The thread whose call init emulates: its memory and its files.
//!
//! `EPERM` means that init may not look, as at a process that is not dumpable.

use std::ffi::CString;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use crate::policy::syscalls::low;

/// The smallest page.
const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
pub(super) struct Caller(Pid);

impl Caller {
    pub fn of(call: &libc::seccomp_notif) -> Self {
        Self(Pid::from_raw(call.pid.cast_signed()))
    }

    /// With root inside, init is root and the caller may not be. Init must not act for it then.
    pub fn has_inits_user(self) -> bool {
        let status = std::fs::read(format!("{}/status", self.0)).unwrap_or_default();
        let own = rustix::process::geteuid().as_raw();
        let wanted = format!("Uid:\t{own}\t{own}\t{own}\t{own}");
        status.split(|byte| *byte == b'\n').any(|line| line == wanted.as_bytes())
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result<()> {
        let remote = [remote(address, bytes.len())?];
        whole(process_vm_writev(self.0, &[IoSlice::new(bytes)], &remote), bytes.len())
    }

    pub fn read(self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        whole(
            process_vm_readv(self.0, &mut [IoSliceMut::new(&mut bytes)], &[remote(address, length)?]),
            length,
        )?;
        Ok(bytes)
    }

    /// A page at a time, since the next may not be mapped.
    pub fn read_string(self, mut address: u64) -> Result<CString> {
        let mut bytes = Vec::new();
        while bytes.len() < libc::PATH_MAX as usize {
            let length = PAGE - address % PAGE;
            bytes.extend(self.read(address, usize::try_from(length).map_err(|_| Errno::FAULT)?)?);
            if let Ok(string) = std::ffi::CStr::from_bytes_until_nul(&bytes) {
                return Ok(string.into());
            }
            address = address.wrapping_add(length);
        }
        Err(Errno::NAMETOOLONG)
    }

    /// A handle on the file behind one of its descriptors, or on its working directory for `AT_FDCWD`.
    ///
    /// It is never a copy of the descriptor, since closing that could make init wait for a lock that a guest holds.
    pub fn descriptor(self, fd: u64) -> Result<OwnedFd> {
        let link = match low(fd).cast_signed() {
            libc::AT_FDCWD => format!("{}/cwd", self.0),
            fd => format!("{}/fd/{fd}", self.0),
        };
        rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .map_err(|cause| if cause == Errno::NOENT { Errno::BADF } else { Errno::PERM })
    }

    /// A handle on the file that `address` names, from the descriptor `folder`. `flags` are a call's `AT_` flags.
    pub fn path(self, folder: u64, address: u64, flags: i32) -> Result<OwnedFd> {
        let path = self.read_string(address)?;
        let follows = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        // C libraries name a descriptor in this way.
        let own = path.to_str().ok().and_then(|path| {
            ["/proc/self/fd/", "/dev/fd/"]
                .iter()
                .find_map(|folder| path.strip_prefix(folder))?
                .parse::<u32>()
                .ok()
        });
        if let Some(fd) = own.filter(|_| follows) {
            return self.descriptor(fd.into());
        }
        if path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            return self.descriptor(folder);
        }
        let is_absolute = path.as_bytes().starts_with(b"/");
        let folder = self.descriptor(if is_absolute { AT_FDCWD } else { folder })?;
        let open = OFlags::PATH | OFlags::CLOEXEC | if follows { OFlags::empty() } else { OFlags::NOFOLLOW };
        // Beneath /proc/self, a magic link would lead to one of init's own files.
        rustix::fs::openat2(folder, &path, open, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
            .map_err(|cause| if cause == Errno::LOOP { Errno::PERM } else { cause })
    }
}

/// As a register holds it.
pub(super) const AT_FDCWD: u64 = libc::AT_FDCWD.cast_unsigned() as u64;

fn remote(address: u64, len: usize) -> Result<RemoteIoVec> {
    Ok(RemoteIoVec { base: address.try_into().map_err(|_| Errno::FAULT)?, len })
}

fn whole(copied: nix::Result<usize>, length: usize) -> Result<()> {
    match copied {
        Ok(copied) if copied == length => Ok(()),
        Ok(_) | Err(nix::Error::EFAULT) => Err(Errno::FAULT),
        Err(_) => Err(Errno::PERM),
    }
}
