//! Removing files and trees, inside the sandbox. No link is followed and no mount is entered.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, OFlags, unlinkat};
use rustix::io::Errno;

use crate::fs::open::{PathResolver, denied, proc_fd_path};
use crate::fs::paths;
use crate::fs::temp_file::{hidden_name, rename_to_new};
use crate::{Error, Result};

/// A folder deeper than this is moved to the top and emptied there. That bounds the stack and the
/// descriptors, and keeps the time linear although Landlock climbs to the root at every step.
const MAX_LEVELS: usize = 64;

/// Removes a file, a link or an empty folder.
pub(super) fn one(path: &Path) -> Result<()> {
    let (parent, name) = open_parent(path)?;
    unlink(&parent, name).map_err(failed(path))
}

/// Removes all that it can, and reports the first failure.
pub(super) fn all(path: &Path) -> Result<()> {
    let (parent, name) = open_parent(path)?;
    all_in(&parent, name, path)
}

/// As [`all`], for a name in a folder that is open. `path` is what errors call it.
pub(super) fn all_in(parent: &File, name: &Path, path: &Path) -> Result<()> {
    // Trying this first leaves the content alone if the folder itself may not go.
    match unlink(parent, name) {
        Err(cause) if cause.kind() == ErrorKind::DirectoryNotEmpty => {}
        other => return other.map_err(failed(path)),
    }
    let top = unlock(parent, name).map_err(failed(path))?;
    let mut removal = TreeRemoval { top: &top, moved: Vec::new(), failure: None };
    removal.empty(&top, path, 0).map_err(failed(path))?;
    while let Some(moved) = removal.moved.pop() {
        removal.remove(&top, &moved, path, 0);
    }
    removal.failure.map_or_else(|| unlink(parent, name).map_err(failed(path)), Err)
}

struct TreeRemoval<'a> {
    top: &'a File,
    moved: Vec<PathBuf>,
    failure: Option<Error>,
}

impl TreeRemoval<'_> {
    fn empty(&mut self, folder: &File, path: &Path, level: usize) -> io::Result<()> {
        for entry in Dir::new(PathResolver::beneath(folder).listing(Path::new("."))?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                self.remove(folder, Path::new(name), path, level);
            }
        }
        Ok(())
    }

    fn remove(&mut self, parent: &File, name: &Path, parent_path: &Path, level: usize) {
        let path = parent_path.join(name);
        let removed = match unlink(parent, name) {
            Err(cause) if cause.kind() == ErrorKind::DirectoryNotEmpty => {
                self.descend(parent, name, &path, level)
            }
            other => other,
        };
        if let Err(cause) = removed
            && cause.kind() != ErrorKind::NotFound
        {
            self.failure.get_or_insert_with(|| failed(&path)(cause));
        }
    }

    fn descend(&mut self, parent: &File, name: &Path, path: &Path, level: usize) -> io::Result<()> {
        let folder = unlock(parent, name)?;
        if level >= MAX_LEVELS {
            let moved = hidden_name()?;
            match rename_to_new(parent, name, self.top, &moved) {
                // An overlay without redirects cannot move an image's folder, whose depth is limited.
                Err(cause) if cause.kind() == ErrorKind::CrossesDevices && level < paths::MAX_DEPTH => {}
                renamed => return renamed.map(|()| self.moved.push(moved)),
            }
        }
        self.empty(&folder, path, level + 1)?;
        unlink(parent, name)
    }
}

fn open_parent(path: &Path) -> Result<(File, &Path)> {
    let (parent, name) = paths::split(path)?;
    Ok((PathResolver::GUEST.handle(parent, OFlags::DIRECTORY).map_err(failed(path))?, name))
}

fn unlink(parent: &File, name: &Path) -> io::Result<()> {
    let removed = match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => unlinkat(parent, name, AtFlags::REMOVEDIR),
        other => other,
    };
    removed.map_err(|cause| match cause {
        Errno::BUSY => denied("it is a mount"),
        Errno::EXIST => Errno::NOTEMPTY.into(),
        cause => cause.into(),
    })
}

/// A handle on a folder, with the permissions that its owner needs to empty it.
fn unlock(parent: &File, name: &Path) -> io::Result<File> {
    let folder = PathResolver::beneath(parent).on_one_mount().handle(name, OFlags::DIRECTORY)?;
    let mode = folder.metadata()?.mode();
    if mode & 0o700 != 0o700 {
        // By handle, since the name may be a link by now. If this is refused, so is the next step.
        let _ =
            std::fs::set_permissions(proc_fd_path(&folder), Permissions::from_mode(mode & 0o1777 | 0o700));
    }
    Ok(folder)
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::file("remove", path, cause)
}
