//! cgroup v2's "no internal processes" rule: a cgroup that has processes cannot enable controllers for its
//! children. So Stockade moves its own processes into a leaf.

use std::io;
use std::time::{Duration, Instant};

use super::ParentCgroup;
use crate::error::diagnosis::{busy_cgroup_error, cgroup_error};
use crate::{Error, Result};

pub(super) const SELF_LEAF: &str = "stockade-self";
/// How long the supervisor's previous launcher may take to finish exiting.
const LAUNCHER_EXIT_TIMEOUT: Duration = Duration::from_millis(200);

/// Stockade's processes, as `cgroup.procs` spells them.
pub(super) struct SelfLeaf {
    launcher: String,
    supervisor: String,
    may_move_supervisor: bool,
}

impl SelfLeaf {
    pub fn new(may_move_supervisor: bool) -> Self {
        let (launcher, supervisor) = (std::process::id(), std::os::unix::process::parent_id());
        Self { launcher: launcher.to_string(), supervisor: supervisor.to_string(), may_move_supervisor }
    }

    /// Empties `parent`, or moves nobody. Returns whether the supervisor is in the leaf and may be put back.
    pub fn enter(&self, parent: &ParentCgroup) -> Result<bool> {
        let start = Instant::now();
        let present = loop {
            let present = parent.read(".", "cgroup.procs").map_err(cgroup_error)?;
            if self.may_move(&present) {
                break present;
            }
            if !self.may_move_supervisor || start.elapsed() > LAUNCHER_EXIT_TIMEOUT {
                return Err(self.busy_error(parent, &present));
            }
            std::thread::sleep(LAUNCHER_EXIT_TIMEOUT / 20);
        };
        if !present.is_empty() {
            parent.ensure(SELF_LEAF).map_err(cgroup_error)?;
            present
                .lines()
                .try_for_each(|pid| parent.write(SELF_LEAF, "cgroup.procs", pid))
                .map_err(cgroup_error)?;
        }
        let in_leaf = parent.read(SELF_LEAF, "cgroup.procs").unwrap_or_default();
        Ok(self.may_move_supervisor && in_leaf.lines().any(|pid| pid == self.supervisor))
    }

    /// Leaves `parent` as it was found, unless someone else, such as a second launcher, still relies on it.
    pub fn leave(&self, parent: &ParentCgroup, controllers: &str) -> io::Result<()> {
        let in_leaf = parent.read(SELF_LEAF, "cgroup.procs")?;
        if !self.may_move(&in_leaf) || parent.children(".")? != [SELF_LEAF] {
            return Ok(());
        }
        parent.write(".", "cgroup.subtree_control", controllers.replace('+', "-"))?;
        if in_leaf.lines().any(|pid| pid == self.supervisor) {
            // A killed supervisor can be listed, and be gone a moment later.
            let _ = parent.write(".", "cgroup.procs", &self.supervisor);
        }
        parent.write(".", "cgroup.procs", &self.launcher)?;
        parent.remove(SELF_LEAF)
    }

    fn may_move(&self, pids: &str) -> bool {
        pids.lines().all(|pid| pid == self.launcher || self.may_move_supervisor && pid == self.supervisor)
    }

    fn busy_error(&self, parent: &ParentCgroup, present: &str) -> Error {
        let is_alone = present.lines().all(|pid| pid == self.launcher || pid == self.supervisor);
        busy_cgroup_error(&parent.path, is_alone)
    }
}
