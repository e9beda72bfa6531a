//! Applying hunks to a file's bytes. Every old line must match, at one unambiguous position.

use std::ops::Range;

use super::hunk::{Hunk, HunkLine, Sign};
use super::parse::{Section, cut_short, in_hunk};
use super::{quote, without_cr};
use crate::{Error, Result};

const MAX_LINES: usize = 1_000_000;

/// The work that one patch may still cause. A step is about the comparison of two short lines.
pub(crate) struct SearchBudget(usize);

impl SearchBudget {
    pub fn full() -> Self {
        Self(50_000_000)
    }

    pub fn spend(&mut self, steps: usize) -> Result<()> {
        let why = "it takes too much work";
        self.0 = self.0.checked_sub(steps).ok_or_else(|| {
            Error::too_large(why).with_hint("Split the patch, and give each hunk its right line numbers")
        })?;
        Ok(())
    }
}

/// A hunk without its outer context, which hunks may share, and the file's lines that it covers.
struct Edit<'h> {
    index: usize,
    covers: Range<usize>,
    lines: &'h [HunkLine<'h>],
    /// Whether added lines end in CR, if the patch and the file disagree on that.
    needs_cr: Option<bool>,
}

pub(crate) fn apply(content: &[u8], section: &Section<'_>, budget: &mut SearchBudget) -> Result<Vec<u8>> {
    let file: Vec<_> = content.split_inclusive(|byte| *byte == b'\n').take(MAX_LINES + 1).collect();
    if file.len() > MAX_LINES {
        return Err(Error::too_large(format!("it has more than {MAX_LINES} lines"))
            .with_hint("Change it with a command"));
    }
    budget.spend(file.len())?;
    let mut search =
        Search { file: &file, budget, is_generated: section.is_generated, shift: 0, previous: None };
    let mut edits = Vec::new();
    for (index, hunk) in section.hunks.iter().enumerate() {
        let at = search.place(hunk).map_err(in_hunk(index, hunk.line_number))?;
        edits.push(Edit::new(index, hunk, &file, at));
    }
    edits.sort_by_key(|edit| edit.covers.start);
    for (first, second) in edits.iter().zip(edits.iter().skip(1)) {
        if second.covers.start < first.covers.end || second.covers.start == first.covers.start {
            let error =
                Error::request(format!("it overlaps hunk {}", first.index + 1)).with_hint("Join the two");
            return Err(in_hunk(second.index, section.hunks[second.index].line_number)(error));
        }
    }
    let (mut merged, mut next) = (Vec::with_capacity(content.len()), 0);
    for edit in &edits {
        file[next..edit.covers.start].iter().for_each(|line| merged.extend_from_slice(line));
        edit.write(&file, &mut merged);
        next = edit.covers.end;
    }
    file[next..].iter().for_each(|line| merged.extend_from_slice(line));
    Ok(merged)
}

impl<'h> Edit<'h> {
    fn new(index: usize, hunk: &'h Hunk<'h>, file: &[&[u8]], at: usize) -> Self {
        let is_context = |line: &&HunkLine<'_>| line.sign == Sign::Keep;
        let before = hunk.lines.iter().take_while(is_context).count();
        let after = hunk.lines.iter().rev().take_while(is_context).count();
        // A blank line may have lost its CR with its space, so others are better evidence.
        let mut ended = hunk.old().zip(&file[at..]).filter(|(_, found)| found.ends_with(b"\n")).peekable();
        let first = ended.peek().copied();
        let needs_cr = match ended.find(|(line, _)| !line.text.is_empty()).or(first) {
            Some((line, found)) => Some(is_crlf(found)).filter(|cr| *cr != line.text.ends_with(b"\r")),
            None => file.first().is_some_and(|line| is_crlf(line)).then_some(true),
        };
        Self {
            index,
            covers: at + before..at + hunk.old().count() - after,
            lines: &hunk.lines[before..hunk.lines.len() - after],
            needs_cr,
        }
    }

    fn write(&self, file: &[&[u8]], merged: &mut Vec<u8>) {
        let mut old = file[self.covers.clone()].iter().copied();
        for line in self.lines {
            match line.sign {
                Sign::Remove => drop(old.next()),
                Sign::Keep => merged.extend_from_slice(old.next().unwrap_or_default()),
                Sign::Add => {
                    let ending: &[u8] = if self.needs_cr == Some(true) { b"\r\n" } else { b"\n" };
                    if merged.last().is_some_and(|byte| *byte != b'\n') {
                        merged.extend_from_slice(ending);
                    }
                    merged.extend_from_slice(self.needs_cr.map_or(line.text, |_| without_cr(line.text)));
                    if !line.lacks_newline {
                        merged.extend_from_slice(ending);
                    }
                }
            }
        }
    }
}

