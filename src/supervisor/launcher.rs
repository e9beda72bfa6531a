//! Starting the launcher, and the socket to it.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::ipc;
use crate::error::Context;
use crate::jail::{LAUNCHER_ENV_VAR, can_reexec, fork_launcher};
use crate::wire::{
    Channel, HostLayers, LAUNCHER_NAME, LauncherFault, LauncherOptions, Received, ToLauncher, VERSION,
};
use crate::{Error, Layer, Result};

const START_TIMEOUT: Duration = Duration::from_secs(30);

/// The launcher that [`fork`] made, until the first [`Launcher::start`] takes it.
static FORKED: std::sync::Mutex<Option<Starting>> = std::sync::Mutex::new(None);

/// A launcher that has been started and has not answered yet.
#[derive(Debug)]
pub(super) struct Starting {
    channel: Channel,
    /// Only `drop` takes it. It is a child that has not been reaped, so no other process can have its pid.
    pid: Option<Pid>,
}

#[derive(Debug)]
pub(super) struct Launcher {
    link: Starting,
    pub host: HostLayers,
    /// Cleared by a request to stop, and once the death has been logged.
    should_be_running: AtomicBool,
}

/// For the very start of `main`: see `jail/fork.rs`.
pub(super) fn fork(is_wanted: fn(&[u8]) -> bool) {
    // There the launcher is usually a child of systemd-run.
    if !is_systemd_v2()
        && let Ok(mut forked) = FORKED.lock()
    {
        *forked = fork_launcher(is_wanted).map(|(channel, pid)| Starting { channel, pid: Some(pid) });
    }
}

impl Launcher {
    /// `meanwhile` runs while the new process loads.
    pub async fn start(
        helper: Option<&Path>,
        options: &LauncherOptions,
        meanwhile: impl FnOnce(),
    ) -> Result<Self> {
        // If the `.init_array` entry failed to take this process over, starting another launcher would
        // recurse without end.
        if helper.is_none() && (!can_reexec() || std::env::var_os(LAUNCHER_ENV_VAR).is_some()) {
            return Err(Error::request(
                "this program cannot be its own launcher, because it is setuid or has Stockade in a shared \
                 library",
            )
            .with_hint("Give the path of the stockade command as the helper"));
        }
        // Under cgroup v2's "no internal processes" rule, a launcher moves this process to a leaf, but only
        // if no other process is in its cgroup. A second launcher that started meanwhile would count as one.
        static MOVING: Mutex<()> = Mutex::const_new(());
        let _guard = if options.may_move_supervisor { Some(MOVING.lock().await) } else { None };
        let scoped = scope(helper, options).and_then(|command| Starting::spawn(command, options).ok());
        let direct = || {
            let mut command = bare(helper.unwrap_or(Path::new("/proc/self/exe")));
            command.arg0(OsStr::from_bytes(LAUNCHER_NAME.to_bytes()));
            Starting::spawn(command, options).map_err(|cause| match helper {
                Some(helper) => Error::file("start the helper", helper, cause),
                None => Error::internal("start the launcher from /proc/self/exe", cause),
            })
        };
        if let Some(forked) = Starting::take_forked(helper, options) {
            meanwhile();
            return match forked.finish().await {
                // A fork that cannot shed the caller's descriptors exits without an answer. A launcher that
                // is started by an exec says why.
                Err(error) if error.layer().is_none() => direct()?.finish().await,
                answer => answer,
            };
        }
        let Some(scoped) = scoped else {
            let starting = direct()?;
            meanwhile();
            return starting.finish().await;
        };
        meanwhile();
        match scoped.finish().await {
            // Falling back to the caller's cgroup helps only with a cgroup error, and would hide any other.
            Err(error) if error.layer().is_none_or(|layer| layer == Layer::Cgroup) => {
                direct()?.finish().await.map_err(|last| match last.layer() {
                    Some(Layer::Cgroup) => last.adding(no_scope(&error)),
                    _ => last,
                })
            }
            answer => answer,
        }
    }

    /// Sends a request with a new socket, and returns the other end without waiting for an answer.
    pub async fn create(&self, request: &ToLauncher) -> io::Result<Channel> {
        self.log_pending_faults();
        let (ours, theirs) = Channel::pair()?;
        ipc::send(&self.link.channel, request, &[theirs.as_fd()]).await?;
        Ok(ours)
    }

    pub async fn send(&self, message: &ToLauncher) -> Result<()> {
        ipc::send(&self.link.channel, message, &[]).await.doing("reach the launcher")
    }

    /// Stops every sandbox, and returns once the launcher has removed them.
    pub async fn stop(&self) {
        self.log_pending_faults();
        self.should_be_running.store(false, Ordering::Relaxed);
        self.link.channel.shutdown_write();
        self.stopped().await;
    }

    /// Logs the launcher's faults as they arrive, until it exits.
    pub async fn stopped(&self) {
        while self.log_received(ipc::receive(&self.link.channel).await) {}
    }

    /// For callers that never await [`Self::stopped`]. Without a subscriber it costs no system call.
    fn log_pending_faults(&self) {
        if tracing::enabled!(tracing::Level::ERROR) {
            while self.log_received(self.link.channel.try_receive()) {}
        }
    }

