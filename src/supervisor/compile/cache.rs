//! Compiled programs on the host, so that a tenant's source is compiled once.
//!
//! An entry is the file `compiled-1/TENANT/KEY`: a CRC-32, and then a [`Record`]. Its time is that of the compile. Each
//! tenant has its own folder and its own size limit, so nothing that one does changes what another finds.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::Manifest;
use crate::fs::cache::{CacheFolder, unless_absent};
use crate::fs::temp_file::TempFile;
use crate::task::ManifestItem;

/// The number is the format's version. Another version has another folder.
const FOLDER: &str = "compiled-1";
/// A key holds the compiler's identity, but not that of each header and library on the host.
pub(super) const MAX_AGE: Duration = Duration::from_secs(3600);
/// The most that one entry holds.
pub(super) const MAX_ENTRY_BYTES: u64 = 32 << 20;
/// For each tenant. Each new entry looks at all of them.
const MAX_ENTRIES: usize = 1024;
const BLOCK: u64 = 4096;

#[derive(Debug)]
pub(super) struct CompileCache {
    folder: CacheFolder,
    /// When this process last looked for other tenants' expired entries.
    swept: Mutex<Option<Instant>>,
}

/// The entries of a group with no name, which nobody can find once it has been dropped.
#[derive(Debug)]
pub(crate) struct GroupEntries {
    pub(super) cache: Arc<CompileCache>,
    pub(super) tenant: String,
}

impl Drop for GroupEntries {
    fn drop(&mut self) {
        self.cache.remove(&self.tenant);
    }
}

/// What a compiler made, and what it printed to stdout and stderr.
#[derive(Debug)]
pub(super) struct Entry {
    pub products: Manifest,
    pub streams: [Vec<u8>; 2],
}

/// An entry's file, which has not been read yet.
pub(super) struct Found {
    file: File,
    pub size: u64,
}

#[derive(Serialize, Deserialize)]
struct Record<'a> {
    /// Each with its path, and whether it is executable.
    #[serde(borrow)]
    files: Vec<(OsString, bool, &'a [u8])>,
    streams: [&'a [u8]; 2],
}

impl CompileCache {
    pub fn open(above: &Path) -> io::Result<Self> {
        Ok(Self { folder: CacheFolder::open(above, FOLDER, 0o077)?, swept: Mutex::default() })
    }

    pub fn find(&self, tenant: &str, key: &str, max_age: Duration) -> Option<Found> {
        let (file, found) = self.folder.open_file(&format!("{tenant}/{key}"), OFlags::RDONLY).ok()?;
        let is_usable =
            age(&found) < max_age && found.len() <= 2 * MAX_ENTRY_BYTES && self.folder.check().is_ok();
        is_usable.then_some(Found { file, size: found.len() })
    }

    /// Adds an entry, and removes the tenant's oldest until the rest fit in `limit`. This blocks.
    pub fn store(&self, tenant: &str, key: &str, entry: &Entry, limit: u64) -> io::Result<()> {
        let files = entry.products.items().iter().filter_map(|(path, item)| match item {
            ManifestItem::Bytes { content, executable } => {
                Some((path.into(), *executable, content.as_slice()))
            }
            _ => None,
        });
        let record = Record { files: files.collect(), streams: entry.streams.each_ref().map(Vec::as_slice) };
        let record = postcard::to_stdvec(&record).map_err(io::Error::other)?;
        self.folder.check()?;
        self.sweep()?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder.path(tenant))?;
        let folder = self.folder.open_folder(tenant)?;
        let mut draft = TempFile::new(&folder, false)?;
        draft.file.write_all(&checksum(&record))?;
        draft.file.write_all(&record)?;
        draft.publish(&folder, key.as_ref())?;
        self.evict(tenant, limit)
    }

    fn evict(&self, tenant: &str, limit: u64) -> io::Result<()> {
        // Through the descriptor, so that no link is followed.
        let folder = self.folder.open_folder(tenant)?;
        let entries = fs::read_dir(crate::fs::open::proc_fd_path(&folder))?.flatten();
        let mut entries = Vec::from_iter(entries.filter_map(|entry| {
            let found = entry.metadata().ok()?;
            Some((age(&found), found.len().next_multiple_of(BLOCK), entry.path()))
        }));
        entries.sort();
        let mut total = 0_u64;
        for (index, (age, size, path)) in entries.into_iter().enumerate() {
            total = total.saturating_add(size);
            if total > limit || index >= MAX_ENTRIES || age >= MAX_AGE {
                unless_absent(fs::remove_file(path))?;
            }
        }
        Ok(())
    }

    /// Removes the expired entries of tenants that have not come back. No lookup would have used them.
    fn sweep(&self) -> io::Result<()> {
        let Ok(mut swept) = self.swept.try_lock() else { return Ok(()) };
        if swept.is_some_and(|at| at.elapsed() < MAX_AGE / 4) {
            return Ok(());
        }
        *swept = Some(Instant::now());
        for tenant in fs::read_dir(self.folder.path(""))?.flatten() {
            // A folder's time is that of its newest entry, or later.
            if tenant.metadata().is_ok_and(|found| age(&found) >= MAX_AGE) {
                self.remove(&tenant.file_name().to_string_lossy());
            }
        }
        Ok(())
    }

    /// What this leaves, a later sweep removes.
    fn remove(&self, tenant: &str) {
        let _ = self.evict(tenant, 0).and_then(|()| fs::remove_dir(self.folder.path(tenant)));
    }
}

