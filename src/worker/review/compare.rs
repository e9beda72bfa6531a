//! Comparing the report of a guest's layer with the host's folders, which gives the set of changes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use super::baseline::Baseline;
use super::host::{self, HostFile, failed, shown};
use super::links;
use super::scan::{Found, Report};
use super::writer::{RecordWriter, check_count};
use crate::fs::paths;
use crate::fs::stream::{BUFFER, TransferError};
use crate::wire::files::read_frame_of;
use crate::wire::review::{CompareRequest, Entry, Index, Obstacle, State};

pub(super) fn write_record(
    scanner: &UnixStream,
    record: File,
    request: &CompareRequest,
) -> Result<(), TransferError> {
    let (salt, folders) = (request.salt, request.folders.clone());
    let mut comparison = Comparison {
        request,
        reports: BufReader::with_capacity(BUFFER, scanner),
        writer: RecordWriter::new(record, request.max_bytes)?,
        baseline: Baseline::load()?,
        index: Index { salt, folders, identities: Vec::new(), entries: Vec::new() },
        groups: Vec::new(),
        name_bytes: 0,
    };
    for number in 0..request.folders.len() {
        let path = &PathBuf::from(number.to_string());
        let found = read_frame_of(&mut comparison.reports)?.map(|report: Report| report.found);
        let found = found.filter(|found| matches!(found, Found::Folder { .. })).ok_or_else(malformed)?;
        comparison.compare(path, &HostFile::at(path)?, found, None)?;
    }
    comparison.finish()
}

struct Comparison<'a> {
    request: &'a CompareRequest,
    reports: BufReader<&'a UnixStream>,
    writer: RecordWriter,
    baseline: Baseline,
    index: Index,
    groups: Vec<LinkGroup>,
    name_bytes: usize,
}

/// The names of one file in the sandbox.
struct LinkGroup {
    state: State,
    content: u64,
    /// A name at which the host has the same file already, and its inode.
    unchanged: Option<(OsString, u64)>,
    /// The entries of the other names.
    entries: Vec<usize>,
}

