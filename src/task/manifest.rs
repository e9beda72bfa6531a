//! A list of files to put in a sandbox, and the reading of those that are on the host.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{File, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;

use crate::fs::host_paths::WritableMounts;
use crate::fs::open::{PathResolver, check_regular, is_executable};
use crate::fs::walk::{Mounts, Walk};
use crate::fs::{MAX_ENTRIES, paths, too_many};
use crate::{Error, Result};

const BLOCK: u64 = 4096;

/// Files, folders and git repositories to put in a sandbox with [`Sandbox::seed`](crate::Sandbox::seed).
///
/// Paths are relative to `/workspace`, or absolute as the guest sees them. Parent folders are made
/// as needed, and a later file replaces an earlier one of the same name. Cloning is cheap.
///
/// A manifest holds up to 200,000 files, folders and links. A path has up to 4,000 bytes and 128
/// names, each of up to 255 bytes.
///
/// ```
/// let manifest = stockade::Manifest::new()
///     .file("main.py", "print(open('data/input.csv').read())")
///     .copy("measurements.csv", "data/input.csv")
///     .git("../library", "library")
///     .folder("results");
/// ```
#[derive(Debug, Clone, Default)]
pub struct Manifest {
    items: Arc<Vec<(PathBuf, ManifestItem)>>,
}

#[derive(Clone)]
pub(crate) enum ManifestItem {
    Bytes { content: Arc<Vec<u8>>, executable: bool },
    Folder,
    Zip(Arc<Vec<u8>>),
    Host(PathBuf),
    Git { repository: OsString, revision: Option<String> },
}

impl Manifest {
    /// An empty manifest.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a file with this content.
    #[must_use]
    pub fn file(self, path: impl AsRef<Path>, content: impl Into<Vec<u8>>) -> Self {
        self.file_with_mode(path.as_ref(), content.into(), false)
    }

    /// Adds a folder.
    #[must_use]
    pub fn folder(self, path: impl AsRef<Path>) -> Self {
        self.with(path.as_ref(), ManifestItem::Folder)
    }

    /// Adds a copy of a host file or of a whole host folder, which is read at seeding.
    ///
    /// `at` is the path of the copy, so `"."` puts a folder's contents straight in the workspace. A
    /// file keeps its own name if `at` is `"."` or ends in `/`. The executable bit is kept. A link
    /// inside the folder is copied as a link and never followed. A FIFO, socket or device is an
    /// error, and so is a `host_path` that leads through a link in a folder that the sandbox can write.
    #[must_use]
    pub fn copy(self, host_path: impl AsRef<Path>, at: impl AsRef<Path>) -> Self {
        self.with(at.as_ref(), ManifestItem::Host(host_path.as_ref().into()))
    }

    /// Adds the files and folders of a zip archive, which is unpacked in the sandbox. It has up to 64 MiB and
    /// 10,000 entries, which are stored or deflated. A link, or a name that leads out of `at`, is an error.
    #[doc(hidden)]
    #[must_use]
    pub fn zip(self, archive: impl Into<Vec<u8>>, at: impl AsRef<Path>) -> Self {
        self.with(at.as_ref(), ManifestItem::Zip(Arc::new(archive.into())))
    }

    /// Adds a clone of a git repository, with its history, branches and tags.
    ///
    /// `repository` is the path or `file://` URL of a work tree or a bare repository, or an `https://`
    /// or `http://` URL on a host that the policy [allows](crate::Policy::allow_host). `at` is a
    /// folder that is new or empty. Git runs only in the sandbox, under the policy's install limits.
    /// The repository's configuration and hooks stay out, and so does all that is not committed.
    #[must_use]
    pub fn git(self, repository: impl AsRef<OsStr>, at: impl AsRef<Path>) -> Self {
        self.with(at.as_ref(), ManifestItem::Git { repository: repository.as_ref().into(), revision: None })
    }

    /// As [`git`](Self::git), with a branch, a tag or a commit checked out. One that the repository
    /// lacks is [`NotFound`](crate::ErrorCode::NotFound). It has up to 255 bytes.
    #[must_use]
    pub fn git_revision(
        self,
        repository: impl AsRef<OsStr>,
        at: impl AsRef<Path>,
        revision: impl Into<String>,
    ) -> Self {
        self.with(
            at.as_ref(),
            ManifestItem::Git { repository: repository.as_ref().into(), revision: Some(revision.into()) },
        )
    }

