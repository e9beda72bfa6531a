//! Writing to the caller's streams, which may be closed, full or non-blocking.

pub mod changes;

use std::borrow::Cow;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use serde::Serialize;
use stockade::{Error, ErrorCode, Result};

/// The exit status when Stockade or the request fails.
pub const EXIT_FAILED: u8 = 125;
/// What a shell reports for a program that SIGPIPE ended.
const EXIT_BROKEN_PIPE: u8 = 141;
const MAX_PRINTABLE_BYTES: usize = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StdStream {
    Stdout,
    Stderr,
}

impl StdStream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }

    /// Blocks until all is written.
    pub fn write(self, mut bytes: &[u8]) -> Result<(), Errno> {
        let fd = match self {
            Self::Stdout => rustix::stdio::stdout(),
            Self::Stderr => rustix::stdio::stderr(),
        };
        while !bytes.is_empty() {
            bytes = &bytes[when_ready(fd, PollFlags::OUT, || rustix::io::write(fd, bytes))?..];
        }
        Ok(())
    }

    /// The exit status after a failed write. A broken pipe is not reported as an error.
    pub fn status_after(self, cause: Errno) -> Result<u8> {
        match cause {
            Errno::PIPE => Ok(EXIT_BROKEN_PIPE),
            _ => Err(Error::new(ErrorCode::Internal, format!("cannot write to {}: {cause}", self.name()))),
        }
    }
}

/// Retries `call` with poll(2) until it succeeds. Clearing `O_NONBLOCK` instead would affect the other
/// processes that share the descriptor.
pub fn when_ready(
    fd: BorrowedFd<'_>,
    event: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match call() {
            Err(Errno::AGAIN) => {
                _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, event)], None))?
            }
            Err(Errno::INTR) => {}
            done => return done,
        }
    }
}

/// Prints a subcommand's output, and returns `status` if the write succeeded.
pub fn print_result(stream: StdStream, text: impl AsRef<[u8]>, status: u8) -> Result<u8> {
    stream.write(text.as_ref()).map_or_else(|cause| stream.status_after(cause), |()| Ok(status))
}

/// Prints a line on stderr. A failed write is ignored, since there is nowhere to report it.
pub fn print_note(message: &str) {
    let _ = StdStream::Stderr.write(format_note(message).as_bytes());
}

/// Adds the prefix that tells Stockade's lines from the guest's.
pub fn format_note(message: &str) -> String {
    format!("stockade: {}\n", escape(message))
}

/// Escapes control and bidirectional characters, so that a guest's text cannot send terminal commands or
/// forge a line.
pub fn escape(text: &str) -> String {
    let mut safe = String::new();
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Escapes text that may quote a guest or a client. If it is long, keeps only its start and its end.
pub fn printable(text: &str) -> String {
    shortened(&escape(&shortened(text))).into()
}

fn shortened(text: &str) -> Cow<'_, str> {
    if text.len() <= MAX_PRINTABLE_BYTES {
        return text.into();
    }
    let (start, end) = (
        text.floor_char_boundary(MAX_PRINTABLE_BYTES / 2),
        text.ceil_char_boundary(text.len() - MAX_PRINTABLE_BYTES / 2),
    );
    format!("{}…{}", &text[..start], &text[end..]).into()
}

/// Pads every column but the last.
pub fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let lines = Vec::from_iter([heading.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| lines.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0);
    let line = |cells: &[String; N]| {
        let padded = (0..N - 1).map(|column| format!("{:1$}  ", cells[column], width(column)));
        padded.collect::<String>() + &cells[N - 1] + "\n"
    };
    lines.iter().map(line).collect()
}

pub fn json_line(value: &impl Serialize) -> Result<String> {
    let failed = |cause| Error::new(ErrorCode::Internal, format!("cannot write the answer as JSON: {cause}"));
    Ok(serde_json::to_string(value).map_err(failed)? + "\n")
}

pub fn error_object(error: &Error) -> serde_json::Value {
    let mut object = serde_json::json!({"code": error.code(), "message": error.to_string()});
    for (key, value) in [("field", error.field().map(String::from)), ("hint", error.hint())] {
        if let Some(value) = value {
            object[key] = value.into();
        }
    }
    serde_json::json!({"error": object})
}

/// Reports an error with the flags in its hint, and returns its exit status.
pub fn report_error(error: &Error, json: bool) -> u8 {
    let error = &error.clone().reword(crate::flags::flag);
    if !json || StdStream::Stdout.write(format!("{}\n", error_object(error)).as_bytes()).is_err() {
        print_note(&error.to_string());
    }
    exit_status(error)
}

pub fn exit_status(error: &Error) -> u8 {
    match error.code() {
        ErrorCode::NotExecutable => 126,
        ErrorCode::ProgramNotFound => 127,
        _ => EXIT_FAILED,
    }
}

pub fn bad_request(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}
