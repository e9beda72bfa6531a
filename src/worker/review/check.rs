//! Checking that the host still has what a set of changes was compared with.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::Path;

use rustix::fs::{Access, AtFlags, accessat};

use super::apply::Replacement;
use super::host::{self, HostFile, failed, shown};
use crate::wire::review::{Entry, Index, State};
use crate::{Error, ErrorCode, Result};

/// The most paths that an error names.
const MAX_NAMED: usize = 10;

/// Returns the read-only folders in which names will change, with their modes.
pub(super) fn all(
    index: &Index,
    selected: &[&Entry],
    replacements: &[Replacement<'_>],
) -> Result<Vec<(OsString, u32)>> {
    let mut changed = replaced_folders(index, selected)?;
    let parents = BTreeSet::from_iter(replacements.iter().map(|it| it.parent));
    let mut locked = Vec::new();
    for path in parents {
        match HostFile::at(path)? {
            HostFile { state: State::Folder { mode }, opened: Some(folder), .. } => {
                let is_writable = accessat(folder, ".", Access::WRITE_OK, AtFlags::EACCESS).is_ok();
                locked.extend((!is_writable && mode & 0o200 == 0).then(|| (path.into(), mode)));
            }
            _ => _ = changed.insert(path),
        }
    }
    for entry in selected.iter().filter(|entry| entry.keeps_folder()) {
        changed.extend(
            (HostFile::at(entry.path.as_ref())?.state != entry.before).then_some(Path::new(&entry.path)),
        );
    }
    for replacement in replacements {
        changed.extend(first_difference(replacement, replacement.name, Side::Before)?);
    }
    if changed.is_empty() { Ok(locked) } else { Err(conflict(changed)) }
}

/// Those that are selected or lead to a selected entry, and are not the folders that they were.
fn replaced_folders<'a>(index: &'a Index, selected: &[&Entry]) -> Result<BTreeSet<&'a Path>> {
    let mut replaced = BTreeSet::new();
    for (path, identity) in &index.identities {
        let path = Path::new(path);
        let next = selected.get(selected.partition_point(|entry| Path::new(&entry.path) < path));
        if next.is_some_and(|entry| Path::new(&entry.path).starts_with(path))
            && HostFile::at(path)?.identity() != Some(*identity)
        {
            replaced.insert(path);
        }
    }
    Ok(replaced)
}

/// Fails unless what is under `name` is what the replacement was meant to replace.
pub(super) fn is_old(replacement: &Replacement<'_>, name: &Path) -> Result<()> {
    first_difference(replacement, name, Side::Before)?.map_or(Ok(()), |path| Err(conflict([path])))
}

/// Whether the replacement's path has just what was staged for it.
pub(super) fn is_new(replacement: &Replacement<'_>) -> Result<bool> {
    Ok(first_difference(replacement, replacement.name, Side::Staged)?.is_none())
}

#[derive(Clone, Copy)]
enum Side {
    Before,
    Staged,
}

impl Side {
    fn of(self, entry: &Entry) -> &State {
        match self {
            Self::Before => &entry.before,
            Self::Staged => &entry.after,
        }
    }

    fn matches(self, wanted: &State, found: &HostFile) -> bool {
        match (self, wanted, &found.state) {
            // A staged folder does not have its mode yet.
            (Self::Staged, State::Folder { .. }, State::Folder { .. }) => true,
            (Self::Staged, State::File { mode, size, .. }, State::File { mode: now, size: length, .. })
                if found.opened.is_none() =>
            {
                (mode, size) == (now, length)
            }
            _ => *wanted == found.state,
        }
    }
}

/// Compares the tree under `name` with one side of the entries. A folder may hold nothing more than they list.
fn first_difference<'a>(replacement: &Replacement<'a>, name: &Path, side: Side) -> Result<Option<&'a Path>> {
    let mut counts: HashMap<&Path, usize> = HashMap::new();
    for entry in replacement.entries.iter().filter(|entry| *side.of(entry) != State::Absent) {
        *counts.entry(Path::new(&entry.path).parent().unwrap_or(replacement.parent)).or_default() += 1;
    }
    for entry in &replacement.entries {
        let (path, found) = (Path::new(&entry.path), HostFile::at(&replacement.moved(entry, name))?);
        let names = found.listing().map(host::names).transpose().map_err(failed("list", path))?;
        let count = found.state.is_folder().then(|| counts.get(path).copied().unwrap_or(0));
        if !side.matches(side.of(entry), &found) || names.map(|names| names.len()) != count {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

pub(super) fn conflict<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Error {
    let mut paths = paths.into_iter();
    let mut names = Vec::from_iter(paths.by_ref().take(MAX_NAMED).map(|path| format!("{:?}", shown(path))));
    names.extend(Some(paths.count()).filter(|more| *more > 0).map(|more| format!("{more} more")));
    Error::new(ErrorCode::Conflict, format!("the host has changed {} since the run", names.join(", ")))
        .with_hint("Apply only the other paths, or discard the changes and run again")
}
