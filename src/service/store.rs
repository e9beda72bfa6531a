//! Where tenants' snapshots are kept. The routes know only [`SnapshotStore`].

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use stockade::{Error, ErrorCode, Origin, Policy, Result, Sandbox, Snapshot, Snapshots, Stockade};

use super::cluster::SpoolEntry;
use super::internal_error;
use super::live_sandboxes::LiveSandbox;
use super::tenants::Tenant;

/// Each snapshot takes an inode and a block, however small it is.
pub(super) const MAX_SNAPSHOTS: usize = 10_000;

pub(super) type StoreFuture<'a, T> = BoxFuture<'a, Result<T>>;

pub(super) struct SnapshotInfo {
    pub id: String,
    pub size: u64,
    pub created: SystemTime,
}

/// A snapshot that is on this host's disk.
pub(super) struct OpenSnapshot {
    pub snapshots: Snapshots,
    pub id: String,
    /// The folder that it was downloaded to, if it was.
    pub _folder: Option<SpoolEntry>,
}

/// Each call sees one tenant's snapshots, and any other id is `NotFound`. A fault of the store is `Internal`
/// or `Unavailable`.
pub(super) trait SnapshotStore: Send + Sync {
    /// Once this returns, the snapshot outlasts a crash. One over `max_bytes` bytes is `OverQuota`.
    fn save<'a>(
        &'a self,
        tenant: &'a Tenant,
        live: &'a LiveSandbox,
        max_bytes: u64,
    ) -> StoreFuture<'a, SnapshotInfo>;
    fn open<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, OpenSnapshot>;
    /// Oldest first.
    fn list<'a>(&'a self, tenant: &'a str) -> StoreFuture<'a, Vec<SnapshotInfo>>;
    fn delete<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, ()>;
}

/// A folder for each tenant, on this host.
pub(super) struct DiskStore {
    root: PathBuf,
    /// `root` may be a path beneath `/proc/self/fd/`, which this keeps valid.
    _root_handle: Arc<File>,
}

impl DiskStore {
    pub fn new(root: PathBuf, root_handle: Arc<File>) -> Self {
        Self { root, _root_handle: root_handle }
    }

    pub fn has_folder(&self, tenant: &str) -> bool {
        self.root.join(tenant).exists()
    }

    /// Runs `work` on a blocking thread. A client chooses only the id, so any error but `NotFound` is
    /// internal.
    async fn with_snapshots<T: Send + 'static>(
        &self,
        tenant: &str,
        work: impl FnOnce(Snapshots) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let snapshots = open_folder(self.root.join(tenant)).await?;
        let done = tokio::task::spawn_blocking(|| work(snapshots)).await;
        let done = done.map_err(|cause| internal_error("use the snapshots", cause))?;
        done.map_err(|error| if error.code() == ErrorCode::NotFound { error } else { as_internal(&error) })
    }

    pub async fn save_sandbox(
        &self,
        tenant: &str,
        sandbox: &Sandbox,
        max_bytes: u64,
    ) -> Result<SnapshotInfo> {
        open_folder(self.root.join(tenant)).await?.save_within(sandbox, max_bytes).await.map(Into::into)
    }
}

pub(super) async fn open_folder(folder: PathBuf) -> Result<Snapshots> {
    let opened = tokio::task::spawn_blocking(|| Snapshots::open(folder)).await;
    opened
        .map_err(|cause| internal_error("use the snapshots", cause))?
        .map_err(|error| internal_error("open the snapshots", error))
}

impl OpenSnapshot {
    pub async fn resume(&self, stockade: &Stockade, policy: &Policy) -> Result<Sandbox> {
        self.snapshots.resume(stockade, policy, &self.id).await.map_err(blame_archive)
    }

    /// The language and the packages that the saved sandbox had.
    pub async fn packages(&self) -> Result<Option<(String, Vec<String>)>> {
        self.snapshots.packages(&self.id).await.map_err(blame_archive)
    }
}

/// Only the service writes archives, so a damaged one is never the client's fault.
fn blame_archive(error: Error) -> Error {
    if error.origin() == Some(Origin::SnapshotArchive) { as_internal(&error) } else { error }
}

fn as_internal(error: &Error) -> Error {
    Error::new(ErrorCode::Internal, error.to_string())
}

impl SnapshotStore for DiskStore {
    fn save<'a>(
        &'a self,
        tenant: &'a Tenant,
        live: &'a LiveSandbox,
        max_bytes: u64,
    ) -> StoreFuture<'a, SnapshotInfo> {
        self.save_sandbox(&tenant.name, &live.sandbox, max_bytes).boxed()
    }

    fn open<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, OpenSnapshot> {
        let id = id.to_owned();
        self.with_snapshots(tenant, |snapshots| {
            snapshots.path(&id).map(|_| OpenSnapshot { snapshots, id, _folder: None })
        })
        .boxed()
    }

    fn list<'a>(&'a self, tenant: &'a str) -> StoreFuture<'a, Vec<SnapshotInfo>> {
        self.with_snapshots(tenant, |snapshots| Ok(snapshots.list()?.into_iter().map(Into::into).collect()))
            .boxed()
    }

    fn delete<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, ()> {
        let id = id.to_owned();
        self.with_snapshots(tenant, move |snapshots| snapshots.delete(&id)).boxed()
    }
}

impl From<Snapshot> for SnapshotInfo {
    fn from(snapshot: Snapshot) -> Self {
        Self { id: snapshot.id, size: snapshot.size, created: snapshot.created }
    }
}
