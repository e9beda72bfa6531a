//! Unified diffs, applied whole or not at all.
//!
//! `parse`, `header`, `hunk` and `merge` are pure. `target` settles which file each part means, `plan`
//! writes every result to a temporary file, and `commit` renames those into place. The parser is our own
//! because the libraries refuse a hunk whose header miscounts.

mod commit;
mod header;
pub(crate) mod hunk;
pub(crate) mod merge;
pub(crate) mod parse;
mod plan;
mod target;

use std::io::Read;
use std::os::unix::net::UnixStream;

use crate::fs::stream::{TransferError, send_reply};
use crate::wire::files::{Change, ChangeReply};

pub(super) fn serve(mut stream: &UnixStream, length: usize) -> Result<(), TransferError> {
    let mut text = vec![0; length];
    stream.read_exact(&mut text)?;
    let (changes, files) = plan::prepare(&parse::sections(&text)?)?;
    commit::all(&files)?;
    for Change { path, kind, from } in changes {
        let reply: ChangeReply = (path.into(), kind, from.map(Into::into));
        send_reply(&mut stream, &reply)?;
    }
    Ok(())
}

/// The start of a line, safe to print.
fn quote(line: &[u8]) -> String {
    const SHOWN: usize = 120;
    let start = String::from_utf8_lossy(line.get(..SHOWN).unwrap_or(line));
    format!("{start:?}{}", if line.len() > SHOWN { "…" } else { "" })
}

fn without_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}
