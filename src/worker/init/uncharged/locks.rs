//! Counts the guest's file locks. Each takes about 200 bytes, and nothing in the kernel limits them.
//!
//! Reading `/proc/locks` holds up every lock call on the host, and takes time in the square of its length. So it is
//! read only when the guest may have taken many, and the cap is a fixed number.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Lines};
use std::time::{Duration, Instant};

use super::HostMemory;
use crate::wire::MemoryScan;

const MAX_LOCKS: u64 = 16_384;
/// A guest with this many is stopped for the rest of the count, which it would otherwise outrun.
const MANY_LOCKS: u64 = 2048;
/// The growth of the host's slab that prompts a count, unless half the allowance is less.
const MAX_GROWTH: u64 = 16 << 20;
/// What others free can hide that growth. So a count also follows a microsecond of CPU time for this many bytes of
/// the allowance, in which the guest can take four times the allowance at the most.
const BYTES_PER_MICROSECOND: u64 = 125;
/// About one read, between which init serves its other work.
const LINES_AT_ONCE: usize = 64;
/// Each read resumes the list by position, so a count skips the guest's locks if a neighbour frees its own
/// meanwhile. A count that may have needed a second read is repeated until two agree, even if the guest is idle.
const MAX_RECOUNTS: u8 = 16;
const FITS_ONE_READ: u64 = 32;

#[derive(Default)]
pub(super) struct LockCounter {
    /// Since the last count began: the least slab that the host has had, the guest's CPU time, and its metered calls.
    min_slab: u64,
    cpu: Duration,
    calls: u64,
    /// The list shows the open file description locks of the whole host, with no owner. This many may be the guest's:
    /// one for each metered call, and no more than the last two counts found. A call that splits a lock adds two, so the
    /// guest can have twice the cap.
    max_ofd: u64,
    last_ofd: u64,
    last_total: u64,
    recounts_left: u8,
    /// How long the last count took.
    cost: Duration,
    ended: Option<Instant>,
    count: Option<LockCount>,
}

struct LockCount {
    lines: Lines<BufReader<File>>,
    since: Instant,
    /// From the scan that began this count.
    last_command: u64,
    owned: u64,
    ofd: u64,
}

impl LockCounter {
    pub fn reset(&mut self, host: &HostMemory) {
        (self.min_slab, self.cpu, self.count) = (host.slab, Duration::ZERO, None);
    }

    /// Begins a count, if the guest could be near the cap. `calls` are its metered ones since the last scan.
    pub fn start_count_if_needed(
        &mut self,
        scan: &MemoryScan,
        calls: u64,
        host: &HostMemory,
    ) -> io::Result<()> {
        self.calls = self.calls.saturating_add(calls);
        self.max_ofd = self.max_ofd.saturating_add(calls);
        self.cpu = self.cpu.saturating_add(scan.cpu);
        self.min_slab = self.min_slab.min(host.slab);
        // Init's time is charged to nobody, so an idle guest must not keep it counting.
        let has_grown =
            host.slab - self.min_slab > (scan.allowance / 2).min(MAX_GROWTH) && self.cpu > self.cost / 4;
        let was_busy = self.cpu > Duration::from_micros(scan.allowance / BYTES_PER_MICROSECOND);
        let is_needed = has_grown || was_busy || self.calls > MAX_LOCKS / 4;
        // A count can stop the guest. One that is still taking locks would hardly run between recounts that never agree.
        let is_guests_turn = calls > 0 && self.ended.is_some_and(|ended| ended.elapsed() < self.cost);
        if self.count.is_none() && (is_needed || self.recounts_left > 0 && !is_guests_turn) {
            self.recounts_left = if is_needed { MAX_RECOUNTS } else { self.recounts_left - 1 };
            self.reset(host);
            self.calls = 0;
            let (lines, since) = (BufReader::new(File::open("locks")?).lines(), Instant::now());
            self.count = Some(LockCount { lines, since, last_command: scan.last_command, owned: 0, ofd: 0 });
        }
        Ok(())
    }

    pub fn is_counting(&self) -> bool {
        self.count.is_some()
    }

    pub fn needs_another_scan(&self) -> bool {
        self.is_counting() || self.recounts_left > 0
    }

    /// Open file description locks are left out: each takes a round trip to the supervisor, which is too slow
    /// to outrun a count, and those in the list may be another sandbox's.
    pub fn has_found_many(&self) -> bool {
        self.count.as_ref().is_some_and(|count| count.owned > MANY_LOCKS)
    }

    /// Returns the count's `last_command` once the guest is over `MAX_LOCKS`.
    pub fn advance(&mut self) -> io::Result<Option<u64>> {
        let Some(mut count) = self.count.take() else { return Ok(None) };
        for _ in 0..LINES_AT_ONCE {
            let Some(line) = count.lines.next().transpose()? else {
                let total = count.owned + count.ofd.min(self.max_ofd);
                if total <= FITS_ONE_READ || total == self.last_total {
                    self.recounts_left = 0;
                }
                self.max_ofd = self.max_ofd.min(count.ofd.max(self.last_ofd).saturating_add(self.calls));
                (self.last_ofd, self.last_total) = (count.ofd, total);
                (self.cost, self.ended) = (count.since.elapsed(), Some(Instant::now()));
                return Ok(None);
            };
            // The kernel leaves out the locks of processes that are outside the pid namespace. A negative
            // pid is another machine's.
            match Vec::from_iter(line.split_whitespace())[..] {
                [_, "OFDLCK", ..] => count.ofd += 1,
                [_, "POSIX" | "FLOCK", _, _, pid, ..] if !pid.starts_with('-') => count.owned += 1,
                _ => {}
            }
        }
        if count.owned + count.ofd.min(self.max_ofd) > MAX_LOCKS {
            return Ok(Some(count.last_command));
        }
        self.count = Some(count);
        Ok(None)
    }
}
