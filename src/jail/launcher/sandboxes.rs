//! A sandbox's life in the launcher: created, running, killed, reaped, removed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use super::pause::ActivePause;
use super::scans::ScanSchedule;
use super::{EventSource, KILL_TIMEOUT, Launcher, RETRY_INTERVAL, reply};
use crate::error::Context;
use crate::jail::identity::Privilege;
use crate::jail::init::{self, InitConfig};
use crate::jail::layer_switch::{TestLayer, is_off};
use crate::jail::root::{Template, TemplateMode};
use crate::jail::{namespaces, process};
use crate::wire::{
    Bounds, Channel, FromInit, KillReason, MAX_WAIT, Node, Plan, Received, Role, Terms, ToInit, ToSandbox,
};
use crate::{Error, ErrorCode, Result};

/// Building takes milliseconds, unless a mount's source is on a filesystem that does not answer.
const BUILD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct SandboxRecord {
    /// To the supervisor. It closes once nothing of the sandbox is left.
    control: Channel,
    pub host_uid: Option<u32>,
    /// Its cgroup's name. Empty without cgroups.
    pub cgroup: String,
    pub terms: Terms,
    /// Until it is built, for the template that its init may offer.
    nodes: Option<Arc<[Node]>>,
    /// It waits for its caller, and its life has not begun.
    pub is_ahead: bool,
    /// Held until it is claimed, in case its caller wants a smaller disk.
    pub tmpfs_context: Option<OwnedFd>,
    /// `None` once it has been reaped, or if it never started.
    init: Option<InitHandle>,
    pub built: bool,
    pub created_at: Instant,
    /// Commands and file calls that have not been answered.
    pub commands: Vec<u64>,
    /// How many of them wait for a caller or a turn, which is not being used.
    pub waiting: usize,
    /// When a command was last answered, or the build ended.
    pub last_used: Instant,
    killed_at: Option<Instant>,
    /// A process would not die. Nobody waits for it any longer, and it keeps its uid until it does.
    pub is_stuck: bool,
    /// Why it ended, unless the supervisor asked for that.
    pub failure: Option<Error>,
    /// Cgroups of finished commands, still to be removed.
    pub finished_cgroups: Vec<String>,
    pub pause: Option<ActivePause>,
    pub scans: ScanSchedule,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Deadline {
    Build,
    Lifetime,
    Idle,
    Kill,
}

struct InitHandle {
    pid: Pid,
    pidfd: Option<OwnedFd>,
    channel: Channel,
}

impl SandboxRecord {
    /// The first of the times that it may not outlast.
    fn deadline(&self) -> Option<(Instant, Deadline)> {
        let after = |start: Instant, time, deadline| Some((start.checked_add(time)?, deadline));
        match self.killed_at {
            _ if self.init.is_none() || self.is_stuck => None,
            Some(at) => after(at, KILL_TIMEOUT, Deadline::Kill),
            None if !self.built => after(self.created_at, BUILD_TIMEOUT, Deadline::Build),
            None if self.is_ahead => after(self.created_at, MAX_WAIT, Deadline::Lifetime),
            None => {
                let is_idle = self.commands.len() == self.waiting;
                let idle = after(self.last_used, self.terms.idle_timeout, Deadline::Idle).filter(|_| is_idle);
                after(self.created_at, self.terms.lifetime, Deadline::Lifetime).into_iter().chain(idle).min()
            }
        }
    }

    /// The most that a process with this role may ask for.
    pub fn bounds(&self, role: Role) -> &Bounds {
        match role {
            Role::Guest => &self.terms.guest_bounds,
            Role::Worker => &self.terms.worker_bounds,
        }
    }

    /// The way to init, while the sandbox is alive.
    pub fn init(&self) -> Option<&Channel> {
        self.init.as_ref().filter(|_| self.killed_at.is_none()).map(|init| &init.channel)
    }
}

/// An init that has died is no error here: its last words say why, and go to all who wait.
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
        group: Option<u64>,
        is_ahead: bool,
        control: Channel,
    ) {
        if let Err(error) = self.allowlist.check(plan) {
            let _ = control.send(&Err::<(), _>(error), &[]);
            return;
        }
        let id = self.next_id();
        self.sandboxes_created += 1;
        let mut sandbox = SandboxRecord {
            control,
            host_uid: None,
            cgroup: self.cgroups.as_ref().map(|cgroups| cgroups.sandbox_name(group, id)).unwrap_or_default(),
            terms: plan.terms,
            nodes: Some(plan.nodes.clone()),
            is_ahead,
            tmpfs_context: None,
            init: None,
            built: false,
            created_at: Instant::now(),
            commands: Vec::new(),
            waiting: 0,
            last_used: Instant::now(),
            killed_at: None,
            is_stuck: false,
            failure: None,
            finished_cgroups: Vec::new(),
            pause: None,
            scans: ScanSchedule::default(),
        };
        let started = self.start_init(id, plan, &mut sandbox);
        self.timers.set(id, sandbox.deadline().map(|due| due.0));
        self.sandboxes.insert(id, sandbox);
        if let Err(error) = started {
            self.kill_sandbox(id, Some(error));
        }
    }

    /// Records each thing in `sandbox` as it is made, so that `kill_sandbox` can undo a half-made one.
    fn start_init(&mut self, id: u64, plan: &Plan, sandbox: &mut SandboxRecord) -> Result<()> {
        if let Privilege::Root(uids) = &mut self.privilege {
            sandbox.host_uid = Some(uids.allocate()?);
        }
        // Init and its socket begin in the launcher's network. That may be the host's, but not another guest's.
        if self.sandboxes_created > 1 {
            self.network.renew()?;
        }
        let init_cgroup = match &mut self.cgroups {
            Some(cgroups) => cgroups.prepare_init(&sandbox.cgroup, sandbox.host_uid)?,
            None => None,
        };
        let cgroup_namespace = init_cgroup.as_ref().map(|it| it.namespace.as_fd());
        // Without root, a new /proc can be mounted only beside an old one, which a template lacks.
        let may_use_template = sandbox.host_uid.is_some() && !is_off(TestLayer::Mounts);
        let template_mode =
            if may_use_template { self.templates.look_up(&plan.nodes) } else { TemplateMode::Skip };
        let config = InitConfig {
            template_mode,
            plan,
            host: self.host,
            host_uid: sandbox.host_uid,
            cgroup_namespace,
            is_ahead: sandbox.is_ahead,
        };
        let (channel, init_end) = Channel::pair().doing("make a socket")?;
        let keep: Vec<_> =
            cgroup_namespace.into_iter().chain(template_mode.namespace()).chain([init_end.as_fd()]).collect();
        let cgroup = init_cgroup.as_ref().map(|it| it.cgroup.as_fd());
        let pids = if is_off(TestLayer::Pids) { CloneFlags::empty() } else { CloneFlags::CLONE_NEWPID };
        let pid = process::spawn(pids, cgroup, &keep, || init::main(&config, &init_end))
            .map_err(namespaces::error)?;
        let init = sandbox.init.insert(InitHandle { pid, pidfd: None, channel });
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).doing("watch init")?;
        self.epoll.add(&pidfd, EventSource::InitExit, id)?;
        init.pidfd = Some(pidfd);
        self.epoll.add(&init.channel, EventSource::InitMessage, id)?;
        self.epoll.add(&sandbox.control, EventSource::Sandbox, id)?;
        send_to_init(&init.channel, &ToInit::Network, &[self.network.take()?.as_fd()])?;
        self.cgroups
            .as_ref()
            .map_or(Ok(()), |cgroups| cgroups.prepare_guest(&sandbox.cgroup, plan.terms.memory))
    }

    pub(super) fn handle_sandbox_message(&mut self, id: u64) {
        let Some(sandbox) = self.sandboxes.get(&id) else { return };
        match sandbox.control.try_receive() {
            Ok(Some(Received { message: ToSandbox::Open(request), fds })) => {
                if let Ok([control, job]) = <[OwnedFd; 2]>::try_from(fds)
                    && let Some(control) = Channel::checked(control)
                {
                    self.start_command(id, &request, control, job);
                }
            }
            Ok(Some(Received { message: ToSandbox::Measure, mut fds })) => {
                let retained =
                    self.cgroups.as_ref().and_then(|cgroups| cgroups.retained_memory(&sandbox.cgroup));
                reply(fds.pop(), &retained);
            }
            Ok(Some(Received { message: ToSandbox::Pause, mut fds })) => {
                fds.pop().and_then(Channel::checked).into_iter().for_each(|control| self.pause(id, control));
            }
            Ok(Some(Received { message: ToSandbox::Metered(more), .. })) => self.add_metered(id, more),
            Ok(Some(Received { message: ToSandbox::Claim(terms), mut fds })) => {
                let claimed = self.claim(id, terms);
                reply(fds.pop(), &claimed);
                claimed.unwrap_or_else(|error| self.kill_sandbox(id, Some(error)));
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {}
            Ok(None) | Err(_) => self.kill_sandbox(id, None),
        }
    }

    pub(super) fn handle_init_message(&mut self, id: u64) {
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        let Some(init) = sandbox.init() else { return };
        let mut incoming = init.try_receive();
        let descriptor = incoming.iter_mut().flatten().find_map(|received| received.fds.pop());
        match incoming.map(|incoming| incoming.map(|received| received.message)) {
            // Until it is built no guest has run, so a descriptor is what init says it is.
            Ok(Some(FromInit::Template { stamp })) if !sandbox.built => {
                if let Some((nodes, namespace)) = sandbox.nodes.take().zip(descriptor) {
                    self.templates.store(&nodes, Template { namespace, stamp });
                }
            }
            Ok(Some(FromInit::Built(Ok(())))) if !sandbox.built => {
                sandbox.tmpfs_context = descriptor.filter(|_| sandbox.is_ahead);
                self.timers.set_now(id);
                sandbox.built = true;
                sandbox.nodes = None;
                sandbox.last_used = Instant::now();
                let _ = sandbox.control.send(&Ok::<(), Error>(()), &[]);
                self.restart_clocks(id);
            }
            Ok(Some(FromInit::Built(Err(error)))) if !sandbox.built => self.kill_sandbox(id, Some(error)),
            Ok(Some(FromInit::NotStarted { id: command, error })) => {
                self.handle_start_failure(id, command, error)
            }
            Ok(Some(FromInit::Exited { id: command, exit, cpu, disk_full })) => {
                self.handle_exit(id, command, exit, cpu, disk_full);
            }
            Ok(Some(FromInit::Paused(pause))) => self.complete_pause(id, pause),
            Ok(Some(FromInit::Surveyed { is_provisional })) => sandbox.scans.record_answer(is_provisional),
            Ok(Some(FromInit::OverAllowance { newest })) => self.kill_for_memory(id, newest),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.kill_sandbox(id, Some(Error::internal("go on", "the sandbox's init process died"))),
        }
    }

    /// Kills init, upon which the kernel kills everything in its pid namespace.
    pub(super) fn kill_sandbox(&mut self, id: u64, failure: Option<Error>) {
        let Some(sandbox) = self.sandboxes.get_mut(&id).filter(|sandbox| sandbox.killed_at.is_none()) else {
            return;
        };
        sandbox.killed_at = Some(Instant::now());
        sandbox.tmpfs_context = None;
        self.timers.set_now(id);
        if let Some(error) = &failure {
            let _ = sandbox.control.send(&Err::<(), _>(error), &[]);
        }
        sandbox.failure = failure;
        self.epoll.remove(&sandbox.control);
        if let Some(init) = &sandbox.init {
            self.epoll.remove(&init.channel);
            // The pid is safe to use: it is a child that has not been reaped.
            let _ = rustix::process::kill_process(init.pid, Signal::KILL);
            if init.pidfd.is_none() {
                // Nothing would report its exit. It has no guest yet, so the wait is short.
                self.reap_init(id);
            }
        }
        // What cgroup v1 has frozen cannot die.
        self.resume(id);
    }

    /// Reaps an init that has exited. By then no process of the sandbox is left.
    pub(super) fn reap_init(&mut self, id: u64) {
        // Its last words may explain its death, and the offer of a template may stand before them.
        self.handle_init_message(id);
        self.handle_init_message(id);
        self.kill_sandbox(id, Some(Error::internal("go on", "the sandbox's init process died")));
        let Some(init) = self.sandboxes.get_mut(&id).and_then(|sandbox| sandbox.init.take()) else { return };
        init.pidfd.iter().for_each(|pidfd| self.epoll.remove(pidfd));
        let _ = rustix::process::waitpid(Some(init.pid), WaitOptions::empty());
        self.end_commands_of(id);
        self.timers.set_now(id);
    }

    /// Ends a sandbox whose time is up, and removes what has finished dying.
    pub(super) fn check_sandbox(&mut self, id: u64) {
        let due =
            self.sandboxes.get(&id).and_then(SandboxRecord::deadline).filter(|due| due.0 <= Instant::now());
        due.into_iter().for_each(|(_, deadline)| self.expire(id, deadline));
        let checks = self.check_pause(id).into_iter().chain(self.check_scan(id));
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        let remove = |name: &str| self.cgroups.as_ref().is_none_or(|cgroups| cgroups.remove(name));
        let is_overdue = sandbox.killed_at.is_some_and(|at| at.elapsed() > KILL_TIMEOUT);
        let reaped = sandbox.killed_at.is_some() && sandbox.init.is_none();
        sandbox.finished_cgroups.retain(|leaf| !remove(leaf));
        if reaped && (sandbox.finished_cgroups.is_empty() && remove(&sandbox.cgroup) || is_overdue) {
            self.cgroups.iter_mut().for_each(|cgroups| cgroups.leave_group(&sandbox.cgroup));
            if let (Privilege::Root(uids), Some(uid)) = (&mut self.privilege, sandbox.host_uid) {
                uids.release(uid);
            }
            self.sandboxes.remove(&id);
            return self.timers.set(id, None);
        }
        let retry = (reaped || !sandbox.finished_cgroups.is_empty() && !sandbox.is_stuck)
            .then(|| Instant::now() + RETRY_INTERVAL);
        self.timers.set(id, sandbox.deadline().map(|due| due.0).into_iter().chain(retry).chain(checks).min());
    }

    fn expire(&mut self, id: u64, deadline: Deadline) {
        let stuck = || {
            Error::internal(
                "go on",
                "the sandbox is stuck in the kernel. Check that its mounted folders answer",
            )
        };
        let expired =
            |key| Error::new(ErrorCode::NotFound, format!("the sandbox has stopped, at its policy's {key}"));
        match deadline {
            Deadline::Build => self.kill_sandbox(id, Some(stuck())),
            Deadline::Idle => self.kill_sandbox(id, Some(expired("idle_timeout"))),
            Deadline::Lifetime => {
                self.mark_commands_for_kill(id, KillReason::Lifetime);
                self.kill_sandbox(id, Some(expired("lifetime")));
            }
            Deadline::Kill => {
                if let Some(sandbox) = self.sandboxes.get_mut(&id) {
                    sandbox.is_stuck = true;
                    sandbox.failure.get_or_insert_with(stuck);
                    sandbox.control.abandon();
                }
                self.end_commands_of(id);
            }
        }
    }
}
