//! Blobs in the object store, and a cache of them in the spool.
//!
//! The database is asked before each use, so no node serves a blob that another has deleted.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use stockade::Result;
use tokio::sync::OnceCell;

use super::Cluster;
use super::objects::{Kind, NewObject, ObjectQuota, StoredObject};
use super::spool::SpoolEntry;
use crate::service::blobs::{BLOCK, BlobFile, BlobFiles, BlobInfo, BlobStore, Draft, over_quota};
use crate::service::failure::ApiResult;
use crate::service::lock;
use crate::service::store::StoreFuture;
use crate::service::tenants::Tenant;

/// For one request, so that it leaves transfers for others.
const DOWNLOADS_AT_ONCE: usize = 4;

pub(super) struct ClusterBlobs {
    cluster: Arc<Cluster>,
    max_cached_bytes: u64,
    cache: Mutex<Cache>,
}

/// By key, which no two tenants share. A file that is evicted stays until the judges that use it have ended.
#[derive(Default)]
struct Cache {
    entries: HashMap<String, Cached>,
    bytes: u64,
}

struct Cached {
    file: Arc<OnceCell<Arc<SpoolEntry>>>,
    bytes: u64,
    used: Instant,
}

fn describe(object: StoredObject) -> BlobInfo {
    BlobInfo { id: object.id, size: object.bytes, created: object.created }
}

impl Cache {
    fn entry(&mut self, object: &StoredObject, max_bytes: u64) -> Arc<OnceCell<Arc<SpoolEntry>>> {
        let cached = self.entries.entry(object.key.clone()).or_insert_with(|| {
            self.bytes += object.bytes.max(BLOCK);
            Cached { file: Arc::default(), bytes: object.bytes.max(BLOCK), used: Instant::now() }
        });
        cached.used = Instant::now();
        let file = cached.file.clone();
        if self.bytes > max_bytes {
            let mut oldest_last = Vec::from_iter(self.entries.drain());
            oldest_last.sort_unstable_by_key(|(_, cached)| std::cmp::Reverse(cached.used));
            // A little more than is needed, so that the next blob does not sort them all again.
            while self.bytes > max_bytes - max_bytes / 16
                && let Some((_, evicted)) = oldest_last.pop()
            {
                self.bytes -= evicted.bytes;
            }
            self.entries.extend(oldest_last);
        }
        file
    }
}

impl ClusterBlobs {
    pub fn new(cluster: Arc<Cluster>, max_cached_bytes: u64) -> Self {
        Self { cluster, max_cached_bytes, cache: Mutex::default() }
    }

    async fn file(&self, object: StoredObject) -> Result<(String, BlobFile)> {
        let cell = lock(&self.cache).entry(&object, self.max_cached_bytes);
        let download = async || {
            let file = self.cluster.spool.entry()?;
            self.cluster.objects.download(&object, file.path()).await.map(|()| Arc::new(file))
        };
        let file = cell.get_or_try_init(download).await?.clone();
        Ok((object.id, BlobFile { path: file.path().into(), size: object.bytes, _cached: Some(file) }))
    }
}

impl BlobStore for ClusterBlobs {
    fn drafts(&self) -> &Path {
        self.cluster.spool.folder()
    }

    fn commit(&self, mut draft: Draft) -> BoxFuture<'_, ApiResult<BlobInfo>> {
        async move {
            let (id, objects) = (draft.finish().await?, &self.cluster.objects);
            let (tenant, created) = (draft.tenant.name.as_str(), SystemTime::now());
            // Otherwise two uploads of one blob would both count against the quota.
            let _turn = draft.tenant.uploads.change.lock().await;
            if let Some(known) = self.get(tenant, &id).await? {
                return Ok(known);
            }
            let quota =
                ObjectQuota { bytes: draft.tenant.effective().config.max_blob_bytes.0, ..ObjectQuota::NONE };
            let new = NewObject {
                tenant,
                kind: Kind::Blob,
                id: &id,
                file: &draft.path,
                bytes: draft.size,
                created,
            };
            let uploaded = objects.upload(self.cluster.node().token(), &new, quota).await?;
            objects.finish(uploaded.ok_or_else(|| over_quota(quota.bytes))?).await?;
            Ok(BlobInfo { id, size: draft.size, created })
        }
        .boxed()
    }

    fn get<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, Option<BlobInfo>> {
        async move { Ok(self.cluster.objects.find(tenant, Kind::Blob, [id]).await?.pop().map(describe)) }
            .boxed()
    }

    fn list<'a>(&'a self, tenant: &'a str, after: String, limit: u32) -> StoreFuture<'a, Vec<BlobInfo>> {
        async move {
            Ok(self
                .cluster
                .objects
                .list(tenant, Kind::Blob, &after, limit)
                .await?
                .into_iter()
                .map(describe)
                .collect())
        }
        .boxed()
    }

    fn delete<'a>(&'a self, tenant: &'a Tenant, id: &'a str) -> StoreFuture<'a, bool> {
        self.cluster.objects.delete(&tenant.name, Kind::Blob, id).boxed()
    }

    fn files<'a>(&'a self, tenant: &'a str, ids: Vec<&'a str>) -> StoreFuture<'a, BlobFiles> {
        async move {
            let found = self.cluster.objects.find(tenant, Kind::Blob, ids).await?;
            stream::iter(found)
                .map(|object| self.file(object))
                .buffer_unordered(DOWNLOADS_AT_ONCE)
                .try_collect()
                .await
        }
        .boxed()
    }
}
