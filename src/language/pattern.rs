//! Host paths with a `*` in them, in the order of their version numbers.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The paths that exist and match, newest first. Each name may hold one `*`.
pub(super) fn matches(pattern: &Path) -> Vec<PathBuf> {
    if !pattern.is_absolute() {
        return Vec::new();
    }
    let mut paths = vec![PathBuf::new()];
    for part in pattern {
        match part.to_str().and_then(|part| part.split_once('*')) {
            Some((start, end)) => {
                paths = paths.iter().flat_map(|folder| children(folder, start, end)).collect()
            }
            None => paths.iter_mut().for_each(|path| path.push(part)),
        }
    }
    paths.retain(|path| path.exists());
    paths
}

pub(super) fn newest(pattern: &Path) -> Option<PathBuf> {
    matches(pattern).into_iter().next()
}

fn children(folder: &Path, start: &str, end: &str) -> Vec<PathBuf> {
    let fits =
        |name: &[u8]| name.strip_prefix(start.as_bytes()).is_some_and(|rest| rest.ends_with(end.as_bytes()));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name()).filter(|name| fits(name.as_bytes())).collect();
    names.sort_by_cached_key(|name| (numbers(name), name.clone()));
    names.iter().rev().map(|name| folder.join(name)).collect()
}

fn numbers(name: &OsStr) -> Vec<u64> {
    name.to_string_lossy().split(|c: char| !c.is_ascii_digit()).filter_map(|run| run.parse().ok()).collect()
}
