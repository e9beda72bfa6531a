//! The supervisor's side of `cells.py`, the stateful interpreter. Numbers are 32 bits, little-endian.
//!
//! A request, on stdin, is the cell's number, the most text to return, a length and the code. A reply, on
//! a pipe of its own, is that number, a length and records, each a tag, a length and its data. Reply 0 says
//! that the interpreter has started. The guest can write any reply, so each part is counted and checked.

use crate::{Exception, Frame, Rich};

const DRIVER: &str = include_str!("cells.py");
/// Takes the working directory off the search path, so that no file there stands in for the driver's imports.
pub(super) const BOOT: &str = "import sys; sys.path[:] = filter(None, sys.path); i = sys.stdin.buffer; \
                               exec(compile(i.read(int(i.readline())), '<interpreter>', 'exec'), dict())";

pub(crate) const MAX_CODE: usize = 4 << 20;
const MAX_REPLY: usize = 16 << 20;
const MAX_DISPLAYS: usize = 100;
const MAX_FRAMES: usize = 100;
const MAX_FILES: usize = 1000;
const MAX_PATH: usize = 4096;
const HEAD: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub value: Option<Rich>,
    pub displays: Vec<Rich>,
    pub error: Option<Exception>,
    pub files: Vec<String>,
    pub is_cut: bool,
    pub is_disk_full: bool,
}

/// What the bytes that have come so far amount to.
#[derive(Debug)]
pub(crate) enum ParsedReply {
    Incomplete,
    Complete(Box<Reply>),
    Invalid,
}

/// What [`BOOT`] reads.
pub(crate) fn driver_source() -> Vec<u8> {
    format!("{}\n{DRIVER}", DRIVER.len()).into()
}

pub(crate) fn request(number: u32, text_limit: u64, code: &str) -> Vec<u8> {
    let word = |size: u64| u32::try_from(size).unwrap_or(u32::MAX).to_le_bytes();
    [&number.to_le_bytes(), &word(text_limit), &word(code.len() as u64), code.as_bytes()].concat()
}

pub(crate) fn parse_reply(number: u32, bytes: &[u8]) -> ParsedReply {
    let Some((head, body)) = bytes.split_at_checked(HEAD) else { return ParsedReply::Incomplete };
    match word(&head[4..]) {
        Some((length, _)) if head[..4] == number.to_le_bytes() && length <= MAX_REPLY => {
            match body.len().cmp(&length) {
                std::cmp::Ordering::Less => ParsedReply::Incomplete,
                std::cmp::Ordering::Equal => {
                    parse(body).map(Box::new).map_or(ParsedReply::Invalid, ParsedReply::Complete)
                }
                std::cmp::Ordering::Greater => ParsedReply::Invalid,
            }
        }
        _ => ParsedReply::Invalid,
    }
}

fn word(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (word, rest) = bytes.split_first_chunk()?;
    Some((u32::from_le_bytes(*word).try_into().ok()?, rest))
}

fn parse(mut bytes: &[u8]) -> Option<Reply> {
    let mut reply = Reply::default();
    let (mut is_in_value, mut room) = (false, MAX_REPLY);
    while let Some((tag, rest)) = bytes.split_first() {
        let (length, rest) = word(rest)?;
        let data;
        (data, bytes) = rest.split_at_checked(length)?;
        let Some(left) = room.checked_sub(if b"pg".contains(tag) { data.len() } else { json_size(data) })
        else {
            reply.is_cut = true;
            break;
        };
        room = left;
        let text = || String::from_utf8_lossy(data).into_owned();
        match tag {
            b'V' => (reply.value, is_in_value) = (Some(Rich { text: text(), ..Rich::default() }), true),
            b'D' if reply.displays.len() < MAX_DISPLAYS => {
                reply.displays.push(Rich { text: text(), ..Rich::default() });
                is_in_value = false;
            }
            b'E' => reply.error = Some(Exception { name: text(), ..Exception::default() }),
            b'M' => reply.error.as_mut()?.message = text(),
            b'T' => reply.error.as_mut()?.traceback = text(),
            b'F' => reply
                .error
                .as_mut()
                .filter(|error| error.frames.len() < MAX_FRAMES)?
                .frames
                .push(frame(&text())?),
            b'N' if reply.files.len() < MAX_FILES => match path(data) {
                Some(path) => reply.files.push(path.into()),
                None => reply.is_cut = true,
            },
            b'X' => reply.is_cut = true,
            b'K' => reply.is_disk_full = true,
            _ => {
                let rich = if is_in_value { reply.value.as_mut() } else { reply.displays.last_mut() }?;
                match tag {
                    b'h' => rich.html = Some(text()),
                    b'm' => rich.markdown = Some(text()),
                    b'l' => rich.latex = Some(text()),
                    b's' => rich.svg = Some(text()),
                    b'j' => rich.json = Some(text()),
                    b'p' => rich.png = Some(data.into()),
                    b'g' => rich.jpeg = Some(data.into()),
                    _ => return None,
                }
            }
        }
    }
    Some(reply)
}

/// The bytes of this text as a JSON string, which is what a service has to hold.
fn json_size(text: &[u8]) -> usize {
    let of_byte = |byte: u8| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        _ if byte < b' ' => 6,
        _ => 1,
    };
    let of_chunk = |chunk: std::str::Utf8Chunk<'_>| {
        chunk.valid().bytes().map(of_byte).sum::<usize>() + 3 * chunk.invalid().len()
    };
    text.utf8_chunks().map(of_chunk).sum()
}

fn frame(text: &str) -> Option<Frame> {
    let mut fields = text.split('\0');
    let (file, line) = (fields.next()?.into(), fields.next()?.parse().unwrap_or(0));
    Some(Frame { file, line, function: fields.next()?.into(), code: fields.next()?.into() })
}

/// A caller may well join it to a folder of its own.
fn path(bytes: &[u8]) -> Option<&str> {
    let is_name = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
    str::from_utf8(bytes).ok().filter(|path| path.len() <= MAX_PATH && path.split('/').all(is_name))
}
