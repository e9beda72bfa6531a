//! Wildcards as Docker has them: Go's `filepath.Match`, and `**` in a `.dockerignore`. Pure.
//!
//! The glob crates refuse `**.pyc` and read `[^a]` differently. All positions are tracked at once, so the time is
//! at most the pattern's length times the text's.

use std::ops::RangeInclusive;

#[derive(Debug)]
pub(crate) struct Glob(Vec<Token>);

#[derive(Debug)]
enum Token {
    Literal(char),
    /// One character that is in the ranges, or with `is_negated` one that is not.
    Class {
        ranges: Vec<RangeInclusive<char>>,
        is_negated: bool,
    },
    /// Any run of characters within one name.
    Star,
    /// Any run of characters.
    Anything,
    /// Lets the next two tokens be skipped, which is how `**/` matches no folder.
    SkipFolders,
}

impl Glob {
    /// Only `**` matches a slash.
    pub fn for_path(pattern: &str) -> Self {
        Self::parse(pattern, true)
    }

    /// A slash is like any other character.
    pub fn for_text(pattern: &str) -> Self {
        Self::parse(pattern, false)
    }

    fn parse(pattern: &str, is_path: bool) -> Self {
        let (mut tokens, chars) = (Vec::new(), Vec::from_iter(pattern.chars()));
        let slash = || Vec::from_iter(is_path.then_some('/'..='/'));
        let (mut rest, mut may_have_class) = (&chars[..], true);
        loop {
            let (token, after) = match rest {
                ['*', '*', '/', after @ ..] if is_path => {
                    tokens.extend([Token::SkipFolders, Token::Anything]);
                    (Token::Literal('/'), after)
                }
                ['*', '*', after @ ..] => (Token::Anything, after),
                ['*', after @ ..] => (if is_path { Token::Star } else { Token::Anything }, after),
                ['?', after @ ..] => (Token::Class { ranges: slash(), is_negated: true }, after),
                ['[', after @ ..] if may_have_class => class(after, slash()).unwrap_or_else(|| {
                    may_have_class = false;
                    (Token::Literal('['), after)
                }),
                ['\\', c, after @ ..] | [c, after @ ..] => (Token::Literal(*c), after),
                [] => break,
            };
            tokens.push(token);
            rest = after;
        }
        Self(tokens)
    }

    /// For text that is read from its end. It must come from [`for_text`](Self::for_text).
    pub fn reversed(mut self) -> Self {
        self.0.reverse();
        self
    }

    /// The one text that it matches, if it has no wildcard.
    pub fn literal(&self) -> Option<String> {
        self.0.iter().map(|token| if let Token::Literal(c) = token { Some(*c) } else { None }).collect()
    }

    pub fn matches(&self, text: &str) -> bool {
        self.scan(text.chars(), |_| ()).last() == Some(&true)
    }

    /// Whether it could match a text that starts with this one.
    pub fn may_match_after(&self, start: &str) -> bool {
        self.scan(start.chars(), |_| ()).contains(&true)
    }

    /// The lengths, in characters and in rising order, of the starts of `text` that it matches.
    pub fn prefixes(&self, text: impl Iterator<Item = char>) -> Vec<usize> {
        let mut lengths = Vec::new();
        self.scan(text, |length| lengths.push(length));
        lengths
    }

    /// Says of each position in the pattern, and of its end, whether all of `text` leads there.
    fn scan(&self, mut text: impl Iterator<Item = char>, mut on_match: impl FnMut(usize)) -> Vec<bool> {
        let mut reached = vec![false; self.0.len() + 1];
        reached[0] = true;
        for length in 0.. {
            for (index, token) in self.0.iter().enumerate() {
                if reached[index] && matches!(token, Token::Star | Token::Anything | Token::SkipFolders) {
                    reached[index + 1] = true;
                    if matches!(token, Token::SkipFolders) {
                        reached[index + 3] = true;
                    }
                }
            }
            if reached[self.0.len()] {
                on_match(length);
            }
            let Some(c) = text.next().filter(|_| reached.contains(&true)) else { break };
            reached[self.0.len()] = false;
            for (index, token) in self.0.iter().enumerate().rev() {
                let (stays, moves) = match token {
                    Token::Literal(own) => (false, *own == c),
                    Token::Class { ranges, is_negated } => {
                        (false, ranges.iter().any(|it| it.contains(&c)) != *is_negated)
                    }
                    Token::Star => (c != '/', false),
                    Token::Anything => (true, false),
                    Token::SkipFolders => (false, false),
                };
                reached[index + 1] |= reached[index] && moves;
                reached[index] &= stays;
            }
        }
        reached
    }
}

/// What follows a `[`. `None` if it is not closed. A negated class leaves out `excluded` too.
fn class(text: &[char], excluded: Vec<RangeInclusive<char>>) -> Option<(Token, &[char])> {
    let (is_negated, mut rest, mut ranges) = match text {
        ['^' | '!', rest @ ..] => (true, rest, excluded),
        _ => (false, text, Vec::new()),
    };
    loop {
        let (range, after) = match rest {
            [']', after @ ..] => return Some((Token::Class { ranges, is_negated }, after)),
            ['\\', c, after @ ..] => (*c..=*c, after),
            [low, '-', high, after @ ..] if *high != ']' => (*low..=*high, after),
            [c, after @ ..] => (*c..=*c, after),
            [] => return None,
        };
        ranges.push(range);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_as_in_docker() {
        for (pattern, matching, other) in [
            ("*.py", "a.py .py", "a/b.py a.pyc"),
            ("a?c", "abc aéc", "ac a/c"),
            ("[a-c][^x]", "ab c-", "db ax a/"),
            ("**/x", "x a/x a/b/x", "ax a/bx"),
            ("a/**/b", "a/b a/1/2/b", "ab a/1b"),
            ("**.pyc", "a.pyc a/b.pyc", "a.py"),
            (r"\*[[]a", "*[a", "b[a"),
            ("[a", "[a", "a"),
        ] {
            let glob = Glob::for_path(pattern);
            assert!(matching.split(' ').all(|text| glob.matches(text)), "{pattern}");
            assert!(!other.split(' ').any(|text| glob.matches(text)), "{pattern}");
        }
        assert!(!Glob::for_path(&"*a".repeat(100)).matches(&("a".repeat(1000) + "b")));
    }
}
