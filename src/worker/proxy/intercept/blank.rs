//! Overwrites secrets in a server's answer with `*`, so that its length stays. Pure.
//!
//! This is a second line of defence, against a server that repeats what it was sent. It knows only the usual encodings.

use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// Anything shorter would be found in ordinary text.
const MIN_LENGTH: usize = 8;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

#[derive(Clone, Default)]
pub(crate) struct Blanker {
    /// All are visible ASCII.
    patterns: Vec<Vec<u8>>,
    /// The end of the stream so far, as it came, and as it will be passed on.
    held: Vec<u8>,
    held_blanked: Vec<u8>,
}

impl Blanker {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let mut blanker = Self::default();
        for secret in secrets.filter(|secret| secret.len() >= MIN_LENGTH) {
            let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
            let in_url = [RESERVED, RESERVED_IN_PATH].map(|set| utf8_percent_encode(secret, set).to_string());
            // A header's name reaches the proxy in lower case.
            let texts = [secret.into(), secret.to_ascii_lowercase(), json.replace('/', "\\/"), json];
            texts
                .into_iter()
                .chain(in_url)
                .chain(in_base64(secret))
                .for_each(|text| blanker.add_encoded(&text));
        }
        blanker
    }

    /// Also looks for this form of a secret.
    pub fn add_encoded(&mut self, text: &str) {
        if text.len() >= MIN_LENGTH && !self.patterns.iter().any(|known| known == text.as_bytes()) {
            self.patterns.push(text.into());
        }
    }

    /// For a text that is complete.
    pub fn blank(&self, text: &[u8]) -> Vec<u8> {
        let mut blanked = text.to_vec();
        self.overwrite(text, &mut blanked);
        blanked
    }

    /// Takes the next part of a stream, and returns what can be passed on.
    ///
    /// It holds back the visible characters at the end, since a secret may go on in the next part. It does so whether or
    /// not they start one. Otherwise a guest that has its own text repeated could guess a secret a character at a time.
    pub fn push(&mut self, part: &[u8]) -> Vec<u8> {
        let mut text = std::mem::take(&mut self.held);
        let mut blanked = std::mem::take(&mut self.held_blanked);
        text.extend(part);
        blanked.extend(part);
        self.overwrite(&text, &mut blanked);
        let longest = self.patterns.iter().map(Vec::len).max().unwrap_or(0);
        let start =
            text.len() - text.iter().rev().take(longest).take_while(|byte| byte.is_ascii_graphic()).count();
        (self.held, self.held_blanked) = (text[start..].into(), blanked.split_off(start));
        blanked
    }

    /// Ends a stream, and returns the rest of it.
    pub fn finish(&mut self) -> Vec<u8> {
        self.held.clear();
        std::mem::take(&mut self.held_blanked)
    }

    fn overwrite(&self, text: &[u8], blanked: &mut [u8]) {
        for pattern in &self.patterns {
            memchr::memmem::find_iter(text, pattern).for_each(|at| blanked[at..][..pattern.len()].fill(b'*'));
        }
    }
}

/// Within a longer text in base64, a secret starts at one of three offsets. These are the characters that depend on the
/// secret alone, for each.
fn in_base64(secret: &str) -> impl Iterator<Item = String> {
    [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD].into_iter().flat_map(move |engine| {
        (0..3).map(move |offset: usize| {
            let encoded = engine.encode(" ".repeat(offset) + secret);
            encoded[(offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6].to_owned()
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_blanked_in_each_usual_encoding() {
        let blanker = Blanker::new(["Ab/c+d\"efg"].into_iter());
        for text in ["Ab/c+d\"efg", "ab/c+d\"efg", r#"Ab\/c+d\"efg"#, "Ab%2Fc%2Bd%22efg", "Ab/c%2Bd%22efg"] {
            assert_eq!(blanker.blank(text.as_bytes()), "*".repeat(text.len()).as_bytes(), "{text}");
        }
        for start in ["", "a", "ab"] {
            let blanked =
                blanker.blank(BASE64_STANDARD_NO_PAD.encode(format!("{start}Ab/c+d\"efg!")).as_bytes());
            assert!(blanked.iter().filter(|byte| **byte == b'*').count() >= 12, "{start}");
        }
    }

    #[test]
    fn what_is_held_back_does_not_depend_on_the_secret() {
        for guess in ["sk-01", "sk-99"] {
            let mut blanker = Blanker::new(["sk-0123456789"].into_iter());
            assert_eq!(blanker.push(format!("a {guess}").as_bytes()), b"a ");
            assert_eq!(blanker.push(b"\n"), format!("{guess}\n").as_bytes());
        }
    }
}
