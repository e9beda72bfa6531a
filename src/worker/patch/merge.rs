//! Applying hunks to a file's bytes.

use std::ops::Range;

use super::hunk::{Hunk, HunkLine, Sign};
use super::parse::{Action, Section, in_hunk};
use super::search::Search;
use super::{BOM, without_cr};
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
    lines: Vec<HunkLine<'h>>,
    /// Whether added lines end in CR, if the patch and the file disagree on that.
    needs_cr: Option<bool>,
}

pub(crate) fn apply(content: &[u8], section: &Section<'_>, budget: &mut SearchBudget) -> Result<Vec<u8>> {
    // A byte order mark is invisible, so it stays at the start of the file unless the patch quotes it.
    let is_quoted = || section.hunks.iter().flat_map(Hunk::old).any(|line| line.text.starts_with(BOM));
    let Some(text) = content.strip_prefix(BOM).filter(|_| !is_quoted()) else {
        return merge(content, section, budget);
    };
    let mut merged = merge(text, section, budget)?;
    if section.action != Action::Delete && (text.starts_with(BOM) || !merged.starts_with(BOM)) {
        merged.splice(..0, BOM.iter().copied());
    }
    Ok(merged)
}

fn merge(content: &[u8], section: &Section<'_>, budget: &mut SearchBudget) -> Result<Vec<u8>> {
    let file: Vec<_> = content.split_inclusive(|byte| *byte == b'\n').take(MAX_LINES + 1).collect();
    if file.len() > MAX_LINES {
        return Err(Error::too_large(format!("it has more than {MAX_LINES} lines"))
            .with_hint("Change it with a command"));
    }
    budget.spend(file.len())?;
    let mut search = Search::new(&file, budget, section.is_generated);
    let mut edits = Vec::new();
    for (index, hunk) in section.hunks.iter().enumerate() {
        let (at, lines) = search.place(hunk).map_err(in_hunk(index, hunk.line_number))?;
        if hunk.has_changes() {
            edits.push(Edit::new(index, &lines, &file, at));
        }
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
    fn new(index: usize, lines: &[HunkLine<'h>], file: &[&[u8]], at: usize) -> Self {
        let old = || lines.iter().filter(|line| line.is_old());
        let is_context = |line: &&HunkLine<'_>| line.sign == Sign::Keep;
        let before = lines.iter().take_while(is_context).count();
        let after = lines.iter().rev().take_while(is_context).count();
        // A blank line may have lost its CR with its space, so others are better evidence.
        let mut ended = old().zip(&file[at..]).filter(|(_, found)| found.ends_with(b"\n")).peekable();
        let first = ended.peek().copied();
        let needs_cr = match ended.find(|(line, _)| !line.text.is_empty()).or(first) {
            Some((line, found)) => Some(is_crlf(found)).filter(|cr| *cr != line.text.ends_with(b"\r")),
            None => file.first().is_some_and(|line| is_crlf(line)).then_some(true),
        };
        let covers = at + before..at + old().count() - after;
        let mut lines = lines[before..lines.len() - after].to_vec();
        // A last line with no newline is replaced by one with none, unless the patch marks either side.
        if file[covers.clone()].last().is_some_and(|line| !line.ends_with(b"\n"))
            && !lines.iter().any(|line| line.lacks_newline)
            && old().next_back().is_some_and(|line| line.sign == Sign::Remove)
            && let Some(last) = lines.iter_mut().rfind(|line| line.sign != Sign::Remove)
        {
            last.lacks_newline = true;
        }
        Self { index, covers, lines, needs_cr }
    }

    fn write(&self, file: &[&[u8]], merged: &mut Vec<u8>) {
        let mut old = file[self.covers.clone()].iter().copied();
        for line in &self.lines {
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

fn is_crlf(line: &[u8]) -> bool {
    line.ends_with(b"\r\n")
}
