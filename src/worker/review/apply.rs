//! The steps that apply a set of changes, each of which can be undone or repeated after a crash.
//!
//! Nothing is written in place. What is new is built beside its path, what is old is renamed aside, and the old is
//! removed only once all is in place. Which temporary names exist tells how far a step came.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, fchmod, fstat};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use super::host::{self, failed, shown};
use super::{check, stage};
use crate::fs::record::{Record, damaged};
use crate::fs::temp_file::rename_to_new;
use crate::wire::review::{ApplyStep, Entry, State, Transaction};
use crate::worker::remove;
use crate::{Error, ErrorCode, Result};

/// Replaces all that is at one path.
pub(super) struct Replacement<'a> {
    /// The entry of that path, and then the selected ones beneath it.
    pub entries: Vec<&'a Entry>,
    pub path: &'a Path,
    pub parent: &'a Path,
    pub name: &'a Path,
    /// The temporary names, in `parent`.
    pub new: PathBuf,
    pub old: PathBuf,
}

impl Replacement<'_> {
    pub fn open_parent(&self) -> Result<File> {
        host::folder(self.parent)?.ok_or_else(|| check::conflict([self.parent]))
    }

    /// Landlock lets no device be renamed. So one that only has to go stays until all else is in place.
    fn is_removed_last(&self) -> bool {
        (&self.entries[0].before, &self.entries[0].after) == (&State::Other, &State::Absent)
    }

    /// Where an entry is while its top is under `name`.
    pub fn moved(&self, entry: &Entry, name: &Path) -> PathBuf {
        let within = Path::new(&entry.path).iter().skip(self.path.iter().count());
        self.parent.iter().chain([name.as_os_str()]).chain(within).collect()
    }
}

/// Returns the folders that have to be unlocked, for [`ApplyStep::Check`].
pub(super) fn run(
    step: ApplyStep,
    record: &Record,
    transaction: &Transaction,
) -> Result<Vec<(OsString, u32)>> {
    let entries = record.index.entries.iter().zip(&transaction.selected);
    let selected = Vec::from_iter(entries.filter_map(|(entry, is_selected)| is_selected.then_some(entry)));
    let replacements = replacements(&selected, transaction.token)?;
    match step {
        ApplyStep::Check => return check::all(&record.index, &selected, &replacements),
        ApplyStep::Stage => {
            transaction.unlocked.iter().try_for_each(|(path, mode)| set_mode(path.as_ref(), mode | 0o700))?;
            stage::all(record, &transaction.selected, &replacements)?;
        }
        ApplyStep::Commit => replacements.iter().try_for_each(commit)?,
        ApplyStep::Revert => replacements.iter().rev().try_for_each(revert)?,
        ApplyStep::Abandon => clean_up(&replacements, transaction, None)?,
        ApplyStep::Finish => clean_up(&replacements, transaction, Some(&selected))?,
    }
    // The journal may say that this step is done only once the disk has it.
    BTreeSet::from_iter(replacements.iter().map(|it| it.parent)).into_iter().try_for_each(sync_folder)?;
    Ok(Vec::new())
}

fn replacements<'a>(selected: &[&'a Entry], token: u64) -> Result<Vec<Replacement<'a>>> {
    let mut all: Vec<Replacement<'a>> = Vec::new();
    for entry in selected.iter().filter(|entry| !entry.keeps_folder()) {
        let path = Path::new(&entry.path);
        match all.last_mut().filter(|last| path.starts_with(last.path)) {
            Some(last) => last.entries.push(entry),
            None => {
                let (parent, name) =
                    path.parent().zip(path.file_name()).ok_or_else(|| damaged("a path is empty"))?;
                let [new, old] =
                    ["new", "old"].map(|it| format!(".stockade-{token:016x}-{}.{it}", all.len()).into());
                all.push(Replacement { entries: vec![entry], path, parent, name: name.as_ref(), new, old });
            }
        }
    }
    Ok(all)
}

fn commit(replacement: &Replacement<'_>) -> Result<()> {
    let Replacement { path, name, new, old, .. } = replacement;
    if replacement.is_removed_last() {
        return check::is_old(replacement, name);
    }
    let (parent, top) = (replacement.open_parent()?, replacement.entries[0]);
    let rename = |from, to| match rename_to_new(&parent, from, &parent, to) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {
            Err(check::conflict([*path]))
        }
        renamed => renamed.map_err(failed("replace", path)),
    };
    if top.before != State::Absent {
        rename(name, old)?;
        // The host may have written to it since the check. Under this name it no longer can, unless it has it open.
        check::is_old(replacement, old)?;
    }
    if top.after == State::Absent { Ok(()) } else { rename(new, name) }
}

