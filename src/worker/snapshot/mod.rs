//! Packing the workspace into an archive, and unpacking one that may be hostile.

mod budget;
mod folders;
mod footprint;
mod member;
mod pack;
mod unpack;

pub(super) use pack::pack;
pub(super) use unpack::unpack;
