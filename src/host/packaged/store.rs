//! The copy in the cache, which processes share.
//!
//! It is the folder `packaged-1/HOST.RULES`, named by hashes of the state of dpkg's database and of `root.toml`. Its
//! users hold the shared lock of `HOST.RULES.lock`. Whoever holds `draft.lock` may write the folder `draft` and rename
//! it, and remove the copies that are out of date and not in use.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use sha2::{Digest, Sha256};

use super::dpkg;
use super::select::{Entry, reopen, select};
use crate::fs::cache::{CacheFolder, Lease, default_location, unless_absent};
use crate::fs::open::{PathResolver, is_executable, proc_fd_path};
use crate::fs::paths::within_root;
use crate::host::system::{Data, ROOT_TOML};

/// The number is the format's version. Another version has another folder.
const FOLDER: &str = "packaged-1";
const DRAFT: &str = "draft";
/// Root's first choice. A service has no home folder to write, and under `sudo` it may be another user's.
const SYSTEM_CACHE: &str = "/var/cache/stockade";
/// How long to wait for another process that is making the copy.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(20);

/// No other process removes it while this lives.
#[derive(Debug)]
pub(crate) struct PackagedCopy {
    /// As the launcher finds it.
    pub(super) path: PathBuf,
    pub(super) folder: File,
    _lease: Lease,
}

impl PackagedCopy {
    /// False once someone has deleted or moved it. This needs no right to the path, which a process that has given
    /// up root lacks.
    pub(super) fn is_in_place(&self) -> bool {
        fs::read_link(proc_fd_path(&self.folder)).is_ok_and(|now| now == self.path)
    }
}

/// `None` on a host with no dpkg. dpkg replaces its status file at the end of every change.
pub(super) fn entry_name() -> Option<String> {
    let (status, etc) = (fs::metadata(dpkg::STATUS).ok()?, fs::metadata("/etc").ok()?);
    let host = (status.ino(), status.uid(), status.len(), status.ctime(), status.ctime_nsec(), etc.ino());
    let hash = |text: &str| hex::encode(&Sha256::digest(text)[..8]);
    Some(format!("{}.{}", hash(&format!("{host:?}")), hash(ROOT_TOML)))
}

/// `None` if this user has no cache to write.
pub(super) fn open(name: &str) -> io::Result<Option<PackagedCopy>> {
    let system = rustix::process::geteuid().is_root().then(|| PathBuf::from(SYSTEM_CACHE));
    let Some(cache) = system.into_iter().chain(default_location()).find_map(|above| own_cache(&above)) else {
        tracing::info!("there is no writable cache, so guests lack what packages keep in /etc and /var");
        return Ok(None);
    };
    let start = Instant::now();
    while start.elapsed() < LOCK_TIMEOUT {
        if let Some(lease) = cache.lock(name, File::try_lock_shared)?
            && let Some(folder) = find_or_make(&cache, name)?
        {
            return Ok(Some(PackagedCopy { path: cache.real.join(name), folder, _lease: lease }));
        }
        std::thread::sleep(LOCK_RETRY_DELAY);
    }
    Err(io::Error::other(format!("another process has held a lock in {:?} for too long", cache.real)))
}

/// Whoever could write the folder above could put a link in the cache's place.
fn own_cache(above: &Path) -> Option<CacheFolder> {
    let cache = CacheFolder::open(above, FOLDER, 0o022).ok()?;
    let found = cache.real.parent()?.metadata().ok()?;
    let is_own = found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0;
    let is_writable = || rustix::fs::access(&cache.real, rustix::fs::Access::WRITE_OK).is_ok();
    (is_own && cache.check().is_ok() && is_writable()).then_some(cache)
}

/// `None` while another process is making a copy.
fn find_or_make(cache: &CacheFolder, name: &str) -> io::Result<Option<File>> {
    match cache.open_folder(name) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        found => return found.map(Some),
    }
    let Some(_draft_lock) = cache.lock(DRAFT, File::try_lock)? else { return Ok(None) };
    if !cache.path(name).exists() {
        let made = evict(cache, name).and_then(|()| make(cache, name));
        made.and(clear_draft(cache))?;
    }
    cache.open_folder(name).map(Some)
}

fn make(cache: &CacheFolder, name: &str) -> io::Result<()> {
    let entries = select(Data::parse().map_err(io::Error::other)?)?;
    fs::create_dir(cache.path(DRAFT))?;
    let draft = cache.open_folder(DRAFT)?;
    let beneath = PathResolver::beneath(&draft);
    for (path, entry) in &entries {
        write(beneath, path, entry)?;
    }
    // Last, since each new name changes its folder's time.
    for (path, entry) in &entries {
        if let Entry::Folder(found) = entry {
            finish(&beneath.listing(&within_root(path))?, found)?;
        }
    }
    draft.set_permissions(Permissions::from_mode(0o755))?;
    rustix::fs::syncfs(&draft)?;
    fs::rename(cache.path(DRAFT), cache.path(name))
}

fn write(draft: PathResolver<'_>, path: &Path, entry: &Entry) -> io::Result<()> {
    let at = within_root(path);
    match entry {
        Entry::Folder(_) => draft.make_folders(&at, &mut 0).map(drop),
        Entry::Checked(found, bytes) => {
            let mut copy = draft.create(&at, false)?;
            copy.write_all(bytes)?;
            finish(&copy, found)
        }
        Entry::File(found) => {
            let Some(original) = reopen(path, found) else { return Ok(()) };
            let mut copy = draft.create(&at, false)?;
            io::copy(&mut original.take(found.len()), &mut copy)?;
            finish(&copy, found)
        }
        Entry::Link(target) => {
            let (parent, name) = at.parent().zip(at.file_name()).ok_or(ErrorKind::InvalidInput)?;
            Ok(rustix::fs::symlinkat(target, draft.handle(parent, OFlags::DIRECTORY)?, name)?)
        }
    }
}

/// Whatever the umask, a guest with any uid must read it. The time stays, because tools judge their caches by it.
fn finish(copy: &File, original: &Metadata) -> io::Result<()> {
    let mode = if original.is_dir() || is_executable(original) { 0o755 } else { 0o644 };
    copy.set_permissions(Permissions::from_mode(mode))?;
    copy.set_modified(original.modified()?)
}

/// Removes what a killed process left, and the unused copies of other states of the host. Those for other rules stay,
/// since another version of Stockade may share the cache.
fn evict(cache: &CacheFolder, current: &str) -> io::Result<()> {
    clear_draft(cache)?;
    for entry in fs::read_dir(cache.path(""))? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        if let Some(name) = file.strip_suffix(".lock")
            && name.split_once('.').is_some_and(|(host, _)| !current.starts_with(host))
            && let Some(_lease) = cache.lock(name, File::try_lock)?
        {
            // Renamed first, so that a crash leaves no copy with files missing.
            unless_absent(fs::rename(cache.path(name), cache.path(DRAFT)))?;
            clear_draft(cache)?;
            fs::remove_file(cache.path(&file))?;
        }
    }
    Ok(())
}

fn clear_draft(cache: &CacheFolder) -> io::Result<()> {
    unless_absent(fs::remove_dir_all(cache.path(DRAFT)))
}
