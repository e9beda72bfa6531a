//! The memory of a sandbox that is neither a process's own nor cache.
//!
//! `memory.stat` can lag by two seconds, and so miss what a command has just written or removed. The total
//! never lags, so it bounds the answer.

use nix::unistd::{SysconfVar, sysconf};

use super::cores;
use super::folder::{Folder, field};

/// The pages that each core may have charged ahead of their use.
const CHARGED_AHEAD: u64 = 128;

pub(super) fn on_v1(memory: &Folder, group: &str) -> Option<u64> {
    let stat = memory.read(group, "memory.stat").ok()?;
    let (shared, kernel) = (field(&stat, "total_shmem")?, memory.number(group, "memory.kmem.usage_in_bytes"));
    let passing = field(&stat, "total_rss")? + field(&stat, "total_cache")?.saturating_sub(shared);
    let total = memory.number(group, "memory.usage_in_bytes").ok()?;
    // Files that were swapped out come back when they are read.
    let swapped = field(&stat, "total_swap").unwrap_or(0);
    Some(bounded(shared + kernel.unwrap_or(0), passing, total, slack(cores(), page_size()?)) + swapped)
}

pub(super) fn on_v2(tree: &Folder, group: &str) -> Option<u64> {
    let stat = tree.read(group, "memory.stat").ok()?;
    let shared = field(&stat, "shmem")?;
    let kernel = field(&stat, "sock").unwrap_or(0) + field(&stat, "kernel").unwrap_or(0);
    let passing = field(&stat, "anon")? + field(&stat, "file")?.saturating_sub(shared);
    Some(bounded(
        shared + kernel,
        passing,
        tree.number(group, "memory.current").ok()?,
        slack(cores(), page_size()?),
    ))
}

/// `passing` is the processes' own memory and the cache.
fn bounded(held: u64, passing: u64, total: u64, slack: u64) -> u64 {
    held.clamp(total.saturating_sub(passing + slack), total)
}

/// How far the total can be above what is in use.
fn slack(cores: u32, page_size: u64) -> u64 {
    u64::from(cores) * CHARGED_AHEAD * page_size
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
