//! The commands and file calls of one workspace.

use adk_sandbox::SandboxError;
use adk_sandbox::workspace::{DirEntry, EntryType, ExecOutput, SandboxSession};
use async_trait::async_trait;

use super::workspaces::Lease;
use super::{path, stderr};
use crate::{Command, FileKind};

/// What adk-rust's callers expect in place of 124.
const TIMED_OUT: i32 = -1;

pub(super) struct Session {
    pub lease: Lease,
}

#[async_trait]
impl SandboxSession for Session {
    async fn exec_command(
        &self,
        command: &str,
        working_dir: Option<&str>,
    ) -> Result<ExecOutput, SandboxError> {
        let command = Command::shell(command).cwd(path::validate(working_dir.unwrap_or("."))?);
        let out = self.lease.translate(self.lease.sandbox().exec(command).await).await?;
        let exit_code = if out.timed_out { TIMED_OUT } else { out.exit_code };
        let stderr = stderr::with_notes(&out);
        Ok(ExecOutput::new(out.stdout.text(), stderr, exit_code, out.duration, out.timed_out))
    }

    async fn read_file(&self, path: &str) -> Result<Vec<u8>, SandboxError> {
        let read = self.lease.sandbox().read_file(path::validate(path)?).await;
        self.lease.translate(read).await
    }

    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError> {
        let written = self.lease.sandbox().write_file(path::validate(path)?, content).await;
        self.lease.translate(written).await
    }

    async fn list_dir(&self, path: &str) -> Result<Vec<DirEntry>, SandboxError> {
        let listed = self.lease.sandbox().list_dir(path::validate(path)?).await;
        let entries = self.lease.translate(listed).await?.into_iter().map(|entry| {
            let kind = if entry.kind == FileKind::Folder { EntryType::Directory } else { EntryType::File };
            DirEntry::new(entry.name.to_string_lossy(), kind)
        });
        Ok(entries.collect())
    }

    async fn apply_patch(&self, patch: &str) -> Result<(), SandboxError> {
        let applied = self.lease.sandbox().apply_patch(patch).await;
        self.lease.translate(applied).await.map(drop)
    }
}
