//! Filling a tree from a tar archive that may be hostile. No link is followed and no mount is entered.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, linkat, mkdirat, mknodat, renameat, symlinkat, unlinkat};
use rustix::io::Errno;

use super::budget::ArchiveBudget;
use super::tree::{PLAIN_MODE, Purpose, Tree};
use crate::error::Context;
use crate::fs::open::PathResolver;
use crate::fs::temp_file::hidden_name;
use crate::fs::{damaged, over_disk_limit, paths};
use crate::worker::archive::{Folders, Member, MemberKind, fill, set_mode, set_time, skip_content};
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
        if matches!(member.kind, MemberKind::Device) {
            return Err(damaged("it holds a device, or another kind of member that is not supported"));
        }
        member.mode &= PLAIN_MODE;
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
            MemberKind::Device => Err(Errno::PERM),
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

/// Sets the time, and the mode of what has none yet.
fn finish(folder: &File, name: &Path, member: &Member) -> io::Result<()> {
    match member.kind {
        MemberKind::HardLink(_) => return Ok(()),
        MemberKind::Folder | MemberKind::Fifo => {
            set_mode(&PathResolver::beneath(folder).handle(name, OFlags::empty())?, member.mode)?;
        }
        _ => {}
    }
    set_time(folder, name, member.modified)
}
