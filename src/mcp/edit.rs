//! The tool that replaces exact text in a file, and changes no other byte.

use std::cmp::Reverse;
use std::ops::Range;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use stockade::{Error, ErrorCode, Result};

use super::files::check_is_text;
use super::{ToolContext, ToolResult};
use crate::console::bad_request;

/// As for a read, so that an edited file can be read again.
const MAX_FILE_BYTES: usize = 64 << 20;
/// The most lines that an error names or quotes.
const MAX_LINES_SHOWN: usize = 10;
/// The most places that are compared with text that was not found.
const MAX_CANDIDATES: usize = 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EditFile {
    path: String,
    /// Exactly as it is in the file, with enough around it to occur only once.
    old_text: String,
    new_text: String,
    /// Replace it wherever it occurs.
    replace_all: Option<bool>,
}

impl EditFile {
    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        let (lock, sandbox) = (context.write_lock.clone().lock_owned().await, context.sandbox.clone());
        let (path, name) = (context.expand_tilde(&self.path), self.path.clone());
        let failed = |cause| Error::new(ErrorCode::Internal, format!("cannot edit the file: {cause}"));
        let bytes = sandbox.read_file(&path).await?;
        let (edited, places) =
            tokio::task::spawn_blocking(move || self.apply(&bytes)).await.map_err(failed)??;
        // A task of its own, because a write that is cancelled would leave half a file.
        let writing = tokio::spawn(async move {
            let _lock = lock;
            sandbox.write_file(path, edited).await
        });
        writing.await.map_err(failed)??;
        result.push_text(&format!("Replaced the text in {name}, {places}"));
        Ok(())
    }

    /// The new content, and in words where it differs.
    fn apply(&self, bytes: &[u8]) -> Result<(Vec<u8>, String)> {
        self.check()?;
        check_is_text(bytes)?;
        // Models write LF whatever the file has. One that gives a CR means the line endings as it gave them.
        let is_literal = self.old_text.contains('\r');
        let text = searchable(bytes, is_literal);
        let (count, places) = self.locate(&text)?;
        let crlf_text = self.new_text.replace("\r\n", "\n").replace('\n', "\r\n");
        let is_crlf_file = is_crlf(bytes) == Some(true);
        let (mut edited, mut copied) = (Vec::new(), 0);
        for range in self.ranges(bytes, &text, is_literal) {
            let takes_crlf = !is_literal && is_crlf(&bytes[range.clone()]).unwrap_or(is_crlf_file);
            edited.extend(&bytes[copied..range.start]);
            edited.extend(if takes_crlf { &crlf_text } else { &self.new_text }.as_bytes());
            copied = range.end;
            if edited.len() + (bytes.len() - copied) > MAX_FILE_BYTES {
                let cause = format!("with {count} replacements the file would be over 64 MiB");
                return Err(Error::new(ErrorCode::TooLarge, cause).with_hint("Edit it with exec"));
            }
        }
        edited.extend(&bytes[copied..]);
        Ok((edited, places))
    }

    fn check(&self) -> Result<()> {
        let refuse = |why: &str, hint| Err(bad_request(why).with_field("old_text").with_hint(hint));
        match &self.old_text {
            old if old.is_empty() => refuse("it is empty", "To make a file, use write_file"),
            old if old.contains('\0') => refuse("it holds a NUL byte", "Edit binary data with run_python"),
            old if *old == self.new_text => {
                refuse("it is the same as new_text", "Give the text as it should be")
            }
            _ => Ok(()),
        }
    }

    /// How often the text occurs, and in words where. It is an error unless that is as the call expects.
    fn locate(&self, text: &str) -> Result<(usize, String)> {
        let old = self.old_text.as_str();
        let (first, last) = text.find(old).zip(text.rfind(old)).ok_or_else(|| self.not_found(text))?;
        let line_of = |at: usize| (text[..at].matches('\n').count() + 1).to_string();
        if first == last {
            return Ok((1, format!("at line {}", line_of(first))));
        }
        let count = text.matches(old).count();
        let mut lines =
            Vec::from_iter(text.match_indices(old).take(MAX_LINES_SHOWN).map(|(at, _)| line_of(at)));
        lines.dedup();
        let (plural, more) =
            (if lines.len() > 1 { "s" } else { "" }, if count > MAX_LINES_SHOWN { " and on" } else { "" });
        let lines = format!("at line{plural} {}{more}", lines.join(", "));
        let places =
            if count == 1 { format!("more than once, {lines}") } else { format!("{count} times, {lines}") };
        match self.replace_all {
            Some(true) => Ok((count, if count == 1 { lines } else { places })),
            _ => Err(bad_request(format!("it occurs {places}"))
                .with_field("old_text")
                .with_hint("Add the lines around the one that you mean, or set replace_all")),
        }
    }

    /// Where in `bytes` each match in `text` is.
    fn ranges(&self, bytes: &[u8], text: &str, is_literal: bool) -> impl Iterator<Item = Range<usize>> {
        let (mut in_text, mut in_bytes) = (0, 0);
        let mut advance = move |to| {
            for _ in in_text..to {
                in_bytes += if !is_literal && bytes[in_bytes..].starts_with(b"\r\n") { 2 } else { 1 };
            }
            in_text = to;
            in_bytes
        };
        text.match_indices(&self.old_text).map(move |(at, old)| advance(at)..advance(at + old.len()))
    }

    /// Quotes the part of the file that is most like the text, since the slip is usually in its spaces.
    fn not_found(&self, text: &str) -> Error {
        let error = bad_request("it is not in the file").with_field("old_text");
        let squeeze = |line: &str| String::from_iter(line.split_whitespace());
        let wanted = self.old_text.lines().map(squeeze).skip_while(String::is_empty);
        let wanted = Vec::from_iter(wanted.take(MAX_LINES_SHOWN));
        let lines_from = |first| text.lines().skip(first).take(wanted.len());
        let score = |first: &usize| {
            lines_from(*first).zip(&wanted).filter(|(line, wanted)| squeeze(line).contains(*wanted)).count()
        };
        let starts = text.lines().enumerate();
        let starts =
            starts.filter(|(_, line)| wanted.first().is_some_and(|first| squeeze(line).contains(first)));
        match starts.map(|(index, _)| index).take(MAX_CANDIDATES).min_by_key(|first| Reverse(score(first))) {
            Some(first) => {
                let quoted = Vec::from_iter(lines_from(first)).join("\n");
                let quoted = &quoted[..quoted.floor_char_boundary(1000)];
                error.with_hint(format!("Match it exactly, spaces too. Line {} on has {quoted:?}", first + 1))
            }
            None => error.with_hint("Read the file again, and copy the text from it"),
        }
    }
}

/// The file as text with a byte for each of its own: NUL for one that is not UTF-8, and LF for a CRLF.
fn searchable(bytes: &[u8], keeps_cr: bool) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| '\0'));
    }
    if keeps_cr { text } else { text.replace("\r\n", "\n") }
}

/// Whether most line endings are CRLF. `None` if there are none.
fn is_crlf(bytes: &[u8]) -> Option<bool> {
    let all = bytes.iter().filter(|byte| **byte == b'\n').count();
    (all > 0).then(|| bytes.windows(2).filter(|pair| pair == b"\r\n").count() * 2 > all)
}
