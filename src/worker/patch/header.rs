//! The file names in a patch's header lines.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::quote;
use crate::fs::paths;
use crate::{Error, Result};

/// What a `---` or `+++` line says.
pub(super) struct Label {
    /// `None` for `/dev/null`.
    pub path: Option<PathBuf>,
    pub has_time: bool,
    /// `diff -N` gives this time to a file that does not exist.
    pub is_at_epoch: bool,
}

impl Label {
    pub fn parse(text: &[u8]) -> Result<Self> {
        let (name, time) = unquote(text).unwrap_or_else(|| {
            let tab = text.iter().position(|byte| *byte == b'\t');
            let (name, time) = text.split_at(tab.or_else(|| find_time(text)).unwrap_or(text.len()));
            (if tab.is_some() { name } else { name.trim_ascii() }.into(), time)
        });
        let time = time.trim_ascii();
        Ok(Self {
            path: if name == b"/dev/null" { None } else { Some(checked(&name)?) },
            has_time: !time.is_empty(),
            is_at_epoch: time.starts_with(b"1970-01-01") || time.starts_with(b"1969-12-31"),
        })
    }
}

/// Where a timestamp starts whose tab has become spaces.
fn find_time(text: &[u8]) -> Option<usize> {
    const SHAPE: &[u8] = b" 0000-00-00 00:00:00";
    let fits = |(byte, shape): (&u8, &u8)| if *shape == b'0' { byte.is_ascii_digit() } else { byte == shape };
    text.windows(SHAPE.len()).rposition(|window| window.iter().zip(SHAPE).all(fits))
}

/// The name in a `rename` or `copy` line.
pub(super) fn whole_name(text: &[u8]) -> Result<PathBuf> {
    checked(&unquote_whole(text))
}

/// The one file that a `diff --git` line names twice, with or without prefixes.
pub(super) fn git_name(text: &[u8]) -> Result<Option<PathBuf>> {
    // Names may hold spaces, but the halves differ only in their prefixes.
    const SLACK: usize = 16;
    let middle = text.len() / 2;
    for space in (middle.saturating_sub(SLACK)..middle + SLACK).filter(|at| text.get(*at) == Some(&b' ')) {
        let (old, new) = (unquote_whole(&text[..space]), unquote_whole(&text[space + 1..]));
        if old == new {
            return checked(&new).map(Some);
        }
        if let Some(name) = after_prefix(&new).filter(|name| after_prefix(&old) == Some(name)) {
            return checked(name).map(Some);
        }
    }
    Ok(None)
}

fn after_prefix(name: &[u8]) -> Option<&[u8]> {
    name.splitn(2, |byte| *byte == b'/').nth(1)
}

fn checked(name: &[u8]) -> Result<PathBuf> {
    let path = Path::new(OsStr::from_bytes(name));
    paths::check_limits(path)?;
    paths::check_file(path)?;
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(Error::request(format!("the name {} holds \"..\"", quote(name))).with_hint("Remove that"));
    }
    Ok(path.into())
}

fn unquote_whole(text: &[u8]) -> Vec<u8> {
    unquote(text).filter(|(_, rest)| rest.is_empty()).map_or_else(|| text.into(), |(name, _)| name)
}

/// A name in C's quotes, and what follows it.
fn unquote(text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let (mut name, mut rest) = (Vec::new(), text.strip_prefix(b"\"")?);
    loop {
        let byte;
        (byte, rest) = match rest {
            [] => return None,
            [b'"', rest @ ..] => return Some((name, rest)),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [b'\\', letter, rest @ ..] => {
                let escapes = b"abtnvfr\"\\".iter().zip(b"\x07\x08\t\n\x0b\x0c\r\"\\");
                (*escapes.into_iter().find(|(known, _)| *known == letter)?.1, rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        name.push(byte);
    }
}
