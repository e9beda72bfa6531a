//! Paths with a `*` in them, in the order of their version numbers.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::System;
use crate::Result;

/// The paths that exist and match, newest first. Each name may hold one `*`.
pub(crate) fn matches(system: &dyn System, pattern: &Path) -> Result<Vec<PathBuf>> {
    if !pattern.is_absolute() {
        return Ok(Vec::new());
    }
    let mut paths = vec![PathBuf::new()];
    for part in pattern {
        for folder in std::mem::take(&mut paths) {
            system.count_step()?;
            match part.to_str().and_then(|part| part.split_once('*')) {
                Some((start, end)) => paths.extend(children(system, &folder, start, end)?),
                None => paths.push(folder.join(part)),
            }
        }
    }
    let existing = |path: PathBuf| Ok(system.count_step().map(|()| path.exists())?.then_some(path));
    paths.into_iter().map(existing).filter_map(Result::transpose).collect()
}

fn children(system: &dyn System, folder: &Path, start: &str, end: &str) -> Result<Vec<PathBuf>> {
    let fits =
        |name: &[u8]| name.strip_prefix(start.as_bytes()).is_some_and(|rest| rest.ends_with(end.as_bytes()));
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        system.count_step()?;
        names.extend(entry.map(|entry| entry.file_name()).into_iter().filter(|name| fits(name.as_bytes())));
    }
    names.sort_by_cached_key(|name| (numbers(name), name.clone()));
    Ok(names.iter().rev().map(|name| folder.join(name)).collect())
}

fn numbers(name: &OsStr) -> Vec<u64> {
    name.to_string_lossy().split(|c: char| !c.is_ascii_digit()).filter_map(|run| run.parse().ok()).collect()
}
