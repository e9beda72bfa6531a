//! Writing every file's new content to a temporary file. Nothing that the guest can see changes here.

use std::collections::BTreeMap;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::merge::{self, SearchBudget};
use super::parse::{Action, Section};
use super::target::{self, PatchTarget};
use crate::fs::open::{PathResolver, check_regular};
use crate::fs::temp_file::{TempFile, is_absent};
use crate::fs::walk::{Mounts, Walk};

use crate::wire::files::{Change, ChangeKind};
use crate::worker::create::failed;
use crate::{Error, Result};

const MAX_FILE: usize = 16 << 20;

/// By absolute path.
pub(super) type Files = BTreeMap<PathBuf, PlannedFile>;

pub(super) struct PlannedFile {
    /// What had the name at first: a file, or a folder that the patch empties.
    pub before: Option<Metadata>,
    pub after: Option<TempFile>,
}

struct PatchPlan {
    workspace: PathBuf,
    files: Files,
    /// The first and the last commit of a series to change each file so far.
    commits: BTreeMap<PathBuf, (usize, usize)>,
    budget: SearchBudget,
}

pub(super) fn prepare(workspace: &Path, sections: &[Section<'_>]) -> Result<(Vec<Change>, Files)> {
    let (mut plan, mut changes) = (
        PatchPlan {
            workspace: workspace.into(),
            files: Files::new(),
            commits: BTreeMap::new(),
            budget: SearchBudget::full(),
        },
        Vec::new(),
    );
    let has_prefixes = target::has_prefixes(sections);
    for section in sections {
        let target = target::settle(section, has_prefixes, |name| plan.exists(&locate(workspace, name)))?;
        changes.push(plan.add(section, &target)?);
    }
    for (path, slot) in &plan.files {
        if slot.before.as_ref().is_some_and(Metadata::is_dir) {
            plan.check_emptied(path)?;
        }
    }
    Ok((changes, plan.files))
}

impl PatchPlan {
    fn exists(&self, path: &Path) -> bool {
        self.files.get(path).map_or_else(|| matches!(inspect(path), Ok(Some(_))), |slot| slot.after.is_some())
    }

    fn add(&mut self, section: &Section<'_>, target: &PatchTarget) -> Result<Change> {
        let (path, source) = (locate(&self.workspace, &target.path), locate(&self.workspace, &target.source));
        let only_adds =
            matches!(&section.hunks[..], [hunk] if hunk.start == Some(0) && hunk.old().count() == 0);
        let action = match target.action {
            Action::Edit if only_adds && !self.exists(&path) => Action::Create,
            action => action,
        };
        let (old, old_mode) = match action {
            Action::Create => (Vec::new(), None),
            _ => self.read(&source, action, section.commit).map(|(content, mode)| (content, Some(mode)))?,
        };
        let in_file = |error: Error| error.within(format_args!("{:?}", target.path));
        self.budget.spend(old.len() / 16).map_err(in_file)?;
        let new = merge::apply(&old, section, &mut self.budget).map_err(in_file)?;
        if matches!(action, Action::Delete | Action::Rename) {
            self.slot(&source)?.after = None;
        }
        if action != Action::Delete {
            self.write(&path, &new, section.mode.or(old_mode), action == Action::Edit)?;
        } else if !new.is_empty() && (section.is_generated || !section.hunks.is_empty()) {
            let why = "it is to be deleted, but has lines that no hunk removes";
            return Err(in_file(Error::request(why).with_hint("Read the file again")));
        }
        for changed in [&path].into_iter().chain((action == Action::Rename).then_some(&source)) {
            self.commits.entry(changed.clone()).or_insert((section.commit, 0)).1 = section.commit;
        }
        let kind = match action {
            Action::Edit => ChangeKind::Modified,
            Action::Create | Action::Copy => ChangeKind::Created,
            Action::Delete => ChangeKind::Deleted,
            Action::Rename => ChangeKind::Renamed,
        };
        let shown = |name: &Path| name.strip_prefix(".").unwrap_or(name).to_owned();
        Ok(Change { path: shown(&target.path), kind, from: (source != path).then(|| shown(&target.source)) })
    }

    fn slot(&mut self, path: &Path) -> Result<&mut PlannedFile> {
        let before = inspect(path).map_err(failed("patch", path))?;
        Ok(self.files.entry(path.into()).or_insert(PlannedFile { before, after: None }))
    }

    /// A file's content and mode, as the sections so far have left them.
    fn read(&mut self, path: &Path, action: Action, commit: usize) -> Result<(Vec<u8>, u32)> {
        let failed = failed("patch", path);
        // In git's patches a copy is always of the file as it was before the commit.
        let (first, last) = self.commits.get(path).copied().unwrap_or((commit, commit));
        if action == Action::Copy && first < commit && last == commit {
            let why = "two commits change it before it is copied";
            return Err(Error::request(format!("{path:?}: {why}")).with_hint("Apply them one at a time"));
        }
        let planned = self
            .files
            .get(path)
            .filter(|slot| action != Action::Copy || slot.before.is_none() || last < commit);
        if let Some(slot) = planned {
            let temp_file = slot.after.as_ref().ok_or_else(|| failed(Errno::NOENT.into()))?;
            return read_whole(&temp_file.file, &temp_file.file.metadata().map_err(&failed)?, path);
        }
        inspect(path).and_then(|found| found.as_ref().map_or(Ok(()), check_regular)).map_err(&failed)?;
        let access = if action == Action::Edit { OFlags::RDWR } else { OFlags::RDONLY };
        let (file, metadata) =
            PathResolver::GUEST.regular(path, access | OFlags::NOFOLLOW).map_err(&failed)?;
        let read = read_whole(&file, &metadata, path)?;
        if action != Action::Copy {
            self.files.insert(path.into(), PlannedFile { before: Some(metadata), after: None });
        }
        Ok(read)
    }

    fn write(&mut self, path: &Path, content: &[u8], mode: Option<u32>, replaces: bool) -> Result<()> {
        let (failed, is_planned) = (failed("write", path), self.files.contains_key(path));
        let slot = self.slot(path)?;
        let is_on_disk = !is_planned && slot.before.as_ref().is_some_and(|found| !found.is_dir());
        if !replaces && (is_on_disk || slot.after.is_some()) {
            return Err(Error::file("create", path, Errno::EXIST));
        }
        // An earlier temporary file for this path frees its disk space first.
        slot.after = None;
        let file = &mut slot.after.insert(TempFile::near(path).map_err(&failed)?).file;
        if let Some(mode) = mode {
            file.set_permissions(Permissions::from_mode(mode)).map_err(&failed)?;
        }
        file.write_all(content).map_err(failed)
    }

    /// A file may take the name of a folder only if the patch takes away all that is in it.
    fn check_emptied(&self, folder: &Path) -> Result<()> {
        for found in Walk::new(PathResolver::GUEST, folder, Mounts::Enter)? {
            let found = found?;
            let is_deleted = self.files.get(&folder.join(&found.path)).is_some_and(|it| it.after.is_none());
            if !is_deleted && !found.metadata.is_dir() {
                return Err(Error::file("create", folder, Errno::ISDIR));
            }
        }
        Ok(())
    }
}

fn locate(workspace: &Path, name: &Path) -> PathBuf {
    workspace.join(name).components().collect()
}

/// What has the name, which may be a link.
pub(super) fn inspect(path: &Path) -> io::Result<Option<Metadata>> {
    match PathResolver::GUEST.handle(path, OFlags::NOFOLLOW) {
        Err(cause) if is_absent(&cause) => Ok(None),
        handle => handle?.metadata().map(Some),
    }
}

fn read_whole(file: &File, metadata: &Metadata, path: &Path) -> Result<(Vec<u8>, u32)> {
    let length =
        usize::try_from(metadata.len()).ok().filter(|length| *length <= MAX_FILE).ok_or_else(|| {
            Error::too_large(format!("cannot patch {path:?}: it is over 16 MiB"))
                .with_hint("Change it with a command")
        })?;
    let mut content = vec![0; length];
    file.read_exact_at(&mut content, 0).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => changed(path),
        _ => Error::file("read", path, cause),
    })?;
    Ok((content, metadata.mode() & 0o777))
}

pub(super) fn changed(path: &Path) -> Error {
    Error::request(format!("{path:?} changed meanwhile, or the patch has two names for it"))
        .with_hint("Try again")
}
