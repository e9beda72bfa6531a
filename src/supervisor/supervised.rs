//! A running command with all that the supervisor does for it: counting its refused calls, serving its proxy and
//! taking its output. A stage of a job, an interpreter, the shell and kept processes each have one.

use std::future::pending;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::Interest;
use tokio::sync::Mutex;

use super::Sandbox;
use super::background::ProcessTable;
use super::denials::Denials;
use super::pipe::{Pipe, PipeEnd};
use super::process::Process;
use super::step::{self, Launched};
use super::streams::{OutputRelay, StdinPipe, StdinWriter, StdioPipes};
use super::verdict::CommandOutcome;
use crate::egress::ProxyGuard;
use crate::error::Context;
use crate::output::Capture;
use crate::wire::{ClockMode, CommandControl, CommandSpec, ExecSpec, ExitReport};
use crate::{Denial, ExecOutput, Limits, OnOutputLimit, Result, SecretUse, Stage};

pub(super) struct Supervised {
    pub sandbox: Sandbox,
    pub limits: Limits,
    pub process: Process,
    pub output: OutputRelay,
    /// The master side, if it has a terminal.
    pub terminal: Option<OwnedFd>,
    /// Its output is read at the pace of a background process.
    pub is_paced: bool,
    pub denials: Denials,
    proxy_guard: Option<ProxyGuard>,
}

/// The pipes on which a command with [`ClockMode::PerCell`] takes requests and answers them.
pub(super) struct RequestPipes {
    pub requests: StdinWriter,
    replies: Mutex<Pipe>,
}

impl RequestPipes {
    /// Adds the next bytes of the replies to `bytes`. Returns false once the pipe has closed.
    pub async fn read(&self, bytes: &mut Vec<u8>) -> bool {
        tokio::task::coop::consume_budget().await;
        matches!(self.replies.lock().await.read(bytes).await, Ok(1..))
    }
}

impl Supervised {
    /// Waits for the exec. Also returns the command's input, and its pipe for replies.
    pub async fn new(
        sandbox: &Sandbox,
        Launched { mut process, mut pipes, mut denials }: Launched,
        proxy_guard: Option<ProxyGuard>,
        limits: Limits,
    ) -> Result<(Self, Option<StdinPipe>, Option<PipeEnd>)> {
        process.connect(proxy_guard.as_ref())?;
        let terminal = tokio::select! {
            biased;
            terminal = process.started() => terminal?,
            error = denials.serve() => return Err(error),
        };
        if let Some(master) = &terminal {
            pipes = StdioPipes::terminal(master).doing("relay the terminal")?;
        }
        let output = OutputRelay::new([pipes.stdout, pipes.stderr], limits.output.unwrap_or(0), None)
            .doing("relay the output")?;
        let sandbox = sandbox.unowned();
        let this = Self { sandbox, limits, process, output, terminal, is_paced: false, denials, proxy_guard };
        Ok((this, pipes.stdin, pipes.replies))
    }

    /// Starts a command that serves one request after another, each under its own timeout. Its start-up is timed as
    /// the first. `None` means that it was killed before its exec.
    pub async fn per_cell(
        sandbox: &Sandbox,
        exec: &ExecSpec,
        keeps_background: bool,
    ) -> Result<Option<(Self, RequestPipes)>> {
        let (limits, proxy_guard) = (sandbox.policy().limits_of(Stage::Run), sandbox.proxy_guard());
        // Between requests, the launcher allows as much CPU time as this timeout.
        let lasting =
            if keeps_background { sandbox.policy().background_limits() } else { limits }.command_limits();
        let spec = CommandSpec { keeps_background, ..CommandSpec::guest(lasting, ClockMode::PerCell) };
        let launched = step::launch(sandbox, exec, spec, None).await?;
        launched.process.send(CommandControl::BeginCell(limits.timeout.unwrap_or(Duration::ZERO)));
        let (this, stdin, replies) = Self::new(sandbox, launched, proxy_guard, limits).await?;
        let Some((stdin, replies)) = stdin.zip(replies) else {
            return this.process.wait().await.map(|_| None);
        };
        let requests = stdin.open().doing("open a command's input")?;
        let replies = replies.watch(Interest::READABLE).doing("watch for replies")?.into();
        Ok(Some((this, RequestPipes { requests, replies })))
    }

    /// Serves the command until `work` is done, or else until the launcher reports on it.
    pub async fn supervise<'s, F: Future>(
        &'s mut self,
        work: impl FnOnce(&'s Process) -> F,
    ) -> Result<Result<F::Output, ExitReport>> {
        let Self { process, output, denials, limits, sandbox, is_paced, .. } = self;
        tokio::select! {
            biased;
            exit_report = process.wait() => exit_report.map(Err),
            done = work(process) => Ok(Ok(done)),
            error = denials.serve() => Err(error),
            never = relay(process, output, limits, is_paced.then(|| sandbox.process_table())) => never,
        }
    }

    /// Waits until all of its processes are dead.
    pub async fn kill(&self) -> Result<ExitReport> {
        self.process.send(CommandControl::Kill);
        self.process.wait_for_all().await
    }

    /// A result with the output and the refusals since the last one.
    pub fn take_result(&mut self, stage: Stage, exit_report: ExitReport, was_cancelled: bool) -> ExecOutput {
        let [stdout, stderr] = self.output.take().map(Capture::finish);
        let (denials, secrets) = self.take_counts();
        let outcome = CommandOutcome {
            stage,
            policy: self.sandbox.policy(),
            limits: &self.limits,
            host: self.sandbox.host(),
            image: self.sandbox.image(),
            exit_report,
            was_cancelled,
            was_oom_before_exec: self.process.was_oom_before_exec,
            was_confined: self.process.is_confined,
        };
        ExecOutput { secrets, ..outcome.into_output(stdout, stderr, denials) }
    }

    /// The refused calls and then what the proxy refused, and the uses of secrets.
    pub fn take_counts(&mut self) -> (Vec<Denial>, Vec<SecretUse>) {
        // Take the next guard before dropping this one, so that open connections survive.
        let proxy_guard = std::mem::replace(&mut self.proxy_guard, self.sandbox.proxy_guard());
        let report = proxy_guard.map(ProxyGuard::into_report).unwrap_or_default();
        ([self.denials.take_list(), report.denials].concat(), report.secrets)
    }
}

/// Moves the output, and kills at an output limit that says so. It never returns.
async fn relay<T>(
    process: &Process,
    output: &mut OutputRelay,
    limits: &Limits,
    paced_by: Option<&ProcessTable>,
) -> T {
    while !(output.is_over() && limits.on_output_limit == Some(OnOutputLimit::Kill)) {
        output.relay_once().await;
        if let Some(table) = paced_by {
            table.pace().await;
        }
    }
    process.send(CommandControl::Kill);
    pending().await
}
