//! The image cache of one caller or tenant.
//!
//! `pull` fills it, through the sandboxes in `layers`. `root` makes a cached image into a sandbox's root.
//! `state` and `saved` are for forks and snapshots, and `build` is for Dockerfiles.

mod build;
mod layers;
mod pull;
mod registries;
mod root;
mod saved;
mod state;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

pub use build::{Build, BuildEvent};
pub use pull::PullProgress;
pub(super) use registries::NamedRegistry;
pub(super) use root::RootImage;
pub(crate) use saved::SavedImage;
use serde::Serialize;
use sha2::{Digest, Sha256};
pub(super) use state::{StoredState, WholeChanges};
use tokio::sync::Semaphore;

use super::Stockade;
use crate::error::Context;
use crate::image::{ImageRecord, Reference, Store};
use crate::{Error, ErrorCode, Policy, Result, Sandbox};

type Report = dyn Fn(&PullProgress) + Send + Sync;

/// Pulls, builds, lists and removes images. It comes from [`Stockade::images`].
///
/// A sandbox pulls its [image](Policy::image) by itself if the cache lacks it, so this is needed only to pull ahead,
/// to follow a tag that has moved, or to free space.
#[derive(Clone)]
pub struct Images {
    stockade: Stockade,
    progress: Option<Arc<Report>>,
}

/// An image in the cache.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Image {
    /// Its reference in full, such as `docker.io/library/python:3.12`.
    pub name: String,
    /// `sha256:` and the hash of its manifest.
    pub digest: String,
    /// Of its unpacked layers. Other images may share them.
    pub size_bytes: u64,
    /// How many layers it has.
    #[serde(skip)]
    #[doc(hidden)]
    pub layers: usize,
    /// Whether it was built here. Such an image is never evicted.
    pub built: bool,
    /// Its `USER`.
    pub user: Option<String>,
    /// Its `WORKDIR`.
    pub working_dir: Option<String>,
    /// Its `ENTRYPOINT`, which a sandbox does not run by itself.
    pub entrypoint: Vec<String>,
    /// Its `CMD`, likewise.
    pub cmd: Vec<String>,
}

/// What the handles of one engine share.
#[derive(Debug, Default)]
pub(super) struct ImageState {
    /// Opened before this process gave up root. `None` if the operator named no cache.
    preloaded: OnceLock<Option<Arc<Store>>>,
    /// The roots that were used last, the latest first. Their sandboxes share these leases.
    recent: Mutex<VecDeque<Arc<RootImage>>>,
    /// By tenant.
    /// By tenant, and by whether they are for downloads.
    unpack_slots: Mutex<HashMap<(String, bool), Arc<Semaphore>>>,
}

impl Stockade {
    /// The images of this handle's [tenant](Self::tenant), or the caller's own.
    pub fn images(&self) -> Images {
        Images { stockade: self.clone(), progress: None }
    }
}

