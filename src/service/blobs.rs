//! Tenants' test data. A blob's id is its SHA-256, so that sending it again stores nothing more.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use rusqlite::{OptionalExtension, params};
use sha2::{Digest, Sha256};
use stockade::Result;
use tokio::io::AsyncWriteExt;

use super::database::{Database, from_millis, signed, to_millis};
use super::failure::{ApiResult, Failure};
use super::tenants::Tenant;
use super::{internal_error, keys};

/// The library's limit on a case's input.
pub(super) const MAX_BLOB_BYTES: u64 = 256 << 20;
/// What the smallest blob counts as. `schema.sql` has the same figure.
const BLOCK: u64 = 4096;
/// No tenant's name has a dot.
const DRAFTS: &str = ".drafts";
/// An older draft was left by a crash: an upload has a least rate.
const MAX_DRAFT_AGE: Duration = Duration::from_secs(2 * 3600);

pub(super) struct BlobStore {
    root: PathBuf,
    database: Database,
}

/// A tenant's uploads in progress.
#[derive(Default)]
pub(super) struct Uploads {
    bytes: AtomicU64,
    /// Keeps a blob's file and its row in step.
    change: tokio::sync::Mutex<()>,
}

pub(super) struct BlobInfo {
    pub id: String,
    pub size: u64,
    pub created: SystemTime,
}

/// A blob that is arriving. Dropping it removes its file.
pub(super) struct Draft {
    tenant: Arc<Tenant>,
    path: PathBuf,
    file: tokio::fs::File,
    hash: Sha256,
    size: u64,
}

impl BlobStore {
    pub fn new(root: PathBuf, database: Database) -> Self {
        Self { root, database }
    }

    /// The file and the size of one of the tenant's blobs. This blocks.
    pub fn locate(&self, tenant: &str, id: &str) -> Option<(PathBuf, u64)> {
        let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let path = is_id.then(|| self.root.join(tenant).join(id))?;
        let size = fs::metadata(&path).ok()?.len();
        Some((path, size))
    }

    pub async fn begin(&self, tenant: &Arc<Tenant>) -> Result<Draft> {
        let path = self.root.join(DRAFTS).join(keys::new_id()?);
        let (folders, own) = ([DRAFTS, &tenant.name].map(|name| self.root.join(name)), path.clone());
        let file = blocking(move || {
            folders
                .iter()
                .try_for_each(|folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))?;
            for draft in fs::read_dir(&folders[0])?.flatten() {
                let age = draft
                    .metadata()
                    .and_then(|found| found.modified())
                    .ok()
                    .and_then(|time| time.elapsed().ok());
                age.filter(|age| *age > MAX_DRAFT_AGE).map(|_| fs::remove_file(draft.path()));
            }
            File::options().write(true).create_new(true).mode(0o600).open(own)
        });
        Ok(Draft { tenant: tenant.clone(), path, file: file.await?.into(), hash: Sha256::new(), size: 0 })
    }

    /// Once this returns, the blob outlasts a crash.
    pub async fn commit(&self, mut draft: Draft) -> ApiResult<BlobInfo> {
        draft.file.flush().await.and(draft.file.sync_all().await).map_err(failed)?;
        let (tenant, id, size) = (draft.tenant.clone(), hex::encode(draft.hash.finalize_reset()), draft.size);
        let _change = tenant.uploads.change.lock().await;
        let (root, folder, known) =
            (self.root.clone(), self.root.join(&tenant.name), self.record_of(&tenant.name, &id).await?);
        let quota = tenant.effective().config.max_blob_bytes.0;
        let is_new = known.is_none();
        if is_new && self.bytes_of(&tenant.name).await? + size.max(BLOCK) > quota {
            return Err(over_quota(quota));
        }
        let (from, to) = (draft.path.clone(), folder.join(&id));
        blocking(move || {
            fs::rename(from, to)?;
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

    /// A delete that failed halfway leaves a row with no file, and the client has to send that blob again.
    pub async fn get(&self, tenant: &str, id: &str) -> Result<Option<BlobInfo>> {
        Ok(self.record_of(tenant, id).await?.filter(|_| self.locate(tenant, id).is_some()))
    }

    async fn record_of(&self, tenant: &str, id: &str) -> Result<Option<BlobInfo>> {
        let (sql, names) = (
            "SELECT id, size, created FROM blobs WHERE tenant = ? AND id = ?",
            [tenant, id].map(str::to_owned),
        );
        self.database.call(|db| db.query_row(sql, names, info).optional()).await
    }

    /// In the order of their ids.
    pub async fn list(&self, tenant: &str, after: String, limit: u32) -> Result<Vec<BlobInfo>> {
        let sql = "SELECT id, size, created FROM blobs WHERE tenant = ? AND id > ? ORDER BY id LIMIT ?";
        let tenant = tenant.to_owned();
        self.database
            .call(move |db| db.prepare(sql)?.query_map(params![tenant, after, limit], info)?.collect())
            .await
    }

    /// Returns whether there was one.
    pub async fn delete(&self, tenant: &Tenant, id: &str) -> Result<bool> {
        let _change = tenant.uploads.change.lock().await;
        let (file, names) = (self.locate(&tenant.name, id), [tenant.name.clone(), id.to_owned()]);
        // The file first, so that a crash leaves nothing that the quota does not count.
        let has_file = file.is_some();
        blocking(|| match file.map(|(path, _)| fs::remove_file(path)) {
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

    async fn bytes_of(&self, tenant: &str) -> Result<u64> {
        let (sql, tenant) = ("SELECT blob_bytes FROM tenants WHERE name = ?", [tenant.to_owned()]);
        let bytes: Option<i64> =
            self.database.call(|db| db.query_row(sql, tenant, |row| row.get(0)).optional()).await?;
        Ok(bytes.unwrap_or(0).unsigned_abs())
    }
}

impl Draft {
    /// Drafts have a quota of the same size beside the blobs', since one may turn out to be stored already.
    pub async fn write(&mut self, bytes: &[u8]) -> ApiResult<()> {
        let (length, quota) = (bytes.len() as u64, self.tenant.effective().config.max_blob_bytes.0);
        self.size += length;
        if self.tenant.uploads.bytes.fetch_add(length, Ordering::Relaxed) + length > quota {
            let why = format!("your uploads in progress would be over your quota of {quota} bytes");
            return Err(Failure::over_quota(why).with_hint("Send fewer at once, or smaller ones"));
        }
        self.hash.update(bytes);
        Ok(self.file.write_all(bytes).await.map_err(failed)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.tenant.uploads.bytes.fetch_sub(self.size, Ordering::Relaxed);
        // After a commit there is none.
        let _ = fs::remove_file(&self.path);
    }
}

fn info(row: &rusqlite::Row<'_>) -> rusqlite::Result<BlobInfo> {
    Ok(BlobInfo {
        id: row.get(0)?,
        size: row.get::<_, i64>(1)?.unsigned_abs(),
        created: from_millis(row.get(2)?),
    })
}

fn over_quota(quota: u64) -> Failure {
    Failure::over_quota(format!("your blobs would be over your quota of {quota} bytes"))
        .with_hint("Delete some")
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from).flatten().map_err(failed)
}

fn failed(cause: io::Error) -> stockade::Error {
    internal_error("keep a blob in the state folder", cause)
}
