//! A command's life in the launcher: its cgroup, its clocks, its killing and its counters.
//!
//! The clocks are here, not in the supervisor, so that they run while the caller is blocked or stopped.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use super::command_state::{Clock, CommandState};
use super::sandboxes::send_to_init;
use super::{EventSource, KILL_TIMEOUT, Launcher, RETRY_INTERVAL, reply};
use crate::wire::{
    Channel, ClockMode, CommandControl, CommandLimits, CommandSpec, Counters, Exit, ExitReport, KillReason,
    Leftovers, MAX_COMMANDS, ProcessUsage, Role, ToInit, cpu_count,
};
use crate::{Error, ErrorCode, Result};

pub(super) struct CommandRecord {
    pub sandbox: u64,
    control: Channel,
    role: Role,
    keeps_background: bool,
    pub limits: CommandLimits,
    state: CommandState,
    pub clock: Clock,
    /// What it had used before it was claimed, or before the present cell.
    pub baseline: Counters,
    /// Its cgroup's name. Empty without cgroups.
    pub leaf: String,
    pub started: Instant,
}

impl Launcher {
    pub(super) fn start_command(
        &mut self,
        sandbox: u64,
        request: &CommandSpec,
        control: Channel,
        job: OwnedFd,
    ) {
        if request.role == Role::Guest {
            // The supervisor starts no guest during a pause. So any pause has ended, and the close of its
            // socket has just not been read yet.
            self.resume(sandbox);
        }
        let (id, now) = (self.next_id(), Instant::now());
        let parent = self.cgroups.as_ref().zip(self.sandboxes.get(&sandbox));
        let leaf =
            parent.map(|(cgroups, sandbox)| cgroups.leaf_name(&sandbox.cgroup, id)).unwrap_or_default();
        let command = CommandRecord {
            sandbox,
            control,
            role: request.role,
            keeps_background: request.keeps_background,
            limits: request.limits,
            state: CommandState::Running,
            clock: Clock::new(request.clock_mode, &request.limits),
            baseline: Counters::default(),
            leaf,
            started: now,
        };
        self.sandboxes.entry(sandbox).and_modify(|sandbox| sandbox.commands.push(id));
        self.timers.set_now(id);
        match self.send_start(id, &command, request, job) {
            Ok(()) => drop(self.commands.insert(id, command)),
            Err(error) => self.send_result(id, command, Err(error)),
        }
        self.schedule_scan(sandbox);
    }

    fn send_start(
        &self,
        id: u64,
        command: &CommandRecord,
        request: &CommandSpec,
        job: OwnedFd,
    ) -> Result<()> {
        let sandbox = self.sandboxes.get(&command.sandbox).ok_or_else(Error::stopped)?;
        let init = sandbox
            .state
            .init()
            .ok_or_else(|| sandbox.state.failure().cloned().unwrap_or_else(Error::stopped))?;
        if !request.limits.is_within(&sandbox.limits.of(request.role))
            || request.role != Role::Worker && !sandbox.takes_guests
            || request.keeps_background && sandbox.limits.of(request.role).timeout != Duration::MAX
            || request.clock_mode == ClockMode::Prewarmed && !sandbox.state.is_prewarmed()
        {
            return Err(Error::new(
                ErrorCode::PermissionDenied,
                "the limits are wider than the sandbox's policy",
            ));
        }
        let running = sandbox.commands.iter().filter_map(|id| self.commands.get(id));
        if running.filter(|other| other.role == request.role).count() >= MAX_COMMANDS {
            let what = if request.role == Role::Guest { "commands" } else { "file calls" };
            let message = format!("the sandbox already runs {MAX_COMMANDS} {what}: wait for one to end");
            return Err(Error::new(ErrorCode::OverQuota, message));
        }
        self.epoll.add(&command.control, EventSource::Command, id)?;
        let cgroup_fds = match &self.cgroups {
            Some(cgroups) => cgroups.add_command(&command.leaf, &request.limits, sandbox.init_uid())?,
            None => Vec::new(),
        };
        let is_alone = self.guests_of(command.sandbox).next().is_none();
        let fds: Vec<_> = [&job].into_iter().chain(&cgroup_fds).map(AsFd::as_fd).collect();
        send_to_init(init, &ToInit::Start { id, spec: *request, is_alone }, &fds)
    }

