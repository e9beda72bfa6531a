//! Parses the TOML files that users write, with errors that give the line and the fix.

use std::fmt;

use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::toml_errors::{explain, line_at};
use crate::{Error, Result};

pub(crate) const MAX_BYTES: usize = 256 << 10;

fn check_size(bytes: &[u8]) -> Result<()> {
    if bytes.len() > MAX_BYTES {
        Err(Error::too_large("the text is over the limit of 256 KiB"))
    } else {
        Ok(())
    }
}

pub(crate) fn decode(bytes: Vec<u8>) -> Result<String> {
    check_size(&bytes)?;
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
    toml::from_str(text).map_err(|error| match explain(text, &error) {
        (Some(line), why) => Error::policy(format!("line {line}: {why}")),
        (None, why) => Error::policy(why),
    })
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
