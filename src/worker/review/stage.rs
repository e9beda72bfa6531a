//! Building what is new under temporary names, beside the paths that it is for.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    Advice, AtFlags, FileType, Mode, OFlags, fadvise, fchmod, linkat, mkdirat, mknodat, openat, symlinkat,
};

use super::apply::{Replacement, sync_folder};
use super::check::conflict;
use super::host::{self, HostFile, failed};
use crate::Result;
use crate::fs::record::Record;
use crate::wire::review::{Entry, Index, State};
use crate::worker::archive::set_time;

/// How many files are being written out at once. Waiting for each in turn would cost a journal commit apiece.
const MAX_UNSYNCED: usize = 256;

pub(super) fn all(record: &Record, selected: &[bool], replacements: &[Replacement<'_>]) -> Result<()> {
    rustix::process::umask(Mode::empty());
    let entries = || replacements.iter().flat_map(|it| it.entries.iter().map(move |entry| (it, *entry)));
    let mut stage = Stage { record, linkable: linkable(&record.index, selected), unsynced: Vec::new() };
    for (replacement, entry) in entries().filter(|(_, entry)| entry.after != State::Absent) {
        stage.add(entry, &replacement.moved(entry, &replacement.new))?;
    }
    stage.sync()?;
    let mut folders = entries().filter(|(_, entry)| entry.after.is_folder());
    folders.try_for_each(|(replacement, entry)| sync_folder(&replacement.moved(entry, &replacement.new)))
}

/// For each `first_name`, a path at which the host has that file already: one that was not changed, or that an earlier
/// transaction applied.
fn linkable<'a>(index: &'a Index, selected: &[bool]) -> HashMap<&'a OsStr, PathBuf> {
    let mut found = HashMap::new();
    for (entry, is_selected) in index.entries.iter().zip(selected) {
        let Some(first) = entry.first_name.as_deref().filter(|first| !found.contains_key(first)) else {
            continue;
        };
        let unchanged = index.find(first.as_ref()).is_none().then_some(first);
        let applied = (!is_selected && entry.before != entry.after).then_some(entry.path.as_os_str());
        if let Some(path) = unchanged.or(applied).map(Path::new)
            && HostFile::at(path).is_ok_and(|file| is_as_applied(&file, entry))
        {
            found.insert(first, path.into());
        }
    }
    found
}

/// A file that cannot be read is known by the time that it was given.
fn is_as_applied(file: &HostFile, entry: &Entry) -> bool {
    let modified = file
        .status
        .map(|it| i128::from(it.stx_mtime.tv_sec) * 1_000_000_000 + i128::from(it.stx_mtime.tv_nsec));
    match (&file.state, &entry.after) {
        (State::File { mode, size, .. }, State::File { mode: given, size: length, .. })
            if file.opened.is_none() =>
        {
            (mode, size, modified) == (given, length, Some(entry.modified))
        }
        (found, wanted) => found == wanted,
    }
}

struct Stage<'a> {
    record: &'a Record,
    /// Where the file of each `first_name` is, on the host or staged.
    linkable: HashMap<&'a OsStr, PathBuf>,
    unsynced: Vec<(File, &'a Path)>,
}

impl<'a> Stage<'a> {
    fn add(&mut self, entry: &'a Entry, at: &Path) -> Result<()> {
        let path = Path::new(&entry.path);
        let (parent, name) = open_parent(at)?.ok_or_else(|| conflict([path]))?;
        let made = match &entry.after {
            State::File { .. } if self.link(entry, &parent, name)? => Ok(()),
            State::File { mode, size, .. } => {
                self.linkable.extend(entry.first_name.as_deref().map(|first| (first, at.into())));
                return self.write(entry, (*mode, *size), &parent, name);
            }
            State::Folder { mode } => mkdirat(&parent, name, Mode::from_raw_mode(mode | 0o700)),
            State::Link(target) => symlinkat(target, &parent, name),
            State::Fifo { mode } => mknodat(&parent, name, FileType::Fifo, Mode::from_raw_mode(*mode), 0),
            State::Absent | State::Other => Ok(()),
        };
        made.map_err(failed("create", path))
    }

    /// Makes it a hard link, if another of its names is staged or on the host. Where that fails, a copy will do.
    fn link(&self, entry: &Entry, parent: &File, name: &Path) -> Result<bool> {
        let other = entry.first_name.as_deref().and_then(|first| self.linkable.get(first));
        let Some(other) = other else { return Ok(false) };
        let link = |(folder, other)| linkat(folder, other, parent, name, AtFlags::empty()).is_ok();
        Ok(open_parent(other)?.is_some_and(link))
    }

    fn write(
        &mut self,
        entry: &'a Entry,
        (mode, size): (u32, u64),
        parent: &File,
        name: &Path,
    ) -> Result<()> {
        let path = Path::new(&entry.path);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(openat(parent, name, flags, Mode::RUSR).map_err(failed("create", path))?);
        self.record.content(entry.content, &entry.after, |offset, bytes| {
            Ok(file.write_all_at(bytes, offset).map_err(failed("write", path))?)
        })?;
        let finish = || -> io::Result<()> {
            file.set_len(size)?;
            fchmod(&file, Mode::from_raw_mode(mode))?;
            set_time(parent, name, entry.modified)
        };
        finish().map_err(failed("write", path))?;
        // This starts the writeback and does not wait for it.
        let _ = fadvise(&file, 0, None, Advice::DontNeed);
        self.unsynced.push((file, path));
        if self.unsynced.len() < MAX_UNSYNCED { Ok(()) } else { self.sync() }
    }

    fn sync(&mut self) -> Result<()> {
        self.unsynced.drain(..).try_for_each(|(file, path)| file.sync_all().map_err(failed("write", path)))
    }
}

fn open_parent(path: &Path) -> Result<Option<(File, &Path)>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
    Ok(host::folder(parent)?.map(|parent| (parent, name.as_ref())))
}
