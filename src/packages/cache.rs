//! Installed sets on the host, shared safely between processes.
//!
//! A set is the folder `packages-1/TENANT.KEY`, which is written as `TENANT.KEY.draft` and renamed. Beside
//! it, `TENANT.KEY.lock` holds its size, and its time is that of the last use. Users hold that file's
//! shared lock, and whoever makes or removes the set holds it alone. No guest sees that file.
//!
//! A policy may have let a guest write here all the same, so no file is opened through a link.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::OFlags;

use crate::fs::open::{PathResolver, proc_fd_path};

/// The number is the format's version. Another version has another folder.
const FOLDER: &str = "packages-1";
const BLOCK: u64 = 4096;

#[derive(Debug)]
pub(crate) struct Cache {
    /// The folder of the sets, as the launcher finds it. It follows no link there.
    pub real: PathBuf,
    /// The folder above. A process that has given up root may have no other way to it.
    above: File,
}

/// A set's lock, held.
#[derive(Debug)]
pub(crate) struct Lease(File);

pub(crate) enum Claim {
    Ready(Lease),
    /// It is missing, and the holder is the one to make it.
    Missing(Lease),
    /// Someone else is making or removing it.
    Busy,
}

impl Cache {
    /// Touches nothing inside `folder`, which may be a less privileged user's.
    pub fn open(folder: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let folder = folder.canonicalize()?;
        Ok(Self { above: File::open(&folder)?, real: folder.join(FOLDER) })
    }

    pub fn claim(&self, name: &str) -> io::Result<Claim> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.path(""))?;
        let folder = fs::symlink_metadata(self.path("").components().as_path())?;
        if !folder.is_dir()
            || folder.uid() != rustix::process::geteuid().as_raw()
            || folder.mode() & 0o022 != 0
        {
            return Err(io::Error::other("it is a link, or another user owns it or can write to it"));
        }
        let is_there = || self.path(name).is_dir();
        let was_there = is_there();
        Ok(match self.lock(name, if was_there { File::try_lock_shared } else { File::try_lock })? {
            Some(lease) if was_there && is_there() => {
                lease.0.set_modified(SystemTime::now())?;
                Claim::Ready(lease)
            }
            Some(lease) if !was_there && !is_there() => Claim::Missing(lease),
            _ => Claim::Busy,
        })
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
        fs::rename(self.path(&format!("{name}.draft")), self.path(name))?;
        lease.0.lock_shared()
    }

    /// Removes what failed installs left, and the tenant's least recently used sets until the rest fit
    /// in `limit`. A set that is in use stays.
    pub fn evict(&self, tenant: &str, limit: u64) -> io::Result<()> {
        let mut sets = Vec::new();
        for entry in fs::read_dir(self.path(""))? {
            let file = entry?.file_name().to_string_lossy().into_owned();
            let name = file.strip_suffix(".lock").filter(|name| name.split('.').next() == Some(tenant));
            let Some(name) = name else { continue };
            let Ok((lock, found)) = self.open_lock(name, OFlags::RDONLY) else { continue };
            let size = io::read_to_string(lock.take(BLOCK)).ok().and_then(|text| text.trim().parse().ok());
            sets.push((found.modified()?, name.to_owned(), size.unwrap_or(0)));
        }
        sets.sort();
        let mut total = sets.iter().fold(0, |total: u64, (.., size)| total.saturating_add(*size));
        for (_, name, size) in sets {
            let is_spare = || total > limit || !self.path(&name).exists();
            if is_spare()
                && let Some(_lease) = self.lock(&name, File::try_lock)?
                && is_spare()
            {
                // Renamed first, so that a crash leaves no set with files missing.
                unless_absent(fs::rename(self.path(&name), self.clear_draft(&name)?))?;
                self.clear_draft(&name)?;
                fs::remove_file(self.path(&format!("{name}.lock")))?;
                total = total.saturating_sub(size);
            }
        }
        Ok(())
    }

    fn lock(&self, name: &str, how: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<Lease>> {
        let (file, _) = self.open_lock(name, OFlags::RDWR | OFlags::CREATE)?;
        match how(&file) {
            // A file that was removed meanwhile guards nothing.
            Ok(()) => Ok((file.metadata()?.nlink() > 0).then_some(Lease(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }

    fn open_lock(&self, name: &str, flags: OFlags) -> io::Result<(File, fs::Metadata)> {
        PathResolver::beneath(&self.above).regular(format!("{FOLDER}/{name}.lock").as_ref(), flags)
    }

    fn open_draft(&self, name: &str) -> io::Result<File> {
        PathResolver::beneath(&self.above).listing(format!("{FOLDER}/{name}.draft").as_ref())
    }

    fn clear_draft(&self, name: &str) -> io::Result<PathBuf> {
        let draft = self.path(&format!("{name}.draft"));
        unless_absent(fs::remove_dir_all(&draft)).map(|()| draft)
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{FOLDER}/{name}", self.above.as_raw_fd()).into()
    }
}

impl Drop for Lease {
    /// Closing would not be enough, since a fork of the caller may hold a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

#[cfg(test)]
mod tests {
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
