//! Finding and sending the sources of a `COPY`: from a build's context on the host, or from a stage in a worker.
//!
//! The kernel follows no link here. One in a source's path is resolved as if the tree were the root, and one within
//! a source is sent as it is.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, readlinkat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::dockerignore::Dockerignore;
use super::glob::Glob;
use super::open::{PathResolver, proc_fd_path};
use super::paths;
use super::stream::{TransferError, send_exactly};
use crate::policy::units::show_size;
use crate::wire::Ids;
use crate::wire::copy::{CopyEntry, CopyKind};
use crate::wire::files::{FileId, frame_of};
use crate::{Error, ErrorCode, Result};

/// The most names that one `COPY` looks at.
const MAX_NAMES: usize = 1_000_000;
/// As in the kernel.
const MAX_LINKS: usize = 40;
const SECOND: i128 = 1_000_000_000;

#[derive(Debug)]
pub(crate) struct SourceTree {
    pub root: File,
    pub ignore: Dockerignore,
    /// Its owners mean nothing in an image, so all is root's.
    pub is_context: bool,
    pub max_bytes: u64,
}

impl SourceTree {
    /// Sends what `patterns` match, without the stream's end. Returns a hash of all that was sent but the times.
    pub fn send(&self, patterns: &[String], stream: &mut impl Write) -> Result<[u8; 32], TransferError> {
        let stream = Hashed { stream, hash: Sha256::new() };
        let mut sender = Sender { tree: self, stream, names: 0, bytes: 0, linked: HashMap::new() };
        for pattern in patterns {
            for path in sender.matching(pattern)? {
                sender.send_source(&path)?;
            }
        }
        Ok(sender.stream.hash.finalize().into())
    }

    /// The content of a small file, or `None` if there is none. One byte more than `limit` is read.
    pub fn read(&self, path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        let opened = self.resolve(path).and_then(|real| self.resolver().regular(&real, OFlags::RDONLY));
        match opened.and_then(|(file, _)| file.take(limit + 1).read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(|_| Some(bytes)).map_err(|cause| Error::file("read", path, cause)),
        }
    }

    fn resolver(&self) -> PathResolver<'_> {
        PathResolver::beneath(&self.root)
    }

    fn inspect(&self, path: &Path) -> io::Result<(File, Metadata)> {
        let handle = self.resolver().handle(&Path::new(".").join(path), OFlags::NOFOLLOW)?;
        handle.metadata().map(|metadata| (handle, metadata))
    }

    /// The path to the same file by way of no link.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let (mut real, mut links) = (PathBuf::new(), 0);
        let mut ahead = Vec::from_iter(path.iter().rev().map(OsString::from));
        while let Some(name) = ahead.pop() {
            real = paths::within_root(&real.join(name));
            let (handle, metadata) = self.inspect(&real)?;
            if metadata.is_symlink() {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::LOOP.into());
                }
                ahead.extend(Path::new(&target(&handle)?).iter().rev().map(OsString::from));
                real.pop();
            }
        }
        Ok(real)
    }

    fn missing(&self, path: &Path) -> Error {
        let (why, hint) = match self.is_context {
            true if self.ignore.excludes(path) => ("is left out by .dockerignore", "Change that file"),
            true => (
                "is not in the context",
                "A source is relative to the context, and no link or \"..\" leads out of that",
            ),
            false => ("is not in what --from names", "A source is relative to its root"),
        };
        Error::new(ErrorCode::NotFound, format!("{path:?} {why}")).with_hint(hint)
    }
}

struct Sender<'a, W> {
    tree: &'a SourceTree,
    stream: Hashed<'a, W>,
    names: usize,
    bytes: u64,
    /// The first path of each file of this source that has several.
    linked: HashMap<FileId, OsString>,
}

