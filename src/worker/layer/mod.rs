//! The layers of an OCI image, as image-spec's `layer.md` defines them.
//!
//! A layer is applied to the merged view of an overlay, so a whiteout is a plain removal here, and the kernel
//! records it in the upper folder. `diff` makes a layer from a sandbox's changes, also from the merged view.

mod apply;
mod budget;
mod copy;
mod diff;
mod name;
mod owners;
mod pristine;
mod resolve;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod written;

pub(crate) use apply::apply;
pub(super) use copy::{copy_in, copy_out};
pub(super) use diff::send_changes;
pub(super) use pristine::answer_listings;
