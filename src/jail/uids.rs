//! Host uids for sandboxes, each held by one sandbox among all Stockade processes that share `/run`.
//!
//! Holding uid N is holding a lock on byte N of one file. The kernel drops a process's locks when it
//! dies and does not pass them to its children, so nothing is ever left to clean up.

use std::fs::{DirBuilder, File};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::error::Context;
use crate::{Error, ErrorCode, Layer, Result};

const LOCK_FOLDER: &str = "/run/stockade";

pub(super) struct UidAllocator {
    locks: File,
    range: Range<u32>,
    /// Counts up, so that a uid rests as long as possible before it is used again.
    next: u32,
    /// A process never conflicts with its own locks, so it has to remember them.
    held: std::collections::HashSet<u32>,
}

impl UidAllocator {
    pub fn open(range: Range<u32>) -> Result<Self> {
        let locks = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(LOCK_FOLDER)
            .and_then(|()| {
                File::options().append(true).create(true).mode(0o600).open(format!("{LOCK_FOLDER}/uids"))
            })
            .applying(Layer::Identity, "open /run/stockade/uids", "make /run/stockade writable by root")?;
        // Launchers in two containers share no lock file, so a random start makes a collision unlikely.
        let random = getrandom::u32().doing("choose the first uid")?;
        let offset = random.checked_rem(range.end.saturating_sub(range.start));
        Ok(Self { locks, next: range.start + offset.unwrap_or(0), range, held: Default::default() })
    }

    pub fn allocate(&mut self) -> Result<u32> {
        for uid in (self.next..self.range.end).chain(self.range.start..self.next) {
            if self.held.contains(&uid) {
                continue;
            }
            match self.lock(uid, libc::F_WRLCK) {
                Ok(()) => {
                    self.held.insert(uid);
                    self.next = uid + 1;
                    return Ok(uid);
                }
                Err(Errno::EAGAIN | Errno::EACCES) => {}
                Err(cause) => return Err(Error::internal("lock a uid", cause)),
            }
        }
        let message =
            format!("every uid in {:?} is in use: stop a sandbox or widen the uid range", self.range);
        Err(Error::new(ErrorCode::OverQuota, message))
    }

    pub fn release(&mut self, uid: u32) -> nix::Result<()> {
        self.lock(uid, libc::F_UNLCK)?;
        self.held.remove(&uid);
        Ok(())
    }

    fn lock(&self, uid: u32, kind: libc::c_int) -> nix::Result<()> {
        let l_type = kind.try_into().map_err(|_| Errno::EINVAL)?;
        let byte = libc::flock { l_type, l_whence: 0, l_start: uid.into(), l_len: 1, l_pid: 0 };
        fcntl(&self.locks, FcntlArg::F_SETLK(&byte)).map(drop)
    }
}
