//! Pid 1 of a sandbox, once it has given up its privilege: it starts, signals, pauses and reaps commands, and answers
//! the system calls that their filters refer to it.
//!
//! It runs with the guest's identity, so the launcher believes it only about its own sandbox.

mod affinity;
mod calls;
mod limit_files;
mod proxy;
mod sigstop;
mod uncharged;

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use calls::Listeners;
use limit_files::LimitView;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use sigstop::{Stopper, numeric_entries};
use uncharged::Scanner;

use crate::Error;
use crate::wire::{
    Channel, CommandSpec, Exit, FromInit, LimitFiles, Plan, ProcessUsage, Received, Role, ToInit,
};

/// Forks a command, given its id, the descriptors of [`ToInit::Start`] and the socket for its seccomp listener.
type Spawn<'a> = &'a dyn Fn(u64, CommandSpec, Vec<OwnedFd>, &Channel) -> io::Result<Pid>;
/// kill(2), with any signal number.
type Kill = fn(i32, i32) -> nix::Result<()>;
/// wait4(2), with the child's usage.
type Reap = fn() -> Option<(Pid, ExitStatus, ProcessUsage)>;

/// The system calls that no library makes safely.
#[derive(Clone, Copy)]
pub(crate) struct RawCalls {
    pub kill: Kill,
    pub reap: Reap,
    /// These three are seccomp_unotify(2)'s.
    pub receive: fn(BorrowedFd<'_>) -> nix::Result<libc::seccomp_notif>,
    pub respond: fn(BorrowedFd<'_>, libc::seccomp_notif_resp) -> nix::Result<()>,
    pub wake_in_sync: fn(BorrowedFd<'_>) -> nix::Result<()>,
}

/// What init has once the sandbox is built.
pub(crate) struct InitSetup<'a> {
    pub launcher: &'a Channel,
    pub plan: &'a Plan,
    /// The sandbox's writable filesystem.
    pub disk: OwnedFd,
    pub files: LimitFiles,
    pub has_cgroups: bool,
    pub spawn: Spawn<'a>,
    pub raw: RawCalls,
}

impl InitSetup<'_> {
    /// The proxy's listening socket, if the plan has a proxy.
    pub fn listen_for_proxy(plan: &Plan) -> io::Result<Option<OwnedFd>> {
        plan.has_proxy().then(proxy::listen).transpose()
    }

    /// Serves the launcher until its socket closes.
    pub fn serve(self) -> io::Result<()> {
        let Self { launcher, plan, disk, files, has_cgroups, spawn, raw } = self;
        // Every path in this module is relative to it, since the guest of an image can take away the right to enter `/`.
        rustix::process::chdir("/proc")?;
        // The kernel drops a signal from inside the namespace unless pid 1 handles or blocks it. So SIGCHLD
        // is the only one that a guest can send to init.
        let mask = SigSet::from(Signal::SIGCHLD);
        mask.thread_set_mask()?;
        let mut init = Init {
            launcher,
            has_cgroups,
            spawn,
            kill: raw.kill,
            reap: raw.reap,
            sigchld: SignalFd::with_flags(&mask, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            commands: HashMap::new(),
            stopper: Stopper::default(),
            pause: None,
            scanner: Scanner::new(launcher, &disk, files.meminfo, plan)?,
            view: LimitView::new(files.shown, files.cpuinfo, has_cgroups),
            listeners: Listeners::new(plan, &disk, raw),
            disk: &disk,
            is_stateless: plan.is_stateless,
            free_at_start: None,
        };
        init.serve()
    }
}

struct Init<'a> {
    launcher: &'a Channel,
    disk: &'a OwnedFd,
    is_stateless: bool,
    /// In a stateless sandbox, the disk's free blocks when the running guest command started.
    free_at_start: Option<u64>,
    has_cgroups: bool,
    spawn: Spawn<'a>,
    kill: Kill,
    reap: Reap,
    sigchld: SignalFd,
    /// The main process of each running command.
    commands: HashMap<Pid, (u64, Role)>,
    stopper: Stopper,
    pause: Option<StopRequest>,
    scanner: Scanner,
    view: LimitView,
    listeners: Listeners<'a>,
}

/// The launcher's request to stop the guest.
struct StopRequest {
    id: u64,
    since: Instant,
    is_complete: bool,
}

impl Init<'_> {
    fn serve(&mut self) -> io::Result<()> {
        loop {
            let found = self.scanner.advance()?;
            self.report_over_allowance(found)?;
            let throttled = self.listeners.delay();
            let timeouts =
                [self.advance_pause()?, self.scanner.timeout(), throttled, self.view.affinity.advance()];
            let timeout = timeouts.into_iter().flatten().min();
            let timeout = timeout.and_then(|time| Timespec::try_from(time).ok());
            let mut fds =
                vec![PollFd::new(self.launcher, PollFlags::IN), PollFd::new(&self.sigchld, PollFlags::IN)];
            fds.extend(self.listeners.poll_fds(throttled.is_some()));
            rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            let events = Vec::from_iter(fds.iter().map(PollFd::revents));
            let (has_message, has_exits) = (!events[0].is_empty(), !events[1].is_empty());
            self.listeners.serve(&events[2..], &mut self.scanner, &self.view)?;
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
                        let commands =
                            Vec::from_iter(self.commands.keys().map(|pid| pid.as_raw_nonzero().get()));
                        let found = self.scanner.scan(scan, &commands)?;
                        self.report_over_allowance(found)?;
                        let is_provisional = self.scanner.is_provisional();
                        self.launcher.send(&FromInit::ScanDone { is_provisional }, &[])?;
                    }
                    ToInit::Narrow { id, limits } => {
                        self.listeners.narrow(id, limits);
                        self.view.show(&limits)?;
                        // The supervisor may have given up.
                        fds.into_iter().for_each(|fd| _ = Channel::from(fd).send(&Ok::<(), Error>(()), &[]));
                    }
                    ToInit::ReserveCpu(is_reserved) => self.view.affinity.reserve(is_reserved),
                    ToInit::Signal { id, signal } => self.signal(id, signal),
                    ToInit::Pause(id) => {
                        self.pause =
                            id.map(|id| StopRequest { id, since: Instant::now(), is_complete: false });
                    }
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
        let workers = self.commands.iter().filter(|(_, (_, role))| *role != Role::Guest);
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

    fn start(&mut self, id: u64, spec: CommandSpec, is_alone: bool, fds: Vec<OwnedFd>) -> io::Result<()> {
        let role = spec.role;
        if role == Role::Guest && is_alone {
            self.scanner.reset()?;
            self.listeners.reset();
        }
        if role == Role::Guest {
            self.view.show(&spec.limits)?;
            self.free_at_start = self.is_stateless.then(|| free_blocks(self.disk)).transpose()?;
        }
        match Channel::pair().and_then(|(ours, theirs)| Ok(((self.spawn)(id, spec, fds, &theirs)?, ours))) {
            Ok((pid, channel)) => {
                self.listeners.add(id, spec, channel);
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
            let _ = (self.kill)(-pid, signal).or_else(|_| (self.kill)(pid, signal));
        }
    }

    /// A guest can keep orphans exiting for ever, so this reaps a bounded number and lets `serve` read the
    /// launcher's messages.
    fn reap(&mut self) -> io::Result<()> {
        for _ in 0..256 {
            let Some((pid, status, usage)) = (self.reap)() else { return Ok(()) };
            let byte = |number: i32| u8::try_from(number).ok();
            let exit = status.code().and_then(byte).map(Exit::Code);
            let Some(exit) = exit.or(status.signal().and_then(byte).map(Exit::Signal)) else {
                // The child has only stopped. A guest that sends SIGSTOP to a worker or the proxy would make
                // its caller hang, so that process is killed.
                if let Some(&(id, Role::Worker | Role::Proxy)) = self.commands.get(&pid) {
                    self.signal(id, libc::SIGKILL);
                }
                continue;
            };
            if let Some((id, role)) = self.commands.remove(&pid) {
                if !self.has_cgroups {
                    self.kill_leftover_processes()?;
                }
                // A stateless sandbox allows a command no block. It can get one by mapping and reading a file's hole.
                // The worker that wrote the program's files can be reaped after the command has started.
                let has_grown = match self.free_at_start.take_if(|_| role == Role::Guest) {
                    Some(before) => free_blocks(self.disk)? != before,
                    None => false,
                };
                let disk_full = has_grown || is_full(self.disk)?;
                self.launcher.send(&FromInit::Exited { id, exit, usage, disk_full }, &[])?;
            }
        }
        // SIGCHLD does not queue, so raise it again for the children that are left.
        Ok((self.kill)(rustix::process::getpid().as_raw_nonzero().get(), libc::SIGCHLD)?)
    }

    /// Without cgroups: kills every process whose `RLIMIT_LOCKS` mark is not that of a running command.
    fn kill_leftover_processes(&self) -> io::Result<()> {
        // Everything below relies on seeing only this sandbox's processes.
        if !rustix::process::getpid().is_init() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        if self.commands.values().all(|(_, role)| *role == Role::Proxy) {
            // One step for the whole namespace, which no fork can slip past. The next connection starts another proxy.
            let _ = (self.kill)(-1, libc::SIGKILL);
            return Ok(());
        }
        let mut killed = std::collections::HashSet::new();
        // Bounded: what outruns this dies with the sandbox's last command.
        for _ in 0..100 {
            let known = killed.len();
            for pid in numeric_entries(".".as_ref())?.map(Pid::from_raw) {
                let Some(pid) = pid.filter(|pid| !pid.is_init() && !self.commands.contains_key(pid)) else {
                    continue;
                };
                let mark = command_of(pid);
                if !self.commands.values().any(|(id, _)| Some(*id) == mark) && killed.insert(pid) {
                    let _ = (self.kill)(pid.as_raw_nonzero().get(), libc::SIGKILL);
                }
            }
            if killed.len() == known {
                break;
            }
        }
        Ok(())
    }
}

fn free_blocks(disk: &OwnedFd) -> io::Result<u64> {
    Ok(rustix::fs::fstatvfs(disk)?.f_bfree)
}

fn is_full(disk: &OwnedFd) -> io::Result<bool> {
    let space = rustix::fs::fstatfs(disk)?;
    // ext4 refuses a write before its last blocks are gone.
    let is_ext4 = i128::from(space.f_type) == i128::from(libc::EXT4_SUPER_MAGIC);
    let spare = if is_ext4 { (space.f_blocks / 16).min(512) } else { 0 };
    // A copy-up can fail with an inode left, since tmpfs counts its extended attributes against the inodes too.
    Ok(space.f_bavail <= spare || space.f_ffree <= 1)
}

/// The command whose id a process carries in its `RLIMIT_LOCKS`. A process can only lower its mark.
fn command_of(pid: Pid) -> Option<u64> {
    let limits = std::fs::read_to_string(format!("{}/limits", pid.as_raw_nonzero())).ok()?;
    limits
        .lines()
        .find_map(|line| line.strip_prefix("Max file locks"))?
        .split_whitespace()
        .nth(1)?
        .parse()
        .ok()
}
