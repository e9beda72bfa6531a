//! From an index or a manifest to the one image for this host. OCI's formats and Docker's schema 2 differ only in
//! their media types.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::blob::parse_json;
use super::tags::listed;
use super::{BlobStore, LayerDescriptor, Source, damaged};
use crate::error::excerpt;
use crate::image::config::ExecutionParameters;
use crate::image::reference::is_digest;
use crate::{Error, Result};

/// Of indexes and of manifests.
pub(super) const MANIFEST_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
/// Each may be followed by a compression. The last two come from the image's own source or not at all.
const LAYER_TYPES: [&str; 4] = [
    "application/vnd.oci.image.layer.v1.tar",
    "application/vnd.docker.image.rootfs.diff.tar",
    "application/vnd.oci.image.layer.nondistributable.v1.tar",
    "application/vnd.docker.image.rootfs.foreign.diff.tar",
];
const COMPRESSIONS: [&str; 5] = ["", "+gzip", "+zstd", ".gzip", ".zstd"];

pub(super) const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
/// The most manifests and nested indexes that are read to find one image.
const MAX_MANIFESTS: usize = 16;
/// As in Docker.
const MAX_LAYERS: usize = 127;
const MAX_LAYER_SIZE: u64 = 1 << 40;

/// An index or a manifest.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Document {
    schema_version: Option<u64>,
    media_type: Option<String>,
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// It has no `urls`, with which an image could aim the host at any address.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    media_type: String,
    digest: String,
    size: u64,
    platform: Option<Platform>,
    artifact_type: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<ExecutionParameters>,
    rootfs: Option<RootFs>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

/// Finds this host's image in `document`, or beneath it.
pub(super) async fn resolve(store: BlobStore, mut document: Document, mut digest: String) -> Result<Source> {
    // The best candidate is last. `others` has what is there instead, for the error.
    let (mut candidates, mut others) = (Vec::new(), Vec::new());
    for _ in 0..MAX_MANIFESTS {
        document.check_type()?;
        match (document.manifests, document.config) {
            (Some(entries), None) => candidates.extend(rank(entries, &mut others)),
            (None, Some(config)) => {
                let configuration = read_configuration(&store, &config).await?;
                if configuration.platform.is_this_host() {
                    let blobs = document.layers.into_iter().flatten().map(Descriptor::into_layer);
                    return configuration.into_source(digest, blobs.collect::<Result<_>>()?, store);
                }
                others.push(configuration.platform.name());
            }
            _ => return Err(damaged("a manifest needs either `manifests` or `config`")),
        }
        let next = candidates.pop().ok_or_else(|| not_for_this_host(&others))?;
        let blob = store.open_manifest(checked(&next.digest)?).await?;
        document = parse_json("manifest", &blob.read_checked("manifest", &next.digest, next.size).await?)?;
        digest = next.digest;
    }
    Err(Error::too_large(format!(
        "its first {MAX_MANIFESTS} manifests and indexes hold no image for this host"
    )))
}

/// The entries that may lead to this host's image, with the best last.
fn rank(entries: Vec<Descriptor>, others: &mut Vec<String>) -> Vec<Descriptor> {
    let mut candidates = Vec::new();
    for entry in entries.into_iter().filter(|entry| !entry.is_attestation()) {
        match &entry.platform {
            Some(platform) if !platform.is_this_host() => others.push(platform.name()),
            _ if !MANIFEST_TYPES.contains(&entry.media_type.as_str()) => others.push(entry.media_type),
            _ => candidates.push(entry),
        }
    }
    // A variant above the baseline needs instructions that this processor may lack.
    candidates.sort_by_key(|entry| {
        match entry.platform.as_ref().map(|platform| platform.variant.as_deref()) {
            Some(None | Some("" | "v1" | "v8")) => (0, None),
            None => (1, None),
            Some(Some(variant)) => (2, Some(variant.to_owned())),
        }
    });
    candidates.truncate(MAX_MANIFESTS);
    candidates.reverse();
    candidates
}

async fn read_configuration(store: &BlobStore, config: &Descriptor) -> Result<Configuration> {
    if !CONFIG_TYPES.contains(&config.media_type.as_str()) {
        return Err(unsupported("configuration", &config.media_type));
    }
    let blob = store.open(checked(&config.digest)?).await?;
    parse_json("configuration", &blob.read_checked("configuration", &config.digest, config.size).await?)
}