/// What the host has put at the path since, or has changed there, stays.
fn revert(replacement: &Replacement<'_>) -> Result<()> {
    let Replacement { path, name, new, old, .. } = replacement;
    let Some(parent) = host::folder(replacement.parent)? else { return Ok(()) };
    let rename = |from, to| match rename_to_new(&parent, from, &parent, to) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => Ok(()),
        renamed => renamed.map_err(failed("restore", path)),
    };
    let was_placed = replacement.entries[0].after != State::Absent && host::status(&parent, new).is_err();
    if was_placed && check::is_new(replacement)? {
        rename(name, new)?;
    }
    rename(old, name)
}

/// `applied` are the entries whose folders get their modes, unless the apply was undone. It does all that it can, and
/// reports the first failure.
fn clean_up(
    replacements: &[Replacement<'_>],
    transaction: &Transaction,
    applied: Option<&[&Entry]>,
) -> Result<()> {
    let mut outcome = Ok(());
    for replacement in replacements {
        let Some(parent) = reachable(replacement.parent)? else { continue };
        if applied.is_some()
            && replacement.is_removed_last()
            && check::is_old(replacement, replacement.name).is_ok()
        {
            outcome = outcome.and(remove::all_in(&parent, replacement.name, shown(replacement.path)));
        }
        for name in
            [&replacement.new, &replacement.old].into_iter().filter(|it| host::status(&parent, it).is_ok())
        {
            let path = replacement.parent.join(name);
            outcome = outcome.and(match applied.is_none() && *name == replacement.old {
                true => Err(kept_aside(replacement.path, &path)),
                false => remove::all_in(&parent, name, shown(&path)),
            });
        }
    }
    let mut modes =
        BTreeMap::from_iter(transaction.unlocked.iter().map(|(path, mode)| (Path::new(path), *mode)));
    modes.extend(applied.into_iter().flatten().filter_map(|entry| match entry.after {
        State::Folder { mode } => Some((entry.path.as_ref(), mode)),
        _ => None,
    }));
    // The deepest come first, since a mode can put them out of reach.
    modes.into_iter().rev().fold(outcome, |outcome, (path, mode)| outcome.and(set_mode(path, mode)))
}

/// It could not be put back, and may hold work of the host's.
fn kept_aside(path: &Path, aside: &Path) -> Error {
    let (path, aside) = (shown(path), shown(aside));
    Error::new(
        ErrorCode::Conflict,
        format!("the host has written {path:?} meanwhile, so what was there before is in {aside:?}"),
    )
    .with_hint("Take what you need from there, and delete it")
}

/// A folder is out of reach if an earlier run of the last step has locked one above it, and so was done with it.
fn reachable(path: &Path) -> Result<Option<File>> {
    match host::folder(path) {
        Err(error) if error.code() == ErrorCode::PermissionDenied => Ok(None),
        found => found,
    }
}

/// The host's own setgid bit stays, if the kernel lets it.
fn set_mode(path: &Path, mode: u32) -> Result<()> {
    let Some(handle) = reachable(path)? else { return Ok(()) };
    let now = fstat(&handle).map_err(failed("inspect", path))?.st_mode;
    if now & 0o1777 == mode {
        return Ok(());
    }
    if now & 0o6000 != 0 {
        // Init sets these bits in a caller's place, and needs its descriptor. No guest is here to hide from.
        let _ = set_dumpable_behavior(DumpableBehavior::Dumpable);
    }
    let with_bits = |folder| Ok(fchmod(folder, Mode::from_raw_mode(mode | now & 0o6000))?);
    (host::resolver(&handle).listing(".".as_ref()).and_then(with_bits))
        .or_else(|_| crate::worker::archive::set_mode(&handle, mode))
        .map_err(failed("change the mode of", path))
}

pub(super) fn sync_folder(path: &Path) -> Result<()> {
    let Some(handle) = reachable(path)? else { return Ok(()) };
    let folder = host::unless_denied(host::resolver(&handle).listing(".".as_ref()));
    folder.and_then(|folder| folder.iter().try_for_each(File::sync_all)).map_err(failed("write", path))
}
