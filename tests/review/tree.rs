//! Describes a host folder, in order to compare it with another or with itself later.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub type Tree = BTreeMap<PathBuf, String>;

/// Each path's type, mode and content. It unlocks what it could not read otherwise.
pub fn contents(root: &Path) -> Tree {
    describe(root, |_, _| String::new())
}

/// The same, with the first name of each file that has several. `edits.py` says why some are left out.
pub fn with_hard_links(root: &Path) -> Tree {
    let mut first_names = HashMap::new();
    describe(root, |path, found| match found.is_file() {
        true if fs::read(root.join(path)).unwrap().starts_with(b"linked on the host") => String::new(),
        true => format!("{:?}", first_names.entry(found.ino()).or_insert_with(|| path.to_owned())),
        false => String::new(),
    })
}

/// The same, with all that a write, a rename or a change of mode would leave a trace in.
pub fn exact(root: &Path) -> Tree {
    describe(root, |_, it| format!("{:?}", (it.ino(), it.uid(), it.mtime(), it.ctime(), it.ctime_nsec())))
}

fn describe(root: &Path, mut more: impl FnMut(&Path, &Metadata) -> String) -> Tree {
    let (mut tree, mut ahead) = (Tree::new(), vec![PathBuf::new()]);
    while let Some(path) = ahead.pop() {
        let full = root.join(&path);
        let found = full.symlink_metadata().unwrap();
        let needed = if found.is_dir() { 0o500 } else { 0o400 };
        if found.mode() & needed != needed {
            fs::set_permissions(&full, Permissions::from_mode(found.mode() | 0o700)).unwrap();
        }
        let content = match found.file_type() {
            kind if kind.is_file() && found.len() < 1 << 30 => {
                let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(fs::read(&full).unwrap());
                format!("{} bytes {hash:x}", found.len())
            }
            kind if kind.is_symlink() => format!("{:?}", fs::read_link(&full).unwrap()),
            kind if kind.is_dir() => {
                let mut names =
                    Vec::from_iter(fs::read_dir(&full).unwrap().map(|it| it.unwrap().file_name()));
                names.sort();
                ahead.extend(names.iter().map(|name| path.join(name)));
                String::new()
            }
            _ => String::new(),
        };
        let description = format!("{:o} {content} {}", found.mode(), more(&path, &found));
        tree.insert(path, description);
    }
    tree
}

/// Each path at which the two differ, with what each has there.
pub fn differences<'a>(a: &'a Tree, b: &'a Tree) -> BTreeMap<&'a Path, [Option<&'a String>; 2]> {
    let sides = a.keys().chain(b.keys()).map(|path| (path.as_path(), [a.get(path), b.get(path)]));
    sides.filter(|(_, [a, b])| a != b).collect()
}
