//! The lines of a file that `@@ def f():` names, and the places that they choose for a hunk.

use std::ops::Range;

use super::indent;
use super::merge::SearchBudget;
use crate::Result;

/// A line that an anchor names, with the lines that are indented beneath it.
struct Block {
    line: usize,
    /// `None` if nothing is indented beneath it, as for a heading.
    end: Option<usize>,
}

#[derive(Default)]
pub(super) struct Anchors {
    /// Where the innermost anchor that the file has is found, in order.
    blocks: Vec<Block>,
    /// The anchor is the whole of those lines.
    is_exact: bool,
}

impl Anchors {
    /// Looks for each anchor beneath the one before. One that the file lacks says nothing.
    pub fn find(file: &[&[u8]], anchors: &[&[u8]], budget: &mut SearchBudget) -> Result<Self> {
        let mut found = Self::default();
        for anchor in anchors {
            let (mut whole, mut partial) = (Vec::new(), Vec::new());
            for at in found.beneath(file.len()).into_iter().flatten() {
                budget.spend(1 + file[at].len() * (1 + anchor.len() / 64) / 8)?;
                if file[at].trim_ascii() == *anchor {
                    whole.push(at);
                } else if whole.is_empty() && has_words(file[at], anchor) {
                    partial.push(at);
                }
            }
            let is_exact = !whole.is_empty();
            let lines = if is_exact { whole } else { partial };
            budget.spend(found.blocks.len())?;
            if !lines.is_empty() {
                let blocks = lines.into_iter().map(|line| Block::new(file, line, budget));
                found = Self { blocks: blocks.collect::<Result<_>>()?, is_exact };
            }
        }
        Ok(found)
    }

    /// The lines in which to look for the next anchor, each once.
    fn beneath(&self, length: usize) -> Vec<Range<usize>> {
        let mut next = 0;
        let ranges = self.blocks.iter().map(|block| {
            let range = next.max(block.line + 1)..block.end.unwrap_or(length);
            next = next.max(range.end);
            range
        });
        ranges.chain(self.blocks.is_empty().then_some(0..length)).collect()
    }

    /// The one line that is exactly the anchor.
    pub fn only_line(&self) -> Option<usize> {
        if let ([block], true) = (&self.blocks[..], self.is_exact) { Some(block.line) } else { None }
    }

    /// Those of the sorted `places` for `length` lines that are in a block, or else those that follow one.
    pub fn choose(&self, places: &[usize], length: usize, budget: &mut SearchBudget) -> Result<Vec<usize>> {
        let reaching = |line| &places[places.partition_point(|at| at + length <= line)..];
        let mut chosen = Vec::new();
        for block in &self.blocks {
            let later = reaching(block.line);
            let count = block.end.map_or(later.len().min(1), |end| later.partition_point(|at| *at < end));
            budget.spend(1 + count * 8)?;
            chosen.extend(&later[..count]);
        }
        if let Some(first) = self.blocks.first().filter(|_| chosen.is_empty()) {
            // A hunk just above the line, such as for its decorator, is still about it.
            return Ok(reaching(first.line.saturating_sub(1)).to_vec());
        }
        chosen.sort_unstable();
        chosen.dedup();
        Ok(chosen)
    }
}

impl Block {
    fn new(file: &[&[u8]], line: usize, budget: &mut SearchBudget) -> Result<Self> {
        let (depth, mut end, mut has_body) = (indent(file[line]), line + 1, false);
        while let Some(next) = file.get(end) {
            budget.spend(1 + next.len() / 32)?;
            match next.trim_ascii() {
                [] => {}
                _ if indent(next) > depth => has_body = true,
                // The rest of a long signature, and the braces of the body.
                [b')' | b'{' | b'}', ..] | b"where" if indent(next) == depth => {}
                _ => break,
            }
            end += 1;
        }
        Ok(Self { line, end: has_body.then_some(end) })
    }
}

/// Whether `line` holds `words`, and not only as part of a longer name.
fn has_words(line: &[u8], words: &[u8]) -> bool {
    let is_name = |byte: Option<&u8>| byte.is_some_and(|it| it.is_ascii_alphanumeric() || *it == b'_');
    line.windows(words.len()).enumerate().any(|(at, window)| {
        window == words
            && !(is_name(words.first()) && is_name(line[..at].last()))
            && !(is_name(words.last()) && is_name(line.get(at + words.len())))
    })
}
