//! Reading the TOML files that users write, and the host paths that a policy names.

use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::policy::{self, Location, Mount, text};
use crate::toml_errors::locate;
use crate::wire::Access;
use crate::{Error, Policy, Result};

/// The most files that `extends` may lead through.
const MAX_DEPTH: usize = 8;

/// The folder of a file that is being read.
pub(crate) struct Folder<'a> {
    path: &'a Path,
    /// How many files extend that one.
    depth: usize,
}

impl<'a> Folder<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self { path, depth: 0 }
    }

    fn current() -> Self {
        Self::new(Path::new(""))
    }
}

impl Location for Folder<'_> {
    fn absolute(&self, path: &Path) -> PathBuf {
        let path = locate(self.path, path);
        std::path::absolute(&path).unwrap_or(path)
    }

    fn load(&self, file: &Path) -> Result<Policy> {
        if self.depth >= MAX_DEPTH {
            return Err(Error::policy(format!(
                "extends goes more than {MAX_DEPTH} files deep: is there a loop?"
            )));
        }
        load(&locate(self.path, file), self.depth + 1)
    }
}

impl Policy {
    /// Reads a TOML file of at most 256 KiB. Relative paths in it start from its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        load(path.as_ref(), 0)
    }

    /// Shows a host path read-only: `PATH` at the same path, or `PATH:AT` at an absolute one.
    #[must_use]
    pub fn read(self, spec: impl AsRef<OsStr>) -> Self {
        self.mount(Mount::parse(spec.as_ref(), Access::Read))
    }

    /// Like [`read`](Self::read), and the guest can change what is there.
    #[must_use]
    pub fn write(self, spec: impl AsRef<OsStr>) -> Self {
        self.mount(Mount::parse(spec.as_ref(), Access::Write))
    }

    /// Like [`write`](Self::write) for a folder, but the writes are held back until they are
    /// [applied](crate::ChangeStore::apply). They count against the `disk` limit.
    #[must_use]
    pub fn review(self, spec: impl AsRef<OsStr>) -> Self {
        self.mount(Mount::parse(spec.as_ref(), Access::Review))
    }

    /// Shows the host's `path` read-only at the absolute path `at`.
    #[must_use]
    pub fn read_at(self, path: impl AsRef<Path>, at: impl AsRef<Path>) -> Self {
        self.mount(Mount { source: path.as_ref().into(), at: Some(at.as_ref().into()), access: Access::Read })
    }

    /// Like [`read_at`](Self::read_at), and the guest can change what is there.
    #[must_use]
    pub fn write_at(self, path: impl AsRef<Path>, at: impl AsRef<Path>) -> Self {
        self.mount(Mount {
            source: path.as_ref().into(),
            at: Some(at.as_ref().into()),
            access: Access::Write,
        })
    }

    /// Makes an OCI image the root, beneath a private writable layer: a registry's reference, a built tag, `oci:DIR` or
    /// `docker-archive:FILE`. It is pulled if it is not in the [cache](crate::Images).
    #[must_use]
    pub fn image(self, name: impl Into<String>) -> Self {
        self.with_image(name.into(), &Folder::current())
    }

    /// Reads text that may extend no file.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn parse_alone(text: &str) -> Result<Self> {
        policy::parse(text, &Folder { path: Path::new("/"), depth: MAX_DEPTH })
    }

    fn mount(self, mount: Mount) -> Self {
        self.with_mount(mount.located(&Folder::current()))
    }
}

impl FromStr for Policy {
    type Err = Error;

    /// Reads TOML text. Relative paths in it start from the current directory.
    fn from_str(text: &str) -> Result<Self> {
        policy::parse(text, &Folder::current())
    }
}

fn load(file: &Path, depth: usize) -> Result<Policy> {
    let folder = Folder { path: file.parent().unwrap_or(Path::new("")), depth };
    policy::parse(&read_text(file)?, &folder).map_err(|error| error.within(format_args!("{file:?}")))
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(text::MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::policy(Error::file("read", path, cause).to_string()))?;
    text::decode(bytes).map_err(|error| error.within(format_args!("{path:?}")))
}
