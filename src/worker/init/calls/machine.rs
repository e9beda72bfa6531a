//! The calls that tell a program how much memory and how many CPUs it has, and which ids.
//!
//! None of them guards anything, so where init cannot answer, the kernel does.

use rustix::io::Errno;
use rustix::process::{Pid, getegid, geteuid};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Answer;
use super::caller::Caller;
use crate::policy::syscalls::low;
use crate::wire::CommandLimits;
use crate::worker::init::limit_files::LimitView;

pub(super) fn emulate(
    name: &str,
    call: &libc::seccomp_notif,
    limits: &CommandLimits,
    view: &LimitView,
) -> Option<Answer> {
    let args = &call.data.args;
    let ids = |uids: &[u64], gids: &[u64]| {
        let has_other = |ids: &[u64], own| ids.iter().any(|id| ![own, u32::MAX].contains(&low(*id)));
        (has_other(uids, geteuid().as_raw()) || has_other(gids, getegid().as_raw()))
            .then_some(Answer::Fail(Errno::PERM))
    };
    let answer = match name {
        "sysinfo" => Caller::of(call)
            .write(args[0], &sysinfo(view.memory(limits), view.free_memory(limits)))
            .ok()
            .map(|()| Answer::Return(0)),
        "sched_getaffinity" => {
            let count = limits.thread_count_on(view.host_cpus);
            (count < view.host_cpus || view.affinity.is_reserved())
                .then(|| affinity(call, count, view))
                .flatten()
        }
        "chown" | "fchown" | "lchown" => ids(&args[1..2], &args[2..3]),
        "fchownat" => ids(&args[2..3], &args[3..4]),
        "setuid" => ids(&args[..1], &[]),
        "setreuid" => ids(&args[..2], &[]),
        "setresuid" => ids(&args[..3], &[]),
        "setgid" => ids(&[], &args[..1]),
        "setregid" => ids(&[], &args[..2]),
        "setresgid" => ids(&[], &args[..3]),
        _ => return None,
    };
    Some(answer.unwrap_or(Answer::Continue))
}

/// The kernel's `struct sysinfo` on a 64-bit, little-endian machine, where its short fields each begin a word.
fn sysinfo(memory: u64, free: u64) -> Vec<u8> {
    let host = rustix::system::sysinfo();
    let [one, five, fifteen] = host.loads;
    let (shared_and_swap, high, unit) = ([0; 4], [0; 2], 1);
    let start = [host.uptime.cast_unsigned(), one, five, fifteen, memory, free];
    let words = [&start[..], &shared_and_swap, &[host.procs.into()], &high, &[unit]].concat();
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Shows the first `count` CPUs of the real mask. The process still runs on any of them, so that sandboxes do not all
/// queue for the same few.
fn affinity(call: &libc::seccomp_notif, count: u32, view: &LimitView) -> Option<Answer> {
    let [target, length, address, ..] = call.data.args;
    let target = Some(low(target)).filter(|pid| *pid != 0).unwrap_or(call.pid);
    let real = view.affinity.shown(sched_getaffinity(Some(Pid::from_raw(target.try_into().ok()?)?)).ok()?);
    let length = Some(low(length) as usize).filter(|length| length % 8 == 0)?;
    let mut mask = vec![0_u8; length.min(CpuSet::MAX_CPU / 8)];
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| real.is_set(*cpu)).take(count as usize) {
        *mask.get_mut(cpu / 8)? |= 1 << (cpu % 8);
    }
    Caller::of(call).write(address, &mask).ok()?;
    Some(Answer::Return(mask.len().try_into().ok()?))
}
