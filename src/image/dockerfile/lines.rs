//! Parser directives, comments, continuation lines and here-documents.

use std::iter::{Peekable, Zip};
use std::ops::RangeFrom;

use super::{at_line, unsupported};
use crate::error::excerpt;
use crate::{Error, Result};

/// One instruction, with its continuation lines joined.
pub(super) struct LogicalLine {
    pub number: usize,
    /// In upper case.
    pub keyword: String,
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Debug, Clone)]
pub(super) struct Heredoc {
    /// The word that announced it, such as `<<-"EOF"`.
    pub word: String,
    pub name: String,
    pub is_quoted: bool,
    strips_tabs: bool,
    /// As it was written, without the line that ends it.
    pub raw: String,
}

pub(super) struct LineReader<'a> {
    lines: Peekable<Zip<RangeFrom<usize>, std::str::Lines<'a>>>,
    pub escape: char,
}

impl<'a> LineReader<'a> {
    /// Reads the parser directives, which end at the first line that is not one.
    pub fn new(text: &'a str) -> Result<Self> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines()).peekable();
        let mut reader = Self { lines, escape: '\\' };
        while let Some(&(number, line)) = reader.lines.peek()
            && let Some((name, value)) = line.trim_start().strip_prefix('#').and_then(|it| it.split_once('='))
            && reader.apply_directive(name.trim(), value.trim()).map_err(at_line(number))?
        {
            reader.lines.next();
        }
        Ok(reader)
    }

    /// Whether it is a directive.
    fn apply_directive(&mut self, name: &str, value: &str) -> Result<bool> {
        match (&*name.to_ascii_lowercase(), value) {
            ("escape", "\\") => self.escape = '\\',
            ("escape", "`") => self.escape = '`',
            ("escape", _) => return Err(Error::request("the escape character is \\ or `")),
            ("syntax", _) if !is_standard_syntax(value) => {
                let error = unsupported(format_args!("# syntax={}", excerpt(value)));
                return Err(error.with_hint("Only docker/dockerfile is"));
            }
            ("syntax" | "check", _) => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub fn next(&mut self) -> Result<Option<LogicalLine>> {
        let Some((number, mut line)) = self.next_with_content() else { return Ok(None) };
        let mut text = String::new();
        while let Some(start) = self.continued(line) {
            text.push_str(start);
            line = self.next_with_content().map_or("", |(_, line)| line);
        }
        text.push_str(line);
        let (keyword, rest) = first_word(text.trim());
        let keyword = keyword.to_ascii_uppercase();
        let may_have_heredocs = ["RUN", "COPY", "ADD"].contains(&&*keyword);
        let mut heredocs = if may_have_heredocs { announced(rest) } else { Vec::new() };
        heredocs.iter_mut().try_for_each(|heredoc| self.read_body(heredoc)).map_err(at_line(number))?;
        Ok(Some(LogicalLine { number, keyword, rest: rest.into(), heredocs }))
    }

    fn next_with_content(&mut self) -> Option<(usize, &'a str)> {
        self.lines.find(|(_, line)| line.trim_start().chars().next().is_some_and(|first| first != '#'))
    }

    fn continued(&self, line: &'a str) -> Option<&'a str> {
        line.trim_end().strip_suffix(self.escape).filter(|start| !start.ends_with(self.escape))
    }

    fn read_body(&mut self, heredoc: &mut Heredoc) -> Result<()> {
        for (_, line) in &mut self.lines {
            if heredoc.stripped(line) == heredoc.name {
                return Ok(());
            }
            heredoc.raw.extend([line, "\n"]);
        }
        Err(Error::request(format!("the here-document {:?} does not end", heredoc.name))
            .with_hint("Add a line with only that word, and no space before or after it"))
    }
}

impl Heredoc {
    pub fn content(&self) -> String {
        self.raw.split_inclusive('\n').map(|line| self.stripped(line)).collect()
    }

    fn stripped<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }
}

fn is_standard_syntax(image: &str) -> bool {
    let name = image.split([':', '@']).next().unwrap_or_default();
    name.strip_prefix("docker.io/").unwrap_or(name) == "docker/dockerfile"
}

/// The here-documents that a line opens, with no body yet. As in Docker, the `<<` starts a word.
fn announced(line: &str) -> Vec<Heredoc> {
    let (mut heredocs, mut sums) = (Vec::new(), 0_usize);
    let mut words = words(line, '\\').into_iter().take_while(|word| !word.starts_with('#'));
    while let Some(word) = words.next() {
        let operand = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<");
        // Within `$(( ))` it is a shift.
        let operand = operand.filter(|operand| sums == 0 && !operand.starts_with('<'));
        sums = (sums + word.matches("((").count()).saturating_sub(word.matches("))").count());
        let Some(operand) = operand else { continue };
        let (strips_tabs, name) = operand.strip_prefix('-').map_or((false, operand), |name| (true, name));
        let later = if name.is_empty() { words.next().unwrap_or_default() } else { "" };
        let quoted = [name, later].concat();
        let quoted = quoted.split(['<', '>', '|', '&', ';', ')']).next().unwrap_or_default();
        let name = quoted.replace(['\'', '"', '\\'], "");
        if !name.is_empty() {
            let (word, is_quoted) = ([word, later].join(" ").trim_end().into(), name != quoted);
            heredocs.push(Heredoc { word, name, is_quoted, strips_tabs, raw: String::new() });
        }
    }
    heredocs
}

pub(super) fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Splits at the white space that is neither quoted nor escaped. Each word keeps its quotes.
pub(super) fn words(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_separator = |c: char| {
        match c {
            _ if is_escaped => is_escaped = false,
            _ if c == escape && quote != Some('\'') => is_escaped = true,
            _ if quote == Some(c) => quote = None,
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ => return quote.is_none() && c.is_ascii_whitespace(),
        }
        false
    };
    text.split(is_separator).filter(|word| !word.is_empty()).collect()
}
