//! Keeps the host's executable out of a guest's hands.
//!
//! Until its exec, a command runs that executable, so `/proc/self/exe` as a program or in a `#!` line
//! names it on the host's own mount. Landlock refuses that unless a policy shows the file's folder.
//! Without root, a guest could then change the file as its owner, so the launcher first runs itself
//! again from a read-only mount.

use std::convert::Infallible;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use nix::sched::CloneFlags;
use rustix::fs::StatVfsMountFlags;
use rustix::io::{Errno, FdFlags};
use rustix::process::WaitOptions;

use super::{LAUNCHER_ENV_VAR, identity, mounts, process};
use crate::Result;
use crate::error::diagnosis::executable_error;
use crate::wire::{Channel, LAUNCHER_NAME};

const EXECUTABLE: &str = "/proc/self/exe";
const REEXEC_ENV_VAR: &str = "STOCKADE_READ_ONLY";

/// Does not return if it has to start again. It leaves the verdict on a failure to [`check`].
pub(super) fn make_read_only() {
    if std::env::var_os(REEXEC_ENV_VAR).is_none() && is_guest_writable().unwrap_or(false) {
        let _ = reexec();
    }
}

/// Waits for the child that made the mount, which ends once its socket has been closed.
pub(super) fn reap_mount_holder() {
    let _ = rustix::process::wait(WaitOptions::empty());
}

/// `was_guest_writable` is asked before the launcher's user namespace changes what its ids mean.
pub(super) fn check(was_guest_writable: io::Result<bool>) -> Result<()> {
    match was_guest_writable {
        Ok(false) => Ok(()),
        other => Err(executable_error(other.err())),
    }
}

pub(super) fn is_guest_writable() -> io::Result<bool> {
    if identity::is_real_root().map_err(io::Error::other)? {
        return Ok(false);
    }
    let file = std::fs::metadata(EXECUTABLE)?;
    let is_read_only = rustix::fs::statvfs(EXECUTABLE)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    let is_callers = file.uid() == rustix::process::geteuid().as_raw() || file.mode() & 0o022 != 0;
    Ok(is_callers && file.nlink() > 0 && !is_read_only)
}

/// A child makes the mount in namespaces of its own, so that the launcher keeps the host's view.
fn reexec() -> io::Result<Infallible> {
    let (ours, theirs) = Channel::pair()?;
    let hold_mount = || {
        let sent = read_only_copy().and_then(|copy| theirs.send(&(), &[copy.as_fd()]));
        // The loader resolves $ORIGIN through the mount, which lasts as long as this process.
        i32::from(sent.and_then(|()| theirs.receive::<()>()).is_err())
    };
    process::spawn(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS, None, &[theirs.as_fd()], hold_mount)?;
    drop(theirs);
    let copy = ours.receive::<()>()?.and_then(|mut received| received.fds.pop()).ok_or(Errno::NOENT)?;
    rustix::io::fcntl_setfd(&ours, FdFlags::empty())?;
    let loader = std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path));
    let variables =
        [LAUNCHER_ENV_VAR, REEXEC_ENV_VAR].map(|name| (name, "1".into())).into_iter().chain(loader);
    let variables =
        variables.map(|(name, value)| CString::new([name.into(), value].join("=".as_ref()).into_vec()));
    Ok(nix::unistd::fexecve(copy, &[LAUNCHER_NAME], &variables.collect::<Result<Vec<_>, _>>()?)?)
}

fn read_only_copy() -> io::Result<OwnedFd> {
    let file = mounts::open_source(std::fs::read_link(EXECUTABLE)?.as_os_str())?;
    let (found, running) = (rustix::fs::fstat(&file)?, rustix::fs::stat(EXECUTABLE)?);
    if (found.st_dev, found.st_ino) != (running.st_dev, running.st_ino) {
        return Err(Errno::STALE.into());
    }
    let copy = mounts::clone_tree(&file)?;
    mounts::restrict(&copy, mounts::READ_ONLY)?;
    mounts::attach(&copy, file)?;
    Ok(copy)
}
