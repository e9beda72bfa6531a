//! The one privileged process: an event loop over the supervisor, the inits and the clocks.
//!
//! One thread enforces every sandbox's deadlines, so it must never wait for a guest or a peer. Its sends
//! never block, and what cannot be done at once is tried again from a timer.

mod allowlist;
mod cells;
mod command_state;
mod commands;
mod faults;
mod hogs;
mod pause;
mod prewarm;
mod sandbox_state;
mod sandboxes;
mod scans;
mod templates;
mod timers;

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::{Duration, Instant};

use allowlist::PlanAllowlist;
use commands::CommandRecord;
use faults::FaultLog;
use nix::sys::signal::{SigSet, Signal};
use rustix::event::{Timespec, epoll};
use sandboxes::SandboxRecord;
use templates::TemplateCache;
use timers::Timers;

use super::cgroup::Cgroups;
use super::identity::Privilege;
use super::namespaces::SpareNetwork;
use super::{executable, landlock, process, rlimits};
use crate::error::Context;
use crate::error::diagnosis::threaded_launcher_error;
use crate::wire::{Channel, HostLayers, LauncherOptions, Received, ToLauncher, VERSION};
use crate::{Error, Layer, Result};

/// How soon to look again at something that is dying.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// How long a killed process may linger before it counts as stuck in the kernel.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// What a ready descriptor belongs to. Its epoll token is an id and one of these.
#[derive(Clone, Copy)]
enum EventSource {
    Supervisor,
    Sandbox,
    InitMessage,
    InitExit,
    Command,
    Pause,
}

const EVENT_SOURCES: [EventSource; 6] = [
    EventSource::Supervisor,
    EventSource::Sandbox,
    EventSource::InitMessage,
    EventSource::InitExit,
    EventSource::Command,
    EventSource::Pause,
];

struct Epoll(OwnedFd);

impl Epoll {
    fn add(&self, fd: impl AsFd, source: EventSource, id: u64) -> Result<()> {
        let token = epoll::EventData::new_u64(id * EVENT_SOURCES.len() as u64 + source as u64);
        epoll::add(&self.0, fd, token, epoll::EventFlags::IN).doing("watch a socket")
    }

    /// Closing is not enough: epoll keeps a descriptor until every copy is closed, and a new init holds
    /// copies for a moment.
    fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }
}

struct Launcher {
    host: HostLayers,
    privilege: Privilege,
    allowlist: PlanAllowlist,
    cgroups: Option<Cgroups>,
    epoll: Epoll,
    faults: FaultLog,
    sandboxes: HashMap<u64, SandboxRecord>,
    commands: HashMap<u64, CommandRecord>,
    /// The CPU time of each metered group's finished commands.
    cpu_of_groups: HashMap<u64, Duration>,
    hogs: hogs::Hogs,
    timers: Timers,
    templates: TemplateCache,
    network: SpareNetwork,
    last_id: u64,
}

pub(super) fn main(stdin: Channel, wipe: impl FnOnce()) -> i32 {
    let closed = process::close_all_but(&[]).applying(
        Layer::Identity,
        "close the caller's descriptors",
        "use Linux 5.19 or later, outside any container that refuses close_range",
    );
    if is_single_threaded().unwrap_or(false) {
        executable::make_read_only();
    }
    wipe();
    let Ok(supervisor) = detach_from_caller(stdin).map(Rc::new) else { return 1 };
    executable::reap_mount_holder();
    if supervisor.send(&VERSION, &[]).is_err() {
        return 1;
    }
    let Ok(Some(Received { message: options, .. })) = supervisor.receive() else { return 1 };
    let launcher = closed.and_then(|()| Launcher::new(options, FaultLog::new(supervisor.clone())));
    let answer = launcher.as_ref().map(|launcher| launcher.host).map_err(Error::clone);
    match (supervisor.send(&answer, &[]), launcher) {
        (Ok(()), Ok(launcher)) => launcher.run(&supervisor),
        _ => 1,
    }
}

