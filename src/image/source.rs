//! Where an image comes from: a registry, an OCI layout, or an archive of `docker save`.
//!
//! The host reads only manifests and configurations, each bounded and checked against its digest. Layers pass
//! through unopened.

mod archive;
mod blob;
mod layout;
mod manifest;
#[cfg(feature = "registry")]
mod registry;
mod tags;
#[cfg(test)]
mod tests;

use std::fmt;

use archive::Archive;
use blob::Blob;
use layout::Layout;
#[cfg(feature = "registry")]
use registry::Registry;
use tokio::io::AsyncWrite;

use super::{ImageConfig, Reference};
use crate::fs::stream::TransferError;
use crate::{Error, Policy, Result};

/// An image whose manifest and configuration have been read.
pub(crate) struct Source {
    /// Of the manifest for this platform. For a docker archive, of the configuration.
    pub digest: String,
    pub config: ImageConfig,
    /// The lowest first.
    pub layers: Vec<LayerDescriptor>,
    store: BlobStore,
}

#[derive(Debug, Clone)]
pub(crate) struct LayerDescriptor {
    /// Of the blob, which may be compressed.
    pub digest: String,
    /// Of the tar archive in it.
    pub diff_id: String,
    /// Of the blob.
    pub size: u64,
}

/// What a pull may reach, and as whom.
#[derive(Clone)]
#[cfg_attr(not(feature = "registry"), allow(dead_code))]
pub(crate) struct RegistryAccess {
    /// Its `allow_private` hosts may be reached, also by plain HTTP.
    pub policy: Policy,
    pub uses_docker_credentials: bool,
    /// Each is a registry, a user and a password. They come before Docker's.
    pub credentials: Vec<(String, String, String)>,
    /// The operator chose the registry, so it may be private or on loopback.
    pub is_name_trusted: bool,
}

enum BlobStore {
    Layout(Layout),
    Archive(Archive),
    #[cfg(feature = "registry")]
    Registry(Box<Registry>),
}

impl Source {
    #[cfg_attr(not(feature = "registry"), expect(unused_variables))]
    pub async fn open(reference: &Reference, access: &RegistryAccess) -> Result<Self> {
        let opened = match reference {
            Reference::Layout { folder, tag } => layout::open(folder, tag.as_deref()).await,
            Reference::Archive { file, tag } => archive::open(file, tag.as_deref()).await,
            #[cfg(feature = "registry")]
            Reference::Registry(reference) => registry::open(reference, access).await,
            #[cfg(not(feature = "registry"))]
            Reference::Registry(_) => Err(Error::request("this build of Stockade has no registry client")
                .with_hint("Build it with the feature `registry`, or name oci:DIR or docker-archive:FILE")),
        };
        opened.map_err(|error| error.within(format_args!("cannot pull {reference}")))
    }

    /// Streams a layer's blob as it is, and tells `progress` the bytes so far.
    pub async fn copy_layer(
        &self,
        index: usize,
        to: &mut (impl AsyncWrite + Unpin + Send),
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(), TransferError> {
        let layer = self
            .layers
            .get(index)
            .ok_or_else(|| Error::internal("copy a layer", "there is no such layer"))?;
        self.store.open(&layer.digest).await?.copy(&layer.digest, layer.size, to, progress).await
    }
}

impl BlobStore {
    async fn open(&self, digest: &str) -> Result<Blob> {
        match self {
            Self::Layout(layout) => layout.blob(digest).map(Blob::File),
            Self::Archive(archive) => archive.blob(digest).map(Blob::File),
            #[cfg(feature = "registry")]
            Self::Registry(registry) => registry.blob(digest).await.map(Blob::Http),
        }
    }

    /// A registry keeps manifests apart from other blobs.
    async fn open_manifest(&self, digest: &str) -> Result<Blob> {
        #[cfg(feature = "registry")]
        if let Self::Registry(registry) = self {
            return registry.manifest(digest).await.map(Blob::Http);
        }
        self.open(digest).await
    }
}

/// For an image that breaks its specification, or does not match its digests.
fn damaged(why: impl fmt::Display) -> Error {
    Error::request(format!("the image is damaged: {why}")).with_hint("Build, push or save it again")
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("digest", &self.digest).finish_non_exhaustive()
    }
}

impl fmt::Debug for RegistryAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryAccess")
            .field("uses_docker_credentials", &self.uses_docker_credentials)
            .field("is_name_trusted", &self.is_name_trusted)
            .finish_non_exhaustive()
    }
}
