//! The thread that takes one sandbox's connections.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};

use super::ServerThread;
use super::connection::{self, Shared};

/// Connections that are taken at full speed. After these, a flood gets one each millisecond.
const UNTHROTTLED_CONNECTIONS: u64 = 256;
/// More than the listening socket's backlog.
const MAX_WAITING: usize = 256;

#[derive(Debug, Clone, Copy)]
pub(super) struct ProxyLimits {
    /// Further ones wait.
    pub connections: usize,
    /// For the head of the first request.
    pub head: Duration,
    /// With no byte in either direction.
    pub idle: Duration,
    /// The same for a request whose guest has stopped sending, while every connection slot is taken.
    pub half_closed: Duration,
}

impl ProxyLimits {
    pub const DEFAULT: Self = Self {
        connections: 64,
        head: Duration::from_secs(30),
        idle: Duration::from_secs(300),
        half_closed: Duration::from_secs(5),
    };
}

pub(super) fn start(listener: OwnedFd, shared: Shared) -> io::Result<ServerThread> {
    let (started, has_started) = std::sync::mpsc::channel();
    let thread = ServerThread::spawn("stockade-proxy", move |stopped| {
        let _ = run(listener, shared, stopped, || drop(started.send(Ok(()))))
            .map_err(|cause| started.send(Err(cause)));
    })?;
    has_started.recv().map_err(io::Error::other)?.map(|()| thread)
}

fn run(
    listener: OwnedFd,
    shared: Shared,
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
            () = accept(&listener, Arc::new(shared)) => {}
        }
        listener.into_std()
    });
    // This drops the connections, and does not wait for a lookup.
    runtime.shutdown_background();
    // What a command left waiting is not the next one's.
    listener?.incoming().take(MAX_WAITING).map_while(Result::ok).for_each(drop);
    Ok(())
}

async fn accept(listener: &TcpListener, shared: Arc<Shared>) {
    let slots = Arc::new(Semaphore::new(shared.limits.connections));
    for count in 0.. {
        let Ok(slot) = slots.clone().acquire_owned().await else { return };
        let accepted = listener.accept().await;
        // An error is a lack of descriptors or memory, which may pass.
        let must_pause = count >= UNTHROTTLED_CONNECTIONS || accepted.is_err();
        if let Ok((stream, _)) = accepted {
            let (shared, slots) = (shared.clone(), slots.clone());
            tokio::spawn(async move {
                connection::serve(stream, &shared, &slots).await;
                drop(slot);
            });
        }
        if must_pause {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
