//! Where a hunk ends. Its lines decide that, and the counts in its header only break ties.

use super::envelope::Marker;
use super::hunk::{Sign, is_empty, sign, starts_file};
use super::prose::{Wrapper, is_bullet, is_change, is_fence, is_sentence};

/// The numbers of old and new lines.
pub(super) type Counts = (usize, usize);

/// What is known of a hunk before its lines are read.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    pub is_new_file: bool,
    pub is_in_envelope: bool,
    pub wrapper: Wrapper<'a>,
}

impl Surroundings<'_> {
    /// Something marks where the diff ends, so no prose is expected before that.
    pub fn is_enclosed(&self) -> bool {
        self.is_in_envelope || self.wrapper.is_open()
    }

    /// The sign of a line. A new file has no context, so its blank lines have lost their `+`.
    pub fn sign(&self, line: &[u8]) -> Option<Sign> {
        if self.is_new_file && line.trim_ascii().is_empty() { Some(Sign::Add) } else { sign(line) }
    }

    pub fn count(&self, body: &[&[u8]]) -> Counts {
        body.iter().fold((0, 0), |counts, line| self.add(counts, line))
    }

    fn add(&self, (old, new): Counts, line: &[u8]) -> Counts {
        let is_on = |other| usize::from(self.sign(line).is_some_and(|sign| sign != other));
        (old + is_on(Sign::Add), new + is_on(Sign::Remove))
    }

    /// How many of the lines it takes to meet the header's counts exactly.
    pub fn counted(&self, body: &[&[u8]], stated: Option<Counts>) -> Option<usize> {
        let mut counts = (0, 0);
        let last = body.iter().position(|line| {
            counts = self.add(counts, line);
            Some(counts) == stated
        })?;
        Some(last + 1 + body[last + 1..].iter().take_while(|line| sign(line).is_none()).count())
    }

    /// How many of the lines `after` a header come before the next header or the end of the diff.
    pub fn extent(&self, after: &[&[u8]], stated: Option<Counts>) -> usize {
        let is_header = |line: &[u8]| line.starts_with(b"@@") || Marker::parse(line).is_some();
        if self.is_in_envelope {
            return after.iter().take_while(|line| !is_header(line)).count();
        }
        let signed = signed_lines(after);
        let next = after.get(signed.len()).copied().unwrap_or_default();
        // The header of the next file looks like two changed lines. They are that only where no
        // context was asked for.
        if let [before @ .., _, _] = signed
            && starts_file(&after[before.len()..])
            && next.starts_with(b"@@")
            && (stated != Some(self.count(signed)) || signed.iter().any(|it| sign(it) == Some(Sign::Keep)))
        {
            return before.len();
        }
        // So does the line above the signature of a mailed patch.
        if let [before @ .., b"-- "] = signed
            && stated == Some(self.count(before))
        {
            return before.len();
        }
        if starts_commit(next)
            && self.counted(signed, stated).is_some_and(|end| signed[end..].iter().all(|it| is_empty(it)))
        {
            return signed.len();
        }
        let is_end = |at: &usize| {
            let line = after[*at];
            is_header(line)
                || is_fence(line)
                || self.wrapper.ends_heredoc(line)
                || starts_file(&after[*at..])
                || ["diff ", "Index: ", "Only in ", "Binary files "]
                    .iter()
                    .any(|start| line.starts_with(start.as_bytes()))
        };
        (signed.len()..after.len()).find(is_end).unwrap_or(after.len())
    }

    /// How many lines of a hunk's extent are its own. The rest is empty lines and prose.
    pub fn own_lines(&self, body: &[&[u8]], stated: Option<Counts>) -> usize {
        let is_sure = |line: &&[u8]| is_change(line) && (self.is_enclosed() || !is_bullet(line));
        let first_change = body.iter().position(|line| is_change(line));
        let changes = body.iter().rposition(is_sure).or(first_change).map_or(0, |last| last + 1);
        let is_prose_next = |end: &usize| match body[*end..].iter().position(|line| !is_empty(line)) {
            Some(0) if body[*end].starts_with(b"-") => false,
            Some(gap) => lacks_sign(body[end + gap]) || is_bullet(body[end + gap]),
            None => true,
        };
        let counted = self.counted(body, stated).filter(|end| *end >= changes).filter(is_prose_next);
        let end = match counted {
            Some(end) if !body[..end].iter().any(|line| lacks_sign(line)) => Some(end),
            _ => counted.into_iter().chain(self.prose_start(body, changes, stated)).min(),
        };
        let without_empty =
            |body: &[&[u8]]| body.iter().rposition(|line| !is_empty(line)).map_or(0, |last| last + 1);
        // Empty lines at the end are context only if the counts say so.
        match end {
            Some(end) if !self.is_new_file => end,
            end => without_empty(&body[..end.unwrap_or(body.len())]),
        }
    }

    /// The empty line before the prose that follows a hunk whose counts are wrong or missing. The first
    /// `changes` lines are surely the hunk's.
    fn prose_start(&self, body: &[&[u8]], changes: usize, stated: Option<Counts>) -> Option<usize> {
        if self.is_enclosed() || changes == 0 {
            return None;
        }
        let text = (changes + 1..body.len())
            .find(|at| is_empty(body[at - 1]) && (is_bullet(body[*at]) || is_sentence(body[*at])))?;
        let last = body[..text].iter().rposition(|line| !is_empty(line))?;
        // The text may be added lines that lost their `+`.
        let (old, new) = self.count(&body[..=last]);
        let lacks_added_lines = stated.is_some_and(|stated| stated.1 + old > stated.0 + new);
        let adds_sentences =
            body[last].strip_prefix(b"+").is_some_and(|it| is_sentence(it) || it.starts_with(b"#"));
        (is_bullet(body[text]) || !(lacks_added_lines || adds_sentences)).then_some(last + 1)
    }
}

pub(super) fn signed_lines<'r, 'a>(lines: &'r [&'a [u8]]) -> &'r [&'a [u8]] {
    &lines[..lines.iter().take_while(|line| !lacks_sign(line)).count()]
}

pub(super) fn lacks_sign(line: &[u8]) -> bool {
    sign(line) == Some(Sign::Keep) && !is_empty(line) && !line.starts_with(b" ")
}

pub(super) fn starts_commit(line: &[u8]) -> bool {
    line.starts_with(b"From ") || line.starts_with(b"commit ")
}