    /// A command that was asked for while its sandbox was being built does not pay for that time.
    pub(super) fn restart_clocks(&mut self, sandbox: u64) {
        for id in self.commands_of(sandbox) {
            self.commands.entry(id).and_modify(|command| command.started = Instant::now());
            self.timers.set_now(id);
        }
    }

    pub(super) fn mark_commands_for_kill(&mut self, sandbox: u64, reason: KillReason) {
        self.commands_of(sandbox).into_iter().for_each(|id| self.mark_for_kill(id, reason));
    }

    pub(super) fn guests_of(&self, sandbox: u64) -> impl Iterator<Item = &CommandRecord> {
        let ids = self.sandboxes.get(&sandbox).into_iter().flat_map(|sandbox| &sandbox.commands);
        ids.filter_map(|id| self.commands.get(id)).filter(|command| command.is_guest())
    }

    pub(super) fn commands_of(&self, sandbox: u64) -> Vec<u64> {
        self.sandboxes.get(&sandbox).map(|sandbox| sandbox.commands.clone()).unwrap_or_default()
    }

    pub(super) fn mark_for_kill(&mut self, id: u64, reason: KillReason) {
        self.commands.entry(id).and_modify(|command| command.state.mark_for_kill(reason));
        self.timers.set_now(id);
    }

    /// Returns whether there was a message.
    pub(super) fn handle_command_message(&mut self, id: u64) -> bool {
        let Some(command) = self.commands.get_mut(&id) else { return false };
        let (message, descriptor) = match command.control.try_receive() {
            Ok(Some(mut received)) => (received.message, received.fds.pop()),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return false,
            end @ (Ok(None) | Err(_)) => {
                self.faults.check(end, format_args!("read a request to command {id}, so it is killed"));
                self.epoll.remove(&command.control);
                self.mark_for_kill(id, KillReason::Requested);
                return false;
            }
        };
        match message {
            // Init knows only main processes.
            CommandControl::Signal(signal) if command.clock == Clock::Kept => {
                _ = self.cgroups.as_ref().map(|cgroups| cgroups.signal(&command.leaf, signal));
            }
            CommandControl::Signal(signal) => {
                let sandbox = command.sandbox;
                self.signal_command(sandbox, id, signal);
            }
            CommandControl::Kill => self.mark_for_kill(id, KillReason::Requested),
            CommandControl::Ready => self.record_cpu_baseline(id),
            CommandControl::Narrow(limits) => {
                // Init answers, once it shows the new limits.
                if let Err(error) = self.narrow(id, limits, descriptor.as_ref().map(AsFd::as_fd)) {
                    reply(descriptor, &Err::<(), _>(error));
                    self.mark_for_kill(id, KillReason::Requested);
                }
            }
            CommandControl::StartClocks(at) => self.start_clocks(id, at),
            CommandControl::BeginCell(timeout) => self.begin_cell(id, timeout),
            CommandControl::EndCell => reply(descriptor, &self.end_cell(id)),
        }
        true
    }

    /// Init sends the signal, because only it knows the command's process group.
    fn signal_command(&self, sandbox: u64, id: u64, signal: i32) {
        if let Some(init) = self.init_of(sandbox) {
            let sent = send_to_init(init, &ToInit::Signal { id, signal }, &[]);
            self.faults.check(sent, format_args!("signal command {id} of sandbox {sandbox}"));
        }
    }

    pub(super) fn handle_exit(
        &mut self,
        sandbox: u64,
        id: u64,
        exit: Exit,
        usage: ProcessUsage,
        disk_full: bool,
    ) {
        // A prewarmed command gets its job directly, and can exit before its `StartClocks` has been read.
        // Read what is queued first, or its duration would include its time in the pool.
        for _ in 0..4 {
            if !self
                .commands
                .get(&id)
                .is_some_and(|it| it.is_awaited_from(sandbox) && it.clock == Clock::Prewarmed)
                || !self.handle_command_message(id)
            {
                break;
            }
        }
        let Some(command) = self.commands.get_mut(&id).filter(|it| it.is_awaited_from(sandbox)) else {
            return;
        };
        let mut report = ExitReport { disk_full, ..ExitReport::new(exit, command.started.elapsed()) };
        let peak_rss = Some(usage.peak_rss);
        report.counters = Counters { cpu: Some(usage.cpu), peak_rss, ..report.counters };
        match self.cgroups.as_ref().filter(|it| command.is_alive() && it.has_processes(&command.leaf)) {
            // The record stays, so that they are still paused, scanned and held to the limit on CPU time.
            Some(cgroups) if command.keeps_background => {
                report.counters =
                    Counters { peak_rss, ..cgroups.counters(&command.leaf) }.since(&command.baseline);
                (report.leftovers, command.clock) = (Leftovers::Kept, Clock::Kept);
                let _ = command.control.send(&Ok::<_, Error>(report), &[]);
            }
            Some(_) => command.state.exit(ExitReport { leftovers: Leftovers::Killed, ..report }),
            None => command.state.exit(report),
        }
        self.timers.set_now(id);
    }

