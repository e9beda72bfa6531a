//! Filling a tree from a tar archive that may be hostile. No link is followed and no mount is entered.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, linkat, mkdirat, mknodat, renameat,
    symlinkat, unlinkat, utimensat,
};
use rustix::io::Errno;

use super::budget::ArchiveBudget;
use super::folders::Folders;
use super::member::{Member, MemberKind, SECOND, skip_content, skip_padding, stored};
use super::tree::{Purpose, Tree};
use crate::error::Context;
use crate::fs::open::{PathResolver, proc_fd_path};
use crate::fs::stream::{TransferError, receive_bytes};
use crate::fs::temp_file::hidden_name;
use crate::fs::{damaged, over_disk_limit, paths};
use crate::worker::{create, remove};
use crate::{Error, Result};

/// Reads one archive to its end, into `tree`, which is open as `root`.
pub(super) fn unpack(
    archive: &mut impl BufRead,
    (tree, root): (&Tree<'_>, &File),
    budget: &mut ArchiveBudget,
) -> Result<()> {
    let unpacker = Unpacker { tree, root: PathResolver::beneath(root).on_one_mount() };
    let mut folders = Folders::default();
    while let Some(member) = next_member(archive, tree, budget)? {
        let (folder, name) = unpacker.place_of(&member.path)?;
        if tree.purpose == Purpose::Home {
            unpacker.make_way(&folder, &name, &member)?;
        }
        match (&member.kind, tree.purpose) {
            (MemberKind::Folder, _) => unpacker.make_folder(&folder, &name, &member, &mut folders)?,
            (_, Purpose::Folder) => unpacker.replace(&folder, &name, &member, archive)?,
            _ => unpacker.create(&folder, &name, &member, archive)?,
        }
    }
    // Folders come last and from the inside out, as filling one needs its rights and changes its time.
    while let Some(member) = folders.pop() {
        let (folder, name) = unpacker.place_of(&member.path)?;
        finish(&folder, &name, &member).map_err(unpacker.failed(&member.path))?;
    }
    Ok(())
}

/// Reads one archive to its end, and makes nothing.
pub(super) fn check(archive: &mut impl BufRead, tree: &Tree<'_>, budget: &mut ArchiveBudget) -> Result<()> {
    while let Some(member) = next_member(archive, tree, budget)? {
        skip_content(archive, &member)?;
    }
    Ok(())
}

/// The next member that is to be made, with plain names that are relative to the tree.
fn next_member(
    archive: &mut impl BufRead,
    tree: &Tree<'_>,
    budget: &mut ArchiveBudget,
) -> Result<Option<Member>> {
    while let Some(mut member) = Member::read(archive, budget)? {
        let is_folder = matches!(member.kind, MemberKind::Folder);
        // `tar -c .` starts with the folder itself.
        if is_folder && member.path == Path::new(".") {
            continue;
        }
        member.path = tree.relative(&member.path)?;
        if let MemberKind::HardLink(first) = &mut member.kind {
            *first = tree.relative(first)?;
        }
        if !tree.is_left_to_mount(&member.path, is_folder) {
            return Ok(Some(member));
        }
        skip_content(archive, &member)?;
    }
    Ok(None)
}

struct Unpacker<'a> {
    tree: &'a Tree<'a>,
    root: PathResolver<'a>,
}

