//! Finding where a hunk goes. Every old line must match, at one unambiguous position.

use super::anchor::Anchors;
use super::extent::lacks_sign;
use super::hunk::{Hunk, HunkLine, Sign, is_empty};
use super::merge::SearchBudget;
use super::parse::cut_short;
use super::{bare, indent, quote, without_cr};
use crate::{Error, Result};

/// A way to read a hunk. Each is tried only if those before it match nowhere.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    AsWritten,
    /// An indented context line may have lost its leading space. This holds for the readings below too.
    LostSpaces,
    /// Empty lines among added lines have lost their `+`.
    LostPluses,
    /// The last, blank context line stands for the file's final newline.
    PastTheEnd,
}

impl Reading {
    const ALL: [Self; 4] = [Self::AsWritten, Self::LostSpaces, Self::LostPluses, Self::PastTheEnd];

    /// The hunk's lines, unless this reading is nothing new.
    fn lines<'a>(self, hunk: &Hunk<'a>) -> Option<Vec<HunkLine<'a>>> {
        let mut lines = hunk.lines.clone();
        let is_new = match self {
            Self::AsWritten => true,
            Self::LostSpaces => lines.iter().any(|line| line.written.starts_with(b" ")),
            Self::LostPluses => restore_pluses(&mut lines, hunk.is_enclosed),
            Self::PastTheEnd => {
                lines.pop_if(|line| line.sign == Sign::Keep && is_empty(line.text)).is_some()
                    && lines.iter().any(HunkLine::is_old)
            }
        };
        is_new.then_some(lines)
    }
}

/// Makes added lines of the empty ones between added lines, and says whether there were any.
fn restore_pluses(lines: &mut [HunkLine<'_>], is_enclosed: bool) -> bool {
    // What follows the last old line could be prose.
    let last_old = lines.iter().rposition(|line| line.is_old() && !line.is_blank()).unwrap_or(0);
    let end = if is_enclosed { lines.len() } else { last_old };
    let written: Vec<_> = (0..end).filter(|at| !is_empty(lines[*at].written)).collect();
    let mut has_restored = false;
    for (&before, &after) in written.iter().zip(written.iter().skip(1)) {
        if lines[before].sign == Sign::Add && lines[after].sign == Sign::Add {
            lines[before + 1..after].iter_mut().for_each(|line| line.sign = Sign::Add);
            has_restored |= before + 1 < after;
        }
    }
    has_restored
}

pub(super) struct Search<'s> {
    file: &'s [&'s [u8]],
    budget: &'s mut SearchBudget,
    is_generated: bool,
    /// How far the hunk before was from where it said.
    shift: isize,
    /// Where the hunk before said that it starts, and where it does.
    previous: Option<(Option<usize>, usize)>,
}

