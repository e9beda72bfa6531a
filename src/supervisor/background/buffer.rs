//! The latest output of a background process: both streams in the order that they were read, addressed by offset.

use std::collections::VecDeque;

use crate::{Chunk, Event};

pub(super) const CAPACITY: usize = 1 << 20;
/// Bounds the cost of a guest that writes single bytes to each stream in turn.
const MAX_RUNS: usize = 16 << 10;

/// What a [`BackgroundProcess`](crate::BackgroundProcess) wrote from some offset on.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// The pieces of both streams, in the order that they were read.
    pub events: Vec<Event>,
    /// The offset to read from next. An offset counts the bytes of both streams.
    pub next_offset: u64,
    /// How many bytes from the offset that was asked for had already been dropped from the buffer.
    pub skipped: u64,
    /// Whether the process has ended, so that no more will come.
    pub has_ended: bool,
}

#[derive(Debug, Default)]
pub(super) struct OutputBuffer {
    bytes: VecDeque<u8>,
    /// The length of each stretch of `bytes` that is from one stream, and whether that is stderr.
    runs: VecDeque<(usize, bool)>,
    /// The offset of the first byte that is still here.
    start: u64,
}

impl OutputBuffer {
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn size(&self) -> usize {
        self.bytes.capacity() + self.runs.capacity() * size_of::<(usize, bool)>()
    }

    /// An unfinished character waits for its end, so no offset that a read returns lies inside one.
    pub fn push(&mut self, event: &Event) {
        let (bytes, is_stderr) = match event {
            Event::Stdout(chunk) => (chunk.whole_characters(), false),
            Event::Stderr(chunk) => (chunk.whole_characters(), true),
        };
        if bytes.is_empty() {
            return;
        }
        // Room is made first, so that the queue never grows to twice the capacity.
        while let Some(&(length, _)) = self.runs.front() {
            let excess = (self.bytes.len() + bytes.len()).saturating_sub(CAPACITY);
            match excess {
                _ if self.runs.len() == MAX_RUNS || excess >= length => self.drop_front(length),
                0 => break,
                _ => {
                    let rest = self.bytes.range(excess..length).take(3);
                    self.drop_front(excess + rest.take_while(|byte| matches!(byte, 0x80..0xc0)).count());
                }
            }
        }
        self.bytes.reserve_exact((self.bytes.len() + bytes.len()).next_power_of_two() - self.bytes.len());
        self.bytes.extend(bytes);
        match self.runs.back_mut() {
            Some((length, stream)) if *stream == is_stderr => *length += bytes.len(),
            _ => self.runs.push_back((bytes.len(), is_stderr)),
        }
    }

    /// `count` is at most the length of the first run.
    fn drop_front(&mut self, count: usize) {
        self.bytes.drain(..count);
        self.start += count as u64;
        self.runs.front_mut().into_iter().for_each(|(length, _)| *length -= count);
        self.runs.pop_front_if(|(length, _)| *length == 0);
    }

    /// An offset beyond the end reads as the end.
    pub fn read(&self, offset: u64, has_ended: bool) -> ProcessOutput {
        let first = usize::try_from(offset.saturating_sub(self.start)).unwrap_or(usize::MAX);
        let (mut events, mut end) = (Vec::new(), self.bytes.len());
        for &(length, is_stderr) in self.runs.iter().rev() {
            if end <= first {
                break;
            }
            let chunk = Chunk::whole(self.bytes.range((end - length).max(first)..end).copied().collect());
            events.push(if is_stderr { Event::Stderr(chunk) } else { Event::Stdout(chunk) });
            end -= length;
        }
        events.reverse();
        ProcessOutput {
            events,
            next_offset: self.end(),
            skipped: self.start.saturating_sub(offset),
            has_ended,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn event(text: &str, is_stderr: bool) -> Event {
        let chunk = Chunk::whole(text.into());
        if is_stderr { Event::Stderr(chunk) } else { Event::Stdout(chunk) }
    }

    /// Each byte with its stream.
    fn flatten(events: &[Event]) -> Vec<(u8, bool)> {
        let mut bytes = Vec::new();
        for event in events {
            let (Event::Stdout(chunk) | Event::Stderr(chunk)) = event;
            assert!(str::from_utf8(chunk.bytes()).is_ok(), "a character was cut");
            bytes.extend(chunk.bytes().iter().map(|byte| (*byte, matches!(event, Event::Stderr(_)))));
        }
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(8))]

        #[test]
        fn a_read_gives_the_latest_of_what_was_written(
            writes in prop::collection::vec((0..21_000_usize, any::<bool>()), 0..80),
        ) {
            let events = Vec::from_iter(writes.iter().map(|(count, stream)| event(&"€".repeat(*count), *stream)));
            let mut buffer = OutputBuffer::default();
            events.iter().for_each(|event| buffer.push(event));
            let (written, read) = (flatten(&events), buffer.read(0, false));
            let kept = flatten(&read.events);
            prop_assert!(written.ends_with(&kept));
            prop_assert!(kept.len() + 3 >= written.len().min(CAPACITY) && buffer.bytes.capacity() <= CAPACITY);
            prop_assert_eq!(read.next_offset, written.len() as u64);
            prop_assert_eq!(read.skipped, (written.len() - kept.len()) as u64);
        }
    }

    #[test]
    fn a_read_starts_at_its_offset() {
        let mut buffer = OutputBuffer::default();
        [("ab", false), ("c", false), ("de", true)]
            .iter()
            .for_each(|(text, to)| buffer.push(&event(text, *to)));
        assert_eq!(buffer.read(1, false).events, [event("bc", false), event("de", true)]);
        assert_eq!(buffer.read(4, false).events, [event("e", true)]);
        let beyond = buffer.read(u64::MAX, false);
        assert_eq!((beyond.events.len(), beyond.next_offset, beyond.skipped), (0, 5, 0));
    }

    #[test]
    fn alternating_single_bytes_take_bounded_memory() {
        let mut buffer = OutputBuffer::default();
        (0..MAX_RUNS * 3).for_each(|count| buffer.push(&event("x", count % 2 == 0)));
        assert_eq!(buffer.read(0, false).events.len(), MAX_RUNS);
        assert!(buffer.size() < CAPACITY);
    }
}
