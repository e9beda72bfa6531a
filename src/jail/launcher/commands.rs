//! A command's life in the launcher: its cgroup, its clocks, its killing and its counters.
//!
//! The clocks are here, not in the supervisor, so that they run while the caller is blocked or stopped.

use std::io;
use std::num::NonZero;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use super::{Launcher, PATIENCE, RETRY, Source};
use crate::error::Context;
use crate::wire::{Bounds, Channel, Counters, Ending, Exit, KillReason, MAX_COMMANDS, Open, Steer, ToInit};
use crate::{Error, ErrorCode, Result};

pub(super) struct Command {
    sandbox: u64,
    owner: Channel,
    limits: Bounds,
    /// Its cgroup's name. Empty without cgroups.
    leaf: String,
    started: Instant,
    /// When to look at it next.
    wake: Instant,
    /// When the killing began, whether of the whole command or of what its main process left.
    dying_since: Option<Instant>,
    /// Filled in as it becomes known.
    ending: Ending,
    exited: bool,
    /// Read before the killing, which on v1 forbids forks: those refusals are not a limit being hit.
    fork_refused: Option<bool>,
    /// Only held: while a filter has a listener, the kernel refuses its processes another.
    listener: Option<OwnedFd>,
}

impl Launcher {
    pub(super) fn open(&mut self, sandbox: u64, request: &Open, owner: Channel, job: OwnedFd) {
        let (id, now) = (self.next_id(), Instant::now());
        let place = self.cgroups.as_ref().zip(self.sandboxes.get(&sandbox));
        let leaf = place.map(|(cgroups, sandbox)| cgroups.leaf(&sandbox.cgroup, id)).unwrap_or_default();
        let counters = Counters::default();
        let ending = Ending {
            exit: Exit::KILLED,
            killed_for: None,
            duration: Duration::ZERO,
            counters,
            disk_full: false,
        };
        let limits = request.limits;
        let command = Command {
            sandbox,
            owner,
            limits,
            leaf,
            started: now,
            wake: now,
            dying_since: None,
            ending,
            exited: false,
            fork_refused: None,
            listener: None,
        };
        self.sandboxes.entry(sandbox).and_modify(|sandbox| sandbox.running += 1);
        match self.start(id, &command, request, job) {
            Ok(()) => drop(self.commands.insert(id, command)),
            Err(error) => self.answer(command, Err(error)),
        }
    }

    fn start(&self, id: u64, command: &Command, request: &Open, job: OwnedFd) -> Result<()> {
        let sandbox = self.sandboxes.get(&command.sandbox);
        let (sandbox, init) =
            sandbox.and_then(|sandbox| Some((sandbox, sandbox.init()?))).ok_or_else(Error::stopped)?;
        if !request.limits.is_within(sandbox.bounds(request.role)) {
            return Err(Error::new(
                ErrorCode::PermissionDenied,
                "the limits are wider than the sandbox's policy",
            ));
        }
        if sandbox.running > MAX_COMMANDS {
            let message = format!("the sandbox already runs {MAX_COMMANDS} commands: wait for one to end");
            return Err(Error::new(ErrorCode::OverQuota, message));
        }
        self.watcher.add(&command.owner, Source::Command, id)?;
        let entrances = match &self.cgroups {
            Some(cgroups) => cgroups.add_command(&command.leaf, &request.limits, sandbox.host_uid)?,
            None => Vec::new(),
        };
        let fds: Vec<_> = [&job].into_iter().chain(&entrances).map(AsFd::as_fd).collect();
        init.send(&ToInit::Start { id, role: request.role, limits: request.limits }, &fds)
            .doing("reach the sandbox")
    }

    /// A command that was asked for while its sandbox was being built does not pay for that time.
    pub(super) fn restart_clocks(&mut self, sandbox: u64) {
        for command in self.commands.values_mut().filter(|command| command.sandbox == sandbox) {
            command.started = Instant::now();
            command.wake = command.started;
        }
    }

    pub(super) fn condemn_commands_of(&mut self, sandbox: u64, reason: KillReason) {
        let commands = self.commands.values_mut().filter(|command| command.sandbox == sandbox);
        commands.for_each(|command| command.condemn(reason));
    }

    pub(super) fn hear_command(&mut self, id: u64) {
        let Some(command) = self.commands.get_mut(&id) else { return };
        match command
            .owner
            .try_receive()
            .map(|mail| mail.map(|mut received| (received.message, received.fds.pop())))
        {
            Ok(Some((Steer::Keep, listener))) => command.listener = listener,
            Ok(Some((Steer::Signal(signal), _))) => {
                if let Some(init) = self.sandboxes.get(&command.sandbox).and_then(|sandbox| sandbox.init()) {
                    let _ = init.send(&ToInit::Signal { id, signal }, &[]);
                }
            }
            Ok(Some((Steer::Kill, _))) => command.condemn(KillReason::Asked),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Ok(None) | Err(_) => {
                self.watcher.remove(&command.owner);
                command.condemn(KillReason::Asked);
            }
        }
    }

    /// An init speaks only for its own sandbox's commands.
    fn command_in(&mut self, sandbox: u64, id: u64) -> Option<&mut Command> {
        self.commands.get_mut(&id).filter(|command| command.sandbox == sandbox && !command.exited)
    }

