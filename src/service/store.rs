//! Where tenants' snapshots are kept. The routes know only [`Store`].

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use stockade::{Error, ErrorCode, Policy, Result, Sandbox, Snapshot, Snapshots, Stockade};

pub(super) type Answer<'a, T> = BoxFuture<'a, Result<T>>;

pub(super) struct Saved {
    pub id: String,
    pub size: u64,
    pub created: SystemTime,
}

/// Each call sees one tenant's snapshots, and any other id is `NotFound`. A fault of the store is `Internal`.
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
    anchor: File,
}

impl OnDisk {
    pub fn new(top: PathBuf, anchor: File) -> Self {
        Self { top, anchor }
    }

    /// For the log, with the state folder's own path in place of the descriptor's.
    fn fault(&self, error: Error) -> Error {
        let link = format!("/proc/self/fd/{}", self.anchor.as_raw_fd());
        let folder = std::fs::read_link(&link).unwrap_or_else(|_| link.clone().into());
        Error::new(ErrorCode::Internal, error.to_string().replace(&link, &folder.to_string_lossy()))
    }

    /// Off the async threads, because a disk can be slow. Of what `work` meets, a client chooses only the id.
    async fn with<T: Send + 'static>(
        &self,
        tenant: &str,
        work: impl FnOnce(Snapshots) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.top.join(tenant);
        let open = || Snapshots::open(folder).map_err(|error| super::broken("open the snapshots", error));
        let done = tokio::task::spawn_blocking(|| work(open()?)).await;
        let done = done.map_err(|cause| super::broken("use the snapshots", cause))?;
        done.map_err(|error| if error.code() == ErrorCode::NotFound { error } else { self.fault(error) })
    }
}

impl Store for OnDisk {
    fn save<'a>(&'a self, tenant: &'a str, sandbox: &'a Sandbox, room: u64) -> Answer<'a, Saved> {
        let blame =
            |error: Error| if error.code() == ErrorCode::Internal { self.fault(error) } else { error };
        async move { self.with(tenant, Ok).await?.save_within(sandbox, room).await.map(saved).map_err(blame) }
            .boxed()
    }

    fn resume<'a>(
        &'a self,
        tenant: &'a str,
        id: &'a str,
        on: (&'a Stockade, &'a Policy),
    ) -> Answer<'a, Sandbox> {
        let named = id.to_owned();
        let readable = move |snapshots: Snapshots| snapshots.path(&named).map(|_| snapshots);
        // No client writes an archive, so none is to blame for one.
        let blame = move |error: Error| {
            let starts =
                |why| error.to_string().starts_with(&format!("cannot resume the snapshot {id}: {why}"));
            if starts("it is damaged") || starts("it has format version") { self.fault(error) } else { error }
        };
        async move { self.with(tenant, readable).await?.resume(on.0, on.1, id).await.map_err(blame) }.boxed()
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
