//! A prewarmed process: one that the pool starts, with every layer applied, before its job is known.
//!
//! A plain one waits just before its exec. A Python one has been executed, and waits in `sitecustomize.py`. A
//! compiler has warmed itself up, and waits for its command line on stdin.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use tokio::io::Interest;

use super::denials::Denials;
use super::input_file::StdinFile;
use super::pipe::PipeEnd;
use super::process::{Process, ProcessSockets};
use super::step::{self, Launched};
use super::streams::StdioPipes;
use super::{Sandbox, ipc};
use crate::error::Context;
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
    denials: Denials,
    pipes: StdioPipes,
    limits: CommandLimits,
    since: Instant,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Plain,
    Python(Interpreter),
    Compiler {
        /// The command that it was started as.
        exec: ExecSpec,
        language: String,
    },
}

#[derive(Debug)]
struct Interpreter {
    /// The command that it was started as, without a program's arguments.
    exec: ExecSpec,
    /// It cannot be sent a descriptor later, so it has had this one from its start. An image's Python has none, since
    /// it could hold up the supervisor's write.
    input_file: Option<StdinFile>,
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
        let denials = process.confined().await?;
        if !process.is_confined {
            return Err(failed("it died"));
        }
        process.send(CommandControl::Ready);
        let pipes = std::mem::take(&mut process.pipes);
        Ok(Self { sockets: process.into_sockets(), denials, pipes, limits, since, kind: Kind::Plain })
    }

    pub async fn python(sandbox: &Sandbox, exec: &ExecSpec, modules: &[String]) -> Result<Self> {
        let (files, hooked) = python::hooked(exec, modules);
        sandbox.seed(&files).await?;
        let input_file = sandbox.image().is_none().then(StdinFile::empty).transpose().doing("make a file")?;
        Self::start(
            sandbox,
            &hooked,
            Stage::Run,
            Kind::Python(Interpreter { exec: exec.clone(), input_file }),
        )
        .await
    }

    pub async fn compiler(sandbox: &Sandbox, exec: &ExecSpec, language: &str) -> Result<Self> {
        Self::start(
            sandbox,
            exec,
            Stage::Compile,
            Kind::Compiler { exec: exec.clone(), language: language.into() },
        )
        .await
    }

    /// Runs `exec` until it says that it is ready.
    async fn start(sandbox: &Sandbox, exec: &ExecSpec, stage: Stage, kind: Kind) -> Result<Self> {
        let (since, limits) = (Instant::now(), sandbox.policy().limits_of(stage).command_limits());
        let input_file = if let Kind::Python(python) = &kind { python.input_file.as_ref() } else { None };
        let Launched { mut process, mut pipes, mut denials } =
            step::launch(sandbox, exec, CommandSpec::guest(limits, ClockMode::Prewarmed), input_file).await?;
        let start_up = async {
            process.started().await?;
            pipes.stdout = wait_for_ready(pipes.stdout.take()).await;
            match pipes.stdout {
                Some(_) => Ok(()),
                None => Err(start_up_error(pipes.stderr.take()).await),
            }
        };
        // An image's Python gets no longer than it would have in a run.
        let timeout = sandbox.image().map_or(START_TIMEOUT, |_| START_TIMEOUT.min(limits.timeout));
        tokio::select! {
            ready = tokio::time::timeout(timeout, start_up) => ready.map_err(failed)??,
            error = denials.serve() => return Err(error),
        }
        process.send(CommandControl::Ready);
        Ok(Self { sockets: process.into_sockets(), denials, pipes, limits, since, kind })
    }

    pub fn is_python(&self) -> bool {
        matches!(self.kind, Kind::Python(_))
    }

    /// Its language, if it is a compiler.
    pub fn compiles(&self) -> Option<&str> {
        if let Kind::Compiler { language, .. } = &self.kind { Some(language) } else { None }
    }

    pub fn takes_input_file(&self) -> bool {
        matches!(self.kind, Kind::Plain | Kind::Python(Interpreter { input_file: Some(_), .. }))
    }

    /// The file that an interpreter will read from, if it is told to.
    pub fn take_input_file(&mut self) -> Option<StdinFile> {
        if let Kind::Python(python) = &mut self.kind { python.input_file.take() } else { None }
    }

    /// Whether it is alive, and not about to be ended for having waited too long.
    pub fn is_waiting(&self) -> bool {
        let message = self.sockets.control.0.try_receive::<Result<ExitReport>>();
        message.is_err_and(|cause| cause.kind() == std::io::ErrorKind::WouldBlock)
            && self.since.elapsed() < MAX_PREWARM_AGE * 3 / 4
    }

    /// The process under `limits`, or `None` if it cannot run `exec` exactly as a new process would.
    pub async fn narrowed_to(self, exec: &ExecSpec, limits: CommandLimits) -> Option<Self> {
        let has_settings_of = |own: &ExecSpec| {
            (&exec.env, &exec.cwd, &exec.user, exec.stack, exec.terminal, exec.merges_output)
                == (&own.env, &own.cwd, &own.user, own.stack, None, false)
        };
        let can_run = match &self.kind {
            Kind::Plain => true,
            Kind::Python(Interpreter { exec: own, .. }) => {
                exec.argv.starts_with(&own.argv) && has_settings_of(own)
            }
            Kind::Compiler { exec: own, .. } => has_settings_of(own),
        };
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
    pub async fn begin(
        self,
        sandbox: &Sandbox,
        exec: &ExecSpec,
        script: Option<&[u8]>,
        input: Option<&StdinFile>,
    ) -> Result<Launched> {
        // If the process has died meanwhile both sends fail, and its exit status reports that.
        let _ = ipc::send(&self.sockets.control.0, &CommandControl::StartClocks(wire::monotonic_now()), &[])
            .await;
        let mut pipes = self.pipes;
        match self.kind {
            Kind::Compiler { .. } => {
                let words = exec.argv.iter().flat_map(|word| word.as_encoded_bytes().iter().chain(&[0]));
                pipes.stdin.iter_mut().for_each(|stdin| stdin.preface = words.clone().copied().collect());
            }
            Kind::Python(Interpreter { exec: own, .. }) => {
                let args = exec.argv.get(own.argv.len()..).unwrap_or_default();
                let request = || python::request(args, script, input.is_some());
                pipes.stdin.iter_mut().for_each(|stdin| stdin.preface = request());
            }
            Kind::Plain => {
                match ipc::send(&self.sockets.reports, exec, input.map(AsFd::as_fd).as_slice()).await {
                    Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => {}
                    sent => sent.doing("send the job")?,
                }
            }
        }
        let mut process = Process::new(sandbox.clone(), self.sockets).doing("watch a command")?;
        process.is_confined = true;
        Ok(Launched { process, pipes, denials: self.denials })
    }
}

/// Returns stdout once the interpreter has written its ready byte, or `None` if anything else came first.
async fn wait_for_ready(stdout: Option<PipeEnd>) -> Option<PipeEnd> {
    let (mut stdout, mut sign) = (stdout?.watch(Interest::READABLE).ok()?, Vec::new());
    stdout.read(&mut sign).await.ok()?;
    (sign == python::READY).then(|| stdout.unwatch())
}

async fn start_up_error(stderr: Option<PipeEnd>) -> Error {
    let mut said = Vec::new();
    if let Some(Ok(mut stderr)) = stderr.map(|stderr| stderr.watch(Interest::READABLE)) {
        let _ = stderr.read_now(&mut said).await;
    }
    said.truncate(1000);
    failed(format_args!("it printed or exited, and said {:?}", String::from_utf8_lossy(&said).trim()))
}

fn failed(why: impl std::fmt::Display) -> Error {
    Error::internal("start a process ahead", why)
}
