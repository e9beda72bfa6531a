//! The supervisor's side of the stateful interpreter, whose Python is in this folder.
//!
//! A request, on stdin, is the cell's number, the most text to return, whether it is streamed, two lengths, the
//! cell's variables as `NAME=VALUE\0`, and the code. A reply, on a pipe of its own, has one or more parts. A part is that number, a length and records, each a
//! tag, a length and its data. Every part but the last begins with the record `C`, and carries a display. Reply 0
//! says that the interpreter has started. Numbers are 32 bits, little-endian. The guest can write any reply, so all
//! of it is counted and checked.

use std::path::Path;

use crate::{Exception, Frame, Rich};

const LOADER: &str = include_str!("__init__.py");
const MODULES: [(&str, &str); 12] = [
    ("autoreload", include_str!("autoreload.py")),
    ("commands", include_str!("commands.py")),
    ("evaluator", include_str!("evaluator.py")),
    ("files", include_str!("files.py")),
    ("forms", include_str!("forms.py")),
    ("imports", include_str!("imports.py")),
    ("interpreter", include_str!("interpreter.py")),
    ("ipython", include_str!("ipython.py")),
    ("magics", include_str!("magics.py")),
    ("order", include_str!("order.py")),
    ("reply", include_str!("reply.py")),
    ("syntax", include_str!("syntax.py")),
];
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
const CONTINUES: &[u8] = b"C\0\0\0\0";
/// Kept for the last part, so that no cut can make a failure look like a success.
const LAST_PART_RESERVE: usize = 64 << 10;

#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub value: Option<Rich>,
    pub displays: Vec<Rich>,
    pub error: Option<Exception>,
    pub files: Vec<String>,
    pub is_cut: bool,
    pub is_disk_full: bool,
}

/// Puts a reply together from its parts, whose limits are those of one reply.
#[derive(Debug)]
pub(crate) struct ReplyParser {
    pub reply: Reply,
    number: u32,
    /// How many more bytes the parts may have.
    bytes_left: usize,
    /// How many more bytes the reply may take as JSON.
    room: usize,
    parts: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Incomplete,
    Complete,
}

/// What [`BOOT`] reads.
pub(crate) fn driver_source(workspace: &Path) -> Vec<u8> {
    // Rust's way to quote printable text is Python's too.
    let driver =
        format!("{LOADER}\nstart(dict({MODULES:?}), bytes({:?}))", workspace.as_os_str().as_encoded_bytes());
    format!("{}\n{driver}", driver.len()).into()
}

pub(crate) fn request(
    number: u32,
    text_limit: u64,
    is_streamed: bool,
    variables: &[(String, String)],
    code: &str,
) -> Vec<u8> {
    let variables = String::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}\0")));
    let head = [number.into(), text_limit, is_streamed.into(), variables.len() as u64, code.len() as u64];
    let head = head.map(|word| u32::try_from(word).unwrap_or(u32::MAX).to_le_bytes());
    [head.as_flattened(), variables.as_bytes(), code.as_bytes()].concat()
}

impl ReplyParser {
    pub fn new(number: u32) -> Self {
        Self { reply: Reply::default(), number, bytes_left: MAX_REPLY, room: MAX_REPLY, parts: 0 }
    }

    /// Takes the whole parts from the front of `bytes`. `None` means that they are no reply.
    pub fn advance(&mut self, bytes: &mut Vec<u8>) -> Option<Progress> {
        while let Some((head, rest)) = bytes.split_at_checked(HEAD) {
            let (length, _) = word(&head[4..])?;
            if head[..4] != self.number.to_le_bytes() || length > self.bytes_left || self.parts > MAX_DISPLAYS
            {
                return None;
            }
            let Some((body, after)) = rest.split_at_checked(length) else { break };
            (self.bytes_left, self.parts) = (self.bytes_left - length, self.parts + 1);
            let Some(records) = body.strip_prefix(CONTINUES) else {
                self.parse(body, 0)?;
                return after.is_empty().then_some(Progress::Complete);
            };
            self.parse(records, LAST_PART_RESERVE)?;
            bytes.drain(..HEAD + length);
        }
        Some(Progress::Incomplete)
    }

    fn parse(&mut self, mut bytes: &[u8], reserve: usize) -> Option<()> {
        let Self { reply, room, .. } = self;
        // A display of an earlier part has been passed on, and gains no more forms.
        let (mut is_in_value, shown) = (false, reply.displays.len());
        while let Some((tag, rest)) = bytes.split_first() {
            let (length, rest) = word(rest)?;
            let data;
            (data, bytes) = rest.split_at_checked(length)?;
            let size = if b"pg".contains(tag) { data.len() } else { json_size(data) };
            let Some(left) = room.checked_sub(size).filter(|left| *left >= reserve) else {
                reply.is_cut = true;
                break;
            };
            *room = left;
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
                    let rich =
                        if is_in_value { reply.value.as_mut() } else { reply.displays[shown..].last_mut() }?;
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
        Some(())
    }
}

fn word(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (word, rest) = bytes.split_first_chunk()?;
    Some((u32::from_le_bytes(*word).try_into().ok()?, rest))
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
