//! Reading and writing the cgroups beneath one folder.

use std::borrow::Cow;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, Dir, Mode, OFlags, Uid};
use rustix::io::Errno;

pub(super) struct Folder {
    fd: OwnedFd,
    pub path: PathBuf,
    /// A sandbox has no cgroup here, and those of its commands stand in its place.
    pub is_flat: bool,
}

impl Folder {
    /// Opens a cgroup that this process may add cgroups to.
    pub fn open(path: &Path) -> io::Result<Self> {
        let failed = |cause| describe(cause, "make cgroups in", path);
        let fd = rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let fd = fd.map_err(failed)?;
        rustix::fs::accessat(&fd, "cgroup.procs", Access::EXISTS, AtFlags::empty()).map_err(failed)?;
        rustix::fs::accessat(&fd, ".", Access::WRITE_OK, AtFlags::EACCESS).map_err(failed)?;
        Ok(Self { fd, path: path.into(), is_flat: false })
    }

    pub fn make(&self, group: &str) -> io::Result<()> {
        rustix::fs::mkdirat(&self.fd, &*self.name(group), Mode::from_raw_mode(0o755))
            .map_err(|cause| describe(cause, "make", &self.path.join(group)))
    }

    /// Makes a cgroup that may be there already.
    pub fn ensure(&self, group: &str) -> io::Result<()> {
        self.make(group)
            .or_else(|cause| if cause.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) })
    }

    /// Removes `group` and the cgroups beneath it. One that does not exist counts as removed.
    pub fn remove(&self, group: &str) -> io::Result<()> {
        let remove = || rustix::fs::unlinkat(&self.fd, &*self.name(group), AtFlags::REMOVEDIR);
        match remove() {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(_) => {
                self.children(group)?
                    .iter()
                    .try_for_each(|child| self.remove(&format!("{group}/{child}")))?;
                Ok(remove()?)
            }
        }
    }

    pub fn children(&self, group: &str) -> io::Result<Vec<String>> {
        let entries = Dir::new(self.file(group, ".", OFlags::DIRECTORY)?)?.flatten();
        let folders = entries.filter(|entry| entry.file_type().is_dir());
        let names = folders.filter_map(|entry| entry.file_name().to_str().map(String::from).ok());
        Ok(names.filter(|name| name != "." && name != "..").collect())
    }

    pub fn file(&self, group: &str, file: &str, flags: OFlags) -> io::Result<OwnedFd> {
        let name = format!("{}/{file}", self.name(group));
        rustix::fs::openat(&self.fd, &name, flags | OFlags::CLOEXEC, Mode::empty())
            .map_err(|cause| describe(cause, "open", &self.path.join(name)))
    }

    pub fn write(&self, group: &str, file: &str, value: impl Display) -> io::Result<()> {
        let value = value.to_string();
        match rustix::io::write(self.file(group, file, OFlags::WRONLY)?, value.as_bytes()) {
            Ok(_) => Ok(()),
            Err(cause) => {
                Err(describe(cause, &format!("write {value:?} to"), &self.path.join(group).join(file)))
            }
        }
    }

    pub fn read(&self, group: &str, file: &str) -> io::Result<String> {
        let mut text = String::with_capacity(512);
        // `take` skips the size probe that a plain file read begins with.
        File::from(self.file(group, file, OFlags::RDONLY)?).take(u64::MAX).read_to_string(&mut text)?;
        Ok(text)
    }

    pub fn number(&self, group: &str, file: &str) -> io::Result<u64> {
        let mut text = [0; 32];
        let length = rustix::io::read(self.file(group, file, OFlags::RDONLY)?, &mut text)?;
        String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)
    }

    pub fn field(&self, group: &str, file: &str, key: &str) -> io::Result<u64> {
        Ok(field(&self.read(group, file)?, key).ok_or(io::ErrorKind::NotFound)?)
    }

    fn name<'a>(&self, group: &'a str) -> Cow<'a, str> {
        if self.is_flat { group.replace("/command-", ".").into() } else { group.into() }
    }

    /// Lets `owner` start processes in `group`.
    pub fn delegate(&self, group: &str, owner: Option<u32>) -> io::Result<()> {
        let Some(owner) = owner else { return Ok(()) };
        let procs = format!("{group}/cgroup.procs");
        Ok(rustix::fs::chownat(&self.fd, procs, Some(Uid::from_raw(owner)), None, AtFlags::empty())?)
    }
}

/// The number after `key` in "key value" lines.
pub(super) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn describe(cause: Errno, verb: &str, path: &Path) -> io::Error {
    if [Errno::MFILE, Errno::NFILE, Errno::NOMEM].contains(&cause) {
        // A shortage is told by its number, and has nothing to do with the path.
        return cause.into();
    }
    io::Error::new(cause.kind(), format!("cannot {verb} {}: {cause}", path.display()))
}
