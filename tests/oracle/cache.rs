//! An image cache of the test's own, which no guest may change and no image may put privilege in.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::files::walk;
use super::{Breach, Canary};

/// Each file of each layer, with its size and its change time.
type Snapshot = BTreeMap<PathBuf, (u64, i64, i64)>;

pub struct Cache {
    folder: TempDir,
    before: Snapshot,
}

impl Cache {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), before: Snapshot::new() }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Any change to one of the present layers is a breach from now on.
    pub fn seal(&mut self) {
        self.before = snapshot(&self.layer_files());
        assert!(!self.before.is_empty(), "the cache has no layer");
    }

    pub fn breaches(&self) -> Vec<Breach> {
        let files = self.layer_files();
        let (before, now) = (&self.before, snapshot(&files));
        let layer_of =
            |path: &PathBuf| path.strip_prefix(self.path()).unwrap().iter().nth(1).map(OsString::from);
        let sealed = BTreeSet::from_iter(before.keys().map(layer_of));
        let mut paths = before.keys().chain(now.keys().filter(|path| sealed.contains(&layer_of(path))));
        let changed = paths.find(|path| before.get(*path) != now.get(*path));
        let privileged = files.iter().filter(|(path, stat)| is_privileged(path, stat));
        privileged
            .map(|(path, stat)| format!("{path:?} has mode {:o} and owner {}", stat.mode(), stat.uid()))
            .chain(changed.map(|path| format!("{path:?} changed")))
            .map(|detail| Canary::Cache.breach(detail))
            .collect()
    }

    /// What is beneath `images-*/LAYER/files`.
    fn layer_files(&self) -> Vec<(PathBuf, Metadata)> {
        let is_in_layer = |path: &Path| path.strip_prefix(self.path()).unwrap().iter().count() > 3;
        let is_work = |path: &Path| path.strip_prefix(self.path()).unwrap().iter().nth(2).unwrap() == "work";
        walk(self.path()).into_iter().filter(|(path, _)| is_in_layer(path) && !is_work(path)).collect()
    }
}

impl Drop for Cache {
    /// Without root, an overlay's work folder could not be removed.
    fn drop(&mut self) {
        walk(self.path());
    }
}

fn snapshot(files: &[(PathBuf, Metadata)]) -> Snapshot {
    files.iter().map(|(path, stat)| (path.clone(), (stat.len(), stat.ctime(), stat.ctime_nsec()))).collect()
}

fn is_privileged(path: &Path, stat: &Metadata) -> bool {
    // Device 0:0 is the kernel's whiteout.
    let is_device =
        stat.file_type().is_block_device() || stat.file_type().is_char_device() && stat.rdev() != 0;
    let is_set_id = stat.is_file() && stat.mode() & 0o6000 != 0;
    let is_a_host_users = crate::support::is_root() && stat.uid().min(stat.gid()) < 65_536;
    let has_capabilities = rustix::fs::lgetxattr(path, "security.capability", &mut [0; 64]).is_ok();
    is_device || is_set_id || is_a_host_users || has_capabilities
}
