//! Standard input that is given whole becomes a regular file, as `program < file` would make it.
//!
//! It is a sealed copy in the supervisor's memory, so it is neither the caller's own file nor the guest's memory.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::process::{Resource, getrlimit};

use super::Sandbox;
use super::pipe::SpliceGate;
use crate::task::MAX_STDIN_FILE;

/// More than this is copied and freed off the runtime's threads.
const MAX_INLINE: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct StdinFile {
    file: Arc<File>,
    /// The sandbox's, if the file is to be emptied. A one-shot sandbox leaves no process that could keep it.
    gate: Option<Arc<SpliceGate>>,
}

impl StdinFile {
    /// Any other input goes through a pipe. A write beyond `RLIMIT_FSIZE` would kill the caller.
    pub fn suits(bytes: &[u8]) -> bool {
        (1..=MAX_STDIN_FILE).contains(&bytes.len())
            && getrlimit(Resource::Fsize).current.is_none_or(|most| bytes.len() as u64 <= most)
    }

    pub fn empty() -> io::Result<Self> {
        let file = rustix::fs::memfd_create("stdin", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::fchmod(&file, Mode::from_raw_mode(0o444))?;
        Ok(Self { file: Arc::new(file.into()), gate: None })
    }

    pub async fn filled(mut self, sandbox: &Sandbox, bytes: Arc<Vec<u8>>) -> io::Result<Self> {
        self.gate =
            (!sandbox.is_one_shot() || bytes.len() > MAX_INLINE).then(|| sandbox.splice_gate().clone());
        let is_large = bytes.len() > MAX_INLINE;
        let file = self.file.clone();
        let fill = move || {
            file.write_all_at(&bytes, 0)?;
            Ok(rustix::fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SEAL)?)
        };
        let filled: io::Result<()> = if is_large { tokio::task::spawn_blocking(fill).await? } else { fill() };
        filled.map(|()| self)
    }
}

impl AsFd for StdinFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Empties the file, so that a process that outlives the command cannot keep its memory. That waits for locks which such
/// a process can hold.
impl Drop for StdinFile {
    fn drop(&mut self) {
        let file = self.file.clone();
        if let Some(gate) = &self.gate {
            drop(gate.on_thread(move || file.set_len(0)));
        }
    }
}
