//! A connection's byte stream, which can tell a client that has half-closed from one that has disconnected.
//!
//! Over TCP both send a FIN, and only a write tells them apart: a closed socket answers it with a reset.
//! Every response starts with the same byte, so that byte is sent early as the probe.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::service::listener::ClientStream;
use crate::service::lock;

/// The first byte of "HTTP/1.1".
const FIRST_BYTE: &[u8] = b"H";
/// The buffer for peeking at the input. Larger reads bypass it.
const LOOKAHEAD: usize = 256;
/// The longest interval between two polls of a half-closed socket.
const MAX_PROBE_INTERVAL: Duration = Duration::from_millis(250);

type Socket = Pin<Box<TimeoutWriter<ClientStream>>>;

/// Clones share the stream. It keeps only one waker for reading and one for writing.
#[derive(Clone)]
pub(crate) struct Transport(Arc<Mutex<TransportState>>);

struct TransportState {
    stream: BufReader<Either<Box<TlsStream<Socket>>, Socket>>,
    /// A request has been read, and its response has not begun.
    expects_response: bool,
    has_written: bool,
    /// hyper flushes the stream only once its own buffer is empty.
    is_flushed: bool,
    /// [`FIRST_BYTE`] has been sent, and is left out of the next write.
    has_sent_first_byte: bool,
}

impl Transport {
    /// `client_timeout` is for the TLS handshake, and for each blocked write.
    pub async fn open(
        stream: ClientStream,
        tls: Option<TlsAcceptor>,
        client_timeout: Duration,
    ) -> Option<Self> {
        let mut socket = TimeoutWriter::new(stream);
        socket.set_timeout(Some(client_timeout));
        let socket = Box::pin(socket);
        let stream = match tls {
            Some(tls) => {
                Either::Left(Box::new(timeout(client_timeout, tls.accept(socket)).await.ok()?.ok()?.into()))
            }
            None => Either::Right(socket),
        };
        Some(Self::new(stream))
    }

    /// The client's end of a connection to another node, of which a clone can half-close it.
    pub async fn connect(
        socket: tokio::net::TcpStream,
        tls: &TlsConnector,
        name: String,
    ) -> io::Result<Self> {
        let socket = Box::pin(TimeoutWriter::new(Either::Left(socket)));
        let stream = tls.connect(name.try_into().map_err(io::Error::other)?, socket).await?;
        Ok(Self::new(Either::Left(Box::new(stream.into()))))
    }

    fn new(stream: Either<Box<TlsStream<Socket>>, Socket>) -> Self {
        Self(Arc::new(Mutex::new(TransportState {
            stream: BufReader::with_capacity(LOOKAHEAD, stream),
            expects_response: false,
            has_written: false,
            is_flushed: true,
            has_sent_first_byte: false,
        })))
    }

    pub fn expect_response(&self, expects_response: bool) {
        lock(&self.0).expects_response = expects_response;
    }

    /// Sends a short message without waiting, unless a response has been sent before.
    pub fn try_send_first(mut self, message: &[u8]) {
        if !lock(&self.0).has_written {
            let _ = Pin::new(&mut self).poll_write(&mut Context::from_waker(Waker::noop()), message);
        }
    }

    /// Resolves when the client has gone. Poll it after the connection, which reads what this finds.
    pub async fn disconnected(&self, half_closed: &CancellationToken) {
        if poll_fn(|context| lock(&self.0).poll_end_of_input(context)).await.is_err() {
            return;
        }
        // If the response has begun, no probe byte can be sent, so its body has to write something.
        half_closed.cancel();
        let mut pause = Duration::from_millis(1);
        // The socket stays readable and writable, so the runtime has no event for the reset.
        while poll_fn(|context| Poll::Ready(lock(&self.0).probe(context))).await {
            sleep(pause).await;
            pause = MAX_PROBE_INTERVAL.min(pause * 2);
        }
    }
}

impl TransportState {
    fn poll_end_of_input(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match ready!(Pin::new(&mut self.stream).poll_fill_buf(context)) {
            Ok([_, ..]) => Poll::Pending,
            // `UnexpectedEof` is a FIN without TLS's close_notify, which counts as a half-close.
            Err(cause) if cause.kind() != ErrorKind::UnexpectedEof => Poll::Ready(Err(cause)),
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Whether the client may still be there.
    fn probe(&mut self, context: &mut Context<'_>) -> bool {
        if self.expects_response && self.is_flushed && !self.has_sent_first_byte {
            let written = Pin::new(&mut self.stream).poll_write(context, FIRST_BYTE);
            self.has_sent_first_byte = matches!(written, Poll::Ready(Ok(1)));
        }
        let socket = match self.stream.get_ref() {
            Either::Left(tls) => tls.get_ref().0,
            Either::Right(socket) => socket,
        };
        let fd = match TimeoutWriter::get_ref(socket) {
            Either::Left(tcp) => tcp.as_fd(),
            Either::Right(unix) => unix.as_fd(),
        };
        // poll(2) reports POLLHUP and POLLERR even with no events requested.
        poll(&mut [PollFd::new(&fd, PollFlags::empty())], Some(&Timespec::default())) != Ok(1)
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let stream = &mut lock(&self.0).stream;
        let has_lookahead = !stream.buffer().is_empty();
        ready!(Pin::new(&mut *stream).poll_read(context, buffer))?;
        // Read once more, or an upload would arrive in chunks of `LOOKAHEAD` bytes.
        if has_lookahead && buffer.remaining() > 0 {
            let _ = Pin::new(stream).poll_read(context, buffer)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = lock(&self.0);
        (state.has_written, state.is_flushed) = (true, false);
        if pieces.iter().any(|piece| !piece.is_empty()) && std::mem::take(&mut state.has_sent_first_byte) {
            return Poll::Ready(Ok(FIRST_BYTE.len()));
        }
        Pin::new(&mut state.stream).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        lock(&self.0).stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = lock(&self.0);
        state.is_flushed = true;
        Pin::new(&mut state.stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut lock(&self.0).stream).poll_shutdown(context)
    }
}
