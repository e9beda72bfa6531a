//! On v2, a cgroup cannot be divided while it has processes. Stockade's own step aside into a leaf.

use std::io;
use std::time::{Duration, Instant};

use super::{Folder, WAIVE, refused};
use crate::{Error, Layer, Result};

pub(super) const LEAF: &str = "stockade-self";
/// How long the supervisor's previous launcher may take to finish exiting.
const GRACE: Duration = Duration::from_millis(200);

/// Stockade's processes, as `cgroup.procs` spells them.
pub(super) struct Residents {
    launcher: String,
    supervisor: String,
    may_move_supervisor: bool,
}

impl Residents {
    pub fn new(may_move_supervisor: bool) -> Self {
        let (launcher, supervisor) = (std::process::id(), std::os::unix::process::parent_id());
        Self { launcher: launcher.to_string(), supervisor: supervisor.to_string(), may_move_supervisor }
    }

    /// Empties `top`, or moves nobody. Returns whether the supervisor is in the leaf and may be put back.
    pub fn step_aside(&self, top: &Folder) -> Result<bool> {
        let start = Instant::now();
        let present = loop {
            let present = top.read(".", "cgroup.procs").map_err(refused)?;
            if self.may_move(&present) {
                break present;
            }
            if !self.may_move_supervisor || start.elapsed() > GRACE {
                return Err(self.busy(top, &present));
            }
            std::thread::sleep(GRACE / 20);
        };
        if !present.is_empty() {
            top.ensure(LEAF).map_err(refused)?;
            present.lines().try_for_each(|pid| top.write(LEAF, "cgroup.procs", pid)).map_err(refused)?;
        }
        let aside = top.read(LEAF, "cgroup.procs").unwrap_or_default();
        Ok(self.may_move_supervisor && aside.lines().any(|pid| pid == self.supervisor))
    }

    /// Leaves `top` as it was found, unless someone else, such as a second launcher, still relies on it.
    pub fn step_back(&self, top: &Folder, controllers: &str) -> io::Result<()> {
        let aside = top.read(LEAF, "cgroup.procs")?;
        if !self.may_move(&aside) || top.children(".")? != [LEAF] {
            return Ok(());
        }
        top.write(".", "cgroup.subtree_control", controllers.replace('+', "-"))?;
        if aside.lines().any(|pid| pid == self.supervisor) {
            // A killed supervisor can be listed, and be gone a moment later.
            let _ = top.write(".", "cgroup.procs", &self.supervisor);
        }
        top.write(".", "cgroup.procs", &self.launcher)?;
        top.remove(LEAF)
    }

    fn may_move(&self, pids: &str) -> bool {
        pids.lines().all(|pid| pid == self.launcher || self.may_move_supervisor && pid == self.supervisor)
    }

    fn busy(&self, top: &Folder, present: &str) -> Error {
        let (holds, fix) = match present.lines().all(|pid| pid == self.launcher || pid == self.supervisor) {
            true => ("this program", "let it move to a leaf with Builder::may_move_process, or "),
            false => ("other processes", ""),
        };
        Error::unavailable(
            Layer::Cgroup,
            format!("{} holds {holds}, so it cannot be divided", top.path.display()),
            &format!(
                "{fix}name an empty delegated cgroup with --cgroup-parent (see docs/getting-started/host-setup.md), {WAIVE}"
            ),
        )
    }
}
