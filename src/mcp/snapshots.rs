//! Work that lasts between connections: the state folder, and the tool for its snapshots.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use stockade::{Error, ErrorCode, Result, Sandbox, Snapshots};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::ToolResult;
use super::session::Session;
use crate::console::bad_request;

/// Bounds what a model can put on the host's disk.
pub(super) const MAX_SNAPSHOTS: usize = 5;
/// A client that restarts its server may start the new one while the old one is still saving.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct StateFolder {
    pub snapshots: Snapshots,
    /// One save at a time, so that parallel calls do not multiply the room that is needed.
    saving: Mutex<()>,
    /// A file that exists from a call until the next save, and so outlasts a server that is killed in between.
    unsaved_marker: PathBuf,
    /// Two servers would each delete the other's work as old.
    _lock: File,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SnapshotCall {
    action: Action,
    /// For restore. Without it, the newest.
    id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Action {
    Save,
    List,
    Restore,
}

impl StateFolder {
    pub async fn open(state_dir: &Path) -> Result<Self> {
        // A folder of its own, since it deletes old snapshots and `state_dir` may hold others.
        let path = state_dir.join("mcp");
        let snapshots = Snapshots::open(&path)?;
        let failed = |cause| bad_request(format!("cannot lock {path:?}: {cause}"));
        let (lock, start) = (File::open(&path).map_err(failed)?, Instant::now());
        loop {
            match lock.try_lock() {
                Ok(()) => {
                    let unsaved_marker = state_dir.join("mcp.unsaved");
                    return Ok(Self { snapshots, saving: Mutex::default(), unsaved_marker, _lock: lock });
                }
                Err(TryLockError::Error(cause)) => return Err(failed(cause)),
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => sleep(LOCK_INTERVAL).await,
                Err(TryLockError::WouldBlock) => {
                    return Err(bad_request(format!("another stockade mcp is using {state_dir:?}"))
                        .with_hint("Give each server a folder of its own"));
                }
            }
        }
    }

    pub fn mark_unsaved(&self) {
        // A folder that takes no file takes no snapshot either, and the save reports that.
        let _ = File::create(&self.unsaved_marker);
    }

    pub fn has_unsaved_work(&self) -> bool {
        self.unsaved_marker.exists()
    }

    pub fn newest(&self) -> Result<Option<String>> {
        Ok(self.snapshots.list()?.pop().map(|snapshot| snapshot.id))
    }

    /// Returns the new snapshot's id.
    pub async fn save(&self, sandbox: &Sandbox) -> Result<String> {
        let _saving = self.saving.lock().await;
        let id = self.snapshots.save(sandbox).await?.id;
        let _ = std::fs::remove_file(&self.unsaved_marker);
        // By id too, because after the clock is set back the new one sorts as old.
        let others = self.snapshots.list()?.into_iter().filter(|snapshot| snapshot.id != id);
        others.rev().skip(MAX_SNAPSHOTS - 1).try_for_each(|old| self.snapshots.delete(&old.id))?;
        Ok(id)
    }
}

impl SnapshotCall {
    pub async fn execute(self, session: &Session, result: &mut ToolResult) -> Result<()> {
        let folder = session.state_folder.as_ref().ok_or_else(|| {
            bad_request("this server keeps no snapshots").with_hint("The user can start it with --state-dir")
        })?;
        let text = match self.action {
            Action::Save => {
                format!("Saved the snapshot {}", folder.save(&session.context(result).await?.sandbox).await?)
            }
            Action::List => {
                let all = folder.snapshots.list()?;
                let lines = all.iter().map(|snapshot| {
                    let time = humantime::format_rfc3339_seconds(snapshot.created.max(std::time::UNIX_EPOCH));
                    format!("{} ({time}, {} bytes)", snapshot.id, snapshot.size)
                });
                if all.is_empty() { "(no snapshots)".into() } else { Vec::from_iter(lines).join("\n") }
            }
            Action::Restore => {
                let none = || Error::new(ErrorCode::NotFound, "no snapshot has been saved yet");
                let id = self.id.or(folder.newest()?).ok_or_else(none)?;
                session.check_room_for_changes().await?;
                // The present sandbox goes only once the new one is whole.
                let sandbox = folder.snapshots.resume(&session.stockade, &session.policy, &id).await?;
                session.replace(sandbox, result).await;
                format!("This is a new sandbox with the files of {id}. Variables and processes are gone.")
            }
        };
        result.push_text(&text);
        Ok(())
    }
}
