//! The folders of an archive, which wait for their modes and times until all else is unpacked.
//!
//! Paths are front-coded, so that a folder costs its name and not its depth.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::member::{Kind, Member};

/// A stack.
#[derive(Default)]
pub(super) struct Folders {
    /// The path of the last one.
    path: Vec<u8>,
    entries: Vec<Entry>,
}

struct Entry {
    mode: u32,
    modified: i128,
    /// The path of the one before is this many bytes of its own, and then `rest`.
    shared: usize,
    rest: Box<[u8]>,
}

impl Folders {
    pub fn push(&mut self, Member { path, mode, modified, .. }: &Member) {
        let path = path.as_os_str().as_bytes();
        let shared = self.path.iter().zip(path).take_while(|(a, b)| a == b).count();
        self.entries.push(Entry {
            mode: *mode,
            modified: *modified,
            shared,
            rest: self.path[shared..].into(),
        });
        path.clone_into(&mut self.path);
    }

    pub fn pop(&mut self) -> Option<Member> {
        let Entry { mode, modified, shared, rest } = self.entries.pop()?;
        let path = OsStr::from_bytes(&self.path).into();
        self.path.truncate(shared);
        self.path.extend_from_slice(&rest);
        Some(Member { path, mode, modified, kind: Kind::Folder })
    }
}
