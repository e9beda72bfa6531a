//! Reads the TOML files that users write, with errors that give the line and the fix.

use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::error::nearest;
use crate::{Error, Result};

const MAX_BYTES: usize = 256 << 10;

pub(crate) fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::policy(Error::file("read", path, cause).to_string()))?;
    check_size(&bytes).and_then(|()| decode(bytes)).map_err(|error| error.within(format_args!("{path:?}")))
}

fn check_size(bytes: &[u8]) -> Result<()> {
    if bytes.len() > MAX_BYTES {
        Err(Error::too_large("the text is over the limit of 256 KiB"))
    } else {
        Ok(())
    }
}

fn decode(bytes: Vec<u8>) -> Result<String> {
    let is_utf16 = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.contains(&0);
    match String::from_utf8(bytes) {
        _ if is_utf16 => Err(Error::policy("the file is UTF-16 or not text: save it as UTF-8")),
        Ok(text) => Ok(text),
        Err(error) => {
            let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
            Err(Error::policy(format!("line {line} is not UTF-8: save the file as UTF-8")))
        }
    }
}

pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    check_size(text.as_bytes())?;
    let text = text.trim_start_matches('\u{feff}');
    toml::from_str(text).map_err(|error| {
        let message = unknown_key(error.message()).unwrap_or_else(|| error.message().into());
        let mut safe = String::new();
        for character in message.chars().take(1000) {
            if character.is_control() { safe.extend(character.escape_debug()) } else { safe.push(character) }
        }
        match error.span() {
            Some(span) => {
                let line = line_at(text.as_bytes(), span.start);
                let hint = text.split('\n').nth(line - 1).and_then(lookalike).unwrap_or_default();
                Error::policy(format!("line {line}: {safe}{hint}"))
            }
            None => Error::policy(safe),
        }
    })
}

/// Names what an editor or a web page put in a line that looks right and is not.
fn lookalike(line: &str) -> Option<String> {
    line.trim_end_matches('\r').chars().find_map(|found| {
        let (what, fix) = match found {
            '\r' => return Some(". Save the file with LF or CRLF line ends".into()),
            '\u{2018}'..='\u{201f}' => ("a curly quote", "type a straight one"),
            '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => ("an invisible character", "remove it"),
            _ if found.is_whitespace() && !found.is_ascii() => ("a special space", "type a plain one"),
            _ => return None,
        };
        Some(format!(". The line has {what} (U+{:04X}): {fix}", u32::from(found)))
    })
}

fn line_at(text: &[u8], offset: usize) -> usize {
    text.iter().take(offset).filter(|byte| **byte == b'\n').count() + 1
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`" to suggest one key.
fn unknown_key(message: &str) -> Option<String> {
    let (key, expected) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected ")?;
    let known: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
    let guess = nearest(key, known.iter().copied())?;
    Some(format!("unknown key {key:?}: did you mean {guess:?}? The keys here are {}", known.join(", ")))
}

/// A string, or a number or boolean that was written without quotes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(super) struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor).map(Self)
    }
}

struct ScalarVisitor;

macro_rules! as_text {
    ($($method:ident: $kind:ty),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<String, E> {
            Ok(value.to_string())
        })*
    };
}

impl Visitor<'_> for ScalarVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a number")
    }

    as_text!(visit_str: &str, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_bool: bool);
}
