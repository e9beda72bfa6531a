//! A sandbox's life in the launcher: created, running, killed, reaped, removed.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::process::{PidfdFlags, Signal, WaitOptions};

use super::commands::CommandRecord;
use super::pause::ActivePause;
use super::sandbox_state::{InitHandle, Phase, SandboxState};
use super::scans::ScanSchedule;
use super::{EventSource, KILL_TIMEOUT, Launcher, RETRY_INTERVAL, reply};
use crate::error::Context;
use crate::error::diagnosis::namespace_error;
use crate::jail::identity::Privilege;
use crate::jail::init::{self, InitConfig};
use crate::jail::layer_switch::{TestLayer, is_off};
use crate::jail::process;
use crate::jail::root::{Template, TemplateMode};
use crate::jail::uids::HostIds;
use crate::wire::{
    Channel, FromInit, ImagePlan, KillReason, MAX_PREWARM_AGE, Plan, Received, SandboxControl, SandboxLimits,
    ToInit,
};
use crate::{Error, ErrorCode, Result};

/// Building takes milliseconds, unless a mount's source is on a filesystem that does not answer.
const BUILD_TIMEOUT: Duration = Duration::from_secs(60);

/// The time that a result has to reach its caller before the clean-up competes for the CPU.
const CLEAN_UP_DELAY: Duration = Duration::from_millis(1);

pub(super) struct SandboxRecord {
    /// To the supervisor. It closes once nothing of the sandbox is left.
    control: Channel,
    pub host_ids: Option<HostIds>,
    /// Its cgroup's name. Empty without cgroups.
    pub cgroup: String,
    pub group: Option<u64>,
    /// Its commands add to its group's CPU time.
    pub is_metered: bool,
    pub limits: SandboxLimits,
    /// False for one that has the image cache's own ids, where only a worker may run.
    pub takes_guests: bool,
    pub state: SandboxState,
    /// When it was asked for, or claimed.
    pub created_at: Instant,
    /// Commands and file calls that have not been answered.
    pub commands: Vec<u64>,
    /// When a command was last answered, or the build ended.
    pub last_used: Instant,
    /// Cgroups of finished commands, still to be removed.
    pub finished_cgroups: Vec<String>,
    pub pause: Option<ActivePause>,
    pub scans: ScanSchedule,
    /// Init was last told to keep its guest off the reserved CPU.
    pub is_reserved: bool,
    /// The supervisor has closed its socket while nothing ran in it.
    is_closed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Deadline {
    Build,
    Lifetime,
    Idle,
    Closed,
    Kill,
}

impl SandboxRecord {
    /// The earliest deadline that applies in its present state.
    fn deadline(&self, commands: &HashMap<u64, CommandRecord>) -> Option<(Instant, Deadline)> {
        let after = |start: Instant, time, deadline| Some((start.checked_add(time)?, deadline));
        match &self.state {
            SandboxState::Alive { .. } if self.is_closed => {
                after(self.last_used, CLEAN_UP_DELAY, Deadline::Closed)
            }
            SandboxState::Alive { phase: Phase::Building { .. }, .. } => {
                after(self.created_at, BUILD_TIMEOUT, Deadline::Build)
            }
            SandboxState::Alive { phase: Phase::Prewarmed { .. }, .. } => {
                after(self.created_at, MAX_PREWARM_AGE, Deadline::Lifetime)
            }
            SandboxState::Alive { phase: Phase::Running, .. } => {
                let is_idle =
                    self.commands.iter().all(|id| commands.get(id).is_some_and(CommandRecord::is_idle));
                let idle =
                    after(self.last_used, self.limits.idle_timeout, Deadline::Idle).filter(|_| is_idle);
                after(self.created_at, self.limits.lifetime, Deadline::Lifetime).into_iter().chain(idle).min()
            }
            SandboxState::Dying { kill, .. } => after(kill.at, KILL_TIMEOUT, Deadline::Kill),
            SandboxState::New | SandboxState::Stuck { .. } | SandboxState::Reaped(_) => None,
        }
    }

