//! Pid 1 of a sandbox. It builds the sandbox, gives up its privilege, then starts and reaps commands.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::process::{Pid, WaitOptions};

use super::command::CommandProcess;
use super::landlock::LandlockRules;
use super::root::{self, TemplateMode};
use super::sigstop::{Stopper, numeric_entries};
use super::uncharged::{self, Scanner};
use super::{identity, mounts, namespaces, process, proxy, rlimits};
use crate::error::Context;
use crate::wire::{Channel, CommandSpec, Exit, FromInit, HostLayers, Plan, Received, Role, ToInit};
use crate::{CgroupVersion, Error, Result};

/// What the launcher settled before it cloned init.
pub(super) struct InitConfig<'a> {
    pub plan: &'a Plan,
    pub host: HostLayers,
    /// The sandbox's own uid on the host. There is none without root.
    pub host_uid: Option<u32>,
    pub cgroup_namespace: Option<BorrowedFd<'a>>,
    pub is_prewarmed: bool,
    pub template_mode: TemplateMode<'a>,
}

/// Applies every layer that the whole sandbox shares. Returns its writable tmpfs and, if it is prewarmed, the
/// `fspick(2)` context with which the launcher can shrink that.
///
/// The order matters. The mounts, namespaces and network sysctls need the launcher's privilege, so they come
/// before `become_guest`. Landlock comes last, because it forbids mounting and needs `no_new_privs`.
pub(super) fn build(config: &InitConfig<'_>, launcher: &Channel) -> Result<(OwnedFd, Option<OwnedFd>)> {
    let mut rules = LandlockRules::new(config.host.landlock_abi)?;
    rlimits::set_oom_score_adj()?;
    namespaces::enter_cgroup_namespace(config.cgroup_namespace)?;
    let tmpfs = root::enter(config.plan, config.host_uid, (config.template_mode, launcher), &mut rules)?;
    let tmpfs_context = config
        .is_prewarmed
        .then(|| mounts::open_fs_context(&tmpfs))
        .transpose()
        .doing("open the disk's settings")?;
    namespaces::unshare_ipc_and_uts()?;
    rules.grant_message_queues()?;
    namespaces::enter_network(launcher)?;
    if config.host.cgroup.is_some() {
        uncharged::limit_network()?;
    }
    // The user namespace is made last, so that it owns none of the others: a capability in it gives no power
    // over the mounts or the network.
    identity::become_guest(config.host_uid)?;
    if config.host_uid.is_none() {
        rlimits::limit_inotify()?;
    }
    identity::drop_capabilities()?;
    rules.enforce()?;
    Ok((tmpfs, tmpfs_context))
}

pub(super) fn main(config: &InitConfig<'_>, launcher: &Channel) -> i32 {
    let (mut init, tmpfs_context) = match Init::new(config, launcher) {
        Ok(built) => built,
        Err(error) => {
            let _ = launcher.send(&FromInit::Built(Err(error.shortened())), &[]);
            return 1;
        }
    };
    let sent = launcher.send(&FromInit::Built(Ok(())), tmpfs_context.as_ref().map(AsFd::as_fd).as_slice());
    drop(tmpfs_context);
    // If the launcher died before the death signal was set, that send is what notices.
    i32::from(sent.and_then(|()| init.serve()).is_err())
}

struct Init<'a> {
    config: &'a InitConfig<'a>,
    launcher: &'a Channel,
    tmpfs: OwnedFd,
    proxy: Option<OwnedFd>,
    sigchld: SignalFd,
    /// The main process of each running command.
    commands: HashMap<Pid, (u64, Role)>,
    stopper: Stopper,
    pause: Option<StopRequest>,
    scanner: Scanner,
}

/// The launcher's request to stop the guest.
struct StopRequest {
    id: u64,
    since: Instant,
    is_complete: bool,
}

