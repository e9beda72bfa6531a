//! The worker's end of `describe`: a path or a tree, with owners' names and links' targets.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{AtFlags, Dir, OFlags, Stat, fstat, readlinkat, statat};
use rustix::io::Errno;

use super::inspect::file_stat;
use super::users::UserDatabase;
use crate::Error;
use crate::fs::open::{PathResolver, proc_fd_path};
use crate::fs::paths;
use crate::fs::stream::TransferError;
use crate::wire::files::{DescribedEntry, FileKind, MAX_DESCRIBED_BYTES, MAX_LISTED, frame_of};

struct Description<'a, W> {
    stream: W,
    top: &'a Path,
    users: UserDatabase,
    /// By uid and gid.
    names: HashMap<(u32, u32), (String, String)>,
    entries: usize,
    bytes: usize,
}

pub(super) fn serve(stream: impl Write, top: &Path, depth: u32) -> Result<(), TransferError> {
    // Without the files, an owner is shown by its number.
    let users = UserDatabase::of_sandbox().unwrap_or_default();
    let mut description = Description { stream, top, users, names: HashMap::new(), entries: 0, bytes: 0 };
    if depth == 0 {
        let failed = |cause| Error::file("inspect", top, cause);
        let handle = PathResolver::GUEST.handle(top, OFlags::NOFOLLOW).map_err(failed)?;
        let stat = fstat(&handle).map_err(|cause| failed(cause.into()))?;
        description.send(&handle, OsStr::new(""), Path::new(""), &stat)?;
    } else {
        let folder = PathResolver::GUEST.listing(top).map_err(|cause| Error::file("list", top, cause))?;
        description.walk(&folder, Path::new(""), depth)?;
    }
    description.stream.write_all(&frame_of(None::<&DescribedEntry>)?)?;
    Ok(description.stream.flush()?)
}

impl<W: Write> Description<'_, W> {
    /// It follows no link, and leaves out what is in a folder that it cannot read.
    fn walk(&mut self, folder: &File, path: &Path, depth: u32) -> Result<(), TransferError> {
        let (top, mut names) = (self.top, Vec::new());
        let failed = |cause: Errno| Error::file("list", top.join(path), cause);
        for entry in Dir::read_from(folder).map_err(failed)? {
            let name = OsStr::from_bytes(entry.map_err(failed)?.file_name().to_bytes()).to_owned();
            if name != "." && name != ".." {
                self.entries += 1;
                self.check_size()?;
                names.push(name);
            }
        }
        names.sort_unstable();
        for name in names {
            let path = path.join(&name);
            paths::check_limits(&path)?;
            let stat = match statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                found => found.map_err(failed)?,
            };
            self.send(folder, &name, &path, &stat)?;
            if depth > 1
                && file_stat(&stat).kind == FileKind::Folder
                && let Ok(inner) = PathResolver::beneath(folder).listing(name.as_ref())
            {
                self.walk(&inner, &path, depth - 1)?;
            }
        }
        Ok(())
    }

    /// With an empty `name`, `folder` is the entry itself.
    fn send(&mut self, folder: &File, name: &OsStr, path: &Path, stat: &Stat) -> Result<(), TransferError> {
        let (users, file_stat) = (&self.users, file_stat(stat));
        let names = self.names.entry((stat.st_uid, stat.st_gid));
        let (owner, group) = names.or_insert_with(|| users.names_of(stat.st_uid, stat.st_gid)).clone();
        let link = (file_stat.kind == FileKind::Link).then(|| {
            let text = || readlinkat(folder, name, Vec::new()).unwrap_or_default().into_bytes();
            let whole = self.top.iter().chain(path).collect::<std::path::PathBuf>();
            resolve(&whole).unwrap_or_else(|_| (OsString::from_vec(text()), None))
        });
        let entry = DescribedEntry { path: path.into(), stat: file_stat, owner, group, link };
        let frame = frame_of(Some(&entry))?;
        self.bytes += frame.len();
        self.check_size()?;
        Ok(self.stream.write_all(&frame)?)
    }

    fn check_size(&self) -> crate::Result<()> {
        if self.entries <= MAX_LISTED && self.bytes <= MAX_DESCRIBED_BYTES {
            return Ok(());
        }
        let why = format!("it is over {MAX_LISTED} entries or {} MiB", MAX_DESCRIBED_BYTES >> 20);
        Err(Error::too_large(format!("cannot list {:?}: {why}", self.top))
            .with_hint("Run a command such as find instead"))
    }
}

/// Where a link leads in the end, and what is there.
fn resolve(link: &Path) -> io::Result<(OsString, Option<FileKind>)> {
    let target = PathResolver::GUEST.handle(link, OFlags::empty())?;
    Ok((std::fs::read_link(proc_fd_path(&target))?.into(), Some(file_stat(&fstat(&target)?).kind)))
}
