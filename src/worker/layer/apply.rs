//! Applying a layer that may be hostile to the tree of the layers beneath it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, Uid, chownat, linkat, mkdirat, mknodat, statat, symlinkat,
};

use super::budget::{LayerBudget, over_limit};
use super::name::{Change, relative};
use super::resolve::{Obstacle, Place, find_folder, obstacle, open_folder, resolver};
use super::stream::{Fault, LayerStream};
use super::written::{Mark, Written};
use crate::error::Origin;
use crate::fs::open::proc_fd_path;
use crate::fs::stream::TransferError;
use crate::fs::{damaged, paths};
use crate::wire::layer::{AppliedLayer, LayerRules};
use crate::worker::archive::{
    Budget, Folders, Id, Member, MemberKind, Owner, fill, set_mode, set_time, skip_content,
};
use crate::worker::remove;
use crate::{Error, Result};

/// The last id of a sandbox's range, and the one that stands for any beyond it.
const MAX_ID: u32 = 65535;
pub(super) const OVERFLOW_ID: u32 = 65534;
/// The most memory for the paths of the folders that wait for their modes and times.
const MAX_FOLDER_NAMES: usize = 64 << 20;

/// Reads `layer` to its end. Nothing else may be changing `root`, which a failure leaves half changed.
pub(crate) fn apply(
    root: &File,
    layer: impl Read,
    rules: &LayerRules,
) -> Result<AppliedLayer, TransferError> {
    let fault = Fault::default();
    let applier = Applier::new(root, rules);
    let applied = LayerStream::new(layer, rules.max_bytes, &fault).and_then(|stream| applier.run(stream));
    applied.map_err(|error| fault.take().unwrap_or_else(|| as_layers(error).into()))
}

/// The tar reader's errors speak of a snapshot.
fn as_layers(error: Error) -> Error {
    match error.origin() {
        Some(Origin::SnapshotArchive) => {
            Error::request(error.cause()).with_hint("Use a good copy of the image, or build it again")
        }
        _ => error,
    }
}

pub(super) struct Applier<'a> {
    root: &'a File,
    rules: &'a LayerRules,
    pub budget: LayerBudget<'a>,
    written: Written,
    folders: Folders,
}

impl<'a> Applier<'a> {
    pub fn new(root: &'a File, rules: &'a LayerRules) -> Self {
        Self {
            root,
            rules,
            budget: LayerBudget::new(rules),
            written: Written::default(),
            folders: Folders::default(),
        }
    }

    fn run(mut self, mut stream: LayerStream<'_>) -> Result<AppliedLayer> {
        while let Some(member) = stream.next_member(&mut self.budget)? {
            self.budget.spend_content(&member)?;
            match Change::of(&member)? {
                Change::Make(path) => {
                    self.make(&path, member, &mut stream.archive)?;
                    continue;
                }
                Change::Whiteout(path) => self.whiteout(&path, Self::hide)?,
                Change::Opaque(path) if path.as_os_str().is_empty() => {
                    self.hide_contents(self.root, &path)?
                }
                Change::Opaque(path) => self.whiteout(&path, Self::hide_contents)?,
                Change::Nothing => {}
            }
            skip_content(&mut stream.archive, &member)?;
        }
        self.finish_folders()?;
        Ok(AppliedLayer { diff_id: stream.finish()?, bytes: self.budget.bytes, entries: self.budget.entries })
    }

    pub fn make(&mut self, path: &Path, member: Member, archive: &mut impl BufRead) -> Result<()> {
        let (parent, name) = paths::split(path)?;
        let Place { handle: folder, path: parent } = self.make_parents(parent)?;
        let owner = owner_in(&folder, name, member.owner);
        let member = Member { path: parent.join(name), mode: self.mode(&member), owner, ..member };
        let (path, failed) = (&member.path, failed(&member.path));
        paths::check_limits(path)?;
        self.add_written(path)?;
        match &member.kind {
            MemberKind::Folder => return self.make_folder(&folder, name, &member),
            MemberKind::HardLink(first) => return self.make_hard_link(&folder, path, first),
            MemberKind::Device => return self.skip(&folder, path),
            MemberKind::File { size, extents } => {
                let file = replacing(&folder, path, || resolver(&folder).create(name, false))?;
                fill(&file, *size, extents, archive, &failed)?;
                // In this order, because a write and a change of owner each clear the set-id bits.
                self.set_owner(&folder, name, &member)?;
                file.set_permissions(Permissions::from_mode(member.mode)).map_err(&failed)?;
            }
            MemberKind::Symlink(target) => {
                replacing(&folder, path, || Ok(symlinkat(target, &folder, name)?))?;
                self.set_owner(&folder, name, &member)?;
            }
            MemberKind::Fifo => {
                replacing(&folder, path, || Ok(mknodat(&folder, name, FileType::Fifo, Mode::empty(), 0)?))?;
                self.set_owner(&folder, name, &member)?;
                let handle = resolver(&folder).handle(name, OFlags::empty());
                handle.and_then(|handle| set_mode(&handle, member.mode)).map_err(&failed)?;
            }
        }
        set_time(&folder, name, member.modified).map_err(failed)
    }

