//! Splitting a patch into a section for each file. No line that could be a change is ever skipped.

use std::path::{Path, PathBuf};

use super::envelope::{Marker, file_header};
use super::extent::{Surroundings, starts_commit};
use super::header::{Label, git_name, whole_name};
use super::hunk::{Hunk, anchor, ranges, starts_file};
use super::prose::{Wrapper, is_bullet, is_change, is_fence};
use super::{BOM, at_line, quote, without_cr};
use crate::wire::files::MAX_PATCHED_FILES;
use crate::{Error, Result};

const MAX_LINES: usize = 500_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Action {
    #[default]
    Edit,
    Create,
    Delete,
    Rename,
    Copy,
}

#[derive(Debug, Default)]
pub(crate) struct Section<'a> {
    pub old: Option<PathBuf>,
    pub new: Option<PathBuf>,
    /// Git's header or an envelope's gave the names, so they have no prefix.
    pub is_settled: bool,
    /// It has a timestamp or an index line, as what a person or a model writes seldom has.
    pub is_generated: bool,
    /// In a series of commits, this grows with each.
    pub commit: usize,
    pub action: Action,
    /// Permission bits only.
    pub mode: Option<u32>,
    pub hunks: Vec<Hunk<'a>>,
}

pub(crate) fn sections(text: &[u8]) -> Result<Vec<Section<'_>>> {
    let text = text.strip_prefix(BOM).unwrap_or(text);
    let mut lines: Vec<_> = text.split(|byte| *byte == b'\n').take(MAX_LINES + 2).collect();
    let is_unended = lines.pop_if(|last| last.is_empty()).is_none();
    if lines.len() > MAX_LINES {
        return Err(Error::too_large(format!("it has more than {MAX_LINES} lines")).with_hint("Split it"));
    }
    // When even the header lines end in CR, it is the patch that was converted, and not the files.
    if lines.iter().rev().skip(is_unended.into()).all(|line| line.ends_with(b"\r")) {
        lines.iter_mut().for_each(|line| *line = without_cr(line));
    }
    dedent(&mut lines);
    let wrapper = Wrapper::default();
    let last_fence = lines.iter().rposition(|line| is_fence(line)).map_or(0, |at| at + 1);
    let mut reader = Reader {
        rest: &lines,
        total: lines.len(),
        is_unended,
        commit: 0,
        is_mail: false,
        wrapper,
        last_fence,
    };
    let mut sections = Vec::new();
    while reader.find_section()? {
        if sections.len() == MAX_PATCHED_FILES {
            return Err(
                Error::too_large(format!("it has more than {MAX_PATCHED_FILES} files")).with_hint("Split it")
            );
        }
        let mut section = Section { commit: reader.commit, ..Section::default() };
        reader.section(&mut section).map_err(|error| {
            match section.new.as_ref().or(section.old.as_ref()) {
                Some(path) => error.within(format_args!("{path:?}")),
                None => error,
            }
        })?;
        sections.push(section);
    }
    if sections.is_empty() {
        return Err(Error::request("it names no file").with_hint(FORM));
    }
    Ok(sections)
}

/// Removes the spaces that all lines start with, as in an indented string or a Markdown list.
fn dedent(lines: &mut [&[u8]]) {
    let spaces = |line: &[u8]| line.iter().take_while(|byte| **byte == b' ').count();
    let shared = lines.iter().filter(|line| !line.trim_ascii().is_empty()).map(|line| spaces(line)).min();
    lines.iter_mut().for_each(|line| *line = &line[spaces(line).min(shared.unwrap_or(0))..]);
}

const FORM: &str = "Write a unified diff: \"--- OLD\", \"+++ NEW\", then hunks that start with \"@@\"";

/// Names a hunk by its place in its section, from 0, and in the patch.
pub(super) fn in_hunk(index: usize, line_number: usize) -> impl Fn(Error) -> Error {
    move |error| error.within(format_args!("hunk {} (line {line_number} of the patch)", index + 1))
}

