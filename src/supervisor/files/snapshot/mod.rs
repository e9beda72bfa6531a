//! Saving a sandbox's files, and starting a sandbox from one. `docs/guides/snapshots.md` gives the format.
//!
//! The host never looks inside an archive: `transfer` moves its bytes, `trailer` checks them and `store`
//! keeps them. `worker/snapshot/` packs and unpacks it.

mod contents;
mod fork;
mod id;
mod store;
mod trailer;
mod transfer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

#[cfg(any(test, fuzzing))]
pub(crate) use contents::Contents;
use contents::PackageList;
pub(crate) use id::Id;
use store::Store;
use trailer::Verified;
#[cfg(any(test, fuzzing))]
pub(crate) use trailer::{TrailerWriter, verify};
use transfer::LengthLimit;

use crate::error::Context;
use crate::{Error, Policy, Result, Sandbox, Stockade};

/// A host folder of saved sandboxes. Cloning is cheap, and several processes may share the folder.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// # use stockade::{Policy, Snapshots, Stockade};
/// # let folder = tempfile::tempdir().unwrap();
/// let (stockade, policy) = (Stockade::new().await?, Policy::default());
/// let snapshots = Snapshots::open(&folder)?;
///
/// let sandbox = stockade.sandbox(&policy).await?;
/// sandbox.write_file("notes.txt", "so far").await?;
/// let snapshot = snapshots.save(&sandbox).await?;
///
/// let resumed = snapshots.resume(&stockade, &policy, &snapshot.id).await?;
/// assert_eq!(resumed.read_file("notes.txt").await?, b"so far");
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Snapshots(Arc<Store>);

/// One saved sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Opaque and unguessable.
    pub id: String,
    /// The length of the archive in bytes.
    pub size: u64,
    /// When it was saved.
    pub created: SystemTime,
}