impl Document {
    fn check_type(&self) -> Result<()> {
        match &self.media_type {
            _ if self.schema_version == Some(1) => Err(Error::request("Docker's schema 1 is not supported")
                .with_hint("Push the image again with a newer tool")),
            Some(media_type) if !MANIFEST_TYPES.contains(&media_type.as_str()) => {
                Err(unsupported("manifest", media_type))
            }
            _ => Ok(()),
        }
    }
}

impl Descriptor {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// Or a signature, or anything else that only describes an image.
    fn is_attestation(&self) -> bool {
        self.annotation("vnd.docker.reference.type").is_some()
            || self.platform.as_ref().is_some_and(|platform| platform.os == "unknown")
            || self.artifact_type.as_deref().is_some_and(|kind| !CONFIG_TYPES.contains(&kind))
    }

    fn into_layer(self) -> Result<(String, u64)> {
        let mut suffixes = LAYER_TYPES.iter().filter_map(|prefix| self.media_type.strip_prefix(prefix));
        if !suffixes.any(|suffix| COMPRESSIONS.contains(&suffix)) {
            return Err(unsupported("layer", &self.media_type));
        }
        Ok((self.digest, self.size))
    }
}

impl Platform {
    fn is_this_host(&self) -> bool {
        self.os == "linux" && [ARCHITECTURE, std::env::consts::ARCH].contains(&self.architecture.as_str())
    }

    fn name(&self) -> String {
        let parts = [&self.os, &self.architecture].map(|part| if part.is_empty() { "unknown" } else { part });
        let variant = self.variant.as_deref().filter(|variant| !variant.is_empty());
        Vec::from_iter(parts.into_iter().chain(variant)).join("/")
    }
}

impl Configuration {
    pub fn diff_ids(&self) -> &[String] {
        self.rootfs.as_ref().and_then(|rootfs| rootfs.diff_ids.as_deref()).unwrap_or_default()
    }

    pub fn check_layer_count(&self, count: usize) -> Result<()> {
        if count > MAX_LAYERS {
            return Err(Error::too_large(format!("it has {count} layers, and the most is {MAX_LAYERS}")));
        }
        match self.diff_ids().len() {
            listed if listed == count => Ok(()),
            listed => {
                Err(damaged(format_args!("it has {count} layers, but its configuration lists {listed}")))
            }
        }
    }

    /// `blobs` has each layer's digest and size.
    pub fn into_source(self, digest: String, blobs: Vec<(String, u64)>, store: BlobStore) -> Result<Source> {
        if !self.platform.is_this_host() {
            return Err(not_for_this_host(&[self.platform.name()]));
        }
        self.check_layer_count(blobs.len())?;
        let layer = |((digest, size), diff_id): (&(String, u64), &String)| {
            if *size > MAX_LAYER_SIZE {
                return Err(Error::too_large("one of its layers is over 1 TiB"));
            }
            Ok(LayerDescriptor {
                digest: checked(digest)?.into(),
                diff_id: checked(diff_id)?.into(),
                size: *size,
            })
        };
        let layers = blobs.iter().zip(self.diff_ids()).map(layer).collect::<Result<_>>()?;
        Ok(Source { digest, config: self.config.unwrap_or_default().try_into()?, layers, store })
    }
}

/// A digest becomes part of a path or a URL.
fn checked(digest: &str) -> Result<&str> {
    if !is_digest(digest) {
        let shown = excerpt(digest);
        return Err(Error::request(format!(
            "its digest \"{shown}\" is not sha256: and 64 lower-case hex digits"
        )));
    }
    Ok(digest)
}

fn unsupported(what: &str, media_type: &str) -> Error {
    Error::request(format!("a {what} of the type \"{}\" is not supported", excerpt(media_type)))
        .with_hint("Name a container image whose layers are tar archives: plain, gzip or zstd")
}

fn not_for_this_host(others: &[String]) -> Error {
    let has = match others {
        [] => "it holds no image".into(),
        _ => format!("it has only {}", listed(others.iter().map(String::as_str))),
    };
    Error::request(format!("this host needs an image for linux/{ARCHITECTURE}, and {has}"))
        .with_hint("Build it for this platform")
}
