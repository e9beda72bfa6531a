//! Writing the changes of an overlay as a layer, by comparing it with a pristine one. Commands are paused.
//!
//! No worker can see an overlay's upper folder. But a change copies an entry up, with each folder that leads to
//! it, and a copy has a new ctime. So an unchanged folder is not entered, and the image's size costs nothing.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::budget::LayerBudget;
use super::name::{is_ambiguous, whiteout_of};
use super::owners::owner_of;
use super::pristine::{Listing, Pristine, Stamp, list};
use super::resolve::{open_folder, resolver};
use crate::error::Context;
use crate::fs::open::proc_fd_path;
use crate::fs::paths;
use crate::fs::stream::{BUFFER, TransferError, shrank};
use crate::wire::Channel;
use crate::wire::layer::{DiffRequest, LayerRules, VisibleIds};
use crate::worker::archive::{
    Budget, END, Member, MemberKind, Owner, Unlocked, compressor, extents_of, link_target, modified_at,
    write_content,
};
use crate::{Error, Result};

/// The socket to the pristine sandbox's worker comes in on `stream`, and the layer goes out.
pub(in crate::worker) fn send_changes(
    stream: &UnixStream,
    root: &File,
    request: &DiffRequest,
) -> Result<(), TransferError> {
    let received = Channel::from(OwnedFd::from(stream.try_clone()?)).receive::<()>()?;
    let socket = received.and_then(|mut received| received.fds.pop());
    let pristine =
        Pristine(socket.ok_or("it is missing").doing("take the pristine sandbox's socket")?.into());
    if request.is_compressed {
        write_changes(compressor(stream)?, root, pristine, request)?.finish()?;
    } else {
        write_changes(BufWriter::with_capacity(BUFFER, stream), root, pristine, request)?.flush()?;
    }
    Ok(())
}

fn write_changes<W: Write>(
    out: W,
    root: &File,
    pristine: Pristine,
    request: &DiffRequest,
) -> Result<W, TransferError> {
    let mut diff = Diff {
        archive: Counted { inner: out, count: 0 },
        request,
        pristine,
        budget: LayerBudget::new(&request.rules),
        waiting: Vec::new(),
        first_names: HashMap::new(),
        buffer: vec![0; BUFFER],
    };
    diff.add_contents(Path::new(""), root, true)?;
    diff.archive.write_all(&END)?;
    diff.check_length()?;
    Ok(diff.archive.inner)
}