struct Search<'s> {
    file: &'s [&'s [u8]],
    budget: &'s mut SearchBudget,
    is_generated: bool,
    /// How far the hunk before was from where it said.
    shift: isize,
    /// Where the hunk before said that it starts, and where it does.
    previous: Option<(Option<usize>, usize)>,
}

impl Search<'_> {
    /// How many of the file's lines come before the hunk.
    fn place(&mut self, hunk: &Hunk<'_>) -> Result<usize> {
        let old: Vec<_> = hunk.old().collect();
        let expected = hunk.start.and_then(|start| start.checked_add_signed(self.shift));
        let at = match expected {
            _ if old.is_empty() => self.place_without_context(hunk)?,
            Some(at) if self.matching(&old, at)? == old.len() => at,
            _ => self.search(hunk, &old, expected)?,
        };
        if at + old.len() < self.file.len() {
            if hunk.lines.iter().any(|line| line.lacks_newline) {
                return Err(Error::request("it says \"No newline at end of file\", but the file goes on"));
            }
            if hunk.may_be_cut {
                return Err(cut_short());
            }
        }
        self.shift = hunk.start.map_or(0, |start| at.cast_signed() - start.cast_signed());
        self.previous = Some((hunk.start, at));
        Ok(at)
    }

    fn place_without_context(&self, hunk: &Hunk<'_>) -> Result<usize> {
        let is_trusted = hunk.is_counted_right && self.shift == 0;
        match hunk.start {
            _ if self.file.is_empty() => Ok(0),
            // By hand, a start of 0 is as likely to mean a new file as new first lines.
            Some(at) if is_trusted && at <= self.file.len() && (at > 0 || self.is_generated) => Ok(at),
            _ => Err(Error::request("nothing shows where it goes, and the file is not empty")
                .with_hint("Add context lines")),
        }
    }

    fn search(&mut self, hunk: &Hunk<'_>, old: &[&HunkLine<'_>], expected: Option<usize>) -> Result<usize> {
        let mut places = Vec::new();
        let mut nearest = (0, expected.unwrap_or(0).min(self.file.len()));
        nearest.0 = self.matching(old, nearest.1)?;
        for at in 0..self.file.len() {
            match self.matching(old, at)? {
                count if count == old.len() => places.push(at),
                count if count > nearest.0 => nearest = (count, at),
                _ => {}
            }
        }
        // Hunks come in the file's order, unless their numbers say otherwise.
        let floor = self.previous.filter(|(start, _)| *start <= hunk.start).map(|(_, at)| at);
        let later = &places[places.partition_point(|at| Some(*at) <= floor)..];
        match if later.is_empty() { &places[..] } else { later } {
            [at] => Ok(*at),
            [first, second, ..] => {
                Err(Error::request(format!("it fits at line {} and at line {}", first + 1, second + 1))
                    .with_hint("Add context lines, or correct its line number"))
            }
            [] => Err(self.mismatch(old.get(nearest.0).copied(), nearest.1 + nearest.0)),
        }
    }

    /// How many of the lines match from `at` on.
    fn matching(&mut self, old: &[&HunkLine<'_>], at: usize) -> Result<usize> {
        let mut count = 0;
        for (line, found) in old.iter().zip(self.file.get(at..).unwrap_or_default()) {
            self.budget.spend(1 + line.text.len().min(found.len()) / 256)?;
            if without_cr(line.text) != bare(found) || (line.lacks_newline && found.ends_with(b"\n")) {
                break;
            }
            count += 1;
        }
        Ok(count)
    }

    fn mismatch(&self, wanted: Option<&HunkLine<'_>>, at: usize) -> Error {
        let note = if wanted.is_some_and(|line| line.lacks_newline) { " with no newline" } else { "" };
        let wanted = quote(wanted.map_or(&[], |line| without_cr(line.text)));
        let found = match self.file.get(at) {
            Some(line) => format!("line {} is {}", at + 1, quote(bare(line))),
            None => "the file ends".into(),
        };
        Error::request(format!("it does not match: it expects {wanted}{note} where {found}"))
            .with_hint("Read the file again")
    }
}

fn bare(line: &[u8]) -> &[u8] {
    without_cr(line.strip_suffix(b"\n").unwrap_or(line))
}

fn is_crlf(line: &[u8]) -> bool {
    line.ends_with(b"\r\n")
}
