//! Tenants' test data. A blob's id is its SHA-256, so that sending it again stores nothing more.

mod disk;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

pub(super) use disk::DiskBlobs;
use futures_util::future::BoxFuture;
use sha2::{Digest, Sha256};
use stockade::Result;
use tokio::io::AsyncWriteExt;

use super::cluster::SpoolEntry;
use super::failure::{ApiResult, Failure};
use super::store::StoreFuture;
use super::tenants::Tenant;
use super::{internal_error, keys};

/// The library's limit on a case's input.
pub(super) const MAX_BLOB_BYTES: u64 = 256 << 20;
/// What the smallest blob counts as. Both databases' schemas have the same figure.
pub(super) const BLOCK: u64 = 4096;

/// A call that names a tenant sees only its blobs.
pub(super) trait BlobStore: Send + Sync {
    /// The folder for blobs that are arriving.
    fn drafts(&self) -> &Path;
    /// Once this returns, the blob outlasts a crash.
    fn commit(&self, draft: Draft) -> BoxFuture<'_, ApiResult<BlobInfo>>;
    fn get<'a>(&'a self, tenant: &'a str, id: &'a str) -> StoreFuture<'a, Option<BlobInfo>>;
    /// In the order of their ids.
    fn list<'a>(&'a self, tenant: &'a str, after: String, limit: u32) -> StoreFuture<'a, Vec<BlobInfo>>;
    /// Returns whether there was one.
    fn delete<'a>(&'a self, tenant: &'a Tenant, id: &'a str) -> StoreFuture<'a, bool>;
    /// Those of `ids` that the tenant has, as files on this host.
    fn files<'a>(&'a self, tenant: &'a str, ids: Vec<&'a str>) -> StoreFuture<'a, BlobFiles>;
}

/// By id.
pub(super) type BlobFiles = HashMap<String, BlobFile>;

pub(super) struct BlobFile {
    pub path: PathBuf,
    pub size: u64,
    /// Keeps a copy that was downloaded from being removed.
    pub _cached: Option<Arc<SpoolEntry>>,
}

/// A tenant's uploads in progress.
#[derive(Default)]
pub(super) struct Uploads {
    bytes: AtomicU64,
    /// Keeps a blob's file and its row in step.
    pub change: tokio::sync::Mutex<()>,
}

pub(super) struct BlobInfo {
    pub id: String,
    pub size: u64,
    pub created: SystemTime,
}

/// A blob that is arriving. Dropping it removes its file.
pub(super) struct Draft {
    pub tenant: Arc<Tenant>,
    pub path: PathBuf,
    file: tokio::fs::File,
    hash: Sha256,
    pub size: u64,
}

impl Draft {
    pub async fn begin(store: &dyn BlobStore, tenant: &Arc<Tenant>) -> Result<Self> {
        let (folder, path) = (store.drafts().to_owned(), store.drafts().join(keys::new_id()?));
        let own = path.clone();
        let file = blocking(move || {
            make_folder(&folder)?;
            File::options().write(true).create_new(true).mode(0o600).open(own)
        });
        Ok(Self { tenant: tenant.clone(), path, file: file.await?.into(), hash: Sha256::new(), size: 0 })
    }

    /// Returns its id, once its file is whole.
    pub async fn finish(&mut self) -> Result<String> {
        self.file.flush().await.map_err(failed)?;
        Ok(hex::encode(self.hash.finalize_reset()))
    }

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

fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

pub(super) fn over_quota(quota: u64) -> Failure {
    Failure::over_quota(format!("your blobs would be over your quota of {quota} bytes"))
        .with_hint("Delete some")
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from).flatten().map_err(failed)
}

fn failed(cause: io::Error) -> stockade::Error {
    internal_error("keep a blob in the state folder", cause)
}
