//! The rules for paths. Pure: nothing here looks at a file.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::wire::WORKSPACE;
use crate::{Error, ErrorCode, Result};

/// Under the kernel's 4096 by enough to put the workspace in front.
const MAX_PATH: usize = 4000;
const MAX_NAME: usize = 255;
pub(crate) const MAX_DEPTH: usize = 128;

/// The absolute path in the sandbox for a caller's path.
pub(crate) fn locate(workspace: &Path, path: &Path) -> Result<PathBuf> {
    if path.is_absolute() {
        check_limits(path)?
    } else {
        check_relative(path)?
    }
    Ok(workspace.join(path))
}

/// As [`locate`], for a path that must be able to name a file.
pub(crate) fn locate_file(workspace: &Path, path: &Path) -> Result<PathBuf> {
    let located = locate(workspace, path)?;
    check_file(path)?;
    Ok(located)
}

/// As [`locate`], for a path whose last name is to be removed.
pub(crate) fn locate_name(workspace: &Path, path: &Path) -> Result<PathBuf> {
    let located = locate(workspace, path)?;
    match path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|name| !name.is_empty()) {
        None | Some(b"." | b"..") => {
            Err(refuse(path, "it does not end in a name").with_hint("Name what to remove"))
        }
        Some(_) => Ok(located),
    }
}

/// Whether a path from an untrusted stream is well formed, and holds only names.
pub(crate) fn is_plain(path: &Path) -> bool {
    check_limits(path).is_ok() && path.components().all(|part| matches!(part, Component::Normal(_)))
}

pub(crate) fn check_file(path: &Path) -> Result<()> {
    if is_folder_path(path) {
        let message = format!("cannot use the path {path:?}: it names a folder");
        return Err(Error::new(ErrorCode::IsAFolder, message).with_hint("Add the file's name"));
    }
    Ok(())
}

/// Accepts only a path that stays beneath the folder that it starts from.
pub(crate) fn check_relative(path: &Path) -> Result<()> {
    check_limits(path)?;
    if path.is_absolute() {
        return Err(refuse(path, "it is absolute").with_hint("Give a name relative to the workspace"));
    }
    if normalize(path).starts_with("..") {
        return Err(refuse(path, "it leads out of the workspace").with_hint("Remove the \"..\""));
    }
    Ok(())
}

/// Holds a path to the limits on its length and depth.
pub(crate) fn check_limits(path: &Path) -> Result<()> {
    let bytes = path.as_os_str().as_bytes();
    let over = |what: String| {
        let start: String = path.to_string_lossy().chars().take(60).collect();
        Err(Error::too_large(format!("the path that starts with {start:?} {what}")).with_hint("Shorten it"))
    };
    if bytes.len() > MAX_PATH {
        over(format!("is longer than {MAX_PATH} bytes"))
    } else if path.iter().any(|name| name.len() > MAX_NAME) {
        over(format!("has a name longer than {MAX_NAME} bytes"))
    } else if path.iter().count() > MAX_DEPTH {
        over(format!("is more than {MAX_DEPTH} names deep"))
    } else if bytes.is_empty() {
        Err(refuse(path, "it is empty").with_hint("Give a name"))
    } else if bytes.contains(&0) {
        Err(refuse(path, "it holds a NUL byte").with_hint("Remove it"))
    } else {
        Ok(())
    }
}

/// Whether the spelling alone shows that this is a folder.
pub(crate) fn is_folder_path(path: &Path) -> bool {
    let last = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').next();
    matches!(last, Some(b"" | b"." | b"..")) || path == Path::new(WORKSPACE)
}

/// The path without `.`, and with `..` only where it climbs above the start.
pub(crate) fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if normal.file_name().is_some() => drop(normal.pop()),
            part => normal.push(part),
        }
    }
    normal
}

/// The path relative to a root, at which `..` stops.
pub(crate) fn within_root(path: &Path) -> PathBuf {
    normalize(path).components().filter(|part| matches!(part, Component::Normal(_))).collect()
}

/// A path's folder and its last name.
pub(crate) fn split(path: &Path) -> Result<(&Path, &Path)> {
    let parts = path.parent().zip(path.file_name().map(Path::new));
    parts.ok_or_else(|| refuse(path, "it does not end in a name"))
}

fn refuse(path: &Path, why: &str) -> Error {
    Error::request(format!("cannot use the path {path:?}: {why}"))
}
