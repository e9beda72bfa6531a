//! The one file that stores a set of held-back changes.
//!
//! It has a line with the format's version, the files' contents as chunks, the index, and the index's offset in 8 bytes.
//! The index has the digest of each content, and the set's id is the index's hash. So an id stands for exactly one set.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::stream::TransferError;
use super::{chunks, paths};
use crate::wire::decode;
use crate::wire::review::{Entry, Index, MAX_CHANGES, State};
use crate::{Error, Result};

pub(crate) const HEADER: &[u8] = b"stockade changes 1\n";
pub(crate) const MAX_INDEX_BYTES: u64 = 128 << 20;
/// In hexadecimal digits.
pub(crate) const ID_LENGTH: usize = 16;

#[derive(Debug)]
pub(crate) struct Record {
    pub file: File,
    pub id: String,
    pub index: Index,
}

impl Record {
    /// Trusts nothing in the file.
    pub fn read(file: File) -> Result<Self> {
        let mut header = [0; HEADER.len()];
        file.read_exact_at(&mut header, 0).map_err(damaged)?;
        check_header(&header)?;
        let bytes = read_index(&file).map_err(damaged)?;
        let index: Index = decode(&bytes).map_err(damaged)?;
        if !is_well_formed(&index) {
            return Err(damaged("its list of files is malformed"));
        }
        Ok(Self { file, id: hex::encode(&Sha256::digest(&bytes)[..ID_LENGTH / 2]), index })
    }

    /// Calls `each` with the chunks at `offset`, and then checks that they were those of `state`.
    pub fn content(
        &self,
        offset: u64,
        state: &State,
        each: impl FnMut(u64, &[u8]) -> Result<(), TransferError>,
    ) -> Result<()> {
        let State::File { size, digest, .. } = state else { return Ok(()) };
        match chunks::decode(&mut BufReader::new(ReadAt(&self.file, offset)), *size, each) {
            Ok(found) if found == *digest => Ok(()),
            Err(TransferError::Local(error)) => Err(error),
            _ => Err(damaged("a file's content does not match its digest")),
        }
    }
}

impl Index {
    /// The number of the entry at this path.
    pub fn find(&self, path: &Path) -> Option<usize> {
        self.entries.binary_search_by(|entry| Path::new(&entry.path).cmp(path)).ok()
    }

    /// The numbers of the entries beneath entry `number`.
    pub fn beneath(&self, number: usize) -> std::ops::Range<usize> {
        let (path, rest) = (&self.entries[number].path, &self.entries[number + 1..]);
        number + 1..number + 1 + rest.partition_point(|entry| Path::new(&entry.path).starts_with(path))
    }

    pub fn host_path(&self, path: &Path) -> PathBuf {
        let (number, relative) = split(path);
        self.folders.get(number).map(Path::new).into_iter().flatten().chain(relative).collect()
    }
}

/// The number of a path's folder, and the path in that folder.
pub(crate) fn split(path: &Path) -> (usize, &Path) {
    let mut parts = path.iter();
    let number = parts.next().and_then(|first| first.to_str()?.parse().ok());
    (number.unwrap_or(usize::MAX), parts.as_path())
}

pub(crate) fn check_header(header: &[u8]) -> Result<()> {
    match header {
        HEADER => Ok(()),
        _ if header.starts_with(b"stockade changes ") => {
            Err(Error::request("the changes are stored in a newer format").with_hint("Use a newer Stockade"))
        }
        _ => Err(damaged("it has no header")),
    }
}

pub(crate) fn damaged(why: impl std::fmt::Display) -> Error {
    Error::request(format!("the stored changes are damaged: {why}")).with_hint("Discard them")
}

fn read_index(file: &File) -> io::Result<Vec<u8>> {
    let (end, mut offset) = (file.metadata()?.len().saturating_sub(8), [0; 8]);
    file.read_exact_at(&mut offset, end)?;
    let offset = u64::from_le_bytes(offset);
    let length = end.checked_sub(offset).filter(|length| *length <= MAX_INDEX_BYTES);
    let mut bytes = Vec::new();
    ReadAt(file, offset).take(length.ok_or(io::ErrorKind::InvalidData)?).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// What every reader relies on: plain paths in order, and nothing that a guest may not leave on the host.
fn is_well_formed(Index { folders, entries, .. }: &Index) -> bool {
    let is_plain = |path: &Path| {
        let (number, relative) = split(path);
        let mut names = path.as_os_str().as_bytes().split(|byte| *byte == b'/');
        number < folders.len()
            && names.next() == Some(number.to_string().as_bytes())
            && names.all(|name| !matches!(name, b"" | b"." | b".."))
            && (relative.as_os_str().is_empty() || paths::check_limits(relative).is_ok())
    };
    let is_allowed = |entry: &Entry| match entry.after {
        _ if !entry.keeps_folder() && Path::new(&entry.path).iter().count() < 2 => false,
        State::Folder { mode } | State::File { mode, .. } | State::Fifo { mode } => mode & !0o1777 == 0,
        State::Absent | State::Link(_) => true,
        State::Other => false,
    };
    entries.len() <= MAX_CHANGES
        && folders.iter().all(|folder| Path::new(folder).is_absolute())
        && entries.is_sorted_by(|a, b| Path::new(&a.path) < Path::new(&b.path))
        && entries.iter().all(|entry| {
            is_allowed(entry) && entry.first_name.iter().chain([&entry.path]).all(|it| is_plain(it.as_ref()))
        })
}

/// Leaves the file's own position alone, which other processes share.
struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(entries: &[(&str, State)]) -> Index {
        let entry = |(path, after): &(&str, State)| Entry {
            path: path.into(),
            before: State::Absent,
            after: after.clone(),
            old_content: None,
            content: 0,
            modified: 0,
            first_name: None,
            leads_out: false,
            obstacle: None,
        };
        let entries = entries.iter().map(entry).collect();
        Index { salt: [0; 16], folders: vec!["/project".into()], identities: Vec::new(), entries }
    }

    #[test]
    fn an_index_holds_only_plain_paths_in_order_and_no_set_id_bit() {
        let folder = || State::Folder { mode: 0o1777 };
        assert!(is_well_formed(&index(&[("0/a", folder()), ("0/a/b", folder()), ("0/a-b", folder())])));
        for path in ["0", "1/a", "00/a", "/0/a", "0/../a", "0/./a", "0//a", "0/a/", "0/a\0", ""] {
            assert!(!is_well_formed(&index(&[(path, folder())])), "{path:?}");
        }
        let set_uid = State::File { mode: 0o4755, size: 0, digest: [0; 32] };
        for state in [set_uid, State::Folder { mode: 0o2755 }, State::Other] {
            assert!(!is_well_formed(&index(&[("0/a", state)])));
        }
        assert!(!is_well_formed(&index(&[("0/a", folder()), ("0/a", folder())])));
    }
}