    pub fn init_uid(&self) -> Option<u32> {
        self.host_ids.map(|ids| ids.init.uid)
    }
}

/// An init that has died is no error here. `reap_init` reads its last messages, and gives the real cause to
/// all who wait.
pub(super) fn send_to_init(init: &Channel, message: &ToInit, fds: &[BorrowedFd<'_>]) -> Result<()> {
    match init.send(message, fds) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => Ok(()),
        sent => sent.doing("reach the sandbox"),
    }
}

impl Launcher {
    pub(super) fn create_sandbox(
        &mut self,
        plan: &Plan,
        (group, is_metered): (Option<u64>, bool),
        is_prewarmed: bool,
        control: Channel,
    ) {
        if let Err(error) = self.allowlist.check(plan) {
            let _ = control.send(&Err::<(), _>(error), &[]);
            return;
        }
        let id = self.next_id();
        let mut sandbox = SandboxRecord {
            control,
            host_ids: None,
            cgroup: self.cgroups.as_ref().map(|cgroups| cgroups.sandbox_name(group, id)).unwrap_or_default(),
            group,
            is_metered,
            limits: plan.limits,
            takes_guests: plan.image.as_ref().is_none_or(ImagePlan::is_root),
            state: SandboxState::New,
            created_at: Instant::now(),
            commands: Vec::new(),
            last_used: Instant::now(),
            finished_cgroups: Vec::new(),
            pause: None,
            scans: ScanSchedule::default(),
            is_reserved: false,
            is_closed: false,
        };
        let started = self.start_init(id, plan, is_prewarmed, &mut sandbox);
        self.timers.set(id, sandbox.deadline(&self.commands).map(|due| due.0));
        self.sandboxes.insert(id, sandbox);
        self.send_reservation(id);
        if let Err(error) = started {
            self.kill_sandbox(id, Some(error));
        }
    }

    /// Records each thing in `sandbox` as it is made, so that `kill_sandbox` can undo a half-made one.
    fn start_init(
        &mut self,
        id: u64,
        plan: &Plan,
        is_prewarmed: bool,
        sandbox: &mut SandboxRecord,
    ) -> Result<()> {
        if let Privilege::Root(uids) = &mut self.privilege {
            sandbox.host_ids = Some(uids.allocate(plan.image.as_ref())?);
        }
        // Init and its socket begin in the launcher's network namespace.
        self.network.take()?;
        let init_cgroup = match &mut self.cgroups {
            Some(cgroups) => cgroups.prepare_init(&sandbox.cgroup, sandbox.init_uid())?,
            None => None,
        };
        let cgroup_namespace = init_cgroup.as_ref().map(|it| it.namespace.as_fd());
        // Without root, a new /proc can be mounted only beside an old one, which a template lacks.
        // An image's root is one sandbox's own.
        let may_use_template = self.host.has_root && !plan.has_overlay() && !is_off(TestLayer::Mounts);
        let template_mode =
            if may_use_template { self.templates.look_up(&plan.nodes) } else { TemplateMode::Skip };
        let config = InitConfig {
            template_mode,
            plan,
            host: self.host,
            host_ids: sandbox.host_ids,
            cgroup_namespace,
            is_prewarmed,
        };
        let (channel, init_end) = Channel::pair().doing("make a socket")?;
        let keep: Vec<_> =
            cgroup_namespace.into_iter().chain(template_mode.namespace()).chain([init_end.as_fd()]).collect();
        let cgroup = init_cgroup.as_ref().map(|it| it.cgroup.as_fd());
        let pids = if is_off(TestLayer::Pids) { CloneFlags::empty() } else { CloneFlags::CLONE_NEWPID };
        let pid = process::spawn(pids, cgroup, &keep, || init::main(&config, &init_end))
            .map_err(namespace_error)?;
        let mut init = InitHandle { pid, pidfd: None, channel };
        let connected = self.connect_init(id, &mut init, &sandbox.control);
        let phase = Phase::Building { nodes: Some(plan.nodes.clone()), is_prewarmed };
        sandbox.state = SandboxState::Alive { init, phase };
        connected?;
        self.cgroups
            .as_ref()
            .map_or(Ok(()), |cgroups| cgroups.prepare_guest(&sandbox.cgroup, plan.limits.memory))
    }

    /// Adds a new sandbox's descriptors to the epoll set.
    fn connect_init(&self, id: u64, init: &mut InitHandle, control: &Channel) -> Result<()> {
        let pidfd = rustix::process::pidfd_open(init.pid, PidfdFlags::empty()).doing("watch init")?;
        self.epoll.add(&pidfd, EventSource::InitExit, id)?;
        init.pidfd = Some(pidfd);
        self.epoll.add(&init.channel, EventSource::InitMessage, id)?;
        self.epoll.add(control, EventSource::Sandbox, id)
    }

