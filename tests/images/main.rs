//! OCI images: where they come from, the cache, and sandboxes that have one as their root.

mod fixtures;
#[path = "../support/images.rs"]
mod images;
mod root;
#[path = "../support/mod.rs"]
mod support;
