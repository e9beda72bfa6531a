//! The thread that takes one sandbox's connections, and hands each to the proxy.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

use super::broker::Broker;
use super::{Pending, ServerThread};
use crate::wire::Channel;
use crate::worker::proxy::ProxyError;
use crate::worker::proxy::protocol::ProxyJob;

/// Connections that are taken at full speed. After these, a flood gets one each millisecond.
const UNTHROTTLED_CONNECTIONS: u64 = 256;
/// More than the listening socket's backlog.
const MAX_WAITING: usize = 256;
/// A guest can kill its proxy, and starting the next is the launcher's work.
const RESTART_INTERVAL: Duration = Duration::from_millis(100);

/// Starts a proxy with this job and this socket for connections. The proxy ends with the calling runtime.
pub(crate) type StartProxy =
    Box<dyn Fn(Arc<ProxyJob>, Channel) -> Pending<'static, crate::Result<()>> + Send>;

pub(super) fn start(listener: OwnedFd, broker: Arc<Broker>, proxy: ProxyHandle) -> io::Result<ServerThread> {
    let (started, has_started) = std::sync::mpsc::channel();
    let thread = ServerThread::spawn("stockade-broker", move |stopped| {
        let _ = run(listener, broker, proxy, stopped, || drop(started.send(Ok(()))))
            .map_err(|cause| started.send(Err(cause)));
    })?;
    has_started.recv().map_err(io::Error::other)?.map(|()| thread)
}

fn run(
    listener: OwnedFd,
    broker: Arc<Broker>,
    proxy: ProxyHandle,
    stopped: oneshot::Receiver<()>,
    ready: impl FnOnce(),
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = std::net::TcpListener::from(listener);
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        ready();
        tokio::select! {
            _ = stopped => {}
            () = accept(&listener, broker, proxy) => {}
        }
        listener.into_std()
    });
    // This ends the proxy and its connections, and does not wait for a lookup.
    runtime.shutdown_background();
    // What a command left waiting is not the next one's.
    listener?.incoming().take(MAX_WAITING).map_while(Result::ok).for_each(drop);
    Ok(())
}

async fn accept(listener: &TcpListener, broker: Arc<Broker>, mut proxy: ProxyHandle) {
    let slots = Arc::new(Semaphore::new(proxy.job.limits.connections));
    for count in 0.. {
        let Ok(slot) = slots.clone().acquire_owned().await else { return };
        let accepted = listener.accept().await;
        // An error is a lack of descriptors or memory, which may pass.
        let must_pause = count >= UNTHROTTLED_CONNECTIONS || accepted.is_err();
        if let Ok((guest, _)) = accepted {
            match proxy.hand_over(&guest).await {
                Ok(requests) => {
                    let broker = broker.clone();
                    tokio::spawn(async move { drop((broker.serve(requests).await, slot)) });
                }
                Err(cause) => {
                    let error = ProxyError::gateway(format_args!("cannot start the proxy: {cause}"));
                    // The guest may have gone.
                    let _ = guest.writable().await;
                    let _ = guest.try_write(error.response().unwrap_or_default().as_bytes());
                }
            }
        }
        if must_pause {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

/// The sandbox's proxy, which is started at the first connection, and again if it has died.
pub(super) struct ProxyHandle {
    job: Arc<ProxyJob>,
    start: StartProxy,
    connections: Option<Channel>,
    next_start: Instant,
}

impl ProxyHandle {
    pub fn new(job: ProxyJob, start: StartProxy) -> Self {
        Self { job: job.into(), start, connections: None, next_start: Instant::now() }
    }

    /// Returns the socket for the proxy's requests about this connection.
    async fn hand_over(&mut self, guest: &TcpStream) -> io::Result<Channel> {
        let (ours, theirs) = Channel::pair()?;
        let send = |connections: &Channel| connections.send(&(), &[guest.as_fd(), theirs.as_fd()]);
        match self.connections.as_ref().map(send) {
            None => {}
            Some(Err(cause)) if matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => {}
            Some(sent) => return sent.map(|()| ours),
        }
        if self.next_start > Instant::now() {
            tokio::time::sleep_until(self.next_start).await;
        }
        self.next_start = Instant::now() + RESTART_INTERVAL;
        let (connections, proxy_end) = Channel::pair()?;
        (self.start)(self.job.clone(), proxy_end).await.map_err(io::Error::other)?;
        send(self.connections.insert(connections)).map(|()| ours)
    }
}
