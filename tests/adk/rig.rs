//! A client, and a view from outside of all that it may leave behind.

use std::fmt::Debug;
use std::time::Duration;

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::{Manifest, ManifestEntry, SandboxClient, SandboxSession, SnapshotId};
use stockade::adk::Client;
use stockade::{Limits, Policy, Snapshots, Stockade};
use tempfile::TempDir;

use crate::support::cgroup::OfLauncher;
use crate::support::{self, process};

pub const MIB: u64 = 1 << 20;

/// The default policy, with time enough for a busy machine.
pub fn policy() -> Policy {
    Policy::default().limits(Limits::new().timeout(support::WAIT_TIMEOUT))
}

pub fn file(path: &str, content: &str) -> ManifestEntry {
    ManifestEntry::File { path: path.into(), content: content.into() }
}

/// It keeps the launcher alive, whose end would tidy up what a client had left.
pub struct Rig {
    pub stockade: Stockade,
    pub folder: TempDir,
    launcher: u32,
    cgroups: OfLauncher,
}

impl Rig {
    pub async fn new() -> Self {
        let (stockade, launcher) = (support::stockade().await, process::launcher());
        Self { stockade, folder: tempfile::tempdir().unwrap(), launcher, cgroups: OfLauncher::new(launcher) }
    }

    pub fn client(&self) -> Client {
        self.client_under(policy())
    }

    pub fn client_under(&self, policy: Policy) -> Client {
        Client::new(self.stockade.clone(), policy).snapshots(self.store())
    }

    /// A session of an empty workspace, which outlives its client.
    pub async fn session(&self, limits: Limits) -> Box<dyn SandboxSession> {
        let client = self.client_under(policy().limits(limits));
        client.start(&client.provision(&Manifest::new(vec![])).await.unwrap()).await.unwrap()
    }

    pub fn store(&self) -> Snapshots {
        Snapshots::open(&self.folder).unwrap()
    }

    /// A file of the store's only snapshot.
    pub async fn saved(&self, path: &str) -> String {
        let [snapshot] = &self.store().list().unwrap()[..] else { panic!("there is not just one snapshot") };
        let client = self.client();
        let handle = client.resume(&SnapshotId::new(&snapshot.id)).await.unwrap();
        let content = client.start(&handle).await.unwrap().read_file(path).await.unwrap();
        client.stop(&handle).await.unwrap();
        String::from_utf8(content).unwrap()
    }

    /// The sandboxes' inits, the cgroups, and the files in the store.
    pub fn census(&self) -> (usize, usize, usize) {
        let files = std::fs::read_dir(&self.folder).unwrap().count();
        (process::children(self.launcher).len(), self.cgroups.count(), files)
    }

    pub async fn until_nothing_is_left(&self) {
        support::until("nothing is left", || self.census() == (0, 0, 0)).await;
    }
}

#[track_caller]
pub fn assert_has(text: impl ToString, wanted: &str) {
    let text = text.to_string();
    assert!(text.contains(wanted), "{wanted:?} is not in {text:?}");
}

#[track_caller]
pub fn assert_no_session<T>(result: Result<T, SandboxError>) {
    let error = result.err();
    assert!(matches!(error, Some(SandboxError::SessionNotFound { .. })), "{error:?}");
}

#[track_caller]
pub fn assert_traversal<T: Debug>(result: Result<T, SandboxError>, given: &str) {
    assert!(
        matches!(&result, Err(SandboxError::PathTraversal { path }) if path == given),
        "{given}: {result:?}"
    );
}

/// Moves the runtime's clock on, so that a timeout comes at a chosen point on any machine.
pub async fn advance(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}
