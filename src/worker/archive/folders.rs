//! The folders of an archive, which wait for their modes and times until all else is unpacked.
//!
//! Paths are front-coded, so that a folder costs its name and not its depth.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::member::{Member, MemberKind, Owner};

/// A stack.
#[derive(Default)]
pub(in crate::worker) struct Folders {
    /// The path of the last one.
    path: Vec<u8>,
    entries: Vec<Entry>,
    /// Of all that have been pushed.
    name_bytes: usize,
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
        self.name_bytes += self.path.len() - shared;
        self.entries.push(Entry {
            mode: *mode,
            modified: *modified,
            shared,
            rest: self.path[shared..].into(),
        });
        path.clone_into(&mut self.path);
    }

    /// The memory that the paths take.
    pub fn name_bytes(&self) -> usize {
        self.name_bytes
    }

    /// With its path, mode and time.
    pub fn pop(&mut self) -> Option<Member> {
        let Entry { mode, modified, shared, rest } = self.entries.pop()?;
        let path = OsStr::from_bytes(&self.path).into();
        self.path.truncate(shared);
        self.path.extend_from_slice(&rest);
        Some(Member {
            path,
            mode,
            owner: Owner::default(),
            modified,
            is_whiteout: None,
            kind: MemberKind::Folder,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    #[test]
    fn folders_come_back_in_reverse_and_cost_only_their_names() {
        let deep = PathBuf::from("d".repeat(255));
        let paths = Vec::from_iter((0..100).map(|n| deep.join(n.to_string())).chain(["e".into()]));
        let mut folders = Folders::default();
        for (mode, path) in (0..).zip(&paths) {
            folders.push(&Member {
                path: path.clone(),
                mode,
                owner: Owner::default(),
                modified: 0,
                is_whiteout: None,
                kind: MemberKind::Folder,
            });
        }
        assert!(folders.name_bytes() < 500);
        let popped = std::iter::from_fn(|| folders.pop()).map(|member| (member.mode, member.path));
        assert!(popped.eq((0..101).zip(paths).rev()));
    }
}
