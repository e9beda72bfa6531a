//! File calls, and the stream of entries that carries files into and out of a sandbox.
//!
//! The stream is a series of frames, each a length and a message. A file's bytes follow its frame
//! raw. The last frame is `None`, so a stream that was cut short is never taken for a whole one.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::copy::CopyTarget;
use super::layer::{DiffRequest, LayerRules};
use super::review::ReviewCall;
use super::{SetupRequest, User, decode};

/// Room for a path and a link's target.
const MAX_FRAME: usize = 9 << 10;
/// The most entries that one listing holds.
pub(crate) const MAX_LISTED: usize = 100_000;
pub(crate) const MAX_DESCRIBED_BYTES: usize = 8 << 20;
/// The most files in one patch. The worker holds two descriptors for each.
pub(crate) const MAX_PATCHED_FILES: usize = 1000;

/// Supervisor to a worker, with one end of a stream socket. `C` is a [`FileCall`], or a reference to one.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FileRequest<C> {
    pub call: C,
    pub workspace: OsString,
    pub user: Option<User>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FileCall {
    /// Entries come in. Once all are in place, a `Vec<Fingerprint>` for the files goes out.
    Seed {
        /// Files that are being streamed out, whose content must stay as it is.
        protected: Vec<FileId>,
    },
    /// The bytes of one file go out.
    Read { path: OsString },
    /// The length and the `FileId` of one file go out as three numbers of 8 bytes, and then that much of it.
    Open { path: OsString },
    /// One byte goes out when the file can be written. Chunks come in, each after its length in 8
    /// bytes. An empty one puts the file in place, and a `Vec` with its `Fingerprint` goes out.
    Create { path: OsString },
    /// `FileStat` goes out.
    Stat { path: OsString },
    /// A name and its `FileStat` go out for each entry.
    List { path: OsString },
    /// A `DescribedEntry` goes out for the path itself if `depth` is 0, or else for what is that deep in the folder.
    Describe { path: OsString, depth: u32 },
    /// One byte goes out when the watch has begun, and then a `WatchReport` for each change. A byte that comes in asks
    /// for `CaughtUp`.
    Watch { path: OsString, is_recursive: bool },
    /// Makes the parents of `to`, and renames.
    Rename { from: OsString, to: OsString },
    /// Makes a folder and its parents.
    MakeFolder { path: OsString },
    /// Removes a file, a link or an empty folder.
    Remove { path: OsString },
    /// Removes a tree.
    RemoveAll { path: OsString },
    /// A unified diff comes in. Once all of it has applied, each change goes out.
    Patch { length: usize },
    /// The workspace's files go out as entries, up to `limit` bytes in all.
    Export {
        /// Files that still match one of these are left out.
        seeded: Vec<Fingerprint>,
        /// So are files last changed before this, in nanoseconds of Unix time.
        since: Option<i128>,
        limit: u64,
    },
    /// As `Export`, for what a compiler has left in these folders, with absolute names.
    ExportProducts { folders: Vec<OsString>, seeded: Vec<Fingerprint>, limit: u64 },
    /// The workspace goes out as an archive, and the home folder as a second, if they fit. `is_on_host` says
    /// that the workspace is a host folder.
    Pack { capacity: Capacity, is_on_host: bool, is_compressed: bool },
    /// What `Pack` sent comes in, and fills a new sandbox.
    Unpack { capacity: Capacity, home: SavedHome, is_compressed: bool },
    /// One byte goes out when the folder is open, and then a tar archive with up to `limit` bytes of its files.
    ReadArchive { path: OsString, limit: u64 },
    /// As `Create`, for a tar archive with up to `limit` bytes of files, which is unpacked into the folder.
    WriteArchive { path: OsString, limit: u64 },
    /// A zip archive comes in, and up to `limit` bytes of its files go into the folder.
    Unzip { path: OsString, length: usize, limit: u64 },
    /// One message goes out, with new TCP sockets of the sandbox's network namespace: for IPv4, then for IPv6 if
    /// the kernel has it.
    Sockets,
    /// A request for languages comes in, and an outcome for each goes out.
    FindToolchains,
    /// An OCI layer comes in, and is applied to the workspace. An `AppliedLayer` goes out.
    ApplyLayer(LayerRules),
    /// Adds the setup layer to the image that is the workspace. A `Setup` goes out.
    SetUpImage(SetupRequest),
    /// A `CopyEntry` goes out for all that the patterns match in the workspace. The stream's last frame does not.
    CopyOut { patterns: Vec<String>, max_bytes: u64 },
    /// Such entries come in, and go to the target in the image that is the workspace. Their bytes on disk go out.
    CopyIn(CopyTarget, LayerRules),
    /// One message comes in, with a socket to a worker that serves `ListPristine`. The changes go out as an OCI layer.
    WriteLayer(DiffRequest),
    /// Paths of folders come in, and the entries of each go out.
    ListPristine { root: OsString },
    /// A step in collecting or applying the changes to reviewed folders.
    Review(ReviewCall),
}

