//! The memory of a sandbox that is neither a process's own nor cache.
//!
//! `memory.stat` can lag by two seconds, and so miss what a command has just written or removed. The total
//! never lags, so it bounds the answer.

use nix::unistd::{SysconfVar, sysconf};

use super::cgroupfs::{ParentCgroup, parse_field};
use crate::wire::cpu_count;

/// The pages that each core may have charged ahead of their use.
const PRECHARGED_PAGES: u64 = 128;

pub(super) fn on_v1(memory: &ParentCgroup, cgroup: &str) -> Option<u64> {
    let stat = memory.read(cgroup, "memory.stat").ok()?;
    let (shared, kernel) =
        (parse_field(&stat, "total_shmem")?, memory.read_number(cgroup, "memory.kmem.usage_in_bytes"));
    let transient =
        parse_field(&stat, "total_rss")? + parse_field(&stat, "total_cache")?.saturating_sub(shared);
    let total = memory.read_number(cgroup, "memory.usage_in_bytes").ok()?;
    // Files that were swapped out come back when they are read.
    let swapped = parse_field(&stat, "total_swap").unwrap_or(0);
    Some(bounded(shared + kernel.unwrap_or(0), transient, total, slack(cpu_count(), page_size()?)) + swapped)
}

pub(super) fn on_v2(unified: &ParentCgroup, cgroup: &str) -> Option<u64> {
    let stat = unified.read(cgroup, "memory.stat").ok()?;
    let shared = parse_field(&stat, "shmem")?;
    let kernel = parse_field(&stat, "sock").unwrap_or(0) + parse_field(&stat, "kernel").unwrap_or(0);
    let transient = parse_field(&stat, "anon")? + parse_field(&stat, "file")?.saturating_sub(shared);
    Some(bounded(
        shared + kernel,
        transient,
        unified.read_number(cgroup, "memory.current").ok()?,
        slack(cpu_count(), page_size()?),
    ))
}

/// `transient` is the processes' own memory and the cache.
fn bounded(retained: u64, transient: u64, total: u64, slack: u64) -> u64 {
    retained.clamp(total.saturating_sub(transient + slack), total)
}

/// How far the total can be above what is in use.
fn slack(cpu_count: u32, page_size: u64) -> u64 {
    u64::from(cpu_count) * PRECHARGED_PAGES * page_size
}

fn page_size() -> Option<u64> {
    sysconf(SysconfVar::PAGE_SIZE).ok()??.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::{bounded, slack};

    const MIB: u64 = 1 << 20;

    #[test]
    fn figures_that_lag_are_corrected_by_the_total() {
        assert_eq!(bounded(32 * MIB, 5 * MIB, 38 * MIB, slack(2, 4096)), 32 * MIB);
        assert_eq!(bounded(21 * MIB, 5 * MIB, 38 * MIB, slack(2, 4096)), 32 * MIB);
        assert_eq!(bounded(32 * MIB, 5 * MIB, MIB, slack(2, 4096)), MIB);
    }

    #[test]
    fn large_pages_that_are_charged_ahead_do_not_count_as_held() {
        assert_eq!(bounded(MIB, 0, 9 * MIB, slack(2, 64 << 10)), MIB);
    }
}
