//! A child of init, from its fork until every layer applies to it. The worker takes over from there.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;

use super::init::InitConfig;
use super::{identity, landlock, process, rlimits, seccomp};
use crate::wire::{Channel, ClockMode, CommandLimits, CommandSpec, FromCommand, Role, setup_error};
use crate::{CgroupVersion, Error, Layer};

/// Forks a command from init. `fds` are its job socket, then the descriptors that lead into its cgroup. It sends
/// its seccomp listener to init on `calls`, and then gives that socket to the supervisor.
pub(super) fn spawn(
    config: &InitConfig<'_>,
    proxy: Option<BorrowedFd<'_>>,
    id: u64,
    spec: CommandSpec,
    mut fds: Vec<OwnedFd>,
    calls: &Channel,
) -> io::Result<Pid> {
    let CommandSpec { role, limits, clock_mode, .. } = spec;
    let cgroup = fds.split_off(1.min(fds.len()));
    let job = Channel::from(fds.pop().ok_or(io::ErrorKind::InvalidData)?);
    let (leaf, tasks_files) = match config.host.cgroup {
        Some(CgroupVersion::V2) => (Some(cgroup.first().ok_or(io::ErrorKind::InvalidData)?.as_fd()), &[][..]),
        _ => (None, &cgroup[..]),
    };
    let proxy = proxy.filter(|_| role == Role::Guest);
    let keep: Vec<_> =
        tasks_files.iter().map(AsFd::as_fd).chain([job.as_fd(), calls.as_fd()]).chain(proxy).collect();
    let command =
        CommandProcess { id, role, limits, clock_mode, config, tasks_files, job: &job, calls, proxy };
    process::spawn(CloneFlags::empty(), leaf, &keep, || command.main())
}

struct CommandProcess<'a> {
    id: u64,
    role: Role,
    limits: CommandLimits,
    clock_mode: ClockMode,
    config: &'a InitConfig<'a>,
    /// On cgroup v1, the command's `tasks` file in each hierarchy. On v2 it was born in its cgroup.
    tasks_files: &'a [OwnedFd],
    job: &'a Channel,
    calls: &'a Channel,
    proxy: Option<BorrowedFd<'a>>,
}

impl CommandProcess<'_> {
    fn main(&self) -> i32 {
        let outcome = self.confine().and_then(|pipes| crate::worker::serve(self.role, self.job, pipes));
        let report = match outcome {
            Ok(()) => return 0,
            Err(FromCommand::Failed(error)) => FromCommand::Failed(error.shortened()),
            Err(report) => report,
        };
        // Fails only if the supervisor has given up on this command.
        let _ = self.job.send(&report, &[]);
        125
    }

    /// Applies the layers that each command has for itself, before any of the job is read. Returns the
    /// guest's ends of its pipes.
    ///
    /// The cgroup comes first, so that all that follows is charged to it. The filter comes last, because it
    /// may refuse the calls that the other steps make.
    fn confine(&self) -> Result<Vec<OwnedFd>, FromCommand> {
        let InitConfig { plan, host, .. } = self.config;
        for tasks in self.tasks_files {
            // 0 means the writing thread. That skips `cgroup_threadgroup_rwsem`, the global lock that makes a
            // move by pid slow.
            rustix::io::write(tasks, b"0").map_err(setup_error("join the cgroup"))?;
        }
        if plan.image.is_some() {
            identity::drop_inits_capability().map_err(setup_error("drop a capability"))?;
        }
        if host.cgroup.is_none() {
            rlimits::apply_fallback(self.id, &self.limits).map_err(setup_error("set the fallback limits"))?;
        }
        rlimits::apply().map_err(setup_error("set the process limits"))?;
        // A new session has no controlling terminal, and makes a process group that init can signal.
        rustix::process::setsid().map_err(setup_error("start a session"))?;
        SigSet::empty().thread_set_mask().map_err(setup_error("unblock signals"))?;
        if host.landlock_abi.is_some() {
            landlock::enter_nested_domain().map_err(FromCommand::Failed)?;
        }
        let (pipes, supervisor_ends) = self.make_pipes().map_err(setup_error("make the standard streams"))?;
        let filter = if self.role == Role::Guest { &plan.guest_filter } else { &plan.worker_filter };
        let listener = seccomp::install(filter).map_err(|cause| match cause.kind() {
            io::ErrorKind::OutOfMemory => FromCommand::OutOfMemory,
            _ => FromCommand::Failed(Error::unavailable(
                Layer::Seccomp,
                format!("cannot load the filter: {cause}"),
                "use a kernel with CONFIG_SECCOMP_FILTER, outside any sandbox that has a seccomp listener",
            )),
        })?;
        // Init keeps it open for as long as a process is under the filter. Meanwhile the kernel refuses them a second
        // one, with which a guest could let its own refused calls continue.
        self.calls.send(&(), &[listener.as_fd()]).map_err(setup_error("hand over the seccomp listener"))?;
        let fds = Vec::from_iter(
            supervisor_ends.iter().map(AsFd::as_fd).chain(self.proxy).chain([self.calls.as_fd()]),
        );
        self.job.send(&FromCommand::Confined, &fds).map_err(setup_error("hand over the streams"))?;
        process::close_inherited(self.calls.as_fd());
        Ok(pipes)
    }

    /// Returns the guest's ends and the supervisor's. The supervisor gets both ends of stdin, and the read
    /// end of each other pipe.
    ///
    /// They are made here because the kernel counts a pipe's buffers against the user who made it
    /// (`fs.pipe-user-pages-soft`), and shrinks the later pipes of a user who is over that limit.
    fn make_pipes(&self) -> io::Result<(Vec<OwnedFd>, Vec<OwnedFd>)> {
        if self.role == Role::Worker {
            return Ok(Default::default());
        }
        let (stdin, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let (mut supervisor_ends, mut guest_ends) = (vec![writer, stdin.try_clone()?], vec![stdin]);
        for _ in 0..if self.clock_mode == ClockMode::PerCell { 3 } else { 2 } {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            supervisor_ends.push(reader);
            guest_ends.push(writer);
        }
        Ok((guest_ends, supervisor_ends))
    }
}