    /// Not every tool lists the folders. One that is implied replaces a lower layer's file, as a listed one does.
    fn make_parents(&mut self, path: &Path) -> Result<Place> {
        let found = find_folder(self.root, path, |obstacle, parent, name| {
            let at = parent.path.join(name);
            match obstacle {
                Obstacle::Link => return Ok(true),
                Obstacle::Other if self.written.has(&at) || !path.starts_with(&at) => return Ok(false),
                Obstacle::Other | Obstacle::Missing => self.budget.spend_name()?,
            }
            replacing(&parent.handle, &at, || Ok(mkdirat(&parent.handle, name, Mode::RWXU)?))?;
            let made = open_folder(&parent.handle, name);
            made.and_then(|made| set_mode(&made, 0o755)).map_err(failed(&at))?;
            self.add_written(&at).map(|()| true)
        })?;
        found.ok_or_else(|| damaged(format_args!("it needs the folder {path:?}, and a file is in the way")))
    }

    /// The overlay copies up each lower folder that leads to `path`, so those count too.
    fn add_written(&mut self, path: &Path) -> Result<()> {
        (1..self.written.add(path)).try_for_each(|_| self.budget.spend_name())
    }

    fn make_folder(&mut self, parent: &File, name: &Path, member: &Member) -> Result<()> {
        if obstacle(parent, name).map_err(failed(&member.path))?.is_some() {
            replacing(parent, &member.path, || Ok(mkdirat(parent, name, Mode::RWXU)?))?;
        }
        self.set_owner(parent, name, member)?;
        if self.rules.keeps_modes && !self.rules.keeps_owners {
            // A lower layer may have locked it, and this worker has no capability.
            open_folder(parent, name)
                .and_then(|folder| set_mode(&folder, 0o700))
                .map_err(failed(&member.path))?;
        }
        self.folders.push(member);
        if self.folders.name_bytes() > MAX_FOLDER_NAMES {
            return Err(over_limit(format!("the names of its folders are over {MAX_FOLDER_NAMES} bytes")));
        }
        Ok(())
    }

    fn make_hard_link(&mut self, folder: &File, path: &Path, first: &Path) -> Result<()> {
        let missing = || {
            damaged(format_args!("{path:?} is a hard link to {first:?}, which is not a file in the image"))
        };
        let first = relative(first)?;
        let (parent, first_name) = paths::split(&first).map_err(|_| missing())?;
        let parent = find_folder(self.root, parent, |obstacle, _, _| Ok(matches!(obstacle, Obstacle::Link)))?;
        let parent = parent.ok_or_else(missing)?;
        let first = parent.path.join(first_name);
        let mark = self.written.get(&first);
        if mark == Some(Mark::Skipped) {
            return self.skip(folder, path);
        }
        let found =
            resolver(&parent.handle).handle(first_name, OFlags::NOFOLLOW).and_then(|it| it.metadata());
        let found = found.ok().filter(|found| !found.is_dir()).ok_or_else(missing)?;
        // GNU tar writes such a link for a file that it is given twice.
        if first == path {
            return Ok(());
        }
        if mark.is_none() {
            self.written.set(&first, Mark::Linked);
            self.budget.spend_bytes(found.blocks().saturating_mul(512))?;
        }
        let name = paths::split(path)?.1;
        replacing(folder, path, || Ok(linkat(&parent.handle, first_name, folder, name, AtFlags::empty())?))
    }

    /// A device is not made, but it still takes the place of what was there.
    fn skip(&mut self, folder: &File, path: &Path) -> Result<()> {
        self.written.set(path, Mark::Skipped);
        remove_if_there(folder, path)
    }

