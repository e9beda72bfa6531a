//! Removing quotes and replacing variables, as Docker does outside `RUN`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use super::unsupported;
use crate::fs::glob::Glob;
use crate::{Error, Result};

/// For a whole Dockerfile, whose variables could otherwise double at each line.
const MAX_EXPANDED: usize = 32 << 20;
const MAX_DEPTH: usize = 16;

pub(super) type Variables = BTreeMap<String, String>;

pub(super) struct Expander {
    escape: char,
    spent: Cell<usize>,
}

impl Expander {
    pub fn new(escape: char) -> Self {
        Self { escape, spent: Cell::new(0) }
    }

    pub fn word(&self, text: &str, variables: &Variables) -> Result<String> {
        self.lexer(text, variables).until(&[], Quoting::None)
    }

    /// Quotes are text in a here-document.
    pub fn heredoc(&self, text: &str, variables: &Variables) -> Result<String> {
        self.lexer(text, variables).until(&[], Quoting::Heredoc)
    }

    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(bytes));
        if self.spent.get() > MAX_EXPANDED {
            return Err(Error::too_large(format!(
                "the variables expand to over {} MiB in all",
                MAX_EXPANDED >> 20
            )));
        }
        Ok(())
    }

    fn lexer<'a>(&'a self, text: &'a str, variables: &'a Variables) -> Lexer<'a> {
        Lexer { expander: self, variables, chars: text.chars().peekable(), depth: 0 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    None,
    Double,
    Heredoc,
}

struct Lexer<'a> {
    expander: &'a Expander,
    variables: &'a Variables,
    chars: Peekable<Chars<'a>>,
    depth: usize,
}

impl Lexer<'_> {
    /// Stops before any of `ends`, or at the end of the text.
    fn until(&mut self, ends: &[char], quoting: Quoting) -> Result<String> {
        let (mut text, escape) = (String::new(), self.expander.escape);
        while let Some(c) = self.chars.next_if(|c| !ends.contains(c)) {
            match (c, quoting) {
                ('$', _) => text += &self.variable()?,
                ('\'', Quoting::None) => {
                    text.extend(std::iter::from_fn(|| self.chars.next_if(|c| *c != '\'')));
                    self.close('\'')?;
                }
                ('"', Quoting::None) => {
                    text += &self.until(&['"'], Quoting::Double)?;
                    self.close('"')?;
                }
                (_, Quoting::None) if c == escape => text.extend(self.chars.next()),
                _ if c == escape => {
                    let is_special = |c: &char| ['$', escape].contains(c) || ends.contains(c);
                    text.push(self.chars.next_if(is_special).unwrap_or(c));
                }
                _ => text.push(c),
            }
        }
        Ok(text)
    }

    fn close(&mut self, end: char) -> Result<()> {
        self.chars
            .next_if_eq(&end)
            .map(drop)
            .ok_or_else(|| Error::request(format!("a closing {end} is missing")))
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.chars.next_if_eq(&wanted).is_some()
    }

    /// What follows a `$`.
    fn variable(&mut self) -> Result<String> {
        let has_braces = self.eat('{');
        let name = String::from_iter(std::iter::from_fn(|| {
            self.chars.next_if(|c| c.is_alphanumeric() || *c == '_')
        }));
        let value = self.variables.get(&name).map(String::as_str);
        self.expander.spend(value.map_or(0, str::len))?;
        match (has_braces, name.is_empty()) {
            (false, true) => Ok("$".into()),
            (false, false) => Ok(value.unwrap_or_default().into()),
            (true, true) => Err(Error::request("a ${ is not followed by a name")),
            (true, false) if self.depth == MAX_DEPTH => {
                Err(Error::too_large(format!("variables are nested more than {MAX_DEPTH} deep")))
            }
            (true, false) => {
                self.depth += 1;
                let text = self.modified(&name, value)?;
                self.depth -= 1;
                self.close('}').map(|()| text)
            }
        }
    }

    /// What follows `${NAME`, up to the brace.
    fn modified(&mut self, name: &str, value: Option<&str>) -> Result<String> {
        let has_colon = self.eat(':');
        let set = value.filter(|value| !has_colon || !value.is_empty());
        let value = value.unwrap_or_default();
        match self.chars.next_if(|c| *c != '}') {
            None if !has_colon => Ok(value.into()),
            Some('-') => self.operand().map(|default| set.map_or(default, Into::into)),
            Some('+') => self.operand().map(|other| set.map(|_| other).unwrap_or_default()),
            Some('?') => {
                let message = self.operand()?;
                set.map(Into::into).ok_or_else(|| Error::request(format!("{name} is not set: {message:?}")))
            }
            Some(side @ ('#' | '%')) if !has_colon => self.trimmed(value, side),
            Some('/') if !has_colon => self.replaced(value),
            _ => {
                Err(unsupported(format_args!("this form of ${{{name}}}"))
                    .with_hint("Use :-, :+, :?, #, % or /"))
            }
        }
    }

    fn operand(&mut self) -> Result<String> {
        self.until(&['}'], Quoting::None)
    }

    fn trimmed(&mut self, value: &str, side: char) -> Result<String> {
        let is_greedy = self.eat(side);
        let pattern = self.operand()?;
        let (glob, mut chars) = (Glob::for_text(&pattern), Vec::from_iter(value.chars()));
        self.expander.spend(pattern.len().saturating_mul(value.len()))?;
        let lengths = match side {
            '#' => glob.prefixes(chars.iter().copied()),
            _ => glob.reversed().prefixes(chars.iter().rev().copied()),
        };
        let length = *if is_greedy { lengths.last() } else { lengths.first() }.unwrap_or(&0);
        chars.drain(if side == '#' { 0..length } else { chars.len() - length..chars.len() });
        Ok(chars.into_iter().collect())
    }

    fn replaced(&mut self, value: &str) -> Result<String> {
        let replaces_all = self.eat('/');
        let pattern = self.until(&['/', '}'], Quoting::None)?;
        let replacement = if self.eat('/') { self.operand()? } else { String::new() };
        let (glob, chars) = (Glob::for_text(&pattern), Vec::from_iter(value.chars()));
        let (mut text, mut rest) = (String::new(), &chars[..]);
        while let Some(first) = rest.first() {
            self.expander.spend(pattern.len().saturating_mul(rest.len()) + replacement.len())?;
            let length = glob.prefixes(rest.iter().copied()).pop().unwrap_or(0);
            rest = &rest[length.max(1)..];
            if length == 0 {
                text.push(*first);
                continue;
            }
            text += &replacement;
            if !replaces_all {
                break;
            }
        }
        text.extend(rest);
        Ok(text)
    }
}
