//! Splitting a patch into a section for each file. No line that could be a change is ever skipped.

use std::path::{Path, PathBuf};

use super::header::{Label, git_name, whole_name};
use super::hunk::{Hunk, starts_file};
use super::{quote, without_cr};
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
    /// Git's header gave the names, so they have no prefix.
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
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let mut lines: Vec<_> = text.split(|byte| *byte == b'\n').take(MAX_LINES + 2).collect();
    let is_unended = lines.pop_if(|last| last.is_empty()).is_none();
    if lines.len() > MAX_LINES {
        return Err(Error::too_large(format!("it has more than {MAX_LINES} lines")).with_hint("Split it"));
    }
    // When even the header lines end in CR, it is the patch that was converted, and not the files.
    if lines.iter().rev().skip(is_unended.into()).all(|line| line.ends_with(b"\r")) {
        lines.iter_mut().for_each(|line| *line = without_cr(line));
    }
    let (mut reader, mut sections) =
        (Reader { rest: &lines, total: lines.len(), is_unended, commit: 0 }, Vec::new());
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

const FORM: &str = "Write a unified diff: \"--- OLD\", \"+++ NEW\", then hunks that start with \"@@\"";

/// Names a hunk by its place in its section, from 0, and in the patch.
pub(super) fn in_hunk(index: usize, line_number: usize) -> impl Fn(Error) -> Error {
    move |error| error.within(format_args!("hunk {} (line {line_number} of the patch)", index + 1))
}

struct Reader<'r, 'a> {
    rest: &'r [&'a [u8]],
    total: usize,
    /// The last line has no line feed.
    is_unended: bool,
    commit: usize,
}

impl<'a> Reader<'_, 'a> {
    fn line_number(&self) -> usize {
        self.total - self.rest.len() + 1
    }

    fn skip(&mut self, count: usize) {
        self.rest = self.rest.get(count..).unwrap_or_default();
    }

    /// Takes the next line if it starts so, and returns the rest of it.
    fn take(&mut self, start: &str) -> Option<&'a [u8]> {
        let rest = self.rest.first()?.strip_prefix(start.as_bytes())?;
        self.skip(1);
        Some(without_cr(rest))
    }

    fn refuse(&self, why: &str) -> Error {
        let line = quote(self.rest.first().copied().unwrap_or_default());
        Error::request(format!("line {} of the patch, {line}, {why}", self.line_number()))
    }

    fn is_at_section(&self) -> bool {
        starts_file(self.rest) || self.rest.first().is_some_and(|line| line.starts_with(b"diff --git "))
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
            self.commit += usize::from(line.starts_with(b"From ") || line.starts_with(b"commit "));
            self.skip(1);
        }
        Ok(!self.rest.is_empty())
    }

    fn section(&mut self, section: &mut Section<'a>) -> Result<()> {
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
        while let Some(header) = self.take("@@") {
            let line_number = self.line_number() - 1;
            let in_hunk = in_hunk(section.hunks.len(), line_number);
            let (hunk, used) = Hunk::read(header, self.rest, line_number).map_err(&in_hunk)?;
            if hunk.may_be_cut && self.is_unended {
                return Err(in_hunk(cut_short()));
            }
            self.skip(used);
            section.hunks.push(hunk);
        }
        Ok(())
    }

    /// Makes sure that what ended the section is not a line of it that lost its first character.
    fn check_end(&self, section: &Section<'a>) -> Result<()> {
        let Some(next) = self.rest.first().map(|line| without_cr(line)) else { return Ok(()) };
        let starts = |words: &[&str]| words.iter().any(|word| next.starts_with(word.as_bytes()));
        let between = (0..self.rest.len()).map(|at| Reader { rest: &self.rest[at..], ..*self });
        let mut between = between.take_while(|it| !it.is_at_section()).flat_map(|it| it.rest.first());
        let is_counted_right = section.hunks.last().is_none_or(|hunk| hunk.is_counted_right);
        let is_sound = if is_counted_right && (next == b"-- " || starts(&["From ", "commit ", "```"])) {
            true
        } else if is_counted_right || starts(&["diff ", "Index: ", "Only in ", "Binary files "]) {
            !between.any(|line| matches!(line.first(), Some(b'+' | b'-' | b'@')))
        } else {
            self.is_at_section() || (next == b"```" && between.skip(1).all(|it| it.trim_ascii().is_empty()))
        };
        match section.hunks.last() {
            _ if is_sound => Ok(()),
            Some(hunk) => Err(in_hunk(section.hunks.len() - 1, hunk.line_number)(
                self.refuse("does not start with a space, - or +"),
            )),
            None => Err(self.refuse("is neither a header nor in a hunk").with_hint(FORM)),
        }
    }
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
