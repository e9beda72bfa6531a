//! Compares a solution's output with what was expected, and describes the first difference. Pure.

use crate::Compare;
use crate::task::program::BOM;

/// How many bytes are quoted on each side of a difference.
const CONTEXT: usize = 40;

/// `None` if they agree.
pub(super) fn difference(compare: Compare, expected: &[u8], found: &[u8]) -> Option<String> {
    let text = expected.strip_prefix(BOM).filter(|_| !found.starts_with(BOM)).unwrap_or(expected);
    match compare {
        _ if expected == found => None,
        Compare::Exact => first_difference("line", whole_lines(expected), whole_lines(found)),
        Compare::Trim => first_difference("line", trimmed_lines(text), trimmed_lines(found)),
        Compare::Tokens => first_difference("token", tokens(text), tokens(found)),
    }
}

fn whole_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

fn trimmed_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    whole_lines(text.trim_ascii_end()).map(<[u8]>::trim_ascii_end)
}

fn tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty())
}

fn first_difference<'a>(
    unit: &str,
    mut expected: impl Iterator<Item = &'a [u8]>,
    mut found: impl Iterator<Item = &'a [u8]>,
) -> Option<String> {
    let pairs = std::iter::repeat_with(|| (expected.next(), found.next()));
    let (index, (expected, found)) =
        pairs.take_while(|pair| *pair != (None, None)).enumerate().find(|(_, (one, other))| one != other)?;
    let common =
        expected.into_iter().flatten().zip(found.into_iter().flatten()).take_while(|(a, b)| a == b).count();
    let [expected, found] =
        [expected, found].map(|part| part.map_or("the end".into(), |part| quote(part, common)));
    Some(format!("{unit} {}: expected {expected}, found {found}", index + 1))
}

/// The bytes around `at`, escaped.
fn quote(part: &[u8], at: usize) -> String {
    let (start, end) = (at.saturating_sub(CONTEXT), part.len().min(at + CONTEXT));
    let dots = |is_cut| if is_cut { "…" } else { "" };
    let text = part[start..end].utf8_chunks().map(|chunk| {
        let valid = format!("{:?}", chunk.valid());
        format!("{}{}", &valid[1..valid.len() - 1], chunk.invalid().escape_ascii())
    });
    format!("{}\"{}\"{}", dots(start > 0), String::from_iter(text), dots(end < part.len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Compare::{Exact, Tokens, Trim};
    use super::*;

    #[test]
    fn each_comparison_ignores_only_what_it_says() {
        let pairs: [(&str, &str, [bool; 3]); 8] = [
            ("1 2\n", "1 2\n", [true, true, true]),
            ("1 2\n", "1 2", [false, true, true]),
            ("\u{feff}1\r\n2\r\n", "1 \t\n2\n\n\n", [false, true, true]),
            ("", "\n", [false, true, true]),
            ("1 2", " 1  2", [false, false, true]),
            ("1\n2", "1\n\n2", [false, false, true]),
            ("1 2", "12", [false, false, false]),
            ("1", "1\0", [false, false, false]),
        ];
        for (expected, found, agreements) in pairs {
            let agrees = |compare| difference(compare, expected.as_bytes(), found.as_bytes()).is_none();
            assert_eq!([Exact, Trim, Tokens].map(agrees), agreements, "{expected:?} and {found:?}");
        }
    }

    #[test]
    fn a_difference_is_placed_and_quoted() {
        let said = |compare, expected: &[u8], found: &[u8]| difference(compare, expected, found).unwrap();
        assert_eq!(said(Trim, b"a\nb\n", b"a\n"), r#"line 2: expected "b", found the end"#);
        assert_eq!(said(Exact, b"a\n", b"a"), r#"line 1: expected "a\n", found "a""#);
        assert_eq!(said(Tokens, b"1", b"1 \x1b\xff"), r#"token 2: expected the end, found "\u{1b}\xff""#);
        let (long, near) = ("x".repeat(1000), "x".repeat(40));
        assert_eq!(
            said(Trim, format!("{long}1{long}").as_bytes(), format!("{long}2").as_bytes()),
            format!(r#"line 1: expected …"{near}1{}"…, found …"{near}2""#, &near[1..])
        );
    }

    proptest! {
        #[test]
        fn only_equal_bytes_are_exact_and_a_looser_comparison_accepts_no_less(a in "[ab \n\r]{0,6}", b in "[ab \n\r]{0,6}") {
            let [exact, trim, tokens] = [Exact, Trim, Tokens].map(|it| difference(it, a.as_bytes(), b.as_bytes()).is_none());
            prop_assert_eq!(exact, a == b);
            prop_assert_eq!(tokens, a.split_whitespace().eq(b.split_whitespace()));
            prop_assert!(exact <= trim && trim <= tokens);
        }
    }
}
