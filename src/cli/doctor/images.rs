//! Whether images work on this host, shown by a sandbox of an image with no layers.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use stockade::{Error, ErrorCode, Policy, Result, Stockade};

use super::LayerStatus;
use crate::flags::flag;

/// A failure leaves the exit status alone, since other sandboxes still work.
#[derive(Serialize)]
pub struct ImageFinding {
    pub status: LayerStatus,
    pub detail: String,
    pub fix: Option<String>,
}

/// An OCI layout, which is removed when this is dropped.
struct EmptyImage(PathBuf);

pub async fn probe(stockade: &Stockade) -> ImageFinding {
    match try_sandbox(stockade).await.map_err(|error| error.reword(flag)) {
        Ok(()) => ImageFinding {
            status: LayerStatus::Ok,
            detail: "a sandbox of an empty image could write to its root".into(),
            fix: None,
        },
        Err(error) => {
            ImageFinding { status: LayerStatus::Failed, detail: error.cause().into(), fix: error.hint() }
        }
    }
}

async fn try_sandbox(stockade: &Stockade) -> Result<()> {
    let failed = |cause| Error::new(ErrorCode::Internal, format!("cannot write an image to try: {cause}"));
    let image = EmptyImage::write().map_err(failed)?;
    let name = format!("oci:{}", image.0.display());
    let written =
        async { stockade.sandbox(&Policy::default().image(&name)).await?.write_file("/probe", b"").await };
    let written = written.await;
    written.and(stockade.images().remove(&name).await)
}

impl EmptyImage {
    fn write() -> io::Result<Self> {
        let path = std::env::temp_dir()
            .join(format!("stockade-doctor-{:x}", getrandom::u64().map_err(io::Error::other)?));
        DirBuilder::new().mode(0o700).create(&path)?;
        let image = Self(path);
        fs::create_dir_all(image.0.join("blobs/sha256"))?;
        let config =
            image.add("config", &json!({ "os": "linux", "architecture": std::env::consts::ARCH }))?;
        let manifest = image.add("manifest", &json!({ "config": config }))?;
        fs::write(image.0.join("index.json"), json!({ "manifests": [manifest] }).to_string())?;
        Ok(image)
    }

    /// Returns its descriptor.
    fn add(&self, kind: &str, document: &Value) -> io::Result<Value> {
        let text = document.to_string();
        let hex = hex::encode(Sha256::digest(&text));
        fs::write(self.0.join("blobs/sha256").join(&hex), &text)?;
        let media_type = format!("application/vnd.oci.image.{kind}.v1+json");
        Ok(json!({ "mediaType": media_type, "digest": format!("sha256:{hex}"), "size": text.len() }))
    }
}

impl Drop for EmptyImage {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