impl Found {
    /// `None` if it is damaged, as after a crash of the host. This blocks.
    pub fn read(self) -> Option<Entry> {
        let mut bytes = Vec::with_capacity(usize::try_from(self.size).ok()?);
        self.file.take(self.size).read_to_end(&mut bytes).ok()?;
        let (_, record) = bytes.split_first_chunk().filter(|(sum, record)| **sum == checksum(record))?;
        let Record { files, streams } = postcard::from_bytes(record).ok()?;
        let add = |products: Manifest, (path, executable, content): (OsString, _, &[u8])| {
            products.file_with_mode(path.as_ref(), content.into(), executable)
        };
        Some(Entry {
            products: files.into_iter().fold(Manifest::new(), add),
            streams: streams.map(Into::into),
        })
    }
}

/// One from the future counts as expired, since the clock has been changed.
fn age(found: &fs::Metadata) -> Duration {
    found.modified().ok().and_then(|at| at.elapsed().ok()).unwrap_or(Duration::MAX)
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn entry() -> Entry {
        let products = Manifest::new().file_with_mode("/a/main".as_ref(), b"code".into(), true);
        Entry { products, streams: [b"out".into(), b"warning".into()] }
    }

    fn backdate(path: &Path, by: Duration) {
        File::open(path).unwrap().set_modified(SystemTime::now() - by).unwrap();
    }

    #[test]
    fn an_entry_of_version_1_is_read_and_a_damaged_one_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let cache = CompileCache::open(folder.path()).unwrap();
        DirBuilder::new().recursive(true).mode(0o700).create(folder.path().join("compiled-1/a")).unwrap();
        let read = |bytes: &[u8]| {
            fs::write(folder.path().join("compiled-1/a/key"), bytes).unwrap();
            cache.find("a", "key", MAX_AGE).unwrap().read()
        };
        let stored = b"\x29\x1d\xaa\x80\x01\x00\x07/a/main\x01\x04code\x03out\x07warning";
        let Entry { products, streams } = read(stored).unwrap();
        let [(path, ManifestItem::Bytes { content, executable: true })] = products.items() else { panic!() };
        assert_eq!(
            (path.as_path(), &content[..], streams),
            ("/a/main".as_ref(), &b"code"[..], entry().streams)
        );
        for at in 0..stored.len() {
            let mut flipped = *stored;
            flipped[at] ^= 1;
            assert!(read(&flipped).is_none() && read(&stored[..at]).is_none(), "{at}");
        }
    }

    #[test]
    fn a_tenant_evicts_its_own_oldest_entries_and_only_what_has_expired_of_others() {
        let folder = tempfile::tempdir().unwrap();
        let open = || CompileCache::open(folder.path()).unwrap();
        let (cache, path) = (open(), |name: &str| folder.path().join(FOLDER).join(name));
        for (tenant, key, minutes) in
            [("b", "other", 50), ("c", "expired", 61), ("a", "old", 20), ("a", "newer", 10)]
        {
            cache.store(tenant, key, &entry(), 2 * BLOCK).unwrap();
            for name in [&format!("{tenant}/{key}"), tenant] {
                backdate(&path(name), Duration::from_mins(minutes));
            }
        }
        assert!(cache.find("c", "expired", MAX_AGE).is_none() && cache.find("a", "other", MAX_AGE).is_none());
        open().store("a", "new", &entry(), 2 * BLOCK).unwrap();
        let left = ["a/old", "a/newer", "a/new", "b/other", "c"].map(|name| path(name).exists());
        assert_eq!(left, [false, true, true, true, false]);
    }
}
