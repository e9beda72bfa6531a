//! Tokens that stand in for an API key in one sandbox.
//!
//! A token is a prefix and two HMAC tags. The first covers the sandbox's id, so a forgery is refused before the sandbox is looked
//! up. The second also covers the key that asked for it, so the token is revoked with that key. Nothing is stored but
//! the service's secret.

use ring::hmac;
use subtle::ConstantTimeEq;

use super::keys::KeyHash;

/// By it, secret scanners know a token, and so does the code that keeps them from a guest's server.
const PREFIX: &str = "stt_";
const TAG_BYTES: usize = 16;

pub(super) struct Tokens(hmac::Key);

/// What a token allows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenScope {
    /// Commands, files, cells and ports.
    All = 1,
    /// Ports, and managing interpreters without running code.
    Ports = 2,
}

pub(super) fn is_token(text: &[u8]) -> bool {
    text.starts_with(PREFIX.as_bytes())
}

impl Tokens {
    pub fn new(secret: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    pub fn issue(&self, sandbox: &str, scope: TokenScope, key: &KeyHash) -> String {
        PREFIX.to_owned() + &self.tag(0, sandbox) + &self.tag(scope as u8, &format!("{key}{sandbox}"))
    }

    /// Whether it starts as this sandbox's tokens do. That alone allows nothing.
    pub fn names(&self, token: &[u8], sandbox: &str) -> bool {
        let expected = PREFIX.to_owned() + &self.tag(0, sandbox);
        token.get(..expected.len()).is_some_and(|start| start.ct_eq(expected.as_bytes()).into())
    }

    /// The one of `keys` that it was issued to.
    pub fn verify(
        &self,
        token: &[u8],
        sandbox: &str,
        scope: TokenScope,
        keys: &[KeyHash],
    ) -> Option<KeyHash> {
        keys.iter().copied().find(|key| self.issue(sandbox, scope, key).as_bytes().ct_eq(token).into())
    }

    fn tag(&self, purpose: u8, claims: &str) -> String {
        hex::encode(&hmac::sign(&self.0, &[&[purpose], claims.as_bytes()].concat()).as_ref()[..TAG_BYTES])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clients keep their tokens across an upgrade.
    #[test]
    fn a_token_of_version_1_holds() {
        let (token, key) =
            (b"stt_aefeb7a1845be25a0bebc8dc341c3fac455c4d705220eec824f54eb1edcb29a8", KeyHash::of(b"a"));
        assert_eq!(Tokens::new(b"one").verify(token, "s1", TokenScope::All, &[key]), Some(key));
    }

    #[test]
    fn a_token_holds_only_for_its_secret_sandbox_scope_and_key() {
        let (tokens, [key, other]) = (Tokens::new(b"one"), [b"a", b"b"].map(|key| KeyHash::of(key)));
        let token = tokens.issue("s1", TokenScope::All, &key).into_bytes();
        assert!(tokens.names(&token, "s1") && !tokens.names(&token, "s2"));
        assert_eq!(tokens.verify(&token, "s1", TokenScope::All, &[other, key]), Some(key));
        let refused = [
            tokens.verify(&token, "s2", TokenScope::All, &[key]),
            tokens.verify(&token, "s1", TokenScope::Ports, &[key]),
            tokens.verify(&token, "s1", TokenScope::All, &[other]),
            tokens.verify(&token[..token.len() - 1], "s1", TokenScope::All, &[key]),
            Tokens::new(b"two").verify(&token, "s1", TokenScope::All, &[key]),
        ];
        assert_eq!(refused, [None; 5]);
    }
}
