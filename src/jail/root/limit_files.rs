//! Mounts the files that show a command its limits, in place of the host's size. `src/worker/init/` fills them.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::tree::RootTree;
use crate::jail::mounts::{self, NODEV, NOEXEC};
use crate::wire::{LIMIT_FILES, LimitFile, LimitFiles, Plan, usable_cpus};

pub(super) fn new_tmpfs() -> io::Result<OwnedFd> {
    mounts::new("tmpfs", &[("mode", "755"), ("size", "16m")], NODEV | NOEXEC)
}

/// `tmpfs` is attached at the node's place, if the plan has that node. It becomes read-only, and init writes
/// through a copy that is attached nowhere.
pub(super) fn mount(
    plan: &Plan,
    tree: &RootTree,
    proc: BorrowedFd<'_>,
    tmpfs: Option<&OwnedFd>,
) -> io::Result<LimitFiles> {
    let open = |name| rustix::fs::openat(proc, name, OFlags::CLOEXEC, Mode::empty()).map(File::from);
    // The kernel's `/proc/stat` has live counters, so it stays unless it would show too many CPUs.
    let hides_cpus = plan.limits.run_cpus < usable_cpus();
    let cpuinfo = hides_cpus.then(|| open("cpuinfo")).transpose()?;
    let mut files = LimitFiles { shown: Vec::new(), _mount: None, meminfo: open("meminfo")?, cpuinfo };
    let Some(tmpfs) = tmpfs else { return Ok(files) };
    let writable = mounts::clone_tree(tmpfs)?;
    mounts::set_read_only(tmpfs)?;
    for (kind, name, covered) in LIMIT_FILES {
        if matches!(kind, LimitFile::CpuInfo | LimitFile::Stat) && !hides_cpus {
            continue;
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let file = rustix::fs::openat(&writable, name, flags, Mode::from_raw_mode(0o444))?;
        match covered.map(|path| tree.open(path.as_ref())) {
            Some(Err(Errno::NOENT)) => continue,
            Some(point) => mounts::attach(mounts::clone_file(tmpfs, name)?, point?)?,
            None => {}
        }
        files.shown.push((kind, file.into()));
    }
    Ok(LimitFiles { _mount: Some(writable), ..files })
}