pub(super) struct Reader<'r, 'a> {
    pub rest: &'r [&'a [u8]],
    total: usize,
    /// The last line has no line feed.
    is_unended: bool,
    commit: usize,
    /// `git format-patch` wrote it, so an envelope can only be a quotation in a commit message.
    is_mail: bool,
    wrapper: Wrapper<'a>,
    /// The number of the last line that could close a fence.
    last_fence: usize,
}

impl<'a> Reader<'_, 'a> {
    fn line_number(&self) -> usize {
        self.total - self.rest.len() + 1
    }

    pub fn skip(&mut self, count: usize) {
        self.rest = self.rest.get(count..).unwrap_or_default();
    }

    /// Takes the next line if it starts so, and returns the rest of it.
    fn take(&mut self, start: &str) -> Option<&'a [u8]> {
        let rest = self.rest.first()?.strip_prefix(start.as_bytes())?;
        self.skip(1);
        Some(without_cr(rest))
    }

    pub fn refuse(&self, why: &str) -> Error {
        at_line(self.line_number(), self.rest.first().copied().unwrap_or_default(), why)
    }

    fn envelope_header(&self) -> Option<(Action, &'a [u8])> {
        file_header(self.rest).filter(|_| !self.is_mail)
    }

    fn is_at_section(&self) -> bool {
        starts_file(self.rest)
            || self.rest.first().is_some_and(|line| line.starts_with(b"diff --git "))
            || self.envelope_header().is_some()
    }

    /// A reader at each line before the next section.
    fn before_section(&self) -> impl Iterator<Item = Self> {
        let readers = (0..self.rest.len()).map(|at| Reader { rest: &self.rest[at..], ..*self });
        readers.take_while(|reader| !reader.is_at_section())
    }

    /// Skips prose, such as a commit message.
    fn find_section(&mut self) -> Result<bool> {
        while let Some(line) = self.rest.first().filter(|_| !self.is_at_section()) {
            if line.starts_with(b"@@") {
                return Err(self.refuse("starts a hunk that follows no file header").with_hint(FORM));
            }
            if line.starts_with(b"Binary files ") || line.starts_with(b"GIT binary patch") {
                return Err(self.refuse("is for a binary file").with_hint("Write that file whole instead"));
            }
            if matches!(Marker::parse(line), Some((Marker::MoveTo, _))) && !self.is_mail {
                return Err(self.refuse("follows no \"*** Update File:\" line"));
            }
            self.commit += usize::from(starts_commit(line));
            self.is_mail |= line.starts_with(b"From ") && line.ends_with(b" Mon Sep 17 00:00:00 2001");
            self.wrapper.pass(line);
            self.wrapper.is_fenced &= self.line_number() < self.last_fence;
            self.skip(1);
        }
        Ok(!self.rest.is_empty())
    }

    fn section(&mut self, section: &mut Section<'a>) -> Result<()> {
        if let Some(header) = self.envelope_header() {
            return self.envelope_section(section, header);
        }
        if let Some(names) = self.take("diff --git ") {
            section.new = git_name(names)?;
            section.old.clone_from(&section.new);
            self.git_lines(section)?;
            section.is_settled = section.old.is_some() && section.new.is_some();
        }
        let has_labels = self.labels(section)?;
        if has_labels {
            self.hunks(section)?;
        }
        let needs_both = matches!(section.action, Action::Rename | Action::Copy);
        if (section.old.is_none() && section.new.is_none()) || (needs_both && !section.is_settled) {
            let line = self.line_number() - 1;
            return Err(Error::request(format!("the header at line {line} of the patch lacks a file name")));
        }
        let needs_hunk = match section.action {
            // Git writes an index line only if the content differs.
            Action::Edit => section.mode.is_none() || section.is_generated,
            Action::Rename | Action::Copy => section.is_generated,
            // Git writes no labels for an empty file, so the content has been lost.
            Action::Create => has_labels,
            Action::Delete => false,
        };
        if needs_hunk && section.hunks.is_empty() {
            // A binary file has the better explanation.
            self.find_section()?;
            return Err(Error::request("it has no hunk").with_hint(FORM));
        }
        self.check_end(section)
    }

    fn git_lines(&mut self, section: &mut Section<'a>) -> Result<()> {
        loop {
            if let Some(text) = self.take("new mode ") {
                section.mode = Some(mode(text)?);
            } else if let Some(text) = self.take("new file mode ") {
                (section.action, section.mode) = (Action::Create, Some(mode(text)?));
            } else if let Some(text) = self.take("deleted file mode ") {
                section.action = mode(text).map(|_| Action::Delete)?;
            } else if let Some(text) = self.take("rename from ") {
                (section.action, section.old) = (Action::Rename, Some(whole_name(text)?));
            } else if let Some(text) = self.take("copy from ") {
                (section.action, section.old) = (Action::Copy, Some(whole_name(text)?));
            } else if let Some(text) = self.take("rename to ").or_else(|| self.take("copy to ")) {
                section.new = Some(whole_name(text)?);
            } else if let Some(text) = self.take("index ") {
                section.is_generated = true;
                text.split(|byte| *byte == b' ').nth(1).filter(|it| !it.is_empty()).map(mode).transpose()?;
            } else if !["old mode ", "similarity ", "dissimilarity "].iter().any(|it| self.take(it).is_some())
            {
                return Ok(());
            }
        }
    }

    /// Reads the `---` and `+++` lines, unless they belong to the next file.
    fn labels(&mut self, section: &mut Section<'a>) -> Result<bool> {
        let ([old, new, after @ ..], true) = (self.rest, starts_file(self.rest)) else { return Ok(false) };
        let (old, new) = (Label::parse(without_cr(&old[4..]))?, Label::parse(without_cr(&new[4..]))?);
        let agrees = |label: &Label, name: &Option<PathBuf>| {
            label.path.as_deref().zip(name.as_deref()).is_none_or(|(label, name)| is_named(label, name))
        };
        if section.is_settled && !(agrees(&old, &section.old) && agrees(&new, &section.new)) {
            return Ok(false);
        }
        let header = after.first().copied().unwrap_or_default();
        let has = |range: &[u8]| header.split(|byte| *byte == b' ').take(3).any(|word| word == range);
        let is_new = old.path.is_none() || (old.is_at_epoch && has(b"-0,0"));
        let is_gone = new.path.is_none() || (new.is_at_epoch && has(b"+0,0"));
        section.action = match (section.action, is_new, is_gone) {
            (action, false, false) => action,
            (Action::Edit | Action::Create, true, false) => Action::Create,
            (Action::Edit | Action::Delete, false, true) => Action::Delete,
            _ => return Err(self.refuse("is in a header that contradicts itself")),
        };
        section.is_generated |= old.has_time && new.has_time;
        if !section.is_settled {
            (section.old, section.new) = (old.path, new.path);
        }
        self.skip(2);
        Ok(true)
    }

    fn hunks(&mut self, section: &mut Section<'a>) -> Result<()> {
        // After prose, a hunk may be for another file, which only the prose names.
        while self.is_at_hunk() && !section.hunks.last().is_some_and(Hunk::has_prose) {
            let hunk = self.hunk(section, false)?;
            let in_hunk = in_hunk(section.hunks.len(), hunk.line_number);
            if !hunk.has_changes() {
                return Err(in_hunk(changes_nothing()));
            }
            if hunk.may_be_cut && self.is_unended {
                return Err(in_hunk(cut_short()));
            }
            section.hunks.push(hunk);
        }
        Ok(())
    }

    fn is_at_hunk(&self) -> bool {
        self.rest.first().is_some_and(|line| line.starts_with(b"@@"))
    }

    /// Reads a hunk with all of its `@@` lines. In an envelope it may have none.
    pub fn hunk(&mut self, section: &Section<'a>, is_in_envelope: bool) -> Result<Hunk<'a>> {
        let (mut header, mut outer) = (self.take("@@").unwrap_or_default(), Vec::new());
        while ranges(header).is_none()
            && let Some(inner) = self.take("@@")
        {
            outer.extend(anchor(std::mem::replace(&mut header, inner)));
        }
        let line_number = self.line_number() - 1;
        let is_new_file = section.action == Action::Create;
        let around = Surroundings { is_new_file, is_in_envelope, wrapper: self.wrapper };
        let (mut hunk, used) = Hunk::read(header, self.rest, line_number, around)
            .map_err(in_hunk(section.hunks.len(), line_number))?;
        hunk.anchors.splice(..0, outer);
        self.skip(used);
        Ok(hunk)
    }

    /// Makes sure that what ended the section is not a line of it that lost its first character.
    fn check_end(&self, section: &Section<'a>) -> Result<()> {
        let Some(next) = self.rest.first().map(|line| without_cr(line)) else { return Ok(()) };
        let last = section.hunks.last();
        let is_counted_right = last.is_none_or(|hunk| hunk.is_counted_right);
        if is_counted_right && (next == b"-- " || starts_commit(next) || is_fence(next)) {
            return Ok(());
        }
        let mut between = self.before_section().map(|reader| reader.rest[0]);
        let Some(hunk) = last else {
            return match between.any(|line| is_change(line) || line.starts_with(b"@")) {
                true => Err(self.refuse("is neither a header nor in a hunk").with_hint(FORM)),
                false => Ok(()),
            };
        };
        // A fence that opens a block is part of the file.
        let closes_block = next.trim_ascii_end().iter().all(|byte| b"`~".contains(byte))
            && (self.wrapper.is_fenced || !between.skip(1).any(is_fence));
        if is_fence(next) && !closes_block && !hunk.has_prose() {
            let in_hunk = in_hunk(section.hunks.len() - 1, hunk.line_number);
            return Err(in_hunk(self.refuse("does not start with a space, - or +")));
        }
        self.check_no_change_follows()
    }

    /// Makes sure that the text before the next section holds no changed line.
    pub fn check_no_change_follows(&self) -> Result<()> {
        // `find_section` has the better explanation for a hunk with no file.
        let mut between = self.before_section().take_while(|reader| !reader.is_at_hunk());
        match between.find(|reader| is_change(reader.rest[0]) && !is_bullet(reader.rest[0])) {
            Some(stray) => {
                let end = format!("line {}, {},", self.line_number(), quote(self.rest[0]));
                Err(stray
                    .refuse(&format!("looks like a change, but {end} ends the diff"))
                    .with_hint("Start each line of a hunk with a space, - or +, and remove other text"))
            }
            None => Ok(()),
        }
    }
}

pub(super) fn changes_nothing() -> Error {
    Error::request("it changes nothing").with_hint("Start each changed line with - or +")
}

pub(super) fn cut_short() -> Error {
    Error::request("the patch ends before this hunk has the lines that its header counts")
        .with_hint("Send it whole")
}

/// Whether `label` is `name`, with or without a prefix.
fn is_named(label: &Path, name: &Path) -> bool {
    label == name || label.iter().skip(1).eq(name)
}

fn mode(text: &[u8]) -> Result<u32> {
    let mode = str::from_utf8(text.trim_ascii()).ok().and_then(|text| u32::from_str_radix(text, 8).ok());
    mode.filter(|mode| matches!(mode >> 12, 0 | 0o10)).map(|mode| mode & 0o777).ok_or_else(|| {
        let why = "is not that of a regular file";
        Error::request(format!("the mode {} {why}", quote(text)))
            .with_hint("Change links and submodules with a command")
    })
}
