//! Opening files in a tree that someone else may be changing.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs, mkdirat, openat2};
use rustix::io::Errno;

/// A starting folder for `openat2`, with the `RESOLVE_*` flags that say which links may be followed.
#[derive(Clone, Copy)]
pub(crate) struct PathResolver<'a> {
    folder: BorrowedFd<'a>,
    resolve: ResolveFlags,
}

impl<'a> PathResolver<'a> {
    /// Follows every link, so it is only for listing names on the host.
    pub const HOST: Self = Self { folder: CWD, resolve: ResolveFlags::empty() };

    /// For a host path whose links have been checked and resolved.
    pub const REAL: Self = Self { folder: CWD, resolve: ResolveFlags::NO_SYMLINKS };

    /// The guest's view. The links of /proc would lead to the worker's own descriptors and program.
    pub const GUEST: Self = Self { folder: CWD, resolve: ResolveFlags::NO_MAGICLINKS };

    /// Follows no link at all and never leaves `folder`.
    pub fn beneath(folder: &'a File) -> Self {
        Self { folder: folder.as_fd(), resolve: ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS }
    }

    /// Also refuses to enter another mount.
    pub fn on_one_mount(self) -> Self {
        Self { resolve: self.resolve | ResolveFlags::NO_XDEV, ..self }
    }

    /// The same rules from another folder.
    pub fn at(self, folder: &File) -> PathResolver<'_> {
        PathResolver { folder: folder.as_fd(), resolve: self.resolve }
    }

    /// An `O_PATH` descriptor. Opening one does not block on a FIFO or trigger a device.
    pub fn handle(self, path: &Path, flags: OFlags) -> io::Result<File> {
        self.open(path, flags | OFlags::PATH, Mode::empty())
    }

    /// Makes a file that did not exist. This never follows a link in the last name.
    pub fn create(self, path: &Path, executable: bool) -> io::Result<File> {
        self.open(path, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode(executable))
    }

    /// Makes a file with no name in this folder.
    pub fn create_unnamed(self) -> io::Result<File> {
        self.open(Path::new("."), OFlags::RDWR | OFlags::TMPFILE, mode(false))
    }

    /// Opens a regular file, and refuses anything else without waiting on it.
    pub fn regular(self, path: &Path, flags: OFlags) -> io::Result<(File, Metadata)> {
        match self.handle(path, OFlags::empty()) {
            Ok(handle) => check_regular(&handle.metadata()?)?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(cause),
        }
        // The name may have been swapped since, so it is the second check that counts.
        let mode = if flags.contains(OFlags::CREATE) { mode(false) } else { Mode::empty() };
        let file = self.open(path, flags | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?;
        let metadata = file.metadata()?;
        check_regular(&metadata)?;
        Ok((file, metadata))
    }

    /// Opens a folder so that its names can be read.
    pub fn listing(self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())
    }

    /// A handle on a folder, which is made with its parents if need be. `made` counts the new ones.
    pub fn make_folders(self, path: &Path, made: &mut usize) -> io::Result<File> {
        match self.handle(path, OFlags::DIRECTORY) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            found => return found,
        }
        // One name at a time, because mkdir itself would follow any link.
        let start = Path::new(if path.is_absolute() { "/" } else { "." });
        let mut folder = self.handle(start, OFlags::DIRECTORY)?;
        for name in path.strip_prefix("/").unwrap_or(path) {
            match mkdirat(&folder, name, mode(true)) {
                Ok(()) => *made += 1,
                Err(Errno::EXIST) => {}
                Err(cause) => return Err(cause.into()),
            }
            folder = self.at(&folder).handle(Path::new(name), OFlags::DIRECTORY)?;
        }
        Ok(folder)
    }

    fn open(self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        let file = match openat2(self.folder, path, flags | OFlags::CLOEXEC, mode, self.resolve) {
            Ok(file) => File::from(file),
            Err(Errno::LOOP) if self.resolve.contains(ResolveFlags::NO_SYMLINKS) => {
                return Err(denied("a link is in the way, and none is followed here. Remove the link"));
            }
            Err(Errno::LOOP) if self.resolve.contains(ResolveFlags::NO_MAGICLINKS) => {
                return Err(denied("the path leads through a link of /proc, or a loop of links"));
            }
            Err(cause) => return Err(cause.into()),
        };
        // In /proc, the worker's own memory and environment would pass for regular files.
        if fstatfs(&file)?.f_type == PROC_SUPER_MAGIC {
            return Err(denied("file calls do not reach into /proc. Run a command instead"));
        }
        Ok(file)
    }
}

pub(crate) fn check_regular(metadata: &Metadata) -> io::Result<()> {
    let what = match metadata.file_type() {
        kind if kind.is_file() => return Ok(()),
        kind if kind.is_dir() => "a folder",
        kind if kind.is_fifo() => "a FIFO",
        kind if kind.is_socket() => "a socket",
        kind if kind.is_symlink() => "a link",
        _ => "a device",
    };
    let kind = if metadata.is_dir() { io::ErrorKind::IsADirectory } else { io::ErrorKind::InvalidInput };
    Err(io::Error::new(kind, format!("it is {what}, not a regular file")))
}

/// A path to exactly this open file, for the system calls that take no descriptor.
pub(crate) fn proc_fd_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub(crate) fn is_executable(metadata: &Metadata) -> bool {
    metadata.mode() & 0o100 != 0
}

/// The umask narrows this.
fn mode(executable: bool) -> Mode {
    Mode::from_raw_mode(if executable { 0o777 } else { 0o666 })
}

pub(crate) fn denied(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}
