//! How much of this host's memory can be reserved for guests.

use std::fs::read_to_string;
use std::path::Path;

use stockade::Result;

/// Three quarters of the total. The rest is for the service, the sandboxes' inits and the kernel.
pub(super) fn memory_for_guests() -> Result<u64> {
    let info = read_to_string("/proc/meminfo").unwrap_or_default();
    let total = info.lines().find_map(|line| line.strip_prefix("MemTotal:")?.trim().strip_suffix(" kB"));
    let total = total.and_then(|kib| kib.parse::<u64>().ok()).ok_or_else(|| {
        crate::service::config_error("cannot tell how much memory this host has. Set max_memory under [host]")
    })?;
    Ok(cgroup_limits().fold(total << 10, u64::min) / 4 * 3)
}

/// The memory limits of this process's cgroup and its ancestors. In a container, the root cgroup has one too.
fn cgroup_limits() -> impl Iterator<Item = u64> {
    let mut files = Vec::new();
    for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (top, file, group) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        files.extend(groups.map(|group| Path::new(top).join(group).join(file)));
    }
    files.into_iter().filter_map(|file| read_to_string(file).ok()?.trim().parse().ok())
}
