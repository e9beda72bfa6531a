//! Where archives are kept: create, commit, open, list and delete. Nothing else knows about the folder.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, linkat, openat, unlinkat};
use rustix::io::Errno;

use super::Snapshot;
use super::id::{Id, not_found};
use crate::fs::open::{PathResolver, proc_fd_path};
use crate::fs::temp_file::rename_to_new;
use crate::{Error, ErrorCode, Origin, Result};

const ARCHIVE: &str = ".tar.zst";
const PENDING: &str = ".draft-";

#[derive(Debug)]
pub(super) struct Store {
    path: PathBuf,
    folder: File,
}

/// An archive being written, which no listing shows.
pub(super) struct PendingArchive {
    store: Arc<Store>,
    id: Id,
    file: File,
    /// What to remove when this is dropped.
    name: Option<String>,
}

/// A snapshot that is deleted again unless its id reaches the caller.
pub(super) struct Committed(PendingArchive, Snapshot);

impl Store {
    pub fn new(path: &Path) -> Result<Self> {
        let failed =
            |cause| Error::file("keep snapshots in", path.canonicalize().as_deref().unwrap_or(path), cause);
        let path = std::path::absolute(path).map_err(failed)?;
        let store = Self { folder: make_folder(&path).map_err(failed)?, path };
        if store.folder.metadata().map_err(failed)?.mode() & 0o002 != 0 {
            let why = "every user can write to it";
            let message = format!("cannot keep snapshots in {:?}: {why}", store.real_path());
            return Err(
                Error::new(ErrorCode::PermissionDenied, message).with_hint("Name a folder of its own")
            );
        }
        store
            .remove_abandoned()
            .map_err(|cause| Error::file("keep snapshots in", store.real_path(), cause))?;
        Ok(store)
    }

    /// The file has no name where the file system allows that, so that even a crash leaves nothing.
    pub fn create(self: &Arc<Self>) -> Result<PendingArchive> {
        let id = Id::random()?;
        let pending = match self.new_file(".", OFlags::TMPFILE) {
            Ok(file) => Ok(PendingArchive { store: Arc::clone(self), id, file, name: None }),
            Err(Errno::OPNOTSUPP) => self.create_named(id),
            Err(cause) => Err(cause.into()),
        };
        pending.map_err(|cause| self.unwritable(cause))
    }

    pub fn open(&self, id: Id) -> Result<File> {
        self.read(&name_of(id)).map_err(|cause| self.failed("read", id, cause))
    }

    pub fn list(&self) -> Result<Vec<Snapshot>> {
        let names = self.names().map_err(|cause| Error::file("list", self.real_path(), cause))?;
        let mut all = Vec::new();
        for id in names.iter().filter_map(|name| Id::parse(name.strip_suffix(ARCHIVE)?).ok()) {
            let handle = PathResolver::beneath(&self.folder).handle(name_of(id).as_ref(), OFlags::NOFOLLOW);
            match handle.and_then(|handle| describe(id, &handle)) {
                Ok(snapshot) => all.push(snapshot),
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {}
                Err(cause) => return Err(self.failed("inspect", id, cause)),
            }
        }
        Ok(all)
    }

    pub fn delete(&self, id: Id) -> Result<()> {
        self.remove(&name_of(id)).map_err(|cause| self.failed("delete", id, cause))
    }

    pub fn path(&self, id: Id) -> PathBuf {
        self.path.join(name_of(id))
    }

    /// The writer holds a lock on the file, so an unlocked one was left by a crash.
    fn create_named(self: &Arc<Self>, id: Id) -> io::Result<PendingArchive> {
        let name = format!("{PENDING}{id}");
        loop {
            let file = self.new_file(&name, OFlags::CREATE | OFlags::EXCL)?;
            let pending = PendingArchive { store: Arc::clone(self), id, file, name: Some(name.clone()) };
            pending.file.lock()?;
            // Another process may have removed it as abandoned before it was locked.
            if pending.file.metadata()?.nlink() > 0 {
                return Ok(pending);
            }
        }
    }

    fn remove_abandoned(&self) -> io::Result<()> {
        let is_pending = |name: &&String| name.strip_prefix(PENDING).is_some_and(|id| Id::parse(id).is_ok());
        for name in self.names()?.iter().filter(is_pending) {
            if let Ok(file) = self.read(name)
                && file.try_lock_shared().is_ok()
            {
                // A folder that is read-only can still be resumed from.
                let _ = self.remove(name);
            }
        }
        Ok(())
    }

