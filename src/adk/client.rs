//! A workspace's life: provision, start, snapshot, resume and stop.

use std::time::Duration;

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::{self, ManifestEntry, SandboxClient, SandboxSession, SessionHandle, SnapshotId};
use async_trait::async_trait;

use super::path;
use super::session::Session;
use super::snapshot_folder::SnapshotFolder;
use super::workspaces::Workspaces;
use crate::{Error, ErrorCode, Manifest, Policy, Snapshots, Stockade};

const ABANDON_AFTER: Duration = Duration::from_secs(600);

/// A `SandboxClient` whose every workspace is a [`Sandbox`](crate::Sandbox) under one policy.
///
/// Clones share their handles. A workspace that nobody stops ends when the last clone and its own
/// sessions are dropped, or [when it is abandoned](Self::abandon_after).
#[derive(Debug, Clone)]
pub struct Client {
    stockade: Stockade,
    policy: Policy,
    store: SnapshotFolder,
    abandon_after: Duration,
    workspaces: Workspaces,
}

impl Client {
    /// Snapshots go to `stockade/snapshots` in `$XDG_STATE_HOME` or else in `~/.local/state`. The
    /// first one makes that folder, for this user alone.
    pub fn new(stockade: Stockade, policy: Policy) -> Self {
        let (store, workspaces) = Default::default();
        Self { stockade, policy, store, abandon_after: ABANDON_AFTER, workspaces }
    }

    /// Keeps snapshots here instead.
    #[must_use]
    pub fn snapshots(self, snapshots: Snapshots) -> Self {
        Self { store: SnapshotFolder::new(snapshots), ..self }
    }

    /// Stops a workspace that has had no session object for this long, as happens when a run is dropped. The
    /// default is 10 minutes, and `Duration::MAX` turns it off. The minimum is one second, because a runner
    /// briefly holds no session between two steps.
    #[must_use]
    pub fn abandon_after(self, time: Duration) -> Self {
        Self { abandon_after: time.max(Duration::from_secs(1)), ..self }
    }
}

#[async_trait]
impl SandboxClient for Client {
    async fn provision(&self, manifest: &workspace::Manifest) -> Result<SessionHandle, SandboxError> {
        let manifest = manifest.entries.iter().try_fold(Manifest::new(), with_entry)?;
        let sandbox =
            self.stockade.sandbox(&self.policy).await.map_err(|error| provision_error("sandbox", &error))?;
        if let Err(error) = sandbox.seed(&manifest).await {
            sandbox.stop().await;
            return Err(provision_error("manifest", &error));
        }
        self.workspaces.add(sandbox, self.abandon_after)
    }

    async fn start(&self, handle: &SessionHandle) -> Result<Box<dyn SandboxSession>, SandboxError> {
        Ok(Box::new(Session { lease: self.workspaces.lease(handle)? }))
    }

    async fn stop(&self, handle: &SessionHandle) -> Result<(), SandboxError> {
        self.workspaces.remove(handle)?.stop().await;
        Ok(())
    }

    async fn snapshot(&self, handle: &SessionHandle) -> Result<SnapshotId, SandboxError> {
        let lease = self.workspaces.lease(handle)?;
        let saved = async { self.store.get_or_create().await?.save(lease.sandbox()).await }.await;
        let saved = saved.map_err(|error| error.within("snapshot failed"));
        Ok(SnapshotId::new(lease.translate(saved).await?.id))
    }

    async fn resume(&self, snapshot_id: &SnapshotId) -> Result<SessionHandle, SandboxError> {
        let id = snapshot_id.as_str();
        let unknown = || SandboxError::SnapshotNotFound { id: id.into() };
        let store = self.store.existing().await.map_err(|error| provision_error("snapshot", &error))?;
        match store.ok_or_else(unknown)?.resume(&self.stockade, &self.policy, id).await {
            Ok(sandbox) => self.workspaces.add(sandbox, self.abandon_after),
            Err(error) if error.code() == ErrorCode::NotFound => Err(unknown()),
            Err(error) => Err(provision_error("snapshot", &error)),
        }
    }
}

fn with_entry(manifest: Manifest, entry: &ManifestEntry) -> Result<Manifest, SandboxError> {
    Ok(match entry {
        ManifestEntry::File { path, content } => manifest.file(path::validate(path)?, content.as_slice()),
        ManifestEntry::Directory { path } => manifest.folder(path::validate(path)?),
        ManifestEntry::GitRepo { url, branch: None, path } => manifest.git(url, path::validate(path)?),
        ManifestEntry::GitRepo { url, branch: Some(branch), path } => {
            manifest.git_revision(url, path::validate(path)?, branch)
        }
    })
}

/// Stockade's message already names the path and the fix.
fn provision_error(resource: &str, error: &Error) -> SandboxError {
    SandboxError::ProvisionFailed {
        resource: resource.into(),
        reason: error.to_string(),
        suggestion: "No workspace was made.".into(),
    }
}
