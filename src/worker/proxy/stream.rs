//! One direction of a connection, with the bytes that were read ahead.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Notify;

use super::ProxyError;

/// The most bytes in the head of a request or a response, or in a TLS hello.
pub(crate) const MAX_HEAD: usize = 32 << 10;

/// A value and the bytes that it took, or `None` until there are more.
pub(crate) type Parsed<T> = Result<Option<(T, usize)>, ProxyError>;

pub(super) struct Peer {
    pub from: Inbound,
    pub to: OwnedWriteHalf,
}

pub(super) struct Inbound {
    half: OwnedReadHalf,
    ahead: Vec<u8>,
    /// Told of each read, so that an idle connection can be closed.
    pub pulse: Arc<Notify>,
}

impl Peer {
    pub fn new(stream: TcpStream, pulse: &Arc<Notify>) -> Self {
        // Only for speed: what arrives is sent on as it is.
        let _ = stream.set_nodelay(true);
        let (half, to) = stream.into_split();
        Self { from: Inbound { half, ahead: Vec::with_capacity(MAX_HEAD), pulse: pulse.clone() }, to }
    }

    /// One stream, which starts with what was read ahead.
    #[cfg(feature = "secrets")]
    pub fn joined(mut self) -> tokio::io::Join<Inbound, OwnedWriteHalf> {
        self.from.ahead.shrink_to_fit();
        tokio::io::join(self.from, self.to)
    }
}

impl AsyncRead for Inbound {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            ready!(Pin::new(&mut self.half).poll_read(context, to))?;
            self.pulse.notify_one();
        } else {
            let count = self.ahead.len().min(to.remaining());
            to.put_slice(self.ahead.drain(..count).as_slice());
        }
        Poll::Ready(Ok(()))
    }
}

impl Inbound {
    pub async fn parse<T>(&mut self, parser: impl Fn(&[u8]) -> Parsed<T>) -> Result<T, ProxyError> {
        loop {
            if let Some((value, length)) = parser(&self.ahead)? {
                self.ahead.drain(..length);
                return Ok(value);
            }
            if self.ahead.len() >= MAX_HEAD {
                return Err(ProxyError::Failed(431, format!("the headers are over {} KiB", MAX_HEAD >> 10)));
            }
            if !self.fill().await? {
                return Err(ProxyError::Closed);
            }
        }
    }

    /// Sends on exactly `count` bytes.
    pub async fn pass(&mut self, to: &mut OwnedWriteHalf, mut count: u64) -> Result<(), ProxyError> {
        while count > 0 {
            if self.ahead.is_empty() && !self.fill().await? {
                return Err(ProxyError::Closed);
            }
            let length = self.ahead.len().min(count.try_into().unwrap_or(usize::MAX));
            to.write_all(&self.ahead[..length]).await?;
            self.ahead.drain(..length);
            count -= length as u64;
        }
        Ok(())
    }

    /// Sends on all that is left, and then the end of it.
    pub async fn pass_rest(&mut self, to: &mut OwnedWriteHalf) -> Result<(), ProxyError> {
        while !self.ahead.is_empty() || self.fill().await? {
            to.write_all(&self.ahead).await?;
            self.ahead.clear();
        }
        Ok(to.shutdown().await?)
    }

    /// An error is a reset. Success is the end of what the peer sends, and it may still be reading.
    pub async fn discard_rest(&mut self) -> Result<(), ProxyError> {
        self.ahead.clear();
        while self.fill().await? {
            self.ahead.clear();
        }
        Ok(())
    }

    /// False at the end.
    async fn fill(&mut self) -> Result<bool, ProxyError> {
        let room = MAX_HEAD.saturating_sub(self.ahead.len()) as u64;
        let count = (&mut self.half).take(room).read_buf(&mut self.ahead).await?;
        self.pulse.notify_one();
        Ok(count > 0)
    }
}
