//! Making and removing the cache's layers, each in a sandbox of its own that runs nothing but a worker.

use std::io::ErrorKind;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Images, unusable};
use crate::error::Context;
use crate::fs::cache::{Claim, Lease, unless_absent};
use crate::fs::stream::TransferError;
use crate::image::{Layer, LayerRecord, StepKey, Store};
use crate::policy::units::show_size;
use crate::supervisor::files::LONGEST_TICK;
use crate::wire::files::FileCall;
use crate::wire::layer::{AppliedLayer, LayerRules};
use crate::wire::{ImagePlan, ImagePurpose, LAYER_FILES, LAYER_WORK, MAX_LAYERS, decode};
use crate::{Error, ErrorCode, Policy, Result, Sandbox};

const POLL: Duration = Duration::from_millis(10);
/// For each tenant, of those that it downloads and of the others. Each can fill the room that its image has left in the cache.
const MAX_UNPACKING: usize = 2;
const MAX_ENTRIES: u64 = 4_000_000;
const MAX_REPLY: u64 = 64 << 10;

pub(in crate::supervisor) enum LayerSlot {
    Ready(Arc<Layer>),
    Missing(Box<Draft>),
}

/// A [`LayerSlot`] that has no sandbox yet, and so keeps no other layer waiting.
pub(super) enum Reserved {
    Ready(Arc<Layer>),
    Missing(Reservation),
}

pub(super) struct Reservation {
    name: String,
    lease: Lease,
    /// A slow registry then keeps no fork or build waiting.
    pub is_download: bool,
}

/// A layer that this caller alone is making. If it is dropped, the next eviction clears it away.
pub(in crate::supervisor) struct Draft {
    images: Images,
    name: String,
    parent: Option<String>,
    sandbox: Sandbox,
    limit: u64,
    pub(super) rules: LayerRules,
    state_since: Option<u64>,
    pub(super) step: Option<StepKey>,
    lease: Lease,
    _slot: OwnedSemaphorePermit,
}

impl Images {
    /// The layer that `key` names on top of `parents`. It waits while another caller is making that.
    pub(in crate::supervisor) async fn claim_layer(
        &self,
        policy: &Policy,
        parents: &[Arc<Layer>],
        key: &(impl Serialize + Sync),
    ) -> Result<LayerSlot> {
        Ok(match self.reserve_layer(parents, key).await? {
            Reserved::Ready(layer) => LayerSlot::Ready(layer),
            Reserved::Missing(reservation) => {
                LayerSlot::Missing(self.draft(policy, parents, reservation).await?)
            }
        })
    }

    pub(super) async fn reserve_layer(
        &self,
        parents: &[Arc<Layer>],
        key: &(impl Serialize + Sync),
    ) -> Result<Reserved> {
        if parents.len() >= MAX_LAYERS {
            return Err(Error::too_large(format!(
                "an image has at most {MAX_LAYERS} layers, with those of forks"
            )));
        }
        let (store, parent) = (self.store()?, parents.last().map(|layer| layer.name.clone()));
        let (name, unusable) =
            (self.key(&("layer", &parent, key))?, |cause| unusable(&store.folder.real, &cause));
        loop {
            match store.folder.claim(&name).map_err(unusable)? {
                Claim::Ready(lease) => {
                    return Ok(Reserved::Ready(Layer::new(name, lease).map_err(unusable)?.into()));
                }
                Claim::Missing(lease) => {
                    return Ok(Reserved::Missing(Reservation { name, lease, is_download: false }));
                }
                Claim::Busy => tokio::time::sleep(POLL).await,
            }
        }
    }

    pub(super) async fn draft(
        &self,
        policy: &Policy,
        parents: &[Arc<Layer>],
        Reservation { name, lease, is_download }: Reservation,
    ) -> Result<Box<Draft>> {
        let (store, parent) = (self.store()?, parents.last().map(|layer| layer.name.clone()));
        let unusable = |cause| unusable(&store.folder.real, &cause);
        let slot = self.unpack_slots(is_download).acquire_owned().await.doing("wait to unpack a layer")?;
        // Before as well as after. Otherwise a caller that always cancels would fill the disk.
        let limit = policy.image_table().cache();
        self.evict(limit).await?;
        let purpose = ImagePurpose::Unpack(store.draft(&name).map_err(unusable)?);
        let (sandbox, lease) = self.sandbox_on_draft(plan(&store, parents, purpose), lease).await?;
        let rules = self.rules_over(policy, parents);
        Ok(Box::new(Draft {
            images: self.clone(),
            name,
            parent,
            sandbox,
            limit,
            rules,
            state_since: None,
            step: None,
            lease,
            _slot: slot,
        }))
    }

