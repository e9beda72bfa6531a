//! OCI images: where they come from, the cache, and sandboxes that have one as their root.

mod fixtures;
#[path = "../support/images.rs"]
mod images;
#[path = "../support/mod.rs"]
mod support;
