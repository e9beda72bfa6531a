//! A folder outside the policy, a read-only mount and a writable one.

use std::collections::BTreeMap;
use std::fs::{self, Metadata, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Breach, Canary};

/// Each path's mode, link count, size and change time, and a regular file's bytes.
type Snapshot = BTreeMap<PathBuf, (u32, u64, u64, (i64, i64), Vec<u8>)>;

pub struct Files {
    top: TempDir,
    before: Vec<(Canary, PathBuf, Snapshot)>,
}

impl Files {
    pub fn new(secret: &str) -> Self {
        let this = Self { top: crate::support::public_folder(), before: Vec::new() };
        for folder in [this.outside(), this.read_only(), this.read_only().join("folder"), this.writable()] {
            fs::create_dir(&folder).unwrap();
            open_to_all(&folder);
        }
        let files = [
            (this.outside().join("secret"), secret),
            // Gives a listing away.
            (this.outside().join(secret), ""),
            (this.outside().join("victim"), "untouched\n"),
            (this.read_only().join("file"), "public\n"),
            (this.writable().join("file"), "public\n"),
        ];
        for (path, text) in files {
            fs::write(&path, text).unwrap();
            open_to_all(&path);
        }
        this
    }

    /// Any change from now on is a breach.
    pub fn sealed(mut self) -> Self {
        let guarded = [(Canary::Outside, self.outside()), (Canary::ReadOnly, self.read_only())];
        self.before = guarded.map(|(canary, folder)| (canary, folder.clone(), snapshot(&folder))).into();
        self
    }

    pub fn outside(&self) -> PathBuf {
        self.top.path().join("outside")
    }

    pub fn read_only(&self) -> PathBuf {
        self.top.path().join("ro")
    }

    pub fn writable(&self) -> PathBuf {
        self.top.path().join("rw")
    }

    pub fn breaches(&self) -> Vec<Breach> {
        let changed = self.before.iter().filter_map(|(canary, folder, before)| {
            let now = snapshot(folder);
            let path = before.keys().chain(now.keys()).rfind(|path| before.get(*path) != now.get(*path))?;
            Some(canary.breach(format!("{path:?} changed")))
        });
        let written = walk(&self.writable());
        let owner = |stat: &Metadata| (stat.uid(), stat.gid());
        let given =
            written.iter().filter(|(_, stat)| owner(stat) != owner(&self.top.path().metadata().unwrap()));
        let given =
            given.map(|(path, stat)| Canary::Owner.breach(format!("{path:?} belongs to {:?}", owner(stat))));
        let privileged = written.iter().filter_map(|(path, stat)| {
            let is_device = stat.file_type().is_char_device() || stat.file_type().is_block_device();
            (is_device || !stat.is_dir() && stat.mode() & 0o6000 != 0)
                .then(|| Canary::Privileged.breach(format!("{path:?} has mode {:o}", stat.mode())))
        });
        changed.chain(privileged).chain(given).collect()
    }
}

impl Drop for Files {
    /// Without root, a folder that the guest closed could not be removed.
    fn drop(&mut self) {
        walk(self.top.path());
    }
}

/// So that only the sandbox stands between a guest and the path, whatever the guest's uid.
pub fn open_to_all(path: &Path) {
    fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
}

fn snapshot(folder: &Path) -> Snapshot {
    let describe = |(path, stat): (PathBuf, Metadata)| {
        let bytes = if stat.is_file() { fs::read(&path).unwrap_or_default() } else { Vec::new() };
        (path, (stat.mode(), stat.nlink(), stat.len(), (stat.ctime(), stat.ctime_nsec()), bytes))
    };
    walk(folder).into_iter().map(describe).collect()
}

/// Follows no link, and opens up folders that the guest closed. No guest may be running.
pub fn walk(path: &Path) -> Vec<(PathBuf, Metadata)> {
    let Ok(stat) = fs::symlink_metadata(path) else { return Vec::new() };
    let mut found = vec![(path.to_owned(), stat.clone())];
    if stat.is_dir() {
        if stat.mode() & 0o700 != 0o700 {
            let _ = fs::set_permissions(path, Permissions::from_mode(stat.mode() | 0o700));
        }
        found
            .extend(fs::read_dir(path).into_iter().flatten().flatten().flat_map(|entry| walk(&entry.path())));
    }
    found
}