impl<'a> Init<'a> {
    fn new(config: &'a InitConfig<'a>, launcher: &'a Channel) -> Result<(Self, Option<OwnedFd>)> {
        prctl::set_pdeathsig(Signal::SIGKILL).doing("tie init to the launcher")?;
        rustix::process::setsid().doing("start a session")?;
        rustix::process::umask(Mode::empty());
        let (tmpfs, tmpfs_context) = build(config, launcher)?;
        let proxy = config.plan.has_proxy.then(proxy::listen).transpose().doing("listen for the proxy")?;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        // A namespace descriptor is a way out through setns(2), and the template's would keep its mounts
        // alive for as long as the sandbox.
        [config.cgroup_namespace, config.template_mode.namespace()]
            .into_iter()
            .flatten()
            .for_each(process::close_inherited);
        // The kernel clears the parent-death signal when the uid changes.
        prctl::set_pdeathsig(Signal::SIGKILL).doing("tie init to the launcher")?;
        // The kernel drops a signal from inside the namespace unless pid 1 handles or blocks it. So SIGCHLD
        // is the only one that a guest can send to init.
        let mask = SigSet::from(Signal::SIGCHLD);
        mask.thread_set_mask().doing("block SIGCHLD")?;
        let sigchld = SignalFd::with_flags(&mask, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
            .doing("watch for exits")?;
        let scanner = Scanner::new(launcher).doing("find the size of socket buffers")?;
        let (commands, stopper) = Default::default();
        Ok((
            Self { config, launcher, tmpfs, proxy, sigchld, commands, stopper, pause: None, scanner },
            tmpfs_context,
        ))
    }

    fn serve(&mut self) -> io::Result<()> {
        loop {
            let found = self.scanner.advance()?;
            self.report_over_allowance(found)?;
            let timeout = self.advance_pause()?.into_iter().chain(self.scanner.timeout()).min();
            let timeout = timeout.and_then(|time| Timespec::try_from(time).ok());
            let mut fds =
                [PollFd::new(self.launcher, PollFlags::IN), PollFd::new(&self.sigchld, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            let [has_message, has_exits] = fds.map(|fd| !fd.revents().is_empty());
            if has_exits {
                // kill(2) and sigqueue(3) give a code of 0 or less, and only the kernel a positive one.
                let is_from_guest = self.sigchld.read_signal()?.is_some_and(|signal| signal.ssi_code <= 0);
                self.reap()?;
                if is_from_guest && !has_message {
                    // Init's CPU time is charged to no guest, so a flood of SIGCHLD is throttled.
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
            if has_message {
                let Some(Received { message, fds }) = self.launcher.receive()? else { return Ok(()) };
                match message {
                    ToInit::Start { id, spec, is_alone } => self.start(id, spec, is_alone, fds)?,
                    ToInit::ScanMemory(scan) => {
                        let found = self.scanner.scan(scan)?;
                        self.report_over_allowance(found)?;
                        let is_provisional = self.scanner.is_provisional();
                        self.launcher.send(&FromInit::ScanDone { is_provisional }, &[])?;
                    }
                    ToInit::Signal { id, signal } => self.signal(id, signal),
                    ToInit::Pause(id) => {
                        self.pause =
                            id.map(|id| StopRequest { id, since: Instant::now(), is_complete: false });
                    }
                    ToInit::Network => return Err(io::ErrorKind::InvalidData.into()),
                }
            }
        }
    }

    fn report_over_allowance(&self, over_allowance: Option<u64>) -> io::Result<()> {
        over_allowance
            .map_or(Ok(()), |last_command| self.launcher.send(&FromInit::OverAllowance { last_command }, &[]))
    }

    /// Keeps the guest stopped while the launcher or a memory scan needs that. Returns how soon to call it
    /// again.
    fn advance_pause(&mut self) -> io::Result<Option<Duration>> {
        let pause = self.pause.as_mut();
        if pause.is_none() && !self.scanner.needs_guest_stopped() {
            self.stopper.resume();
            return Ok(None);
        }
        if pause.as_ref().is_some_and(|pause| pause.is_complete) {
            return Ok(None);
        }
        let workers = self.commands.iter().filter(|(_, (_, role))| *role == Role::Worker);
        let is_stopped =
            self.stopper.advance(&Vec::from_iter(workers.map(|(pid, _)| pid.as_raw_nonzero().get())))?;
        match pause {
            Some(pause) if is_stopped => {
                pause.is_complete = true;
                self.launcher.send(&FromInit::Paused(pause.id), &[]).map(|()| None)
            }
            _ if is_stopped => Ok(None),
            pause => {
                let waited = pause.map_or(Duration::ZERO, |pause| pause.since.elapsed());
                Ok(Some((waited / 8).clamp(Duration::from_micros(200), Duration::from_millis(20))))
            }
        }
    }

    fn start(&mut self, id: u64, spec: CommandSpec, is_alone: bool, mut fds: Vec<OwnedFd>) -> io::Result<()> {
        let CommandSpec { role, limits, clock_mode, .. } = spec;
        if role == Role::Guest && is_alone {
            self.scanner.reset()?;
        }
        let cgroup = fds.split_off(1.min(fds.len()));
        let job = Channel::from(fds.pop().ok_or(io::ErrorKind::InvalidData)?);
        let (leaf, tasks_files) = match self.config.host.cgroup {
            Some(CgroupVersion::V2) => {
                (Some(cgroup.first().ok_or(io::ErrorKind::InvalidData)?.as_fd()), &[][..])
            }
            _ => (None, &cgroup[..]),
        };
        let proxy = self.proxy.as_ref().filter(|_| role == Role::Guest).map(AsFd::as_fd);
        let keep: Vec<_> = tasks_files.iter().map(AsFd::as_fd).chain([job.as_fd()]).chain(proxy).collect();
        let command = CommandProcess {
            id,
            role,
            limits,
            clock_mode,
            config: self.config,
            tasks_files,
            job: &job,
            proxy,
        };
        match process::spawn(CloneFlags::empty(), leaf, &keep, || command.main()) {
            Ok(pid) => {
                self.commands.insert(pid, (id, role));
                Ok(())
            }
            Err(cause) => {
                let error = Error::internal("start a process in the sandbox", cause);
                self.launcher.send(&FromInit::NotStarted { id, error }, &[])
            }
        }
    }

    /// Signals the command's process group, as a terminal would.
    fn signal(&self, id: u64, signal: i32) {
        if let Some(pid) = self.commands.iter().find(|(_, command)| command.0 == id).map(|(pid, _)| pid) {
            let pid = pid.as_raw_nonzero().get();
            // A command that has only just been forked has no group yet.
            let _ = process::kill(-pid, signal).or_else(|_| process::kill(pid, signal));
        }
    }

    /// A guest can keep orphans exiting for ever, so this reaps a bounded number and lets `serve` read the
    /// launcher's messages.
    fn reap(&mut self) -> io::Result<()> {
        for _ in 0..256 {
            let before = children_cpu()?;
            let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)
            else {
                return Ok(());
            };
            let byte = |number: i32| u8::try_from(number).ok();
            let exit = status.exit_status().and_then(byte).map(Exit::Code);
            let Some(exit) = exit.or(status.terminating_signal().and_then(byte).map(Exit::Signal)) else {
                // The child has only stopped. A guest that sends SIGSTOP to a worker would make the file call
                // hang, so the worker is killed.
                if let Some(&(id, Role::Worker)) = self.commands.get(&pid) {
                    self.signal(id, libc::SIGKILL);
                }
                continue;
            };
            if let Some((id, _)) = self.commands.remove(&pid) {
                let cpu = children_cpu()?.saturating_sub(before);
                if self.config.host.cgroup.is_none() {
                    self.kill_leftover_processes()?;
                }
                let space = rustix::fs::fstatvfs(&self.tmpfs)?;
                let disk_full = space.f_bavail == 0 || space.f_favail == 0;
                self.launcher.send(&FromInit::Exited { id, exit, cpu, disk_full }, &[])?;
            }
        }
        // SIGCHLD does not queue, so raise it again for the children that are left.
        Ok(process::kill(rustix::process::getpid().as_raw_nonzero().get(), libc::SIGCHLD)?)
    }

    /// Without cgroups: kills every process whose `RLIMIT_LOCKS` mark is not that of a running command.
    fn kill_leftover_processes(&self) -> io::Result<()> {
        // Everything below relies on seeing only this sandbox's processes.
        if !rustix::process::getpid().is_init() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        if self.commands.is_empty() {
            // One step for the whole namespace, which no fork can slip past.
            let _ = process::kill(-1, libc::SIGKILL);
            return Ok(());
        }
        let mut killed = std::collections::HashSet::new();
        // Bounded: what outruns this dies with the sandbox's last command.
        for _ in 0..100 {
            let known = killed.len();
            for pid in numeric_entries("/proc".as_ref())?.map(Pid::from_raw) {
                let Some(pid) = pid.filter(|pid| !pid.is_init() && !self.commands.contains_key(pid)) else {
                    continue;
                };
                let mark = rlimits::command_of(pid);
                if !self.commands.values().any(|(id, _)| Some(*id) == mark) && killed.insert(pid) {
                    let _ = process::kill(pid.as_raw_nonzero().get(), libc::SIGKILL);
                }
            }
            if killed.len() == known {
                break;
            }
        }
        Ok(())
    }
}

fn children_cpu() -> io::Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok(Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds().unsigned_abs()))
}