impl<W: Write> Sender<'_, W> {
    /// A pattern with a wildcard may match nothing.
    fn matching(&mut self, pattern: &str) -> Result<Vec<PathBuf>> {
        let (mut found, mut has_wildcard) = (vec![PathBuf::new()], false);
        for name in &paths::within_root(pattern.as_ref()) {
            let glob = Glob::for_text(&name.to_string_lossy());
            if let Some(name) = glob.literal().filter(|_| !has_wildcard) {
                found[0].push(name);
                continue;
            }
            has_wildcard = true;
            for folder in std::mem::take(&mut found) {
                let names = match self.tree.resolve(&folder).and_then(|real| self.tree.inspect(&real)) {
                    Ok((handle, metadata)) if metadata.is_dir() => self.list(&handle, &folder)?,
                    Err(cause) if !is_absent(&cause) => return Err(Error::file("list", folder, cause)),
                    _ => continue,
                };
                let paths = names
                    .into_iter()
                    .filter(|name| glob.matches(&name.to_string_lossy()))
                    .map(|name| folder.join(name));
                found.extend(paths.filter(|path| !self.is_left_out(path)));
            }
        }
        Ok(found)
    }

    fn is_left_out(&self, path: &Path) -> bool {
        let is_folder = || self.tree.inspect(path).is_ok_and(|(_, metadata)| metadata.is_dir());
        self.tree.ignore.excludes(path) && (self.tree.ignore.excludes_all_in(path) || !is_folder())
    }

    fn list(&mut self, folder: &File, path: &Path) -> Result<Vec<OsString>> {
        let (mut names, failed) = (Vec::new(), |cause| Error::file("list", Path::new(".").join(path), cause));
        for entry in fs::read_dir(proc_fd_path(folder)).map_err(failed)? {
            names.push(entry.map_err(failed)?.file_name());
            self.names += 1;
            if self.names > MAX_NAMES {
                return Err(too_much(format!("there are more than {MAX_NAMES} files and folders to copy")));
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    fn send_source(&mut self, path: &Path) -> Result<(), TransferError> {
        let failed = |cause| {
            if is_absent(&cause) { self.tree.missing(path) } else { Error::file("copy", path, cause) }
        };
        let real = self.tree.resolve(path).map_err(failed)?;
        if let Some(ignored) = [path, &real].into_iter().find(|path| self.is_left_out(path)) {
            return Err(self.tree.missing(ignored).into());
        }
        let is_folder = self.tree.inspect(&real).map_err(failed)?.1.is_dir();
        self.linked.clear();
        self.send_entry(&real, Path::new(path.file_name().filter(|_| !is_folder).unwrap_or_default()), true)
    }

    /// The limit on a path's depth bounds this recursion.
    fn send_entry(&mut self, real: &Path, path: &Path, is_source: bool) -> Result<(), TransferError> {
        paths::check_limits(&Path::new(".").join(real))?;
        let failed = |cause| Error::file("copy", real, cause);
        let (handle, metadata) = self.tree.inspect(real).map_err(failed)?;
        let entry = |kind| CopyEntry {
            path: path.into(),
            is_source,
            kind,
            mode: metadata.mode() & 0o7777,
            owner: if self.tree.is_context {
                Ids::default()
            } else {
                Ids { uid: metadata.uid(), gid: metadata.gid() }
            },
            modified: i128::from(metadata.mtime()) * SECOND + i128::from(metadata.mtime_nsec()),
        };
        if metadata.is_symlink() {
            self.stream.send(entry(CopyKind::Symlink(target(&handle).map_err(failed)?)))?;
        } else if metadata.is_dir() {
            if is_source || !self.tree.ignore.excludes(real) {
                self.stream.send(entry(CopyKind::Folder))?;
            }
            for name in self.list(&handle, real)? {
                if !self.is_left_out(&real.join(&name)) {
                    self.send_entry(&real.join(&name), &path.join(&name), false)?;
                }
            }
        } else if let Some(first) = self.linked.get(&(metadata.dev(), metadata.ino())) {
            self.stream.send(entry(CopyKind::HardLink(first.clone())))?;
        } else if metadata.is_file() || is_source {
            let (file, opened) = self.tree.resolver().regular(real, OFlags::RDONLY).map_err(failed)?;
            self.bytes = self.bytes.saturating_add(opened.len());
            if self.bytes > self.tree.max_bytes {
                let limit = show_size(self.tree.max_bytes);
                return Err(too_much(format!(
                    "with {real:?}, the files to copy are over the image cache's {limit}"
                ))
                .into());
            }
            self.linked.extend((opened.nlink() > 1).then(|| ((opened.dev(), opened.ino()), path.into())));
            self.stream.send(entry(CopyKind::File(opened.len())))?;
            send_exactly(&mut self.stream, real, file, opened.len())?;
        }
        Ok(())
    }
}

struct Hashed<'a, W> {
    stream: &'a mut W,
    hash: Sha256,
}

impl<W: Write> Hashed<'_, W> {
    fn send(&mut self, entry: CopyEntry) -> io::Result<()> {
        self.stream.write_all(&frame_of(Some(&entry))?)?;
        self.hash.update(frame_of(Some(&CopyEntry { modified: 0, ..entry }))?);
        Ok(())
    }
}

impl<W: Write> Write for Hashed<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes).inspect(|count| self.hash.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

/// Sends a here-document as a source.
pub(crate) fn send_text(stream: &mut impl Write, name: &str, text: &str) -> io::Result<()> {
    let (kind, modified) = (CopyKind::File(text.len() as u64), now());
    let entry =
        CopyEntry { path: name.into(), is_source: true, kind, mode: 0o644, owner: Ids::default(), modified };
    stream.write_all(&[&frame_of(Some(&entry))?, text.as_bytes()].concat())
}

/// In nanoseconds of Unix time.
pub(crate) fn now() -> i128 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().cast_signed()
}

fn target(link: &File) -> io::Result<OsString> {
    Ok(OsStr::from_bytes(readlinkat(link, "", Vec::new())?.as_bytes()).into())
}

fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn too_much(cause: String) -> Error {
    Error::too_large(cause).with_hint("Copy less, or leave some out with .dockerignore")
}
