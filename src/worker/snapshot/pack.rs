//! Writing a tree as a tar archive. The host, or a command that is not paused, may be changing it.
//!
//! Each name is looked up once, without following a link. All else is done through that handle.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::budget::ArchiveBudget;
use super::footprint::Footprint;
use super::tree::{PLAIN_MODE, Purpose, Tree};
use crate::fs::open::{PathResolver, proc_fd_path};
use crate::fs::paths;
use crate::fs::stream::{BUFFER, TransferError, shrank};
use crate::worker::archive::{
    Budget, END, Member, MemberKind, Owner, Unlocked, extents_of, link_target, modified_at, write_content,
};

/// Writes one whole archive of `tree`, which is open as `root`. Returns whether each of its mounts was found in
/// its place. `footprint` is for an archive that has to fit a new sandbox.
pub(super) fn pack(
    archive: &mut impl Write,
    (tree, root): (&Tree<'_>, &File),
    budget: &mut ArchiveBudget,
    footprint: Option<&mut Footprint<'_>>,
) -> Result<bool, TransferError> {
    let mut packer = Packer {
        archive,
        tree,
        budget,
        footprint,
        unmet_mounts: tree.mounts().collect(),
        first_names: HashMap::new(),
        buffer: vec![0; BUFFER],
    };
    let top = Path::new("");
    packer.add_contents(top, root, &root.metadata().map_err(tree.unreadable(top))?)?;
    packer.archive.write_all(&END)?;
    Ok(packer.unmet_mounts.is_empty())
}

struct Packer<'a, 'b, W: Write> {
    archive: W,
    tree: &'a Tree<'a>,
    budget: &'a mut ArchiveBudget,
    footprint: Option<&'a mut Footprint<'b>>,
    /// The mounts that have not been found in their places.
    unmet_mounts: Vec<&'a Path>,
    /// For files with several names, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<'_, '_, W> {
    /// The limit on a path's depth bounds this recursion.
    fn add_contents(&mut self, path: &Path, folder: &File, metadata: &Metadata) -> Result<(), TransferError> {
        let _unlocked = self.unlock(folder, metadata, 0o500).map_err(self.tree.unreadable(path))?;
        let mut listed = Vec::new();
        for entry in fs::read_dir(proc_fd_path(folder)).map_err(self.tree.unreadable(path))? {
            self.budget.spend_name()?;
            listed.push(entry.map_err(self.tree.unreadable(path))?.file_name());
        }
        listed.sort_unstable();
        // A name that is removed and made again can be listed twice.
        listed.dedup();
        for name in listed {
            let path = path.join(&name);
            match PathResolver::beneath(folder).on_one_mount().handle(name.as_ref(), OFlags::NOFOLLOW) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                Err(cause) if cause.kind() == ErrorKind::CrossesDevices => {
                    self.unmet_mounts.retain(|at| !at.starts_with(&path));
                }
                handle => self.add(&path, &handle.map_err(self.tree.unreadable(&path))?)?,
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, handle: &File) -> Result<(), TransferError> {
        paths::check_limits(path)?;
        let metadata = handle.metadata().map_err(self.tree.unreadable(path))?;
        let modified = modified_at(&metadata);
        let member = |kind| Member {
            path: path.into(),
            mode: metadata.mode() & PLAIN_MODE,
            owner: Owner::default(),
            modified,
            is_whiteout: None,
            kind,
        };
        let kind = metadata.file_type();
        if self.tree.is_cache(path) || self.tree.is_left_to_mount(path, kind.is_dir()) {
            return Ok(());
        }
        if kind.is_dir() {
            self.write(&member(MemberKind::Folder))?;
            return self.add_contents(path, handle, &metadata);
        }
        if !(kind.is_file() || kind.is_symlink() || kind.is_fifo()) {
            return Ok(());
        }
        if metadata.nlink() > 1 {
            let first =
                self.first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| path.into());
            if first != path {
                let link = member(MemberKind::HardLink(first.clone()));
                return self.write(&link);
            }
        }
        if kind.is_fifo() {
            return self.write(&member(MemberKind::Fifo));
        }
        if kind.is_symlink() {
            let target = link_target(handle).map_err(self.tree.unreadable(path))?;
            return self.write(&member(MemberKind::Symlink(target)));
        }
        let opened =
            self.unlock(handle, &metadata, 0o400).and_then(|_unlocked| File::open(proc_fd_path(handle)));
        let file = opened.map_err(self.tree.unreadable(path))?;
        let extents = extents_of((&file, &metadata), self.budget, self.tree.unreadable(path))?;
        self.write(&member(MemberKind::File { size: metadata.len(), extents: extents.clone() }))?;
        let on_shrink = || match self.tree.purpose {
            Purpose::Folder => Err(shrank(&self.tree.path.join(path))),
            _ => Ok(()),
        };
        write_content(
            &mut self.archive,
            (&file, &extents),
            &mut self.buffer,
            self.tree.unreadable(path),
            on_shrink,
        )
    }

    fn write(&mut self, member: &Member) -> Result<(), TransferError> {
        self.tree.check_place(member)?;
        if let Some(footprint) = &mut self.footprint {
            footprint.add(member)?;
        }
        Ok(member.write(&mut self.archive, self.tree.prefix())?)
    }

    fn unlock<'a>(
        &self,
        handle: &'a File,
        metadata: &Metadata,
        rights: u32,
    ) -> io::Result<Option<Unlocked<'a>>> {
        if self.tree.may_unlock { Unlocked::new(handle, metadata, rights) } else { Ok(None) }
    }
}
