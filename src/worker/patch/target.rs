//! Which file a section means, when its names may or may not have a prefix. Doubt is an error.

use std::path::{Path, PathBuf};

use super::parse::{Action, Section};
use crate::{Error, Result};

pub(super) struct PatchTarget {
    pub action: Action,
    pub path: PathBuf,
    /// Where the old content is, which only for a rename or a copy is not `path`.
    pub source: PathBuf,
}

/// Whether the patch writes `a/` and `b/` before its names, if its sections show that and agree.
pub(super) fn has_prefixes(sections: &[Section<'_>]) -> Option<bool> {
    let mut signs = sections.iter().filter(|section| !section.is_settled).filter_map(|section| {
        match (&section.old, &section.new) {
            (Some(old), Some(new)) => Some(old.starts_with("a") && new.starts_with("b")),
            (Some(old), None) => (!old.starts_with("a")).then_some(false),
            (None, new) => new.as_ref().is_some_and(|new| !new.starts_with("b")).then_some(false),
        }
    });
    let first = signs.next()?;
    signs.all(|sign| sign == first).then_some(first)
}

pub(super) fn settle(
    section: &Section<'_>,
    has_prefixes: Option<bool>,
    exists: impl Fn(&Path) -> bool,
) -> Result<PatchTarget> {
    let action = section.action;
    let in_place = |path: &Path| Ok(PatchTarget { action, path: path.into(), source: path.into() });
    let (old, new) = match (section.old.as_deref(), section.new.as_deref()) {
        (Some(old), Some(new)) if section.is_settled || old == new => {
            if old != new && !matches!(action, Action::Rename | Action::Copy) {
                return Err(Error::request(format!("{new:?}: its header lacks the \"rename from\" line")));
            }
            return Ok(PatchTarget { action, path: new.into(), source: old.into() });
        }
        (Some(old), Some(new)) => (old, new),
        (old, new) => {
            let (name, prefix) = old.map_or((new.unwrap_or(Path::new("")), "b"), |old| (old, "a"));
            let Some(bare) = strip(name, prefix) else { return in_place(name) };
            // A new file is in doubt if the folder exists, and an old one if both files do.
            let may_be_whole = exists(if old.is_some() { name } else { Path::new(prefix) });
            return match has_prefixes {
                Some(true) => in_place(bare),
                Some(false) => in_place(name),
                None if !may_be_whole => in_place(bare),
                None if old.is_some() && !exists(bare) => in_place(name),
                None => Err(in_doubt(name, bare)),
            };
        }
    };
    if let (Some(old), Some(new)) = (strip(old, "a"), strip(new, "b")) {
        if old != new && action == Action::Edit && exists(old) {
            return Ok(PatchTarget { action: Action::Rename, path: new.into(), source: old.into() });
        }
        return in_place(if action == Action::Delete { old } else { new });
    }
    // The names of two versions, as from `diff -u x.orig x` or `diff -ru old new`.
    let roots = [old, new].map(|name| name.iter().next().map(Path::new).filter(|_| name.is_relative()));
    let shared = roots[1].and_then(|root| strip(new, root));
    let shared = shared.filter(|shared| roots[0].and_then(|root| strip(old, root)) == Some(shared));
    let extends = |long: &Path, short: &Path| {
        long.as_os_str().as_encoded_bytes().starts_with(short.as_os_str().as_encoded_bytes())
    };
    let found: Vec<_> = shared.into_iter().chain([old, new]).filter(|name| exists(name)).collect();
    match (found.as_slice(), shared) {
        ([only], _) => in_place(only),
        ([], Some(shared)) if action == Action::Create && roots.into_iter().flatten().any(&exists) => {
            Err(in_doubt(new, shared))
        }
        ([], _) => in_place(shared.unwrap_or(new)),
        (_, None) if extends(old, new) => in_place(new),
        (_, None) if extends(new, old) => in_place(old),
        ([first, second, ..], _) => Err(in_doubt(first, second)),
    }
}

fn strip(name: &Path, prefix: impl AsRef<Path>) -> Option<&Path> {
    name.strip_prefix(prefix).ok().filter(|rest| rest.file_name().is_some())
}

fn in_doubt(one: &Path, other: &Path) -> Error {
    Error::request(format!("{one:?}: the header could also mean {other:?}"))
        .with_hint("Write the right name after \"./\"")
}
