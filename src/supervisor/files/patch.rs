//! The host's end of `apply_patch`.

use tokio::io::AsyncWriteExt;

use super::calls::read_replies;
use super::exchange::LockMode;
use crate::wire::files::{Change, ChangeReply, FileCall, MAX_PATCHED_FILES};
use crate::{Error, Result, Sandbox};

const MAX_PATCH: usize = 8 << 20;
/// The most bytes that one change takes on the wire.
const REPLY_SIZE: usize = 8 << 10;

impl Sandbox {
    /// Applies a plain or git-style unified diff, or a `*** Begin Patch` envelope, and returns its changes in its own
    /// order.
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
            return Err(failed(Error::too_large("it is over 8 MiB").with_hint("Split it")));
        }
        let text = text.as_ref().to_vec();
        let call = FileCall::Patch { length: text.len() };
        let host_end = |mut stream: tokio::net::UnixStream| async move {
            stream.write_all(&text).await?;
            read_replies::<ChangeReply>(stream, MAX_PATCHED_FILES, REPLY_SIZE).await
        };
        let replies = self.exchange(LockMode::Transaction, |_| call, host_end).await.map_err(failed)?;
        let change =
            |(path, kind, from): ChangeReply| Change { path: path.into(), kind, from: from.map(Into::into) };
        Ok(replies.into_iter().map(change).collect())
    }
}
