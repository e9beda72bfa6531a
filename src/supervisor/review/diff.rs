//! A set of changes as text for a person. Nothing that a guest chose can act on a terminal or pass for a heading.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use similar::{Algorithm, ChangeTag};

use super::selection::kind_of;
use super::warnings;
use crate::fs::record::{self, Record};
use crate::wire::review::{Entry, Index, MAX_SHOWN_BYTES, State};
use crate::{ChangeKind, Error, Result};

const MAX_BYTES: usize = 256 << 20;
const CONTEXT_LINES: usize = 3;
/// After this, differences are still shown in full, but not in the fewest lines.
const SEARCH_TIME: Duration = Duration::from_secs(5);
/// A NUL byte does not keep a shell from running a file. So up to this size, one that is flagged or starts as text is
/// shown all the same, and so is any that was text before.
const MAX_SHOWN_BINARY: usize = 64 << 10;

pub(super) fn of(record: &Record, selected: &[bool]) -> Result<String> {
    let (mut out, deadline) = (String::new(), Instant::now() + SEARCH_TIME);
    for (entry, _) in record.index.entries.iter().zip(selected).filter(|(_, is_selected)| **is_selected) {
        out += &heading(&record.index, entry);
        out += &contents(record, entry, deadline)?;
        if out.len() > MAX_BYTES {
            return Err(Error::too_large(format!("the diff is over {} MiB", MAX_BYTES >> 20))
                .with_hint("Name some of the paths"));
        }
    }
    Ok(out)
}

fn heading(index: &Index, entry: &Entry) -> String {
    let (before, after) = (describe(&entry.before), describe(&entry.after));
    let (word, detail) = match kind_of(entry) {
        ChangeKind::Created => ("created", after),
        ChangeKind::Deleted => ("deleted", before),
        _ if before == after => ("modified", after),
        _ => ("modified", format!("{before} -> {after}")),
    };
    let mut lines = vec![format!("{word} {} ({detail})", name(index, entry.path.as_ref()))];
    let first_name = entry.first_name.iter().filter(|first| **first != entry.path);
    lines.extend(first_name.map(|first| format!("a hard link to {}", name(index, first.as_ref()))));
    lines.extend(warnings::of(index, entry).map(|text| format!("! warning: {text}")));
    lines.extend(entry.obstacle.map(|obstacle| format!("! conflict: {}", obstacle.text())));
    lines.join("\n") + "\n"
}

fn describe(state: &State) -> String {
    match state {
        State::Absent => "nothing".into(),
        State::Folder { mode } => format!("folder, mode {mode:03o}"),
        State::File { mode, size, .. } => format!("file, mode {mode:03o}, {size} bytes"),
        State::Link(target) => format!("link to {}", quoted(target.as_bytes())),
        State::Fifo { mode } => format!("FIFO, mode {mode:03o}"),
        State::Other => "socket or device".into(),
    }
}

/// With several folders, it is the host's whole path.
fn name(index: &Index, path: &Path) -> String {
    match (index.folders.len(), record::split(path).1.as_os_str().as_bytes()) {
        (1, b"") => ".".into(),
        (1, relative) => quoted(relative),
        _ => quoted(index.host_path(path).as_os_str().as_bytes()),
    }
}

