//! A host path that a policy shows to the guest.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};

use super::Location;
use crate::wire::Access;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Mount {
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
    pub fn located(mut self, location: &dyn Location) -> Self {
        if !self.source.as_os_str().is_empty() {
            self.source = location.absolute(&self.source).components().collect();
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
}