impl Snapshots {
    /// Opens a folder, which is made for the caller alone if need be. One that every user can write
    /// is refused.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Store::new(folder.as_ref()).map(|store| Self(Arc::new(store)))
    }

    /// Saves the files in `/workspace` and in the home folder, without sockets, mounts and the download caches
    /// of pip, uv and npm. They are those of one moment: file calls wait meanwhile, and commands are paused with
    /// their clocks. It also saves the list of the packages that [`Stockade::install`] added to the policy.
    ///
    /// In an [image](Policy::image) that is not read-only, it saves all that differs from the image, deletions included,
    /// with the image's name and digest. The limit is then the room that the image leaves in the policy's `image.cache`.
    ///
    /// When this returns, the snapshot is on the disk. If it fails or is dropped, nothing is left.
    /// The limits are the sandbox's disk limit, 1,000,000 names, and those on paths at
    /// [`Manifest`](crate::Manifest). Files that a resume under the same limits would have no room for are
    /// [`TooLarge`](crate::ErrorCode::TooLarge).
    pub async fn save(&self, sandbox: &Sandbox) -> Result<Snapshot> {
        self.save_within(sandbox, u64::MAX).await
    }

    /// As [`save`](Self::save), for a caller with a quota. It stops with
    /// [`OverQuota`](crate::ErrorCode::OverQuota) once the archive would be over `room` bytes.
    pub async fn save_within(&self, sandbox: &Sandbox, room: u64) -> Result<Snapshot> {
        let pending = self.blocking(|store| store.create()).await?;
        let pending = transfer::save(sandbox, pending, room).await?;
        Ok(self.blocking(|_| pending.commit()).await?.keep())
    }

    /// A new sandbox, as from [`Stockade::sandbox`], whose workspace and home folder hold the snapshot's files.
    ///
    /// If `policy` has no packages, the snapshot's are taken from the cache or installed. That is not done through a
    /// [`group`](Stockade::group) or a [`tenant`](Stockade::tenant), because who may install is its service's
    /// decision: see [`packages`](Self::packages).
    ///
    /// `policy` has to name the [image](Policy::image) that the snapshot was saved on, if any. The sandbox gets that very
    /// image, even if the tag has moved since.
    ///
    /// An unknown id is [`NotFound`](crate::ErrorCode::NotFound), and files that do not fit the
    /// policy's disk are [`TooLarge`](crate::ErrorCode::TooLarge). A damaged archive, a newer format,
    /// and a policy that mounts a host folder where files would go are
    /// [`InvalidRequest`](crate::ErrorCode::InvalidRequest). No failure leaves a sandbox.
    pub async fn resume(&self, stockade: &Stockade, policy: &Policy, id: &str) -> Result<Sandbox> {
        let id = Id::parse(id)?;
        let named = |error: Error| error.within(format_args!("cannot resume the snapshot {id}"));
        let archive = self.blocking(move |store| store.open(id)).await?;
        let limit = LengthLimit::of(policy);
        let Verified { body, contents, checksum } =
            self.blocking(move |_| transfer::verify(archive, limit)).await.map_err(named)?;
        let root = match &contents.image {
            Some(image) => {
                Some(Box::pin(stockade.images().root_for_saved(policy, image)).await.map_err(named)?)
            }
            None if policy.has_image() => {
                let error = Error::request("it was saved with no image, and the policy names one");
                return Err(named(error.with_field("image").with_hint("Name no image")));
            }
            None => None,
        };
        let has_layer = contents.has_layer();
        let home = contents.home_under(policy);
        let policy = match contents.packages {
            Some(list) if !policy.packages().is_chosen && stockade.group.is_none() => {
                stockade.install(policy, &list.language, list.specs).await.map_err(named)?
            }
            _ => policy.clone(),
        };
        if let Some(root) = root.as_deref().filter(|_| has_layer) {
            let root = Box::pin(transfer::restore_layer(stockade, (&policy, root), (body, checksum))).await;
            return stockade.sandbox_on(&policy, Some(root.map_err(named)?.into())).await;
        }
        let sandbox = stockade.sandbox_on(&policy, root).await?;
        match transfer::restore(&sandbox, body, home).await {
            Ok(()) => Ok(sandbox),
            Err(error) => {
                sandbox.stop().await;
                Err(named(error))
            }
        }
    }

    /// The language and the packages that the saved sandbox's policy had, as [`Stockade::install`] takes them.
    /// This reads the whole file to check it, and installs nothing. Trust the list as far as you trust the file.
    pub async fn packages(&self, id: &str) -> Result<Option<(String, Vec<String>)>> {
        let id = Id::parse(id)?;
        let archive = self.blocking(move |store| store.open(id)).await?;
        let verified = self.blocking(|_| trailer::verify(archive)).await;
        let Verified { contents, .. } =
            verified.map_err(|error| error.within(format_args!("cannot read the snapshot {id}")))?;
        Ok(contents.packages.map(|PackageList { language, specs }| (language, specs)))
    }

    /// Every snapshot in the folder, oldest first. This reads no archive, so it lists damaged ones too.
    pub fn list(&self) -> Result<Vec<Snapshot>> {
        let mut all = self.0.list()?;
        all.sort_unstable_by(|a, b| (a.created, &a.id).cmp(&(b.created, &b.id)));
        Ok(all)
    }

    /// Deletes a snapshot. Sandboxes that were resumed from it keep their files.
    pub fn delete(&self, id: &str) -> Result<()> {
        self.0.delete(Id::parse(id)?)
    }

    /// The snapshot's file, from which `tar --zstd -xf` unpacks the workspace.
    pub fn path(&self, id: &str) -> Result<PathBuf> {
        let id = Id::parse(id)?;
        self.0.open(id).map(|_| self.0.path(id))
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Store>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = Arc::clone(&self.0);
        tokio::task::spawn_blocking(move || work(&store)).await.doing("use the snapshot folder")?
    }
}
