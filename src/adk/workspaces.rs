//! Maps a client's session handles to sandboxes, and stops the sandboxes that are abandoned.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::SessionHandle;
use tokio::sync::watch;

use crate::{Error, ErrorCode, Sandbox};

#[derive(Debug, Clone, Default)]
pub(super) struct Workspaces(Arc<Mutex<HashMap<SessionHandle, Workspace>>>);

#[derive(Debug, Clone)]
struct Workspace {
    sandbox: Sandbox,
    leases: watch::Sender<usize>,
}

/// While one exists, the workspace does not count as abandoned.
#[derive(Debug)]
pub(super) struct Lease {
    handle: SessionHandle,
    workspace: Workspace,
}

impl Workspaces {
    /// Keeps the sandbox until it is removed, it stops, or it has had no lease for `abandon_after`.
    pub fn add(&self, sandbox: Sandbox, abandon_after: Duration) -> Result<SessionHandle, SandboxError> {
        let mut random = [0; 16];
        getrandom::fill(&mut random)
            .map_err(|cause| SandboxError::ExecutionFailed(format!("cannot make a handle: {cause}")))?;
        let handle = SessionHandle::new(hex::encode(random));
        let (leases, count) = watch::channel(0);
        self.lock().insert(handle.clone(), Workspace { sandbox: sandbox.clone(), leases });

        let (all, own_handle) = (Arc::downgrade(&self.0), handle.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = sandbox.stopped() => {}
                () = abandoned(count, abandon_after) => {}
            }
            // The sandbox stops with its last clone.
            if let Some(all) = all.upgrade() {
                Self(all).lock().remove(&own_handle);
            }
        });
        Ok(handle)
    }

    pub fn lease(&self, handle: &SessionHandle) -> Result<Lease, SandboxError> {
        let workspace = self.lock().get(handle).cloned().ok_or_else(|| not_found(handle))?;
        workspace.leases.send_modify(|count| *count += 1);
        Ok(Lease { handle: handle.clone(), workspace })
    }

    pub fn remove(&self, handle: &SessionHandle) -> Result<Sandbox, SandboxError> {
        self.lock().remove(handle).map(|workspace| workspace.sandbox).ok_or_else(|| not_found(handle))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<SessionHandle, Workspace>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lease {
    pub fn sandbox(&self) -> &Sandbox {
        &self.workspace.sandbox
    }

    /// Converts a call's error to adk-rust's error type.
    pub async fn translate<T>(&self, result: Result<T, Error>) -> Result<T, SandboxError> {
        let error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        if error.code() == ErrorCode::NotFound && self.sandbox().is_stopped() {
            return Err(not_found(&self.handle));
        }
        Err(SandboxError::ExecutionFailed(error.to_string()))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.workspace.leases.send_modify(|count| *count -= 1);
    }
}

/// Resolves after `abandon_after` without a lease, or at once when the client and all leases are gone.
///
/// The sandbox cannot simply stop with its last lease, because the runner drops its session before it takes a
/// snapshot.
async fn abandoned(mut count: watch::Receiver<usize>, abandon_after: Duration) {
    while count.wait_for(|count| *count == 0).await.is_ok() {
        if !matches!(tokio::time::timeout(abandon_after, count.changed()).await, Ok(Ok(()))) {
            return;
        }
    }
}

fn not_found(handle: &SessionHandle) -> SandboxError {
    SandboxError::SessionNotFound { handle: handle.as_str().into() }
}
