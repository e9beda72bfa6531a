//! One stage of a job: a process, its streams, and the caller's signals and resizes, until it ends.

use std::future::pending;
use std::os::fd::OwnedFd;

use rustix::termios::Winsize;

use super::Sandbox;
use super::child::{ChildControl, ChildIo, Input};
use super::denials::Denials;
use super::process::Process;
use super::streams::{OutputRelay, StdioPipes};
use super::verdict::CommandOutcome;
use crate::egress::ProxyGuard;
use crate::error::Context;
use crate::jail::SeccompListener;
use crate::output::Capture;
use crate::wire::{
    ClockMode, CommandControl, CommandLimits, CommandSpec, ExecSpec, ExitReport, Role, STOP_GRACE,
};
use crate::{ExecOutput, Limits, OnOutputLimit, Result, Stage};

/// A process that has been sent its job, and is confined unless it died first.
pub(super) struct Launched {
    pub process: Process,
    pub pipes: StdioPipes,
    pub listener: Option<SeccompListener>,
    pub denials: Denials,
}

pub(super) async fn launch(
    sandbox: &Sandbox,
    exec: &ExecSpec,
    limits: CommandLimits,
    clock_mode: ClockMode,
) -> Result<Launched> {
    let mut process = sandbox.open(CommandSpec { role: Role::Guest, limits, clock_mode }, exec, &[]).await?;
    let listener = process.confined().await?;
    Ok(Launched { listener, pipes: std::mem::take(&mut process.pipes), process, denials: Denials::default() })
}

pub(super) async fn run(
    sandbox: &Sandbox,
    stage: Stage,
    Launched { mut process, pipes, listener, mut denials }: Launched,
    proxy_guard: Option<ProxyGuard<'_>>,
    limits: &Limits,
    child_io: &mut ChildIo,
) -> Result<ExecOutput> {
    process.connect(proxy_guard.as_ref())?;
    let (exit_report, [stdout, stderr], was_cancelled) = tokio::select! {
        done = supervise(&mut process, pipes, stage, limits, child_io) => done?,
        error = denials.serve(listener, sandbox) => return Err(error),
    };
    let outcome = CommandOutcome {
        stage,
        policy: sandbox.policy(),
        limits,
        host: sandbox.host(),
        exit_report,
        was_cancelled,
        was_oom_before_exec: process.was_oom_before_exec,
        was_confined: process.is_confined,
    };
    Ok(outcome.into_output(stdout.finish(), stderr.finish(), denials.into_list(proxy_guard)))
}

async fn supervise(
    process: &mut Process,
    mut pipes: StdioPipes,
    stage: Stage,
    limits: &Limits,
    child_io: &mut ChildIo,
) -> Result<(ExitReport, [Capture; 2], bool)> {
    let terminal = process.started().await?;
    if let Some(master) = &terminal {
        pipes = StdioPipes::terminal(master).doing("relay the terminal")?;
    }
    // One that died before it was confined may stand for an error, such as a sandbox that could not be built.
    child_io.started.take_if(|_| process.is_confined).map(|started| started.send(()));
    let (input, events) = match stage {
        Stage::Run => (std::mem::take(&mut child_io.input), child_io.events.clone()),
        _ => (Input::Empty, None),
    };
    let mut output = OutputRelay::new([pipes.stdout, pipes.stderr], limits.output.unwrap_or(0), events)
        .doing("relay the output")?;
    let feed = async {
        if let Some(stdin) = pipes.stdin {
            // A guest need not read its input.
            let _ = stdin.feed(input).await;
        }
        pending().await
    };
    let mut was_cancelled = false;
    let exit_report = tokio::select! {
        biased;
        exit_report = process.wait() => exit_report,
        // Before the input, which must not overtake a resize.
        never = apply_controls(process, terminal.as_ref(), child_io, &mut was_cancelled) => never,
        never = feed => never,
        never = relay(process, &mut output, limits) => never,
    }?;
    child_io.started.take().map(|started| started.send(()));
    Ok((exit_report, output.finish().await, was_cancelled))
}

/// Moves the output, and kills at an output limit that says so. It never returns.
pub(super) async fn relay<T>(process: &Process, output: &mut OutputRelay, limits: &Limits) -> T {
    while !(output.is_over() && limits.on_output_limit == Some(OnOutputLimit::Kill)) {
        output.relay_once().await;
    }
    process.send(CommandControl::Kill);
    pending().await
}

/// Applies the caller's signals, cancellation and resizes. It never returns.
async fn apply_controls<T>(
    process: &Process,
    terminal: Option<&OwnedFd>,
    child_io: &mut ChildIo,
    was_cancelled: &mut bool,
) -> T {
    let Some(controls) = &mut child_io.controls else { return pending().await };
    // It begins when it is first polled.
    let mut grace = std::pin::pin!(process.sleep(STOP_GRACE));
    loop {
        let control = tokio::select! {
            Some(control) = controls.recv() => control,
            () = &mut grace, if *was_cancelled => {
                process.send(CommandControl::Kill);
                return pending().await;
            }
            else => return pending().await,
        };
        match (control, terminal) {
            (ChildControl::Signal(signal), _) => process.send(CommandControl::Signal(signal)),
            (ChildControl::Cancel, _) if !*was_cancelled => {
                *was_cancelled = true;
                process.send(CommandControl::Signal(libc::SIGTERM));
            }
            (ChildControl::Resize(size), Some(terminal)) => {
                let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
                let _ = rustix::termios::tcsetwinsize(terminal, size);
            }
            (ChildControl::Resize(size), None) => child_io.resized = Some(size),
            _ => {}
        }
    }
}
