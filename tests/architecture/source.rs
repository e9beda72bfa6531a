//! Reads a source file for the paths that it names and the lines that hold code.

use std::collections::BTreeSet;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// One file, without its comments and its `#[cfg(test)]` items.
#[derive(Default)]
pub struct Source {
    /// Every path, such as `["crate", "wire", "Plan"]`. A `use` with braces gives one for each name, and a
    /// method call gives `[".", name]`.
    pub paths: Vec<Vec<String>>,
    pub lines: BTreeSet<usize>,
    pub has_path_attribute: bool,
}

impl Source {
    pub fn parse(text: &str) -> Self {
        let mut source = Self::default();
        source.read(text.parse().unwrap(), &[]);
        source
    }

    fn read(&mut self, tokens: TokenStream, prefix: &[String]) {
        let mut path = prefix.to_vec();
        // Whether the next name or brace continues `path`.
        let mut is_open = true;
        for token in self.without_attributes(tokens) {
            match &token {
                TokenTree::Group(group) => {
                    self.lines.extend([group.span_open().start().line, group.span_close().start().line]);
                    let is_list = is_open && group.delimiter() == Delimiter::Brace;
                    self.read(group.stream(), &if is_list { std::mem::take(&mut path) } else { Vec::new() });
                }
                other => self.lines.extend(other.span().start().line..=other.span().end().line),
            }
            match token {
                TokenTree::Ident(name) if is_open => {
                    path.push(name.to_string());
                    is_open = false;
                }
                TokenTree::Punct(mark) if mark.as_char() == ':' && !is_open => {
                    // The first colon of `::` is joined to the second, and a lone one ends the path.
                    is_open = true;
                    if mark.spacing() == proc_macro2::Spacing::Alone {
                        self.paths.push(std::mem::take(&mut path));
                    }
                }
                TokenTree::Punct(mark) if mark.as_char() == ':' => {}
                other => {
                    is_open = !matches!(other, TokenTree::Ident(_));
                    let next = match other {
                        TokenTree::Ident(name) => vec![name.to_string()],
                        TokenTree::Punct(mark) if mark.as_char() == '.' => vec![".".into()],
                        _ => prefix.to_vec(),
                    };
                    self.finish(std::mem::replace(&mut path, next), prefix);
                }
            }
        }
        self.finish(path, prefix);
    }

    fn finish(&mut self, path: Vec<String>, prefix: &[String]) {
        if !path.is_empty() && path != prefix {
            self.paths.push(path);
        }
    }

    /// Drops doc comments, and each `#[cfg(test)]` with the item that it is on.
    fn without_attributes(&mut self, tokens: TokenStream) -> Vec<TokenTree> {
        let (mut kept, mut tokens) = (Vec::new(), tokens.into_iter());
        let is_mark = |token: &TokenTree, c| matches!(token, TokenTree::Punct(mark) if mark.as_char() == c);
        while let Some(token) = tokens.next() {
            let start =
                kept.len().saturating_sub(if kept.last().is_some_and(|t| is_mark(t, '!')) { 2 } else { 1 });
            let is_attribute = kept.get(start).is_some_and(|token| is_mark(token, '#'));
            let text = if is_attribute { token.to_string().replace(' ', "") } else { String::new() };
            self.has_path_attribute |= text.starts_with("[path=");
            if text == "[cfg(test)]" {
                tokens.find(|token| match token {
                    TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
                    other => is_mark(other, ';'),
                });
            } else if !text.starts_with("[doc=") {
                kept.push(token);
                continue;
            }
            kept.truncate(start);
        }
        kept
    }
}

#[test]
fn paths_and_lines_are_found_in_code_alone() {
    let source = Source::parse(
        r#"//! crate::header
        use crate::{a, b::{C, d::E}};

        /// [`crate::doc`]
        fn f(x: super::F) { // crate::comment
            $crate::g::h("crate::text").exists();
        }
        #[cfg(test)]
        mod tests { use crate::test; }"#,
    );
    let paths = source.paths.iter().filter(|path| path.len() > 1).map(|path| path.join("::"));
    assert_eq!(
        Vec::from_iter(paths),
        ["crate::a", "crate::b::C", "crate::b::d::E", "super::F", "crate::g::h", ".::exists"]
    );
    assert_eq!(Vec::from_iter(source.lines), [2, 5, 6, 7]);
    assert!(!source.has_path_attribute && Source::parse("#[path = \"a\"] mod a;").has_path_attribute);
}
