//! The store's folder on the host.
//!
//! A set is the record `ID`, which never changes, and once an apply has begun, `ID.journal`, which is replaced whole.
//! Whoever changes the store or applies a set holds `store.lock`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::blocking;
use crate::error::excerpt;
use crate::fs::cache::{CacheFolder, unless_absent};
use crate::fs::record::{HEADER, ID_LENGTH, MAX_INDEX_BYTES, Record, check_header, damaged};
use crate::fs::temp_file::TempFile;
use crate::wire::decode;
use crate::wire::review::Transaction;
use crate::{Error, ErrorCode, Result};

const JOURNAL: &str = ".journal";
const LOCK_POLL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone)]
pub(super) struct Store(Arc<CacheFolder>);

pub(super) type Lock = crate::fs::cache::Lease;

#[derive(Debug)]
pub(super) struct StoredSet {
    pub record: Record,
    pub journal: Journal,
}

/// Stored, after the same first line as a record.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Journal {
    /// For each entry.
    pub applied: Vec<bool>,
    /// An apply that has begun and not ended.
    pub open: Option<(Phase, Transaction)>,
}

/// Stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    /// The host's files are as they were, and there may be temporary ones.
    Staging,
    /// All is staged, and some of it may be in place.
    Committing,
    /// All is in place.
    Committed,
}

impl Store {
    pub fn open(chosen: Option<&Path>) -> Result<Self> {
        let above = chosen.map(PathBuf::from).or_else(default_location).ok_or_else(|| {
            Error::request("there is no home folder to keep changes in").with_hint("Set XDG_STATE_HOME")
        })?;
        let opened = CacheFolder::open(&above, "changes", 0o077).and_then(|it| it.check().map(|()| it));
        opened.map(|folder| Self(folder.into())).map_err(|cause| {
            Error::file("keep changes in", above.join("changes"), cause)
                .with_hint("Set XDG_STATE_HOME to a folder of your own")
        })
    }

    pub fn path(&self) -> &Path {
        &self.0.real
    }

    /// It polls, so that a caller who gives up leaves no thread waiting.
    pub async fn lock(&self) -> Result<Lock> {
        loop {
            match self.0.lock("store", File::try_lock).map_err(self.failed("lock"))? {
                Some(lock) => return Ok(lock),
                None => tokio::time::sleep(LOCK_POLL).await,
            }
        }
    }

    /// The ids that have a file with this ending.
    pub fn ids(&self, ending: &str) -> Result<Vec<String>> {
        let names = fs::read_dir(self.0.path("")).map_err(self.failed("list"))?.flatten();
        let id = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(ending)?.to_owned());
        Ok(names.filter_map(id).filter(|id| is_id(id)).collect())
    }

    /// This includes an apply that is running.
    pub fn interrupted(&self) -> Result<Vec<String>> {
        Ok(self.ids(JOURNAL)?.into_iter().filter(|id| self.is_interrupted(id)).collect())
    }

    pub fn is_interrupted(&self, id: &str) -> bool {
        is_id(id)
            && self.0.path(id).exists()
            && matches!(self.journal(id), Ok(Some(Journal { open: Some(_), .. })))
    }

    pub async fn load(&self, id: &str) -> Result<StoredSet> {
        let (store, id) = (self.clone(), id.to_owned());
        blocking(move || store.read(&id)).await
    }

    pub fn read(&self, id: &str) -> Result<StoredSet> {
        // The journal comes first, since it is the last to be removed.
        let journal = is_id(id).then(|| self.journal(id)).ok_or_else(|| not_found(id))??;
        let record = Record::read(self.open_file(id)?.ok_or_else(|| not_found(id))?)?;
        let count = record.index.entries.len();
        let journal = journal.unwrap_or_else(|| Journal { applied: vec![false; count], open: None });
        if record.id != id {
            return Err(damaged("they do not match their id"));
        }
        if journal.applied.len() != count || journal.open.iter().any(|(_, it)| it.selected.len() != count) {
            return Err(damaged("their journal is another set's"));
        }
        Ok(StoredSet { record, journal })
    }

    fn journal(&self, id: &str) -> Result<Option<Journal>> {
        let Some(file) = self.open_file(&format!("{id}{JOURNAL}"))? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(MAX_INDEX_BYTES).read_to_end(&mut bytes).map_err(self.failed("read"))?;
        let (header, rest) = bytes.split_at(HEADER.len().min(bytes.len()));
        check_header(header)?;
        decode(rest).map(Some).map_err(damaged)
    }

    /// Returns once the disk has it.
    pub async fn write_journal(&self, id: &str, journal: &Journal) -> Result<()> {
        let (store, name) = (self.clone(), format!("{id}{JOURNAL}"));
        let bytes = postcard::to_extend(journal, HEADER.to_vec()).map_err(damaged)?;
        blocking(move || {
            let mut file = store.new_file()?;
            file.file.write_all(&bytes).map_err(store.failed("write"))?;
            store.publish(file, &name)
        })
        .await
    }

    pub fn new_file(&self) -> Result<TempFile> {
        TempFile::near(&self.0.real.join("new")).map_err(self.failed("write"))
    }

    /// For a record, with the lock held. If the store has it already, that one and its journal stay.
    pub fn add(&self, file: TempFile, id: &str) -> Result<()> {
        if self.0.path(id).exists() {
            return Ok(());
        }
        self.remove(id)?;
        self.publish(file, id)
    }

    /// With the lock held.
    pub fn remove(&self, id: &str) -> Result<()> {
        let remove = |name: String| unless_absent(fs::remove_file(self.0.path(&name)));
        [id.to_owned(), format!("{id}{JOURNAL}")]
            .into_iter()
            .try_for_each(remove)
            .map_err(self.failed("write"))
    }

    fn publish(&self, mut file: TempFile, name: &str) -> Result<()> {
        let mut publish = || {
            let folder = self.0.open_folder(".")?;
            file.file.sync_all()?;
            file.publish(&folder, name.as_ref())?;
            folder.sync_all()
        };
        publish().map_err(self.failed("write"))
    }

    fn open_file(&self, name: &str) -> Result<Option<File>> {
        match self.0.open_file(name, OFlags::RDONLY) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            opened => Ok(Some(opened.map_err(self.failed("read"))?.0)),
        }
    }

    fn failed<'a>(&'a self, verb: &'a str) -> impl Fn(io::Error) -> Error + 'a {
        move |cause| Error::file(verb, self.path(), cause)
    }
}

/// `stockade-review` in `$XDG_STATE_HOME` or `~/.local/state`. A cache could be deleted at any time, and the service gives
/// `stockade` there to its own user.
fn default_location() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    Some(folder.join("stockade-review")).filter(|folder| folder.is_absolute())
}

fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn not_found(id: &str) -> Error {
    let cause = format!(
        "there are no changes \"{}\": they may have been applied, discarded or replaced",
        excerpt(id)
    );
    Error::new(ErrorCode::NotFound, cause).with_hint("`stockade changes list` shows those that wait")
}
