//! A cached image as the root of sandboxes: with its setup layer, its user and its workspace.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::layers::{LayerSlot, plan};
use super::pull::{CachedImage, Found};
use super::state::State;
use super::{Images, reference_of};
use crate::error::Context;
use crate::fs::paths;
use crate::image::{Layer, LayerRecord};
use crate::policy::image::{ImageTable, check_user};
use crate::wire::files::FileCall;
use crate::wire::{
    Account, HOME, ImageIdentity, ImagePlan, ImagePurpose, Plan, Setup, SetupRequest, User, WORKSPACE,
};
use crate::{Policy, Result, RootInside};

const MAX_RECENT: usize = 8;

#[derive(Debug, Clone)]
pub(in crate::supervisor) struct RootImage {
    pub image: CachedImage,
    /// The image's, and then the setup layer.
    pub layers: Vec<Arc<Layer>>,
    /// On top of those, in a fork or a resumed sandbox.
    pub(super) state: State,
    pub plan: ImagePlan,
    /// The default user.
    pub account: Account,
    pub root_inside: Option<RootInside>,
    pub workspace: PathBuf,
    /// Where a command starts. It differs from the workspace only if the root is read-only.
    pub cwd: PathBuf,
    /// Of the policy that it was made for.
    pub(super) table: ImageTable,
}

impl RootImage {
    pub fn is_read_only(&self) -> bool {
        self.table.is_read_only()
    }

    /// Whether the workspace is the image's `WORKDIR`, and so may have files of the image's.
    pub fn is_workspace_its_own(&self) -> bool {
        let named = paths::normalize(&Path::new("/").join(&self.image.record.config.working_dir));
        named.file_name().is_some() && !self.table.is_read_only()
    }

    /// Whom a command runs as if it names no user, and each file call.
    pub fn default_user(&self) -> User {
        User::Known(self.account.clone())
    }
}

impl Images {
    /// The root for sandboxes of `policy`, if that names an image.
    pub(in crate::supervisor) async fn root_for(&self, policy: &Policy) -> Result<Option<Arc<RootImage>>> {
        if !policy.has_image() {
            return Ok(None);
        }
        // Boxed, so that the future of a run with no image stays small.
        Box::pin(self.find_root(policy)).await.map(Some)
    }

    async fn find_root(&self, policy: &Policy) -> Result<Arc<RootImage>> {
        // So that a fault in the policy does not wait for a pull.
        policy.plan([].into())?;
        let reference = reference_of(policy)?;
        let found = self.find(policy, &reference).await?;
        if let Found::Record(record) = &found {
            let mut recent = self.recent();
            // The names of the layers hold the tenant's. An image with no layer has only its setup layer.
            let is_own = |root: &RootImage| {
                root.layers.iter().all(|layer| layer.name.split('.').next() == Some(self.tenant()))
            };
            let known = recent.iter().position(|root| {
                root.image.record == **record && root.table == *policy.image_table() && is_own(root)
            });
            if let Some(root) = known.and_then(|index| recent.remove(index)) {
                return Ok(recent.push_front_mut(root).clone());
            }
        }
        let root = Arc::new(self.set_up(policy, self.load(policy, &reference, found).await?).await?);
        let mut recent = self.recent();
        recent.push_front(root.clone());
        recent.truncate(MAX_RECENT);
        Ok(root)
    }

    /// Finds or makes the setup layer that `policy` needs on `image`.
    pub(in crate::supervisor) async fn set_up(
        &self,
        policy: &Policy,
        image: CachedImage,
    ) -> Result<RootImage> {
        let (table, config, planner) =
            (policy.image_table(), &image.record.config, &self.stockade.engine.planner);
        let within = |error: crate::Error| match error.field() {
            Some("user") if table.user.is_some() => error,
            // Not by its name, which may be a path on the host.
            _ => error.within("cannot use the image").with_field("image"),
        };
        let user =
            table.user.as_deref().or(Some(&*config.user).filter(|user| !user.is_empty())).unwrap_or("0");
        let cwd = paths::normalize(&Path::new("/").join(&config.working_dir));
        // The root is its own parent.
        let cwd = PathBuf::from_iter(cwd.components().filter(|part| *part != Component::ParentDir));
        let cwd = if cwd.file_name().is_some() { cwd } else { WORKSPACE.into() };
        check_user(user).and(paths::check_limits(&cwd)).map_err(within)?;
        let has_root = policy.allows_root();
        let request = SetupRequest {
            user: user.into(),
            has_root,
            has_all_ids: planner.has_host_root,
            workspace: cwd.to_string_lossy().into(),
            ..planner.image_system().setup.clone()
        };
        // It is not synced to the disk, so one from before a crash must not be used.
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").doing("read the boot id")?;
        let layer = match self.claim_layer(policy, &image.layers, &(&request, boot)).await.map_err(within)? {
            LayerSlot::Ready(layer) => layer,
            LayerSlot::Missing(draft) => {
                let setup =
                    draft.ask::<Setup, _>(FileCall::SetUpImage(request), |stream| async { Ok(stream) }).await;
                let record = setup.map(|setup| LayerRecord {
                    bytes: setup.bytes,
                    setup: Some(setup),
                    ..LayerRecord::default()
                });
                draft.finish(record).await.map_err(within)?
            }
        };
        let Setup { mut account, owner, .. } =
            layer.record.setup.clone().ok_or("its record is damaged").doing("read the setup layer")?;
        let layers = Vec::from_iter(image.layers.iter().cloned().chain([layer]));
        let identity = ImageIdentity { owner, shown: account.ids, has_root };
        let workspace = if table.is_read_only() { WORKSPACE.into() } else { cwd.clone() };
        if table.is_read_only() {
            account.home = HOME.into();
        }
        Ok(RootImage {
            plan: plan(&*self.store()?, &layers, purpose(table, identity)),
            root_inside: has_root.then_some(if planner.has_host_root {
                RootInside::IdRange
            } else {
                RootInside::OneId
            }),
            image,
            layers,
            state: State::default(),
            account,
            workspace,
            cwd,
            table: table.clone(),
        })
    }

    /// Opens the cache for a process that is about to give up root, and returns the plans that images need: each
    /// policy with any image, as it is and without root inside. There are none unless the operator named a cache.
    pub(in crate::supervisor) fn preload(&self, policies: &[Policy]) -> Result<Vec<Arc<Plan>>> {
        let engine = &self.stockade.engine;
        let store = engine.builder.image_cache.clone().map(|folder| self.open_store(folder)).transpose()?;
        let Some(store) = engine.images.preloaded.get_or_init(|| store) else { return Ok(Vec::new()) };
        let mut plans = Vec::new();
        for purpose in [ImagePurpose::Unpack, ImagePurpose::Remove] {
            plans.push(engine.planner.for_layer(plan(store, &[], purpose(String::new())))?.plan);
        }
        for policy in policies {
            for has_root in [false, policy.allows_root()] {
                let purpose =
                    purpose(policy.image_table(), ImageIdentity { has_root, ..ImageIdentity::default() });
                plans.push(
                    engine.planner.preload_image(&policy.clone().image("any"), plan(store, &[], purpose))?,
                );
            }
        }
        Ok(plans)
    }
}

fn purpose(table: &ImageTable, identity: ImageIdentity) -> ImagePurpose {
    ImagePurpose::Root {
        identity,
        is_read_only: table.is_read_only(),
        disk_folder: table.disk_folder.clone().map(Into::into),
    }
}
