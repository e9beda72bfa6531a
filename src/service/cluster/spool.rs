//! The folder for files that are on their way to or from the object store. Nothing in it outlasts the process.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use stockade::Result;

use crate::service::keys;

pub(crate) struct Spool {
    folder: PathBuf,
    _lock: File,
    /// `folder` is a path beneath `/proc/self/fd/`, which this keeps valid.
    _state_folder: Arc<File>,
}

/// A name for a file or a folder, which is removed when this is dropped.
pub(crate) struct SpoolEntry(PathBuf);

impl Spool {
    pub fn open(folder: PathBuf, state_folder: Arc<File>) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let lock = File::open(&folder)?;
        lock.try_lock().map_err(|_| io::Error::other("another node is using it, and each needs its own"))?;
        fs::read_dir(&folder)?.try_for_each(|entry| remove(&entry?.path()))?;
        Ok(Self { folder, _lock: lock, _state_folder: state_folder })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn entry(&self) -> Result<SpoolEntry> {
        Ok(SpoolEntry(self.folder.join(keys::new_id()?)))
    }
}

impl SpoolEntry {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for SpoolEntry {
    fn drop(&mut self) {
        // It may never have been made. What cannot be removed goes at the next start.
        let _ = remove(&self.0);
    }
}

fn remove(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}
