//! A sandbox's state as layers in the cache, between its image and its own upper.
//!
//! A fork adds a layer with what its source has changed, and a resume starts with one that has all of a snapshot.
//! Such a layer is discarded when the last sandbox that holds it is gone.

use std::sync::{Arc, OnceLock};

use serde::Serialize;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;

use super::layers::LayerSlot;
use super::{Images, RootImage};
use crate::error::Context;
use crate::fs::cache::Lease;
use crate::fs::stream::{BUFFER, TransferError};
use crate::image::Layer;
use crate::supervisor::files::Changes;
use crate::wire::WORKSPACE;
use crate::wire::layer::{DiffRequest, VisibleIds};
use crate::{Policy, Result, Sandbox};

/// Each costs a descriptor, and slows the lookup of a name. One more merges them all.
const MAX_STATE_LAYERS: usize = 8;

/// The lowest layer first.
#[derive(Debug, Clone, Default)]
pub(in crate::supervisor) struct State(Vec<Arc<StateLayer>>);

#[derive(Debug)]
struct StateLayer {
    layer: Arc<Layer>,
    /// After the layer, so that the lease is released first.
    _sweep: Sweep,
}

/// Clears away the layers and drafts that nobody holds, once it is dropped. With no runtime, the next eviction does.
#[derive(Debug)]
struct Sweep(Images);

impl Drop for Sweep {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let images = self.0.clone();
            runtime.spawn(async move { images.evict(u64::MAX).await });
        }
    }
}

/// What a sandbox last stored of itself, and the DiffID of the changes that it had then.
#[derive(Debug, Default)]
pub(in crate::supervisor) struct StoredState(tokio::sync::Mutex<Option<(String, State)>>);

/// All that a sandbox has on top of its image, and what must stay until that has been read.
pub(in crate::supervisor) struct WholeChanges {
    pub changes: Changes,
    pub held: HeldLayers,
}

#[derive(Default)]
pub(in crate::supervisor) struct HeldLayers {
    _leases: Vec<Lease>,
    _state: State,
    _sweep: Option<Sweep>,
}

impl RootImage {
    pub fn with_state(&self, state: State) -> Self {
        let mut root = Self { state, ..self.clone() };
        root.plan.layers = root.with_state_layers().iter().map(|layer| layer.name.clone()).collect();
        root
    }

    pub fn with_state_layers(&self) -> Vec<Arc<Layer>> {
        self.layers.iter().chain(self.state.0.iter().map(|state| &state.layer)).cloned().collect()
    }

    /// Files that were changed since this time, in nanoseconds of Unix time, are the state's and not the image's.
    pub fn state_since(&self) -> Option<i128> {
        self.state.0.first()?.layer.record.state_since.map(i128::from)
    }
}

impl Sandbox {
    /// The root of a fork, which has all that this sandbox has now. Calls take turns, and those that find the same
    /// changes share one layer.
    pub(in crate::supervisor) async fn root_as_it_is(&self, root: &RootImage) -> Result<RootImage> {
        let mut stored = self.stored_state().0.lock().await;
        if let Some((diff_id, state)) = &*stored
            && self.diff_id().await? == *diff_id
        {
            return Ok(root.with_state(state.clone()));
        }
        // First, because the new layer may need its room.
        *stored = None;
        let (images, source) = (self.stockade().images(), self.clone());
        let send = |sink| async move { source.write_layer(sink).await };
        let top = images.add_state(self.policy(), &root.with_state_layers(), &random_key()?, send).await?;
        let (diff_id, mut state) = (top.layer.record.diff_id.clone().unwrap_or_default(), root.state.clone());
        if top.layer.record.bytes > 0 {
            state.0.push(top);
        }
        if state.0.len() > MAX_STATE_LAYERS {
            let WholeChanges { changes, held: _held } =
                images.compare(self.policy(), &root.with_state(state)).await?;
            let send = |sink| changes.write_to(sink);
            state = State(vec![images.add_state(self.policy(), &root.layers, &random_key()?, send).await?]);
        }
        *stored = Some((diff_id, state.clone()));
        Ok(root.with_state(state))
    }

