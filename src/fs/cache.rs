//! A folder of entries that processes share, each made once and kept while it is in use.
//!
//! An entry is the folder `NAME`, which is written under another name and renamed. Beside it is `NAME.lock`, whose
//! time is that of the last use. Users hold that file's shared lock, and whoever makes or removes the entry holds it
//! alone. No guest sees that file.
//!
//! A policy may have let a guest write here all the same, so no file is opened through a link.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::OFlags;

use super::open::PathResolver;

#[derive(Debug)]
pub(crate) struct CacheFolder {
    /// As the launcher finds it. It follows no link there.
    pub real: PathBuf,
    /// The folder above. A process that has given up root may have no other way to it.
    above: File,
    name: String,
    /// The permission bits that it must not have.
    forbidden: u32,
    /// Empty, or a folder with a slash in which the entries are, apart from their locks.
    pub entries: &'static str,
}

/// An entry's lock, held.
#[derive(Debug)]
pub(crate) struct Lease(pub File);

pub(crate) enum Claim {
    Ready(Lease),
    /// It is missing, and the holder is the one to make it.
    Missing(Lease),
    /// Someone else is making or removing it.
    Busy,
}

impl CacheFolder {
    /// Touches nothing inside `above`, which may be a less privileged user's.
    pub fn open(above: &Path, name: &str, forbidden: u32) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(above)?;
        let above = above.canonicalize()?;
        Ok(Self {
            above: File::open(&above)?,
            real: above.join(name),
            name: name.into(),
            forbidden,
            entries: "",
        })
    }

    /// Makes the folder if need be, and checks that it is this user's alone.
    pub fn check(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.path(""))?;
        let folder = fs::symlink_metadata(self.path("").components().as_path())?;
        if !folder.is_dir()
            || folder.uid() != rustix::process::geteuid().as_raw()
            || folder.mode() & self.forbidden != 0
        {
            return Err(io::Error::other(if self.forbidden & 0o011 == 0 {
                "it is a link, or another user owns it or can write to it"
            } else {
                "it is a link, or another user owns it or can enter it"
            }));
        }
        Ok(())
    }

    pub fn claim(&self, name: &str) -> io::Result<Claim> {
        self.check()?;
        let is_there = || self.entry(name).is_dir();
        let was_there = is_there();
        Ok(match self.lock(name, if was_there { File::try_lock_shared } else { File::try_lock })? {
            Some(lease) if was_there && is_there() => {
                lease.0.set_modified(SystemTime::now())?;
                Claim::Ready(lease)
            }
            Some(lease) if !was_there && !is_there() => Claim::Missing(lease),
            _ => Claim::Busy,
        })
    }

    /// The names of the folder's files that start with `TENANT.`.
    pub fn names(&self, tenant: &str) -> io::Result<Vec<String>> {
        let names =
            fs::read_dir(self.path(""))?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        names
            .filter(|name| name.as_ref().map_or(true, |name: &String| name.split('.').next() == Some(tenant)))
            .collect()
    }

    pub fn lock(&self, name: &str, how: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<Lease>> {
        let (file, _) = self.open_file(&format!("{name}.lock"), OFlags::RDWR | OFlags::CREATE)?;
        match how(&file) {
            // A file that was removed meanwhile guards nothing.
            Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(Lease(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }

    pub fn open_file(&self, name: &str, flags: OFlags) -> io::Result<(File, fs::Metadata)> {
        PathResolver::beneath(&self.above).regular(format!("{}/{name}", self.name).as_ref(), flags)
    }

    pub fn open_folder(&self, name: &str) -> io::Result<File> {
        PathResolver::beneath(&self.above).listing(format!("{}/{name}", self.name).as_ref())
    }

    pub fn entry(&self, name: &str) -> PathBuf {
        self.path(&format!("{}{name}", self.entries))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{}/{name}", self.above.as_raw_fd(), self.name).into()
    }
}

/// `stockade` in `$XDG_CACHE_HOME` or `~/.cache`.
pub(crate) fn default_location() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(folder.join("stockade")).filter(|folder| folder.is_absolute())
}

impl Drop for Lease {
    /// Closing would not be enough, since a fork of the caller may hold a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

pub(crate) fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}
