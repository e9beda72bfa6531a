//! A child of init, from its fork until every layer applies to it. Only then does it read its job.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::SigSet;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::wire::{
    Channel, ClockMode, CommandLimits, CommandSpec, DEFAULT_STACK, FromCommand, Role, limit_queues,
    set_rlimit, setup_error,
};

/// What a command has once it is forked. The two steps are in `src/jail/command.rs`.
pub(crate) struct CommandSetup<'a> {
    pub id: u64,
    pub spec: CommandSpec,
    pub has_cgroups: bool,
    pub job: &'a Channel,
    /// The proxy's listening socket.
    pub proxy: Option<BorrowedFd<'a>>,
    /// Joins the cgroup. Returns the socket to init.
    pub enter: &'a dyn Fn() -> Result<Channel, FromCommand>,
    /// Applies Landlock and seccomp. Returns the filter's listener.
    pub confine: &'a dyn Fn() -> Result<OwnedFd, FromCommand>,
}

impl CommandSetup<'_> {
    /// Returns the exit status, unless it execs.
    pub fn run(&self) -> i32 {
        let report = match self.apply_layers().and_then(|pipes| super::serve(self.spec.role, self.job, pipes))
        {
            Ok(()) => return 0,
            Err(FromCommand::Failed(error)) => FromCommand::Failed(error.shortened()),
            Err(report) => report,
        };
        // Fails only if the supervisor has given up on this command.
        let _ = self.job.send(&report, &[]);
        125
    }

    /// Returns the guest's ends of its pipes.
    fn apply_layers(&self) -> Result<Vec<OwnedFd>, FromCommand> {
        let calls = (self.enter)()?;
        if !self.has_cgroups {
            set_fallback_limits(self.id, &self.spec.limits)
                .map_err(setup_error("set the fallback limits"))?;
        }
        set_limits().map_err(setup_error("set the process limits"))?;
        // A new session has no controlling terminal, and makes a process group that init can signal.
        let session = rustix::process::setsid().map_err(setup_error("start a session"))?;
        let pid = session.as_raw_nonzero().get().cast_unsigned();
        SigSet::empty().thread_set_mask().map_err(setup_error("unblock signals"))?;
        let (pipes, supervisor_ends) = self.make_pipes().map_err(setup_error("make the standard streams"))?;
        let listener = (self.confine)()?;
        // Init keeps it open for as long as a process is under the filter. Meanwhile the kernel refuses them a second
        // one, with which a guest could let its own refused calls continue.
        calls.send(&(), &[listener.as_fd()]).map_err(setup_error("hand over the seccomp listener"))?;
        let fds =
            Vec::from_iter(supervisor_ends.iter().map(AsFd::as_fd).chain(self.proxy).chain([calls.as_fd()]));
        self.job.send(&FromCommand::Confined { pid }, &fds).map_err(setup_error("hand over the streams"))?;
        Ok(pipes)
    }

    /// Returns the guest's ends and the supervisor's. The supervisor gets both ends of stdin, and the read
    /// end of each other pipe.
    ///
    /// They are made here because the kernel counts a pipe's buffers against the user who made it
    /// (`fs.pipe-user-pages-soft`), and shrinks the later pipes of a user who is over that limit.
    fn make_pipes(&self) -> io::Result<(Vec<OwnedFd>, Vec<OwnedFd>)> {
        if self.spec.role != Role::Guest {
            return Ok(Default::default());
        }
        let (stdin, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let (mut supervisor_ends, mut guest_ends) = (vec![writer, stdin.try_clone()?], vec![stdin]);
        for _ in 0..if self.spec.clock_mode == ClockMode::PerCell { 3 } else { 2 } {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            supervisor_ends.push(reader);
            guest_ends.push(writer);
        }
        Ok((guest_ends, supervisor_ends))
    }
}

/// The same limits for every guest, as far as the caller's hard limits allow. There is none on address space or
/// file size: runtimes reserve far more of both than they use, so the cgroup and the tmpfs count what is really used.
fn set_limits() -> io::Result<()> {
    set_rlimit(Resource::RLIMIT_NOFILE, 4096, 65536)?;
    set_rlimit(Resource::RLIMIT_STACK, DEFAULT_STACK, u64::MAX)?;
    for resource in [Resource::RLIMIT_AS, Resource::RLIMIT_DATA, Resource::RLIMIT_FSIZE] {
        set_rlimit(resource, u64::MAX, u64::MAX)?;
    }
    limit_queues()?;
    set_rlimit(Resource::RLIMIT_RTPRIO, 0, 0)?;
    set_rlimit(Resource::RLIMIT_NICE, 0, 0)
}

/// What can be done without cgroups: a count of tasks, and CPU time for each process.
fn set_fallback_limits(command: u64, limits: &CommandLimits) -> io::Result<()> {
    // Init counts too.
    let tasks = u64::from(limits.processes) + 1;
    set_rlimit(Resource::RLIMIT_NPROC, tasks, tasks)?;
    if let Some(time) = limits.cpu_time {
        let seconds = time.as_secs().saturating_add(1);
        set_rlimit(Resource::RLIMIT_CPU, seconds, seconds)?;
    }
    // Linux does not enforce RLIMIT_LOCKS, so it can carry the command's id to every descendant.
    Ok(setrlimit(Resource::RLIMIT_LOCKS, command, command)?)
}
