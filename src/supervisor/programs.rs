//! The folders that hold a program's sources and build products while it runs.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Sandbox;
use crate::ErrorCode;
use crate::language::ProgramPaths;
use crate::packages::InstallOutcome;
use crate::wire::{PROGRAMS, WORKSPACE};

#[derive(Debug, Default)]
pub(super) struct Programs {
    /// The sandbox was made for one task, so nothing in it needs clearing away.
    is_one_shot: bool,
    has_own_workspace: bool,
    count: AtomicU64,
    /// Folders whose program has ended, or was dropped.
    spent: Mutex<Vec<PathBuf>>,
}

/// One program's folder, which is spent once this is dropped.
pub(super) struct FolderGuard<'a> {
    programs: &'a Programs,
    folder: Option<PathBuf>,
}

impl Programs {
    pub fn new(is_one_shot: bool, has_own_workspace: bool) -> Self {
        Self { is_one_shot, has_own_workspace, ..Self::default() }
    }

    pub fn new_folder(&self, sandbox: &Sandbox) -> (FolderGuard<'_>, ProgramPaths) {
        let folder = Path::new(PROGRAMS).join((self.count.fetch_add(1, Ordering::Relaxed) + 1).to_string());
        // A user's own folder gets no file that they did not ask for.
        let sources =
            if self.is_one_shot && self.has_own_workspace { WORKSPACE.into() } else { folder.join("src") };
        let (writable, packages) = (
            sandbox.file_state().writable.clone(),
            sandbox.packages().and_then(InstallOutcome::set).map(|set| set.manager),
        );
        let paths = ProgramPaths { sources, build: folder.join("build"), writable, packages };
        (FolderGuard { programs: self, folder: Some(folder) }, paths)
    }

    /// Gives the disk back. A folder that will not go costs only its own guest.
    pub async fn clear(&self, sandbox: &Sandbox) {
        let next = || self.spent.lock().ok()?.pop();
        while let Some(folder) = next() {
            // This puts the folder back if the removal is dropped, or the sandbox is too busy for it.
            let mut guard = FolderGuard { programs: self, folder: Some(folder.clone()) };
            if sandbox.remove_all(folder).await.is_err_and(|error| error.code() == ErrorCode::OverQuota) {
                return;
            }
            guard.folder = None;
        }
    }
}

impl Drop for FolderGuard<'_> {
    fn drop(&mut self) {
        if let Some(mut spent) = self.programs.spent.lock().ok().filter(|_| !self.programs.is_one_shot) {
            spent.extend(self.folder.take());
        }
    }
}