    pub(super) fn handle_start_failure(&mut self, sandbox: u64, id: u64, error: Error) {
        if self.commands.get(&id).is_some_and(|command| command.is_awaited_from(sandbox))
            && let Some(command) = self.commands.remove(&id)
        {
            self.send_result(id, command, Err(error));
        }
    }

    /// For a sandbox whose processes are all dead, or will run no more code.
    pub(super) fn end_commands_of(&mut self, sandbox: u64) {
        let failure = self.sandboxes.get(&sandbox).and_then(|sandbox| sandbox.state.failure().cloned());
        for id in self.commands_of(sandbox) {
            let Some(command) = self.commands.remove(&id) else { continue };
            match (&command.state, &failure) {
                // It has no verdict of its own, so its result is the sandbox's failure.
                (CommandState::Running, Some(error)) => self.send_result(id, command, Err(error.clone())),
                _ => self.finish_command(id, command),
            }
        }
    }

    /// Answers a command that is over, kills one whose time is up, and sets the timer for the next check.
    pub(super) fn check_command(&mut self, id: u64) {
        let Some(mut command) = self.commands.remove(&id) else { return };
        if command.has_exited()
            && !command.is_alive()
            && self.cgroups.as_ref().is_none_or(|cgroups| cgroups.is_empty(&command.leaf))
        {
            return self.finish_command(id, command);
        }
        let delay = match self.check_clocks(&mut command) {
            Some(delay) => delay,
            None => self.kill_command(id, &mut command),
        };
        self.timers.set(id, Some(Instant::now() + delay));
        self.commands.insert(id, command);
    }

    /// How long the command is sure to stay within its times, or `None` if it has to die.
    fn check_clocks(&self, command: &mut CommandRecord) -> Option<Duration> {
        if !command.is_alive() {
            return None;
        }
        // Building has a deadline of its own, and its end wakes the command.
        let sandbox = self.sandboxes.get(&command.sandbox);
        if sandbox.is_some_and(|sandbox| sandbox.state.is_unbuilt()) {
            return Some(KILL_TIMEOUT);
        }
        let (timeout, cpu_time) = command.clock.limits(&command.limits);
        // The end of a pause wakes the command too.
        let is_paused = command.is_guest() && sandbox.is_some_and(|sandbox| sandbox.pause.is_some());
        let mut delay =
            if is_paused { Duration::MAX } else { timeout.saturating_sub(command.started.elapsed()) };
        if delay.is_zero() {
            command.state.mark_for_kill(KillReason::Timeout);
            return None;
        }
        if let (Some(limit), Some(cgroups)) = (cpu_time, &self.cgroups) {
            let used = cgroups.cpu_time(&command.leaf);
            if used.is_none() {
                self.faults
                    .report(format_args!("cannot read the CPU time of {}, so it is killed", command.leaf));
            }
            // Fail closed: a counter that cannot be read counts as used up.
            let used =
                used.map_or(limit, |used| used.saturating_sub(command.baseline.cpu.unwrap_or_default()));
            let left = limit.saturating_sub(used);
            if left.is_zero() {
                command.state.mark_for_kill(KillReason::CpuTime);
                return None;
            }
            // The soonest that the command could use up the rest, by running on every core.
            delay = delay.min((left / cpu_count()).max(RETRY_INTERVAL));
        }
        Some(delay.min(Duration::from_secs(3600)))
    }

