//! Blobs in the state folder, with their records in its database.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rusqlite::{OptionalExtension, params};
use stockade::Result;

use super::{
    BLOCK, BlobFile, BlobFiles, BlobInfo, BlobStore, Draft, blocking, failed, make_folder, over_quota,
};
use crate::service::database::{Database, from_millis, signed, to_millis};
use crate::service::failure::ApiResult;
use crate::service::store::StoreFuture;
use crate::service::tenants::Tenant;
use crate::service::usage::UsageStore;

/// No tenant's name has a dot.
const DRAFTS: &str = ".drafts";
/// An older draft was left by a crash: an upload has a least rate.
const MAX_DRAFT_AGE: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone)]
pub(crate) struct DiskBlobs {
    root: PathBuf,
    drafts: PathBuf,
    database: Database,
}

impl DiskBlobs {
    pub fn new(root: PathBuf, database: Database) -> Self {
        Self { drafts: root.join(DRAFTS), root, database }
    }

    /// This blocks.
    pub fn locate(&self, tenant: &str, id: &str) -> Option<BlobFile> {
        let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let path = is_id.then(|| self.root.join(tenant).join(id))?;
        Some(BlobFile { size: fs::metadata(&path).ok()?.len(), path, _cached: None })
    }

    async fn keep(&self, mut draft: Draft) -> ApiResult<BlobInfo> {
        let (tenant, id, size) = (draft.tenant.clone(), draft.finish().await?, draft.size);
        draft.file.sync_all().await.map_err(failed)?;
        let _change = tenant.uploads.change.lock().await;
        let (root, folder, known) =
            (self.root.clone(), self.root.join(&tenant.name), self.record_of(&tenant.name, &id).await?);
        let quota = tenant.effective().config.max_blob_bytes.0;
        let is_new = known.is_none();
        if is_new && self.database.totals(&tenant.name).await?.blob_bytes + size.max(BLOCK) > quota {
            return Err(over_quota(quota));
        }
        let (from, to) = (draft.path.clone(), folder.join(&id));
        blocking(move || {
            make_folder(&folder)?;
            fs::rename(from, to)?;
            remove_old_drafts(&root.join(DRAFTS));
            [folder, root.clone(), root.join("..")]
                .iter()
                .try_for_each(|folder| File::open(folder)?.sync_all())
        })
        .await?;
        let (tenant, own) = (tenant.name.clone(), id.clone());
        let created = to_millis(known.map_or_else(SystemTime::now, |known| known.created));
        let insert = "INSERT INTO blobs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
        let file = self.root.join(&tenant).join(&id);
        let inserted =
            self.database.call(move |db| db.execute(insert, params![tenant, own, signed(size), created]));
        // No quota would count a file without its row.
        inserted.await.inspect_err(|_| drop(is_new.then(|| fs::remove_file(file))))?;
        Ok(BlobInfo { id, size, created: from_millis(created) })
    }

    async fn record_of(&self, tenant: &str, id: &str) -> Result<Option<BlobInfo>> {
        let (sql, names) = (
            "SELECT id, size, created FROM blobs WHERE tenant = ? AND id = ?",
            [tenant, id].map(str::to_owned),
        );
        self.database.call(|db| db.query_row(sql, names, info).optional()).await
    }

    async fn remove(&self, tenant: &Tenant, id: &str) -> Result<bool> {
        let _change = tenant.uploads.change.lock().await;
        let (file, names) = (self.locate(&tenant.name, id), [tenant.name.clone(), id.to_owned()]);
        // The file first, so that a crash leaves nothing that the quota does not count.
        let has_file = file.is_some();
        blocking(|| match file.map(|file| fs::remove_file(file.path)) {
            Some(Err(cause)) if cause.kind() != ErrorKind::NotFound => Err(cause),
            _ => Ok(()),
        })
        .await?;
        Ok(self
            .database
            .call(|db| db.execute("DELETE FROM blobs WHERE tenant = ? AND id = ?", names))
            .await?
            > 0
            || has_file)
    }
}

impl BlobStore for DiskBlobs {
    fn drafts(&self) -> &Path {
        &self.drafts
    }

    fn commit(&self, draft: Draft) -> BoxFuture<'_, ApiResult<BlobInfo>> {
        self.keep(draft).boxed()
    }

    /// A delete that failed halfway leaves a row with no file, and the client has to send that blob again.
    fn get<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, Option<BlobInfo>> {
        async move { Ok(self.record_of(tenant, id).await?.filter(|_| self.locate(tenant, id).is_some())) }
            .boxed()
    }

    fn list<'a>(&'a self, tenant: &'a str, after: String, limit: u32) -> StoreFuture<'a, Vec<BlobInfo>> {
        let sql = "SELECT id, size, created FROM blobs WHERE tenant = ? AND id > ? ORDER BY id LIMIT ?";
        let tenant = tenant.to_owned();
        self.database
            .call(move |db| db.prepare(sql)?.query_map(params![tenant, after, limit], info)?.collect())
            .boxed()
    }

    fn delete<'a>(&'a self, tenant: &'a Tenant, id: &'a str) -> StoreFuture<'a, bool> {
        self.remove(tenant, id).boxed()
    }

    fn files<'a>(&'a self, tenant: &'a str, ids: Vec<&'a str>) -> StoreFuture<'a, BlobFiles> {
        let (store, tenant, ids) =
            (self.clone(), tenant.to_owned(), Vec::from_iter(ids.into_iter().map(str::to_owned)));
        blocking(move || {
            Ok(ids.into_iter().filter_map(|id| store.locate(&tenant, &id).map(|file| (id, file))).collect())
        })
        .boxed()
    }
}

fn remove_old_drafts(folder: &Path) {
    for draft in fs::read_dir(folder).into_iter().flatten().flatten() {
        let age =
            draft.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
        age.filter(|age| *age > MAX_DRAFT_AGE).map(|_| fs::remove_file(draft.path()));
    }
}

fn info(row: &rusqlite::Row<'_>) -> rusqlite::Result<BlobInfo> {
    Ok(BlobInfo {
        id: row.get(0)?,
        size: row.get::<_, i64>(1)?.unsigned_abs(),
        created: from_millis(row.get(2)?),
    })
}
