//! The host's end of each file call.

use std::io;
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::exchange::{LockMode, on_thread};
use super::metadata::{Described, DirEntry, Metadata};
use super::seed::SeedItem;
use super::{FileState, export};
use crate::error::Context;
use crate::fs::stream::{BUFFER, TransferError};
use crate::fs::{MAX_ENTRIES, MAX_READ, paths};
use crate::wire::decode;
use crate::wire::files::{
    EntryKind, FileCall, FileStat, MAX_DESCRIBED_BYTES, MAX_LISTED, StreamEntry, read_frame, read_frame_of,
};
use crate::{Manifest, Result, Sandbox};

/// File calls run inside the sandbox with the guest's permissions. A path is relative to
/// the [workspace](Self::workspace), or absolute as the guest sees it, and has the limits given at [`Manifest`](crate::Manifest). Only
/// regular files are read or written, and none in `/proc`.
///
/// Calls that are made at once wait their turn, and each sees the others whole or not at all.
impl Sandbox {
    /// Writes a file, making its parent folders. A file that exists keeps its mode.
    ///
    /// Content that does not fit on the disk is [`TooLarge`](crate::ErrorCode::TooLarge), and the
    /// file stays as it was. A call that is dropped can leave it partly written, unlike
    /// [`create_file`](Self::create_file). A file that a [`FileReader`](crate::FileReader) is still
    /// reading is replaced as by that call, or refused if it has other hard links.
    pub async fn write_file(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let item =
            SeedItem::file(self.workspace(), path.as_ref(), Arc::new(content.as_ref().to_vec()), false)?;
        self.put(vec![item]).await
    }

    /// Reads a whole file. One over 64 MiB is [`TooLarge`](crate::ErrorCode::TooLarge).
    pub async fn read_file(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let call = FileCall::Read { path: paths::locate_file(self.workspace(), path.as_ref())?.into() };
        self.exchange(LockMode::Read, |_| call, |stream| async { Ok(read_all(stream, MAX_READ).await?) })
            .await
    }

