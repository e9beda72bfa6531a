//! What the file calls remember about one sandbox.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::queue::Queue;
use crate::fs::MAX_ENTRIES;
use crate::fs::host_paths::WritableMounts;
use crate::wire::files::{Capacity, FileCall, Fingerprint};
use crate::wire::{HOME, NodeKind, Plan, WORKSPACE};

/// The kernel stamps files from a clock that can be one tick behind.
pub(crate) const LONGEST_TICK: Duration = Duration::from_millis(10);

/// What the file calls remember about one sandbox. It is made before any command runs.
#[derive(Debug)]
pub(crate) struct FileState {
    /// When the sandbox was made, if its workspace is a host folder or an image's, and so has older files.
    since: Option<i128>,
    is_on_host: bool,
    pub workspace: PathBuf,
    seeded: Mutex<HashMap<u64, u64>>,
    pub writable: WritableMounts,
    pub(super) queue: Arc<Queue>,
    pub(super) capacity: Capacity,
}

impl FileState {
    pub fn new(plan: &Plan, workspace: &Path) -> Self {
        let is_on_host = Self::is_mounted(plan, workspace);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let since = now.saturating_sub(LONGEST_TICK).as_nanos().cast_signed();
        Self {
            since: (is_on_host || plan.image.is_some()).then_some(since),
            is_on_host,
            workspace: workspace.into(),
            seeded: Mutex::default(),
            writable: WritableMounts::of(plan),
            queue: Arc::new(Queue::new()),
            capacity: capacity(plan),
        }
    }

    /// Whether `workspace` is in a host folder.
    pub fn is_mounted(plan: &Plan, workspace: &Path) -> bool {
        plan.nodes
            .iter()
            .any(|node| matches!(node.kind, NodeKind::Bind { .. }) && workspace.starts_with(&node.at))
    }

    /// For a sandbox that starts with another's files, which are new from that time on.
    pub fn with_state_since(self, since: Option<i128>) -> Self {
        Self { since: since.filter(|_| !self.is_on_host).or(self.since), ..self }
    }

    /// Whether the workspace is a host folder.
    pub fn is_on_host(&self) -> bool {
        self.is_on_host
    }

    /// Past the limit a file goes unrecorded, so it is exported needlessly but never lost.
    pub(super) fn record(&self, fingerprints: Vec<Fingerprint>) {
        let mut seeded = self.seeded.lock().unwrap_or_else(PoisonError::into_inner);
        for Fingerprint { name, state } in fingerprints {
            if seeded.len() < MAX_ENTRIES || seeded.contains_key(&name) {
                seeded.insert(name, state);
            }
        }
    }

    pub(super) fn export_call(&self, limit: u64) -> FileCall {
        FileCall::Export { seeded: self.seeded(), since: self.since, limit }
    }

    pub(super) fn seeded(&self) -> Vec<Fingerprint> {
        let seeded = self.seeded.lock().unwrap_or_else(PoisonError::into_inner);
        seeded.iter().map(|(&name, &state)| Fingerprint { name, state }).collect()
    }
}

/// What a new sandbox of this plan has room for.
fn capacity(plan: &Plan) -> Capacity {
    let places = || plan.nodes.iter().map(|node| Path::new(&node.at));
    let own = plan.nodes.iter().filter(|node| matches!(node.kind, NodeKind::Tmpfs { .. }));
    let own: Vec<_> = own.map(|node| Path::new(&node.at)).chain([WORKSPACE.as_ref()]).collect();
    // At most: the disk starts with its own folders, and with those that lead to the mounts in them.
    let on_disk = places().filter(|at| own.iter().any(|folder| at.starts_with(folder)));
    let taken: usize = on_disk.map(|at| at.iter().count()).sum();
    let mounts = places().filter_map(|at| at.strip_prefix(WORKSPACE).ok()).filter(|at| at.parent().is_some());
    Capacity {
        disk: plan.limits.disk,
        inodes: plan.limits.inodes.saturating_sub(taken as u64),
        memory: plan.limits.worker.memory,
        mounts: mounts.map(Into::into).collect(),
        home_mounts: home_mounts(plan),
    }
}

fn home_mounts(plan: &Plan) -> Vec<OsString> {
    let moved = plan.nodes.iter().find_map(|node| match &node.kind {
        NodeKind::Link(target) if node.at == HOME => Some(target.as_os_str()),
        _ => None,
    });
    let home = moved.unwrap_or(HOME.as_ref());
    if !plan.nodes.iter().any(|node| node.at == home && matches!(node.kind, NodeKind::Tmpfs { .. })) {
        return vec![OsString::new()];
    }
    let binds = plan.nodes.iter().filter(|node| matches!(node.kind, NodeKind::Bind { .. }));
    binds.filter_map(|node| Some(Path::new(&node.at).strip_prefix(home).ok()?.into())).collect()
}
