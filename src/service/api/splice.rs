//! Joins two connections that have switched to WebSocket.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::timeout;

/// For each direction.
const BUFFER_BYTES: usize = 128 << 10;

/// A WebSocket has no half-close, so once one direction has ended the other has only `grace`.
pub(super) async fn relay(client: OnUpgrade, server: OnUpgrade, grace: Duration) -> hyper::Result<()> {
    let (client, server) = tokio::try_join!(client, server)?;
    let [(from_client, to_client), (from_server, to_server)] =
        [client, server].map(|side| tokio::io::split(TokioIo::new(side)));
    let (up, down) = (pin!(copy(from_client, to_server)), pin!(copy(from_server, to_client)));
    let (Either::Left((_, other)) | Either::Right((_, other))) = select(up, down).await;
    let _ = timeout(grace, other).await;
    Ok(())
}

async fn copy(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    // Either way, the other side has to learn that no more will come.
    let _ = tokio::io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, from), &mut to).await;
    let _ = to.shutdown().await;
}
