//! Passes a running program's output on, and the caller's signals back.

use stockade::{Child, Chunk, Event, ExecOutput, Output, Result, Stage};

use super::printer::{Piece, Printer};
use super::signals::Signals;
use super::terminal::{self, Raw};
use crate::console::Stream;

/// How much of each stream is shown while the program runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    All,
    /// This many bytes. What else was kept follows at the end.
    First(u64),
    Nothing,
}

pub async fn until_end(
    mut child: Child,
    shown: Shown,
    mut raw: Option<&mut Raw>,
    printer: &mut Printer,
    signals: &mut Signals,
) -> Result<ExecOutput> {
    let live = match shown {
        Shown::All => u64::MAX,
        Shown::First(bytes) => bytes,
        Shown::Nothing => 0,
    };
    let (mut stdout_room, mut stderr_room) = (live, live);
    let mut has_failed = false;
    loop {
        let (has_room, is_stopping) = (printer.has_room(), signals.status().is_some());
        let patience = signals.patience();
        tokio::select! {
            biased;
            () = signals.next() => if is_stopping { kill(&child)? } else { child.cancel() },
            () = printer.progress() => if !has_failed && printer.failure().is_some() {
                has_failed = true;
                kill(&child)?;
            },
            (rows, columns) = terminal::resized(raw.as_deref_mut()) => child.resize(rows, columns),
            event = child.next_event(), if has_room => match event {
                Some(Event::Stdout(chunk)) => printer.write(Stream::Stdout, within(&mut stdout_room, chunk)),
                Some(Event::Stderr(chunk)) => printer.write(Stream::Stderr, within(&mut stderr_room, chunk)),
                Some(_) => {}
                None => break,
            },
            () = patience, if !has_room => printer.abandon(),
        }
    }
    let out = child.wait().await?;
    match shown {
        Shown::Nothing => {}
        // Only the run stage streams, and stdout is for the program alone.
        _ if out.stage != Stage::Run => {
            printer.write(Stream::Stderr, rest(&out.stdout, 0));
            printer.write(Stream::Stderr, rest(&out.stderr, 0));
        }
        Shown::First(_) => {
            printer.write(Stream::Stdout, rest(&out.stdout, live - stdout_room));
            printer.write(Stream::Stderr, rest(&out.stderr, live - stderr_room));
        }
        Shown::All => {}
    }
    Ok(out)
}

/// The rest of the tree dies with the main process.
fn kill(child: &Child) -> Result<()> {
    child.cancel();
    child.signal(libc::SIGKILL)
}

fn within(room: &mut u64, chunk: Chunk) -> Piece {
    let length = chunk.bytes().len().min(usize::try_from(*room).unwrap_or(usize::MAX));
    *room -= length as u64;
    Piece::Chunk(chunk, length)
}

/// What was kept of a stream after its first `streamed` bytes, with a line where some are missing.
fn rest(output: &Output, streamed: u64) -> Piece {
    let (head, tail) = output.halves();
    let mut rest = usize::try_from(streamed).ok().and_then(|at| head.get(at..)).unwrap_or_default().to_vec();
    if output.is_truncated() {
        let newline = if head.last().is_none_or(|byte| *byte == b'\n') { "" } else { "\n" };
        let missing = output.written() - output.bytes().len() as u64;
        rest.extend(format!("{newline}[... {missing} bytes truncated ...]\n").bytes());
    }
    rest.extend(tail);
    Piece::Bytes(rest)
}
