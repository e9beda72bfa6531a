//! The patterns of a `.dockerignore`. Pure.

use std::path::Path;

use super::glob::Glob;
use super::paths;

#[derive(Debug, Default)]
pub(crate) struct Dockerignore(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    glob: Glob,
    /// It starts with `!`, and takes back what earlier rules left out.
    is_exception: bool,
}

impl Dockerignore {
    pub fn parse(text: &str) -> Self {
        let rule = |line: &str| {
            let pattern = line.trim().strip_prefix('!');
            let path = paths::within_root(pattern.unwrap_or(line).trim().as_ref());
            let glob = Glob::for_path(path.to_str().filter(|path| !path.is_empty())?);
            Some(Rule { glob, is_exception: pattern.is_some() })
        };
        Self(
            text.trim_start_matches('\u{feff}')
                .lines()
                .filter(|line| !line.starts_with('#'))
                .filter_map(rule)
                .collect(),
        )
    }

    /// The last rule that matches the path, or a folder above it, decides.
    pub fn excludes(&self, path: &Path) -> bool {
        let chars = Vec::from_iter(path.to_string_lossy().chars());
        let ends_name = |length: usize| length > 0 && chars.get(length).is_none_or(|next| *next == '/');
        let matches = |rule: &&Rule| rule.glob.prefixes(chars.iter().copied()).into_iter().any(ends_name);
        self.0.iter().rev().find(matches).is_some_and(|rule| !rule.is_exception)
    }

    /// Whether a folder need not be entered.
    pub fn excludes_all_in(&self, folder: &Path) -> bool {
        let start = format!("{}/", folder.display());
        self.excludes(folder)
            && !self.0.iter().any(|rule| rule.is_exception && rule.glob.may_match_after(&start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_rule_that_matches_decides() {
        let rules = Dockerignore::parse(
            "\u{feff}/.git/\r\n# *\r\n\r\n*.md\n! README.md \n**/*.pyc\n./data\n!data/keep\n.\n",
        );
        let excluded = [".git", ".git/a/b", "a.md", "a.md/b", "a.pyc", "a/b/c.pyc", "data/x", "data/keeper"];
        assert_eq!(excluded.map(|path| rules.excludes(path.as_ref())), [true; 8]);
        let kept = ["", ".github", "a/b.md", "README.md", "data/keep/x", "a/data", "# a"];
        assert_eq!(kept.map(|path| rules.excludes(path.as_ref())), [false; 7]);
        let pruned = [".git", "data", "data/x", "src"].map(|path| rules.excludes_all_in(path.as_ref()));
        assert_eq!(pruned, [true, false, true, false]);
        assert!(!Dockerignore::parse("*").excludes("".as_ref()));
    }
}