impl Images {
    /// Has pulls through this value report to `report`, which must not block.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(&PullProgress) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(report)), ..self }
    }

    /// The images in the cache, by name.
    pub async fn list(&self) -> Result<Vec<Image>> {
        let owner = self.stockade.owner.clone();
        let listed = self.on_thread(move |store| {
            let records = store.images(owner.prefix())?.into_iter().map(|(_, record)| record);
            Ok(Vec::from_iter(records.filter(|record| record.salt == owner.salt && store.is_whole(record))))
        });
        let mut images = Vec::from_iter(listed.await?.iter().map(Image::from_record));
        images.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(images)
    }

    /// The image of this name, if the cache has it. Its source is not looked at.
    pub async fn get(&self, name: &str) -> Result<Option<Image>> {
        let key = self.image_key(&Image::canonical_name(name)?)?;
        let found =
            self.on_thread(move |store| Ok(store.image(&key)?.filter(|record| store.is_whole(record))));
        Ok(found.await?.as_ref().map(Image::from_record))
    }

    /// Removes an image, and the layers that no other has. Sandboxes that use it keep running, and their layers are
    /// evicted later.
    ///
    /// # Errors
    /// [`NotFound`](ErrorCode::NotFound) if the cache has no image of this name.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let name = Image::canonical_name(name)?;
        let (key, record) = (self.image_key(&name)?, self.record(&name)?);
        let record = record
            .ok_or_else(|| Error::new(ErrorCode::NotFound, format!("the cache has no image {name:?}")))?;
        self.release_unused();
        let tenant = self.tenant().to_owned();
        self.on_thread(move |store| store.remove_image(&tenant, &key, &record)).await?;
        self.empty_trash().await
    }

    fn record(&self, name: &str) -> Result<Option<ImageRecord>> {
        let store = self.store()?;
        store.image(&self.image_key(name)?).map_err(|cause| unusable(&store.folder.real, &cause))
    }

    fn image_key(&self, name: &str) -> Result<String> {
        self.key(&("image", name))
    }

    /// A name in the cache. No tenant's is another's, so a digest reveals nothing of what others have.
    fn key(&self, of: &impl Serialize) -> Result<String> {
        let hash =
            Sha256::digest(postcard::to_stdvec(&(self.stockade.owner.salt, of)).doing("name a layer")?);
        Ok(format!("{}.{}", self.tenant(), hex::encode(hash)))
    }

    fn tenant(&self) -> &str {
        self.stockade.owner.prefix()
    }

    /// Lets go of the layers that are held only to make the next sandbox faster.
    fn release_unused(&self) {
        self.recent().clear();
        self.stockade.release_pooled(|_| true);
    }

    fn recent(&self) -> MutexGuard<'_, VecDeque<Arc<RootImage>>> {
        self.stockade.engine.images.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn store(&self) -> Result<Arc<Store>> {
        let engine = &self.stockade.engine;
        match engine.images.preloaded.get() {
            Some(store) => store.clone().ok_or_else(|| {
                Error::request("a restricted launcher has images only if Builder::image_cache names a folder")
            }),
            None => self.open_store(
                engine.builder.image_cache.clone().or_else(crate::fs::cache::default_location).ok_or_else(
                    || {
                        Error::request("there is no home folder to keep images in")
                            .with_hint("Set XDG_CACHE_HOME")
                    },
                )?,
            ),
        }
    }

    fn open_store(&self, folder: PathBuf) -> Result<Arc<Store>> {
        let engine = &self.stockade.engine;
        let first_uid = engine.planner.has_host_root.then(|| engine.builder.image_uids().start);
        Store::open(&folder, first_uid).map(Arc::new).map_err(|cause| unusable(&folder, &cause))
    }

    async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store()?;
        let task = tokio::task::spawn_blocking(move || {
            work(&store).map_err(|cause| unusable(&store.folder.real, &cause))
        });
        task.await.doing("keep the images")?
    }
}

impl fmt::Debug for Images {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Images").field("tenant", &self.tenant()).finish_non_exhaustive()
    }
}

impl Sandbox {
    /// The [image](Policy::image) that is its root.
    pub fn base_image(&self) -> Option<Image> {
        self.image().map(|root| Image::from_record(&root.image.record))
    }

    /// In an image, the name of the user who runs file calls, and the commands that name no user.
    pub fn user(&self) -> Option<&str> {
        self.image().map(|root| root.account.name.as_str())
    }
}

impl Image {
    /// The one spelling of an image's name, such as `docker.io/library/python:latest` for `python`. It starts with
    /// `oci:` or `docker-archive:` if it names a path on the host.
    pub fn canonical_name(name: &str) -> Result<String> {
        Ok(reference_of(&Policy::default().image(name))?.to_string())
    }

    fn from_record(record: &ImageRecord) -> Self {
        let if_set = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        Self {
            name: record.name.clone(),
            digest: record.digest.clone(),
            size_bytes: record.bytes,
            layers: record.layers.len(),
            built: record.is_built,
            user: if_set(&record.config.user),
            working_dir: if_set(&record.config.working_dir),
            entrypoint: record.config.entrypoint.clone(),
            cmd: record.config.cmd.clone(),
        }
    }
}

fn reference_of(policy: &Policy) -> Result<Reference> {
    let name = policy.image_name().ok_or_else(|| Error::request("the policy names no image"))?;
    Reference::parse(name).map_err(|error| error.with_field("image"))
}

fn unusable(folder: &Path, cause: &io::Error) -> Error {
    Error::internal(&format!("keep images in {folder:?}"), cause)
        .with_hint("Mend that folder, or choose another")
}
