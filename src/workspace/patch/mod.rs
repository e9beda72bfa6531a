//! Unified diffs, applied whole or not at all.
//!
//! `parse`, `header`, `hunk` and `merge` are pure. `target` settles which file each part means,
//! `plan` writes every result as a draft, and `commit` puts the drafts in place. All of that runs in
//! the worker. The parser is our own because the libraries refuse a hunk whose header miscounts.

mod commit;
mod header;
pub(crate) mod hunk;
pub(crate) mod merge;
pub(crate) mod parse;
mod plan;
mod target;

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::calls::read_replies;
use super::exchange::Mode;
use super::stream::{Fault, send_reply};
use crate::wire::files::Call;
use crate::{Error, Result, Sandbox};

const MAX_PATCH: usize = 8 << 20;

/// The most files in one patch. The worker holds two descriptors for each.
const MAX_FILES: usize = 1000;

/// A [`Change`] on the wire, and the most bytes that it takes there.
type Reply = (OsString, ChangeKind, Option<OsString>);
const REPLY_SIZE: usize = 8 << 10;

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

impl Sandbox {
    /// Applies a plain or git-style unified diff, and returns its changes in its own order.
    ///
    /// The patch applies whole or not at all, even if this future is dropped, and commands are paused
    /// meanwhile. A failure's message starts with "patch failed" and names the file and the hunk. A patch
    /// that is malformed or does not match is [`InvalidRequest`](crate::ErrorCode::InvalidRequest).
    ///
    /// A patch has at most 8 MiB, 500,000 lines and 1,000 files. A file that it changes or renames has
    /// at most 16 MiB and 1,000,000 lines.
    pub async fn apply_patch(&self, text: impl AsRef<[u8]>) -> Result<Vec<Change>> {
        let failed = |error: Error| error.within("patch failed");
        if text.as_ref().len() > MAX_PATCH {
            return Err(failed(Error::too_large("it is over 8 MiB. Split it")));
        }
        let text = text.as_ref().to_vec();
        let call = Call::Patch { length: text.len() };
        let talk = |mut stream: tokio::net::UnixStream| async move {
            stream.write_all(&text).await?;
            read_replies::<Reply>(stream, MAX_FILES, REPLY_SIZE).await
        };
        let replies = self.exchange(Mode::Transaction, |_| call, talk).await.map_err(failed)?;
        let change =
            |(path, kind, from): Reply| Change { path: path.into(), kind, from: from.map(Into::into) };
        Ok(replies.into_iter().map(change).collect())
    }
}

/// The worker's end.
pub(super) fn serve(mut stream: &UnixStream, length: usize) -> Result<(), Fault> {
    let mut text = vec![0; length];
    stream.read_exact(&mut text)?;
    let (changes, files) = plan::prepare(&parse::sections(&text)?)?;
    commit::all(&files)?;
    for Change { path, kind, from } in changes {
        let reply: Reply = (path.into(), kind, from.map(Into::into));
        send_reply(&mut stream, &reply)?;
    }
    Ok(())
}

/// The start of a line, safe to print.
fn quote(line: &[u8]) -> String {
    const SHOWN: usize = 120;
    let start = String::from_utf8_lossy(line.get(..SHOWN).unwrap_or(line));
    format!("{start:?}{}", if line.len() > SHOWN { "…" } else { "" })
}

fn without_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}
