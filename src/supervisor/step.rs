//! One stage of a job: a process, its streams, and the caller's signals and resizes, until it ends.

use std::convert::Infallible;
use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};

use rustix::termios::Winsize;

use super::Sandbox;
use super::child::{ChildControl, ChildIo, Input};
use super::denials::Denials;
use super::input_file::StdinFile;
use super::process::Process;
use super::streams::StdioPipes;
use super::supervised::Supervised;
use crate::egress::ProxyGuard;
use crate::error::Context;
use crate::wire::{CommandControl, CommandSpec, ExecSpec, Leftovers, STOP_GRACE};
use crate::{ExecOutput, Limits, Result, Stage};

/// A process that has been sent its job, and is confined unless it died first.
pub(super) struct Launched {
    pub process: Process,
    pub pipes: StdioPipes,
    pub denials: Denials,
}

pub(super) async fn launch(
    sandbox: &Sandbox,
    exec: &ExecSpec,
    spec: CommandSpec,
    input: Option<&StdinFile>,
) -> Result<Launched> {
    let input = input.map(|file| file.as_fd().try_clone_to_owned()).transpose().doing("pass the input")?;
    let mut process = sandbox.open(spec, exec, input.as_slice()).await?;
    let denials = process.confined().await?;
    Ok(Launched { pipes: std::mem::take(&mut process.pipes), process, denials })
}

pub(super) async fn run(
    sandbox: &Sandbox,
    stage: Stage,
    launched: Launched,
    proxy_guard: Option<ProxyGuard>,
    limits: &Limits,
    child_io: &mut ChildIo,
) -> Result<ExecOutput> {
    let (mut command, stdin, _) = Supervised::new(sandbox, launched, proxy_guard, *limits).await?;
    // One that died before it was confined may stand for an error, such as a sandbox that could not be built.
    child_io
        .started
        .take_if(|_| command.process.is_confined)
        .map(|started| started.send(command.process.pid));
    let input = if stage == Stage::Run { std::mem::take(&mut child_io.input) } else { Input::Empty };
    command.output.set_events(child_io.events.clone().filter(|_| stage == Stage::Run));
    let feed = async {
        if let Some(stdin) = stdin {
            // A guest need not read its input.
            let _ = stdin.feed(input).await;
        }
        pending().await
    };
    let mut was_cancelled = false;
    let terminal =
        command.terminal.as_ref().map(OwnedFd::try_clone).transpose().doing("relay the terminal")?;
    let work = |process| {
        let controls = apply_controls(process, terminal.as_ref(), child_io, &mut was_cancelled);
        async {
            tokio::select! {
                biased;
                // Before the input, which must not overtake a resize.
                never = controls => never,
                never = feed => never,
            }
        }
    };
    let Err(mut exit_report) = command.supervise(work).await?;
    child_io.started.take().map(|started| started.send(command.process.pid));
    if exit_report.leftovers == Leftovers::Kept && was_cancelled {
        command.kill().await?;
        exit_report.leftovers = Leftovers::None;
    }
    match stage {
        Stage::Run if !sandbox.is_one_shot() && !was_cancelled => {
            command
                .finish_or_keep(
                    exit_report,
                    std::mem::take(&mut child_io.description),
                    child_io.events.clone(),
                )
                .await
        }
        _ => {
            command.output.finish().await;
            Ok(command.take_result(stage, exit_report, was_cancelled))
        }
    }
}

/// Applies the caller's signals, cancellation and resizes. It never returns.
pub(super) async fn apply_controls(
    process: &Process,
    terminal: Option<&OwnedFd>,
    child_io: &mut ChildIo,
    was_cancelled: &mut bool,
) -> Infallible {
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
