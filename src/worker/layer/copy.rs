//! Making the layer of a Dockerfile's `COPY`, `ADD` or `WORKDIR`, whose effect depends on what the image has.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use super::apply::Applier;
use super::budget::LayerBudget;
use super::name::relative;
use super::resolve::{Obstacle, find_folder};
use super::stream::{Fault, LayerStream};
use crate::fs::copy_sources::{SourceTree, now};
use crate::fs::dockerignore::Dockerignore;
use crate::fs::stream::{BUFFER, TransferError};
use crate::wire::Ids;
use crate::wire::copy::{CopyEntry, CopyKind, CopyTarget};
use crate::wire::files::read_frame_of;
use crate::wire::layer::LayerRules;
use crate::worker::archive::{Budget, Id, Member, MemberKind, Owner, skip_content};
use crate::worker::setup_layer::users_of;
use crate::{Error, ErrorCode, Result};

/// Enough of a file to hold the first header of an archive, however that is compressed.
const SNIFFED: u64 = 1 << 20;

/// For `--from`, whose layers are `root`.
pub(in crate::worker) fn copy_out(
    root: File,
    stream: impl Write,
    patterns: &[String],
    max_bytes: u64,
) -> Result<(), TransferError> {
    let mut stream = BufWriter::with_capacity(BUFFER, stream);
    SourceTree { root, ignore: Dockerignore::default(), is_context: false, max_bytes }
        .send(patterns, &mut stream)?;
    Ok(stream.flush()?)
}

/// Reads `stream` to its last frame, and returns the bytes that the layer takes.
pub(in crate::worker) fn copy_in(
    root: &File,
    stream: impl Read,
    target: &CopyTarget,
    rules: &LayerRules,
) -> Result<u64, TransferError> {
    let owner = target
        .owner
        .as_ref()
        .map(|spec| users_of(root)?.find(spec))
        .transpose()?
        .map(|account| owner_of(account.ids));
    let (applier, path) = (Applier::new(root, rules), relative(target.path.as_ref())?);
    let mut copier = Copier { root, rules, applier, path, owner, mode: target.mode, folder: None };
    if target.is_folder || real_folder(root, &copier.path)?.is_some() {
        copier.target_folder()?;
    }
    let (mut stream, mut is_file) = (BufReader::with_capacity(BUFFER, stream), false);
    while let Some(entry) = read_frame_of::<CopyEntry>(&mut stream)? {
        if is_file {
            let cause = format!("there are several sources, and {:?} is not a folder", target.path);
            return Err(Error::request(cause).with_hint("End the destination with a /").into());
        }
        let mut content = (&mut stream).take(if let CopyKind::File(size) = entry.kind { size } else { 0 });
        let mut start = Vec::new();
        if target.unpacks && entry.is_source {
            (&mut content).take(SNIFFED).read_to_end(&mut start)?;
        }
        let mut whole = start.as_slice().chain(&mut content);
        let within = |error: Error| {
            let hint = "Use a whole tar archive, plain or with gzip or zstd. COPY takes any file as it is";
            error.within(format_args!("cannot unpack {:?}", entry.path)).with_hint(hint)
        };
        if is_archive(&start, rules).map_err(within)? {
            copier.unpack(&mut whole).map_err(within)?;
        } else {
            is_file = copier.add(entry, &mut whole)?;
        }
        io::copy(&mut content, &mut io::sink())?;
    }
    copier.applier.finish_folders()?;
    Ok(copier.applier.budget.bytes)
}

struct Copier<'a> {
    root: &'a File,
    rules: &'a LayerRules,
    applier: Applier<'a>,
    /// The target's, relative to the root.
    path: PathBuf,
    owner: Option<Owner>,
    mode: Option<u32>,
    /// The target by way of no link, once it is a folder.
    folder: Option<PathBuf>,
}

