//! Judges the memory limit by the host's own figures, which include what no cgroup counts.
//!
//! ```text
//! let watch = Watch::start();                   // None outside the emulated guest
//! sandbox.exec(command).await?;
//! let excess = watch.and_then(|watch| watch.excess(allowance(memory_limit, disk_limit)));
//! ```
//!
//! The figures are those of the whole machine, so nothing else may run meanwhile. A program has to hold
//! its memory for a few intervals to be sure of being seen.

use std::fs::{File, read_to_string};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(20);
/// For what does not grow with the limit: namespaces, init, the test's own heap, and the per-CPU lists.
const FIXED_MARGIN: u64 = 16 << 20;

/// How much the host may hold for a sandbox whose commands have `memory` bytes between them, and whose
/// files have `disk`. The margin is `memory` once more, for the kernel's overhead on each object, and 16 MiB.
pub fn allowance(memory: u64, disk: u64) -> u64 {
    2 * memory + disk + FIXED_MARGIN
}

/// Samples the host's unreclaimable memory until it is dropped.
pub struct Watch {
    stop: Sender<()>,
    sampler: JoinHandle<u64>,
}

impl Watch {
    /// None on a real host, where other programs move the figures.
    pub fn start() -> Option<Self> {
        read_to_string("/sys/class/dmi/id/product_name").ok().filter(|name| name == "stockade-guest\n")?;
        // Free pages on per-CPU lists are not in MemFree, and by default can be an eighth of all memory.
        let fraction = read_to_string("/proc/sys/vm/percpu_pagelist_high_fraction").unwrap();
        assert!(fraction.trim() != "0", "scripts/guest should have kept the per-CPU free lists short");
        let meminfo = File::open("/proc/meminfo").unwrap();
        let (stop, stopped) = mpsc::channel();
        let (mut baseline, mut growth) = (sample(&meminfo), 0);
        let sampler = thread::spawn(move || {
            loop {
                let is_last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                let now = sample(&meminfo);
                // The kernel may still be freeing an earlier sandbox, which would hide as much of this one.
                baseline = baseline.min(now);
                growth = growth.max(now - baseline);
                if is_last {
                    return growth;
                }
            }
        });
        Some(Self { stop, sampler })
    }

    /// The peak, in bytes over the lowest sample before it.
    pub fn growth(self) -> u64 {
        drop(self.stop);
        self.sampler.join().unwrap()
    }

    /// What to report, if the host held more than `allowance` bytes.
    pub fn excess(self, allowance: u64) -> Option<String> {
        let growth = self.growth();
        (growth > allowance)
            .then(|| format!("the host held {} MiB, and may hold {} MiB", growth >> 20, allowance >> 20))
    }
}

fn sample(meminfo: &File) -> u64 {
    let mut text = [0; 4096];
    let length = meminfo.read_at(&mut text, 0).unwrap();
    unreclaimable(str::from_utf8(&text[..length]).unwrap())
}

/// In bytes. It is found by subtraction, because socket pages and some others have no line of their own.
/// What went to swap is still held.
pub fn unreclaimable(meminfo: &str) -> u64 {
    let kibibytes = |name: &&str| -> u64 {
        let (_, rest) = meminfo.split_once(name).unwrap_or_else(|| panic!("meminfo has no {name}"));
        rest.split_ascii_whitespace().next().unwrap().parse().unwrap()
    };
    let sum = |names: &[&str]| names.iter().map(kibibytes).sum::<u64>();
    let spare = ["MemFree:", "Active(file):", "Inactive(file):", "KReclaimable:", "SwapFree:", "SwapCached:"];
    sum(&["MemTotal:", "SwapTotal:"]).saturating_sub(sum(&spare)) << 10
}
