//! Which entries of a set a list of paths stands for, and how they are listed.

use std::path::{Path, PathBuf};

use super::files::StoredSet;
use super::warnings;
use crate::fs::{paths, record};
use crate::wire::review::{Entry, Index, Obstacle, State};
use crate::{ChangeKind, ChangedFile, Changes, Error, ErrorCode, Result};

const MAX_PATHS: usize = 100_000;

impl StoredSet {
    /// For each entry, whether it has yet to be applied.
    pub fn pending(&self) -> Vec<bool> {
        self.journal.applied.iter().map(|is_applied| !is_applied).collect()
    }

    /// The pending entries at and beneath `paths`, with the folders that go with them. No path means all.
    pub fn select(&self, paths: &[&Path]) -> Result<Vec<bool>> {
        let (index, pending) = (&self.record.index, self.pending());
        if paths.is_empty() {
            return Ok(pending);
        }
        if paths.len() > MAX_PATHS {
            return Err(
                Error::too_large(format!("there are more than {MAX_PATHS} paths")).with_hint("Name folders")
            );
        }
        let mut selected = vec![false; pending.len()];
        for path in paths {
            paths::check_limits(path)?;
            let numbers = spellings(index, path).flat_map(|it| at_and_beneath(index, &it));
            if numbers.filter(|number| pending[*number]).map(|number| selected[number] = true).count() == 0 {
                return Err(Error::new(ErrorCode::NotFound, format!("no change is left at {path:?}"))
                    .with_hint("Give a path as it is listed, relative to the reviewed folder"));
            }
        }
        // In reverse, each folder comes after its contents.
        for number in (0..pending.len()).rev() {
            if pending[number] && !selected[number] {
                selected[number] = goes_with(index, number, &selected, &pending)?;
            }
        }
        Ok(selected)
    }

    pub fn summary(&self, selected: &[bool]) -> Changes {
        let index = &self.record.index;
        let mut files = Vec::new();
        let warning =
            |(entry, is_selected): (_, &bool)| is_selected.then(|| warnings::of(index, entry)).flatten();
        let warnings = Vec::from_iter(index.entries.iter().zip(selected).map(warning));
        for (number, entry) in index.entries.iter().enumerate().filter(|(number, _)| selected[*number]) {
            let kind = kind_of(entry);
            if kind == ChangeKind::Modified || !selected[index.beneath(number)].contains(&true) {
                let (folder, path) = record::split(entry.path.as_ref());
                files.push(ChangedFile {
                    folder: index.folders[folder].clone().into(),
                    path: if path.as_os_str().is_empty() { ".".into() } else { path.into() },
                    kind,
                    // A listed path includes all that is beneath it.
                    warning: warnings[number].or_else(|| {
                        warnings[index.beneath(number)]
                            .iter()
                            .any(Option::is_some)
                            .then_some("a folder that holds flagged changes")
                    }),
                    conflict: entry.obstacle.map(Obstacle::text),
                });
            }
        }
        Changes {
            id: Some(self.record.id.clone()),
            folders: index.folders.iter().map(Into::into).collect(),
            stored: self.record.file.metadata().and_then(|it| it.modified()).ok(),
            files,
        }
    }
}

pub(super) fn kind_of(entry: &Entry) -> ChangeKind {
    match (&entry.before, &entry.after) {
        (State::Absent, _) => ChangeKind::Created,
        (_, State::Absent) => ChangeKind::Deleted,
        _ => ChangeKind::Modified,
    }
}

/// The entries' paths that a caller's could mean: one for each folder.
fn spellings<'a>(index: &'a Index, path: &Path) -> impl Iterator<Item = PathBuf> + use<'a> {
    let path = paths::normalize(path);
    index.folders.iter().enumerate().filter_map(move |(number, folder)| {
        let relative = if path.is_absolute() { path.strip_prefix(folder).ok()? } else { &path };
        Some(Path::new(&number.to_string()).join(relative))
    })
}

fn at_and_beneath(index: &Index, path: &Path) -> std::ops::Range<usize> {
    let start = index.entries.partition_point(|entry| Path::new(&entry.path) < path);
    start..start + index.entries[start..].partition_point(|entry| Path::new(&entry.path).starts_with(path))
}

/// A new folder goes with the first of its contents, and a deleted one with the last.
fn goes_with(index: &Index, number: usize, selected: &[bool], pending: &[bool]) -> Result<bool> {
    let (entry, mut beneath) = (&index.entries[number], index.beneath(number));
    if !selected[beneath.clone()].contains(&true) {
        return Ok(false);
    }
    match (&entry.before, &entry.after) {
        (State::Absent, _) => Ok(true),
        (_, State::Absent) => Ok(beneath.all(|inner| selected[inner] || !pending[inner])),
        (State::Folder { .. }, _) => Ok(false),
        _ => {
            let path = record::split(entry.path.as_ref()).1;
            Err(Error::request(format!("{path:?} has to become a folder for that")).with_hint("Name it too"))
        }
    }
}
