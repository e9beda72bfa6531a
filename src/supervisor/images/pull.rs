//! From an image's name to its layers in the cache.

use std::sync::Arc;

use super::layers::{Reserved, bytes_of};
use super::{Image, Images, reference_of, unusable};
use crate::fs::cache::Claim;
use crate::image::{ImageRecord, Layer, Reference, Source};
use crate::{Error, ErrorCode, Origin, Policy, Result};

/// How far a pull has got. A layer that is in the cache already is not reported.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PullProgress {
    /// Which layer is being fetched and unpacked, from 1.
    pub layer: usize,
    /// How many the image has.
    pub layers: usize,
    /// Of this layer so far.
    pub bytes: u64,
    /// Of this layer in all, as it is stored at its source.
    pub total_bytes: u64,
}

/// An image whose layers stay in the cache while this lives.
#[derive(Debug, Clone)]
pub(in crate::supervisor) struct CachedImage {
    pub record: ImageRecord,
    pub layers: Vec<Arc<Layer>>,
}

/// What is known of an image before any layer is touched.
pub(super) enum Found {
    Record(Box<ImageRecord>),
    Source(Arc<Source>),
}

impl Images {
    /// Pulls the [image](Policy::image) that `policy` names, within the policy's `image.cache`. It asks the registry
    /// even for a tag that is in the cache, since a tag can move, and fetches only the layers that are missing.
    /// An image that was [built](Self::build) here stays as it is.
    pub async fn pull(&self, policy: &Policy) -> Result<Image> {
        let reference = reference_of(policy)?;
        let is_built = self.record(&reference.to_string())?.is_some_and(|record| record.is_built);
        let found = match is_built || reference.digest().is_some() {
            true => self.find(policy, &reference).await?,
            false => Found::Source(self.open_source(policy, &reference).await?),
        };
        Ok(Image::from_record(&self.load(policy, &reference, found).await?.record))
    }

    /// As [`pull`](Self::pull), but an image that is in the cache is taken as it is. A sandbox does this by itself.
    pub async fn pull_if_missing(&self, policy: &Policy) -> Result<Image> {
        Ok(Image::from_record(&self.cached(policy).await?.record))
    }

    pub(in crate::supervisor) async fn cached(&self, policy: &Policy) -> Result<CachedImage> {
        let reference = reference_of(policy)?;
        self.load(policy, &reference, self.find(policy, &reference).await?).await
    }

    /// A registry is asked only for what the cache lacks. A file on the host is always looked at, since it may have
    /// been written anew.
    pub(super) async fn find(&self, policy: &Policy, reference: &Reference) -> Result<Found> {
        let record = match self.record(&reference.to_string())?.map(Box::new) {
            Some(record) if !reference.is_local() => return Ok(Found::Record(record)),
            record => record,
        };
        let source = self.open_source(policy, reference).await?;
        Ok(record
            .filter(|record| record.digest == source.digest)
            .map_or(Found::Source(source), Found::Record))
    }

    pub(super) async fn load(
        &self,
        policy: &Policy,
        reference: &Reference,
        found: Found,
    ) -> Result<CachedImage> {
        let source = match found {
            Found::Source(source) => source,
            Found::Record(record) => match self.lease(&record.layers)? {
                Some(layers) => return Ok(CachedImage { record: *record, layers }),
                None if record.is_built => {
                    let cause = format!("the cache has lost a layer of {reference}, which was built here");
                    return Err(Error::new(ErrorCode::NotFound, cause).with_hint("Build it again"));
                }
                None => self.open_source(policy, reference).await?,
            },
        };
        let mut layers = Vec::new();
        for index in 0..source.layers.len() {
            let layer = self.fetch(policy, &source, index, &layers).await;
            layers.push(layer.map_err(|error| {
                blame(reference, error.within(format_args!("cannot pull layer {} of {reference}", index + 1)))
            })?);
        }
        self.save(reference.to_string(), source.digest.clone(), source.config.clone(), layers, false).await
    }

    /// Records `layers` as the image of this name, in place of any other.
    pub(in crate::supervisor) async fn save(
        &self,
        name: String,
        digest: String,
        config: crate::image::ImageConfig,
        layers: Vec<Arc<Layer>>,
        is_built: bool,
    ) -> Result<CachedImage> {
        let (key, names) = (self.image_key(&name)?, layers.iter().map(|layer| layer.name.clone()).collect());
        let (bytes, salt) = (bytes_of(&layers), self.stockade.owner.salt);
        let record = ImageRecord { name, digest, config, layers: names, bytes, is_built, salt };
        let record = self.on_thread(move |store| store.save_image(&key, &record).map(|()| record)).await?;
        self.stockade.release_pooled(|pooled| {
            (&pooled.name, pooled.salt) == (&record.name, salt) && *pooled != record
        });
        Ok(CachedImage { record, layers })
    }

    /// `None` if one has been evicted.
    pub(super) fn lease(&self, names: &[String]) -> Result<Option<Vec<Arc<Layer>>>> {
        let store = self.store()?;
        let lease = |name: &String| match store.folder.claim(name)? {
            Claim::Ready(lease) => Ok(Some(Layer::new(name.clone(), lease)?.into())),
            _ => Ok(None),
        };
        names
            .iter()
            .map(lease)
            .collect::<std::io::Result<_>>()
            .map_err(|cause| unusable(&store.folder.real, &cause))
    }

    async fn fetch(
        &self,
        policy: &Policy,
        source: &Arc<Source>,
        index: usize,
        parents: &[Arc<Layer>],
    ) -> Result<Arc<Layer>> {
        let descriptor = &source.layers[index];
        let draft = match self.reserve_layer(parents, &descriptor.diff_id).await? {
            Reserved::Ready(layer) => return Ok(layer),
            Reserved::Missing(mut reservation) => {
                reservation.is_download = true;
                self.draft(policy, parents, reservation).await?
            }
        };
        let (source, progress, total_bytes) = (source.clone(), self.progress.clone(), descriptor.size);
        let send = move |mut stream| async move {
            let (layer, layers) = (index + 1, source.layers.len());
            let report = |bytes| {
                progress.iter().for_each(|report| report(&PullProgress { layer, layers, bytes, total_bytes }))
            };
            source.copy_layer(index, &mut stream, &report).await.map(|()| stream)
        };
        draft.unpack(Some(&descriptor.diff_id), send).await
    }

    pub(super) async fn open_source(&self, policy: &Policy, reference: &Reference) -> Result<Arc<Source>> {
        let access = self.stockade.registry_access(policy, reference);
        // Boxed, so that the future of a run with no image stays small.
        Box::pin(Source::open(reference, &access))
            .await
            .map(Arc::new)
            .map_err(|error| blame(reference, error))
    }
}

fn blame(reference: &Reference, error: Error) -> Error {
    if reference.is_local() { error.with_origin(Origin::LocalImage) } else { error }
}