    pub(super) fn exited(&mut self, sandbox: u64, id: u64, exit: Exit, cpu: Duration, disk_full: bool) {
        let Some(command) = self.command_in(sandbox, id) else { return };
        command.exited = true;
        command.wake = Instant::now();
        let counters = Counters { cpu: Some(cpu), ..Counters::default() };
        command.ending =
            Ending { exit, duration: command.started.elapsed(), counters, disk_full, ..command.ending };
    }

    pub(super) fn not_started(&mut self, sandbox: u64, id: u64, error: Error) {
        if self.command_in(sandbox, id).is_some()
            && let Some(command) = self.commands.remove(&id)
        {
            self.answer(command, Err(error));
        }
    }

    /// For a sandbox whose processes are all dead, or will run no more code.
    pub(super) fn end_commands_of(&mut self, sandbox: u64) {
        let failure = self.sandboxes.get(&sandbox).and_then(|sandbox| sandbox.failure.clone());
        let commands: Vec<_> = self.commands.extract_if(|_, command| command.sandbox == sandbox).collect();
        for (_, mut command) in commands {
            if !command.exited {
                if let (Some(error), None) = (&failure, command.ending.killed_for) {
                    self.answer(command, Err(error.clone()));
                    continue;
                }
                command.condemn(KillReason::Asked);
                command.ending.duration = command.started.elapsed();
            }
            self.finish(command);
        }
    }

    /// Acts on every command that is due, and returns when the next one is.
    pub(super) fn tend_commands(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let due: Vec<_> = self.commands.extract_if(|_, command| command.wake <= now).collect();
        for (id, mut command) in due {
            if command.exited && self.cgroups.as_ref().is_none_or(|cgroups| cgroups.is_empty(&command.leaf)) {
                self.finish(command);
                continue;
            }
            let pause = match self.check_clocks(&mut command) {
                Some(pause) => pause,
                None => self.kill(id, &mut command),
            };
            command.wake = now + pause;
            self.commands.insert(id, command);
        }
        self.commands.values().map(|command| command.wake).min()
    }

    /// How long the command is sure to stay within its times, or `None` if it has to die.
    fn check_clocks(&self, command: &mut Command) -> Option<Duration> {
        if command.exited || command.dying_since.is_some() {
            return None;
        }
        // Building has a deadline of its own, and its end wakes the command.
        if self.sandboxes.get(&command.sandbox).is_some_and(|sandbox| !sandbox.built) {
            return Some(PATIENCE);
        }
        let mut pause = command.limits.timeout.saturating_sub(command.started.elapsed());
        if pause.is_zero() {
            command.condemn(KillReason::Timeout);
            return None;
        }
        if let (Some(limit), Some(cgroups)) = (command.limits.cpu_time, &self.cgroups) {
            // A counter that cannot be read counts as used up.
            let left = limit.saturating_sub(cgroups.cpu_time(&command.leaf).unwrap_or(limit));
            if left.is_zero() {
                command.condemn(KillReason::CpuTime);
                return None;
            }
            pause = pause.min((left / cores()).max(RETRY));
        }
        Some(pause.min(Duration::from_secs(3600)))
    }

    /// One round of killing. Returns the pause before the next, which grows as the wait does.
    fn kill(&mut self, id: u64, command: &mut Command) -> Duration {
        let waited = command.dying_since.get_or_insert_with(Instant::now).elapsed();
        match &self.cgroups {
            Some(cgroups) => {
                command.fork_refused.get_or_insert_with(|| cgroups.counters(&command.leaf).fork_refused);
                let _ = cgroups.kill(&command.leaf);
            }
            None => {
                if let Some(init) = self.sandboxes.get(&command.sandbox).and_then(|sandbox| sandbox.init()) {
                    let _ = init.send(&ToInit::Signal { id, signal: libc::SIGKILL }, &[]);
                }
            }
        }
        // Init does not answer, or a process is stuck: take the whole sandbox down.
        if waited > PATIENCE {
            self.destroy(
                command.sandbox,
                Some(Error::internal("go on", "a command of this sandbox would not die")),
            );
        }
        (waited / 4).clamp(RETRY, Duration::from_millis(100))
    }

    fn finish(&mut self, command: Command) {
        let mut ending = command.ending;
        if let Some(cgroups) = &self.cgroups {
            ending.counters = cgroups.counters(&command.leaf);
            ending.counters.fork_refused = command.fork_refused.unwrap_or(ending.counters.fork_refused);
        }
        self.answer(command, Ok(ending));
    }

    /// The result goes out first, and the cgroup is removed afterwards.
    fn answer(&mut self, command: Command, result: Result<Ending>) {
        self.watcher.remove(&command.owner);
        let _ = command.owner.send(&result, &[]);
        if let Some(sandbox) = self.sandboxes.get_mut(&command.sandbox) {
            sandbox.running = sandbox.running.saturating_sub(1);
            sandbox.used_at = Instant::now();
            sandbox.spent.extend(self.cgroups.as_ref().map(|_| command.leaf));
        }
    }
}

impl Command {
    fn condemn(&mut self, reason: KillReason) {
        if !self.exited && self.dying_since.is_none() {
            self.ending.killed_for = Some(reason);
            self.wake = Instant::now();
            self.dying_since = Some(self.wake);
        }
    }
}

/// The most CPU time that can pass in a second. A guest may widen its affinity to every core.
fn cores() -> u32 {
    let configured = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF).ok().flatten();
    configured.and_then(|count| NonZero::new(u32::try_from(count).ok()?)).map_or(1024, NonZero::get)
}
