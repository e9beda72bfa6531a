//! Init measures the memory that the kernel holds for its guest and charges to no cgroup.
//!
//! Nearly all of it belongs to sockets, file locks and an image's open folders. The launcher asks for a scan while
//! the guest runs, and kills the commands if init finds too much. The work is init's, because only it sees the
//! sandbox's `/proc`, and because reading that could block the launcher.

mod listings;
mod locks;
mod metered;
mod page_tables;
mod sock_diag;
mod sockets;
mod splices;
mod zones;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use listings::ListingMeter;
use locks::LockCounter;
use metered::MeteredCalls;
use page_tables::PageTableMeter;
use sockets::{SocketMemory, SocketMeter};
pub(super) use splices::SpliceBudget;

use crate::policy::syscalls::Meter;
use crate::wire::{MemoryScan, Plan};

/// The kernel counts a closed netlink socket until an RCU grace period has passed. A guest that is over its allowance
/// only by such a count is stopped, and has this long for it to fall.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(2);
const CONFIRM_INTERVAL: Duration = Duration::from_millis(4);

pub(super) struct Scanner {
    /// The kernel's `/proc/meminfo`.
    meminfo: File,
    metered: MeteredCalls,
    page_tables: PageTableMeter,
    sockets: SocketMeter,
    locks: LockCounter,
    listings: Option<ListingMeter>,
    latest: MemoryScan,
    /// When the guest was first over its allowance by estimate, and what it held then.
    unconfirmed: Option<(Instant, SocketMemory)>,
    /// The estimate is over the allowance, but the host's kernel memory may not have grown as much. Others
    /// can hide that growth by freeing memory.
    is_estimate_over: bool,
}

impl Scanner {
    /// `socket` is any that has the host's default buffer size.
    pub fn new(socket: impl AsFd, disk: &OwnedFd, meminfo: File, plan: &Plan) -> io::Result<Self> {
        let sockets = SocketMeter::new(rustix::net::sockopt::socket_recv_buffer_size(socket)? as u64);
        Ok(Self {
            meminfo,
            metered: MeteredCalls::default(),
            page_tables: PageTableMeter::default(),
            sockets,
            locks: LockCounter::default(),
            listings: ListingMeter::new(disk, plan)?,
            latest: MemoryScan::default(),
            unconfirmed: None,
            is_estimate_over: false,
        })
    }

    /// For the start of a command that runs alone. What the host's memory grew by before that is not the guest's.
    pub fn reset(&mut self) -> io::Result<()> {
        let host = HostMemory::read(&self.meminfo)?;
        self.sockets.reset(&host)?;
        self.locks.reset(&host);
        self.listings.iter_mut().for_each(|listings| listings.reset(&host));
        self.metered.forget_pollers();
        self.page_tables = PageTableMeter::default();
        self.unconfirmed = None;
        Ok(())
    }

    /// For a call that is about to go on.
    pub fn count(&mut self, meter: Meter, thread: u32) {
        self.metered.count(meter, thread);
    }

    /// For a call in which init may touch the guest's memory.
    pub fn count_emulated(&mut self) {
        self.page_tables.count_call();
    }

    /// Returns the scan's `last_command` if the guest holds too much. `advance` may find that later.
    /// `commands` are the pids of the main processes.
    pub fn scan(&mut self, scan: MemoryScan, commands: &[i32]) -> io::Result<Option<u64>> {
        let known =
            self.metered.poll_bytes(scan.tasks).saturating_add(self.page_tables.measure(scan.allowance)?);
        let Some(allowance) = scan.allowance.checked_sub(known) else {
            return Ok(Some(scan.last_command));
        };
        let scan = MemoryScan { allowance, ..scan };
        self.latest = scan;
        let host = HostMemory::read(&self.meminfo)?;
        if let Some(listings) = &mut self.listings
            && listings.is_over(&scan, &host, commands)?
        {
            return Ok(Some(scan.last_command));
        }
        self.locks.start_count_if_needed(&scan, std::mem::take(&mut self.metered.locks), &host)?;
        self.sockets.corked = self.sockets.corked.saturating_add(std::mem::take(&mut self.metered.corks));
        if std::mem::take(&mut self.metered.has_set_buffer) {
            self.sockets.allow_for_largest_buffer()?;
        }
        self.check_sockets(&host)
    }