    pub(super) fn handle_sandbox_message(&mut self, id: u64) {
        let Some(sandbox) = self.sandboxes.get(&id) else { return };
        match sandbox.control.try_receive() {
            Ok(Some(Received { message: SandboxControl::StartCommand(request), fds })) => {
                if let Ok([control, job]) = <[OwnedFd; 2]>::try_from(fds)
                    && let Some(control) = Channel::from_untrusted(control)
                {
                    self.start_command(id, &request, control, job);
                }
            }
            Ok(Some(Received { message: SandboxControl::MeasureMemory, mut fds })) => {
                let retained =
                    self.cgroups.as_ref().and_then(|cgroups| cgroups.retained_memory(&sandbox.cgroup));
                reply(fds.pop(), &retained);
            }
            Ok(Some(Received { message: SandboxControl::Pause, mut fds })) => {
                fds.pop()
                    .and_then(Channel::from_untrusted)
                    .into_iter()
                    .for_each(|control| self.pause(id, control));
            }
            Ok(Some(Received { message: SandboxControl::Claim(limits), mut fds })) => {
                let claimed = self.claim(id, limits);
                reply(fds.pop(), &claimed);
                claimed.unwrap_or_else(|error| self.kill_sandbox(id, Some(error)));
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                self.faults.report(format_args!("dropped a request to sandbox {id}: {cause}"));
            }
            Ok(None) if sandbox.commands.is_empty() && self.cgroups.is_some() => {
                self.epoll.remove(&sandbox.control);
                self.sandboxes.entry(id).and_modify(|sandbox| sandbox.is_closed = true);
                self.timers.set_now(id);
            }
            end @ (Ok(None) | Err(_)) => {
                self.faults.check(end, format_args!("read a request to sandbox {id}, so it is killed"));
                self.kill_sandbox(id, None);
            }
        }
    }

    pub(super) fn handle_init_message(&mut self, id: u64) {
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        let SandboxState::Alive { init, phase } = &mut sandbox.state else { return };
        let (message, descriptor) = match init.channel.try_receive() {
            Ok(Some(mut received)) => (received.message, received.fds.pop()),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
            Ok(None) | Err(_) => return self.handle_init_failure(id),
        };
        match (message, phase) {
            // No guest has run before `Built`, so until then init's descriptors can be trusted. Later, a
            // forged template would become the root of other sandboxes.
            (FromInit::Template { source_hash }, Phase::Building { nodes, .. }) => {
                if let Some((nodes, namespace)) = nodes.take().zip(descriptor) {
                    self.templates.store(&nodes, Template { namespace, source_hash });
                }
            }
            (FromInit::Built(Ok(())), Phase::Building { .. }) => {
                sandbox.state.finish_build(descriptor);
                self.timers.set_now(id);
                sandbox.last_used = Instant::now();
                let _ = sandbox.control.send(&Ok::<(), Error>(()), &[]);
                self.restart_clocks(id);
            }
            (FromInit::Built(Err(error)), Phase::Building { .. }) => self.kill_sandbox(id, Some(error)),
            (FromInit::Template { .. } | FromInit::Built(_), _) => self.handle_init_failure(id),
            (FromInit::NotStarted { id: command, error }, _) => self.handle_start_failure(id, command, error),
            (FromInit::Exited { id: command, exit, usage, disk_full }, _) => {
                self.handle_exit(id, command, exit, usage, disk_full);
            }
            (FromInit::Paused(pause), _) => self.complete_pause(id, pause),
            (FromInit::ScanDone { is_provisional }, _) => self.finish_scan(id, is_provisional),
            (FromInit::OverAllowance { last_command }, _) => self.kill_for_memory(id, last_command),
        }
    }

    /// The socket to the init of a sandbox that is alive.
    pub(super) fn init_of(&self, id: u64) -> Option<&Channel> {
        self.sandboxes.get(&id)?.state.init()
    }

    /// For an init that has exited or broken the protocol.
    fn handle_init_failure(&mut self, id: u64) {
        if self.init_of(id).is_some() {
            self.faults.report(format_args!("the init process of sandbox {id} died or sent a bad message"));
        }
        self.kill_sandbox(id, Some(Error::internal("go on", "the sandbox's init process died")));
    }

    /// Kills init, upon which the kernel kills everything in its pid namespace.
    pub(super) fn kill_sandbox(&mut self, id: u64, failure: Option<Error>) {
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        if !sandbox.state.kill(failure) {
            return;
        }
        self.timers.set_now(id);
        if let Some(error) = sandbox.state.failure() {
            let _ = sandbox.control.send(&Err::<(), _>(error), &[]);
        }
        self.epoll.remove(&sandbox.control);
        let is_paused = sandbox.pause.is_some();
        if let SandboxState::Dying { init, .. } = &sandbox.state {
            self.epoll.remove(&init.channel);
            let killed = rustix::process::kill_process(init.pid, Signal::KILL);
            self.faults.check(killed, format_args!("kill the init process of sandbox {id}"));
            if init.pidfd.is_none() {
                // Nothing would report its exit. It has no guest yet, so the wait is short.
                self.reap_init(id);
            }
        }
        // Init's exit would kill them only after the thaw below, and a pause promises that they do not run.
        if let Some(cgroups) = self.cgroups.as_ref().filter(|_| is_paused) {
            for guest in self.guests_of(id) {
                self.faults
                    .check(cgroups.kill(&guest.leaf), format_args!("kill a paused command of sandbox {id}"));
            }
        }
        // On cgroup v1 a frozen process cannot die until it is thawed, and init's exit waits for it.
        self.resume(id);
        self.finish_scan(id, false);
    }

