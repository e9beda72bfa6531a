//! One stream of output, kept within its cap.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fmt;

/// What a command wrote to one stream. Past the cap, the first and last halves are kept.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Output {
    kept: Vec<u8>,
    /// Where in `kept` the missing bytes were.
    gap: usize,
    written: u64,
}

impl Output {
    /// The bytes that were kept, with nothing to mark a gap.
    pub fn bytes(&self) -> &[u8] {
        &self.kept
    }

    /// The bytes before and after the gap. Without a gap, the second part is empty.
    pub fn halves(&self) -> (&[u8], &[u8]) {
        self.kept.split_at(self.gap)
    }

    /// The output as text, with replacement characters for invalid UTF-8 and a line that marks a gap.
    pub fn text(&self) -> Cow<'_, str> {
        if !self.is_truncated() {
            return String::from_utf8_lossy(&self.kept);
        }
        // A character that the gap cuts through goes with it.
        let (head, tail) = self.halves();
        let head = &head[..head.len() - unfinished_character(head)];
        let tail = &tail[tail.iter().take(3).take_while(|byte| matches!(byte, 0x80..0xc0)).count()..];
        let missing = self.written - (head.len() + tail.len()) as u64;
        let newline = if head.last().is_none_or(|byte| *byte == b'\n') { "" } else { "\n" };
        let (head, tail) = (String::from_utf8_lossy(head), String::from_utf8_lossy(tail));
        format!("{head}{newline}[... {missing} bytes truncated ...]\n{tail}").into()
    }

    /// How many bytes the command wrote, kept or not.
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Keeps only what a lower cap would have.
    pub(crate) fn cut_to(&mut self, cap: usize) {
        if self.kept.len() > cap {
            self.gap = cap.div_ceil(2);
            self.kept = [&self.kept[..self.gap], &self.kept[self.kept.len() - cap / 2..]].concat();
        }
    }

    /// Whether any bytes were left out.
    pub fn is_truncated(&self) -> bool {
        self.written > self.kept.len() as u64
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().fmt(f)
    }
}

/// How many bytes at the end begin a character that more bytes could complete.
pub(crate) fn unfinished_character(bytes: &[u8]) -> usize {
    let is_unfinished = |length: &usize| {
        let error = str::from_utf8(&bytes[bytes.len() - length..]).err();
        error.is_some_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(is_unfinished).unwrap_or(0)
}

/// An [`Output`] being written. Its memory never grows past the cap.
pub(crate) struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    cap: usize,
    written: u64,
}

impl Capture {
    pub fn new(cap: u64) -> Self {
        Self {
            head: Vec::new(),
            tail: VecDeque::new(),
            cap: usize::try_from(cap).unwrap_or(usize::MAX),
            written: 0,
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.written += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(self.cap.div_ceil(2) - self.head.len()));
        self.head.extend_from_slice(head);
        let room = self.cap / 2;
        let rest = &rest[rest.len().saturating_sub(room)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(room));
        self.tail.extend(rest);
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.cap as u64))
    }

    pub fn is_over(&self) -> bool {
        self.written > self.cap as u64
    }

    pub fn finish(self) -> Output {
        let gap = if self.is_over() { self.head.len() } else { self.head.len() + self.tail.len() };
        let mut kept = self.head;
        kept.extend(self.tail);
        Output { kept, gap, written: self.written }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn capture(cap: u64, writes: &[impl AsRef<[u8]>]) -> Output {
        let mut capture = Capture::new(cap);
        writes.iter().for_each(|bytes| capture.push(bytes.as_ref()));
        capture.finish()
    }

    #[test]
    fn text_marks_the_gap_and_cuts_no_character() {
        assert_eq!(capture(6, &["abc", "def"]).text(), "abcdef");
        assert_eq!(capture(6, &["abc", "defg"]).text(), "abc\n[... 1 bytes truncated ...]\nefg");
        assert_eq!(capture(6, &["ééééé"]).text(), "é\n[... 6 bytes truncated ...]\né");
        assert_eq!(capture(0, &["a"]).text(), "[... 1 bytes truncated ...]\n");
    }

    proptest! {
        #[test]
        fn keeps_the_first_and_last_halves(cap in 0..40_usize, writes: Vec<Vec<u8>>) {
            let all = writes.concat();
            let output = capture(cap as u64, &writes);
            prop_assert_eq!(output.written(), all.len() as u64);
            prop_assert_eq!(output.text().contains("bytes truncated"), all.len() > cap);
            if all.len() > cap {
                prop_assert_eq!(output.halves(), (&all[..cap.div_ceil(2)], &all[all.len() - cap / 2..]));
            } else {
                prop_assert_eq!(output.halves(), (&all[..], &[][..]));
            }
        }
    }
}
