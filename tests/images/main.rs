//! OCI images: where they come from, the cache, and sandboxes that have one as their root.

#[cfg(feature = "cli")]
mod build;
#[cfg(all(feature = "cli", feature = "registry"))]
mod command;
#[cfg(all(feature = "cli", feature = "registry"))]
mod debian;
mod everyday;
mod fixtures;
mod format;
#[path = "../support/images.rs"]
mod images;
#[cfg(all(feature = "cli", feature = "registry"))]
mod options;
#[cfg(all(feature = "cli", feature = "registry"))]
mod pull;
#[cfg(all(feature = "cli", feature = "registry"))]
mod pull_cache;
#[cfg(all(feature = "cli", feature = "registry"))]
mod pull_guards;
mod root;
mod saved;
#[path = "../support/mod.rs"]
mod support;
