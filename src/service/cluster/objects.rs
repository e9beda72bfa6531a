//! Files in the object store, each with a row that says whose it is and what it hashes to.
//!
//! The row is `pending` during the upload, so that it counts against the quota and is found after a crash. The store
//! needs no conditional write, since no key is used twice.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use sha2::{Digest, Sha256};
use stockade::{Error, ErrorCode, Result};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;
use tokio_postgres::Row;

use super::node::Token;
use super::postgres::{Postgres, column, comparable, count, params};
use super::shares::TenantShares;
use super::storage::STALL_TIMEOUT;
use super::{causes, node_was_removed, unavailable};
use crate::service::database::signed;
use crate::service::{internal_error, keys};

/// S3 takes 10,000 parts, so an object can have 80 GiB.
const PART_BYTES: usize = 8 << 20;
/// Bounds the memory and the connections of transfers.
pub(crate) const MAX_TRANSFERS: usize = 16;

pub(super) struct Objects {
    store: Arc<dyn ObjectStore>,
    database: Postgres,
    transfers: Semaphore,
    shares: TenantShares,
    pub has_garbage: Notify,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Snapshot,
    Parked,
    Blob,
}

pub(super) struct NewObject<'a> {
    pub tenant: &'a str,
    pub kind: Kind,
    pub id: &'a str,
    pub file: &'a std::path::Path,
    pub bytes: u64,
    pub created: SystemTime,
}

/// For all the tenant's objects of one kind.
#[derive(Clone, Copy)]
pub(super) struct ObjectQuota {
    pub bytes: u64,
    pub count: usize,
}

/// It is in the store, and is deleted again unless it is marked ready.
pub(super) struct Uploaded {
    pub key: String,
    pub sha256: String,
    pub token: Token,
}

pub(super) struct StoredObject {
    pub key: String,
    pub id: String,
    pub bytes: u64,
    pub created: SystemTime,
    sha256: String,
}

/// Dropping it aborts the upload. Its parts would otherwise stay in the store, where no quota counts them.
struct Parts(Option<Box<dyn MultipartUpload>>);

impl Drop for Parts {
    fn drop(&mut self) {
        if let (Some(mut upload), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { upload.abort().await });
        }
    }
}

impl ObjectQuota {
    pub const NONE: Self = Self { bytes: u64::MAX, count: usize::MAX };
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshots",
            Self::Parked => "parked",
            Self::Blob => "blobs",
        }
    }
}

fn store_failed(cause: impl std::error::Error) -> Error {
    // What S3 says after its message can repeat the request, with a session's token.
    unavailable("use the object store", causes(&cause).split("</Message>").next().unwrap_or_default())
}

fn spool_failed(cause: std::io::Error) -> Error {
    internal_error("use a file in the state folder", cause)
}

fn stored_object(row: &Row) -> Result<StoredObject> {
    Ok(StoredObject {
        key: column(row, "key")?,
        id: column(row, "id")?,
        bytes: count(row, "bytes")?,
        created: column(row, "created")?,
        sha256: column(row, "sha256")?,
    })
}

impl Objects {
    pub fn new(store: Arc<dyn ObjectStore>, database: Postgres) -> Self {
        Self {
            store,
            database,
            transfers: Semaphore::new(MAX_TRANSFERS),
            shares: TenantShares::half_of(MAX_TRANSFERS),
            has_garbage: Notify::new(),
        }
    }

    /// Writes, reads and deletes an object, so that wrong keys show at the start and not at a drain.
    pub async fn probe(&self) -> Result<()> {
        let key = Path::from(format!("probes/{}", keys::new_id()?));
        let tried = async {
            self.store.put(&key, "probe".into()).await?;
            self.store.get(&key).await?.bytes().await?;
            self.store.delete(&key).await
        };
        let tried = timeout(STALL_TIMEOUT / 4, tried)
            .await
            .map_err(store_failed)
            .and_then(|it| it.map_err(store_failed));
        tried.map_err(|error| error.with_hint("Check [storage], and that the service's user may write there"))
    }

    /// Warns if this is not the store that the database describes. It is no error, or a cluster whose objects are gone for
    /// good could not start.
    pub async fn check_contents(&self) -> Result<()> {
        let sql = "SELECT (SELECT key FROM objects WHERE state = 'ready' LIMIT 1)";
        if let Some(key) = self.database.value::<Option<String>>(sql, params![]).await?
            && let Err(object_store::Error::NotFound { .. }) = self.store.head(&key.as_str().into()).await
        {
            tracing::warn!(
                "the store lacks {key}, which the database lists. Correct storage.url, or copy the objects there"
            );
        }
        Ok(())
    }

    /// `None` if the tenant has no room for it.
    pub async fn upload(
        &self,
        token: Token,
        new: &NewObject<'_>,
        quota: ObjectQuota,
    ) -> Result<Option<Uploaded>> {
        let NewObject { tenant, kind, id, file, bytes, created } = *new;
        let (key, kind) = (format!("{}/{tenant}/{}", kind.name(), keys::new_id()?), kind.name());
        let [bytes, max_bytes, max_count] = [signed(bytes), signed(quota.bytes), signed(quota.count)];
        let sql = "SELECT begin_object($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";
        let values =
            params![key, token.node.id, token.number, tenant, kind, id, bytes, created, max_bytes, max_count];
        if !self.database.value::<bool>(sql, values).await? {
            token.settle();
            return Ok(None);
        }
        let sha256 = self.put(&key.as_str().into(), file).await?;
        Ok(Some(Uploaded { key, sha256, token }))
    }

