//! What 1,000 idle sandboxes cost, in memory and in the time of the next start.

use std::time::Duration;

use stockade::{Command, Policy};

use crate::contenders::{Library, TRUE};
use crate::rounds::{REST, Times};

const COUNT: usize = 1000;
/// For the kernel to free what has been let go.
const SETTLE: Duration = Duration::from_secs(4);

pub fn idle_sandboxes() {
    crate::support::raise_open_file_limit();
    let (library, policy) = (Library::new(|builder| builder), Policy::default());
    let starts = |times: &mut [Times; 2]| {
        for (times, pause) in times.iter_mut().zip([Duration::ZERO, REST]) {
            for _ in 0..40 {
                std::thread::sleep(pause);
                times.time(|| library.run(&policy, Command::new(TRUE)));
            }
        }
    };
    let (mut alone, mut crowded, mut costs) = (Default::default(), Default::default(), Vec::new());
    for _ in 0..2 {
        starts(&mut alone);
        let before = free_kb();
        let make = |_| library.runtime.block_on(library.stockade.sandbox(&policy)).unwrap();
        let sandboxes = Vec::from_iter((0..COUNT).map(make));
        costs.push(before.saturating_sub(free_kb()) / COUNT as u64);
        starts(&mut crowded);
        sandboxes.iter().for_each(|sandbox| library.runtime.block_on(sandbox.stop()));
        std::thread::sleep(SETTLE);
    }
    println!("\nEach of {COUNT} idle sandboxes took {costs:?} KiB of the host's free memory.");
    println!("{:<34} {:>9} {:>9} {:>9}", "a cold start, median ms", "none", COUNT, "ratio");
    for (index, title) in ["back to back", "after 50 ms idle"].iter().enumerate() {
        let (alone, crowded) = (alone[index].percentile(50), crowded[index].percentile(50));
        println!("{title:<34} {alone:>9.2} {crowded:>9.2} {:>9.2}", crowded / alone);
    }
}

/// With the pages that each CPU keeps at hand, which `MemFree` leaves out.
pub fn free_kb() -> u64 {
    std::thread::sleep(SETTLE);
    let page_size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap().unsigned_abs();
    let zones = std::fs::read_to_string("/proc/zoneinfo").unwrap();
    let counts = zones
        .lines()
        .map(str::trim)
        .filter_map(|line| line.strip_prefix("count:").or(line.strip_prefix("pages free")));
    counts.map(|pages| pages.trim().parse::<u64>().unwrap()).sum::<u64>() * page_size / 1024
}