    /// What differs from the image, also if the sandbox is a fork or was resumed.
    pub(in crate::supervisor) async fn whole_changes(&self, root: &RootImage) -> Result<WholeChanges> {
        if root.state.0.is_empty() {
            return Ok(WholeChanges { changes: self.image_changes().await?, held: HeldLayers::default() });
        }
        self.stockade().images().compare(self.policy(), &self.root_as_it_is(root).await?).await
    }

    async fn diff_id(&self) -> Result<String> {
        let changes = self.image_changes().await?;
        let most = changes.request.rules.max_bytes;
        let digest = move |stream: UnixStream| async move {
            let (mut layer, mut hash) = (BufReader::with_capacity(BUFFER, stream.take(most)), Sha256::new());
            while let chunk @ [_, ..] = layer.fill_buf().await? {
                hash.update(chunk);
                let length = chunk.len();
                layer.consume(length);
            }
            Ok(format!("sha256:{}", hex::encode(hash.finalize())))
        };
        changes.read(digest).await
    }
}

impl Images {
    /// `root` with the layer that `send` writes on top. Calls with one `checksum` share that while it is in use.
    pub(in crate::supervisor) async fn with_saved_state<F>(
        &self,
        (policy, root): (&Policy, &RootImage),
        checksum: [u8; 32],
        send: impl FnOnce(UnixStream) -> F + Send + 'static,
    ) -> Result<RootImage>
    where
        F: Future<Output = Result<UnixStream, TransferError>> + Send + 'static,
    {
        // These layers are not synced, so one that a crash has left must never be found.
        static PROCESS: OnceLock<[u8; 16]> = OnceLock::new();
        let random = random_key()?;
        let key = (PROCESS.get_or_init(|| random), checksum);
        Ok(root.with_state(State(vec![self.add_state(policy, &root.layers, &key, send).await?])))
    }

    async fn add_state<F>(
        &self,
        policy: &Policy,
        parents: &[Arc<Layer>],
        key: &(impl Serialize + Sync),
        send: impl FnOnce(UnixStream) -> F + Send + 'static,
    ) -> Result<Arc<StateLayer>>
    where
        F: Future<Output = Result<UnixStream, TransferError>> + Send + 'static,
    {
        let sweep = Sweep(self.clone());
        let layer = match self.claim_layer(policy, parents, &("state", key)).await? {
            LayerSlot::Ready(layer) => layer,
            LayerSlot::Missing(draft) => draft.for_state().unpack(None, send).await?,
        };
        Ok(Arc::new(StateLayer { layer, _sweep: sweep }))
    }

    /// The state of `root` against its image. The cache's own sandboxes compare them, because the state may have
    /// been saved with root inside, and then has files that this policy's guest cannot read.
    async fn compare(&self, policy: &Policy, root: &RootImage) -> Result<WholeChanges> {
        let sweep = Sweep(self.clone());
        let (pristine, first) = self.view(&root.layers, &random_key()?).await?;
        let (changed, second) = self.view(&root.with_state_layers(), &random_key()?).await?;
        let rules = self.rules_over(policy, &root.layers);
        let ids = if rules.keeps_owners {
            VisibleIds::All
        } else {
            VisibleIds::None { owner: root.plan.identity().owner }
        };
        let request =
            DiffRequest { root: WORKSPACE.into(), rules, is_compressed: false, ids, planned: Vec::new() };
        Ok(WholeChanges {
            changes: Changes { changed, pristine, request },
            held: HeldLayers {
                _leases: vec![first, second],
                _state: root.state.clone(),
                _sweep: Some(sweep),
            },
        })
    }
}

fn random_key() -> Result<[u8; 16]> {
    let mut key = [0; 16];
    getrandom::fill(&mut key).doing("name a layer").map(|()| key)
}