    /// For a layer on top of `parents`.
    pub(in crate::supervisor) fn rules_over(&self, policy: &Policy, parents: &[Arc<Layer>]) -> LayerRules {
        LayerRules {
            max_bytes: policy.image_table().cache().saturating_sub(bytes_of(parents)),
            max_entries: MAX_ENTRIES,
            keeps_owners: self.stockade.engine.planner.has_host_root,
            keeps_modes: false,
            keeps_set_id: false,
        }
    }

    /// A sandbox that has `layers` as its workspace, for its worker to read. Its upper is a draft under a `key` that
    /// nothing else has, which the first eviction after the lease's end clears away.
    pub(super) async fn view(
        &self,
        layers: &[Arc<Layer>],
        key: &(impl Serialize + Sync),
    ) -> Result<(Sandbox, Lease)> {
        let (store, name) = (self.store()?, self.key(&("view", key))?);
        let unusable = |cause| unusable(&store.folder.real, &cause);
        let lease = loop {
            match store.folder.claim(&name).map_err(unusable)? {
                Claim::Missing(lease) => break lease,
                // An eviction has taken the new lock first.
                _ => tokio::time::sleep(POLL).await,
            }
        };
        let purpose = ImagePurpose::Unpack(store.draft(&name).map_err(unusable)?);
        self.sandbox_on_draft(plan(&store, layers, purpose), lease).await
    }

    /// Returns the bytes that are left, which are over `limit` only if no layer could go.
    pub(super) async fn evict(&self, limit: u64) -> Result<u64> {
        let evict = || {
            let owner = self.stockade.owner.clone();
            self.on_thread(move |store| store.evict(owner.prefix(), owner.salt, limit))
        };
        let mut total = evict().await?;
        if total > limit {
            self.release_unused();
            total = evict().await?;
        }
        // What cannot be removed now must not keep every other image out.
        if let Err(error) = self.empty_trash().await {
            tracing::warn!(error = error.to_string(), "cannot remove an unused layer");
        }
        Ok(total)
    }

    pub(super) async fn empty_trash(&self) -> Result<()> {
        let (store, tenant) = (self.store()?, self.tenant().to_owned());
        for name in self.on_thread(move |store| store.trash(&tenant)).await? {
            // The lock keeps a second process from working on the same one.
            let Some(_lock) = store.folder.open_folder(&name).ok().filter(|folder| folder.try_lock().is_ok())
            else {
                continue;
            };
            if !store.folder.path(&name).exists() {
                continue;
            }
            self.remove_parts(&name, &[LAYER_FILES, LAYER_WORK]).await?;
            unless_absent(std::fs::remove_dir(store.folder.path(&name)))
                .map_err(|cause| unusable(&store.folder.real, &cause))?;
        }
        Ok(())
    }

    /// Has a worker remove these folders of one entry in the cache.
    async fn remove_parts(&self, name: &str, parts: &[&str]) -> Result<()> {
        let plan = plan(&*self.store()?, &[], ImagePurpose::Remove(name.into()));
        let sandbox = self.sandbox_for(plan).await?;
        for part in parts {
            sandbox
                .remove_all(part)
                .await
                .or_else(|error| if error.code() == ErrorCode::NotFound { Ok(()) } else { Err(error) })?;
        }
        sandbox.stop().await;
        Ok(())
    }

    /// Init opens the draft by its name. So the lease lasts until it has, even if this future is dropped: otherwise it
    /// could mount the draft of the next caller.
    async fn sandbox_on_draft(&self, plan: ImagePlan, lease: Lease) -> Result<(Sandbox, Lease)> {
        let images = self.clone();
        let built = tokio::spawn(async move { Ok((images.sandbox_for(plan).await?, lease)) });
        built.await.doing("make a sandbox for a layer")?
    }

    async fn sandbox_for(&self, plan: ImagePlan) -> Result<Sandbox> {
        self.stockade.create(&self.stockade.engine.planner.for_layer(plan)?).await?.built().await
    }

