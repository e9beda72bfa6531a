//! Snapshots in the object store. The library reads and writes them as files, in the spool.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use stockade::{Error, ErrorCode, Result, Sandbox, Snapshot};

use super::Cluster;
use super::objects::{Kind, NewObject, ObjectQuota};
use super::spool::SpoolEntry;
use crate::service::live_sandboxes::LiveSandbox;
use crate::service::store::{
    MAX_SNAPSHOTS, OpenSnapshot, SnapshotInfo, SnapshotStore, StoreFuture, open_folder,
};
use crate::service::tenants::Tenant;

pub(super) struct ClusterSnapshots(pub Arc<Cluster>);

/// A sandbox's files, which have yet to be uploaded.
pub(super) struct Archive {
    pub snapshot: Snapshot,
    file: PathBuf,
    _folder: SpoolEntry,
}

impl Archive {
    pub fn as_object<'a>(&'a self, tenant: &'a str, kind: Kind) -> NewObject<'a> {
        let Snapshot { id, size, created, .. } = &self.snapshot;
        NewObject { tenant, kind, id, file: &self.file, bytes: *size, created: *created }
    }
}

fn not_found(id: &str) -> Error {
    Error::new(
        ErrorCode::NotFound,
        format!("the snapshot {:?} was not found", String::from_iter(id.chars().take(64))),
    )
}

impl Cluster {
    pub(super) async fn archive(&self, sandbox: &Sandbox, max_bytes: u64) -> Result<Archive> {
        let folder = self.spool.entry()?;
        let snapshots = open_folder(folder.path().into()).await?;
        let snapshot = snapshots.save_within(sandbox, max_bytes).await?;
        Ok(Archive { file: snapshots.path(&snapshot.id)?, snapshot, _folder: folder })
    }

    pub(super) async fn open_archive(&self, tenant: &str, kind: Kind, id: &str) -> Result<OpenSnapshot> {
        let find = async || self.objects.find(tenant, kind, [id]).await?.pop().ok_or_else(|| not_found(id));
        let (object, folder) = (find().await?, self.spool.entry()?);
        let snapshots = open_folder(folder.path().into()).await?;
        // The database's id is not trusted with a path.
        let name = format!("{}.tar.zst", hex::encode(hex::decode(&object.id).unwrap_or_default()));
        if let Err(error) = self.objects.download(&object, &folder.path().join(name)).await {
            // It may have been deleted meanwhile.
            return find().await.and(Err(error));
        }
        Ok(OpenSnapshot { snapshots, id: object.id, _folder: Some(folder) })
    }
}

impl SnapshotStore for ClusterSnapshots {
    fn save<'a>(
        &'a self,
        tenant: &'a Tenant,
        live: &'a LiveSandbox,
        max_bytes: u64,
    ) -> StoreFuture<'a, SnapshotInfo> {
        async move {
            let Self(cluster) = self;
            let archive = cluster.archive(&live.sandbox, max_bytes).await?;
            let quota =
                ObjectQuota { bytes: tenant.effective().config.max_snapshot_bytes.0, count: MAX_SNAPSHOTS };
            let new = archive.as_object(&tenant.name, Kind::Snapshot);
            let uploaded =
                cluster.objects.upload(cluster.node().token(), &new, quota).await?.ok_or_else(|| {
                    Error::new(
                        ErrorCode::OverQuota,
                        "other saves have taken the rest of your quota of snapshots",
                    )
                    .with_hint("Delete one")
                })?;
            cluster.objects.finish(uploaded).await?;
            if let Some(ownership) = &live.ownership {
                ownership.set_last_snapshot(new.id).await?;
            }
            Ok(archive.snapshot.into())
        }
        .boxed()
    }

    fn open<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, OpenSnapshot> {
        self.0.open_archive(tenant, Kind::Snapshot, id).boxed()
    }

    fn list<'a>(&'a self, tenant: &'a str) -> StoreFuture<'a, Vec<SnapshotInfo>> {
        async move {
            let mut all = self.0.objects.list(tenant, Kind::Snapshot, "", u32::MAX).await?;
            all.sort_by_key(|object| object.created);
            Ok(all
                .into_iter()
                .map(|it| SnapshotInfo { id: it.id, size: it.bytes, created: it.created })
                .collect())
        }
        .boxed()
    }

    fn delete<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, ()> {
        async move {
            self.0
                .objects
                .delete(tenant, Kind::Snapshot, id)
                .await?
                .then_some(())
                .ok_or_else(|| not_found(id))
        }
        .boxed()
    }
}
