//! The layers of an OCI image, as image-spec's `layer.md` defines them.
//!
//! A layer is applied to the merged view of an overlay, so a whiteout is a plain removal here, and the kernel
//! records it in the upper folder.

mod apply;
mod budget;
mod name;
mod resolve;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod written;

pub(crate) use apply::apply;
