//! The changes of an image's sandbox as an OCI layer. A worker finds them by asking one in a pristine sandbox.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as BlockingStream;
use std::path::Path;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::oneshot;

use super::exchange::LockMode;
use crate::error::Context;
use crate::fs::stream::{BUFFER, TransferError};
use crate::supervisor::ipc;
use crate::wire::Channel;
use crate::wire::files::FileCall;
use crate::wire::layer::{DiffRequest, VisibleIds};
use crate::{Result, Sandbox};

/// Two sandboxes whose trees are to be compared.
pub(in crate::supervisor) struct Changes {
    pub changed: Sandbox,
    pub pristine: Sandbox,
    pub request: DiffRequest,
}

impl Sandbox {
    /// Writes what has changed since the sandbox started, as an uncompressed layer within the image cache's limit.
    /// Mounts and their mount points are left out. After a failure, what was written may still look whole.
    pub(in crate::supervisor) async fn write_layer(
        &self,
        sink: UnixStream,
    ) -> Result<UnixStream, TransferError> {
        self.image_changes().await?.write_to(sink).await
    }

    /// What has changed since the sandbox started.
    pub(in crate::supervisor) async fn image_changes(&self) -> Result<Changes> {
        let root = self.image().ok_or("it has no image").doing("find a sandbox's changes")?;
        let identity = root.plan.identity();
        let ids = match (self.host().has_root, identity.has_root) {
            (true, true) => VisibleIds::All,
            (true, false) => VisibleIds::One { owner: identity.owner, shown: identity.shown },
            (false, _) => VisibleIds::None { owner: identity.owner },
        };
        let planned = self.plan().nodes.iter().filter_map(|node| Path::new(&node.at).strip_prefix("/").ok());
        let request = DiffRequest {
            root: "/".into(),
            rules: self.stockade().images().rules_over(self.policy(), &root.with_state_layers()),
            is_compressed: false,
            ids,
            planned: planned.map(Into::into).collect(),
        };
        let pristine = self.stockade().sandbox_on(self.policy(), Some(root.clone().into())).await?;
        Ok(Changes { changed: self.clone(), pristine, request })
    }
}

impl Changes {
    /// Has `host_end` read the layer, with the commands paused. It has to bound what it reads.
    pub async fn read<T: Send + 'static, F>(
        self,
        host_end: impl FnOnce(UnixStream) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, TransferError>> + Send + 'static,
    {
        let Self { changed, pristine, request } = self;
        let (asking, answering) = BlockingStream::pair().doing("make a socket")?;
        let listings = FileCall::ListPristine { root: request.root.clone() };
        let host_end = |stream: UnixStream| async move {
            ipc::send(&Channel::from(stream.as_fd().try_clone_to_owned()?), &(), &[asking.as_fd()]).await?;
            drop(asking);
            host_end(stream).await
        };
        // Reading changes the modes of locked files for a moment, which no other call may see.
        let read = changed.exchange(LockMode::WritePaused, |_| FileCall::WriteLayer(request), host_end);
        let answer = pristine.work(&listings, answering.into(), std::future::pending());
        let outcome = tokio::select! {
            // If it does not start, the other worker sees only a closed socket.
            biased;
            Err(error) = answer => Err(error),
            outcome = read => outcome,
        };
        pristine.stop().await;
        outcome
    }

    /// A sink that breaks is [`TransferError::Stream`], since its reader knows why.
    pub async fn write_to(self, mut sink: UnixStream) -> Result<UnixStream, TransferError> {
        let (report, mut broken) = oneshot::channel();
        let relay = |stream| async move {
            let mut layer = BufReader::with_capacity(BUFFER, stream);
            while let chunk @ [_, ..] = layer.fill_buf().await? {
                let length = chunk.len();
                if let Err(cause) = sink.write_all(chunk).await {
                    _ = report.send(cause.kind());
                    return Err(cause.into());
                }
                layer.consume(length);
            }
            Ok(sink)
        };
        self.read(relay).await.map_err(|error| match broken.try_recv() {
            Ok(kind) => TransferError::Stream(kind.into()),
            Err(_) => error.into(),
        })
    }
}
