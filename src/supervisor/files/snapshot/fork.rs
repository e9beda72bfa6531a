//! Copying a sandbox: what one worker packs goes straight to another that unpacks it. For an image, see
//! `supervisor/images/state.rs`.

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use super::contents::Contents;
use crate::error::Origin;
use crate::fs::stream::{BUFFER, TransferError};
use crate::supervisor::files::FileState;
use crate::supervisor::files::exchange::LockMode;
use crate::wire::files::FileCall;
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// A new sandbox of the same policy, with its packages, and of the same [tenant](crate::Stockade::tenant). It
    /// has a copy of the files that a [snapshot](crate::Snapshots::save) would hold, taken in the same way and
    /// within the same limits, but nothing is stored on the host. No process is copied, and the policy's mounts
    /// show the same host folders in both.
    ///
    /// In an [image](crate::Policy::image) that is not read-only, the changes are stored in the image cache, where all
    /// forks of one state share them.
    ///
    /// A sandbox whose workspace is a host folder is [`InvalidRequest`](crate::ErrorCode::InvalidRequest), because
    /// the two would share it. If this fails or is dropped, no new sandbox is left.
    pub async fn fork(&self) -> Result<Self> {
        let named = |error: Error| error.within("cannot fork the sandbox");
        if self.is_stopped() {
            return Err(named(self.failure()));
        }
        if self.review().is_some() {
            let error = Error::request("it has a reviewed folder, whose changes the fork would lack");
            return Err(named(error.with_hint("Copy the folder in instead")));
        }
        if self.file_state().is_on_host() {
            return Err(named(
                Error::request("its workspace is a host folder, which the fork would share").with_hint(
                    "Copy the folder in instead, or resume a snapshot with a policy that does not mount it",
                ),
            ));
        }
        if let Some(root) = self.image().filter(|root| !root.is_read_only()) {
            let root = Box::pin(self.root_as_it_is(root)).await.map_err(named)?;
            return self.stockade().sandbox_on(self.policy(), Some(root.into())).await;
        }
        let fork = self.stockade().sandbox_on(self.policy(), self.image().cloned().map(Into::into)).await?;
        match self.copy_files_to(&fork).await {
            Ok(()) => Ok(fork),
            Err(error) => {
                fork.stop().await;
                Err(named(error))
            }
        }
    }

    /// The host keeps none of the stream, so the limits of the worker that unpacks are bound enough.
    async fn copy_files_to(&self, fork: &Self) -> Result<()> {
        let home = Contents::of(self).home_under(fork.policy());
        let pack = |state: &FileState| FileCall::Pack {
            capacity: state.capacity.clone(),
            is_on_host: false,
            is_compressed: false,
        };
        let unpack = move |state: &FileState| FileCall::Unpack {
            capacity: state.capacity.clone(),
            home,
            is_compressed: false,
        };
        let (sender, receiver) = tokio::io::duplex(BUFFER);
        let (packed, unpacked) = tokio::join!(
            self.exchange(LockMode::WritePaused, pack, |stream| relay(stream, sender)),
            fork.exchange(LockMode::Write, unpack, |stream| relay(receiver, stream)),
        );
        match unpacked {
            // An archive that was cut short only shows that the packing failed.
            Err(error) if error.origin() != Some(Origin::SnapshotArchive) => Err(error),
            unpacked => packed.and(unpacked),
        }
    }
}

async fn relay(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<(), TransferError> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut to).await?;
    Ok(to.shutdown().await?)
}