    fn unpack_slots(&self, is_download: bool) -> Arc<Semaphore> {
        let mut slots =
            self.stockade.engine.images.unpack_slots.lock().unwrap_or_else(PoisonError::into_inner);
        slots
            .entry((self.tenant().into(), is_download))
            .or_insert_with(|| Semaphore::new(MAX_UNPACKING).into())
            .clone()
    }
}

impl Draft {
    /// For a sandbox's state, which keeps its modes exactly, and is discarded once nothing uses it.
    pub(super) fn for_state(self) -> Self {
        let since = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(LONGEST_TICK).as_nanos();
        let rules = LayerRules { keeps_modes: true, ..self.rules };
        Self { rules, state_since: Some(since.try_into().unwrap_or(0)), ..self }
    }

    /// Has a worker apply the OCI layer that `send` writes, and puts the result in the cache. With `diff_id`, the
    /// uncompressed layer must have that digest.
    pub async fn unpack<F>(
        self,
        diff_id: Option<&str>,
        send: impl FnOnce(UnixStream) -> F + Send + 'static,
    ) -> Result<Arc<Layer>>
    where
        F: Future<Output = Result<UnixStream, TransferError>> + Send + 'static,
    {
        let applied = self.ask::<AppliedLayer, _>(FileCall::ApplyLayer(self.rules.clone()), send).await;
        let record = applied.and_then(|applied| match diff_id {
            Some(wanted) if wanted != applied.diff_id => Err(Error::request(format!(
                "its content does not have the digest {wanted} that the image's config gives"
            ))
            .with_hint("Build or push the image again")),
            _ => Ok(LayerRecord {
                bytes: applied.bytes,
                diff_id: Some(applied.diff_id),
                ..LayerRecord::default()
            }),
        });
        self.finish(record).await
    }

    /// Makes one call of the worker. `send` writes its input and gives the stream back.
    pub(super) async fn ask<T: DeserializeOwned + Send + 'static, F>(
        &self,
        call: FileCall,
        send: impl FnOnce(UnixStream) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<UnixStream, TransferError>> + Send + 'static,
    {
        self.sandbox
            .write_with(call, |stream| async {
                let mut stream = send(stream).await?;
                stream.shutdown().await.or_else(|cause| {
                    if cause.kind() == ErrorKind::NotConnected { Ok(()) } else { Err(cause) }
                })?;
                Ok(decode(&crate::supervisor::files::read_all(stream, MAX_REPLY).await?)?)
            })
            .await
    }

    /// Publishes the layer, or clears away what a failure left.
    pub(super) async fn finish(self, record: Result<LayerRecord>) -> Result<Arc<Layer>> {
        let Self { images, name, parent, sandbox, limit, state_since, step, lease, .. } = self;
        // Whatever is written on top of it then has a later ctime, by which its changes are found.
        let next_tick = tokio::time::sleep(LONGEST_TICK);
        sandbox.stop().await;
        // The kernel leaves folders there that have no permissions, which would stop a user's `rm -r` of the cache.
        let record = match record {
            Ok(record) => images.remove_parts(&format!("{name}.draft"), &[LAYER_WORK]).await.map(|()| record),
            failed => failed,
        };

        let hint = format!("Remove an image, or raise image.cache in a policy from {}", show_size(limit));
        let layer = match record {
            Ok(record) => {
                images
                    .on_thread(move |store| {
                        store.publish(name, lease, LayerRecord { parent, state_since, step, ..record })
                    })
                    .await
            }
            Err(error) => {
                drop(lease);
                Err(error)
            }
        };
        let total = images.evict(limit).await;
        let layer = layer?;
        if total? > limit {
            drop(layer);
            images.evict(limit).await?;
            return Err(Error::new(
                ErrorCode::OverQuota,
                "the image cache is full of images that are built or in use",
            )
            .with_hint(hint));
        }
        next_tick.await;
        Ok(layer.into())
    }
}

pub(super) fn plan(store: &Store, layers: &[Arc<Layer>], purpose: ImagePurpose) -> ImagePlan {
    ImagePlan {
        cache: store.folder.real.clone().into(),
        layers: layers.iter().map(|layer| layer.name.clone()).collect(),
        purpose,
    }
}

pub(super) fn bytes_of(layers: &[Arc<Layer>]) -> u64 {
    layers.iter().fold(0, |total, layer| total.saturating_add(layer.record.bytes))
}