    /// Returns whether there may be more to receive. The events have no parent span, because the request that
    /// happens to find them did not cause them.
    fn log_received(&self, received: io::Result<Option<Received<LauncherFault>>>) -> bool {
        let pid = self.link.pid();
        match received {
            Ok(Some(Received { message: LauncherFault { message, dropped }, .. })) => {
                let earlier_faults_dropped = (dropped > 0).then_some(dropped);
                tracing::warn!(parent: None, pid, earlier_faults_dropped, "launcher: {message}");
                return true;
            }
            Ok(None) if self.should_be_running.swap(false, Ordering::Relaxed) => {
                tracing::error!(parent: None, pid, "the launcher died, and its sandboxes with it");
            }
            Ok(None) | Err(_) => {}
        }
        false
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.log_pending_faults();
    }
}

impl Starting {
    fn spawn(mut command: Command, options: &LauncherOptions) -> io::Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        channel.send(options, &[])?;
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { channel, pid: Some(Pid::from_child(&command.spawn()?)) })
    }

    fn take_forked(helper: Option<&Path>, options: &LauncherOptions) -> Option<Self> {
        let forked = FORKED.lock().ok()?.take_if(|_| helper.is_none())?;
        // It may exit before this send or after it. Either way `finish` gets no answer.
        if forked.channel.send(options, &[]).is_err() {
            forked.channel.shutdown_write();
        }
        Some(forked)
    }

    async fn finish(mut self) -> Result<Launcher> {
        let version: String = self.receive().await?;
        if version != VERSION {
            return Err(Error::request(format!(
                "the helper is version {version:?}: install {VERSION:?}, as this program has"
            )));
        }
        let host = self.receive::<Result<HostLayers>>().await??;
        tracing::info!(pid = self.pid(), landlock_abi = host.landlock_abi, "started the launcher");
        Ok(Launcher { link: self, host, should_be_running: AtomicBool::new(true) })
    }

    fn pid(&self) -> Option<u32> {
        self.pid.map(|pid| pid.as_raw_nonzero().get().unsigned_abs())
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        if let Ok(Ok(Some(received))) = tokio::time::timeout(START_TIMEOUT, ipc::receive(&self.channel)).await
        {
            return Ok(received.message);
        }
        // It has no sandbox yet, so there is nothing for it to clean up.
        self.pid.map_or(Ok(()), |pid| kill_process(pid, Signal::KILL)).doing("stop the launcher")?;
        Err(Error::internal("start the launcher", "it did not answer")
            .with_hint("A helper must be the stockade command"))
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        self.channel.shutdown_write();
        if let Some(pid) = self.pid.take()
            && let Ok(None) = waitpid(Some(pid), WaitOptions::NOHANG)
        {
            // It exits when it has cleaned up. Without a thread, it is a zombie until this process ends.
            let reap = move || retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
            let _ = std::thread::Builder::new().name("stockade-reaper".into()).spawn(reap);
        }
    }
}

/// A command with none of the caller's environment but what the loader needs.
fn bare(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env(LAUNCHER_ENV_VAR, "1");
    pass_on(&mut command, &["LD_LIBRARY_PATH"]);
    command
}

fn pass_on(command: &mut Command, names: &[&str]) {
    command.envs(names.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
}

fn exists(path: &&str) -> bool {
    Path::new(path).exists()
}

fn is_systemd_v2() -> bool {
    ["/sys/fs/cgroup/cgroup.controllers", "/run/systemd/system"].iter().all(exists)
}

/// On a systemd host with cgroup v2, the launcher runs in a transient scope with `Delegate=yes`.
fn scope(helper: Option<&Path>, options: &LauncherOptions) -> Option<Command> {
    if !options.cgroup || options.cgroup_parent.is_some() || !is_systemd_v2() {
        return None;
    }
    let mut command = bare(["/usr/bin/systemd-run", "/bin/systemd-run"].into_iter().find(exists)?);
    command.args(["--scope", "--quiet", "--collect", "--no-ask-password", "--property=Delegate=yes"]);
    command.arg("--description=Stockade sandboxes");
    let user = rustix::process::geteuid();
    if !user.is_root() {
        command.arg("--user").env("XDG_RUNTIME_DIR", format!("/run/user/{}", user.as_raw()));
        pass_on(&mut command, &["XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"]);
    }
    command
        .arg("--")
        .arg(helper.map_or_else(|| format!("/proc/{}/exe", std::process::id()).into(), Path::to_owned));
    Some(command)
}

/// Why the systemd scope failed, for a caller whose own cgroup is unusable too.
fn no_scope(error: &Error) -> String {
    match error.layer() {
        Some(_) => {
            // The other error's hint names the settings.
            let fix = error.clone().reword(|_| None).hint().map(|fix| format!("; {fix}")).unwrap_or_default();
            format!("A systemd scope did not do either ({}{fix})", error.cause())
        }
        None if rustix::process::geteuid().is_root() => {
            "systemd gave no scope: `systemd-run --scope true` shows why".into()
        }
        None => "systemd gave no scope, which needs a user manager: log in, or run `loginctl enable-linger`"
            .into(),
    }
}
