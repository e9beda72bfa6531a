//! Counts the guest's file locks. Each takes about 200 bytes, and nothing in the kernel limits them.
//!
//! Reading `/proc/locks` holds up every lock call on the host, and takes time in the square of its length. So it is
//! read only once the host's slab has grown or the guest has been busy for long, and the cap is a fixed number.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Lines};
use std::time::Duration;

use super::HostMemory;
use crate::wire::Survey;

const MAX_LOCKS: u64 = 16_384;
/// A guest with this many is stopped for the rest of the count, which it would otherwise outrun.
const MANY_LOCKS: u64 = 2048;
/// The growth of slab that prompts a count, unless half the allowance is less.
const MAX_GROWTH: u64 = 16 << 20;
/// What others free can hide that growth. So a count also follows a microsecond of CPU time for this many bytes of
/// the allowance, in which the guest can take four times the allowance at the most.
const BYTES_PER_MICROSECOND: u64 = 125;
/// About one read, between which init serves its other work.
const LINES_AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Locks {
    /// The least slab that the host has had since the last count.
    least_slab: u64,
    /// The guest's CPU time since then.
    cpu: Duration,
    /// The most open file description locks that the guest can have. The list shows those of the whole host with
    /// no owner, so the calls that take them are metered.
    most_ownerless: u64,
    count: Option<Count>,
}

struct Count {
    lines: Lines<BufReader<File>>,
    /// Of the survey that began it.
    newest: u64,
    owned: u64,
    ownerless: u64,
    /// The most of those that the guest has taken since it began.
    added: u64,
}

impl Locks {
    pub fn reset(&mut self, host: &HostMemory) {
        (self.least_slab, self.cpu, self.count) = (host.slab, Duration::ZERO, None);
    }

    /// Begins a count, if the guest could be near the cap.
    pub fn consider(&mut self, survey: &Survey, host: &HostMemory) -> io::Result<()> {
        // A lock in the middle of another makes three of one.
        let added = survey.metered.locks.saturating_mul(2);
        self.most_ownerless = self.most_ownerless.saturating_add(added);
        self.least_slab = self.least_slab.min(host.slab);
        let has_grown = host.slab - self.least_slab > (survey.allowance / 2).min(MAX_GROWTH);
        self.cpu = self.cpu.saturating_add(survey.cpu);
        let was_busy = self.cpu > Duration::from_micros(survey.allowance / BYTES_PER_MICROSECOND);
        if let Some(count) = &mut self.count {
            count.added = count.added.saturating_add(added);
        } else if has_grown || was_busy || self.most_ownerless > MAX_LOCKS / 2 {
            self.reset(host);
            let lines = BufReader::new(File::open("/proc/locks")?).lines();
            self.count = Some(Count { lines, newest: survey.newest, owned: 0, ownerless: 0, added: 0 });
        }
        Ok(())
    }

    pub fn is_counting(&self) -> bool {
        self.count.is_some()
    }

    pub fn has_found_many(&self) -> bool {
        self.count.as_ref().is_some_and(|count| self.found(count) > MANY_LOCKS)
    }

    fn found(&self, count: &Count) -> u64 {
        count.owned + count.ownerless.min(self.most_ownerless)
    }

    /// Returns the count's `newest` command once it is over the cap.
    pub fn advance(&mut self) -> io::Result<Option<u64>> {
        let Some(mut count) = self.count.take() else { return Ok(None) };
        for _ in 0..LINES_AT_ONCE {
            let Some(line) = count.lines.next().transpose()? else {
                self.most_ownerless = self.most_ownerless.min(count.ownerless.saturating_add(count.added));
                return Ok(None);
            };
            // The kernel leaves out the locks of processes that are outside the pid namespace. A negative
            // pid is another machine's.
            match Vec::from_iter(line.split_whitespace())[..] {
                [_, "OFDLCK", ..] => count.ownerless += 1,
                [_, "POSIX" | "FLOCK", _, _, pid, ..] if !pid.starts_with('-') => count.owned += 1,
                _ => {}
            }
        }
        if self.found(&count) > MAX_LOCKS {
            return Ok(Some(count.newest));
        }
        self.count = Some(count);
        Ok(None)
    }
}
