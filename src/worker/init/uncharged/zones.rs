//! The host's kernel memory from `/proc/zoneinfo`, which is slower to read than `/proc/meminfo`, and steadier.
//!
//! `meminfo` counts the free pages that each CPU keeps for itself as used. On a busy host those vary by hundreds of MiB.

use std::io;

/// In bytes.
pub(super) struct KernelMemory {
    /// Pages that no counter accounts for, such as those in pipes and sockets, plus a constant.
    pub pages: u64,
    /// Slab that cannot be reclaimed.
    pub slab: u64,
}

impl KernelMemory {
    pub fn read() -> io::Result<Self> {
        let page = super::page_size();
        let (mut total, mut known, mut slab) = (0, 0, 0);
        for line in std::fs::read_to_string("zoneinfo")?.lines() {
            let Some((name, Ok(count))) =
                line.rsplit_once(' ').map(|(name, count)| (name, count.parse::<u64>()))
            else {
                continue;
            };
            match name.trim() {
                "managed" => total += count * page,
                "nr_slab_unreclaimable" => slab += count * page,
                "nr_kernel_stack" => known += count << 10,
                "pages free"
                | "count:"
                | "nr_anon_pages"
                | "nr_file_pages"
                | "nr_slab_reclaimable"
                | "nr_page_table_pages" => known += count * page,
                _ => {}
            }
        }
        if total == 0 {
            return Err(io::Error::other("/proc/zoneinfo has no zone"));
        }
        // The counters lag a little, so the difference can be below zero. Only its changes matter.
        Ok(Self { pages: (2 * total).saturating_sub(known + slab), slab })
    }
}
