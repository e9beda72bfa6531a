//! The image that a snapshot was saved on, and finding it again after its tag has moved.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::pull::{CachedImage, Found};
use super::{Images, RootImage, reference_of};
use crate::error::excerpt;
use crate::image::{ImageRecord, Reference};
use crate::{Error, ErrorCode, Policy, Result};

/// A table in a snapshot's list of contents.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SavedImage {
    pub name: String,
    pub digest: String,
    /// No registry has it.
    pub built: bool,
    /// The body has the workspace and the home folder, and not a layer.
    pub read_only: bool,
}

impl SavedImage {
    pub(in crate::supervisor) fn of(root: &RootImage) -> Self {
        let ImageRecord { name, digest, is_built, .. } = &root.image.record;
        Self { name: name.clone(), digest: digest.clone(), built: *is_built, read_only: root.is_read_only() }
    }
}

impl Images {
    /// Records which layers the image has, so that they can be found for as long as they stay in the cache.
    pub(in crate::supervisor) async fn pin(&self, root: &RootImage) -> Result<()> {
        let record = root.image.record.clone();
        let key = self.pin_key(&record.name, &record.digest)?;
        self.on_thread(move |store| store.pin(&key, &record)).await
    }

    /// The root for resuming a snapshot under `policy`. Only the name in the policy is ever looked up, and the
    /// snapshot chooses no more than the digest.
    pub(in crate::supervisor) async fn root_for_saved(
        &self,
        policy: &Policy,
        saved: &SavedImage,
    ) -> Result<Arc<RootImage>> {
        if !policy.has_image() {
            return Err(self.mismatch(saved, "the policy names no image"));
        }
        if policy.image_table().is_read_only() != saved.read_only {
            let cause =
                format!("it was saved with image.read_only = {}, and the policy differs", saved.read_only);
            return Err(Error::request(cause)
                .with_field("image")
                .with_hint("Resume it with the same setting"));
        }
        // So that a fault in the policy does not wait for a pull.
        policy.plan([].into())?;
        let reference = reference_of(policy)?;
        let mut image = self.find_saved(policy, &reference, saved).await?;
        image.record.name = reference.to_string();
        self.set_up(policy, image).await.map(Arc::new)
    }

    async fn find_saved(
        &self,
        policy: &Policy,
        reference: &Reference,
        saved: &SavedImage,
    ) -> Result<CachedImage> {
        let name = reference.to_string();
        let key = self.pin_key(&name, &saved.digest)?;
        let pinned = self.on_thread(move |store| store.pinned(&key)).await?;
        if let Some(record) =
            pinned.into_iter().chain(self.record(&name)?).find(|record| record.digest == saved.digest)
            && let Some(layers) = self.lease(&record.layers)?
        {
            return Ok(CachedImage { record, layers });
        }
        let is_named = name == saved.name;
        if is_named && saved.built {
            return Err(Self::gone(saved));
        }
        let (reference, policy) = match reference {
            Reference::Registry(it) if is_named && it.digest().is_none() => {
                let policy =
                    policy.clone().image(format!("{}/{}@{}", it.registry, it.repository, saved.digest));
                (reference_of(&policy)?, policy)
            }
            _ => (reference.clone(), policy.clone()),
        };
        let source = self.open_source(&policy, &reference).await?;
        match source.digest == saved.digest {
            true => self.load(&policy, &reference, Found::Source(source)).await,
            false if is_named => Err(Self::gone(saved)),
            false => Err(self.mismatch(saved, "the policy names another image")),
        }
    }

    fn mismatch(&self, saved: &SavedImage, what: &str) -> Error {
        let hint = match self.shown_name(saved) {
            Some(name) => format!("Name the image {name:?}"),
            None => "Use the policy that it was saved under".into(),
        };
        let cause = format!("it was saved on the image {}, and {what}", excerpt(&saved.digest));
        Error::request(cause).with_field("image").with_hint(hint)
    }

    fn gone(saved: &SavedImage) -> Error {
        let cause = format!(
            "the image's name no longer stands for {}, which has left the cache",
            excerpt(&saved.digest)
        );
        Error::new(ErrorCode::NotFound, cause)
            .with_field("image")
            .with_hint("Name an image that has that digest")
    }

    /// A tenant is not told a path on the host.
    fn shown_name<'a>(&self, saved: &'a SavedImage) -> Option<&'a str> {
        let is_local = Reference::parse(&saved.name).ok()?.is_local();
        (!is_local || self.stockade.group.is_none()).then_some(&saved.name)
    }

    fn pin_key(&self, name: &str, digest: &str) -> Result<String> {
        self.key(&("pin", name, digest))
    }
}
