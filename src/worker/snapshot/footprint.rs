//! What an archive will take of a new sandbox, so that a save refuses what a resume has no room for.

use std::ops::Range;

use nix::unistd::{SysconfVar, sysconf};

use crate::Result;
use crate::fs::over_disk_limit;
use crate::wire::files::Capacity;
use crate::worker::archive::{Member, MemberKind, spans};

// The kernel's memory for a tmpfs, in bytes, rounded up from its slab caches.
const INODE: u64 = 896;
const DENTRY: u64 = 256;
/// A longer name has an allocation of its own.
const INLINE_NAME: u64 = 31;
/// A longer target takes a page of the disk.
const INLINE_LINK: u64 = 127;
/// A node of the XArray that indexes a file's pages, and the bits of an index that each level takes.
const INDEX_NODE: u64 = 600;
const INDEX_BITS: u32 = 6;

/// The unpacking worker's own memory, and what it keeps of each folder besides the name.
const WORKER: u64 = 8 << 20;
const FOLDER: u64 = 128;

pub(super) fn page_size() -> u64 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().and_then(|size| size.try_into().ok()).unwrap_or(4096)
}

pub(super) struct Footprint<'a> {
    capacity: &'a Capacity,
    page: u64,
    pages: u64,
    names: u64,
    /// Besides the pages.
    memory: u64,
}

impl<'a> Footprint<'a> {
    pub fn new(capacity: &'a Capacity) -> Self {
        Self { capacity, page: page_size(), pages: 0, names: 0, memory: WORKER }
    }

    pub fn add(&mut self, member: &Member) -> Result<()> {
        let name = member.path.file_name().unwrap_or_default().len() as u64;
        self.names += 1;
        self.memory += DENTRY + if name > INLINE_NAME { (name + 32).next_power_of_two() } else { 0 };
        match &member.kind {
            MemberKind::HardLink(_) => {}
            MemberKind::Fifo | MemberKind::Device => self.memory += INODE,
            MemberKind::Folder => self.memory += INODE + FOLDER + name,
            MemberKind::Symlink(target) => {
                self.memory += INODE + INLINE_LINK + 1;
                self.pages += u64::from(target.as_os_str().len() as u64 > INLINE_LINK);
            }
            MemberKind::File { extents, .. } => {
                let bits = self.page.ilog2();
                self.pages += spans(extents, bits);
                self.memory += INODE + INDEX_NODE * index_nodes(extents, bits);
            }
        }
        let Capacity { disk, memory, .. } = *self.capacity;
        if self.pages > disk.div_ceil(self.page) {
            return Err(over_disk_limit(format!(
                "in whole pages of {} bytes, the files exceed the disk limit of {disk} bytes",
                self.page
            )));
        }
        if self.pages.saturating_mul(self.page).saturating_add(self.memory) > memory {
            return Err(over_disk_limit(format!(
                "with the kernel's records of them, the files need over {memory} bytes of memory, which \
                 is all that a resume has"
            )));
        }
        Ok(())
    }

    /// For files that are not known to fit, as those on the sandbox's own disk are.
    pub fn check_names(&self) -> Result<()> {
        let most = self.capacity.inodes;
        if self.names > most {
            return Err(over_disk_limit(format!("a resume has room for only {most} files and folders")));
        }
        Ok(())
    }
}

/// The index has another level for as long as one entry does not cover the file.
fn index_nodes(extents: &[Range<u64>], page_bits: u32) -> u64 {
    let last = extents.last().map_or(0, |extent| extent.end - 1);
    let levels = (0..).map(|level| page_bits + level * INDEX_BITS);
    levels
        .take_while(|bits| last.unbounded_shr(*bits) > 0)
        .map(|bits| spans(extents, bits + INDEX_BITS))
        .sum()
}
