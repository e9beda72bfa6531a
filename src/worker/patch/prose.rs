//! Telling a diff from the prose, code fences and heredocs around it, by the look of a line.

use super::without_cr;

/// The code fence or heredoc that a line of the patch is in.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Wrapper<'a> {
    pub is_fenced: bool,
    /// The word that ends the heredoc.
    pub heredoc: Option<&'a [u8]>,
}

impl<'a> Wrapper<'a> {
    /// Takes note of a line that is outside every section.
    pub fn pass(&mut self, line: &'a [u8]) {
        self.is_fenced ^= is_fence(line);
        // A heredoc holds the diff alone, so one that other text follows was only mentioned.
        if !line.trim_ascii().is_empty() {
            self.heredoc = heredoc(line);
        }
    }

    pub fn ends_heredoc(&self, line: &[u8]) -> bool {
        self.heredoc == Some(line.trim_ascii_end())
    }

    pub fn is_open(&self) -> bool {
        self.is_fenced || self.heredoc.is_some()
    }
}

/// The word in `<<'EOF'`. Only capitals count, so that prose about `a << b` opens nothing.
fn heredoc(line: &[u8]) -> Option<&[u8]> {
    let rest = &line[line.windows(2).position(|pair| pair == b"<<")? + 2..];
    let word = rest.split(|byte| b"-'\"\\ \r".contains(byte)).find(|word| !word.is_empty())?;
    (word.len() > 2 && word.iter().all(|byte| byte.is_ascii_uppercase() || *byte == b'_')).then_some(word)
}

pub(super) fn is_fence(line: &[u8]) -> bool {
    let is_inline_code = || line.iter().skip_while(|byte| **byte == b'`').any(|byte| *byte == b'`');
    (line.starts_with(b"```") && !is_inline_code()) || line.starts_with(b"~~~")
}

/// A Markdown list item or rule, which looks like a changed line. A changed line of a block comment is neither.
pub(super) fn is_bullet(line: &[u8]) -> bool {
    match without_cr(line) {
        b"---" | [b'-' | b'+', b' ', b'*', b'*', ..] => true,
        [b'-' | b'+', b' ', first, ..] => !b" \t*".contains(first),
        _ => false,
    }
}

pub(super) fn is_change(line: &[u8]) -> bool {
    matches!(line.first(), Some(b'+' | b'-'))
}

/// A Markdown heading, or a line with a capital that ends as a sentence does or starts with three plain words.
pub(super) fn is_sentence(line: &[u8]) -> bool {
    let is_word = |word: &&[u8]| {
        matches!(word, [first, rest @ ..] if first.is_ascii_alphabetic()
            && rest.iter().all(|byte| byte.is_ascii_lowercase() || b"',".contains(byte)))
    };
    let has_words = || line.split(|byte| *byte == b' ').take(3).filter(is_word).count() == 3;
    match line.trim_ascii_end() {
        [b'*', b'*', ..] | [b'#', b'#', ..] => true,
        [first, .., last] => first.is_ascii_uppercase() && (b".:!?".contains(last) || has_words()),
        _ => false,
    }
}
