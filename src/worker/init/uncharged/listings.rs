//! What an image's or a reviewed folder's overlay holds for the folders that the guest has open.
//!
//! For a folder that is in several layers, overlayfs reads all of the names into kernel memory that no cgroup is
//! charged for. Once the folder changes, the next reader gets a new copy, and the old one lasts as long as its
//! descriptor. Nothing shows their size. So it is estimated from the number of such descriptors, which are counted only
//! when the host's slab has grown.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use rustix::fs::StatVfsMountFlags;

use super::{HostMemory, table_number};
use crate::wire::{BYTES_PER_MICROSECOND, MemoryScan, Plan};
use crate::worker::init::sigstop::numeric_entries;

const OVERLAYFS_SUPER_MAGIC: rustix::fs::FsWord = 0x794c_7630;
/// The kernel's record of the longest name.
const NAME_BYTES: u64 = 512;
/// Allowed for the image's own names in one folder.
const IMAGE_NAMES: u64 = 8192;
/// About the least that making a name and removing it takes.
const MICROSECONDS_PER_NAME: u128 = 8;
/// The most descriptors that one scan looks at, since init serves nothing else meanwhile. The rest count as folders.
const MAX_INSPECTED: u64 = 16_384;
/// In `/proc/PID/stat`, for a process that has not called exec since its fork.
const PF_FORKNOEXEC: u64 = 0x40;

pub(super) struct ListingMeter {
    /// The overlays'.
    devices: Vec<u64>,
    disk: OwnedFd,
    /// The most that the guest can have had at once. A copy outlasts the names in it.
    most_names: u64,
    /// The least that the host has had since the guest last had too few folders open to matter.
    min_slab: u64,
    /// The guest's CPU time since then, which bounds its share of the growth.
    cpu: Duration,
    /// The last count was over the allowance. It takes two, since an exiting process hides its descriptors.
    pub is_suspect: bool,
}

impl ListingMeter {
    /// `None` unless there is a writable overlay. In a read-only one no folder changes, so each has one copy.
    pub fn new(disk: &OwnedFd, plan: &Plan) -> io::Result<Option<Self>> {
        let has_writable_root = rustix::fs::statfs("/")?.f_type == OVERLAYFS_SUPER_MAGIC
            && !rustix::fs::statvfs("/")?.f_flag.contains(StatVfsMountFlags::RDONLY);
        let reviewed = plan.nodes.iter().filter(|node| node.is_reviewed()).map(|node| node.at.as_os_str());
        let overlays = reviewed.chain(has_writable_root.then_some("/".as_ref()));
        let devices = overlays.map(|at| Ok(fs::metadata(at)?.dev())).collect::<io::Result<Vec<_>>>()?;
        if devices.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            devices,
            disk: disk.try_clone()?,
            most_names: 0,
            min_slab: u64::MAX,
            cpu: Duration::ZERO,
            is_suspect: false,
        }))
    }

    pub fn reset(&mut self, host: &HostMemory) {
        (self.min_slab, self.cpu, self.is_suspect) = (host.slab, Duration::ZERO, false);
    }

    /// `commands` are the main processes, which are Stockade's own until their exec.
    pub fn is_over(&mut self, scan: &MemoryScan, host: &HostMemory, commands: &[i32]) -> io::Result<bool> {
        let disk = rustix::fs::fstatvfs(&self.disk)?;
        let unseen = u64::try_from(scan.cpu.as_micros() / MICROSECONDS_PER_NAME).unwrap_or(u64::MAX);
        let names = disk.f_files.saturating_sub(disk.f_ffree).saturating_add(unseen).min(disk.f_files);
        self.most_names = self.most_names.max(names);
        self.min_slab = self.min_slab.min(host.slab);
        self.cpu = self.cpu.saturating_add(scan.cpu);
        let most =
            u64::try_from(self.cpu.as_micros()).unwrap_or(u64::MAX).saturating_mul(BYTES_PER_MICROSECOND);
        let (growth, was_suspect) =
            ((host.slab - self.min_slab).min(most), std::mem::take(&mut self.is_suspect));
        if growth <= scan.allowance / 2 {
            return Ok(false);
        }
        let few = scan.allowance / ((self.most_names + IMAGE_NAMES) * NAME_BYTES);
        let mut guests = numeric_entries(".".as_ref())?
            .filter(|pid| *pid != 1 && !(commands.contains(pid) && is_before_exec(*pid)));
        let mut budget = MAX_INSPECTED;
        if guests.try_fold(few, |room, pid| room.checked_sub(self.open_folders(pid, &mut budget))).is_some() {
            self.reset(host);
            return Ok(false);
        }
        self.is_suspect = growth > scan.allowance;
        Ok(self.is_suspect && was_suspect)
    }

    /// The most that a process can have open. Its threads share one table, which the filter sees to, but the first
    /// thread may have exited.
    fn open_folders(&self, pid: i32, budget: &mut u64) -> u64 {
        let threads = numeric_entries(format!("{pid}/task").as_ref()).into_iter().flatten();
        let table_size = |thread| {
            let task = format!("{pid}/task/{thread}");
            let status = String::from_utf8_lossy(&fs::read(format!("{task}/status")).ok()?).into_owned();
            table_number(&status, "FDSize:", 0).ok().filter(|size| *size > 0).map(|size| (task, size))
        };
        let Some((task, size)) = threads.into_iter().find_map(table_size) else { return 0 };
        let Ok(descriptors) = numeric_entries(format!("{task}/fd").as_ref()) else { return size };
        let count = |fd| match fs::metadata(format!("{task}/fd/{fd}")) {
            // The overlay gives such a folder one link.
            Ok(file) if file.is_dir() => u64::from(self.devices.contains(&file.dev()) && file.nlink() <= 1),
            // Descriptors that are queued in a socket can be sockets with any number more.
            Ok(file) if file.file_type().is_socket() => {
                let info = fs::read_to_string(format!("{task}/fdinfo/{fd}")).unwrap_or_default();
                if table_number(&info, "scm_fds:", 0).unwrap_or(0) > 0 { u64::MAX } else { 0 }
            }
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => 1,
            _ => 0,
        };
        let mut folders: u64 = 0;
        for fd in descriptors {
            let Some(left) = budget.checked_sub(1) else { return folders.saturating_add(size) };
            (*budget, folders) = (left, folders.saturating_add(count(fd)));
        }
        folders
    }
}

fn is_before_exec(pid: i32) -> bool {
    let stat = fs::read(format!("{pid}/stat")).unwrap_or_default();
    // The guest chooses `comm`, which may hold a `)`. So the fields are read after the last one.
    let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default());
    table_number(&fields, "", 6).is_ok_and(|flags| flags & PF_FORKNOEXEC != 0)
}
