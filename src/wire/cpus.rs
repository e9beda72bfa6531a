//! How many CPUs there are, and a limit on them as a cgroup takes it.

use std::num::NonZero;
use std::sync::LazyLock;
use std::time::Duration;

use nix::unistd::{SysconfVar, sysconf};

pub(crate) const PERIOD_MICROSECONDS: u32 = 100_000;

/// Those that this process may run on.
pub(crate) fn usable_cpus() -> u32 {
    rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count())
}

/// All that the host can have, since a guest may widen its affinity to every one.
pub(crate) fn cpu_count() -> u32 {
    static COUNT: LazyLock<u32> = LazyLock::new(|| {
        let configured = sysconf(SysconfVar::_NPROCESSORS_CONF).ok().flatten();
        configured.and_then(|count| NonZero::new(u32::try_from(count).ok()?)).map_or(1024, NonZero::get)
    });
    *COUNT
}

/// The CPU time that a command may use in each period.
pub(crate) fn cpu_quota(cpus: f64) -> u128 {
    Duration::try_from_secs_f64(cpus / 1e6 * f64::from(PERIOD_MICROSECONDS)).unwrap_or_default().as_micros()
}