    /// Reaps an init that has exited. By then no process of the sandbox is left.
    pub(super) fn reap_init(&mut self, id: u64) {
        // Init may have sent `Built(Err)` before it exited, with a `Template` ahead of it. Read both, so that
        // callers get the real cause.
        self.handle_init_message(id);
        self.handle_init_message(id);
        self.handle_init_failure(id);
        let Some(init) = self.sandboxes.get_mut(&id).and_then(|sandbox| sandbox.state.reap()) else { return };
        init.pidfd.iter().for_each(|pidfd| self.epoll.remove(pidfd));
        let waited = rustix::process::waitpid(Some(init.pid), WaitOptions::empty());
        self.faults.check(waited, format_args!("reap the init process of sandbox {id}"));
        self.end_commands_of(id);
        self.timers.set_now(id);
    }

    /// Ends a sandbox whose time is up, and removes what has finished dying.
    pub(super) fn check_sandbox(&mut self, id: u64) {
        let due = self.sandboxes.get(&id).and_then(|sandbox| sandbox.deadline(&self.commands));
        if let Some((_, deadline)) = due.filter(|due| due.0 <= Instant::now()) {
            self.expire(id, deadline);
        }
        let checks = self.check_pause(id).into_iter().chain(self.check_scan(id));
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        let is_early = sandbox.state.init().is_some() && sandbox.last_used.elapsed() < CLEAN_UP_DELAY;
        let remove = |name: &str| self.cgroups.as_ref().map_or(Ok(()), |cgroups| cgroups.remove(name));
        if !is_early || sandbox.finished_cgroups.len() > 1 {
            sandbox.finished_cgroups.retain(|leaf| remove(leaf).is_err());
        }
        let should_retry = match &sandbox.state {
            SandboxState::Reaped(kill) => {
                let mut names = sandbox.finished_cgroups.iter().chain(Some(&sandbox.cgroup));
                let removed = names.try_for_each(|name| remove(name));
                if removed.is_ok() || kill.at.elapsed() > KILL_TIMEOUT {
                    self.faults.check(removed, format_args!("remove the cgroups of sandbox {id}"));
                    return self.release_sandbox(id);
                }
                true
            }
            SandboxState::Stuck { .. } => false,
            _ => !sandbox.finished_cgroups.is_empty(),
        };
        let retry = should_retry.then(|| Instant::now() + RETRY_INTERVAL);
        let deadline = sandbox.deadline(&self.commands).map(|due| due.0);
        self.timers.set(id, deadline.into_iter().chain(retry).chain(checks).min());
    }

    /// Forgets a reaped sandbox. Its socket closes last, which tells the supervisor that nothing of it is left.
    fn release_sandbox(&mut self, id: u64) {
        let Some(sandbox) = self.sandboxes.remove(&id) else { return };
        self.timers.set(id, None);
        let left = self.cgroups.as_mut().map_or(Ok(()), |cgroups| cgroups.leave_group(&sandbox.cgroup));
        self.faults.check(left, format_args!("remove the cgroup of the group of sandbox {id}"));
        if let (Privilege::Root(uids), Some(ids)) = (&mut self.privilege, sandbox.host_ids) {
            self.faults.check(uids.release(ids), format_args!("release the host uid {}", ids.init.uid));
        }
    }

    fn expire(&mut self, id: u64, deadline: Deadline) {
        let stuck = || {
            Error::internal("go on", "the sandbox is stuck in the kernel")
                .with_hint("Check that its mounted folders answer")
        };
        let expired =
            |key| Error::new(ErrorCode::NotFound, format!("the sandbox has stopped, at its policy's {key}"));
        match deadline {
            Deadline::Build => {
                self.faults
                    .report(format_args!("sandbox {id} was not built in {BUILD_TIMEOUT:?}, so it is killed"));
                self.kill_sandbox(id, Some(stuck()));
            }
            Deadline::Closed => self.kill_sandbox(id, None),
            Deadline::Idle => self.kill_sandbox(id, Some(expired("idle_timeout"))),
            Deadline::Lifetime => {
                self.mark_commands_for_kill(id, KillReason::Lifetime);
                self.kill_sandbox(id, Some(expired("lifetime")));
            }
            Deadline::Kill => {
                self.faults.report(format_args!(
                    "sandbox {id} is stuck in the kernel {KILL_TIMEOUT:?} after SIGKILL, and keeps its uid and cgroups"
                ));
                if let Some(sandbox) = self.sandboxes.get_mut(&id) {
                    sandbox.state.mark_stuck(stuck());
                    sandbox.control.shutdown_and_drain();
                }
                self.end_commands_of(id);
            }
        }
    }
}
