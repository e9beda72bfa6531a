//! A client's snapshot folder.

use std::path::PathBuf;

use tokio::sync::OnceCell;

use crate::{Error, ErrorCode, Result, Snapshots};

/// The folder that the caller chose, or else the user's default one, which the first snapshot creates.
#[derive(Debug, Clone, Default)]
pub(super) struct SnapshotFolder(OnceCell<Snapshots>);

impl SnapshotFolder {
    pub fn new(snapshots: Snapshots) -> Self {
        Self(snapshots.into())
    }

    pub async fn get_or_create(&self) -> Result<&Snapshots> {
        let open = || async {
            let opened = tokio::task::spawn_blocking(|| Snapshots::open(default_folder()?)).await;
            opened.map_err(|cause| {
                Error::new(ErrorCode::Internal, format!("cannot open the snapshot folder: {cause}"))
            })?
        };
        self.0.get_or_try_init(open).await
    }

    /// `None` if there is no folder yet.
    pub async fn existing(&self) -> Result<Option<&Snapshots>> {
        if !self.0.initialized() && matches!(tokio::fs::try_exists(default_folder()?).await, Ok(false)) {
            return Ok(None);
        }
        self.get_or_create().await.map(Some)
    }
}

fn default_folder() -> Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let in_home = std::env::home_dir().map(|home| home.join(".local/state"));
    let base = state.into_iter().chain(in_home).find(|folder| folder.is_absolute()).ok_or_else(|| {
        let message = "there is no home folder for snapshots";
        Error::new(ErrorCode::InvalidRequest, message)
            .with_hint("Set XDG_STATE_HOME, or use Client::snapshots")
    })?;
    Ok(base.join("stockade/snapshots"))
}
