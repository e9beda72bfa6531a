//! Putting a patch's temporary files in place. Until the last one is, every step can be undone without room
//! on the disk.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, unlinkat};
use rustix::io::Errno;

use super::plan::{Files, PlannedFile, changed, inspect};
use crate::Result;
use crate::fs::open::PathResolver;
use crate::fs::temp_file::{hidden_name, is_absent, rename_to_new};

use crate::worker::create::failed;
use crate::worker::remove;

enum CommitStep<'a> {
    SetAside { path: &'a Path, hidden: PathBuf },
    Made(&'a Path),
}

pub(super) fn all(workspace: &Path, files: &Files) -> Result<()> {
    let mut steps = Vec::new();
    // Deletions come first, since they may free a name for a folder, or empty one.
    let (kept, deleted): (Vec<_>, Vec<_>) = files.iter().partition(|(_, slot)| slot.after.is_some());
    if let Err(error) = deleted.iter().chain(&kept).try_for_each(|(path, slot)| put(path, slot, &mut steps)) {
        let failures: Vec<_> = steps.iter().rev().filter_map(|step| undo(step).err()).collect();
        return Err(match failures.first() {
            Some(failure) => error.adding(format_args!("Something got in the way of undoing it: {failure}")),
            None => error,
        });
    }
    // The patch has applied. Only a host process that moves things meanwhile can make the rest fail.
    for step in &steps {
        if let CommitStep::SetAside { path, hidden } = step {
            let _ = remove::all(&path.with_file_name(hidden));
        }
    }
    deleted.iter().filter(|(_, slot)| slot.before.is_some()).for_each(|(path, _)| prune(workspace, path));
    Ok(())
}

fn put<'a>(path: &'a Path, slot: &PlannedFile, steps: &mut Vec<CommitStep<'a>>) -> Result<()> {
    let failed = failed("write", path);
    if let Some(before) = &slot.before {
        let hidden = hidden_name().map_err(&failed)?;
        match at(path, |folder, name| rename_to_new(folder, name, folder, &hidden)) {
            Err(cause) if is_absent(&cause) => return Err(changed(path)),
            renamed => renamed.map_err(&failed)?,
        }
        let found = inspect(&path.with_file_name(&hidden));
        steps.push(CommitStep::SetAside { path, hidden });
        if !found.map_err(&failed)?.is_some_and(|found| is_same(&found, before)) {
            return Err(changed(path));
        }
    }
    let Some(temp_file) = &slot.after else { return Ok(()) };
    slot.before.iter().filter(|old| old.is_file()).for_each(|old| temp_file.keep_owner(old));
    let is_missing = |folder: &&Path| matches!(inspect(folder), Ok(None));
    let missing: Vec<_> = path.ancestors().skip(1).take_while(is_missing).collect();
    for folder in missing.into_iter().rev() {
        at(folder, |parent, name| Ok(mkdirat(parent, name, Mode::from_raw_mode(0o777))?)).map_err(&failed)?;
        steps.push(CommitStep::Made(folder));
    }
    at(path, |folder, name| temp_file.link(folder, name)).map_err(failed)?;
    steps.push(CommitStep::Made(path));
    Ok(())
}

fn is_same(found: &Metadata, before: &Metadata) -> bool {
    let state = |file: &Metadata| (file.len(), file.mtime(), file.mtime_nsec());
    found.ino() == before.ino() && (before.is_dir() || state(found) == state(before))
}

fn undo(step: &CommitStep<'_>) -> Result<()> {
    match step {
        CommitStep::Made(path) => remove::one(path),
        CommitStep::SetAside { path, hidden } => {
            at(path, |folder, name| rename_to_new(folder, hidden, folder, name))
                .map_err(failed("restore", path))
        }
    }
}

/// Removes the workspace's folders that a deletion left empty, as git and patch do.
fn prune(workspace: &Path, path: &Path) {
    for folder in path.ancestors().skip(1).take_while(|it| it.starts_with(workspace) && *it != workspace) {
        if at(folder, |parent, name| Ok(unlinkat(parent, name, AtFlags::REMOVEDIR)?)).is_err() {
            return;
        }
    }
}

/// Acts on the last name of a path, in its folder.
fn at(path: &Path, act: impl FnOnce(&File, &Path) -> io::Result<()>) -> io::Result<()> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    act(&PathResolver::GUEST.handle(folder, OFlags::DIRECTORY)?, Path::new(name))
}
