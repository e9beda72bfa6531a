//! A walk over a tree that follows no link, whatever is renamed meanwhile.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Dir, OFlags, readlinkat};

use super::open::PathResolver;
use super::{MAX_ENTRIES, paths, too_many};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mounts {
    Enter,
    Skip,
}

/// Yields all that is beneath a folder in order of name, each folder before its contents. After an
/// error it goes on with the next entry. It holds a descriptor for each level, and depth is limited.
pub(crate) struct Walk {
    root: PathBuf,
    mounts: Mounts,
    levels: Vec<Level>,
    listed: usize,
}

struct Level {
    folder: Rc<File>,
    path: PathBuf,
    names: std::vec::IntoIter<OsString>,
}

pub(crate) struct WalkEntry {
    /// Relative to the root of the walk.
    pub path: PathBuf,
    pub metadata: Metadata,
    folder: Rc<File>,
    name: PathBuf,
}

impl WalkEntry {
    pub fn open(&self) -> io::Result<(File, Metadata)> {
        PathResolver::beneath(&self.folder).regular(&self.name, OFlags::RDONLY)
    }

    pub fn target(&self) -> io::Result<OsString> {
        Ok(OsStr::from_bytes(readlinkat(&*self.folder, &self.name, Vec::new())?.as_bytes()).into())
    }
}

impl Walk {
    pub fn new(origin: PathResolver<'_>, root: &Path, mounts: Mounts) -> Result<Self> {
        let mut walk = Self { root: root.into(), mounts, levels: Vec::new(), listed: 0 };
        walk.enter(origin.listing(root), Path::new(""))?;
        Ok(walk)
    }

    fn enter(&mut self, folder: io::Result<File>, path: &Path) -> Result<()> {
        let failed = |cause| Error::file("list", self.root.join(path), cause);
        let folder = folder.map_err(failed)?;
        let mut names = Vec::new();
        for entry in Dir::read_from(&folder).map_err(|cause| failed(cause.into()))? {
            let entry = entry.map_err(|cause| failed(cause.into()))?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            self.listed += 1;
            if self.listed > MAX_ENTRIES {
                self.levels.clear();
                return Err(too_many());
            }
            names.push(name.to_owned());
        }
        names.sort_unstable();
        self.levels.push(Level { folder: Rc::new(folder), path: path.into(), names: names.into_iter() });
        Ok(())
    }

    /// `None` for an entry that has gone since it was listed, or is a mount to skip.
    fn visit(&mut self, folder: Rc<File>, name: PathBuf, path: PathBuf) -> Result<Option<WalkEntry>> {
        paths::check_limits(&path)?;
        let origin = match self.mounts {
            Mounts::Enter => PathResolver::beneath(&folder),
            Mounts::Skip => PathResolver::beneath(&folder).on_one_mount(),
        };
        let inspect = |handle: File| Ok((handle.metadata()?, handle));
        let (metadata, handle) = match origin.handle(&name, OFlags::NOFOLLOW).and_then(inspect) {
            Ok(found) => found,
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::CrossesDevices) => {
                return Ok(None);
            }
            Err(cause) => return Err(Error::file("inspect", self.root.join(path), cause)),
        };
        if metadata.is_dir() {
            self.enter(origin.at(&handle).listing(Path::new(".")), &path)?;
        }
        Ok(Some(WalkEntry { path, metadata, folder, name }))
    }
}

impl Iterator for Walk {
    type Item = Result<WalkEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let level = self.levels.last_mut()?;
            let Some(name) = level.names.next() else {
                self.levels.pop();
                continue;
            };
            let (folder, path) = (Rc::clone(&level.folder), level.path.join(&name));
            if let Some(found) = self.visit(folder, name.into(), path).transpose() {
                return Some(found);
            }
        }
    }
}
