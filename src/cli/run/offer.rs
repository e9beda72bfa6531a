//! The end of a run with `--review`: what is held back, and on a terminal, the offer to apply it.

use rustix::event::PollFlags;
use rustix::stdio::{stderr, stdin};
use rustix::termios::{QueueSelector, isatty, tcflush, tcgetpgrp};
use stockade::{ChangeStore, Changes, Result};

use super::printer::{Payload, Printer};
use super::terminal::RESET;
use crate::cli::changes::apply;
use crate::cli::signals::Signals;
use crate::console::{self, StdStream, changes};

const QUESTION: &str = "stockade: [s]how, [a]pply, [d]iscard, or [k]eep for later? ";
/// The character set, the scrolling region and the palette.
const RESET_DISPLAY: &[u8] = b"\x1b(B\x0f\x1b7\x1b[r\x1b8\x1b]104\x07\x1b]110\x07\x1b]111\x07";
/// A terminal's longest line.
const MAX_ANSWER: usize = 4096;

pub async fn report(
    store: &ChangeStore,
    held: &Changes,
    printer: &mut Printer,
    signals: &mut Signals,
) -> Result<()> {
    let Some(id) = &held.id else {
        printer.print_note("the run left no changes to review");
        return Ok(());
    };
    let is_asked = signals.status().is_none() && has_person();
    if isatty(stderr()) {
        // The guest may have left the terminal hiding text.
        printer.write(StdStream::Stderr, Payload::Bytes([RESET, RESET_DISPLAY].concat()));
    }
    printer.print_note(&format!("held back {}:", changes::extent(held)));
    changes::summary(held).iter().for_each(|line| printer.print_note(line));
    let outcome = if is_asked { offer(store, held, id, printer, signals).await } else { Ok(false) };
    if outcome != Ok(true) {
        printer.print_note(&format!(
            "see them with `stockade changes show {id}`, and then apply all or some paths, or discard them"
        ));
    }
    outcome.map(drop)
}

/// A background job would be stopped for reading its terminal.
fn has_person() -> bool {
    isatty(stderr()) && tcgetpgrp(stdin()).is_ok_and(|group| group == rustix::process::getpgrp())
}

/// Returns whether the changes were applied or discarded.
async fn offer(
    store: &ChangeStore,
    held: &Changes,
    id: &str,
    printer: &mut Printer,
    signals: &mut Signals,
) -> Result<bool> {
    loop {
        match ask(printer, signals).await.as_str() {
            "s" | "show" => {
                printer.write(StdStream::Stderr, changes::shown(held, &store.diff(id, &[]).await?).into());
            }
            "a" | "apply" | "y" | "yes" => {
                let applied = apply(store, id, &[], signals).await?;
                printer.print_note(&format!("applied {}", changes::extent(&applied)));
                return Ok(true);
            }
            "d" | "discard" => return store.discard(id).await.map(|()| true),
            "" | "k" | "keep" | "n" | "no" => return Ok(false),
            _ => {
                printer.print_note("answer with one letter. To apply some paths, keep the changes for later")
            }
        }
    }
}

/// The end of the input and a signal are empty answers.
async fn ask(printer: &mut Printer, signals: &mut Signals) -> String {
    printer.flush(signals).await;
    // What was typed for the program is no answer, nor is the terminal's reply to a query of the guest's.
    let is_ready = signals.status().is_none() && tcflush(stdin(), QueueSelector::IFlush).is_ok();
    if !is_ready || StdStream::Stderr.write(QUESTION.as_bytes()).is_err() {
        return String::new();
    }
    let read = tokio::task::spawn_blocking(|| {
        let mut line = vec![0; MAX_ANSWER];
        let length = console::when_ready(stdin(), PollFlags::IN, || rustix::io::read(stdin(), &mut line[..]));
        String::from_utf8_lossy(&line[..length.unwrap_or(0)]).trim().to_lowercase()
    });
    tokio::select! {
        answer = read => answer.unwrap_or_default(),
        () = signals.next() => String::new(),
    }
}
