//! The files that show a command its limits. Init mounts them while it has the privilege, and rewrites them later.

use std::fs::File;
use std::os::fd::OwnedFd;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LimitFile {
    MemoryMax,
    CpuMax,
    PidsMax,
    MemInfo,
    CpusOnline,
    CpuInfo,
    Stat,
}

/// Each with its name on the tmpfs, and the file that it covers.
pub(crate) const LIMIT_FILES: [(LimitFile, &str, Option<&str>); 7] = [
    (LimitFile::MemoryMax, "memory.max", None),
    (LimitFile::CpuMax, "cpu.max", None),
    (LimitFile::PidsMax, "pids.max", None),
    (LimitFile::MemInfo, ".meminfo", Some("/proc/meminfo")),
    (LimitFile::CpusOnline, ".online", Some("/sys/devices/system/cpu/online")),
    (LimitFile::CpuInfo, ".cpuinfo", Some("/proc/cpuinfo")),
    (LimitFile::Stat, ".stat", Some("/proc/stat")),
];

pub(crate) struct LimitFiles {
    /// Open for writing. The guest sees each through a read-only mount.
    pub shown: Vec<(LimitFile, File)>,
    /// The mount that those are on. Closing it would wait for an RCU grace period.
    pub _mount: Option<OwnedFd>,
    /// The kernel's own, opened before they were covered.
    pub meminfo: File,
    pub cpuinfo: Option<File>,
}
