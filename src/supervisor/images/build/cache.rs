//! The names of steps' layers in the image cache.
//!
//! A layer never changes, so a step that is run again in spite of the cache makes a new *generation* of it. Later
//! builds take the latest.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::Result;
use crate::error::Context;
use crate::image::{Layer, StepKey};
use crate::supervisor::images::Images;

pub(super) struct StepCache {
    /// By a step's digest. One that is not here has only its first generation, which is 0.
    latest: HashMap<String, u64>,
    /// For every step of a build that takes nothing from the cache.
    new_generation: Option<u64>,
}

impl StepCache {
    pub async fn open(images: &Images, no_cache: bool) -> Result<Self> {
        let tenant = images.tenant().to_owned();
        let mut keys = images.on_thread(move |store| store.steps(&tenant)).await?;
        keys.sort_by_key(|key| key.generation);
        // The time keeps two such builds apart, and the count covers a clock that was set back.
        let now = u64::try_from(crate::fs::copy_sources::now()).unwrap_or_default();
        let new_generation =
            no_cache.then(|| keys.last().map_or(now, |key| now.max(key.generation.saturating_add(1))));
        Ok(Self {
            latest: keys.into_iter().map(|key| (key.digest, key.generation)).collect(),
            new_generation,
        })
    }

    /// `inputs` are all but the layers beneath that decide what the step makes.
    pub fn key(&self, parents: &[Arc<Layer>], inputs: &impl Serialize) -> Result<StepKey> {
        let digest = digest_of(&(parents.last().map(|layer| &layer.name), inputs))?;
        let generation = self.new_generation.or(self.latest.get(&digest).copied()).unwrap_or(0);
        Ok(StepKey { digest, generation })
    }
}

pub(super) fn digest_of(value: &impl Serialize) -> Result<String> {
    let hash = Sha256::digest(postcard::to_stdvec(value).doing("hash a step")?);
    Ok(format!("sha256:{}", hex::encode(hash)))
}
