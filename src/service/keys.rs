//! API keys, which the service knows only by their hashes, and the ids that it hands out.

use serde::Deserialize;
use sha2::{Digest, Sha256};
use stockade::Result;
use subtle::ConstantTimeEq;

/// A key's SHA-256. A key has 256 random bits, so a slow hash would add nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct KeyHash([u8; 32]);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        Self(Sha256::digest(key).into())
    }

    /// Compares in constant time.
    pub fn is_among(&self, known: &[Self]) -> bool {
        known.iter().fold(subtle::Choice::from(0), |found, hash| found | hash.0.ct_eq(&self.0)).into()
    }
}

impl std::fmt::Display for KeyHash {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl TryFrom<String> for KeyHash {
    type Error = &'static str;

    /// The text is never repeated, because it may be the key itself.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut hash = Self([0; 32]);
        hex::decode_to_slice(text.trim(), &mut hash.0)
            .map_err(|_| "write the 64 hex digits that `stockade keygen` prints as the hash, not the key")?;
        if hash == Self::of(b"") {
            return Err("this is the hash of an empty key. Make one with `stockade keygen`");
        }
        Ok(hash)
    }
}

/// A new key. Its prefix lets secret scanners recognise it.
pub fn generate() -> Result<String> {
    Ok(format!("stk_{}{}", new_id()?, new_id()?))
}

/// 128 random bits.
pub(super) fn new_id() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| super::internal_error("get random bytes", cause))?;
    Ok(hex::encode(bytes))
}