    /// Returns the file's hash.
    async fn put(&self, key: &Path, file: &std::path::Path) -> Result<String> {
        let _transfer = self.start_transfer().await;
        let (mut file, mut hash, mut parts) =
            (File::open(file).await.map_err(spool_failed)?, Sha256::new(), Parts(None));
        loop {
            let mut part = Vec::new();
            let is_last =
                (&mut file).take(PART_BYTES as u64).read_to_end(&mut part).await.map_err(spool_failed)?
                    < PART_BYTES;
            hash.update(&part);
            let upload = match &mut parts.0 {
                Some(upload) => upload,
                None if is_last => break self.store.put(key, part.into()).await.map(drop),
                none => none.insert(self.store.put_multipart(key).await.map_err(store_failed)?),
            };
            if !part.is_empty() {
                upload.put_part(part.into()).await.map_err(store_failed)?;
            }
            if is_last {
                break upload.complete().await.map(|_| parts.0 = None);
            }
        }
        .map_err(store_failed)?;
        Ok(hex::encode(hash.finalize()))
    }

    async fn start_transfer(&self) -> impl Sized {
        (self.shares.take().await, self.transfers.acquire().await)
    }

    /// Once this returns, every node finds it.
    pub async fn finish(&self, Uploaded { key, sha256, token }: Uploaded) -> Result<()> {
        let sql = "SELECT finish_object($1, $2, $3, $4)";
        let is_ready: bool =
            self.database.value(sql, params![key, token.node.id, token.number, sha256]).await?;
        token.settle();
        is_ready.then_some(()).ok_or_else(node_was_removed)
    }

    /// Those of `ids` that the tenant has.
    pub async fn find(
        &self,
        tenant: &str,
        kind: Kind,
        ids: impl IntoIterator<Item = &str>,
    ) -> Result<Vec<StoredObject>> {
        let ids = Vec::from_iter(ids.into_iter().map(comparable));
        let sql =
            "SELECT * FROM objects WHERE tenant = $1 AND kind = $2 AND state = 'ready' AND id = ANY ($3)";
        self.database.rows(sql, params![tenant, kind.name(), ids]).await?.iter().map(stored_object).collect()
    }

    /// In the order of their ids.
    pub async fn list(&self, tenant: &str, kind: Kind, after: &str, limit: u32) -> Result<Vec<StoredObject>> {
        let sql = "SELECT * FROM objects WHERE tenant = $1 AND kind = $2 AND state = 'ready' AND id > $3 ORDER BY id LIMIT $4";
        let (after, limit) = (comparable(after), signed(limit));
        self.database
            .rows(sql, params![tenant, kind.name(), after, limit])
            .await?
            .iter()
            .map(stored_object)
            .collect()
    }

    /// Copies it to a new file, and checks its hash.
    pub async fn download(&self, object: &StoredObject, to: &std::path::Path) -> Result<()> {
        let _transfer = self.start_transfer().await;
        let mut pieces =
            self.store.get(&object.key.as_str().into()).await.map_err(store_failed)?.into_stream();
        let (mut file, mut hash, mut bytes) =
            (File::create(to).await.map_err(spool_failed)?, Sha256::new(), 0);
        while let Some(piece) =
            timeout(STALL_TIMEOUT, pieces.try_next()).await.map_err(store_failed)?.map_err(store_failed)?
        {
            bytes += piece.len() as u64;
            hash.update(&piece);
            if bytes > object.bytes {
                break;
            }
            file.write_all(&piece).await.map_err(spool_failed)?;
        }
        if hex::encode(hash.finalize()) != object.sha256 {
            return Err(Error::new(
                ErrorCode::Internal,
                format!("the object {} has been changed or damaged", object.key),
            ));
        }
        file.flush().await.map_err(spool_failed)
    }

    /// Returns whether there was one. Its quota is free at once, and the store's room a little later.
    pub async fn delete(&self, tenant: &str, kind: Kind, id: &str) -> Result<bool> {
        let sql = "UPDATE objects SET state = 'deleting', delete_after = clock_timestamp()
                   WHERE tenant = $1 AND kind = $2 AND id = $3 AND state = 'ready'";
        self.database.execute(sql, params![tenant, kind.name(), comparable(id)]).await
    }

    /// Never returns.
    pub async fn keep_collecting_garbage(&self) {
        loop {
            self.has_garbage.notified().await;
            match self.collect_garbage().await {
                Ok(0) => {}
                Ok(_) => self.has_garbage.notify_one(),
                Err(error) => tracing::warn!("cannot remove deleted objects, and will try again: {error}"),
            }
        }
    }

    /// Returns how many objects it removed.
    async fn collect_garbage(&self) -> Result<usize> {
        // The new time keeps other nodes from the same ones, and brings them up again if this fails.
        let sql = "WITH taken AS (
                       UPDATE objects SET delete_after = clock_timestamp() + interval '1 minute'
                       WHERE key IN (SELECT key FROM objects WHERE delete_after <= now() LIMIT 100 FOR UPDATE SKIP LOCKED)
                       RETURNING key
                   ) SELECT ARRAY(SELECT key FROM taken)";
        let keys: Vec<String> = self.database.value(sql, params![]).await?;
        let paths = Vec::from_iter(keys.iter().map(|key| Ok(Path::from(key.as_str()))));
        let mut deleted = self.store.delete_stream(stream::iter(paths).boxed());
        while let Some(outcome) = deleted.next().await {
            match outcome {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(cause) => return Err(store_failed(cause)),
            }
        }
        self.database
            .execute("DELETE FROM objects WHERE key = ANY ($1)", params![keys])
            .await
            .map(|_| keys.len())
    }
}
