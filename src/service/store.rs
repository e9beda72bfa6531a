//! Where tenants' snapshots are kept. The routes know only [`Store`].

use std::fs::File;
use std::path::PathBuf;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use stockade::{Policy, Result, Sandbox, Snapshot, Snapshots, Stockade};

pub(super) type Answer<'a, T> = BoxFuture<'a, Result<T>>;

pub(super) struct Saved {
    pub id: String,
    pub size: u64,
    pub created: SystemTime,
}

/// Each call sees one tenant's snapshots, and any other id is `NotFound`.
pub(super) trait Store: Send + Sync {
    /// Once this returns, the snapshot outlasts a crash. One over `room` bytes is `OverQuota`.
    fn save<'a>(&'a self, tenant: &'a str, sandbox: &'a Sandbox, room: u64) -> Answer<'a, Saved>;
    fn resume<'a>(
        &'a self,
        tenant: &'a str,
        id: &'a str,
        on: (&'a Stockade, &'a Policy),
    ) -> Answer<'a, Sandbox>;
    /// Oldest first.
    fn list<'a>(&'a self, tenant: &'a str) -> Answer<'a, Vec<Saved>>;
    fn delete<'a>(&'a self, tenant: &'a str, id: &'a str) -> Answer<'a, ()>;
}

/// A folder for each tenant, on this host.
pub(super) struct OnDisk {
    top: PathBuf,
    /// `top` leads through this descriptor.
    _anchor: File,
}

impl OnDisk {
    pub fn new(top: PathBuf, anchor: File) -> Self {
        Self { top, _anchor: anchor }
    }

    /// Off the async threads, because a disk can be slow.
    async fn with<T: Send + 'static>(
        &self,
        tenant: &str,
        work: impl FnOnce(Snapshots) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.top.join(tenant);
        let open = || Snapshots::open(folder).map_err(|error| super::broken("open the snapshots", error));
        let done = tokio::task::spawn_blocking(|| work(open()?)).await;
        done.map_err(|cause| super::broken("use the snapshots", cause))?
    }
}

impl Store for OnDisk {
    fn save<'a>(&'a self, tenant: &'a str, sandbox: &'a Sandbox, room: u64) -> Answer<'a, Saved> {
        async move { self.with(tenant, Ok).await?.save_within(sandbox, room).await.map(saved) }.boxed()
    }

    fn resume<'a>(
        &'a self,
        tenant: &'a str,
        id: &'a str,
        on: (&'a Stockade, &'a Policy),
    ) -> Answer<'a, Sandbox> {
        async move { self.with(tenant, Ok).await?.resume(on.0, on.1, id).await }.boxed()
    }

    fn list<'a>(&'a self, tenant: &'a str) -> Answer<'a, Vec<Saved>> {
        self.with(tenant, |snapshots| Ok(snapshots.list()?.into_iter().map(saved).collect())).boxed()
    }

    fn delete<'a>(&'a self, tenant: &'a str, id: &'a str) -> Answer<'a, ()> {
        let id = id.to_owned();
        self.with(tenant, move |snapshots| snapshots.delete(&id)).boxed()
    }
}

fn saved(snapshot: Snapshot) -> Saved {
    Saved { id: snapshot.id, size: snapshot.size, created: snapshot.created }
}