struct Diff<'a, W> {
    archive: Counted<W>,
    request: &'a DiffRequest,
    pristine: Pristine,
    /// The same as the layer will be applied under, so that one which is written can be applied.
    budget: LayerBudget<'a>,
    /// The folders on the way here that are as they were. They are written only ahead of a change in them.
    waiting: Vec<Member>,
    /// For files with several names, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Diff<'_, W> {
    /// The limit on a path's depth bounds this recursion.
    fn add_contents(&mut self, path: &Path, folder: &File, was_folder: bool) -> Result<(), TransferError> {
        let (now, _unlocked) = match unlocking(folder, 0o500, list) {
            // The plan's own mount point changed it, and the guest cannot enter it either.
            Err(_)
                if was_folder && self.leads_to_planned(path) && open_folder(folder, "".as_ref()).is_err() =>
            {
                return Ok(());
            }
            listed => listed.map_err(unreadable(path))?,
        };
        let before = if was_folder { self.pristine.list(path)? } else { Listing::new() };
        for (name, _) in before.iter().filter(|(name, stamp)| stamp.is_some() && !now.contains_key(*name)) {
            self.add_whiteout(&path.join(name))?;
        }
        for (name, now) in &now {
            let (Some(now), before) = (now, before.get(name).copied().flatten()) else { continue };
            if !before.is_some_and(|before| self.is_unchanged(now, &before)) {
                let path = path.join(name);
                let handle =
                    resolver(folder).handle(name.as_ref(), OFlags::NOFOLLOW).map_err(unreadable(&path))?;
                self.add(&path, &handle, before)?;
            }
        }
        Ok(())
    }

    /// A renamed folder puts other files at old paths, and many files share one ctime. Without host root no
    /// folder of the image can be renamed, and each mount gives folders other inode numbers.
    fn is_unchanged(&self, now: &Stamp, before: &Stamp) -> bool {
        let has_any_inode = now.is_folder() && matches!(self.request.ids, VisibleIds::None { .. });
        *now == Stamp { inode: if has_any_inode { now.inode } else { before.inode }, ..*before }
    }

    fn add(&mut self, path: &Path, handle: &File, before: Option<Stamp>) -> Result<(), TransferError> {
        paths::check_limits(path)?;
        let metadata = handle.metadata().map_err(unreadable(path))?;
        // A new sandbox writes this file or link anew.
        if before.is_some() && !metadata.is_dir() && self.is_planned(path) {
            return Ok(());
        }
        self.check_place(path, metadata.is_dir())?;
        let owner = owner_of(self.request.ids, handle, &metadata);
        let (mode, modified) = (metadata.mode() & 0o7777, modified_at(&metadata));
        let is_whiteout = is_ambiguous(path).then_some(false);
        let member = |kind| Member { path: path.into(), mode, owner, modified, is_whiteout, kind };
        if metadata.is_dir() {
            return self.add_folder(member(MemberKind::Folder), handle, Stamp::of(&metadata), before);
        }
        let kind = match self.first_name(path, &metadata) {
            Some(first) => MemberKind::HardLink(first),
            None if metadata.is_symlink() => {
                MemberKind::Symlink(link_target(handle).map_err(unreadable(path))?)
            }
            None if metadata.is_file() => return self.add_file(path, handle, &metadata, member),
            // The filter lets a guest make no device.
            None => MemberKind::Fifo,
        };
        self.write(&member(kind))
    }

    fn add_folder(
        &mut self,
        member: Member,
        handle: &File,
        now: Stamp,
        before: Option<Stamp>,
    ) -> Result<(), TransferError> {
        let path = member.path.clone();
        // Making a mount point gives its folder another time in each sandbox.
        let is_as_before = before.is_some_and(|before| {
            now.access == before.access && (now.modified == before.modified || self.leads_to_planned(&path))
        });
        if is_as_before {
            self.waiting.push(member)
        } else {
            self.write(&member)?
        }
        self.add_contents(&path, handle, before.is_some_and(|before| before.is_folder()))?;
        self.waiting.pop_if(|last| last.path == path);
        Ok(())
    }

    fn add_file(
        &mut self,
        path: &Path,
        handle: &File,
        metadata: &Metadata,
        member: impl Fn(MemberKind) -> Member,
    ) -> Result<(), TransferError> {
        let opened = unlocking(handle, 0o400, |handle| File::open(proc_fd_path(handle)));
        let (file, _) = opened.map_err(unreadable(path))?;
        let extents =
            extents_of((&file, metadata), &mut LayerBudget::new(&self.request.rules), unreadable(path))?;
        self.write(&member(MemberKind::File { size: metadata.len(), extents: extents.clone() }))?;
        write_content(&mut self.archive, (&file, &extents), &mut self.buffer, unreadable(path), || {
            Err(shrank(path))
        })
    }

    fn add_whiteout(&mut self, path: &Path) -> Result<(), TransferError> {
        if self.is_planned(path) {
            return Ok(());
        }
        self.write(&Member {
            path: whiteout_of(path),
            mode: 0,
            owner: Owner::default(),
            modified: 0,
            is_whiteout: is_ambiguous(path).then_some(true),
            kind: MemberKind::File { size: 0, extents: Vec::new() },
        })
    }

    /// `None` unless the file has been written under another name.
    fn first_name(&mut self, path: &Path, metadata: &Metadata) -> Option<PathBuf> {
        if metadata.nlink() < 2 {
            return None;
        }
        let first = self.first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| path.into());
        (first != path).then(|| first.clone())
    }

    fn write(&mut self, member: &Member) -> Result<(), TransferError> {
        for member in std::mem::take(&mut self.waiting).iter().chain([member]) {
            let spent = self.budget.spend_name().and_then(|()| self.budget.spend_content(member));
            spent.map_err(|_| no_room(&self.request.rules))?;
            member.write(&mut self.archive, Path::new(""))?;
        }
        Ok(self.check_length()?)
    }

    fn check_length(&self) -> Result<()> {
        let most = self.request.rules.max_bytes;
        if self.archive.count > most { Err(no_room(&self.request.rules)) } else { Ok(()) }
    }

    /// A command can move a mount away with the folder that holds it, but a new sandbox puts it back.
    fn check_place(&self, path: &Path, is_folder: bool) -> Result<()> {
        match self.planned().find(|at| path.starts_with(at) || at.starts_with(path) && !is_folder) {
            Some(at) => {
                let [path, at] = [path, at].map(|path| Path::new("/").join(path));
                Err(Error::request(format!("{path:?} is in the way of {at:?}, which a new sandbox mounts"))
                    .with_hint("Rename it"))
            }
            None => Ok(()),
        }
    }

    fn planned(&self) -> impl Iterator<Item = &Path> {
        self.request.planned.iter().map(Path::new)
    }

    fn is_planned(&self, path: &Path) -> bool {
        self.planned().any(|at| at == path)
    }

    fn leads_to_planned(&self, path: &Path) -> bool {
        self.planned().any(|at| at.starts_with(path))
    }
}

/// Runs `read`, and if that is denied, again with `rights` added. A change of mode would copy a lower file up.
fn unlocking<T>(
    handle: &File,
    rights: u32,
    read: impl Fn(&File) -> io::Result<T>,
) -> io::Result<(T, Option<Unlocked<'_>>)> {
    match read(handle) {
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            let unlocked = Unlocked::new(handle, &handle.metadata()?, rights).map_err(|_| cause)?;
            Ok((read(handle)?, unlocked))
        }
        read => Ok((read?, None)),
    }
}

fn no_room(LayerRules { max_bytes, max_entries, .. }: &LayerRules) -> Error {
    Error::too_large(format!(
        "the changes are over the {max_bytes} bytes that the image leaves in the cache, or {max_entries} entries"
    ))
    .with_hint("Remove some files, or raise image.cache in the policy")
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::file("read", Path::new("/").join(path), cause)
}

struct Counted<W> {
    inner: W,
    count: u64,
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|count| self.count += *count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