/// Sheds what else came from the caller, and returns the supervisor's socket on a descriptor of its own.
fn detach_from_caller(stdin: Channel) -> io::Result<Channel> {
    let supervisor = rustix::io::fcntl_dupfd_cloexec(&stdin, 3)?;
    // Every init inherits the standard three, so none may be the socket. Stdout is /dev/null.
    rustix::stdio::dup2_stdin(rustix::stdio::stdout())?;
    rustix::stdio::dup2_stderr(rustix::stdio::stdout())?;
    std::mem::forget(stdin);
    // A signal meant for the caller's group or terminal must not kill the one who cleans up.
    let _ = rustix::process::setsid();
    process::reset_signals()?;
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGPIPE])
        .thread_set_mask()?;
    std::env::set_current_dir("/")?;
    nix::sys::prctl::set_name(c"stockade")?;
    Ok(supervisor.into())
}

fn is_single_threaded() -> io::Result<bool> {
    // The folder has two links and one more for each thread.
    Ok(std::fs::metadata("/proc/self/task")?.nlink() == 3)
}

impl Launcher {
    fn new(options: LauncherOptions, faults: FaultLog) -> Result<Self> {
        if !is_single_threaded().doing("read /proc")? {
            return Err(threaded_launcher_error());
        }
        #[cfg(stockade_layer_test)]
        super::layer_switch::load()?;
        rlimits::raise_nofile_limit()?;
        rlimits::disable_core_dumps()?;
        rlimits::reset_priority().doing("give up the caller's priority")?;
        let cgroups = options.cgroup.then(|| Cgroups::open(&options)).transpose()?;
        let landlock_abi = options.landlock.then(landlock::probe_abi).transpose()?;
        let was_guest_writable = executable::is_guest_writable();
        let privilege = Privilege::acquire(&options)?;
        executable::check(was_guest_writable)?;
        Ok(Self {
            host: HostLayers {
                landlock_abi,
                cgroup: cgroups.as_ref().map(Cgroups::version),
                has_root: matches!(privilege, Privilege::Root(_)),
                has_moved_supervisor: cgroups.as_ref().is_some_and(Cgroups::has_moved_supervisor),
            },
            privilege,
            allowlist: PlanAllowlist::default(),
            network: SpareNetwork::new(),
            cgroups,
            epoll: Epoll(epoll::create(epoll::CreateFlags::CLOEXEC).doing("make an epoll")?),
            faults,
            sandboxes: HashMap::new(),
            commands: HashMap::new(),
            cpu_of_groups: HashMap::new(),
            hogs: Default::default(),
            timers: Timers::default(),
            templates: TemplateCache::default(),
            last_id: 0,
        })
    }

