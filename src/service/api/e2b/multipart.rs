//! Splits a `multipart/form-data` body into its files, in bounded memory.
//!
//! The usual crate, multer, buffers a preamble or a part's headers of any length. This file imports nothing of the
//! service, so that a `cargo fuzz` target can include it.

use memchr::memmem;

pub const MAX_HEAD: usize = 16 << 10;
/// RFC 2046's limit.
const MAX_BOUNDARY: usize = 70;

#[derive(Debug, PartialEq)]
pub enum Piece {
    /// A part begins, with its file's name if it has one.
    Start(Option<Vec<u8>>),
    Data(Vec<u8>),
    /// The part is whole.
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Preamble,
    AfterDelimiter,
    Content,
    Done,
}

pub struct Parts {
    delimiter: Vec<u8>,
    buffer: Vec<u8>,
    /// How much of `buffer` has been parsed.
    taken: usize,
    state: State,
}

impl Parts {
    /// `None` if the type is another.
    pub fn new(content_type: &[u8]) -> Option<Result<Self, &'static str>> {
        const TYPE: &[u8] = b"multipart/form-data";
        content_type.get(..TYPE.len()).filter(|start| start.eq_ignore_ascii_case(TYPE))?;
        let boundary =
            parameter(content_type, b"boundary").filter(|it| (1..=MAX_BOUNDARY).contains(&it.len()));
        Some(boundary.ok_or("its Content-Type has no boundary of 1 to 70 bytes").map(|boundary| Self {
            delimiter: [b"\r\n--", boundary].concat(),
            // The first delimiter need not follow a line break.
            buffer: b"\r\n".into(),
            taken: 0,
            state: State::Preamble,
        }))
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        if self.state != State::Done {
            self.buffer.extend_from_slice(bytes);
        }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// `None` until more has been pushed.
    pub fn next_piece(&mut self) -> Result<Option<Piece>, &'static str> {
        let rest = &self.buffer[self.taken..];
        match self.state {
            State::Done => Ok(None),
            State::AfterDelimiter if rest.starts_with(b"--") => {
                self.state = State::Done;
                Ok(None)
            }
            State::AfterDelimiter => match memmem::find(&rest[..rest.len().min(MAX_HEAD)], b"\r\n\r\n") {
                Some(end) => {
                    let name = file_name(&rest[..end]);
                    (self.taken, self.state) = (self.taken + end + 4, State::Content);
                    Ok(Some(Piece::Start(name)))
                }
                None if rest.len() >= MAX_HEAD => Err("a part's headers are over 16 KiB"),
                None => Ok(None),
            },
            state => {
                let found = memmem::find(rest, &self.delimiter);
                // The last bytes may be the start of a delimiter.
                let length = found.unwrap_or(rest.len().saturating_sub(self.delimiter.len() - 1));
                self.taken += length;
                if state == State::Content && length > 0 {
                    return Ok(Some(Piece::Data(rest[..length].into())));
                }
                if found.is_none() {
                    return Ok(None);
                }
                (self.taken, self.state) = (self.taken + self.delimiter.len(), State::AfterDelimiter);
                if state == State::Content { Ok(Some(Piece::End)) } else { self.next_piece() }
            }
        }
    }
}

/// With the escapes of HTML's form encoding undone, and httpx's doubled backslash.
fn file_name(head: &[u8]) -> Option<Vec<u8>> {
    const NAME: &[u8] = b"content-disposition:";
    const ESCAPES: [(&[u8], u8); 4] = [(b"%22", b'"'), (b"%0A", b'\n'), (b"%0D", b'\r'), (b"\\\\", b'\\')];
    let mut lines = head.split(|byte| *byte == b'\n');
    let line =
        lines.find(|line| line.get(..NAME.len()).is_some_and(|start| start.eq_ignore_ascii_case(NAME)))?;
    let (mut rest, mut name) = (parameter(line, b"filename")?, Vec::new());
    while let Some((&first, after)) = rest.split_first() {
        let escape = ESCAPES.iter().find_map(|(escape, byte)| Some((*byte, rest.strip_prefix(*escape)?)));
        let (byte, after) = escape.unwrap_or((first, after));
        name.push(byte);
        rest = after;
    }
    Some(name)
}

/// The value of `; name=value` or `; name="value"` in a header.
fn parameter<'a>(header: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    let split = |bytes: &'a [u8], at| memchr::memchr(at, bytes).map(|end| (&bytes[..end], &bytes[end + 1..]));
    let mut rest = split(header, b';')?.1;
    loop {
        let (name, after) = split(rest, b'=')?;
        let (value, after) = match after.strip_prefix(b"\"") {
            Some(quoted) => {
                split(quoted, b'"').map(|(value, after)| (value, split(after, b';').unwrap_or_default().1))?
            }
            None => split(after, b';')
                .map_or((after.trim_ascii(), &[][..]), |(value, after)| (value.trim_ascii(), after)),
        };
        if name.trim_ascii().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
        rest = after;
    }
}
