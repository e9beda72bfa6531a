//! The map of a sparse file. GNU tar's format 1.0 is written, and its three earlier ones are read too.

use std::io::{BufRead, Read};
use std::ops::Range;

use tar::{EntryType, Header};

use super::content::skip_padding;
use super::member::{BLOCK, MemberKind, padding, stored};
use super::read::{Budget, Records, field, malformed, number, read_block};
use crate::Result;
use crate::fs::damaged;

// Where GNU's own format has the map's first part, and the file's size, in a header.
const HEADER_MAP: Range<usize> = 386..483;
const HEADER_SIZE: Range<usize> = 483..495;
/// Each further block of that map. Like the first part, it ends with a byte that says whether one follows.
const BLOCK_MAP: Range<usize> = 0..505;

/// A count, then each extent's start and length, in lines. An empty extent marks the file's end.
pub(super) fn show_map(size: u64, extents: &[Range<u64>]) -> Vec<u8> {
    let mut map = format!("{}\n", extents.len() + 1).into_bytes();
    for extent in extents.iter().chain([&(size..size)]) {
        map.extend(format!("{}\n{}\n", extent.start, extent.end - extent.start).bytes());
    }
    map.extend(padding(map.len() as u64));
    map
}

/// `None` for a file that is not sparse. `length` is how many bytes the header says that the member has.
pub(super) fn read_map(
    archive: &mut impl BufRead,
    (header, records): (&Header, &Records<'_>),
    mut length: u64,
    budget: &mut impl Budget,
) -> Result<Option<MemberKind>> {
    let mut map = Map { extents: Vec::new(), reached: 0, short: 0, budget };
    let size = if header.entry_type() == EntryType::GNUSparse {
        map.read_blocks(archive, header)?;
        field(&header.as_bytes()[HEADER_SIZE])
    } else if let Some(size) = records.get("GNU.sparse.realsize") {
        length = map.read_lines(archive, length)?;
        number(size)
    } else if let Some(size) = records.get("GNU.sparse.size") {
        map.read_records(records)?;
        number(size)
    } else {
        return Ok(None);
    };
    let size = size.filter(|size| map.reached <= *size && stored(&map.extents) == length);
    Ok(Some(MemberKind::File { size: size.ok_or_else(malformed)?, extents: map.extents }))
}

struct Map<'a, B> {
    extents: Vec<Range<u64>>,
    reached: u64,
    /// How many extents are under a block.
    short: usize,
    budget: &'a mut B,
}

impl<B: Budget> Map<'_, B> {
    fn add(&mut self, start: Option<u64>, count: Option<u64>) -> Result<()> {
        let (start, count) = start.zip(count).ok_or_else(malformed)?;
        // Only the marks of the file's start and end, and its last data, cost less than a block. So the budget
        // bounds the map too.
        self.short += usize::from(count < BLOCK);
        let end = start.checked_add(count).filter(|_| self.reached <= start && self.short <= 3);
        self.reached = end.ok_or_else(malformed)?;
        self.budget.spend_extent(count)?;
        self.extents.extend((count > 0).then_some(start..self.reached));
        Ok(())
    }

    fn read_blocks(&mut self, archive: &mut impl Read, header: &Header) -> Result<()> {
        let mut part = header.as_bytes()[HEADER_MAP].to_vec();
        loop {
            let (entries, is_continued) = part.as_chunks::<24>();
            for entry in entries.iter().take_while(|entry| entry[0] != 0) {
                self.add(field(&entry[..12]), field(&entry[12..]))?;
            }
            match (is_continued, entries.last()) {
                ([0], _) => return Ok(()),
                (_, Some([0, ..])) => return Err(malformed()),
                _ => part = read_block(archive)?[BLOCK_MAP].to_vec(),
            }
        }
    }

    /// `length` is that of the map and the content together. Returns that of the content.
    fn read_lines(&mut self, archive: &mut impl BufRead, length: u64) -> Result<u64> {
        let mut member = archive.take(length);
        let mut next = || {
            let mut line = Vec::new();
            member.by_ref().take(21).read_until(b'\n', &mut line).map_err(damaged)?;
            Ok::<_, crate::Error>(line.strip_suffix(b"\n").and_then(number::<u64>))
        };
        for _ in 0..next()?.ok_or_else(malformed)? {
            self.add(next()?, next()?)?;
        }
        let map_length = length - member.limit();
        skip_padding(&mut member, map_length)?;
        Ok(member.limit())
    }

    /// Format 0.1 has one record with all of the numbers, and 0.0 a record for each.
    fn read_records(&mut self, records: &Records<'_>) -> Result<()> {
        let values = records.all(&["GNU.sparse.map", "GNU.sparse.offset", "GNU.sparse.numbytes"]);
        let mut numbers = values.flat_map(|value| value.split(|byte| *byte == b',')).map(number);
        while let Some(start) = numbers.next() {
            self.add(start, numbers.next().flatten())?;
        }
        Ok(())
    }
}

/// How many aligned runs of 2^`bits` bytes the extents touch. They are in order, and none is empty.
pub(in crate::worker) fn spans(extents: &[Range<u64>], bits: u32) -> u64 {
    let (mut count, mut next) = (0, 0);
    for extent in extents {
        let end = (extent.end - 1).unbounded_shr(bits) + 1;
        count += end - extent.start.unbounded_shr(bits).max(next);
        next = end;
    }
    count
}
