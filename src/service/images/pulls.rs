//! Pulls for a tenant. Each runs in its request's own future, so it stops when its client leaves.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use stockade::{Image, Policy, Stage};
use tokio::sync::{OwnedMutexGuard, Semaphore};

use crate::service::admission::Resources;
use crate::service::cluster::image_hash;
use crate::service::failure::{ApiResult, Failure};
use crate::service::tenants::Tenant;
use crate::service::{descriptors, lock};

/// For each tenant. More wait, and count as its requests in progress.
const MAX_PULLS: usize = 2;

pub(crate) struct Pulls {
    slots: Semaphore,
    /// Requests for one image take turns, so that only the first reserves anything.
    by_name: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Default for Pulls {
    fn default() -> Self {
        Self { slots: Semaphore::new(MAX_PULLS), by_name: Mutex::default() }
    }
}

impl Pulls {
    async fn turn_for(&self, name: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut by_name = lock(&self.by_name);
            by_name.retain(|_, turn| turn.strong_count() > 0);
            let turn = by_name.get(name).and_then(Weak::upgrade).unwrap_or_default();
            by_name.insert(name.into(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}

/// The image that `policy` names, if any. It is pulled if the tenant's cache lacks it.
pub(crate) async fn provide(tenant: &Tenant, policy: &Policy) -> ApiResult<Option<Image>> {
    let Some(name) = policy.image_name() else { return Ok(None) };
    let image = cached_or_pulled(tenant, name, policy).await?;
    tenant.recent_images.add(image_hash(&tenant.name, name));
    Ok(Some(image))
}

async fn cached_or_pulled(tenant: &Tenant, name: &str, policy: &Policy) -> ApiResult<Image> {
    let images = tenant.with_images().images();
    if let Some(image) = images.get(name).await? {
        return Ok(image);
    }
    let _turn = tenant.pulls.turn_for(name).await;
    match images.get(name).await? {
        Some(image) => Ok(image),
        None => pull(tenant, policy).await,
    }
}

/// Asks the registry even if the cache has the image, since its tag may have moved.
pub(crate) async fn refresh(tenant: &Tenant, policy: &Policy) -> ApiResult<Option<Image>> {
    let Some(name) = policy.image_name() else { return Ok(None) };
    let _turn = tenant.pulls.turn_for(name).await;
    pull(tenant, policy).await.inspect(|_| tenant.recent_images.add(image_hash(&tenant.name, name))).map(Some)
}

async fn pull(tenant: &Tenant, policy: &Policy) -> ApiResult<Image> {
    let _slot = tenant.pulls.slots.acquire().await;
    // Layers are unpacked in a sandbox of the default policy.
    let memory = Policy::default().limits_of(Stage::Run).memory.unwrap_or(0).min(tenant.account.max_memory());
    let _permit =
        tenant.account.admit(Resources::memory(memory).with_descriptors(descriptors::PER_PULL)).await?;
    // Boxed, so that the future of a request with no image stays small.
    let image = Box::pin(tenant.with_images().images().pull(policy)).await.map_err(Failure::of_pull)?;
    tracing::info!(image = image.name, digest = image.digest, "pulled an image");
    Ok(image)
}
