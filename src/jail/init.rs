//! Pid 1 of a sandbox. It builds the sandbox and gives up its privilege. `src/worker/init/` takes over from there.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use rustix::fs::Mode;

use super::landlock::LandlockRules;
use super::root::{self, TemplateMode};
use super::uids::HostIds;
use super::{command, identity, mounts, namespaces, process, rlimits, seccomp};
use crate::Result;
use crate::error::Context;
use crate::wire::{Channel, FromInit, HostLayers, ImagePlan, LimitFiles, Plan};
use crate::worker::{InitSetup, RawCalls};

/// What the launcher settled before it cloned init.
pub(super) struct InitConfig<'a> {
    pub plan: &'a Plan,
    pub host: HostLayers,
    /// There are none without root.
    pub host_ids: Option<HostIds>,
    pub cgroup_namespace: Option<BorrowedFd<'a>>,
    pub is_prewarmed: bool,
    pub template_mode: TemplateMode<'a>,
}

/// The sandbox's writable filesystem.
struct Disk {
    mount: OwnedFd,
    /// If it is prewarmed, the `fspick(2)` context with which the launcher can shrink it.
    context: Option<OwnedFd>,
}

/// Applies every layer that the whole sandbox shares.
///
/// The order matters. The mounts, namespaces and network sysctls need the launcher's privilege, so they come
/// before `become_guest`. Landlock comes last, because it forbids mounting and needs `no_new_privs`.
fn build(config: &InitConfig<'_>, launcher: &Channel) -> Result<(Disk, LimitFiles)> {
    let mut rules = LandlockRules::new(config.host.landlock_abi)?;
    rlimits::set_oom_score_adj()?;
    namespaces::enter_cgroup_namespace(config.cgroup_namespace)?;
    let (mount, files) =
        root::enter(config.plan, config.host_ids, (config.template_mode, launcher), &mut rules)?;
    let context = config
        .is_prewarmed
        .then(|| mounts::open_fs_context(&mount))
        .transpose()
        .doing("open the disk's settings")?;
    namespaces::unshare_ipc_and_uts()?;
    rules.grant_message_queues()?;
    if config.host.cgroup.is_some() {
        namespaces::limit_network()?;
    }
    if config.plan.image.is_some() {
        namespaces::allow_low_ports()?;
    }
    if config.host_ids.is_some_and(|ids| ids.image.is_some()) {
        let processes = config.host.cgroup.is_none().then_some(config.plan.limits.guest.processes);
        rlimits::limit_next_namespace(processes).doing("limit the sandbox's users")?;
    }
    // The user namespace is made last, so that it owns none of the others: a capability in it gives no power
    // over the mounts or the network.
    let kept = identity::become_guest(config.host_ids, config.plan.image.as_ref().map(ImagePlan::identity))?;
    if config.host_ids.is_none() {
        rlimits::limit_inotify()?;
    }
    identity::drop_capabilities(kept)?;
    rules.enforce()?;
    Ok((Disk { mount, context }, files))
}

pub(super) fn main(config: &InitConfig<'_>, launcher: &Channel) -> i32 {
    let ((Disk { mount, context }, files), proxy) = match set_up(config, launcher) {
        Ok(built) => built,
        Err(error) => {
            let _ = launcher.send(&FromInit::Built(Err(error.shortened())), &[]);
            return 1;
        }
    };
    let sent = launcher.send(&FromInit::Built(Ok(())), context.as_ref().map(AsFd::as_fd).as_slice());
    drop(context);
    let proxy = proxy.as_ref().map(AsFd::as_fd);
    let spawn = |id, spec, fds, calls: &Channel| command::spawn(config, proxy, id, spec, fds, calls);
    let raw = RawCalls {
        kill: process::kill,
        reap: process::reap,
        receive: seccomp::receive,
        respond: seccomp::respond,
        wake_in_sync: seccomp::wake_in_sync,
    };
    let (plan, has_cgroups) = (config.plan, config.host.cgroup.is_some());
    let serve =
        |()| InitSetup { launcher, plan, disk: mount, files, has_cgroups, spawn: &spawn, raw }.serve();
    // If the launcher died before the death signal was set, that send is what notices.
    i32::from(sent.and_then(serve).is_err())
}

/// Returns what `build` does, and the proxy's listening socket.
fn set_up(config: &InitConfig<'_>, launcher: &Channel) -> Result<((Disk, LimitFiles), Option<OwnedFd>)> {
    prctl::set_pdeathsig(Signal::SIGKILL).doing("tie init to the launcher")?;
    rustix::process::setsid().doing("start a session")?;
    rustix::process::umask(Mode::empty());
    let built = build(config, launcher)?;
    let proxy = InitSetup::listen_for_proxy(config.plan).doing("listen for the proxy")?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // A namespace descriptor is a way out through setns(2), and the template's would keep its mounts
    // alive for as long as the sandbox.
    [config.cgroup_namespace, config.template_mode.namespace()]
        .into_iter()
        .flatten()
        .for_each(process::close_inherited);
    // The kernel clears the parent-death signal when the uid changes.
    prctl::set_pdeathsig(Signal::SIGKILL).doing("tie init to the launcher")?;
    Ok((built, proxy))
}
