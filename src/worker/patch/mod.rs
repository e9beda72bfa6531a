//! Unified diffs and `*** Begin Patch` envelopes, applied whole or not at all.
//!
//! `parse` and `envelope` split a patch into sections, with `header`, `hunk`, `extent` and `prose`. `search` and
//! `anchor` find each hunk's place, and `merge` makes the new content. All of those are pure. `target` settles
//! which file each section means, `plan` writes every result to a temporary file, and `commit` renames those into
//! place. The parser is our own because the libraries refuse a hunk whose header miscounts.

mod anchor;
mod commit;
mod envelope;
mod extent;
mod header;
pub(crate) mod hunk;
pub(crate) mod merge;
pub(crate) mod parse;
mod plan;
mod prose;
mod search;
mod target;

use std::io::Read;
use std::os::unix::net::UnixStream;

use std::path::Path;

use crate::Error;
use crate::fs::stream::{TransferError, send_reply};
use crate::wire::files::{Change, ChangeReply};

const BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) fn serve(mut stream: &UnixStream, workspace: &Path, length: usize) -> Result<(), TransferError> {
    let mut text = vec![0; length];
    stream.read_exact(&mut text)?;
    let (changes, files) = plan::prepare(workspace, &parse::sections(&text)?)?;
    commit::all(workspace, &files)?;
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

fn at_line(number: usize, line: &[u8], why: &str) -> Error {
    Error::request(format!("line {number} of the patch, {}, {why}", quote(line)))
}

/// A file's line without its ending.
fn bare(line: &[u8]) -> &[u8] {
    without_cr(line.strip_suffix(b"\n").unwrap_or(line))
}

fn indent(line: &[u8]) -> usize {
    line.len() - line.trim_ascii_start().len()
}

fn without_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}