    /// One short step of what a scan left to do. Returns the same as `scan`.
    pub fn advance(&mut self) -> io::Result<Option<u64>> {
        match self.locks.advance()? {
            None if self.unconfirmed.is_some() => self.check_sockets(&HostMemory::read(&self.meminfo)?),
            found => Ok(found),
        }
    }

    /// Whether the scan must be repeated even if the guest stays idle.
    pub fn is_provisional(&self) -> bool {
        self.is_estimate_over
            || self.locks.needs_another_scan()
            || self.listings.as_ref().is_some_and(|listings| listings.is_suspect)
    }

    /// How soon to [`advance`](Self::advance).
    pub fn timeout(&self) -> Option<Duration> {
        self.locks.is_counting().then_some(Duration::ZERO).or(self.unconfirmed.map(|_| CONFIRM_INTERVAL))
    }

    pub fn needs_guest_stopped(&self) -> bool {
        self.unconfirmed.is_some() || self.locks.has_found_many()
    }

    fn check_sockets(&mut self, host: &HostMemory) -> io::Result<Option<u64>> {
        let MemoryScan { allowance, last_command, .. } = self.latest;
        let memory = self.sockets.measure(allowance, host)?;
        let (since, first) = self.unconfirmed.take().unwrap_or((Instant::now(), memory));
        self.is_estimate_over = memory.measured + memory.estimated > allowance;
        if memory.measured + memory.estimated.min(memory.host_growth) <= allowance {
            return Ok(None);
        }
        // A guest can undo SIGSTOP with a timer that sends SIGCONT. If it then takes more, it loses the rest
        // of `CONFIRM_TIMEOUT`.
        let has_grown = memory.estimated > first.estimated + allowance;
        if memory.measured > allowance || has_grown || since.elapsed() > CONFIRM_TIMEOUT {
            return Ok(Some(last_command));
        }
        self.unconfirmed = Some((since, first));
        Ok(None)
    }
}

/// The whole host's figures, in bytes. No guest is killed for them alone: they bound an estimate, and say when a closer
/// look can wait.
struct HostMemory {
    /// Slab that cannot be reclaimed.
    slab: u64,
    /// All that is neither free, nor a page of a process or a file, nor reclaimable.
    kernel: u64,
}

impl HostMemory {
    fn read(mut meminfo: &File) -> io::Result<Self> {
        let mut text = String::with_capacity(4096);
        meminfo.rewind()?;
        meminfo.take(u64::MAX).read_to_string(&mut text)?;
        let bytes = |key| Ok::<_, io::Error>(table_number(&text, key, 0)? << 10);
        let others = ["MemFree:", "Active:", "Inactive:", "Unevictable:", "SReclaimable:"];
        let others: u64 = others.into_iter().map(bytes).sum::<io::Result<_>>()?;
        Ok(Self { slab: bytes("SUnreclaim:")?, kernel: bytes("MemTotal:")?.saturating_sub(others) })
    }
}

/// The number in a column, counted from 0 after `key`, of the line that starts with `key`.
fn table_number(table: &str, key: &str, column: usize) -> io::Result<u64> {
    let mut rows = table.lines().filter_map(|line| line.trim_start().strip_prefix(key));
    let found = rows.next().and_then(|row| row.split_whitespace().nth(column)?.parse().ok());
    found.ok_or_else(|| io::Error::other(format!("/proc has no figure for {key:?}")))
}

/// Not rustix's, which before Linux 6.4 reads `/proc/self/auxv`. Init cannot, since it is not dumpable.
fn page_size() -> u64 {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, i64::unsigned_abs)
}
