//! A temporary file that gets its real name only once it is complete. This avoids writing into an existing
//! file, which may have other hard links.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags, RenameFlags, linkat, renameat, renameat_with, statat, unlinkat};
use rustix::io::Errno;

use super::open::{PathResolver, proc_fd_path};

const HIDDEN_PREFIX: &str = ".stockade-";

pub(crate) struct TempFile {
    pub file: File,
    folder: File,
    name: Option<PathBuf>,
}

impl TempFile {
    /// A temporary file under a hidden name in `folder`.
    pub fn new(folder: &File, executable: bool) -> io::Result<Self> {
        let (folder, name) = (folder.try_clone()?, hidden_name()?);
        let file = PathResolver::beneath(&folder).create(&name, executable)?;
        Ok(Self { file, folder, name: Some(name) })
    }

    /// A temporary file for a path in the sandbox, in its nearest existing parent. Where the file system has
    /// `O_TMPFILE` it has no name, so that even a killed worker leaves nothing.
    pub fn near(path: &Path) -> io::Result<Self> {
        for folder in path.ancestors().skip(1) {
            let folder = match PathResolver::GUEST.handle(folder, OFlags::DIRECTORY) {
                Err(cause) if is_absent(&cause) => continue,
                folder => folder?,
            };
            return match PathResolver::beneath(&folder).create_unnamed() {
                Err(cause) if cause.kind() == ErrorKind::Unsupported => Self::new(&folder, false),
                file => Ok(Self { file: file?, folder, name: None }),
            };
        }
        Err(ErrorKind::NotFound.into())
    }

    /// Gives it the owner and group of the file that it will replace, if this process may, as root inside can.
    pub fn keep_owner(&self, old: &Metadata) {
        let _ = std::os::unix::fs::fchown(&self.file, Some(old.uid()), Some(old.gid()));
    }

    /// Replaces whatever has the name, in one step.
    pub fn publish(&mut self, folder: &File, name: &Path) -> io::Result<()> {
        let hidden = match self.name.clone() {
            Some(hidden) => hidden,
            None => {
                match self.link(folder, name) {
                    Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                    linked => return linked,
                }
                // `linkat` cannot replace a file, so link to a hidden name and rename that. The original
                // folder may be gone by now.
                let hidden = hidden_name()?;
                self.folder = folder.try_clone()?;
                self.link(folder, &hidden)?;
                self.name.insert(hidden).clone()
            }
        };
        renameat(&self.folder, hidden, folder, name)?;
        self.name = None;
        Ok(())
    }

    /// Gives the file a name that nothing else has.
    pub fn link(&self, folder: &File, name: &Path) -> io::Result<()> {
        Ok(match &self.name {
            Some(hidden) => linkat(&self.folder, hidden, folder, name, AtFlags::empty()),
            None => linkat(CWD, proc_fd_path(&self.file), folder, name, AtFlags::SYMLINK_FOLLOW),
        }?)
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            // Either an error is on its way to the caller already, or the file has its real name too.
            let _ = unlinkat(&self.folder, name, AtFlags::empty());
        }
    }
}

/// Calls `getrandom` each time. A generator's state would be inherited across the fork from init, and be the
/// same in every worker.
pub(crate) fn hidden_name() -> io::Result<PathBuf> {
    Ok(format!("{HIDDEN_PREFIX}{:016x}", getrandom::u64().map_err(io::Error::other)?).into())
}

pub(crate) fn is_hidden_name(name: &std::ffi::OsStr) -> bool {
    name.as_encoded_bytes().strip_prefix(HIDDEN_PREFIX.as_bytes()).is_some_and(|rest| rest.len() == 16)
}

/// A rename that replaces nothing.
pub(crate) fn rename_to_new(from_folder: &File, from: &Path, folder: &File, name: &Path) -> io::Result<()> {
    Ok(match renameat_with(from_folder, from, folder, name, RenameFlags::NOREPLACE) {
        // Some file systems, such as NFS, lack the flag.
        Err(Errno::INVAL) => match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => renameat(from_folder, from, folder, name),
            found => found.and(Err(Errno::EXIST)),
        },
        renamed => renamed,
    }?)
}

/// Whether the failure shows that nothing is at the path.
pub(crate) fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
