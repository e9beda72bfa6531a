//! What is common to the TOML files that users write. Both `lib.rs` and `main.rs` declare this
//! module, for policies and for the service's config, so it must import nothing from either crate.

use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Serde would also take a list for a struct, and so read `packages = ["numpy"]` as pip's index.
#[derive(Debug, Clone)]
pub(crate) struct Table<T>(pub T);

pub(crate) fn table<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<T, D::Error> {
    Table::deserialize(from).map(|table| table.0)
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Keys<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Keys<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map")
            }

            fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<T, M::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_map(Keys(PhantomData)).map(Self)
    }
}

/// A path in a file that is in `folder`. No shell has expanded its `~`.
pub(crate) fn locate(folder: &Path, path: impl AsRef<Path>) -> PathBuf {
    match (path.as_ref().strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

/// The line of a fault in `text`, and the fault in words that are safe to print.
pub(crate) fn explain(text: &str, error: &toml::de::Error) -> (Option<usize>, String) {
    let said = error.message().trim();
    let message = unknown_key(said).or_else(|| wrong_type(said)).unwrap_or_else(|| said.into());
    let mut safe = String::new();
    for character in message.chars().take(1000) {
        if character.is_control() { safe.extend(character.escape_debug()) } else { safe.push(character) }
    }
    let line = error.span().map(|span| line_at(text.as_bytes(), span.start));
    safe.extend(line.and_then(|line| lookalike(text.split('\n').nth(line - 1)?)));
    (line, safe)
}

pub(crate) fn line_at(text: &[u8], offset: usize) -> usize {
    text.iter().take(offset).filter(|byte| **byte == b'\n').count() + 1
}

/// The end of a sentence, with no guess if nothing is alike: `deny` is no slip for `allow_private`.
pub(crate) fn did_you_mean(word: &str, known: &[&str]) -> String {
    let guess = nearest(word, known.iter().copied()).filter(|name| likeness(word, name) >= 0.7);
    guess.map_or_else(|| ".".into(), |name| format!(": did you mean {name:?}?"))
}

/// The candidate that is most like `word`, however little.
pub(crate) fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates.into_iter().max_by(|a, b| likeness(word, a).total_cmp(&likeness(word, b)))
}

/// From 0 to 1. Only the start of `word` counts, since anyone may have chosen its length.
pub(crate) fn likeness(word: &str, name: &str) -> f64 {
    strsim::jaro_winkler(&String::from_iter(word.chars().take(64)).to_lowercase(), name)
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`".
fn unknown_key(message: &str) -> Option<String> {
    let (key, expected) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected ")?;
    let known: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
    Some(format!("unknown key {key:?}{} The keys here are {}", did_you_mean(key, &known), known.join(", ")))
}

/// Rewrites serde's "invalid type: a, expected b" without the value, which may be a secret.
fn wrong_type(message: &str) -> Option<String> {
    let rest = ["invalid type: ", "invalid value: "].iter().find_map(|start| message.strip_prefix(start))?;
    let wanted = match rest.rsplit_once(", expected ")?.1 {
        "a sequence" => "a list, in square brackets",
        "a boolean" => "true or false, with no quotes",
        "a string" | "path string" => "one string, in quotes",
        "u32" => "a whole number from 0 to 4294967295, with no quotes",
        "a nonzero u32" => "a whole number from 1 to 4294967295, with no quotes",
        "u64" | "usize" => "a whole number from 0 up, with no quotes",
        "a nonzero usize" => "a whole number from 1 up, with no quotes",
        other if other == "a map" || other.starts_with("struct ") => "a table, with its keys under a heading",
        other => other,
    };
    Some(format!("this takes {wanted}"))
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