    fn new_file(&self, name: &str, flags: OFlags) -> Result<File, Errno> {
        let flags = flags | OFlags::WRONLY | OFlags::CLOEXEC;
        openat(&self.folder, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
    }

    fn read(&self, name: &str) -> io::Result<File> {
        Ok(PathResolver::beneath(&self.folder).regular(name.as_ref(), OFlags::RDONLY)?.0)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        unlinkat(&self.folder, name, AtFlags::empty())?;
        self.folder.sync_all()
    }

    fn names(&self) -> io::Result<Vec<String>> {
        let entries = Dir::read_from(&self.folder)?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// The folder's name in errors. It may have been opened by a path that means nothing to a reader,
    /// such as one through `/proc/self/fd`.
    fn real_path(&self) -> PathBuf {
        fs::read_link(proc_fd_path(&self.folder)).unwrap_or_else(|_| self.path.clone())
    }

    fn failed(&self, verb: &str, id: Id, cause: io::Error) -> Error {
        match cause.kind() {
            ErrorKind::NotFound => not_found(&id.to_string()),
            _ => Error::file(verb, self.real_path().join(name_of(id)), cause)
                .with_origin(Origin::SnapshotArchive),
        }
    }

    /// A full host disk is no fault of the request.
    fn unwritable(&self, cause: io::Error) -> Error {
        Error::internal(&format!("write a snapshot in {:?}", self.real_path()), cause)
    }
}

impl PendingArchive {
    /// Makes the content durable, then gives it its name, then makes that durable.
    pub fn commit(mut self) -> Result<Committed> {
        let snapshot = self.publish().map_err(|cause| self.store.unwritable(cause))?;
        Ok(Committed(self, snapshot))
    }

    fn publish(&mut self) -> io::Result<Snapshot> {
        // The kernel's own stamp is too coarse to put quick saves in order.
        self.file.set_modified(SystemTime::now())?;
        self.file.sync_all()?;
        let (folder, name) = (&self.store.folder, name_of(self.id));
        match &self.name {
            Some(pending) => rename_to_new(folder, pending.as_ref(), folder, name.as_ref())?,
            None => linkat(CWD, proc_fd_path(&self.file), folder, &name, AtFlags::SYMLINK_FOLLOW)?,
        }
        self.name = Some(name);
        folder.sync_all()?;
        describe(self.id, &self.file)
    }
}

impl Write for PendingArchive {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for PendingArchive {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            // The save has failed already, or nobody waits for it, so there is no caller to tell.
            if let Err(cause) = self.store.remove(name) {
                tracing::warn!(name, error = cause.to_string(), "cannot remove an unfinished snapshot");
            }
        }
    }
}

impl Committed {
    pub fn keep(mut self) -> Snapshot {
        self.0.name = None;
        self.1
    }
}

fn name_of(id: Id) -> String {
    format!("{id}{ARCHIVE}")
}

fn describe(id: Id, file: &File) -> io::Result<Snapshot> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(ErrorKind::InvalidInput.into());
    }
    Ok(Snapshot { id: id.to_string(), size: metadata.len(), created: metadata.modified()? })
}

/// A new folder's own name has to be durable too.
fn make_folder(path: &Path) -> io::Result<File> {
    let missing = path.ancestors().take_while(|folder| fs::metadata(folder).is_err()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    for parent in path.ancestors().skip(1).take(missing) {
        PathResolver::HOST.listing(parent)?.sync_all()?;
    }
    PathResolver::HOST.listing(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_named_draft_is_hidden_until_committed_and_swept_only_when_abandoned() {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::new(folder.path()).unwrap());
        let id = Id::random().unwrap();
        let mut live = store.create_named(id).unwrap();
        live.write_all(b"whole").unwrap();
        drop(store.create_named(Id::random().unwrap()).unwrap());
        fs::write(folder.path().join(format!("{PENDING}{}", Id::random().unwrap())), "half").unwrap();
        assert_eq!((files(folder.path()), store.list().unwrap()), (2, vec![]));

        Store::new(folder.path()).unwrap();
        let snapshot = live.commit().unwrap().keep();
        assert_eq!((files(folder.path()), store.list().unwrap()), (1, vec![snapshot]));
        assert_eq!(fs::read(store.path(id)).unwrap(), b"whole");
    }

    #[test]
    fn a_commit_that_nobody_takes_is_undone() {
        let folder = tempfile::tempdir().unwrap();
        let committed = Arc::new(Store::new(folder.path()).unwrap()).create().unwrap().commit().unwrap();
        assert_eq!(files(folder.path()), 1);
        drop(committed);
        assert_eq!(files(folder.path()), 0);
    }
}
