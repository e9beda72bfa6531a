//! The host's end of a watch on a folder.

use std::io;
use std::path::{Path, PathBuf};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::streaming::Connection;
use crate::fs::paths;
use crate::fs::stream::BUFFER;
use crate::wire::files::{FileCall, WatchEventKind, WatchReport, read_frame_of};
use crate::{Error, ErrorCode, Result, Sandbox};

/// The changes beneath a folder. It has no time limit, and ends when it is dropped.
#[doc(hidden)]
#[derive(Debug)]
pub struct Watch {
    connection: Connection,
    received: Vec<u8>,
    /// How much of `received` has been parsed.
    taken: usize,
    /// The worker has been asked to catch up, and has yet to say that it has.
    is_asked: bool,
}

/// A path, relative to the watched folder, and what happened to it.
#[doc(hidden)]
pub type WatchEvent = (PathBuf, WatchEventKind);

impl Sandbox {
    /// Every change after this returns is reported. A watch counts as one of the sandbox's streams.
    #[doc(hidden)]
    pub async fn watch(&self, path: impl AsRef<Path>, is_recursive: bool) -> Result<Watch> {
        if self.policy().denies_call("inotify_add_watch") {
            return Err(Error::new(ErrorCode::PermissionDenied, "the sandbox's policy denies inotify")
                .with_hint("Use another policy, or list the folder from time to time"));
        }
        let call =
            FileCall::Watch { path: paths::locate(self.workspace(), path.as_ref())?.into(), is_recursive };
        let watch = |mut connection: Connection| async move {
            connection.ready().await?;
            Ok(Watch { connection, received: Vec::new(), taken: 0, is_asked: false })
        };
        self.open_stream(call, watch).await
    }
}

impl Watch {
    /// Waits for a change.
    pub async fn next(&mut self) -> Result<WatchEvent> {
        loop {
            if let Some(event) = self.next_report().await? {
                return Ok(event);
            }
        }
    }

    /// `None` once all have been given that were made before the first call since the last `None`.
    pub async fn next_waiting(&mut self) -> Result<Option<WatchEvent>> {
        if !self.is_asked {
            // The worker's last reports, and then its error, can still be read if it has gone.
            let _ = self.connection.stream.get_mut().write_u8(0).await;
            self.is_asked = true;
        }
        self.next_report().await
    }

    async fn next_report(&mut self) -> Result<Option<WatchEvent>> {
        loop {
            let mut rest = &self.received[self.taken..];
            let report = match read_frame_of(&mut rest) {
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                    self.receive().await?;
                    continue;
                }
                Ok(Some(WatchReport::Event(path, kind)))
                    if !path.is_empty() && paths::is_plain(path.as_ref()) =>
                {
                    Ok(Some((path.into(), kind)))
                }
                Ok(Some(WatchReport::CaughtUp)) if std::mem::take(&mut self.is_asked) => Ok(None),
                _ => Err(io::ErrorKind::InvalidData.into()),
            };
            self.taken = self.received.len() - rest.len();
            return self.connection.check(report).await;
        }
    }

    async fn receive(&mut self) -> Result<()> {
        self.received.drain(..std::mem::take(&mut self.taken));
        let read = match (&mut self.connection.stream).take(BUFFER as u64).read_buf(&mut self.received).await
        {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        self.connection.check(read).await.map(drop)
    }
}
