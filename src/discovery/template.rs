//! Fills in the `{name}` placeholders of a language definition.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::toml_errors::nearest;
use crate::{Error, Result};

/// What each placeholder stands for: one value, or a list.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Values(BTreeMap<String, Vec<OsString>>);

impl Values {
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.set_list(name, [value]);
    }

    pub fn set_list(&mut self, name: &str, values: impl IntoIterator<Item = impl Into<OsString>>) {
        self.0.insert(name.to_owned(), values.into_iter().map(Into::into).collect());
    }

    /// What `{name}` stands for.
    pub fn get(&self, name: &str) -> OsString {
        self.0.get(name).map(|all| all.join(":".as_ref())).unwrap_or_default()
    }

    /// One text, in which a list is joined by colons.
    pub fn text(&self, template: &str) -> OsString {
        self.fill(template, None)
    }

    /// A command line, in which an argument repeats for each item of its first list.
    pub fn argv(&self, templates: &[String]) -> Vec<OsString> {
        let mut argv = Vec::new();
        for template in templates {
            let mut named = names(template).filter_map(|name| self.0.get_key_value(name));
            match named.find(|(_, values)| values.len() != 1) {
                Some((name, list)) => {
                    argv.extend(list.iter().map(|item| self.fill(template, Some((name, item)))))
                }
                None => argv.push(self.text(template)),
            }
        }
        argv
    }

    pub fn env(&self, templates: &BTreeMap<String, String>) -> Vec<(OsString, OsString)> {
        templates.iter().map(|(name, template)| (name.into(), self.text(template))).collect()
    }

    fn fill(&self, mut template: &str, item: Option<(&str, &OsString)>) -> OsString {
        let mut filled = OsString::new();
        while let Some((before, name, after)) = split(template) {
            filled.push(before);
            match item {
                Some((list, item)) if list == name => filled.push(item),
                _ => filled.push(self.get(name)),
            }
            template = after;
        }
        filled.push(template);
        filled
    }
}

/// Refuses a placeholder that is not among `known`.
pub(crate) fn check<'a>(templates: impl Iterator<Item = &'a String>, known: &[&str]) -> Result<()> {
    let Some(unknown) = templates.flat_map(|template| names(template)).find(|name| !known.contains(name))
    else {
        return Ok(());
    };
    let guess = nearest(unknown, known.iter().copied()).unwrap_or_default().escape_debug();
    Err(Error::policy(format!("{{{unknown}}} is not a placeholder here"))
        .with_hint(format!("Did you mean {{{guess}}}?")))
}

fn names(template: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(split(template), |(_, _, after)| split(after)).map(|(_, name, _)| name)
}

/// The text before the first placeholder, its name, and the text after it. Other braces, such as
/// JSON's and those of a shell's `${name}`, are plain text.
fn split(template: &str) -> Option<(&str, &str, &str)> {
    template.match_indices('{').find_map(|(at, _)| {
        let (before, rest) = (&template[..at], &template[at + 1..]);
        let (name, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?);
        let is_placeholder = name.starts_with(|c: char| c.is_ascii_lowercase()) && !before.ends_with('$');
        after.strip_prefix('}').filter(|_| is_placeholder).map(|after| (before, name, after))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_repeat_and_other_braces_stay() {
        let mut values = Values::default();
        values.set("one", "{two}");
        values.set_list("two", ["a", "b"]);
        values.set_list("none", [""; 0]);
        let argv =
            values.argv(&["{one}/{two}", "-x{none}", "${one} { one } {\"é\": {one}}"].map(str::to_owned));
        assert_eq!(argv, ["{two}/a", "{two}/b", "${one} { one } {\"é\": {two}}"]);
        assert_eq!(values.text("{two}"), "a:b");
    }
}
