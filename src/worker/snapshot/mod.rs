//! Packing folders into tar archives, and unpacking archives that may be hostile.
//!
//! `pack` and `unpack` do that for one tree. `whole` uses them for snapshots and forks, and `one_folder` for the
//! archive of any one folder.

mod budget;
mod footprint;
mod one_folder;
mod pack;
mod tree;
mod unpack;
mod whole;

pub(super) use one_folder::{receive_folder, send_folder};
pub(super) use whole::{restore, save};