    /// Returns the exit status. Whatever ends the launcher, its inits die with it by `PR_SET_PDEATHSIG`.
    fn run(mut self, supervisor: &Channel) -> i32 {
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(supervisor))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Error::internal("handle an event", text.unwrap_or("it panicked")))
        });
        if let Err(error) = &served {
            self.faults.start_window();
            self.faults.report(format_args!("the launcher is exiting, and its sandboxes with it: {error}"));
            // On cgroup v1 a paused guest would outlive its init.
            self.kill_all_sandboxes();
        }
        self.faults.check(self.cgroups.map_or(Ok(()), Cgroups::close), "restore the parent cgroup");
        i32::from(served.is_err())
    }

    /// Runs until the supervisor's socket has closed and every sandbox is gone.
    fn serve(&mut self, supervisor: &Channel) -> Result<()> {
        self.epoll.add(supervisor, EventSource::Supervisor, 0)?;
        let mut events = [MaybeUninit::uninit(); 64];
        let mut supervised = true;
        loop {
            let removed = self.cgroups.as_mut().map_or(Ok(()), Cgroups::remove_stale);
            self.faults.check(removed, "remove the cgroups that an earlier launcher left");
            let next_removal = self.cgroups.as_ref().and_then(Cgroups::next_stale_removal);
            let (of_hogs, mut due): (Vec<_>, Vec<_>) =
                self.timers.take_due().into_iter().partition(|id| self.is_hogs(*id));
            // One of a hog's in each turn, so that no event waits for many kills.
            due.extend(of_hogs.first());
            of_hogs.iter().skip(1).for_each(|id| self.timers.set_now(*id));
            // Commands first, so that results go out before their cgroups are removed. Commands and sandboxes
            // share one id space, so each id matches in only one of the two passes.
            due.iter().for_each(|id| self.check_command(*id));
            due.iter().for_each(|id| self.check_sandbox(*id));
            if !supervised && self.sandboxes.values().all(|sandbox| sandbox.state.is_stuck()) {
                break;
            }
            let next_network = self.network.due().filter(|_| supervised);
            let times = [self.timers.next(), next_removal, self.templates.expire(), self.check_hogs()];
            let wake = times.into_iter().chain([next_network]).flatten().min();
            let timeout =
                wake.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
            let ready = match epoll::wait(&self.epoll.0, &mut events, timeout.as_ref()) {
                Err(rustix::io::Errno::INTR) => continue,
                other => other.doing("wait for events")?.0,
            };
            if ready.is_empty() && next_network.is_some_and(|due| due <= Instant::now()) {
                self.network.prepare();
            }
            let kinds = EVENT_SOURCES.len() as u64;
            ready.sort_by_key(|event| self.is_hogs(event.data.u64() / kinds));
            for token in ready.iter().map(|event| event.data.u64()) {
                let (id, kind) = (token / kinds, token % kinds);
                match EVENT_SOURCES.into_iter().find(|source| *source as u64 == kind) {
                    Some(EventSource::Supervisor) => supervised = self.handle_supervisor_message(supervisor),
                    Some(EventSource::Sandbox) => self.handle_sandbox_message(id),
                    Some(EventSource::InitMessage) => self.handle_init_message(id),
                    Some(EventSource::InitExit) => self.reap_init(id),
                    Some(EventSource::Command) => _ = self.handle_command_message(id),
                    Some(EventSource::Pause) => self.handle_pause_event(id),
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// Returns false once the supervisor is gone, however it went.
    fn handle_supervisor_message(&mut self, supervisor: &Channel) -> bool {
        match supervisor.receive() {
            Ok(Some(Received { message, mut fds })) => {
                match (message, fds.pop().and_then(Channel::from_untrusted)) {
                    (ToLauncher::Create { plan, group, is_metered, is_prewarmed }, Some(socket)) => {
                        self.create_sandbox(&plan, (group, is_metered), is_prewarmed, socket)
                    }
                    (ToLauncher::MeasureCpu { group }, Some(socket)) => {
                        _ = socket.send(&self.cpu_of_group(group), &[])
                    }
                    (ToLauncher::Create { .. } | ToLauncher::MeasureCpu { .. }, None) => {}
                    (ToLauncher::Allow(plan), _) => self.allowlist.add(plan),
                    (ToLauncher::Seal { packages }, _) => self.allowlist.seal(packages),
                }
                true
            }
            // No descriptor was free for the request's socket (MSG_CTRUNC). The kernel closed it, which its
            // sender sees.
            Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                self.faults.report(format_args!("dropped a request for a sandbox: {cause}"));
                true
            }
            end @ (Ok(None) | Err(_)) => {
                self.faults.check(end, "read from the supervisor, so all sandboxes are killed");
                self.epoll.remove(supervisor);
                self.kill_all_sandboxes();
                false
            }
        }
    }

    fn kill_all_sandboxes(&mut self) {
        Vec::from_iter(self.sandboxes.keys().copied()).into_iter().for_each(|id| self.kill_sandbox(id, None));
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

/// Answers on the socket that came with a request, if one did.
fn reply(socket: Option<OwnedFd>, answer: &impl serde::Serialize) {
    let _ = socket.and_then(Channel::from_untrusted).map(|socket| socket.send(answer, &[]));
}
