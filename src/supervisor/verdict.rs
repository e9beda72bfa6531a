//! Decides why a command ended, from what the kernel and the launcher recorded.

use super::images::RootImage;
use crate::wire::{Counters, Exit, ExitReport, HostLayers, KillReason};
use crate::{
    Denial, Enforced, ExecOutput, Limit, Limits, OnOutputLimit, Output, Policy, Stage, Status, Usage,
};

/// Init fails rather than go on without any of these.
const NAMESPACES: [&str; 7] = ["user", "mount", "pid", "net", "ipc", "uts", "cgroup"];
const TIMED_OUT: i32 = 124;
const KILLED: i32 = 128 + libc::SIGKILL;

pub(super) fn enforced(host: HostLayers, image: Option<&RootImage>) -> Enforced {
    Enforced {
        namespaces: &NAMESPACES,
        landlock_abi: host.landlock_abi,
        seccomp: true,
        cgroup: host.cgroup,
        image: image.map(|root| root.image.record.digest.clone()),
        root_inside: image.and_then(|root| root.root_inside),
    }
}

pub(super) struct CommandOutcome<'a> {
    pub stage: Stage,
    pub policy: &'a Policy,
    pub limits: &'a Limits,
    pub host: HostLayers,
    pub image: Option<&'a RootImage>,
    pub exit_report: ExitReport,
    pub was_cancelled: bool,
    pub was_oom_before_exec: bool,
    pub was_confined: bool,
}

impl CommandOutcome<'_> {
    pub fn into_output(self, stdout: Output, stderr: Output, denials: Vec<Denial>) -> ExecOutput {
        let ExitReport { exit, duration, counters, disk_full, .. } = self.exit_report;
        let is_cut = stdout.is_truncated() || stderr.is_truncated();
        let status = self.status(is_cut);
        let (own_code, signal) = match exit {
            Exit::Code(code) => (code.into(), None),
            Exit::Signal(signal) => (128 + i32::from(signal), Some(signal.into())),
        };
        let oom_kills = counters.oom_kills.max((status == Status::MemoryLimit).into());
        // `ru_maxrss` is never below the size of Stockade's own process before the exec.
        let peak_rss_bytes = counters.peak_rss.map(|rss| rss.min(counters.peak_memory.unwrap_or(rss)));
        let out = ExecOutput {
            status,
            stage: self.stage,
            exit_code: match status {
                Status::TimedOut => TIMED_OUT,
                Status::CpuLimit | Status::MemoryLimit | Status::OutputLimit => KILLED,
                Status::Exited | Status::Signaled | Status::Cancelled => own_code,
            },
            signal,
            timed_out: status == Status::TimedOut,
            stdout,
            stderr,
            duration,
            usage: Usage { cpu: counters.cpu, peak_memory_bytes: counters.peak_memory, peak_rss_bytes },
            limits_hit: limits_hit(&Counters { oom_kills, ..counters }, disk_full, is_cut),
            denials,
            secrets: Vec::new(),
            notes: Vec::new(),
            enforced: Enforced { seccomp: self.was_confined, ..enforced(self.host, self.image) },
            compile: None,
            background: None,
            changes: None,
            remarks: Vec::new(),
        };
        ExecOutput { notes: out.notes_under(self.policy, self.limits), ..out }
    }

    fn status(&self, is_cut: bool) -> Status {
        let ExitReport { exit, kill_reason, counters, .. } = self.exit_report;
        match kill_reason {
            Some(KillReason::Timeout | KillReason::Lifetime) if !self.was_cancelled => Status::TimedOut,
            Some(KillReason::CpuTime) if !self.was_cancelled => Status::CpuLimit,
            Some(KillReason::UnchargedMemory) if !self.was_cancelled => Status::MemoryLimit,
            _ if self.was_cancelled => Status::Cancelled,
            // These two hold even if the command ended before it could be killed, so that the
            // verdict does not depend on a race.
            _ if is_cut && self.limits.on_output_limit == Some(OnOutputLimit::Kill) => Status::OutputLimit,
            _ if counters.cpu > self.limits.cpu_time => Status::CpuLimit,
            Some(_) => Status::Cancelled,
            None if self.was_oom_before_exec || counters.oom_kills > 0 && exit == Exit::KILLED => {
                Status::MemoryLimit
            }
            None if matches!(exit, Exit::Signal(_)) => Status::Signaled,
            None => Status::Exited,
        }
    }
}

pub(super) fn limits_hit(counters: &Counters, is_disk_full: bool, is_cut: bool) -> Vec<Limit> {
    let hits = [
        (Limit::Memory, counters.oom_kills > 0),
        (Limit::Processes, counters.forks_refused > 0),
        (Limit::Disk, is_disk_full),
        (Limit::Output, is_cut),
    ];
    hits.into_iter().filter_map(|(limit, is_hit)| is_hit.then_some(limit)).collect()
}
