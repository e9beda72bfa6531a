//! Tenants' images: `pattern` says which a tenant may name, and `pulls` bounds how they get into its cache.

mod pattern;
mod pulls;

pub(super) use pattern::{ImagePattern, RegistryName};
pub(super) use pulls::{Pulls, provide, refresh};

use super::audience::Audience;
use super::failure::audience;

/// Whose images the service has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ImageCache {
    /// Each tenant's own, in the state folder.
    PerTenant,
    /// Those of the user who started the local engine, as `stockade image` has them.
    Callers,
}

/// Whether the image with this canonical name is a path on the host.
pub(super) fn is_local(name: &str) -> bool {
    name.starts_with("oci:") || name.starts_with("docker-archive:")
}

/// Whether the client may see this canonical name.
pub(super) fn is_shown(name: &str) -> bool {
    audience() == Audience::Parent || !is_local(name)
}