fn contents(record: &Record, entry: &Entry, deadline: Instant) -> Result<String> {
    let content_of = |state: &State| match state {
        State::File { size: size @ 1.., digest, .. } => Some((*size, *digest)),
        _ => None,
    };
    if content_of(&entry.before) == content_of(&entry.after) {
        return Ok(String::new());
    }
    let is_flagged = warnings::of(&record.index, entry).is_some();
    let is_shown = |bytes: &[u8]| {
        let first_line = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let starts_as_text = !first_line.contains(&0) && str::from_utf8(first_line).is_ok();
        !bytes.contains(&0)
            || entry.old_content.is_some()
            || (is_flagged || starts_as_text) && bytes.len() <= MAX_SHOWN_BINARY
    };
    let new = match read(record, Some(entry.content), &entry.after)? {
        Some(bytes) if is_shown(&bytes) => bytes,
        Some(_) => return Ok("The new content is binary, and is not shown\n".into()),
        None => {
            return Ok(format!("The new content is over {} MiB, and is not shown\n", MAX_SHOWN_BYTES >> 20));
        }
    };
    let old = read(record, entry.old_content, &entry.before)?;
    let mut out = String::from(if old.is_none() {
        "The old content is binary or large, and is not shown\n"
    } else {
        ""
    });
    let hunks = hunks(&old.unwrap_or_default(), &new, deadline);
    if !hunks.is_empty() {
        let name = name(&record.index, entry.path.as_ref());
        let side = |state| if matches!(state, &State::File { .. }) { &name } else { "/dev/null" };
        _ = write!(out, "--- {}\n+++ {}\n{hunks}", side(&entry.before), side(&entry.after));
    }
    Ok(out)
}

/// `None` if it is too large, or was not kept. Anything but a file is empty.
fn read(record: &Record, offset: Option<u64>, state: &State) -> Result<Option<Vec<u8>>> {
    let State::File { size: size @ 1.., .. } = state else { return Ok(Some(Vec::new())) };
    let length = usize::try_from(*size).ok().filter(|_| *size <= MAX_SHOWN_BYTES);
    let Some((offset, length)) = offset.zip(length) else { return Ok(None) };
    let mut bytes = Vec::with_capacity(length);
    record.content(offset, state, |at, chunk| {
        bytes.resize(usize::try_from(at).unwrap_or(length), 0);
        bytes.extend_from_slice(chunk);
        Ok(())
    })?;
    bytes.resize(length, 0);
    Ok(Some(bytes))
}

fn hunks(old: &[u8], new: &[u8], deadline: Instant) -> String {
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
    let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(deadline));
    let mut out = String::new();
    for hunk in similar::group_diff_ops(steps, CONTEXT_LINES) {
        let Some((first, last)) = hunk.first().zip(hunk.last()) else { continue };
        let span = |start: usize, end: usize| {
            format!("{},{}", start + usize::from(end > start), end.saturating_sub(start))
        };
        let (before, after) = (
            span(first.old_range().start, last.old_range().end),
            span(first.new_range().start, last.new_range().end),
        );
        _ = writeln!(out, "@@ -{before} +{after} @@");
        for change in hunk.iter().flat_map(|step| step.iter_changes(&old, &new)) {
            out.push(match change.tag() {
                ChangeTag::Equal => ' ',
                ChangeTag::Delete => '-',
                ChangeTag::Insert => '+',
            });
            let line = change.value().strip_suffix(b"\n");
            escape(line.unwrap_or(change.value()), |it| it == '\t' || is_visible(it), &mut out);
            out += if line.is_some() { "\n" } else { "\n\\ No newline at end of file\n" };
        }
    }
    out
}

/// A name that has a space or needs an escape is in quotes, so that its end is clear.
fn quoted(name: &[u8]) -> String {
    let mut text = String::new();
    escape(name, |it| is_visible(it) && !matches!(it, '"' | '\\'), &mut text);
    if text.contains([' ', '\\']) { format!("\"{text}\"") } else { text }
}

fn escape(bytes: &[u8], is_plain: impl Fn(char) -> bool, out: &mut String) {
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_plain(character) { out.push(character) } else { out.extend(character.escape_default()) }
        }
        out.extend(chunk.invalid().escape_ascii().map(char::from));
    }
}

/// Not a control character, a line separator, or one of Unicode's `Default_Ignorable_Code_Point`s.
fn is_visible(character: char) -> bool {
    let is_hidden = matches!(
        character,
        '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}'
            | '\u{34f}' | '\u{115f}'..='\u{1160}' | '\u{17b4}'..='\u{17b5}' | '\u{180b}'..='\u{180f}' | '\u{3164}'
            | '\u{fe00}'..='\u{fe0f}' | '\u{ffa0}' | '\u{fff0}'..='\u{fff8}' | '\u{1bca0}'..='\u{1bca3}'
            | '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}'
    );
    !character.is_control() && !is_hidden
}
