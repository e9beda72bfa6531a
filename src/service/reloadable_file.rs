//! A config or TLS file that is read as root at start-up, and again without root on SIGHUP.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use stockade::Result;

use super::{config_error, lock};

const MAX_SIZE: u64 = 4 << 20;
const MAX_SECRET: usize = 64 << 10;

pub(super) struct ReloadableFile {
    pub path: PathBuf,
    original: File,
}

/// They stay open, so that a file that only root can open can still be reloaded.
#[derive(Default)]
pub(super) struct ReloadableFiles(Mutex<BTreeMap<PathBuf, ReloadableFile>>);

impl ReloadableFiles {
    pub fn read<T>(&self, path: &Path, read: impl FnOnce(&ReloadableFile) -> Result<T>) -> Result<T> {
        match lock(&self.0).entry(path.into()) {
            Entry::Occupied(file) => read(file.get()),
            Entry::Vacant(place) => read(place.insert(ReloadableFile::open(path)?)),
        }
    }
}

impl ReloadableFile {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| config_error(format!("cannot read {path:?}: {cause}"));
        let path = std::path::absolute(path).map_err(failed)?;
        let original = open(&path).map_err(failed)?;
        Ok(Self { path, original })
    }

    /// If only root can open the file, reads the descriptor from start-up, provided that the path still names
    /// that file.
    pub fn read(&self) -> Result<Vec<u8>> {
        let file = match open(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => match name_of(&self.original) {
                Some(name) if name == self.path => self.original.try_clone(),
                _ => Err(io::Error::other(
                    "the service's user has no permission. Give it read access, or restart the service",
                )),
            },
            opened => opened,
        };
        file.and_then(read).map_err(|cause| config_error(format!("cannot read {:?}: {cause}", self.path)))
    }

    /// A password or a token, without the line ending that an editor adds. No error repeats it.
    pub fn read_secret(&self) -> Result<String> {
        let bytes = self.read()?;
        let secret = str::from_utf8(&bytes).unwrap_or_default().trim_start_matches('\u{feff}');
        match secret.trim_end_matches(['\r', '\n']) {
            secret if (1..=MAX_SECRET).contains(&secret.len()) => Ok(secret.into()),
            _ => Err(config_error(format!("{:?} is empty, is over 64 KiB, or is not UTF-8", self.path))
                .with_hint("Put only the password or the token in it")),
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    // Without `O_NONBLOCK`, opening a FIFO would wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

fn read(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    if file.take(MAX_SIZE + 1).read_to_end(&mut bytes)? as u64 > MAX_SIZE {
        return Err(io::Error::other("it is over the limit of 4 MiB"));
    }
    Ok(bytes)
}

/// The kernel's name for an open file changes when the file is renamed or replaced.
fn name_of(file: &File) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}
