//! Installed sets on the host, shared safely between processes.
//!
//! A set is the entry `packages-1/TENANT.KEY`, which is written as `TENANT.KEY.draft`. Its lock file holds its size.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::fs::cache::{CacheFolder, unless_absent};
pub(crate) use crate::fs::cache::{Claim, Lease};
use crate::fs::open::{PathResolver, proc_fd_path};

/// The number is the format's version. Another version has another folder.
const FOLDER: &str = "packages-1";
const BLOCK: u64 = 4096;

#[derive(Debug)]
pub(crate) struct Cache(pub CacheFolder);

impl std::ops::Deref for Cache {
    type Target = CacheFolder;

    fn deref(&self) -> &CacheFolder {
        &self.0
    }
}

impl Cache {
    pub fn open(folder: &Path) -> io::Result<Self> {
        CacheFolder::open(folder, FOLDER, 0o022).map(Self)
    }

    /// An empty folder for a missing set's files.
    pub fn draft(&self, name: &str) -> io::Result<File> {
        fs::create_dir(self.clear_draft(name)?)?;
        self.open_draft(name)
    }

    /// Puts the draft in place, and shares the lease. `files` are the regular files that were written to it.
    pub fn publish(&self, name: &str, lease: &Lease, files: &[PathBuf]) -> io::Result<()> {
        let draft = self.open_draft(name)?;
        let paths: BTreeSet<_> =
            files.iter().flat_map(|file| file.ancestors()).chain([Path::new("")]).collect();
        let mut size = 0;
        for path in paths {
            let file = PathResolver::beneath(&draft).handle(&Path::new(".").join(path), OFlags::empty())?;
            // Whatever the umask, a guest with any uid must read it. The folder above keeps host users out.
            let found = file.metadata()?;
            let mode = if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
            fs::set_permissions(proc_fd_path(&file), Permissions::from_mode(mode))?;
            size += found.len().max(1).next_multiple_of(BLOCK);
        }
        lease.0.write_all_at(format!("{size:020}\n").as_bytes(), 0)?;
        rustix::fs::syncfs(&lease.0)?;
        fs::rename(self.path(&format!("{name}.draft")), self.entry(name))?;
        lease.0.lock_shared()
    }

    /// Removes what failed installs left, and the tenant's least recently used sets until the rest fit
    /// in `limit`. A set that is in use stays.
    pub fn evict(&self, tenant: &str, limit: u64) -> io::Result<()> {
        let mut sets = Vec::new();
        for file in self.names(tenant)? {
            let Some(name) = file.strip_suffix(".lock") else { continue };
            let Ok((lock, found)) = self.open_file(&file, OFlags::RDONLY) else { continue };
            let size = io::read_to_string(lock.take(BLOCK)).ok().and_then(|text| text.trim().parse().ok());
            sets.push((found.modified()?, name.to_owned(), size.unwrap_or(0)));
        }
        sets.sort();
        let mut total = sets.iter().fold(0, |total: u64, (.., size)| total.saturating_add(*size));
        for (_, name, size) in sets {
            let is_spare = || total > limit || !self.entry(&name).exists();
            if is_spare()
                && let Some(_lease) = self.lock(&name, File::try_lock)?
                && is_spare()
            {
                // Renamed first, so that a crash leaves no set with files missing.
                unless_absent(fs::rename(self.entry(&name), self.clear_draft(&name)?))?;
                self.clear_draft(&name)?;
                fs::remove_file(self.path(&format!("{name}.lock")))?;
                total = total.saturating_sub(size);
            }
        }
        Ok(())
    }

    fn open_draft(&self, name: &str) -> io::Result<File> {
        self.open_folder(&format!("{name}.draft"))
    }

