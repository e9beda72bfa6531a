//! The limits on what a layer makes.

use crate::wire::layer::LayerRules;
use crate::worker::archive::{Budget, Member, MemberKind, spans};
use crate::{Error, Result};

/// A block of the disk is 4 KiB.
const BLOCK_BITS: u32 = 12;
/// The most runs of data in one sparse file, whose map is held in memory.
const MAX_EXTENTS: usize = 1 << 20;

pub(super) struct LayerBudget<'a> {
    rules: &'a LayerRules,
    pub bytes: u64,
    pub entries: u64,
    /// Of the last entry.
    extents: usize,
}

impl<'a> LayerBudget<'a> {
    pub fn new(rules: &'a LayerRules) -> Self {
        Self { rules, bytes: 0, entries: 0, extents: 0 }
    }

    /// A file's first block came with its name.
    pub fn spend_content(&mut self, member: &Member) -> Result<()> {
        let MemberKind::File { extents, .. } = &member.kind else { return Ok(()) };
        self.spend_bytes(spans(extents, BLOCK_BITS).saturating_sub(1) << BLOCK_BITS)
    }

    pub fn spend_bytes(&mut self, count: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(count);
        if self.bytes > self.rules.max_bytes { Err(too_long(self.rules.max_bytes)) } else { Ok(()) }
    }
}

impl Budget for LayerBudget<'_> {
    fn spend_name(&mut self) -> Result<()> {
        (self.entries, self.extents) = (self.entries + 1, 0);
        if self.entries > self.rules.max_entries {
            return Err(over_limit(format!("it has more than {} files and folders", self.rules.max_entries)));
        }
        self.spend_bytes(1 << BLOCK_BITS)
    }

    fn spend_extent(&mut self, _length: u64) -> Result<()> {
        self.extents += 1;
        if self.extents > MAX_EXTENTS {
            return Err(over_limit(format!("a sparse file in it has more than {MAX_EXTENTS} holes")));
        }
        Ok(())
    }
}

pub(super) fn too_long(max_bytes: u64) -> Error {
    Error::too_large(format!("it unpacks to more than {max_bytes} bytes"))
        .with_hint("Use a smaller image, or raise image.cache in a policy")
}

pub(super) fn over_limit(cause: String) -> Error {
    Error::too_large(cause).with_hint("Use a smaller image")
}