impl Unpacker<'_> {
    /// The folder that holds `path`, and the last name.
    fn place_of(&self, path: &Path) -> Result<(File, PathBuf)> {
        let (parent, name) = paths::split(path)?;
        let parent = if parent.as_os_str().is_empty() { Path::new(".") } else { parent };
        let folder = match self.tree.purpose {
            // Not every program lists the folders.
            Purpose::Folder => self.root.make_folders(parent, &mut 0),
            _ => self.root.handle(parent, OFlags::DIRECTORY),
        };
        Ok((folder.map_err(self.failed(path))?, name.into()))
    }

    /// Removes what a new sandbox has under the member's name, unless both are folders.
    fn make_way(&self, folder: &File, name: &Path, member: &Member) -> Result<()> {
        match self.root.at(folder).handle(name, OFlags::NOFOLLOW).and_then(|found| found.metadata()) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            Err(cause) => Err(self.failed(&member.path)(cause)),
            Ok(found) if found.is_dir() && matches!(member.kind, MemberKind::Folder) => Ok(()),
            Ok(_) => remove::all(&self.tree.path.join(&member.path)),
        }
    }

    fn make_folder(&self, folder: &File, name: &Path, member: &Member, folders: &mut Folders) -> Result<()> {
        let failed = self.failed(&member.path);
        match mkdirat(folder, name, Mode::RWXU) {
            // In a new sandbox, the folders that lead to a mount are there from the start.
            Err(Errno::EXIST) => {
                self.root.at(folder).handle(name, OFlags::DIRECTORY).map_err(failed)?;
                if self.tree.purpose == Purpose::Folder {
                    return Ok(());
                }
            }
            made => made.map_err(|cause| failed(cause.into()))?,
        }
        folders.push(member);
        Ok(())
    }

    /// Takes the place of anything but a folder, in one step.
    fn replace(&self, folder: &File, name: &Path, member: &Member, archive: &mut impl BufRead) -> Result<()> {
        let hidden = hidden_name().doing("make a random name")?;
        let replaced = self.create(folder, &hidden, member, archive).and_then(|()| {
            renameat(folder, &hidden, folder, name).map_err(|cause| self.failed(&member.path)(cause.into()))
        });
        // The name is left by a failure, and by a rename onto another link to the same file.
        let _ = unlinkat(folder, &hidden, AtFlags::empty());
        replaced
    }

    /// Makes a member that is no folder, under a name that nothing has.
    fn create(&self, folder: &File, name: &Path, member: &Member, archive: &mut impl BufRead) -> Result<()> {
        let failed = self.failed(&member.path);
        let made = match &member.kind {
            MemberKind::File { size, extents } => {
                let file = self.root.at(folder).create(name, false).map_err(&failed)?;
                file.set_permissions(Permissions::from_mode(member.mode)).map_err(&failed)?;
                fill(&file, *size, extents, archive, &failed)?;
                Ok(())
            }
            MemberKind::Symlink(target) => symlinkat(target, folder, name),
            MemberKind::HardLink(first) => {
                let (first_folder, first_name) = self.place_of(first)?;
                linkat(first_folder, first_name, folder, name, AtFlags::empty())
            }
            MemberKind::Fifo => mknodat(folder, name, FileType::Fifo, Mode::empty(), 0),
            MemberKind::Folder => Err(Errno::ISDIR),
        };
        made.map_err(io::Error::from).and_then(|()| finish(folder, name, member)).map_err(failed)
    }

    fn failed(&self, path: &Path) -> impl Fn(io::Error) -> Error {
        move |cause| {
            let path = self.tree.path.join(path);
            match cause.kind() {
                ErrorKind::CrossesDevices | ErrorKind::ResourceBusy => {
                    Error::request(format!("the policy has a mount in the way of {path:?}"))
                        .with_hint("Mount it elsewhere")
                }
                _ if self.tree.purpose == Purpose::Folder => create::failed("write", &path)(cause),
                ErrorKind::StorageFull => over_disk_limit(format!("the disk has no room for {path:?}")),
                ErrorKind::OutOfMemory => Error::internal("unpack the archive", cause),
                ErrorKind::AlreadyExists => {
                    Error::request(format!("{path:?} is in it twice, or the policy has a mount in its way"))
                        .with_hint("Mount that elsewhere")
                }
                _ => damaged(format_args!("{path:?} cannot be made: {cause}")),
            }
        }
    }
}

fn fill(
    mut file: &File,
    size: u64,
    extents: &[Range<u64>],
    archive: &mut impl BufRead,
    failed: impl Fn(io::Error) -> Error,
) -> Result<()> {
    for extent in extents {
        file.seek(SeekFrom::Start(extent.start)).map_err(&failed)?;
        receive_bytes(archive, file, extent.end - extent.start, &failed).map_err(|fault| match fault {
            TransferError::Local(error) => error,
            TransferError::Stream(cause) => damaged(cause),
        })?;
    }
    file.set_len(size).map_err(failed)?;
    skip_padding(archive, stored(extents))
}

/// Sets the time, and the mode of what has none yet.
fn finish(folder: &File, name: &Path, member: &Member) -> io::Result<()> {
    match member.kind {
        MemberKind::HardLink(_) => return Ok(()),
        MemberKind::Folder | MemberKind::Fifo => {
            // By handle, since a command may have made the name a link by now.
            let handle = PathResolver::beneath(folder).handle(name, OFlags::empty())?;
            fs::set_permissions(proc_fd_path(&handle), Permissions::from_mode(member.mode))?;
        }
        MemberKind::File { .. } | MemberKind::Symlink(_) => {}
    }
    let part = |part: i128| i64::try_from(part).map_err(io::Error::other);
    let (seconds, rest) = (member.modified.div_euclid(SECOND), member.modified.rem_euclid(SECOND));
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: part(seconds)?, tv_nsec: part(rest)? },
    };
    Ok(utimensat(folder, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