    fn clear_draft(&self, name: &str) -> io::Result<PathBuf> {
        let draft = self.path(&format!("{name}.draft"));
        unless_absent(fs::remove_dir_all(&draft)).map(|()| draft)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::DirBuilder;
    use std::os::unix::fs::DirBuilderExt;
    use std::time::SystemTime;

    use super::*;

    fn make(cache: &Cache, name: &str) -> Lease {
        let Claim::Missing(lease) = cache.claim(name).unwrap() else { panic!("{name} is not missing") };
        cache.draft(name).unwrap();
        assert!(matches!(cache.claim(name).unwrap(), Claim::Busy));
        cache.publish(name, &lease, &[]).unwrap();
        lease
    }

    fn names(cache: &Cache) -> String {
        let names =
            fs::read_dir(&cache.real).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        Vec::from_iter(BTreeSet::from_iter(names)).join(" ")
    }

    #[test]
    fn eviction_takes_the_oldest_and_spares_sets_in_use_and_other_tenants() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path()).unwrap();
        let held = make(&cache, "a.held");
        held.0.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        for name in ["ab.other", "a.old", "a.used"] {
            make(&cache, name).0.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        assert!(matches!(cache.claim("a.used").unwrap(), Claim::Ready(_)));
        drop((cache.claim("a.failed").unwrap(), cache.draft("a.failed").unwrap()));
        cache.evict("a", 2 * BLOCK).unwrap();
        assert_eq!(names(&cache), "a.held a.held.lock a.used a.used.lock ab.other ab.other.lock");
        drop(held);
        cache.evict("a", 0).unwrap();
        assert_eq!(names(&cache), "ab.other ab.other.lock");
    }

    #[test]
    fn no_link_in_the_cache_is_followed_and_no_fifo_waited_on() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, canary) = (Cache::open(folder.path()).unwrap(), folder.path().join("canary"));
        fs::write(&canary, "whole").and(fs::set_permissions(&canary, Permissions::from_mode(0o600))).unwrap();
        let Claim::Missing(lease) = cache.claim("a.swapped").unwrap() else { panic!("it is not missing") };
        cache.draft("a.swapped").unwrap();
        for link in ["a.linked.lock", "a.swapped.draft/file"] {
            std::os::unix::fs::symlink(&canary, cache.real.join(link)).unwrap();
        }
        assert!(cache.claim("a.linked").is_err());
        assert!(cache.publish("a.swapped", &lease, &["file".into()]).is_err());
        assert_eq!(canary.metadata().unwrap().mode() & 0o777, 0o600);
        rustix::fs::mkfifoat(rustix::fs::CWD, cache.real.join("a.fifo.lock"), rustix::fs::Mode::RWXU)
            .unwrap();
        cache.evict("a", 0).unwrap();
    }

    #[test]
    fn the_longest_path_fits_beneath_the_longest_name() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, name) = (Cache::open(folder.path()).unwrap(), format!("{0}.{0}", "a".repeat(64)));
        let Claim::Missing(lease) = cache.claim(&name).unwrap() else { panic!("it is not missing") };
        let (draft, path) = (cache.draft(&name).unwrap(), PathBuf::from_iter(vec!["b".repeat(249); 16]));
        PathResolver::beneath(&draft).make_folders(&path, &mut 0).unwrap();
        cache.publish(&name, &lease, &[path]).unwrap();
        drop(lease);
        cache.evict("a".repeat(64).as_str(), 0).unwrap();
        assert_eq!(names(&cache), "");
    }

    #[test]
    fn a_cache_of_version_1_is_read() {
        let folder = tempfile::tempdir().unwrap();
        DirBuilder::new().recursive(true).mode(0o700).create(folder.path().join("packages-1/a.key")).unwrap();
        fs::write(folder.path().join("packages-1/a.key.lock"), "00000000000000008192\n").unwrap();
        let cache = Cache::open(folder.path()).unwrap();
        cache.evict("a", 8192).unwrap();
        assert!(matches!(cache.claim("a.key").unwrap(), Claim::Ready(_)));
        cache.evict("a", 8191).unwrap();
        assert_eq!(names(&cache), "");
    }
}