    /// Calls `hide` with the folder that holds `path`, if there is one. What the layer's own links lead to was
    /// never at `path` in a lower layer.
    fn whiteout(&mut self, path: &Path, hide: fn(&mut Self, &File, &Path) -> Result<()>) -> Result<()> {
        let (parent, name) = paths::split(path)?;
        let found = find_folder(self.root, parent, |obstacle, parent, name| {
            Ok(matches!(obstacle, Obstacle::Link) && !self.written.has(&parent.path.join(name)))
        })?;
        found.map_or(Ok(()), |parent| hide(self, &parent.handle, &parent.path.join(name)))
    }

    /// Removes all at `path` that the layer has not written itself.
    fn hide(&mut self, parent: &File, path: &Path) -> Result<()> {
        if self.written.has(path) { self.hide_contents(parent, path) } else { remove_if_there(parent, path) }
    }

    /// Only written folders are entered, so the limit on a path's depth bounds this recursion.
    fn hide_contents(&mut self, parent: &File, path: &Path) -> Result<()> {
        let name = Path::new(path.file_name().unwrap_or(".".as_ref()));
        if self.written.get(path) == Some(Mark::Opaque)
            || obstacle(parent, name).map_err(failed(path))?.is_some()
        {
            return Ok(());
        }
        let folder = open_folder(parent, name).map_err(failed(path))?;
        for entry in fs::read_dir(proc_fd_path(&folder)).map_err(failed(path))? {
            self.hide(&folder, &path.join(entry.map_err(failed(path))?.file_name()))?;
        }
        self.add_written(path)?;
        self.written.set(path, Mark::Opaque);
        Ok(())
    }

    /// Last, because filling a folder changes its time. Of two entries for one folder, the later counts.
    pub fn finish_folders(&mut self) -> Result<()> {
        while let Some(Member { path, mode, modified, .. }) = self.folders.pop() {
            if self.written.set(&path, Mark::Finished) == Some(Mark::Finished) {
                continue;
            }
            // A later entry may have replaced it.
            if let Some(Place { handle, .. }) = find_folder(self.root, &path, |_, _, _| Ok(false))? {
                set_time(&handle, ".".as_ref(), modified)
                    .and_then(|()| set_mode(&handle, mode))
                    .map_err(failed(&path))?;
            }
        }
        Ok(())
    }

    fn mode(&self, member: &Member) -> u32 {
        let owners_rights = match member.kind {
            _ if self.rules.keeps_owners || self.rules.keeps_modes => 0,
            MemberKind::Folder => 0o700,
            _ => 0o600,
        };
        member.mode & if self.rules.keeps_set_id { 0o7777 } else { 0o1777 } | owners_rights
    }

    fn set_owner(&self, folder: &File, name: &Path, member: &Member) -> Result<()> {
        if !self.rules.keeps_owners {
            return Ok(());
        }
        let mapped = |id: Id| if id.number > MAX_ID { OVERFLOW_ID } else { id.number };
        let (uid, gid) = (Uid::from_raw(mapped(member.owner.uid)), Gid::from_raw(mapped(member.owner.gid)));
        chownat(folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
            .map_err(|cause| failed(&member.path)(cause.into()))
    }
}

/// Replaces each id that is a guess with that of the entry which has the name now.
fn owner_in(folder: &File, name: &Path, owner: Owner) -> Owner {
    let has_guess = owner.uid.is_guess || owner.gid.is_guess;
    let Some(Ok(found)) = has_guess.then(|| statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)) else {
        return owner;
    };
    let known = |id: Id, number| if id.is_guess { Id { number, is_guess: false } } else { id };
    Owner { uid: known(owner.uid, found.st_uid), gid: known(owner.gid, found.st_gid) }
}

/// Runs `make`, and if something in `folder` has the last name of `path`, removes that and runs it again.
fn replacing<T>(folder: &File, path: &Path, make: impl Fn() -> io::Result<T>) -> Result<T> {
    match make() {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => remove_if_there(folder, path)?,
        made => return made.map_err(failed(path)),
    }
    make().map_err(failed(path))
}

fn remove_if_there(folder: &File, path: &Path) -> Result<()> {
    let name = paths::split(path)?.1;
    match obstacle(folder, name).map_err(failed(path))? {
        Some(Obstacle::Missing) => Ok(()),
        _ => remove::all_in(folder, name, &shown(path)),
    }
}

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::file("unpack", shown(path), cause)
}

fn shown(path: &Path) -> PathBuf {
    Path::new("/").join(path)
}
