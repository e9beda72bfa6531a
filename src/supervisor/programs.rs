//! The folders that hold a program's sources and build products while it runs.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Sandbox;
use super::compile::prebuilt;
use super::files::FileState;
use super::planner::SandboxSpec;
use crate::error::Context;
use crate::fs::host_paths::WritableMounts;
use crate::language::ProgramPaths;
use crate::task::ManifestItem;
use crate::wire::{PROGRAMS, SmallFile, WORKSPACE};
use crate::{ErrorCode, Limits, Manifest, Result};

const MAX_SMALL_BYTES: u64 = 256 << 10;

#[derive(Debug)]
pub(super) struct Programs {
    /// The sandbox was made for one task, so nothing in it needs clearing away.
    is_one_shot: bool,
    /// Sources go in the workspace. A user's own folder, or an image's `WORKDIR`, gets no file that they did not ask for.
    uses_workspace: bool,
    /// Those of the first program. A later one differs in its own folder.
    first: ProgramPaths,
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
    pub fn new(spec: &SandboxSpec) -> Self {
        let uses_workspace = spec.is_one_shot
            && !FileState::is_mounted(&spec.plan, spec.workspace())
            && spec.image.as_ref().is_none_or(|image| !image.is_workspace_its_own());
        let (sources, build) = folders(&folder_at(1), uses_workspace);
        let first = ProgramPaths {
            sources,
            build,
            workspace: spec.workspace().into(),
            writable: WritableMounts::of(&spec.plan),
            packages: spec.package_set().map(|set| set.manager),
            has_prebuilt: prebuilt::is_mounted(&spec.plan),
        };
        let (count, spent) = (AtomicU64::new(0), Mutex::default());
        Self { is_one_shot: spec.is_one_shot, uses_workspace, first, count, spent }
    }

    /// Where a one-shot sandbox's first program goes.
    pub fn first_paths(spec: &SandboxSpec) -> ProgramPaths {
        Self::new(spec).first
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
        let (sources, build) = folders(&path, self.uses_workspace);
        let paths = ProgramPaths { sources, build, ..self.first.clone() };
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
}

/// The folders for a program's sources and for what is built from them.
fn folders(own: &Path, uses_workspace: bool) -> (PathBuf, PathBuf) {
    (if uses_workspace { WORKSPACE.into() } else { own.join("src") }, own.join("build"))
}

/// `files` in a form that a command can write for itself just before its exec, which saves a worker. They must be so
/// small that writing them cannot fail, and counts for little of the command's memory.
pub(super) fn small_files(sandbox: &Sandbox, files: &Manifest, limits: &Limits) -> Option<Vec<SmallFile>> {
    let policy = sandbox.policy();
    let can_write = sandbox.image().is_none()
        && !policy.has_mounts()
        && !["mkdir", "mkdirat", "write"].iter().any(|call| policy.denies_call(call));
    let room = MAX_SMALL_BYTES.min(sandbox.disk() / 4).min(limits.memory? / 64);
    let small = |(path, item): &(PathBuf, ManifestItem)| match item {
        ManifestItem::Bytes { content, executable } => {
            SmallFile { path: path.into(), content: Some(content.clone()), executable: *executable }
        }
        _ => SmallFile { path: path.into(), content: None, executable: false },
    };
    let files =
        (can_write && sandbox.is_one_jobs()).then(|| files.in_memory(room, &WritableMounts::default()))??;
    Some(files.items().iter().map(small).collect())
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
