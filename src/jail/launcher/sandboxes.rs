//! A sandbox's life in the launcher: created, running, killed, reaped, removed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use super::pause::Pause;
use super::surveys::Surveys;
use super::{Launcher, PATIENCE, RETRY, Source, reply};
use crate::error::Context;
use crate::jail::identity::Privilege;
use crate::jail::init::{self, Setup};
use crate::jail::root::{Reuse, Template};
use crate::jail::switch::{Wall, is_off};
use crate::jail::{namespaces, process};
use crate::wire::{
    Bounds, Channel, FromInit, KillReason, MAX_WAIT, Node, Plan, Received, Role, Terms, ToInit, ToSandbox,
};
use crate::{Error, ErrorCode, Result};

/// Building takes milliseconds, unless a mount's source is on a filesystem that does not answer.
const BUILD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Sandbox {
    /// To the supervisor. It closes once nothing of the sandbox is left.
    owner: Channel,
    pub host_uid: Option<u32>,
    /// Its cgroup's name. Empty without cgroups.
    pub cgroup: String,
    pub terms: Terms,
    /// Until it is built, for the template that its init may offer.
    nodes: Option<Arc<[Node]>>,
    /// It waits for its caller, and its life has not begun.
    pub is_ahead: bool,
    /// Held until it is claimed, in case its caller wants a smaller disk.
    pub disk_settings: Option<OwnedFd>,
    /// `None` once it has been reaped, or if it never started.
    init: Option<Init>,
    pub built: bool,
    pub created_at: Instant,
    /// Commands and file calls that have not been answered.
    pub commands: Vec<u64>,
    /// How many of them wait for a caller or a turn, which is not being used.
    pub waiting: usize,
    /// When a command was last answered, or the build ended.
    pub used_at: Instant,
    killed_at: Option<Instant>,
    /// A process would not die. Nobody waits for it any longer, and it keeps its uid until it does.
    pub is_stuck: bool,
    /// Why it ended, unless the supervisor asked for that.
    pub failure: Option<Error>,
    /// Cgroups of finished commands, still to be removed.
    pub spent: Vec<String>,
    pub pause: Option<Pause>,
    pub surveys: Surveys,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Overdue {
    Build,
    Lifetime,
    Idle,
    Death,
}

struct Init {
    pid: Pid,
    pidfd: Option<OwnedFd>,
    mail: Channel,
}

impl Sandbox {
    /// The first of the times that it may not outlast.
    fn deadline(&self) -> Option<(Instant, Overdue)> {
        let after = |start: Instant, time, overdue| Some((start.checked_add(time)?, overdue));
        match self.killed_at {
            _ if self.init.is_none() || self.is_stuck => None,
            Some(at) => after(at, PATIENCE, Overdue::Death),
            None if !self.built => after(self.created_at, BUILD_TIMEOUT, Overdue::Build),
            None if self.is_ahead => after(self.created_at, MAX_WAIT, Overdue::Lifetime),
            None => {
                let is_idle = self.commands.len() == self.waiting;
                let idle = after(self.used_at, self.terms.idle_timeout, Overdue::Idle).filter(|_| is_idle);
                after(self.created_at, self.terms.lifetime, Overdue::Lifetime).into_iter().chain(idle).min()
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
        self.init.as_ref().filter(|_| self.killed_at.is_none()).map(|init| &init.mail)
    }
}

/// An init that has died is no error here: its last words say why, and go to all who wait.
pub(super) fn tell(init: &Channel, message: &ToInit, fds: &[BorrowedFd<'_>]) -> Result<()> {
    match init.send(message, fds) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => Ok(()),
        sent => sent.doing("reach the sandbox"),
    }
}

impl Launcher {
    pub(super) fn create(&mut self, plan: &Plan, group: Option<u64>, is_ahead: bool, owner: Channel) {
        if let Err(error) = self.allowed.check(plan) {
            let _ = owner.send(&Err::<(), _>(error), &[]);
            return;
        }
        let id = self.next_id();
        self.count += 1;
        let mut sandbox = Sandbox {
            owner,
            host_uid: None,
            cgroup: self.cgroups.as_ref().map(|cgroups| cgroups.sandbox(group, id)).unwrap_or_default(),
            terms: plan.terms,
            nodes: Some(plan.nodes.clone()),
            is_ahead,
            disk_settings: None,
            init: None,
            built: false,
            created_at: Instant::now(),
            commands: Vec::new(),
            waiting: 0,
            used_at: Instant::now(),
            killed_at: None,
            is_stuck: false,
            failure: None,
            spent: Vec::new(),
            pause: None,
            surveys: Surveys::default(),
        };
        let started = self.start_init(id, plan, &mut sandbox);
        self.alarms.set(id, sandbox.deadline().map(|due| due.0));
        self.sandboxes.insert(id, sandbox);
        if let Err(error) = started {
            self.destroy(id, Some(error));
        }
    }

    /// Records each thing in `sandbox` as it is made, so that `destroy` can undo a half-made one.
    fn start_init(&mut self, id: u64, plan: &Plan, sandbox: &mut Sandbox) -> Result<()> {
        if let Privilege::Root(uids) = &mut self.privilege {
            sandbox.host_uid = Some(uids.take()?);
        }
        // Init and its socket begin in the launcher's network. That may be the host's, but not another guest's.
        if self.count > 1 {
            self.network.renew()?;
        }
        let birthplace = match &mut self.cgroups {
            Some(cgroups) => cgroups.prepare_init(&sandbox.cgroup, sandbox.host_uid)?,
            None => None,
        };
        let cgroup_namespace = birthplace.as_ref().map(|place| place.namespace.as_fd());
        // Without root, a new /proc can be mounted only beside an old one, which a template lacks.
        let may_reuse = sandbox.host_uid.is_some() && !is_off(Wall::Mounts);
        let reuse = if may_reuse { self.templates.reuse(&plan.nodes) } else { Reuse::Never };
        let setup = Setup {
            reuse,
            plan,
            host: self.host,
            host_uid: sandbox.host_uid,
            cgroup_namespace,
            is_ahead: sandbox.is_ahead,
        };
        let (mail, init_end) = Channel::pair().doing("make a socket")?;
        let keep: Vec<_> =
            cgroup_namespace.into_iter().chain(reuse.namespace()).chain([init_end.as_fd()]).collect();
        let cgroup = birthplace.as_ref().map(|place| place.cgroup.as_fd());
        let pids = if is_off(Wall::Pids) { CloneFlags::empty() } else { CloneFlags::CLONE_NEWPID };
        let pid = process::spawn(pids, cgroup, &keep, || init::main(&setup, &init_end))
            .map_err(namespaces::refused)?;
        let init = sandbox.init.insert(Init { pid, pidfd: None, mail });
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).doing("watch init")?;
        self.watcher.add(&pidfd, Source::InitExit, id)?;
        init.pidfd = Some(pidfd);
        self.watcher.add(&init.mail, Source::InitMail, id)?;
        self.watcher.add(&sandbox.owner, Source::Sandbox, id)?;
        tell(&init.mail, &ToInit::Network, &[self.network.take()?.as_fd()])?;
        self.cgroups
            .as_ref()
            .map_or(Ok(()), |cgroups| cgroups.prepare_guest(&sandbox.cgroup, plan.terms.memory))
    }

    pub(super) fn hear_sandbox(&mut self, id: u64) {
        let Some(sandbox) = self.sandboxes.get(&id) else { return };
        match sandbox.owner.try_receive() {
            Ok(Some(Received { message: ToSandbox::Open(request), fds })) => {
                if let Ok([owner, job]) = <[OwnedFd; 2]>::try_from(fds)
                    && let Some(owner) = Channel::checked(owner)
                {
                    self.open(id, &request, owner, job);
                }
            }
            Ok(Some(Received { message: ToSandbox::Measure, mut fds })) => {
                let held = self.cgroups.as_ref().and_then(|cgroups| cgroups.memory_held(&sandbox.cgroup));
                reply(fds.pop(), &held);
            }
            Ok(Some(Received { message: ToSandbox::Pause, mut fds })) => {
                fds.pop().and_then(Channel::checked).into_iter().for_each(|owner| self.pause(id, owner));
            }
            Ok(Some(Received { message: ToSandbox::Metered(more), .. })) => self.add_metered(id, more),
            Ok(Some(Received { message: ToSandbox::Claim(terms), mut fds })) => {
                let claimed = self.claim(id, terms);
                reply(fds.pop(), &claimed);
                claimed.unwrap_or_else(|error| self.destroy(id, Some(error)));
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {}
            Ok(None) | Err(_) => self.destroy(id, None),
        }
    }

    pub(super) fn hear_init(&mut self, id: u64) {
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        let Some(init) = sandbox.init() else { return };
        let mut mail = init.try_receive();
        let descriptor = mail.iter_mut().flatten().find_map(|received| received.fds.pop());
        match mail.map(|mail| mail.map(|received| received.message)) {
            // Until it is built no guest has run, so a descriptor is what init says it is.
            Ok(Some(FromInit::Template { stamp })) if !sandbox.built => {
                if let Some((nodes, namespace)) = sandbox.nodes.take().zip(descriptor) {
                    self.templates.keep(&nodes, Template { namespace, stamp });
                }
            }
            Ok(Some(FromInit::Built(Ok(())))) if !sandbox.built => {
                sandbox.disk_settings = descriptor.filter(|_| sandbox.is_ahead);
                self.alarms.ring(id);
                sandbox.built = true;
                sandbox.nodes = None;
                sandbox.used_at = Instant::now();
                let _ = sandbox.owner.send(&Ok::<(), Error>(()), &[]);
                self.restart_clocks(id);
            }
            Ok(Some(FromInit::Built(Err(error)))) if !sandbox.built => self.destroy(id, Some(error)),
            Ok(Some(FromInit::NotStarted { id: command, error })) => self.not_started(id, command, error),
            Ok(Some(FromInit::Exited { id: command, exit, cpu, disk_full })) => {
                self.exited(id, command, exit, cpu, disk_full);
            }
            Ok(Some(FromInit::Paused(pause))) => self.paused(id, pause),
            Ok(Some(FromInit::Surveyed { is_provisional })) => sandbox.surveys.answered(is_provisional),
            Ok(Some(FromInit::OverAllowance { newest })) => self.kill_for_memory(id, newest),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.destroy(id, Some(Error::internal("go on", "the sandbox's init process died"))),
        }
    }

    /// Kills init, upon which the kernel kills everything in its pid namespace.
    pub(super) fn destroy(&mut self, id: u64, failure: Option<Error>) {
        let Some(sandbox) = self.sandboxes.get_mut(&id).filter(|sandbox| sandbox.killed_at.is_none()) else {
            return;
        };
        sandbox.killed_at = Some(Instant::now());
        sandbox.disk_settings = None;
        self.alarms.ring(id);
        if let Some(error) = &failure {
            let _ = sandbox.owner.send(&Err::<(), _>(error), &[]);
        }
        sandbox.failure = failure;
        self.watcher.remove(&sandbox.owner);
        if let Some(init) = &sandbox.init {
            self.watcher.remove(&init.mail);
            // The pid is safe to use: it is a child that has not been reaped.
            let _ = rustix::process::kill_process(init.pid, Signal::KILL);
            if init.pidfd.is_none() {
                // Nothing would report its exit. It has no guest yet, so the wait is short.
                self.bury(id);
            }
        }
        // What cgroup v1 has frozen cannot die.
        self.resume(id);
    }

    /// Reaps an init that has exited. By then no process of the sandbox is left.
    pub(super) fn bury(&mut self, id: u64) {
        // Its last words may explain its death, and the offer of a template may stand before them.
        self.hear_init(id);
        self.hear_init(id);
        self.destroy(id, Some(Error::internal("go on", "the sandbox's init process died")));
        let Some(init) = self.sandboxes.get_mut(&id).and_then(|sandbox| sandbox.init.take()) else { return };
        init.pidfd.iter().for_each(|pidfd| self.watcher.remove(pidfd));
        let _ = rustix::process::waitpid(Some(init.pid), WaitOptions::empty());
        self.end_commands_of(id);
        self.alarms.ring(id);
    }

    /// Ends a sandbox whose time is up, and removes what has finished dying.
    pub(super) fn tend_sandbox(&mut self, id: u64) {
        let due = self.sandboxes.get(&id).and_then(Sandbox::deadline).filter(|due| due.0 <= Instant::now());
        due.into_iter().for_each(|(_, overdue)| self.expire(id, overdue));
        let checks = self.check_pause(id).into_iter().chain(self.check_survey(id));
        let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
        let remove = |name: &str| self.cgroups.as_ref().is_none_or(|cgroups| cgroups.remove(name));
        let overdue = sandbox.killed_at.is_some_and(|at| at.elapsed() > PATIENCE);
        let reaped = sandbox.killed_at.is_some() && sandbox.init.is_none();
        sandbox.spent.retain(|leaf| !remove(leaf));
        if reaped && (sandbox.spent.is_empty() && remove(&sandbox.cgroup) || overdue) {
            self.cgroups.iter_mut().for_each(|cgroups| cgroups.leave_group(&sandbox.cgroup));
            if let (Privilege::Root(uids), Some(uid)) = (&mut self.privilege, sandbox.host_uid) {
                uids.release(uid);
            }
            self.sandboxes.remove(&id);
            return self.alarms.set(id, None);
        }
        let retry =
            (reaped || !sandbox.spent.is_empty() && !sandbox.is_stuck).then(|| Instant::now() + RETRY);
        self.alarms.set(id, sandbox.deadline().map(|due| due.0).into_iter().chain(retry).chain(checks).min());
    }

    fn expire(&mut self, id: u64, overdue: Overdue) {
        let stuck = || {
            Error::internal(
                "go on",
                "the sandbox is stuck in the kernel. Check that its mounted folders answer",
            )
        };
        let expired =
            |key| Error::new(ErrorCode::NotFound, format!("the sandbox has stopped, at its policy's {key}"));
        match overdue {
            Overdue::Build => self.destroy(id, Some(stuck())),
            Overdue::Idle => self.destroy(id, Some(expired("idle_timeout"))),
            Overdue::Lifetime => {
                self.condemn_commands_of(id, KillReason::Lifetime);
                self.destroy(id, Some(expired("lifetime")));
            }
            Overdue::Death => {
                if let Some(sandbox) = self.sandboxes.get_mut(&id) {
                    sandbox.is_stuck = true;
                    sandbox.failure.get_or_insert_with(stuck);
                    sandbox.owner.abandon();
                }
                self.end_commands_of(id);
            }
        }
    }
}
