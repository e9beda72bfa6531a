//! One stage of a job: a process, its streams, and the caller's orders, until it ends.

use std::future::pending;
use std::os::fd::OwnedFd;

use rustix::termios::Winsize;

use super::Sandbox;
use super::child::{Input, Order, Wires};
use super::denials::Denials;
use super::process::Process;
use super::streams::{Ends, Pump};
use super::verdict::Facts;
use crate::egress::Visit;
use crate::error::Context;
use crate::jail::Listener;
use crate::output::Capture;
use crate::wire::{Bounds, Ending, Exec, GRACE, Open, Pace, Role, Steer};
use crate::{ExecOutput, Limits, OnOutputLimit, Result, Stage};

/// A process that has its job, and its walls up unless it died first.
pub(super) struct Launched {
    pub process: Process,
    pub ends: Ends,
    pub listener: Option<Listener>,
    pub denials: Denials,
}

pub(super) async fn launch(sandbox: &Sandbox, exec: &Exec, limits: Bounds, pace: Pace) -> Result<Launched> {
    let mut process = sandbox.open(Open { role: Role::Guest, limits, pace }, exec, &[]).await?;
    let listener = process.confined().await?;
    Ok(Launched { listener, ends: std::mem::take(&mut process.ends), process, denials: Denials::default() })
}

pub(super) async fn run(
    sandbox: &Sandbox,
    stage: Stage,
    Launched { mut process, ends, listener, mut denials }: Launched,
    visit: Option<Visit<'_>>,
    limits: &Limits,
    wires: &mut Wires,
) -> Result<ExecOutput> {
    process.connect(visit.as_ref())?;
    let (ending, [stdout, stderr], was_cancelled) = tokio::select! {
        done = attend(&mut process, ends, stage, limits, wires) => done?,
        error = denials.serve(listener, sandbox) => return Err(error),
    };
    let facts = Facts {
        stage,
        limits,
        host: sandbox.host(),
        ending,
        was_cancelled,
        was_starved: process.was_starved,
        was_confined: process.is_confined,
    };
    Ok(facts.into_output(stdout.finish(), stderr.finish(), denials.and_those_of(visit)))
}

async fn attend(
    process: &mut Process,
    mut ends: Ends,
    stage: Stage,
    limits: &Limits,
    wires: &mut Wires,
) -> Result<(Ending, [Capture; 2], bool)> {
    let terminal = process.started().await?;
    if let Some(master) = &terminal {
        ends = Ends::terminal(master).doing("relay the terminal")?;
    }
    // One that died before it was confined may stand for an error, such as a sandbox that could not be built.
    wires.started.take_if(|_| process.is_confined).map(|started| started.send(()));
    let (input, events) = match stage {
        Stage::Run => (std::mem::take(&mut wires.input), wires.events.clone()),
        _ => (Input::Empty, None),
    };
    let mut pump = Pump::new([ends.stdout, ends.stderr], limits.output.unwrap_or(0), events)
        .doing("relay the output")?;
    let feed = async {
        if let Some(stdin) = ends.stdin {
            // A guest need not read its input.
            let _ = stdin.feed(input).await;
        }
        pending().await
    };
    let mut was_cancelled = false;
    let ending = tokio::select! {
        biased;
        ending = process.ending() => ending,
        // Before the input, which must not overtake a resize.
        never = obey(process, terminal.as_ref(), wires, &mut was_cancelled) => never,
        never = feed => never,
        never = relay(process, &mut pump, limits) => never,
    }?;
    wires.started.take().map(|started| started.send(()));
    Ok((ending, pump.finish().await, was_cancelled))
}

/// Moves the output, and kills at an output limit that says so. It never returns.
pub(super) async fn relay<T>(process: &Process, pump: &mut Pump, limits: &Limits) -> T {
    while !(pump.is_over() && limits.on_output_limit == Some(OnOutputLimit::Kill)) {
        pump.turn().await;
    }
    process.steer(Steer::Kill);
    pending().await
}

/// Carries out the caller's orders. It never returns.
async fn obey<T>(
    process: &Process,
    terminal: Option<&OwnedFd>,
    wires: &mut Wires,
    was_cancelled: &mut bool,
) -> T {
    let Some(orders) = &mut wires.orders else { return pending().await };
    // It begins when it is first polled.
    let mut grace = std::pin::pin!(process.sleep(GRACE));
    loop {
        let order = tokio::select! {
            Some(order) = orders.recv() => order,
            () = &mut grace, if *was_cancelled => {
                process.steer(Steer::Kill);
                return pending().await;
            }
            else => return pending().await,
        };
        match (order, terminal) {
            (Order::Signal(signal), _) => process.steer(Steer::Signal(signal)),
            (Order::Cancel, _) if !*was_cancelled => {
                *was_cancelled = true;
                process.steer(Steer::Signal(libc::SIGTERM));
            }
            (Order::Resize(size), Some(terminal)) => {
                let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
                let _ = rustix::termios::tcsetwinsize(terminal, size);
            }
            (Order::Resize(size), None) => wires.resized = Some(size),
            _ => {}
        }
    }
}
