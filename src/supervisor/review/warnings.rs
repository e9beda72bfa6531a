//! Which changes the host would later run or follow without being asked to. The names are in `policies/review.toml`.

use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::fs::record;
use crate::wire::review::{Entry, Index, MAX_SHOWN_BYTES, State};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    warnings: Vec<Warning>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Warning {
    text: String,
    paths: Vec<String>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../policies/review.toml")).expect("the embedded table is valid")
});

/// No disk need hold such a file, since holes take no room. A backup or an archive would.
const HUGE_BYTES: u64 = 4 << 30;

pub(super) fn of(index: &Index, entry: &Entry) -> Option<&'static str> {
    match entry.after {
        _ if entry.leads_out => Some("a link that leads out of the folder"),
        // What is in it is flagged.
        State::Folder { .. } => None,
        State::Fifo { .. } => Some("a FIFO, which stalls a program that reads it"),
        State::Link(_) if entry.before.is_folder() => {
            Some("a link in place of a folder, which changes where other paths lead")
        }
        State::File { size: HUGE_BYTES.., .. } => Some("a file of 4 GiB or more"),
        State::File { size, .. } if size > MAX_SHOWN_BYTES && entry.old_content.is_some() => {
            Some("a text file that has grown too large to show")
        }
        // A write to any name of a file changes the others.
        _ => [&entry.path]
            .into_iter()
            .chain(&entry.first_name)
            .find_map(|path| by_path(index, path.as_ref(), matches!(entry.after, State::Link(_)))),
    }
}

fn by_path(index: &Index, path: &Path, is_link: bool) -> Option<&'static str> {
    // The reviewed folder may be `.git/hooks` itself.
    let (number, relative) = record::split(path);
    let above = Vec::from_iter(Path::new(&index.folders[number]).iter().rev().take(2));
    let mut names = Vec::from_iter(
        above.into_iter().rev().chain(relative).map(|name| name.to_string_lossy().to_lowercase()),
    );
    let is_bare = relative.ends_with("HEAD") && !names.iter().any(|name| name == ".git");
    // `NAME.git` is the usual name of a bare repository.
    names
        .iter_mut()
        .rev()
        .skip(1)
        .filter(|name| name.ends_with(".git"))
        .for_each(|name| *name = ".git".into());
    let bare = is_bare.then_some("it can make its folder a git repository, whose configuration git reads");
    by_name(&names, is_link).or(bare)
}

fn by_name(names: &[String], is_link: bool) -> Option<&'static str> {
    let is_match = |pattern: &String| {
        let pattern = Vec::from_iter(pattern.split('/'));
        (0..names.len()).any(|start| matches(&pattern, &names[start..], is_link))
    };
    TABLE.warnings.iter().find(|warning| warning.paths.iter().any(is_match)).map(|warning| &*warning.text)
}

/// A link can stand for a folder, and so for the rest of a pattern.
fn matches(pattern: &[&str], names: &[String], is_link: bool) -> bool {
    match (pattern, names) {
        (["**"], _) => true,
        (["**", ..], _) if is_link => true,
        (["**", rest @ ..], _) => (0..names.len()).any(|start| matches(rest, &names[start..], is_link)),
        ([first, rest @ ..], [name, more @ ..]) => first == name && matches(rest, more, is_link),
        _ => names.is_empty() && (pattern.is_empty() || is_link),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warning(path: &str, is_link: bool) -> &'static str {
        by_name(&Vec::from_iter(path.split('/').map(String::from)), is_link).unwrap_or_default()
    }

    #[test]
    fn names_are_matched_at_any_depth_and_no_others() {
        for (path, word) in [
            (".git/hooks/pre-commit", "hook"),
            ("vendor/a/.git/modules/b/c/hooks/post-merge", "hook"),
            (".git/config", "git's"),
            ("sub/.git", "git's"),
            (".config/fish/conf.d/a.fish", "shell"),
            (".vscode/tasks.json", "editor"),
            (".cargo/config.toml", "tool"),
        ] {
            assert!(warning(path, false).contains(word), "{path}");
        }
        for path in [".git/index", ".git/objects/ab/cd", "src/hooks/use.js", "config", ".gitignore", ".cargo"]
        {
            assert_eq!(warning(path, false), "", "{path}");
        }
        assert!(warning(".cargo", true).contains("tool"));
    }
}
