//! Where tenants' snapshots are kept. The routes know only [`SnapshotStore`].

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use stockade::{Error, ErrorCode, Origin, Policy, Result, Sandbox, Snapshot, Snapshots, Stockade};

pub(super) type StoreFuture<'a, T> = BoxFuture<'a, Result<T>>;

pub(super) struct SnapshotInfo {
    pub id: String,
    pub size: u64,
    pub created: SystemTime,
}

/// Each call sees one tenant's snapshots, and any other id is `NotFound`. A fault of the store is `Internal`.
pub(super) trait SnapshotStore: Send + Sync {
    /// Once this returns, the snapshot outlasts a crash. One over `max_bytes` bytes is `OverQuota`.
    fn save<'a>(
        &'a self,
        tenant: &'a str,
        sandbox: &'a Sandbox,
        max_bytes: u64,
    ) -> StoreFuture<'a, SnapshotInfo>;
    fn resume<'a>(
        &'a self,
        tenant: &'a str,
        id: &'a str,
        on: (&'a Stockade, &'a Policy),
    ) -> StoreFuture<'a, Sandbox>;
    /// The language and the packages that the saved sandbox had.
    fn packages<'a>(&'a self, tenant: &'a str, id: &'a str)
    -> StoreFuture<'a, Option<(String, Vec<String>)>>;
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

    /// Runs `work` on a blocking thread. A client chooses only the id, so any error but `NotFound` is
    /// internal.
    async fn with_snapshots<T: Send + 'static>(
        &self,
        tenant: &str,
        work: impl FnOnce(Snapshots) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.root.join(tenant);
        let open =
            || Snapshots::open(folder).map_err(|error| super::internal_error("open the snapshots", error));
        let done = tokio::task::spawn_blocking(|| work(open()?)).await;
        let done = done.map_err(|cause| super::internal_error("use the snapshots", cause))?;
        done.map_err(|error| if error.code() == ErrorCode::NotFound { error } else { as_internal(&error) })
    }

    /// The tenant's snapshots, if this one of them can be read.
    async fn holding(&self, tenant: &str, id: &str) -> Result<Snapshots> {
        let id = id.to_owned();
        self.with_snapshots(tenant, move |snapshots| snapshots.path(&id).map(|_| snapshots)).await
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
        tenant: &'a str,
        sandbox: &'a Sandbox,
        max_bytes: u64,
    ) -> StoreFuture<'a, SnapshotInfo> {
        async move {
            self.with_snapshots(tenant, Ok)
                .await?
                .save_within(sandbox, max_bytes)
                .await
                .map(to_info)
        }
        .boxed()
    }

    fn resume<'a>(
        &'a self,
        tenant: &'a str,
        id: &'a str,
        on: (&'a Stockade, &'a Policy),
    ) -> StoreFuture<'a, Sandbox> {
        async move { self.holding(tenant, id).await?.resume(on.0, on.1, id).await.map_err(blame_archive) }
            .boxed()
    }

    fn packages<'a>(
        &'a self,
        tenant: &'a str,
        id: &'a str,
    ) -> StoreFuture<'a, Option<(String, Vec<String>)>> {
        async move { self.holding(tenant, id).await?.packages(id).await.map_err(blame_archive) }.boxed()
    }

    fn list<'a>(&'a self, tenant: &'a str) -> StoreFuture<'a, Vec<SnapshotInfo>> {
        self.with_snapshots(tenant, |snapshots| Ok(snapshots.list()?.into_iter().map(to_info).collect()))
            .boxed()
    }

    fn delete<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, ()> {
        let id = id.to_owned();
        self.with_snapshots(tenant, move |snapshots| snapshots.delete(&id)).boxed()
    }
}

fn to_info(snapshot: Snapshot) -> SnapshotInfo {
    SnapshotInfo { id: snapshot.id, size: snapshot.size, created: snapshot.created }
}
