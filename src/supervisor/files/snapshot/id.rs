//! The name of a snapshot. Only a parsed one reaches a path.

use std::fmt;

use crate::error::Context;
use crate::{Error, ErrorCode, Result};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Id([u8; 16]);

impl Id {
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).doing("make a random name")?;
        Ok(Self(bytes))
    }

    /// An id has one spelling, and any other text names no snapshot.
    pub fn parse(text: &str) -> Result<Self> {
        let mut id = Self([0; 16]);
        match hex::decode_to_slice(text, &mut id.0) {
            Ok(()) if id.to_string() == text => Ok(id),
            _ => Err(not_found(text)),
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

pub(super) fn not_found(id: &str) -> Error {
    let id: String = id.chars().take(64).collect();
    Error::new(ErrorCode::NotFound, format!("the snapshot {id:?} was not found"))
}
