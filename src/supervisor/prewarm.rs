//! A prewarmed process: one that the pool starts, with every layer applied, before its job is known.
//!
//! A plain one waits just before its exec. A Python one has been executed, and waits in `sitecustomize.py`.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use tokio::io::Interest;

use super::denials::Denials;
use super::process::{Process, ProcessSockets};
use super::step::{self, Launched};
use super::streams::{self, StdioPipes};
use super::{Sandbox, ipc};
use crate::error::Context;
use crate::jail::SeccompListener;
use crate::language::python;
use crate::wire::{
    self, Channel, ClockMode, CommandControl, CommandLimits, CommandSpec, ExecSpec, ExitReport,
    MAX_PREWARM_AGE, Role,
};
use crate::{Error, Result, Stage};

/// For an interpreter to start and import its modules.
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Prewarmed {
    sockets: ProcessSockets,
    listener: SeccompListener,
    pipes: StdioPipes,
    limits: CommandLimits,
    since: Instant,
    python: Option<Interpreter>,
}

#[derive(Debug)]
struct Interpreter {
    /// The command that it was started as, without a program's arguments.
    exec: ExecSpec,
    denials: Denials,
}

impl Prewarmed {
    pub async fn plain(sandbox: &Sandbox) -> Result<Self> {
        let (since, limits) = (Instant::now(), sandbox.policy().limits_of(Stage::Run).command_limits());
        let (reports, theirs) = Channel::pair().doing("make a socket")?;
        let mut process = sandbox
            .open_on(
                CommandSpec {
                    role: Role::Guest,
                    limits,
                    clock_mode: ClockMode::Prewarmed,
                    keeps_background: false,
                },
                reports,
                theirs,
            )
            .await?;
        let listener = process.confined().await?.ok_or_else(|| failed("it died"))?;
        process.send(CommandControl::Ready);
        let pipes = std::mem::take(&mut process.pipes);
        Ok(Self { sockets: process.into_sockets(), listener, pipes, limits, since, python: None })
    }

    pub async fn python(sandbox: &Sandbox, exec: &ExecSpec, modules: &[String]) -> Result<Self> {
        let (since, limits) = (Instant::now(), sandbox.policy().limits_of(Stage::Run).command_limits());
        let (files, hooked) = python::hooked(exec, modules);
        sandbox.seed(&files).await?;
        let Launched { mut process, mut pipes, listener, mut denials } =
            step::launch(sandbox, &hooked, CommandSpec::guest(limits, ClockMode::Prewarmed)).await?;
        let listener = listener.ok_or_else(|| failed("it died"))?;
        let start_up = async {
            process.started().await?;
            pipes.stdout =
                Some(wait_for_ready(pipes.stdout.take()).await.ok_or_else(|| start_up_error(&pipes))?);
            Result::<()>::Ok(())
        };
        // An image's Python gets no longer than it would have in a run.
        let timeout = sandbox.image().map_or(START_TIMEOUT, |_| START_TIMEOUT.min(limits.timeout));
        tokio::select! {
            ready = tokio::time::timeout(timeout, start_up) => ready.map_err(failed)??,
            error = denials.serve(Some(&listener), sandbox) => return Err(error),
        }
        process.send(CommandControl::Ready);
        let python = Some(Interpreter { exec: exec.clone(), denials });
        Ok(Self { sockets: process.into_sockets(), listener, pipes, limits, since, python })
    }

    pub fn is_python(&self) -> bool {
        self.python.is_some()
    }

    /// Whether it is alive, and not about to be ended for having waited too long.
    pub fn is_waiting(&self) -> bool {
        let message = self.sockets.control.0.try_receive::<Result<ExitReport>>();
        message.is_err_and(|cause| cause.kind() == std::io::ErrorKind::WouldBlock)
            && self.since.elapsed() < MAX_PREWARM_AGE * 3 / 4
    }

    /// The process under `limits`, or `None` if it cannot run `exec` exactly as a new process would.
    pub async fn narrowed_to(self, exec: &ExecSpec, limits: CommandLimits) -> Option<Self> {
        let can_run = self.python.as_ref().is_none_or(|Interpreter { exec: own, .. }| {
            exec.argv.starts_with(&own.argv)
                && (&exec.env, &exec.cwd, &exec.user, exec.stack, exec.terminal, exec.merges_output)
                    == (&own.env, &own.cwd, &own.user, own.stack, None, false)
        });
        if !can_run || !limits.is_within(&self.limits) || !self.is_waiting() {
            return None;
        }
        let (control, narrow) = (&self.sockets.control.0, CommandControl::Narrow(limits));
        if !limits.has_same_cgroup_limits(&self.limits) {
            // The job must not start before the cgroup has changed.
            ipc::ask::<Result<()>>(control, &narrow).await.ok()??.ok()?;
        } else if limits != self.limits {
            control.send(&narrow, &[]).ok()?;
        }
        Some(self)
    }

    /// Starts the clocks, and then hands over the job. An interpreter first writes `script`, if there is one.
    pub async fn begin(self, sandbox: &Sandbox, exec: &ExecSpec, script: Option<&[u8]>) -> Result<Launched> {
        // If the process has died meanwhile both sends fail, and its exit status reports that.
        let _ = ipc::send(&self.sockets.control.0, &CommandControl::StartClocks(wire::monotonic_now()), &[])
            .await;
        let mut pipes = self.pipes;
        let denials = match self.python {
            Some(Interpreter { exec: own, denials }) => {
                let args = exec.argv.get(own.argv.len()..).unwrap_or_default();
                pipes.stdin.iter_mut().for_each(|stdin| stdin.preface = python::request(args, script));
                denials
            }
            None => match ipc::send(&self.sockets.reports, exec, &[]).await {
                Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
                    Err(cause).doing("send the job")?
                }
                _ => Denials::default(),
            },
        };
        let mut process = Process::new(sandbox.clone(), self.sockets).doing("watch a command")?;
        process.is_confined = true;
        Ok(Launched { process, pipes, listener: Some(self.listener), denials })
    }
}

/// Returns stdout once the interpreter has written its ready byte, or `None` if anything else came first.
async fn wait_for_ready(stdout: Option<OwnedFd>) -> Option<OwnedFd> {
    let (stdout, mut sign) = (streams::watch(stdout?, Interest::READABLE).ok()?, [0]);
    let length = stdout.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut sign)?)).await.ok()?;
    (sign[..length] == python::READY).then(|| stdout.into_inner())
}

fn start_up_error(pipes: &StdioPipes) -> Error {
    let mut said = [0; 1000];
    let stderr = pipes.stderr.as_ref().filter(|stderr| rustix::io::ioctl_fionbio(stderr, true).is_ok());
    let length = stderr.and_then(|stderr| rustix::io::read(stderr, &mut said).ok()).unwrap_or(0);
    failed(format_args!(
        "it printed or exited, and said {:?}",
        String::from_utf8_lossy(&said[..length]).trim()
    ))
}

fn failed(why: impl std::fmt::Display) -> Error {
    Error::internal("start a process ahead", why)
}