impl FileCall {
    /// Whether it reads every user's files, and so runs as root if there is root inside.
    pub fn is_for_all_users(&self) -> bool {
        matches!(self, Self::WriteLayer(_) | Self::ListPristine { .. } | Self::Review(_))
    }
}

/// A [`Change`] on the wire, where a path need not be UTF-8.
pub(crate) type ChangeReply = (OsString, ChangeKind, Option<OsString>);

/// What a patch did to one file.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The file, as the patch names it but without its prefix.
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
    /// The file that it was renamed or copied from.
    pub from: Option<PathBuf>,
}

/// The kind of a [`Change`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// The file is new, or is a copy.
    Created,
    /// Its content or its mode changed.
    Modified,
    /// It is gone.
    Deleted,
    /// It has a new name, and may have changed too.
    Renamed,
}

/// A file's device and its number there.
pub(crate) type FileId = (u64, u64);

/// What a resume does with the home folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SavedHome {
    /// There is no archive of it.
    Absent,
    /// The archive takes the place of all that the new sandbox starts with.
    Replace,
    /// What the new sandbox starts with stays, unless the archive has the same name.
    Merge,
}

/// What a resume under a sandbox's own policy has room for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Capacity {
    pub disk: u64,
    pub inodes: u64,
    pub memory: u64,
    /// The paths of the mounts in the workspace, relative to it.
    pub mounts: Vec<OsString>,
    /// The same for the home folder. An empty path says that a mount takes the place of all of it.
    pub home_mounts: Vec<OsString>,
}

impl Capacity {
    /// Whether the home folder is on the sandbox's own disk.
    pub fn has_home(&self) -> bool {
        !self.home_mounts.iter().any(|at| at.is_empty())
    }
}

/// What a name in a sandbox stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A FIFO, a socket or a device.
    Other,
}

/// What `stat` says of a file.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct FileStat {
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl FileStat {
    /// The most bytes that these take on the wire, with a name.
    pub const SIZE: usize = 300;
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DescribedEntry {
    /// Relative to the path that was asked about.
    pub path: OsString,
    pub stat: FileStat,
    pub owner: String,
    pub group: String,
    /// Where a link leads, and what is there.
    pub link: Option<(OsString, Option<FileKind>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum WatchReport {
    Event(OsString, WatchEventKind),
    /// All changes from before the request have been reported.
    CaughtUp,
}

/// What happened to a watched path.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatchEventKind {
    /// It was made, or moved here.
    Created,
    Written,
    Removed,
    /// It was moved away.
    Renamed,
    AttributesChanged,
}

/// Hashes of a file's path and of its state when it was seeded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub name: u64,
    pub state: u64,
}

impl Fingerprint {
    /// The most bytes that one takes on the wire.
    pub const SIZE: usize = 20;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StreamEntry {
    pub path: OsString,
    pub kind: EntryKind,
}

/// There is no mode here, so no stream can ask for a setuid or setgid bit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum EntryKind {
    File { size: u64, executable: bool },
    Folder,
    Link(OsString),
}

/// The frame for an entry, or for the end.
pub(crate) fn frame(entry: Option<&StreamEntry>) -> io::Result<Vec<u8>> {
    frame_of(entry)
}

/// The same in a stream with another type of entry.
pub(crate) fn frame_of(entry: Option<&impl Serialize>) -> io::Result<Vec<u8>> {
    let message = postcard::to_stdvec(&entry).map_err(io::Error::other)?;
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    Ok([&length.to_le_bytes(), message.as_slice()].concat())
}

/// Reads one frame from a peer that may be hostile. `None` is the end.
pub(crate) fn read_frame(stream: &mut impl Read) -> io::Result<Option<StreamEntry>> {
    read_frame_of(stream)
}

pub(crate) fn read_frame_of<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<Option<T>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let length = usize::from(u16::from_le_bytes(length));
    if length > MAX_FRAME {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message)?;
    decode(&message)
}