    /// One attempt to kill. Returns the delay before the next, which grows with the time since the first.
    fn kill_command(&mut self, id: u64, command: &mut CommandRecord) -> Duration {
        let Some(kill) = command.state.kill_mut() else { return RETRY_INTERVAL };
        let (waited, sandbox) = (kill.since.elapsed(), command.sandbox);
        match &self.cgroups {
            Some(cgroups) => {
                let is_first_attempt = kill.forks_refused.is_none();
                kill.forks_refused.get_or_insert_with(|| cgroups.counters(&command.leaf).forks_refused);
                let killed = cgroups.kill(&command.leaf);
                if is_first_attempt {
                    self.faults.check(killed, format_args!("kill command {id} of sandbox {sandbox}"));
                }
            }
            None => self.signal_command(sandbox, id, libc::SIGKILL),
        }
        // Init does not answer, or a process is stuck: take the whole sandbox down.
        if waited > KILL_TIMEOUT && self.init_of(sandbox).is_some() {
            self.faults
                .report(format_args!("command {id} would not die, so its sandbox {sandbox} is killed"));
            self.kill_sandbox(
                sandbox,
                Some(Error::internal("go on", "a command of this sandbox would not die")),
            );
        }
        (waited / 4).clamp(RETRY_INTERVAL, Duration::from_millis(100))
    }

    fn finish_command(&mut self, id: u64, command: CommandRecord) {
        let mut report = command.state.outcome(command.started.elapsed());
        if let Some(cgroups) = &self.cgroups {
            let now = cgroups.counters(&command.leaf);
            let forks_refused = command.state.forks_refused_before_kill().unwrap_or(now.forks_refused);
            report.counters = Counters { forks_refused, peak_rss: report.counters.peak_rss, ..now };
        }
        if let Some(group) = self.metered_group(&command) {
            let total = self.cpu_of_groups.entry(group).or_default();
            *total = total.saturating_add(report.counters.cpu.unwrap_or_default());
        }
        report.counters = report.counters.since(&command.baseline);
        self.send_result(id, command, Ok(report));
    }

    /// Of the commands that have ended, and of those that are running.
    pub(super) fn cpu_of_group(&self, group: u64) -> Duration {
        let running = self.commands.values().filter(|command| self.metered_group(command) == Some(group));
        let running = running.filter_map(|command| self.cgroups.as_ref()?.cpu_time(&command.leaf));
        running.fold(self.cpu_of_groups.get(&group).copied().unwrap_or_default(), Duration::saturating_add)
    }

    /// Nobody has asked for a command that still waits in the pool.
    fn metered_group(&self, command: &CommandRecord) -> Option<u64> {
        let sandbox = self.sandboxes.get(&command.sandbox)?;
        sandbox.group.filter(|_| sandbox.is_metered && command.clock != Clock::Prewarmed)
    }

    /// The result goes out first, and the cgroup is removed afterwards.
    fn send_result(&mut self, id: u64, command: CommandRecord, result: Result<ExitReport>) {
        let _ = command.control.send(&result, &[]);
        self.epoll.remove(&command.control);
        self.timers.set(id, None);
        // The cgroup's removal is put off, so that it does not delay the caller's next request.
        self.timers.set_no_later_than(command.sandbox, Instant::now() + RETRY_INTERVAL);
        if let Some(sandbox) = self.sandboxes.get_mut(&command.sandbox) {
            sandbox.commands.retain(|other| *other != id);
            if command.role != Role::Proxy {
                sandbox.last_used = Instant::now();
            }
            sandbox.finished_cgroups.extend(self.cgroups.as_ref().map(|_| command.leaf));
        }
    }
}

impl CommandRecord {
    pub fn is_guest(&self) -> bool {
        self.role == Role::Guest
    }

    /// Whether it lets its sandbox's idle timeout run.
    pub fn is_idle(&self) -> bool {
        self.role == Role::Proxy || self.clock.is_idle()
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.state, CommandState::Running)
    }

    fn has_exited(&self) -> bool {
        matches!(self.state, CommandState::Exited { .. }) || self.clock == Clock::Kept
    }

    /// An id from init is untrusted, so it must name a command of that init's own sandbox.
    fn is_awaited_from(&self, sandbox: u64) -> bool {
        self.sandbox == sandbox && !self.has_exited()
    }
}
