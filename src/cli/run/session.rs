//! One run, from the policy to the exit status.

use stockade::{
    Child, Error, ErrorCode, ExecOutput, Forward, Limits, Policy, Result, Sandbox, Stage, Stockade, Task,
};

use super::files;
use super::missing::Request;
use super::printer::{Payload, Printer};
use super::relay::{self, Streaming};
use super::terminal::RawMode;
use super::{RunOptions, explain, input, missing, offer};
use crate::cli::progress;
use crate::cli::signals::Signals;
use crate::console::{self, EXIT_FAILED, StdStream};
use crate::logging::LogLevel;

struct StartedRun {
    /// Only if files go in or out, or a port is published.
    sandbox: Option<Sandbox>,
    forwards: Vec<Forward>,
    child: Child,
    raw: Option<RawMode>,
    /// Dropping it takes stdin back from the program.
    input: Option<std::io::PipeWriter>,
}

pub async fn execute(task: Task, options: &RunOptions) -> Result<u8> {
    // Off by default, since stderr is the guest's.
    options.log.install(LogLevel::Off)?;
    let mut policy = options.policy.load()?;
    if options.is_interactive() && options.policy.policy.is_none() && options.policy.timeout.is_none() {
        policy = policy.limits(Limits::new().timeout(std::time::Duration::MAX));
    }
    let streaming = streaming(options, &policy);
    if streaming == Streaming::All {
        // What is streamed in full need not be kept as well.
        policy = policy.limits(Limits::new().output(0));
    }
    let stockade = options.host.builder().build().await?;
    let mut printer = Printer::default();
    let mut signals = Signals::watch()?;
    let status = tokio::select! {
        biased;
        started = start(&stockade, &policy, task.clone(), options) => started,
        () = signals.next() => Err(interrupted("before the program started")),
    };
    let status = match status {
        Ok(started) => {
            let request = Request { stockade: &stockade, policy: &policy, task: &task };
            relay_and_report(started, request, streaming, options, &mut printer, &mut signals).await
        }
        Err(error) => Err(error),
    };
    // After an error or a signal, a command may have had no result.
    if status.is_ok() && signals.status().is_none() {
        stockade.leave().await;
    } else {
        stockade.shutdown().await;
    }
    printer.flush(&mut signals).await;
    let status = status.unwrap_or_else(|error| console::report_error(&error, options.json));
    match (signals.status(), printer.failure()) {
        (Some(status), _) => Ok(status),
        (None, Some((stream, cause))) => stream.status_after(cause),
        (None, None) => Ok(status),
    }
}

/// Streams everything unless the user chose an output limit, so that a pipeline loses no bytes to the
/// default.
fn streaming(options: &RunOptions, policy: &Policy) -> Streaming {
    let cap = |policy: &Policy| {
        let limits = policy.limits_of(Stage::Run);
        (limits.output.unwrap_or(0), limits.on_output_limit)
    };
    // Truncating a terminal's output would garble the screen.
    let is_screen = options.tty && cap(policy).1 == cap(&Policy::default()).1;
    if options.json {
        Streaming::Nothing
    } else if options.policy.output_limit.is_none() && (is_screen || cap(policy) == cap(&Policy::default())) {
        Streaming::All
    } else {
        Streaming::First(cap(policy).0.div_ceil(2))
    }
}

async fn start(stockade: &Stockade, policy: &Policy, task: Task, options: &RunOptions) -> Result<StartedRun> {
    progress::pull_ahead(stockade, policy).await?;
    let mut forwards = Vec::new();
    let (sandbox, mut child) =
        if options.file.is_empty() && options.out.is_none() && options.publish.is_empty() {
            // This is faster, because the command is sent while the sandbox is still being built.
            (None, progress::installing(&options.package, stockade.spawn(policy, task)).await?)
        } else {
            let manifest = files::manifest(&options.file)?;
            let sandbox = progress::installing(&options.package, stockade.sandbox_for(policy, &task)).await?;
            sandbox.seed(&manifest).await?;
            for mut port in options.publish.iter().copied() {
                forwards.push(port.open(&sandbox).await?);
                console::print_note(&port.announcement());
            }
            // Last, so that a request that is refused leaves no folder behind.
            options
                .out
                .iter()
                .try_for_each(|folder| sandbox.prepare_export(folder))
                .map_err(files::name_out_option)?;
            let child = sandbox.spawn(task).await?;
            (Some(sandbox), child)
        };
    let raw = options.is_interactive().then(RawMode::enter).transpose()?;
    let pass_through = |guest| input::pass_through(guest, raw.is_some(), policy.has_review());
    let input = child.stdin.take().map(pass_through).transpose()?.flatten();
    Ok(StartedRun { sandbox, forwards, child, raw, input })
}

async fn relay_and_report(
    StartedRun { sandbox, forwards: _forwards, child, mut raw, input }: StartedRun,
    request: Request<'_>,
    streaming: Streaming,
    options: &RunOptions,
    printer: &mut Printer,
    signals: &mut Signals,
) -> Result<u8> {
    let (out, tails) = relay::until_end(child, streaming, raw.as_mut(), printer, signals).await?;
    drop(input);
    let (stockade, has_lost_changes) =
        (request.stockade, request.policy.has_review() && out.changes.is_none());
    if raw.is_some() {
        if out.status != stockade::Status::Exited && rustix::termios::isatty(rustix::stdio::stdout()) {
            printer.write(StdStream::Stdout, Payload::Bytes(super::terminal::RESET.into()));
        }
        printer.flush(signals).await;
        drop(raw);
    }
    let is_explained = signals.status().is_none() && printer.failure().is_none();
    if is_explained || has_lost_changes {
        explain::notes(&out, streaming == Streaming::All).iter().for_each(|note| printer.print_note(note));
    }
    if is_explained {
        explain::loopback_hint(&out, options).iter().for_each(|note| printer.print_note(note));
        tokio::select! {
            biased;
            notes = missing::notes(request, &out, tails) => notes.iter().for_each(|note| printer.print_note(note)),
            () = signals.next() => {}
        }
    }
    let exported = match options.out.as_ref().zip(sandbox) {
        Some((folder, sandbox)) => tokio::select! {
            exported = sandbox.export(folder) => exported.map(drop).map_err(files::name_out_option),
            () = signals.next() => Err(interrupted("while the files were copied out")),
        },
        None => Ok(()),
    };
    if options.json {
        printer.write(StdStream::Stdout, json(&out, exported.as_ref().err(), options.base64)?.into());
    } else if let Err(error) = &exported {
        printer.print_note(&error.to_string());
    }
    if let Some(changes) = out.changes.as_ref().filter(|_| !options.json) {
        offer::report(&stockade.change_store(), changes, printer, signals).await?;
    }
    if has_lost_changes {
        return Ok(EXIT_FAILED);
    }
    Ok(exported.map_or(EXIT_FAILED, |()| u8::try_from(out.exit_code).unwrap_or(EXIT_FAILED)))
}

/// If `--out` fails after the run, the error object includes the result, which would otherwise be lost.
fn json(out: &ExecOutput, error: Option<&Error>, base64: bool) -> Result<String> {
    fn line(result: impl serde::Serialize, error: Option<&Error>) -> Result<String> {
        let Some(error) = error else { return console::json_line(&result) };
        let mut object = console::error_object(error);
        object["result"] = serde_json::json!(result);
        console::json_line(&object)
    }
    if base64 { line(out.with_base64(), error) } else { line(out, error) }
}

fn interrupted(when: &str) -> Error {
    Error::new(ErrorCode::Internal, format!("interrupted {when}"))
}
