//! Reading one hunk, in either format.

use super::extent::{Surroundings, signed_lines};
use super::prose::is_bullet;
use super::{at_line, quote, without_cr};
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sign {
    Keep,
    Remove,
    Add,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct HunkLine<'a> {
    pub sign: Sign,
    /// Without its sign and its line feed.
    pub text: &'a [u8],
    /// With its sign, if it has one.
    pub written: &'a [u8],
    /// Where it is in the patch, from 1.
    pub number: usize,
    pub lacks_newline: bool,
}

#[derive(Debug)]
pub(crate) struct Hunk<'a> {
    /// Where its header is in the patch, from 1.
    pub line_number: usize,
    /// How many of the file's lines come before it, if the header says.
    pub start: Option<usize>,
    /// The text after each `@@`: lines of the file above the hunk, outermost first.
    pub anchors: Vec<&'a [u8]>,
    pub lines: Vec<HunkLine<'a>>,
    /// The text after it, read as more of its lines. The file has to rule that reading out.
    pub prose: Vec<HunkLine<'a>>,
    pub is_counted_right: bool,
    pub is_enclosed: bool,
    /// `*** End of File` follows it.
    pub is_at_end: bool,
    /// The patch ends in a changed line, short of the counts.
    pub may_be_cut: bool,
}

impl<'a> HunkLine<'a> {
    fn new(sign: Sign, written: &'a [u8], number: usize) -> Self {
        let text = if let [b' ' | b'-' | b'+', text @ ..] = written { text } else { written };
        Self { sign, text, written, number, lacks_newline: false }
    }

    pub fn is_old(&self) -> bool {
        self.sign != Sign::Add
    }

    pub fn is_blank(&self) -> bool {
        self.text.trim_ascii().is_empty()
    }

    pub(super) fn refuse(&self, why: &str) -> Error {
        at_line(self.number, self.written, why)
    }

    pub(super) fn may_be_prose(&self) -> Error {
        self.refuse("could be a change or text after the diff")
            .with_hint("Remove it, or count it in the hunk's header")
    }
}

impl<'a> Hunk<'a> {
    /// The lines that the file must have.
    pub fn old(&self) -> impl Iterator<Item = &HunkLine<'a>> {
        self.lines.iter().filter(|line| line.is_old())
    }

    pub fn has_changes(&self) -> bool {
        self.lines.iter().any(|line| line.sign != Sign::Keep)
    }

    /// Reads the hunk whose header is `header`, and says how many of the lines `after` it were used.
    pub(super) fn read(
        header: &'a [u8],
        after: &[&'a [u8]],
        line_number: usize,
        mut around: Surroundings<'_>,
    ) -> Result<(Self, usize)> {
        let ranges = ranges(header);
        let stated = ranges.map(|[(_, old), (_, new)]| (old, new));
        let is_created = around.is_new_file;
        if ranges.is_some_and(|[old, _]| old == (0, 0)) {
            let signed = signed_lines(&after[..around.extent(after, stated)]);
            around.is_new_file |=
                signed.iter().all(|it| it.trim_ascii().is_empty() || it.starts_with(b"+") || is_bullet(it));
        }
        let body = &after[..around.extent(after, stated)];
        let (own, rest) = body.split_at(around.own_lines(body, stated));
        let counted = around.counted(own, stated);
        let prose = rest.iter().zip(line_number + 1 + own.len()..);
        let mut hunk = Self {
            line_number,
            start: None,
            anchors: anchor(header).into_iter().collect(),
            lines: lines(own, line_number + 1, around)?,
            prose: prose
                .filter_map(|(line, number)| Some(HunkLine::new(sign(line)?, line, number)))
                .collect(),
            is_counted_right: counted == Some(own.len()),
            is_enclosed: around.is_enclosed(),
            is_at_end: false,
            may_be_cut: false,
        };
        if let Some(line) = hunk.old().next().filter(|_| is_created) {
            return Err(line.refuse("is in a new file, but does not start with +"));
        }
        let gap = counted.filter(|end| own.get(*end).is_some_and(|line| is_empty(line)));
        hunk.check_last_lines(gap.map(|end| line_number + 1 + end))?;
        let (old, new) = around.count(body);
        hunk.may_be_cut = body.len() == after.len()
            && !hunk.has_prose()
            && hunk.lines.last().is_some_and(|line| line.sign != Sign::Keep)
            && stated.is_some_and(|stated| stated.0 > old || stated.1 > new);
        // An empty range names the line before it.
        hunk.start = ranges.map(|[(first, _), _]| first.saturating_sub(hunk.old().take(1).count()));
        Ok((hunk, body.len()))
    }

    pub(super) fn has_prose(&self) -> bool {
        self.prose.iter().any(|line| !is_empty(line.written))
    }

    /// Refuses added lines that nothing tells from prose. `gap` is an empty line that follows the counted ones.
    fn check_last_lines(&self, gap: Option<usize>) -> Result<()> {
        if self.is_enclosed || self.is_counted_right {
            return Ok(());
        }
        let past_gap =
            || self.lines.iter().filter(|it| gap.is_some_and(|gap| it.number > gap) && !it.is_blank());
        // An old line has to match the file, which prose does not.
        let unchecked = past_gap().next().filter(|_| !past_gap().any(HunkLine::is_old));
        match unchecked.or_else(|| self.prose.iter().find(|line| !line.is_blank())) {
            Some(line) if line.sign == Sign::Add => Err(line.may_be_prose()),
            _ => Ok(()),
        }
    }
}

