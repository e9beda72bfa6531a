//! The tar format, which snapshots and the layers of images share.
//!
//! The tar crate's own reader cannot take a line break in a long name, and fills holes with zeros.

mod content;
mod folders;
mod member;
mod read;
mod source;
mod sparse;
mod write;

pub(super) use content::{fill, set_mode, set_time, skip_content};
pub(super) use folders::Folders;
pub(super) use member::{BLOCK, END, Id, Member, MemberKind, Owner};
pub(super) use read::Budget;
pub(super) use source::{Unlocked, extents_of, link_target, modified_at, write_content};
pub(super) use sparse::spans;
pub(super) use write::compressor;
