//! A child of init, and the layers that it has for itself. `src/worker/command.rs` applies them in order.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::init::InitConfig;
use super::{identity, landlock, process, seccomp};
use crate::CgroupVersion;
use crate::error::diagnosis::seccomp_error;
use crate::wire::{Channel, CommandSpec, FromCommand, Role, setup_error};
use crate::worker::CommandSetup;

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
    let cgroup = fds.split_off(1.min(fds.len()));
    let job = Channel::from(fds.pop().ok_or(io::ErrorKind::InvalidData)?);
    let (leaf, tasks_files) = match config.host.cgroup {
        Some(CgroupVersion::V2) => (Some(cgroup.first().ok_or(io::ErrorKind::InvalidData)?.as_fd()), &[][..]),
        _ => (None, &cgroup[..]),
    };
    let proxy = proxy.filter(|_| spec.role == Role::Guest);
    let keep: Vec<_> =
        tasks_files.iter().map(AsFd::as_fd).chain([job.as_fd(), calls.as_fd()]).chain(proxy).collect();
    let command = || {
        let (has_cgroups, job) = (config.host.cgroup.is_some(), &job);
        let enter = || enter(config, tasks_files, calls);
        CommandSetup {
            id,
            spec,
            has_cgroups,
            job,
            proxy,
            enter: &enter,
            confine: &|| confine(config, spec.role),
        }
        .run()
    };
    process::spawn(CloneFlags::empty(), leaf, &keep, command)
}

/// Comes first, so that all that follows is charged to the command's cgroup. On v1 there is a `tasks` file for each
/// hierarchy, and on v2 it was born in its cgroup. Returns the command's own copy of `calls`.
fn enter(config: &InitConfig<'_>, tasks_files: &[OwnedFd], calls: &Channel) -> Result<Channel, FromCommand> {
    for tasks in tasks_files {
        // 0 means the writing thread. That skips `cgroup_threadgroup_rwsem`, the global lock that makes a
        // move by pid slow.
        rustix::io::write(tasks, b"0").map_err(setup_error("join the cgroup"))?;
        process::close_inherited(tasks.as_fd());
    }
    if config.plan.image.is_some() {
        identity::drop_inits_capability().map_err(setup_error("drop a capability"))?;
    }
    let own = calls.as_fd().try_clone_to_owned().map_err(setup_error("copy a socket"))?;
    process::close_inherited(calls.as_fd());
    Ok(own.into())
}

/// Comes last, because the filter may refuse the calls that the other steps make. Returns its listener.
fn confine(InitConfig { plan, host, .. }: &InitConfig<'_>, role: Role) -> Result<OwnedFd, FromCommand> {
    if host.landlock_abi.is_some() {
        landlock::enter_nested_domain().map_err(FromCommand::Failed)?;
    }
    seccomp::install(plan.filter(role)).map_err(|cause| match cause.kind() {
        io::ErrorKind::OutOfMemory => FromCommand::OutOfMemory,
        _ => FromCommand::Failed(seccomp_error(&cause)),
    })
}
