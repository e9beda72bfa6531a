//! An error's two serialized forms.
//!
//! A binary format, as between Stockade's own processes, keeps the parts. A text format such as JSON has
//! the whole message, and programs rely on that form.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Error, ErrorCode, Layer};

#[derive(Serialize, Deserialize, PartialEq)]
#[serde(rename = "Error")]
struct TextForm {
    code: ErrorCode,
    layer: Option<Layer>,
    message: String,
}

impl From<&Error> for TextForm {
    fn from(error: &Error) -> Self {
        Self { code: error.code(), layer: error.layer(), message: error.to_string() }
    }
}

/// What `unwrap` and a failed `main` print, so it has the whole message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TextForm { code, layer, message } = self.into();
        f.debug_struct("Error")
            .field("code", &code)
            .field("layer", &layer)
            .field("message", &message)
            .finish()
    }
}

/// By the text form, so that an error equals itself after a round trip through either form.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        TextForm::from(self) == TextForm::from(other)
    }
}

impl Eq for Error {}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            TextForm::from(self).serialize(serializer)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Box::deserialize(deserializer).map(Self);
        }
        let TextForm { code, layer, message } = TextForm::deserialize(deserializer)?;
        let mut error = Self::new(code, message);
        error.0.layer = layer;
        Ok(error)
    }
}
