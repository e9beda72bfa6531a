//! Relays a running program's output to the caller, and the caller's signals to the program.

use stockade::{Child, Chunk, Event, ExecOutput, Output, Result, Stage};

use super::missing::Tail;
use super::printer::{Payload, Printer};
use super::terminal::{self, RawMode};
use crate::cli::signals::Signals;
use crate::console::StdStream;

/// How much of each stream is shown while the program runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Streaming {
    All,
    /// Up to this many bytes. The rest of the kept output is printed when the program ends.
    First(u64),
    Nothing,
}

/// Also returns the ends of stderr and stdout.
pub async fn until_end(
    mut child: Child,
    streaming: Streaming,
    mut raw: Option<&mut RawMode>,
    printer: &mut Printer,
    signals: &mut Signals,
) -> Result<(ExecOutput, [Tail; 2])> {
    let live = match streaming {
        Streaming::All => u64::MAX,
        Streaming::First(bytes) => bytes,
        Streaming::Nothing => 0,
    };
    let (mut stdout_left, mut stderr_left) = (live, live);
    let [mut stdout_tail, mut stderr_tail] = <[Tail; 2]>::default();
    let mut has_failed = false;
    loop {
        let (has_capacity, is_stopping) = (printer.has_capacity(), signals.status().is_some());
        let stall_timeout = signals.stall_timeout();
        tokio::select! {
            biased;
            () = signals.next() => if is_stopping { kill(&child)? } else { child.cancel() },
            () = printer.progress() => if !has_failed && printer.failure().is_some() {
                has_failed = true;
                kill(&child)?;
            },
            (rows, columns) = terminal::resized(raw.as_deref_mut()) => child.resize(rows, columns),
            event = child.next_event(), if has_capacity => match event {
                Some(Event::Stdout(chunk)) => {
                    stdout_tail.push(chunk.bytes());
                    printer.write(StdStream::Stdout, take_up_to(&mut stdout_left, chunk));
                }
                Some(Event::Stderr(chunk)) => {
                    stderr_tail.push(chunk.bytes());
                    printer.write(StdStream::Stderr, take_up_to(&mut stderr_left, chunk));
                }
                Some(_) => {}
                None => break,
            },
            () = stall_timeout, if !has_capacity => printer.abandon(),
        }
    }
    let out = child.wait().await?;
    match streaming {
        Streaming::Nothing => {}
        // Only the run stage streams, and stdout is for the program alone.
        _ if out.stage != Stage::Run => {
            printer.write(StdStream::Stderr, unstreamed(&out.stdout, 0));
            printer.write(StdStream::Stderr, unstreamed(&out.stderr, 0));
        }
        Streaming::First(_) => {
            printer.write(StdStream::Stdout, unstreamed(&out.stdout, live - stdout_left));
            printer.write(StdStream::Stderr, unstreamed(&out.stderr, live - stderr_left));
        }
        Streaming::All => {}
    }
    Ok((out, [stderr_tail, stdout_tail]))
}

/// The rest of the tree dies with the main process.
fn kill(child: &Child) -> Result<()> {
    child.cancel();
    child.signal(libc::SIGKILL)
}

fn take_up_to(left: &mut u64, chunk: Chunk) -> Payload {
    let length = chunk.bytes().len().min(usize::try_from(*left).unwrap_or(usize::MAX));
    *left -= length as u64;
    Payload::Chunk(chunk, length)
}

/// The kept output after its first `streamed` bytes, with a marker line where it was truncated.
fn unstreamed(output: &Output, streamed: u64) -> Payload {
    let (head, tail) = output.halves();
    let mut unstreamed =
        usize::try_from(streamed).ok().and_then(|at| head.get(at..)).unwrap_or_default().to_vec();
    if output.is_truncated() {
        let newline = if head.last().is_none_or(|byte| *byte == b'\n') { "" } else { "\n" };
        let missing = output.written() - output.bytes().len() as u64;
        unstreamed.extend(format!("{newline}[... {missing} bytes truncated ...]\n").bytes());
    }
    unstreamed.extend(tail);
    Payload::Bytes(unstreamed)
}