impl Copier<'_> {
    /// Returns whether the entry became the target itself.
    fn add(&mut self, entry: CopyEntry, content: &mut impl BufRead) -> Result<bool> {
        let kind = match entry.kind {
            CopyKind::File(size) => {
                MemberKind::File { size, extents: Vec::from_iter((size > 0).then_some(0..size)) }
            }
            CopyKind::Folder => MemberKind::Folder,
            CopyKind::Symlink(target) => MemberKind::Symlink(target.into()),
            CopyKind::HardLink(first) => MemberKind::HardLink(first.into()),
        };
        let (owner, path) = (owner_of(entry.owner), entry.path.into());
        let member =
            Member { path, mode: entry.mode, owner, modified: entry.modified, is_whiteout: None, kind };
        self.applier.budget.spend_name()?;
        if self.folder.is_some() || matches!(member.kind, MemberKind::Folder) {
            return self.put_inside(member, content).map(|()| false);
        }
        self.make_folders(&self.path.with_file_name(""))?;
        self.put(Member { path: self.path.clone(), ..member }, content).map(|()| true)
    }

    fn unpack(&mut self, archive: impl Read) -> Result<()> {
        let fault = Fault::default();
        let unpacked = LayerStream::new(archive, self.rules.max_bytes, &fault).and_then(|mut stream| {
            while let Some(member) = stream.next_member(&mut self.applier.budget)? {
                self.put_inside(member, &mut stream.archive)?;
            }
            stream.finish().map(drop)
        });
        unpacked.map_err(|error| fault.take().map_or(error, Into::into))
    }

    /// For a member whose paths are relative to the target.
    fn put_inside(&mut self, mut member: Member, content: &mut impl BufRead) -> Result<()> {
        let name = relative(&member.path)?;
        if name.as_os_str().is_empty() {
            // A target that was there keeps its own mode and owner.
            if self.folder.is_some() || !matches!(member.kind, MemberKind::Folder) {
                return skip_content(content, &member);
            }
            return self.target_folder().and_then(|path| self.put(Member { path, ..member }, content));
        }
        let folder = self.target_folder()?;
        if let MemberKind::HardLink(first) = &mut member.kind {
            *first = folder.join(relative(first)?);
        }
        self.put(Member { path: folder.join(name), ..member }, content)
    }

    /// Unlike a layer's entry, a folder goes through a link to one, and a file takes no folder's place.
    fn put(&mut self, mut member: Member, content: &mut impl BufRead) -> Result<()> {
        match (&member.kind, real_folder(self.root, &member.path)?) {
            (MemberKind::Folder, Some(real)) if real.as_os_str().is_empty() => return Ok(()),
            (MemberKind::Folder, Some(real)) => member.path = real,
            (_, Some(real)) if real == member.path => {
                let cause = format!("a file would replace the folder {:?}", Path::new("/").join(real));
                return Err(Error::new(ErrorCode::IsAFolder, cause).with_hint("Remove the folder first"));
            }
            _ => {}
        }
        (member.owner, member.mode) = (self.owner.unwrap_or(member.owner), self.mode.unwrap_or(member.mode));
        self.applier.budget.spend_content(&member)?;
        self.applier.make(&member.path.clone(), member, content)
    }

    fn target_folder(&mut self) -> Result<PathBuf> {
        let folder = self.folder.take().map_or_else(|| self.make_folders(&self.path.clone()), Ok)?;
        Ok(self.folder.insert(folder).clone())
    }

    /// Returns the folder's path by way of no link.
    fn make_folders(&mut self, path: &Path) -> Result<PathBuf> {
        let found = find_folder(self.root, path, |obstacle, parent, name| match obstacle {
            Obstacle::Link => Ok(true),
            Obstacle::Other => Ok(false),
            Obstacle::Missing => {
                let (path, owner) = (parent.path.join(name), self.owner.unwrap_or_default());
                let folder = Member {
                    path: path.clone(),
                    mode: 0o755,
                    owner,
                    modified: now(),
                    is_whiteout: None,
                    kind: MemberKind::Folder,
                };
                self.applier.budget.spend_name()?;
                self.applier.make(&path, folder, &mut io::empty()).map(|()| true)
            }
        })?;
        let in_the_way =
            || Error::file("make the folder", Path::new("/").join(path), ErrorKind::NotADirectory);
        found.map(|place| place.path).ok_or_else(in_the_way)
    }
}

fn real_folder(root: &File, path: &Path) -> Result<Option<PathBuf>> {
    Ok(find_folder(root, path, |obstacle, _, _| Ok(matches!(obstacle, Obstacle::Link)))?
        .map(|place| place.path))
}

/// By its content and not its name, as in Docker. It fails for a compression that cannot be looked into.
fn is_archive(start: &[u8], rules: &LayerRules) -> Result<bool> {
    let fault = Fault::default();
    let mut stream = LayerStream::new(start, u64::MAX, &fault)?;
    Ok(matches!(stream.next_member(&mut LayerBudget::new(rules)), Ok(Some(_))))
}

fn owner_of(ids: Ids) -> Owner {
    let [uid, gid] = [ids.uid, ids.gid].map(|number| Id { number, is_guess: false });
    Owner { uid, gid }
}
