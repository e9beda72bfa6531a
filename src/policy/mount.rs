//! A host path that a policy shows to the guest, and the checks on it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::wire::{Access, Node, NodeKind};
use crate::{Error, Result};

/// The most links followed in one path, as in the kernel.
const MAX_LINKS: usize = 40;
/// Mounted read-only, their files keep their real owners, so the guest reads no more there than any user can.
const SYSTEM: [&str; 11] =
    ["/bin", "/boot", "/dev", "/etc", "/lib", "/lib32", "/lib64", "/run", "/sbin", "/sys", "/usr"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Mount {
    pub source: PathBuf,
    /// Without one, the path is the same inside.
    pub at: Option<PathBuf>,
    pub access: Access,
}

impl Mount {
    /// Reads `PATH[:AT]`. `AT` is absolute, so any other colon is part of a name.
    pub fn parse(spec: &OsStr, access: Access) -> Self {
        let bytes = spec.as_bytes();
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        match bytes.windows(2).rposition(|pair| pair == b":/") {
            Some(colon) => {
                Self { source: path(&bytes[..colon]), at: Some(path(&bytes[colon + 1..])), access }
            }
            None => Self { source: path(bytes), at: None, access },
        }
    }

    /// Makes the source absolute now, so that a later change of directory does not move it.
    pub fn starting_from(mut self, folder: &Path) -> Self {
        if !self.source.as_os_str().is_empty() {
            let source = crate::toml_errors::locate(folder, &self.source);
            self.source = std::path::absolute(&source).unwrap_or(source).components().collect();
        }
        self
    }

    pub fn spec(&self) -> String {
        match &self.at {
            Some(at) => format!("{}:{}", self.source.display(), at.display()),
            None => self.source.display().to_string(),
        }
    }

    /// Where it is in the sandbox, with no `.` or `..` left.
    pub fn place(&self) -> PathBuf {
        let mut place = PathBuf::new();
        for part in self.at.as_ref().unwrap_or(&self.source).components() {
            if part == Component::ParentDir { _ = place.pop() } else { place.push(part) }
        }
        place
    }

    /// `writable` holds the real paths of the policy's writable folders.
    pub fn node(&self, writable: &[PathBuf]) -> Result<Node> {
        let refuse = |why: &str| Err(Error::policy(format!("cannot mount {:?}: {why}", self.spec())));
        let at = self.place();
        if !self.source.is_absolute() || !at.is_absolute() {
            return refuse("write it as PATH, or as PATH:AT with an absolute AT");
        }
        let source = match resolve(&self.source, writable) {
            Ok(source) => source,
            Err(why) => return refuse(&why),
        };
        if at == Path::new("/") || at == Path::new("/dev") || at.starts_with("/proc") {
            return refuse("the sandbox has its own /, /dev and /proc. Give another place, as PATH:AT");
        }
        if at.as_os_str().len() > 4000
            || at.components().count() > 64
            || at.as_os_str().as_bytes().contains(&0)
        {
            return refuse("a place has at most 4000 bytes and 64 parts, and no NUL");
        }
        if source == Path::new("/") || source.starts_with("/proc") {
            return refuse("that would show the host's processes. Name the folders that the guest needs");
        }
        let is_shared_memory = source.starts_with("/dev/shm");
        if self.access == Access::Write
            && !is_shared_memory
            && (source.starts_with("/sys") || source.starts_with("/dev"))
        {
            return refuse("the kernel's own files are never writable");
        }
        let is_whole = SYSTEM.iter().chain(&["/var"]).any(|folder| source == Path::new(folder));
        if self.access == Access::Write && is_whole {
            return refuse("the guest would write a whole system folder as root. Name a folder beneath it");
        }
        let is_system = is_whole || SYSTEM.iter().any(|folder| source.starts_with(folder));
        // Unmapped, a guest's files would be left to the next sandbox that has its uid.
        let idmap = self.access == Access::Write || !is_system || is_shared_memory;
        Ok(Node { at: at.into(), kind: NodeKind::Bind { source: source.into(), access: self.access, idmap } })
    }
}

/// The real path, by way of no link that an earlier guest could have planted.
pub(crate) fn resolve(path: &Path, writable: &[PathBuf]) -> Result<PathBuf, String> {
    let (mut real, mut rest, mut links) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(real) };
        let mut after = parts.as_path().to_owned();
        if part == Component::ParentDir {
            _ = real.pop()
        } else {
            real.push(part)
        }
        match std::fs::read_link(&real) {
            Ok(_) if writable.iter().any(|folder| real.starts_with(folder)) => {
                return Err(format!(
                    "{real:?} is a link in a folder that guests can write. Name its target instead"
                ));
            }
            Ok(_) if links == MAX_LINKS => return Err("its links form a loop".into()),
            Ok(target) => {
                links += 1;
                real.pop();
                after = target.join(after);
            }
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {}
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
                return Err(format!("{real:?} does not exist. Create it, or correct the path"));
            }
            Err(cause) => return Err(cause.to_string()),
        }
        rest = after;
    }
}
