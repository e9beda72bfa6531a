//! The state of the host's files when the sandbox started, by which a change of the host's is told from none.
//!
//! An overlay cannot tell: it shows the host's folder as it is now. The notes are hashes, in this sandbox's own `/tmp`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::Statx;
use serde::{Deserialize, Serialize};

use super::host::{self, HostFile, failed};
use crate::error::Context;
use crate::fs::paths::MAX_DEPTH;
use crate::wire::decode;
use crate::wire::review::{Entry, State};
use crate::worker::fingerprint::digest;
use crate::{Error, Result};

const MAX_FILES: usize = 2_000_000;
const NOTES: &str = "/tmp/baseline";
const OFFERED: &str = "/tmp/offered";
/// The kernel stamps files from a clock that can be one tick behind.
const LONGEST_TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Note {
    path: u64,
    pub mode: u32,
    state: u64,
}

pub(super) struct Baseline {
    /// In the order of their `path`.
    notes: Vec<Note>,
    /// The paths and states in this sandbox's earlier sets of changes. The host may have applied one since.
    offered: HashSet<u64>,
}

pub(super) fn take(folders: usize) -> Result<()> {
    let mut walk = Walk { notes: Vec::new(), last_change: 0 };
    for number in 0..folders {
        let path = &Path::new("").join(number.to_string());
        host::folder(path)?.map_or(Ok(()), |root| walk.add(&root, ".".as_ref(), path))?;
    }
    walk.notes.sort_unstable_by_key(|note| note.path);
    save(NOTES, &walk.notes)?;
    save(OFFERED, &HashSet::<u64>::new())?;
    // A second change within one tick would leave the times as they are. After this, it comes before the guest starts.
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    if now.saturating_sub(LONGEST_TICK).as_secs() <= walk.last_change {
        std::thread::sleep(LONGEST_TICK);
    }
    Ok(())
}

struct Walk {
    notes: Vec<Note>,
    /// In seconds of Unix time.
    last_change: u64,
}

impl Walk {
    /// Leaves out what has gone meanwhile, and what cannot be read or is too deep to be applied.
    fn add(&mut self, parent: &File, name: &Path, path: &Path) -> Result<()> {
        let Ok(status) = host::status(parent, name) else { return Ok(()) };
        if self.notes.len() == MAX_FILES {
            return Err(Error::too_large(format!("the reviewed folders have more than {MAX_FILES} files"))
                .with_hint("Review a smaller folder"));
        }
        let mode = u32::from(status.stx_mode) & 0o1777;
        self.notes.push(Note { path: digest(path), mode, state: state_of(&status) });
        self.last_change = self.last_change.max(status.stx_ctime.tv_sec.try_into().unwrap_or(0));
        if !host::kind(&status).is_dir() || path.iter().count() > MAX_DEPTH {
            return Ok(());
        }
        let Ok(folder) = host::resolver(parent).listing(name) else { return Ok(()) };
        match host::names(&folder) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            names => (names.map_err(failed("list", path))?.iter())
                .try_for_each(|name| self.add(&folder, name.as_ref(), &path.join(name))),
        }
    }
}

/// A folder stays the same one while its contents change.
fn state_of(status: &Statx) -> u64 {
    if host::kind(status).is_dir() {
        return digest(host::identity(status));
    }
    let times = [status.stx_mtime, status.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec));
    digest((status.stx_ino, status.stx_size, status.stx_mode, times))
}

impl Baseline {
    pub fn load() -> Result<Self> {
        let read = |file| fs::read(file).doing("read the baseline");
        Ok(Self {
            notes: decode(&read(NOTES)?).doing("read the baseline")?,
            offered: decode(&read(OFFERED)?).doing("read the baseline")?,
        })
    }

    pub fn note(&self, path: &Path) -> Option<Note> {
        let key = digest(path);
        self.notes.binary_search_by_key(&key, |note| note.path).ok().map(|found| self.notes[found])
    }

    /// Whether the host has the file that it had, or the same folder, or nothing as before.
    pub fn is_same_file(&self, path: &Path, now: &HostFile) -> bool {
        self.note(path).map(|note| note.state) == now.status.as_ref().map(state_of)
    }

    /// Whether a change at `path` would overwrite no work of the host's.
    pub fn is_untouched(&self, path: &Path, now: &HostFile) -> bool {
        let has_other_mode = |note: Note| matches!(now.state, State::Folder { mode } if mode != note.mode);
        self.is_same_file(path, now) && !self.note(path).is_some_and(has_other_mode)
            || self.was_offered(path, &now.state)
    }

    pub fn was_offered(&self, path: &Path, state: &State) -> bool {
        self.offered.contains(&digest((path, state)))
    }

    pub fn add_offered(mut self, entries: &[Entry]) -> Result<()> {
        // Past the limit, a state that the host has applied counts as the host's own work, which is safe.
        let usable = entries.iter().filter(|entry| entry.obstacle.is_none());
        let usable = usable.take(MAX_FILES.saturating_sub(self.offered.len()));
        self.offered.extend(usable.map(|entry| digest((Path::new(&entry.path), &entry.after))));
        save(OFFERED, &self.offered)
    }
}

fn save(file: &str, value: &impl Serialize) -> Result<()> {
    let (bytes, new) = (postcard::to_stdvec(value).doing("save the baseline")?, format!("{file}.new"));
    fs::write(&new, bytes).and_then(|()| fs::rename(new, file)).doing("save the baseline")
}
