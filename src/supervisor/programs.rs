//! The folders that hold a program's sources and build products while it runs.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Sandbox;
use super::files::FileState;
use super::planner::SandboxSpec;
use crate::error::Context;
use crate::language::ProgramPaths;
use crate::packages::InstallOutcome;
use crate::wire::{PROGRAMS, WORKSPACE};
use crate::{ErrorCode, Manifest, Result};

#[derive(Debug)]
pub(super) struct Programs {
    /// The sandbox was made for one task, so nothing in it needs clearing away.
    is_one_shot: bool,
    /// Sources go in the workspace. A user's own folder, or an image's `WORKDIR`, gets no file that they did not ask for.
    uses_workspace: bool,
    count: AtomicU64,
    /// Folders whose program has ended, or was dropped.
    spent: Mutex<Vec<Folder>>,
}

#[derive(Debug, Clone)]
struct Folder {
    path: PathBuf,
    /// The user that its program named, who owns it.
    user: Option<String>,
}

/// One program's folder, which is spent once this is dropped.
pub(super) struct FolderGuard<'a> {
    programs: &'a Programs,
    folder: Option<Folder>,
}

impl Programs {
    pub fn new(spec: &SandboxSpec, files: &FileState) -> Self {
        let uses_workspace = spec.is_one_shot
            && !files.is_on_host()
            && spec.image.as_ref().is_none_or(|image| !image.is_workspace_its_own());
        Self {
            is_one_shot: spec.is_one_shot,
            uses_workspace,
            count: AtomicU64::new(0),
            spent: Mutex::default(),
        }
    }

    /// Where the sources of a one-shot sandbox's first program go.
    pub fn first_sources(&self) -> PathBuf {
        self.sources(&folder_at(1))
    }

    pub fn new_folder(
        &self,
        sandbox: &Sandbox,
        user: Option<String>,
    ) -> Result<(FolderGuard<'_>, ProgramPaths)> {
        let number = self.count.fetch_add(1, Ordering::Relaxed) + 1;
        // With root inside, another user could make a folder whose name it can predict.
        let may_be_taken = sandbox.image().is_some_and(|image| image.root_inside.is_some())
            && !(self.is_one_shot && number == 1);
        let path = folder_at(if may_be_taken { getrandom::u64().doing("name a folder")? } else { number });
        let paths = ProgramPaths {
            sources: self.sources(&path),
            build: path.join("build"),
            workspace: sandbox.workspace().into(),
            writable: sandbox.file_state().writable.clone(),
            packages: sandbox.packages().and_then(InstallOutcome::set).map(|set| set.manager),
        };
        Ok((FolderGuard { programs: self, folder: Some(Folder { path, user }) }, paths))
    }

    /// Gives the disk back. A folder that will not go costs only its own guest.
    pub async fn clear(&self, sandbox: &Sandbox) {
        let next = || self.spent.lock().ok()?.pop();
        while let Some(folder) = next() {
            // This puts the folder back if the removal is dropped, or the sandbox is too busy for it.
            let mut guard = FolderGuard { programs: self, folder: Some(folder.clone()) };
            let removed = sandbox.with_file_user(folder.user).remove_all(folder.path).await;
            if removed.is_err_and(|error| error.code() == ErrorCode::OverQuota) {
                return;
            }
            guard.folder = None;
        }
    }

    fn sources(&self, folder: &Path) -> PathBuf {
        if self.uses_workspace { WORKSPACE.into() } else { folder.join("src") }
    }
}

/// Writes a program's files. If it names a user, its own folder is that user's, whose compiler writes there.
pub(super) async fn seed(sandbox: &Sandbox, files: &Manifest, user: Option<&String>) -> Result<()> {
    let Some(user) = user else { return sandbox.seed(files).await };
    let (own, others) = files.split_at(PROGRAMS.as_ref());
    sandbox.with_file_user(Some(user.clone())).seed(&own).await?;
    sandbox.seed(&others).await
}

fn folder_at(number: u64) -> PathBuf {
    Path::new(PROGRAMS).join(number.to_string())
}

impl Drop for FolderGuard<'_> {
    fn drop(&mut self) {
        if let Some(mut spent) = self.programs.spent.lock().ok().filter(|_| !self.programs.is_one_shot) {
            spent.extend(self.folder.take());
        }
    }
}