impl<'s> Search<'s> {
    pub fn new(file: &'s [&'s [u8]], budget: &'s mut SearchBudget, is_generated: bool) -> Self {
        Self { file, budget, is_generated, shift: 0, previous: None }
    }

    /// How many of the file's lines come before the hunk, and its lines as they fit there.
    pub fn place<'a>(&mut self, hunk: &Hunk<'a>) -> Result<(usize, Vec<HunkLine<'a>>)> {
        for reading in Reading::ALL {
            let Some(lines) = reading.lines(hunk) else { continue };
            let old: Vec<_> = lines.iter().filter(|line| line.is_old()).collect();
            let Some(at) = self.find(hunk, &old, reading)? else { continue };
            self.check_lost_spaces(&lines, at)?;
            self.check_end(hunk, at + old.len())?;
            self.shift = hunk.start.map_or(0, |start| at.cast_signed() - start.cast_signed());
            self.previous = Some((hunk.start, at));
            return Ok((at, lines));
        }
        Err(self.mismatch(hunk)?)
    }

    fn expected(&self, hunk: &Hunk<'_>) -> Option<usize> {
        hunk.start.and_then(|start| start.checked_add_signed(self.shift))
    }

    fn find(&mut self, hunk: &Hunk<'_>, old: &[&HunkLine<'_>], reading: Reading) -> Result<Option<usize>> {
        if old.is_empty() {
            return self.place_without_context(hunk).map(Some);
        }
        // Blank lines may follow a hunk that is at the end.
        let min_end = match reading {
            Reading::PastTheEnd => self.file.len(),
            _ if hunk.is_at_end => {
                self.file.iter().rposition(|it| !bare(it).is_empty()).map_or(0, |it| it + 1)
            }
            _ => 0,
        };
        self.budget.spend(if hunk.is_at_end { self.file.len() - min_end } else { 0 })?;
        let first = min_end.saturating_sub(old.len());
        if let Some(at) = self.expected(hunk).filter(|at| *at >= first)
            && self.matching(old, at, reading)? == old.len()
        {
            return Ok(Some(at));
        }
        let mut places = Vec::new();
        for at in first..self.file.len() {
            if self.matching(old, at, reading)? == old.len() {
                places.push(at);
            }
        }
        if places.is_empty() { Ok(None) } else { self.choose(hunk, &places, old.len()).map(Some) }
    }

    /// Picks among the places where `length` old lines match.
    fn choose(&mut self, hunk: &Hunk<'_>, places: &[usize], length: usize) -> Result<usize> {
        // Beside line numbers, an anchor is only the heading that diff found above the hunk.
        if let ([at], Some(_)) = (self.in_order(hunk, places), hunk.start) {
            return Ok(*at);
        }
        let anchors = Anchors::find(self.file, &hunk.anchors, self.budget)?;
        let chosen = anchors.choose(places, length, self.budget)?;
        if let Some(line) = anchors.only_line().filter(|_| chosen.is_empty()) {
            let anchor = quote(self.file[line].trim_ascii());
            let why =
                format!("it fits at line {}, but not below {anchor} at line {}", places[0] + 1, line + 1);
            return Err(Error::request(why).with_hint("Read the file again"));
        }
        match self.in_order(hunk, if chosen.is_empty() { places } else { &chosen }) {
            [first, second, ..] => {
                Err(Error::request(format!("it fits at line {} and at line {}", first + 1, second + 1))
                    .with_hint("Add context lines, or correct its \"@@\" line"))
            }
            only => Ok(only[0]),
        }
    }

    /// Hunks come in the file's order, unless their numbers say otherwise or none fits later.
    fn in_order<'p>(&self, hunk: &Hunk<'_>, places: &'p [usize]) -> &'p [usize] {
        let floor = self.previous.filter(|(start, _)| *start <= hunk.start).map(|(_, at)| at);
        let later = &places[places.partition_point(|at| Some(*at) <= floor)..];
        if later.is_empty() { places } else { later }
    }

    fn place_without_context(&mut self, hunk: &Hunk<'_>) -> Result<usize> {
        let is_trusted = hunk.is_counted_right && self.shift == 0;
        let at = match hunk.start {
            _ if self.file.is_empty() || hunk.is_at_end => Some(self.file.len()),
            // By hand, a start of 0 is as likely to mean a new file as new first lines.
            Some(at) => (is_trusted && at <= self.file.len() && (at > 0 || self.is_generated)).then_some(at),
            None => self.below_anchor(hunk)?,
        };
        at.ok_or_else(|| {
            Error::request("nothing shows where it goes, and the file is not empty")
                .with_hint("Add context lines")
        })
    }

    /// The line after the hunk's anchor, if the added lines are indented as that one is.
    fn below_anchor(&mut self, hunk: &Hunk<'_>) -> Result<Option<usize>> {
        let Some(line) = Anchors::find(self.file, &hunk.anchors, self.budget)?.only_line() else {
            return Ok(None);
        };
        let next = self.file[line + 1..].iter().find(|it| !it.trim_ascii().is_empty());
        let depth = indent(self.file[line]).max(next.map_or(0, |next| indent(next)));
        let added = hunk.lines.iter().find(|line| !line.is_blank());
        let is_last_anchor = hunk.anchors.last() == Some(&self.file[line].trim_ascii());
        Ok((is_last_anchor && added.is_some_and(|it| indent(it.text) == depth)).then_some(line + 1))
    }

    /// How many of the lines match from `at` on.
    fn matching(&mut self, old: &[&HunkLine<'_>], at: usize, reading: Reading) -> Result<usize> {
        let mut count = 0;
        for (line, found) in old.iter().zip(self.file.get(at..).unwrap_or_default()) {
            self.budget.spend(1 + line.text.len().min(found.len()) / 256)?;
            let is_same = without_cr(line.text) == bare(found)
                || (reading != Reading::AsWritten && line.sign == Sign::Keep && is_verbatim(line, found));
            if !is_same || (line.lacks_newline && found.ends_with(b"\n")) {
                break;
            }
            count += 1;
        }
        Ok(count)
    }

    /// Where context has lost its spaces, a `+` may belong to the file, or stand in the place of a space.
    fn check_lost_spaces(&self, lines: &[HunkLine<'_>], at: usize) -> Result<()> {
        let old = || lines.iter().filter(|line| line.is_old()).zip(&self.file[at..]);
        if !old().any(|(line, found)| line.sign == Sign::Keep && !line.is_blank() && is_verbatim(line, found))
        {
            return Ok(());
        }
        let refuse = |line: &HunkLine<'_>, why: &str| {
            Err(line
                .refuse(&format!("{why}, since the context lines lack their leading space"))
                .with_hint("Start each context line with a space"))
        };
        let first_old = lines.iter().position(HunkLine::is_old).unwrap_or(0);
        let mut next = at;
        for (index, line) in lines.iter().enumerate() {
            let place = if index < first_old { at.checked_sub(first_old - index) } else { Some(next) };
            let found = place.and_then(|place| self.file.get(place));
            if !line.is_old() && !line.is_blank() && found.is_some_and(|found| is_verbatim(line, found)) {
                return refuse(line, "could be context or an added line");
            }
            next += usize::from(line.is_old());
        }
        let has_depth = |depth| old().any(|(line, found)| !line.is_blank() && indent(found) == depth);
        match lines.iter().find(|line| !line.is_old() && line.text.starts_with(b" ") && !line.is_blank()) {
            Some(line)
                if old().all(|(line, _)| line.sign == Sign::Keep)
                    && has_depth(indent(line.text) + 1)
                    && !has_depth(indent(line.text)) =>
            {
                refuse(line, "may be indented one space short")
            }
            _ => Ok(()),
        }
    }

    /// Checks what the hunk says about the file's lines from `end` on.
    fn check_end(&self, hunk: &Hunk<'_>, end: usize) -> Result<()> {
        if end < self.file.len() {
            if hunk.lines.iter().any(|line| line.lacks_newline) {
                return Err(Error::request("it says \"No newline at end of file\", but the file goes on"));
            }
            if hunk.may_be_cut {
                return Err(cut_short());
            }
        }
        let mut rest = self.file[end..].iter();
        for line in &hunk.prose {
            let is_next = |found: &&[u8]| without_cr(line.text) == bare(found) || is_verbatim(line, found);
            if line.is_old() && !rest.next().is_some_and(is_next) {
                break;
            }
            if line.sign != Sign::Keep {
                return Err(line.may_be_prose());
            }
        }
        Ok(())
    }

    /// Says which line differs, at the place where most of the hunk matches.
    fn mismatch(&mut self, hunk: &Hunk<'_>) -> Result<Error> {
        let old: Vec<_> = hunk.old().collect();
        let mut nearest = (0, self.expected(hunk).unwrap_or(0).min(self.file.len()));
        for at in [nearest.1].into_iter().chain(0..self.file.len()) {
            let count = self.matching(&old, at, Reading::LostSpaces)?;
            if count > nearest.0 {
                nearest = (count, at);
            }
        }
        let at = nearest.1 + nearest.0;
        let found = match self.file.get(at) {
            Some(line) => format!("line {} is {}", at + 1, quote(bare(line))),
            None => "the file ends".into(),
        };
        // An empty line that sets text apart from the hunk is not the cause.
        let unsigned =
            old[nearest.0..].iter().find(|it| !is_empty(it.written)).filter(|it| lacks_sign(it.written));
        Ok(match unsigned.or(old.get(nearest.0)) {
            None => Error::request(format!("it says \"*** End of File\", but after it {found}"))
                .with_hint("Read the file again"),
            Some(line) if lacks_sign(line.written) => line
                .refuse(&format!("does not start with a space, - or +, and is not context where {found}"))
                .with_hint("Give it its sign, or remove it"),
            Some(line) => {
                let note = if line.lacks_newline { " with no newline" } else { "" };
                let wanted = quote(without_cr(line.text));
                Error::request(format!("it does not match: it expects {wanted}{note} where {found}"))
                    .with_hint("Read the file again")
            }
        })
    }
}

/// Whether the patch has the file's line as it is, with no sign before it.
fn is_verbatim(line: &HunkLine<'_>, found: &[u8]) -> bool {
    without_cr(line.written) == bare(found)
}
