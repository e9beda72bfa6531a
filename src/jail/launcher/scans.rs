//! Holds a sandbox's commands to an allowance of the kernel memory that their cgroups do not limit.
//!
//! Init measures most of it, in `src/worker/init/uncharged/`. The launcher decides when, and does the killing.

use std::time::{Duration, Instant};

use super::Launcher;
use super::command_state::Clock;
use super::sandboxes::send_to_init;
use crate::wire::{BYTES_PER_MICROSECOND, KillReason, MemoryScan, ToInit, cpu_count, uncharged_allowance};

const MIN_INTERVAL: Duration = Duration::from_millis(5);
const MAX_INTERVAL: Duration = Duration::from_millis(250);
/// The least CPU time that the commands may use while a scan is unanswered. On a busy host, init waits for a CPU too.
const MIN_UNSCANNED: Duration = Duration::from_millis(20);
/// Keeps the launcher's own time on scans small, however many commands there are.
const INTERVAL_PER_COMMAND: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct ScanSchedule {
    due: Option<Instant>,
    /// The commands' CPU time and the sandbox's `last_used`, at the last scan. While neither changes, the
    /// guest has not run, and the scan is skipped.
    cpu: Duration,
    last_used: Option<Instant>,
    /// Init has not answered the last one yet.
    is_pending: bool,
    /// The commands are frozen until it does.
    has_frozen: bool,
}

impl Launcher {
    pub(super) fn finish_scan(&mut self, id: u64, is_provisional: bool) {
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        sandbox.scans.is_pending = false;
        sandbox.scans.last_used.take_if(|_| is_provisional);
        if sandbox.pause.is_none() {
            self.end_scan_freeze(id);
        }
    }

    pub(super) fn end_scan_freeze(&mut self, id: u64) {
        if self.sandboxes.get_mut(&id).is_some_and(|sandbox| std::mem::take(&mut sandbox.scans.has_frozen)) {
            self.freeze_for_scan(id, false);
        }
    }

    /// Without a freezer it sends SIGSTOP, which a guest can undo with a timer.
    fn freeze_for_scan(&self, id: u64, is_frozen: bool) {
        for (guest, cgroups) in self.guests_of(id).zip(self.cgroups.iter().cycle()) {
            let changed = match cgroups.has_freezer() {
                true => cgroups.freeze(&guest.leaf, is_frozen && guest.is_alive()),
                false => cgroups.signal(&guest.leaf, if is_frozen { libc::SIGSTOP } else { libc::SIGCONT }),
            };
            self.faults.check(changed, format_args!("freeze or thaw sandbox {id} for a scan"));
        }
    }

    /// A guest can keep init waiting for a lock of the kernel's, and must take no more memory meanwhile. A frozen
    /// thread finishes its system call first, so this also frees the lock.
    fn freeze_if_unscanned(&mut self, id: u64, memory: u64) -> Option<()> {
        let cgroups = self.cgroups.as_ref()?;
        let before = self.sandboxes.get(&id).filter(|sandbox| sandbox.state.init().is_some())?.scans.cpu;
        let cpu: Duration = self.guests_of(id).filter_map(|guest| cgroups.cpu_time(&guest.leaf)).sum();
        // The sum falls when a command ends.
        if cpu.abs_diff(before) > Duration::from_micros(memory / BYTES_PER_MICROSECOND).max(MIN_UNSCANNED) {
            self.freeze_for_scan(id, true);
            self.sandboxes.get_mut(&id)?.scans.has_frozen = true;
        }
        Some(())
    }

    /// For a command that begins to run guest code.
    pub(super) fn schedule_scan(&mut self, id: u64) {
        self.note_start(id);
        if let Some(due) = self.check_scan(id) {
            self.timers.set_no_later_than(id, due);
        }
    }

    /// Starts a scan if one is due, and returns when the next is.
    pub(super) fn check_scan(&mut self, id: u64) -> Option<Instant> {
        let guests = self.guests_of(id).filter(|guest| guest.clock != Clock::Prewarmed && guest.is_alive());
        let memory = guests.fold(0, |sum: u64, guest| sum.saturating_add(guest.limits.memory));
        let sandbox = self.sandboxes.get_mut(&id).filter(|_| self.cgroups.is_some())?;
        let (memory, scans) = (memory.min(sandbox.limits.memory), &mut sandbox.scans);
        if memory == 0 {
            (scans.due, scans.cpu) = (None, Duration::ZERO);
            return None;
        }
        // In this time the commands can take about their limit once more.
        let interval = Duration::from_micros(memory / BYTES_PER_MICROSECOND / u64::from(cpu_count()));
        let load_interval =
            INTERVAL_PER_COMMAND.saturating_mul(self.commands.len().try_into().unwrap_or(u32::MAX));
        let now = Instant::now();
        let is_due = scans.due.take_if(|due| *due <= now).is_some();
        let next = now + interval.clamp(MIN_INTERVAL, MAX_INTERVAL).max(load_interval);
        let next = *scans.due.insert(scans.due.map_or(next, |due| due.min(next)));
        match (is_due, scans.is_pending) {
            (true, false) => self.start_scan(id, uncharged_allowance(memory)),
            (true, true) => self.freeze_if_unscanned(id, memory),
            (false, _) => None,
        };
        Some(next)
    }

    fn start_scan(&mut self, id: u64, allowance: u64) -> Option<()> {
        let (cgroups, sandbox) = self.cgroups.as_ref().zip(self.sandboxes.get(&id))?;
        let cpu: Duration = self.guests_of(id).filter_map(|guest| cgroups.cpu_time(&guest.leaf)).sum();
        let ScanSchedule { cpu: cpu_before, last_used, .. } = sandbox.scans;
        if (cpu, Some(sandbox.last_used)) == (cpu_before, last_used) {
            return None;
        }
        let leaves =
            Vec::from_iter(self.guests_of(id).map(|guest| (guest.leaf.as_str(), guest.limits.memory)));
        let tasks = leaves.iter().map(|(leaf, _)| cgroups.task_count(leaf)).sum();
        let known = cgroups.overcharge(&sandbox.cgroup, sandbox.limits.memory, &leaves);
        let last_command = self.last_id;
        let Some(allowance) = allowance.checked_sub(known) else {
            self.kill_for_memory(id, last_command);
            return None;
        };
        // The sum falls when a command ends. All of it then counts as new, which errs towards counting locks.
        let scan =
            MemoryScan { allowance, last_command, cpu: cpu.checked_sub(cpu_before).unwrap_or(cpu), tasks };
        let sent = send_to_init(sandbox.state.init()?, &ToInit::ScanMemory(scan), &[]);
        self.faults.check(sent, format_args!("scan the memory of sandbox {id}"))?;
        let last_used = Some(sandbox.last_used);
        let scans = &mut self.sandboxes.get_mut(&id)?.scans;
        (scans.cpu, scans.last_used, scans.is_pending) = (cpu, last_used, true);
        Some(())
    }

    /// The memory cannot be traced to one command, so every guest command that ran at the scan is killed.
    pub(super) fn kill_for_memory(&mut self, id: u64, last_command: u64) {
        for command in self.commands_of(id).into_iter().filter(|command| *command <= last_command) {
            if self.commands.get(&command).is_some_and(|it| it.is_guest() && it.clock != Clock::Prewarmed) {
                self.mark_for_kill(command, KillReason::UnchargedMemory);
            }
        }
    }
}