pub(super) fn starts_file(lines: &[&[u8]]) -> bool {
    matches!(lines, [old, new, ..] if old.starts_with(b"--- ") && new.starts_with(b"+++ "))
}

/// The first line and the count of each side, in `@@ -1,2 +3,4 @@`.
pub(super) fn ranges(header: &[u8]) -> Option<[(usize, usize); 2]> {
    let mut words = header.split(|byte| b" @\r".contains(byte)).filter(|word| !word.is_empty());
    let mut range = |sign| {
        let range = str::from_utf8(words.next()?).ok()?.strip_prefix(sign)?;
        let (first, count) = range.split_once(',').unwrap_or((range, "1"));
        Some((first.parse::<u32>().ok()? as usize, count.parse::<u32>().ok()? as usize))
    };
    Some([range('-')?, range('+')?])
}

/// The text in `@@ text`, `@@ text @@` or `@@ -1 +1 @@ text`.
pub(super) fn anchor(header: &[u8]) -> Option<&[u8]> {
    let text = match header.windows(2).position(|pair| pair == b"@@") {
        Some(at) if ranges(header).is_some() || !header[at + 2..].trim_ascii().is_empty() => {
            &header[at + 2..]
        }
        Some(at) => &header[..at],
        None => header,
    };
    text.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii()).then(|| text.trim_ascii())
}

/// A line with no sign is context that lost its space. `None` is "\ No newline at end of file", in any language.
pub(super) fn sign(line: &[u8]) -> Option<Sign> {
    match line {
        [b'\\', b' ', ..] => None,
        [b'-', ..] => Some(Sign::Remove),
        [b'+', ..] => Some(Sign::Add),
        _ => Some(Sign::Keep),
    }
}

pub(super) fn is_empty(line: &[u8]) -> bool {
    without_cr(line).is_empty()
}

fn lines<'a>(body: &[&'a [u8]], first_number: usize, around: Surroundings<'_>) -> Result<Vec<HunkLine<'a>>> {
    let mut lines = Vec::<HunkLine<'a>>::with_capacity(body.len());
    let (mut old_has_ended, mut new_has_ended) = (false, false);
    for (&line, number) in body.iter().zip(first_number..) {
        match (around.sign(line), lines.last_mut()) {
            (Some(sign), _)
                if (old_has_ended && sign != Sign::Add) || (new_has_ended && sign != Sign::Remove) =>
            {
                let why = "comes after \"\\ No newline at end of file\"";
                return Err(at_line(number, line, why).with_hint("Remove one of them"));
            }
            (Some(sign), _) => lines.push(HunkLine::new(sign, line, number)),
            (None, Some(last)) => {
                last.lacks_newline = true;
                old_has_ended |= last.sign != Sign::Add;
                new_has_ended |= last.sign != Sign::Remove;
            }
            (None, None) => return Err(Error::request(format!("{} follows no line", quote(line)))),
        }
    }
    Ok(lines)
}
