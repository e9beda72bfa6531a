//! The built-in languages. A start parses the tables of only those that it uses.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::OnceLock;

use super::definition::Definition;

const TEXT: &str = include_str!("../../policies/languages.toml");

/// A definition that is parsed when it is first read.
#[derive(Debug, Clone)]
pub(super) struct LazyDefinition {
    /// The tables of a built-in language.
    text: Option<&'static str>,
    parsed: OnceLock<Definition>,
}

impl LazyDefinition {
    pub fn is_built_in(&self) -> bool {
        self.text.is_some()
    }

    /// Whether `word` may be among its aliases, extensions or commands. This parses nothing.
    pub fn may_list(&self, word: &str) -> bool {
        let Some(text) = self.text.filter(|_| self.parsed.get().is_none()) else { return true };
        let head = text.split_once("\n[").map_or(text, |(head, _)| head);
        head.split('"').any(|part| part.eq_ignore_ascii_case(word))
    }
}

impl From<Definition> for LazyDefinition {
    fn from(definition: Definition) -> Self {
        Self { text: None, parsed: definition.into() }
    }
}

impl Deref for LazyDefinition {
    type Target = Definition;

    fn deref(&self) -> &Definition {
        self.parsed.get_or_init(|| {
            let tables = toml::from_str::<BTreeMap<String, Definition>>(self.text.unwrap_or_default());
            tables
                .ok()
                .and_then(|tables| tables.into_values().next())
                .expect("the built-in languages are valid")
        })
    }
}

/// Each name and definition, in the order of the file. A language starts at its line `[name]`.
pub(super) fn all() -> Vec<(&'static str, LazyDefinition)> {
    let header = |(newline, _): (usize, _)| {
        let name = TEXT[newline + 2..].lines().next()?.strip_suffix(']')?;
        name.bytes().all(|byte| byte.is_ascii_lowercase()).then_some((newline + 1, name))
    };
    let headers = Vec::from_iter(TEXT.match_indices("\n[").filter_map(header));
    let ends = headers.iter().skip(1).map(|(start, _)| *start).chain([TEXT.len()]);
    let lazy = |text| LazyDefinition { text: Some(text), parsed: OnceLock::new() };
    headers.iter().zip(ends).map(|(&(start, name), end)| (name, lazy(&TEXT[start..end]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_language_reads_as_it_does_in_the_whole_file() {
        let (whole, lazy) = (super::super::parse(TEXT).unwrap(), all());
        assert_eq!(whole.len(), lazy.len());
        for ((name, expected), (lazy_name, definition)) in whole.iter().zip(lazy) {
            let words = [&expected.aliases, &expected.extensions, &expected.commands];
            assert!(words.into_iter().flatten().all(|word| definition.may_list(word)), "{name}");
            assert!(!definition.may_list("true") && definition.parsed.get().is_none(), "{name}");
            assert_eq!((name.as_str(), expected), (lazy_name, &*definition));
        }
    }
}
