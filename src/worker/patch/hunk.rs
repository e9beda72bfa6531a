//! Reading one hunk. Its lines decide where it ends, and the counts in its header only break ties.

use super::{quote, without_cr};
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sign {
    Keep,
    Remove,
    Add,
}

#[derive(Debug)]
pub(crate) struct HunkLine<'a> {
    pub sign: Sign,
    /// Without its line feed.
    pub text: &'a [u8],
    pub lacks_newline: bool,
}

#[derive(Debug)]
pub(crate) struct Hunk<'a> {
    /// Where its header is in the patch, from 1.
    pub line_number: usize,
    /// How many of the file's lines come before it, if the header says.
    pub start: Option<usize>,
    pub lines: Vec<HunkLine<'a>>,
    pub is_counted_right: bool,
    /// The patch ends in a changed line, short of the counts.
    pub may_be_cut: bool,
}

impl<'a> Hunk<'a> {
    /// The lines that the file must have.
    pub fn old(&self) -> impl Iterator<Item = &HunkLine<'a>> {
        self.lines.iter().filter(|line| line.sign != Sign::Add)
    }

    /// Reads the hunk whose header is `header`, and says how many of the lines `after` it were used.
    pub fn read(header: &[u8], after: &[&'a [u8]], line_number: usize) -> Result<(Self, usize)> {
        let ranges = ranges(header);
        let stated = ranges.map(|[(_, old), (_, new)]| (old, new));
        let mut body =
            &after[..after.iter().take_while(|line| sign(line).is_some() || is_note(line)).count()];
        // The header of the next file looks like two changed lines. They are that only where no
        // context was asked for.
        if let [before @ .., _, _] = body
            && starts_file(&after[before.len()..])
            && after.get(body.len()).is_some_and(|line| line.starts_with(b"@@"))
            && (stated != Some(count(body)) || body.iter().any(|line| sign(line) == Some(Sign::Keep)))
        {
            body = before;
        }
        // So does the line above the signature of a mailed patch.
        if let [before @ .., b"-- "] = body
            && stated == Some(count(before))
        {
            body = before;
        }
        // Blank lines at the end are context only if the counts say so.
        let (used, (old, new)) = (body.len(), count(body));
        let blanks = body.iter().rev().take_while(|line| without_cr(line).is_empty()).count();
        let spare = (0..=blanks).find(|spare| stated == Some((old - spare, new - spare)));
        let lines = lines(&body[..used - spare.unwrap_or(blanks)])?;
        let may_be_cut = used == after.len()
            && lines.last().is_some_and(|line| line.sign != Sign::Keep)
            && stated.is_some_and(|stated| stated.0 > old || stated.1 > new);
        let mut hunk =
            Self { line_number, start: None, lines, is_counted_right: spare.is_some(), may_be_cut };
        // An empty range names the line before it.
        hunk.start = ranges.map(|[(first, _), _]| first.saturating_sub(hunk.old().take(1).count()));
        Ok((hunk, used))
    }
}

pub(super) fn starts_file(lines: &[&[u8]]) -> bool {
    matches!(lines, [old, new, ..] if old.starts_with(b"--- ") && new.starts_with(b"+++ "))
}

/// The first line and the count of each side, in `@@ -1,2 +3,4 @@`.
fn ranges(header: &[u8]) -> Option<[(usize, usize); 2]> {
    let mut words = header.split(|byte| b" @\r".contains(byte)).filter(|word| !word.is_empty());
    let mut range = |sign| {
        let range = str::from_utf8(words.next()?).ok()?.strip_prefix(sign)?;
        let (first, count) = range.split_once(',').unwrap_or((range, "1"));
        Some((first.parse::<u32>().ok()? as usize, count.parse::<u32>().ok()? as usize))
    };
    Some([range('-')?, range('+')?])
}

fn sign(line: &[u8]) -> Option<Sign> {
    match without_cr(line).first() {
        None | Some(b' ') => Some(Sign::Keep),
        Some(b'-') => Some(Sign::Remove),
        Some(b'+') => Some(Sign::Add),
        _ => None,
    }
}

/// "\ No newline at end of file", in any language.
fn is_note(line: &[u8]) -> bool {
    line.starts_with(b"\\ ")
}

fn count(body: &[&[u8]]) -> (usize, usize) {
    let without = |other| body.iter().filter_map(|line| sign(line)).filter(|sign| *sign != other).count();
    (without(Sign::Add), without(Sign::Remove))
}

fn lines<'a>(body: &[&'a [u8]]) -> Result<Vec<HunkLine<'a>>> {
    let mut lines = Vec::<HunkLine<'a>>::with_capacity(body.len());
    let (mut old_has_ended, mut new_has_ended) = (false, false);
    for &line in body {
        match (sign(line), lines.last_mut()) {
            (Some(sign), _)
                if (old_has_ended && sign != Sign::Add) || (new_has_ended && sign != Sign::Remove) =>
            {
                let why = "comes after \"\\ No newline at end of file\"";
                return Err(Error::request(format!("{} {why}", quote(line))).with_hint("Remove one of them"));
            }
            (Some(sign), _) => {
                let text = if without_cr(line).is_empty() { line } else { &line[1..] };
                lines.push(HunkLine { sign, text, lacks_newline: false });
            }
            (None, Some(last)) => {
                last.lacks_newline = true;
                old_has_ended |= last.sign != Sign::Add;
                new_has_ended |= last.sign != Sign::Remove;
            }
            (None, None) => return Err(Error::request(format!("{} follows no line", quote(line)))),
        }
    }
    if lines.iter().all(|line| line.sign == Sign::Keep) {
        return Err(Error::request("it changes nothing").with_hint("Start each changed line with - or +"));
    }
    Ok(lines)
}