    /// Describes what is at a path, following links.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let call = FileCall::Stat { path: paths::locate(self.workspace(), path.as_ref())?.into() };
        let reply = |stream| async { Ok(decode(&read_all(stream, FileStat::SIZE as u64).await?)?) };
        self.exchange(LockMode::Read, |_| call, reply).await.map(Metadata::new)
    }

    /// A folder's entries, sorted by the bytes of their names. More than 100,000 are
    /// [`TooLarge`](crate::ErrorCode::TooLarge).
    pub async fn list_dir(&self, path: impl AsRef<Path>) -> Result<Vec<DirEntry>> {
        let call = FileCall::List { path: paths::locate(self.workspace(), path.as_ref())?.into() };
        let replies = |stream| read_replies(stream, MAX_LISTED, FileStat::SIZE);
        let listed = self.exchange(LockMode::Read, |_| call, replies).await?;
        let entries: Option<Vec<_>> = listed.into_iter().map(DirEntry::new).collect();
        let mut entries =
            entries.ok_or("the sandbox sent a name that is not allowed").doing("list a folder")?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        // A name that is replaced meanwhile can be listed twice.
        entries.dedup_by(|a, b| a.name == b.name);
        Ok(entries)
    }

    /// With a `depth` of 0, the path itself, even if it is a link. Otherwise what is up to that deep in the folder, sorted
    /// by name, with each folder before what it holds.
    #[doc(hidden)]
    pub async fn describe(&self, path: impl AsRef<Path>, depth: u32) -> Result<Vec<Described>> {
        let call = FileCall::Describe { path: paths::locate(self.workspace(), path.as_ref())?.into(), depth };
        let receive = move |stream| async move {
            let bytes = read_all(stream, MAX_DESCRIBED_BYTES as u64 + 8).await?;
            let (mut entries, mut rest) = (Vec::new(), bytes.as_slice());
            while let Some(entry) = read_frame_of(&mut rest)? {
                let entry = Described::new(entry, depth == 0).filter(|_| entries.len() < MAX_LISTED);
                entries.push(entry.ok_or(io::Error::from(io::ErrorKind::InvalidData))?);
            }
            Ok(entries)
        };
        self.exchange(LockMode::Read, |_| call, receive).await
    }

    /// Moves a file, a link or a folder within one mount, and makes the parents of `to`.
    #[doc(hidden)]
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let locate = |path: &Path| paths::locate(self.workspace(), path).map(PathBuf::into_os_string);
        self.call_without_data(FileCall::Rename { from: locate(from.as_ref())?, to: locate(to.as_ref())? })
            .await
    }

    /// Makes a folder and its parents. A folder that exists is no error.
    pub async fn make_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.call_without_data(FileCall::MakeFolder {
            path: paths::locate(self.workspace(), path.as_ref())?.into(),
        })
        .await
    }

    /// Removes a file, a link or an empty folder. A link's target stays.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.call_without_data(FileCall::Remove {
            path: paths::locate_name(self.workspace(), path.as_ref())?.into(),
        })
        .await
    }

    /// As [`remove`](Self::remove), with all that a folder holds, at any depth.
    ///
    /// It follows no link in the tree and enters no mount. The guest's own folders go even if it has
    /// made them unreadable or read-only. If something cannot be removed, the rest is, and the error
    /// names it.
    pub async fn remove_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.call_without_data(FileCall::RemoveAll {
            path: paths::locate_name(self.workspace(), path.as_ref())?.into(),
        })
        .await
    }

    /// Copies the files in the workspace that commands made or changed to a host folder, which is
    /// made if need be. Returns their paths relative to that folder. Commands are paused meanwhile.
    ///
    /// Only regular files and the folders that hold them are written, never through a link. Links,
    /// special files and mounts in the workspace are left out. The limits are 200,000 files and
    /// folders, and the sandbox's disk limit on the sum of the files' lengths. If a file is
    /// unreadable or too large, the rest are copied and the error names it.
    ///
    /// `host_dir` itself may lead through a link, unless that is in a folder that the sandbox can write.
    pub async fn export(&self, host_dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let (destination, limit) = (host_dir.as_ref().to_owned(), self.disk());
        self.check_outside_review(&destination)?;
        let writable = self.file_state().writable.clone();
        self.export_with(move |stream| export::receive(stream, &destination, limit, &writable)).await
    }

    /// As [`export`](Self::export), into a folder that is open, which errors call `name`.
    pub(crate) async fn export_into(
        &self,
        folder: std::fs::File,
        name: &'static Path,
    ) -> Result<Vec<PathBuf>> {
        let limit = self.disk();
        self.export_with(move |stream| export::receive_into(stream, &folder, name, limit)).await
    }

    /// The regular files in these folders that were not seeded, unless they come to more than `limit` bytes.
    pub(in crate::supervisor) async fn products(&self, folders: &[&Path], limit: u64) -> Result<Manifest> {
        let folders = Vec::from_iter(folders.iter().map(|folder| folder.as_os_str().to_owned()));
        let call =
            move |state: &FileState| FileCall::ExportProducts { folders, seeded: state.seeded(), limit };
        let receive = move |stream| async move {
            let bytes = read_all(stream, limit).await?;
            let (mut files, mut rest) = (Manifest::new(), bytes.as_slice());
            while let Some(StreamEntry { path, kind }) = read_frame(&mut rest)? {
                let bad = || io::Error::from(io::ErrorKind::InvalidData);
                let EntryKind::File { size, executable } = kind else { return Err(bad().into()) };
                let content = usize::try_from(size).ok().and_then(|size| rest.split_off(..size));
                let content = content.filter(|_| files.items().len() < MAX_ENTRIES).ok_or_else(bad)?;
                files = files.file_with_mode(path.as_ref(), content.into(), executable);
            }
            Ok(files)
        };
        self.exchange(LockMode::Read, call, receive).await
    }

    async fn export_with(
        &self,
        receive: impl FnOnce(&mut io::BufReader<&BlockingStream>) -> Result<Vec<PathBuf>, TransferError>
        + Send
        + 'static,
    ) -> Result<Vec<PathBuf>> {
        let receive = |stream: &BlockingStream| receive(&mut io::BufReader::with_capacity(BUFFER, stream));
        let limit = self.disk();
        let call = move |state: &FileState| state.export_call(limit);
        Ok(self.exchange(LockMode::ReadPaused, call, |stream| on_thread(stream, receive)).await?.0)
    }

    /// Makes the host folder for a later [`export`](Self::export), and checks that it can be written.
    pub fn prepare_export(&self, host_dir: impl AsRef<Path>) -> Result<()> {
        self.check_outside_review(host_dir.as_ref())?;
        export::prepare(host_dir.as_ref(), &self.file_state().writable)
    }

    /// Makes a call that changes files, while `host_end` serves the other end of its stream.
    pub(in crate::supervisor) async fn write_with<T: Send + 'static, F>(
        &self,
        call: FileCall,
        host_end: impl FnOnce(UnixStream) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, TransferError>> + Send + 'static,
    {
        self.exchange(LockMode::Write, |_| call, host_end).await
    }

    /// Makes a call that changes nothing. `request` goes in, and one message of up to `limit` bytes comes out.
    pub(in crate::supervisor) async fn query<T: DeserializeOwned + Send + 'static>(
        &self,
        call: FileCall,
        request: Vec<u8>,
        limit: usize,
    ) -> Result<T> {
        let host_end = move |mut stream: UnixStream| async move {
            stream.write_all(&request).await?;
            stream.shutdown().await?;
            Ok(decode(&read_all(stream, limit as u64).await?)?)
        };
        self.exchange(LockMode::Read, |_| call, host_end).await
    }

    /// A call that moves no data.
    async fn call_without_data(&self, call: FileCall) -> Result<()> {
        self.write_with(call, |_| async { Ok(()) }).await
    }
}

/// Reads up to `most` messages of up to `size` bytes each. The worker's exit shows that none is missing.
pub(super) async fn read_replies<T: DeserializeOwned>(
    stream: UnixStream,
    most: usize,
    size: usize,
) -> Result<Vec<T>, TransferError> {
    let bytes = read_all(stream, (most * size) as u64).await?;
    let (mut replies, mut rest) = (Vec::new(), bytes.as_slice());
    while !rest.is_empty() {
        let next = postcard::take_from_bytes(rest).ok().filter(|_| replies.len() < most);
        let (reply, after) = next.ok_or(TransferError::Stream(io::ErrorKind::InvalidData.into()))?;
        replies.push(reply);
        rest = after;
    }
    Ok(replies)
}

pub(in crate::supervisor) async fn read_all(
    stream: impl AsyncRead + Unpin,
    limit: u64,
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if stream.take(limit + 1).read_to_end(&mut bytes).await? as u64 > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}