    /// Refuses every name that does not stay beneath the folder that it starts from.
    pub(crate) fn check_relative(&self) -> Result<()> {
        self.items.iter().try_for_each(|(path, source)| {
            paths::check_relative(path)?;
            if matches!(source, ManifestItem::Bytes { .. }) { paths::check_file(path) } else { Ok(()) }
        })
    }

    /// The path and the content, if this is one plain file in memory and nothing else.
    pub(crate) fn lone_file(&self) -> Option<(&Path, &[u8])> {
        match &self.items[..] {
            [(path, ManifestItem::Bytes { content, executable: false })] => Some((path, content)),
            _ => None,
        }
    }

    /// The same items, with relative names starting from `folder`.
    pub(crate) fn beneath(&self, folder: &Path) -> Self {
        let items = self.items.iter().map(|(path, source)| (folder.join(path), source.clone()));
        Self { items: Arc::new(items.collect()) }
    }

    /// The items that are beneath `folder`, and the others.
    pub(crate) fn split_at(&self, folder: &Path) -> (Self, Self) {
        let (inside, outside) = self.items.iter().cloned().partition(|(path, _)| path.starts_with(folder));
        (Self { items: Arc::new(inside) }, Self { items: Arc::new(outside) })
    }

    /// The paths of the regular files, sorted and each once. This blocks while it walks the copies.
    pub(crate) fn file_names(&self) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for (at, source) in self.items.iter() {
            match source {
                ManifestItem::Bytes { .. } => files.push(paths::normalize(at)),
                ManifestItem::Folder | ManifestItem::Zip(_) | ManifestItem::Git { .. } => {}
                ManifestItem::Host(source) if is_folder(source)? => {
                    for found in Walk::new(PathResolver::HOST, source, Mounts::Enter)? {
                        let found = found?;
                        if found.metadata.is_file() {
                            files.push(paths::normalize(&at.join(found.path)));
                        }
                    }
                }
                ManifestItem::Host(source) => files.push(paths::normalize(&name_of_copy(source, at))),
            }
            if files.len() > MAX_ENTRIES {
                return Err(too_many());
            }
        }
        files.sort_unstable();
        files.dedup();
        Ok(files)
    }

    /// As [`file`](Self::file), with no copy.
    pub(crate) fn shared_file(self, path: &Path, content: Arc<Vec<u8>>) -> Self {
        self.with(path, ManifestItem::Bytes { content, executable: false })
    }

    pub(crate) fn file_with_mode(self, path: &Path, content: Vec<u8>, executable: bool) -> Self {
        self.with(path, ManifestItem::Bytes { content: Arc::new(content), executable })
    }

    /// The host's files and folders that it copies.
    pub(crate) fn host_paths(&self) -> impl Iterator<Item = &Path> {
        self.items.iter().filter_map(|(_, item)| {
            if let ManifestItem::Host(source) = item { Some(&**source) } else { None }
        })
    }

    /// The content of one of [`Self::file_names`], unless it is over `limit` or cannot be read, and
    /// whether it is executable. This blocks.
    pub(crate) fn read(&self, name: &Path, limit: u64, writable: &WritableMounts) -> Option<(Vec<u8>, bool)> {
        self.read_start(name, limit.saturating_add(1), writable)
            .filter(|(content, _)| content.len() as u64 <= limit)
    }

    /// As [`Self::read`], but only the first `length` bytes.
    pub(crate) fn read_start(
        &self,
        name: &Path,
        length: u64,
        writable: &WritableMounts,
    ) -> Option<(Vec<u8>, bool)> {
        let open = |path: PathBuf| {
            let (file, found) = PathResolver::REAL.regular(&path, OFlags::RDONLY).ok()?;
            let mut content = Vec::new();
            file.take(length).read_to_end(&mut content).ok()?;
            Some((content, is_executable(&found)))
        };
        self.items.iter().rev().find_map(|(at, source)| match source {
            ManifestItem::Bytes { content, executable } => {
                let end = content.len().min(usize::try_from(length).unwrap_or(usize::MAX));
                (paths::normalize(at) == name).then(|| (content[..end].to_vec(), *executable))
            }
            ManifestItem::Folder | ManifestItem::Zip(_) | ManifestItem::Git { .. } => None,
            ManifestItem::Host(source) if source.is_dir() => {
                let inside = name.strip_prefix(paths::normalize(at)).ok()?;
                open(writable.real_path(source).ok()?.join(inside))
            }
            ManifestItem::Host(source) if paths::normalize(&name_of_copy(source, at)) == name => {
                open(writable.real_path(source).ok()?)
            }
            ManifestItem::Host(_) => None,
        })
    }

    /// The same as bytes and folders, with each plain absolute path once. `None` if they come to more than `limit`,
    /// in which each name counts as a block, or if anything is unusual, so that seeding reports it. This blocks.
    pub(crate) fn in_memory(&self, limit: u64, writable: &WritableMounts) -> Option<Self> {
        let (mut items, mut places, room) = (Vec::new(), BTreeMap::new(), Cell::new(limit));
        let read = |(file, found): (File, Metadata)| {
            let mut content = Vec::new();
            file.take(room.get())
                .read_to_end(&mut content)
                .ok()
                .filter(|size| (*size as u64) < room.get())?;
            Some(ManifestItem::Bytes { content: content.into(), executable: is_executable(&found) })
        };
        let mut add = |path: &Path, item: ManifestItem| {
            let size = if let ManifestItem::Bytes { content, .. } = &item { content.len() as u64 } else { 0 };
            room.set(room.get().checked_sub(size + BLOCK)?);
            let path = paths::normalize(path);
            let is_file = matches!(item, ManifestItem::Bytes { .. });
            let (index, was_file) = *places.entry(path.clone()).or_insert((items.len(), is_file));
            let is_plain =
                path.strip_prefix("/").is_ok_and(paths::is_plain) && paths::check_limits(&path).is_ok();
            // A later file replaces an earlier one.
            items.splice(index..items.len().min(index + 1), [(path, item)]);
            (is_plain && is_file == was_file).then_some(())
        };
        for (at, item) in self.items.iter() {
            match item {
                ManifestItem::Bytes { .. } | ManifestItem::Folder => add(at, item.clone())?,
                ManifestItem::Zip(_) | ManifestItem::Git { .. } => return None,
                ManifestItem::Host(source) if is_folder(source).ok()? => {
                    add(at, ManifestItem::Folder)?;
                    for found in
                        Walk::new(PathResolver::REAL, &writable.real_path(source).ok()?, Mounts::Enter)
                            .ok()?
                    {
                        let found = found.ok()?;
                        let item = if found.metadata.is_dir() {
                            ManifestItem::Folder
                        } else {
                            read(found.open().ok()?)?
                        };
                        add(&at.join(found.path), item)?;
                    }
                }
                ManifestItem::Host(source) => {
                    let file = PathResolver::REAL.regular(&writable.real_path(source).ok()?, OFlags::RDONLY);
                    add(&name_of_copy(source, at), read(file.ok()?)?)?;
                }
            }
        }
        let is_in_file = |path: &PathBuf| {
            path.ancestors().skip(1).any(|above| matches!(places.get(above), Some((_, true))))
        };
        (!places.keys().any(is_in_file)).then(|| Self { items: items.into() })
    }

    /// Its own items, and then those of `other`.
    pub(crate) fn followed_by(mut self, other: &Self) -> Self {
        Arc::make_mut(&mut self.items).extend_from_slice(&other.items);
        self
    }

    pub(crate) fn items(&self) -> &[(PathBuf, ManifestItem)] {
        &self.items
    }

    fn with(mut self, path: &Path, source: ManifestItem) -> Self {
        Arc::make_mut(&mut self.items).push((path.into(), source));
        self
    }
}

/// Leaves content out, which may be large or secret.
impl fmt::Debug for ManifestItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes { content, .. } => write!(f, "{} bytes", content.len()),
            Self::Folder => f.write_str("a folder"),
            Self::Zip(archive) => write!(f, "a zip archive of {} bytes", archive.len()),
            Self::Host(source) => write!(f, "a copy of {source:?}"),
            Self::Git { .. } => f.write_str("a git repository"),
        }
    }
}

/// Whether the caller named a folder or a regular file. Anything else is an error.
pub(crate) fn is_folder(source: &Path) -> Result<bool> {
    let check = |found: std::fs::Metadata| {
        if found.is_dir() { Ok(true) } else { check_regular(&found).map(|()| false) }
    };
    std::fs::metadata(source).and_then(check).map_err(|cause| Error::file("copy", source, cause))
}

pub(crate) fn name_of_copy(file: &Path, at: &Path) -> PathBuf {
    match file.file_name() {
        Some(name) if paths::is_folder_path(at) => at.join(name),
        _ => at.into(),
    }
}
