//! Finding a folder as a process whose root is the image's would.
//!
//! `RESOLVE_IN_ROOT` would not say where a link led, which whiteouts need, nor make the target of one that
//! dangles. So links are read and followed here, and the kernel is never allowed to follow one.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, readlinkat};
use rustix::io::Errno;

use crate::fs::open::PathResolver;
use crate::fs::paths;
use crate::{Error, Result};

/// The most names that the links of one path may add to it.
const MAX_LINKED_NAMES: usize = 255;

/// A folder in the image.
pub(super) struct Place {
    pub handle: File,
    /// Relative to the root, and through no link.
    pub path: PathBuf,
}

/// A name on the way to a folder, which is not a folder itself.
pub(super) enum Obstacle {
    Missing,
    Link,
    Other,
}

pub(super) fn resolver(folder: &File) -> PathResolver<'_> {
    PathResolver::beneath(folder).on_one_mount()
}

pub(super) fn open_folder(root: &File, path: &Path) -> io::Result<File> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    resolver(root).handle(path, OFlags::DIRECTORY)
}

/// `pass` gets each obstacle with its folder and name, and says whether to go on. To pass one that is not a
/// link, it makes a folder there.
pub(super) fn find_folder(
    root: &File,
    path: &Path,
    mut pass: impl FnMut(Obstacle, &Place, &Path) -> Result<bool>,
) -> Result<Option<Place>> {
    let failed = |cause: io::Error| Error::file("open", Path::new("/").join(path), cause);
    let open = |path: PathBuf| open_folder(root, &path).map(|handle| Place { handle, path });
    if let Ok(place) = open(path.into()) {
        return Ok(Some(place));
    }
    let mut place = open(PathBuf::new()).map_err(failed)?;
    let (mut ahead, mut linked) = (Vec::from_iter(path.iter().rev().map(OsString::from)), 0);
    while let Some(name) = ahead.pop() {
        let name = Path::new(&name);
        match name.as_os_str().as_bytes() {
            b"." => {}
            b"/" => place = open(PathBuf::new()).map_err(failed)?,
            b".." => place = open(place.path.parent().unwrap_or(&place.path).into()).map_err(failed)?,
            _ => {
                let path = place.path.join(name);
                paths::check_limits(&path)?;
                let obstacle = obstacle(&place.handle, name).map_err(failed)?;
                let is_link = matches!(obstacle, Some(Obstacle::Link));
                if !obstacle.map_or(Ok(true), |obstacle| pass(obstacle, &place, name))? {
                    return Ok(None);
                }
                if !is_link {
                    place = Place { handle: open_folder(&place.handle, name).map_err(failed)?, path };
                    continue;
                }
                let target =
                    readlinkat(&place.handle, name, Vec::new()).map_err(|cause| failed(cause.into()))?;
                let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                linked += target.iter().count();
                if linked > MAX_LINKED_NAMES {
                    return Err(failed(Errno::LOOP.into()));
                }
                ahead.extend(target.iter().rev().map(OsString::from));
            }
        }
    }
    Ok(Some(place))
}

/// `None` for a folder.
pub(super) fn obstacle(folder: &File, name: &Path) -> io::Result<Option<Obstacle>> {
    match resolver(folder).handle(name, OFlags::NOFOLLOW).and_then(|found| found.metadata()) {
        Ok(found) if found.is_dir() => Ok(None),
        Ok(found) if found.is_symlink() => Ok(Some(Obstacle::Link)),
        Ok(_) => Ok(Some(Obstacle::Other)),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Some(Obstacle::Missing)),
        Err(cause) => Err(cause),
    }
}
