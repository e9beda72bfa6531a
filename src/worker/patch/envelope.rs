//! The `*** Begin Patch` format, which OpenAI's models write. It has its own file headers, and a diff's hunks.

use super::header::whole_name;
use super::hunk::{Hunk, is_empty, starts_file};
use super::parse::{Action, Reader, Section, changes_nothing, in_hunk};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Marker {
    File(Action),
    MoveTo,
    EndOfFile,
    EndPatch,
}

/// `*** Begin Patch` is not among them, because it says nothing that the first file's header does not.
const MARKERS: [(&str, Marker); 7] = [
    ("*** Update File:", Marker::File(Action::Edit)),
    ("*** Add File:", Marker::File(Action::Create)),
    ("*** Delete File:", Marker::File(Action::Delete)),
    ("*** Move to:", Marker::MoveTo),
    ("*** End of File", Marker::EndOfFile),
    ("*** End Patch", Marker::EndPatch),
    ("*** End of Patch", Marker::EndPatch),
];

impl Marker {
    /// The marker that starts the line, and the rest of the line.
    pub fn parse(line: &[u8]) -> Option<(Self, &[u8])> {
        MARKERS.iter().find_map(|(text, marker)| {
            let (start, rest) = line.split_at_checked(text.len())?;
            let rest = rest.trim_ascii();
            let rest = rest.strip_suffix(b" ***").unwrap_or(rest);
            start.eq_ignore_ascii_case(text.as_bytes()).then_some((*marker, rest))
        })
    }
}

/// The action and the name in the file header that starts the lines, unless it only repeats a diff's header.
pub(super) fn file_header<'a>(lines: &[&'a [u8]]) -> Option<(Action, &'a [u8])> {
    let (first, after) = lines.split_first()?;
    let (Marker::File(action), name) = Marker::parse(first)? else { return None };
    let names = |line: &&[u8]| matches!(line.trim_ascii_end().strip_suffix(name), Some([.., b' ' | b'/']));
    let is_repeated = match after {
        [line, ..] if line.starts_with(b"diff --git ") => names(line),
        _ => starts_file(after) && after[..2].iter().any(names),
    };
    (!is_repeated).then_some((action, name))
}

impl<'a> Reader<'_, 'a> {
    /// Reads the section that starts with this file header.
    pub(super) fn envelope_section(
        &mut self,
        section: &mut Section<'a>,
        (action, name): (Action, &[u8]),
    ) -> Result<()> {
        let name = Some(whole_name(name)?);
        (section.action, section.old, section.new, section.is_settled) = (action, name.clone(), name, true);
        self.skip(1);
        // The loop would skip the blank lines that start a new file.
        if action == Action::Create && !self.rest.is_empty() {
            self.envelope_hunk(section)?;
        }
        loop {
            self.skip(self.rest.iter().take_while(|line| is_empty(line)).count());
            let Some(line) = self.rest.first() else {
                return Err(Error::request(
                    "the patch ends with no \"*** End Patch\" line, so it may be cut off",
                )
                .with_hint("Send it whole"));
            };
            match Marker::parse(line) {
                None => {
                    self.envelope_hunk(section)?;
                    continue;
                }
                Some((Marker::MoveTo, name)) if section.action == Action::Edit => {
                    section.new = Some(whole_name(name)?);
                    section.action = if section.new == section.old { Action::Edit } else { Action::Rename };
                }
                Some((Marker::MoveTo, _)) => return Err(self.refuse("follows no \"*** Update File:\" line")),
                Some((Marker::EndOfFile, _)) => {
                    section.hunks.last_mut().into_iter().for_each(|hunk| hunk.is_at_end = true);
                }
                Some((Marker::File(_) | Marker::EndPatch, _)) => break,
            }
            self.skip(1);
        }
        // A hunk of context alone shows where the next one goes.
        if section.action == Action::Edit && !section.hunks.iter().any(Hunk::has_changes) {
            return Err(match section.hunks.first() {
                Some(hunk) => in_hunk(0, hunk.line_number)(changes_nothing()),
                None => changes_nothing(),
            });
        }
        self.check_no_change_follows()
    }

    fn envelope_hunk(&mut self, section: &mut Section<'a>) -> Result<()> {
        let hunk = self.hunk(section, true)?;
        section.hunks.extend((!hunk.lines.is_empty()).then_some(hunk));
        Ok(())
    }
}