impl Comparison<'_> {
    /// `inherited` is the obstacle of a folder above.
    fn compare(
        &mut self,
        path: &Path,
        old: &HostFile,
        found: Found,
        inherited: Option<Obstacle>,
    ) -> Result<(), TransferError> {
        let count = self.index.entries.len();
        let entry = |after| new_entry(path, old, after, inherited);
        let mut contents = None;
        match found {
            Found::Mount => return Ok(()),
            // The host's own was copied up. No new one is applied.
            Found::Special if old.state == State::Other => {}
            Found::Special | Found::Nothing => self.add_if_changed(entry(State::Absent), old)?,
            Found::Link(target) => self.add_if_changed(entry(State::Link(target)), old)?,
            Found::Fifo { mode } => self.add_if_changed(entry(State::Fifo { mode }), old)?,
            Found::File { mode, size, modified, group } => {
                self.add_file(Entry { modified, ..entry(State::Absent) }, old, (mode, size), group)?;
            }
            Found::Folder { mode, is_merged } => {
                // The upper folder got its mode when it was copied up. The host may have changed its own since.
                let is_hosts_change = self.baseline.is_same_file(path, old)
                    && self.baseline.note(path).is_some_and(|note| note.mode == mode)
                    && !self.baseline.was_offered(path, &old.state);
                if !(old.state.is_folder() && is_hosts_change) {
                    self.add_if_changed(entry(State::Folder { mode }), old)?;
                }
                contents = Some(is_merged);
            }
        }
        self.compare_contents(path, old, contents, inherited.or(self.obstacle_beneath(path, old)))?;
        if let Some(identity) = old.identity().filter(|_| self.index.entries.len() > count) {
            self.index.identities.push((path.into(), identity));
        }
        Ok(())
    }

    /// `reported` says whether the sandbox's folder at `path` is merged, if it has one. The limit on depth bounds the recursion.
    fn compare_contents(
        &mut self,
        path: &Path,
        old: &HostFile,
        reported: Option<bool>,
        obstacle: Option<Obstacle>,
    ) -> Result<(), TransferError> {
        let mut unreported = match old.listing().filter(|_| reported != Some(true)) {
            Some(folder) => host::names(folder).map_err(failed("list", path))?,
            None => BTreeSet::new(),
        };
        while reported.is_some()
            && let Some(Report { name, found }) = read_frame_of(&mut self.reports)?
        {
            unreported.remove(&name);
            self.compare_name(path, old, name, found, obstacle)?;
        }
        unreported
            .into_iter()
            .try_for_each(|name| self.compare_name(path, old, name, Found::Nothing, obstacle))
    }

    fn compare_name(
        &mut self,
        parent_path: &Path,
        parent: &HostFile,
        name: OsString,
        found: Found,
        obstacle: Option<Obstacle>,
    ) -> Result<(), TransferError> {
        if Path::new(&name).file_name() != Some(&name) {
            return Err(malformed().into());
        }
        let path = &parent_path.join(&name);
        paths::check_limits(shown(path))?;
        let old = parent.listing().map(|folder| HostFile::read(folder, name.as_ref(), path)).transpose()?;
        self.compare(path, &old.unwrap_or(HostFile::ABSENT), found, obstacle)
    }

    fn obstacle_beneath(&self, path: &Path, old: &HostFile) -> Option<Obstacle> {
        let is_replaced = self.baseline.note(path).is_some()
            && !self.baseline.is_same_file(path, old)
            && !self.baseline.was_offered(path, &old.state);
        match old.state.is_folder() && old.opened.is_none() {
            true => Some(Obstacle::Unreadable),
            false => is_replaced.then_some(Obstacle::ChangedDuringRun),
        }
    }

    fn add_file(
        &mut self,
        entry: Entry,
        old: &HostFile,
        (mode, size): (u32, u64),
        group: Option<usize>,
    ) -> Result<(), TransferError> {
        let (after, content) = match group.and_then(|group| self.groups.get(group)) {
            Some(group) => (group.state.clone(), group.content),
            None => {
                let content = self.writer.end;
                (State::File { mode, size, digest: self.writer.add_new(&mut self.reports, size)? }, content)
            }
        };
        let entry = Entry { after, content, ..entry };
        match group {
            Some(group) => return self.add_linked(entry, old, group),
            // It was copied up and not changed.
            None if entry.before == entry.after => self.writer.end = content,
            None => self.add(entry, old)?,
        }
        Ok(())
    }

    fn add_linked(&mut self, entry: Entry, old: &HostFile, group: usize) -> Result<(), TransferError> {
        if group == self.groups.len() {
            check_count(group, 0)?;
            let (state, content) = (entry.after.clone(), entry.content);
            self.groups.push(LinkGroup { state, content, unchanged: None, entries: Vec::new() });
        }
        let group = self.groups.get_mut(group).ok_or_else(malformed)?;
        // Two files of the host's that only have the same content are a change, once they are one file.
        if let Some(inode) = old.status.map(|it| it.stx_ino).filter(|_| entry.before == entry.after)
            && group.unchanged.get_or_insert_with(|| (entry.path.clone(), inode)).1 == inode
        {
            return Ok(());
        }
        group.entries.push(self.index.entries.len());
        self.add(entry, old)
    }

    fn add_if_changed(&mut self, entry: Entry, old: &HostFile) -> Result<(), TransferError> {
        if entry.before == entry.after { Ok(()) } else { self.add(entry, old) }
    }

    fn add(&mut self, mut entry: Entry, old: &HostFile) -> Result<(), TransferError> {
        let path = &PathBuf::from(&entry.path);
        if let State::Folder { mode } | State::File { mode, .. } | State::Fifo { mode } = &mut entry.after {
            *mode &= 0o1777;
        }
        // A guest can move a mount away, with the folder that holds it.
        let is_at_mount = |mount: &OsString| {
            path.starts_with(mount) || Path::new(mount).starts_with(path) && !entry.keeps_folder()
        };
        let is_unreadable = old.state.is_folder() && old.opened.is_none() && !entry.keeps_folder();
        entry.obstacle = (entry.obstacle)
            .or(self.request.mounts.iter().any(is_at_mount).then_some(Obstacle::OtherMount))
            .or(is_unreadable.then_some(Obstacle::Unreadable))
            .or((!self.baseline.is_untouched(path, old)).then_some(Obstacle::ChangedDuringRun));
        entry.old_content = self.writer.add_old(old, path, entry.after == State::Absent)?;
        self.name_bytes += entry.path.len() + if let State::Link(to) = &entry.after { to.len() } else { 0 };
        self.index.entries.push(entry);
        Ok(check_count(self.index.entries.len(), self.name_bytes)?)
    }

    fn finish(mut self) -> Result<(), TransferError> {
        let entries = &mut self.index.entries;
        for LinkGroup { unchanged, entries: members, .. } in self.groups {
            let first =
                unchanged.map(|(path, _)| path).or_else(|| Some(entries[*members.first()?].path.clone()));
            self.name_bytes += first.as_ref().map_or(0, |first| first.len() * members.len());
            check_count(0, self.name_bytes)?;
            members.iter().for_each(|member| entries[*member].first_name.clone_from(&first));
        }
        entries.sort_by(|a, b| Path::new(&a.path).cmp(b.path.as_ref()));
        self.index.identities.sort_by(|a, b| Path::new(&a.0).cmp(b.0.as_ref()));
        links::mark_those_that_lead_out(&mut self.index);
        self.writer.finish(&self.index)?;
        Ok(self.baseline.add_offered(&self.index.entries)?)
    }
}

fn new_entry(path: &Path, old: &HostFile, after: State, obstacle: Option<Obstacle>) -> Entry {
    Entry {
        path: path.into(),
        before: old.state.clone(),
        after,
        old_content: None,
        content: 0,
        modified: 0,
        first_name: None,
        leads_out: false,
        obstacle,
    }
}

fn malformed() -> io::Error {
    ErrorKind::InvalidData.into()
}
