//! Reaching a guest's TCP server from the host.
//!
//! A worker makes a socket in the sandbox's network namespace, and the supervisor connects it to the loopback there.
//! So the guest gains no interface, and can open no connection of its own to the host.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinHandle, JoinSet};

use crate::error::Context;
use crate::wire::PROXY;
use crate::{Error, ErrorCode, Result, Sandbox};

const MAX_FORWARDS: usize = 32;
/// Through all forwards of one sandbox. Further ones wait to be served.
const MAX_CONNECTIONS: usize = 128;
/// A server whose backlog is full neither accepts nor refuses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// With no byte, once one direction has ended. Otherwise a server that hangs would come to hold every slot.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(300);
const BUFFER: usize = 256 << 10;

/// A port on the host's loopback that leads to one in a sandbox. Dropping it closes the port and its connections.
///
/// It lives on the runtime of the call that made it, and closes when the sandbox stops.
#[derive(Debug)]
pub struct Forward {
    address: SocketAddr,
    task: JoinHandle<()>,
    _slot: OwnedSemaphorePermit,
}

#[derive(Debug)]
pub(super) struct PortSlots {
    forwards: Arc<Semaphore>,
    connections: Arc<Semaphore>,
}

impl Default for PortSlots {
    fn default() -> Self {
        Self {
            forwards: Semaphore::new(MAX_FORWARDS).into(),
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
        }
    }
}

impl Sandbox {
    /// Connects to a server that listens in the sandbox, on 127.0.0.1 or else on ::1. The stream is non-blocking.
    ///
    /// # Errors
    /// [`NotFound`](ErrorCode::NotFound) if nothing there accepts the connection within 10 seconds.
    pub async fn connect(&self, port: u16) -> Result<std::net::TcpStream> {
        self.connect_inside(port).await?.into_std().doing("connect to the sandbox")
    }

    /// Opens a free port on the host's 127.0.0.1 that leads to `port` in the sandbox. Every user of the host can
    /// reach it. The server need not be listening yet: until it is, connections are closed at once.
    ///
    /// A sandbox has at most 32 forwards, which serve 128 connections at once between them.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> stockade::Result<()> {
    /// # use stockade::{Command, Policy, Stockade};
    /// let sandbox = Stockade::new().await?.sandbox(&Policy::default()).await?;
    /// sandbox.start(Command::shell("python3 -m http.server 8000")).await?;
    /// let forward = sandbox.forward(8000).await?;
    /// println!("http://{}/", forward.address());
    /// # Ok(())
    /// # }
    /// ```
    pub async fn forward(&self, port: u16) -> Result<Forward> {
        self.forward_from(0, port).await
    }

    /// As [`forward`](Self::forward), from this port of the host. With 0, any free one is taken.
    pub async fn forward_from(&self, host_port: u16, port: u16) -> Result<Forward> {
        self.check_port(port)?;
        if self.is_stopped() {
            return Err(self.failure());
        }
        let slot = self.port_slots().forwards.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                ErrorCode::OverQuota,
                format!("the sandbox already has {MAX_FORWARDS} forwarded ports"),
            )
            .with_hint("Close one")
        })?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host_port)).await.map_err(|cause| {
            Error::request(format!("cannot listen on port {host_port} of the host: {cause}"))
                .with_hint("Choose another, or let one be chosen")
        })?;
        let (address, sandbox) = (listener.local_addr().doing("listen on the host")?, self.unowned());
        let task = tokio::spawn(async move {
            tokio::select! {
                () = sandbox.stopped() => {}
                () = serve(&sandbox, listener, port) => {}
            }
        });
        Ok(Forward { address, task, _slot: slot })
    }

    fn check_port(&self, port: u16) -> Result<()> {
        match port {
            0 => Err(Error::request("a port is a number from 1 to 65535").with_field("port")),
            // Or whoever reaches the port could use the sandbox's allowlist.
            _ if port == PROXY.port() && self.plan().has_proxy => {
                Err(Error::request(format!("{port} is the sandbox's own proxy")).with_field("port"))
            }
            _ => Ok(()),
        }
    }

    async fn connect_inside(&self, port: u16) -> Result<TcpStream> {
        self.check_port(port)?;
        let sockets = self.new_sockets().await?;
        let mut why = "nothing listens on";
        for (socket, address) in
            sockets.into_iter().zip([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
        {
            let socket = checked(socket, address).doing("take a socket from the sandbox")?;
            match tokio::time::timeout(CONNECT_TIMEOUT, socket.connect((address, port).into())).await {
                // With no server, the kernel can pick `port` as the source too, and connect the socket to itself.
                Ok(Ok(stream)) if stream.local_addr().is_ok_and(|own| own.port() != port) => {
                    return stream.set_nodelay(true).map(|()| stream).doing("connect to the sandbox");
                }
                Ok(_) => {}
                Err(_) => why = "no connection is accepted on",
            }
        }
        Err(Error::new(ErrorCode::NotFound, format!("{why} port {port} in the sandbox")).with_hint(
            "Start the server as a background process, on 127.0.0.1 or 0.0.0.0, and let it get ready",
        ))
    }
}

/// A worker's descriptor is untrusted. One for TCP can belong only to the sandbox's own network namespace.
fn checked(socket: OwnedFd, address: IpAddr) -> io::Result<TcpSocket> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    if (sockopt::socket_domain(&socket)?, sockopt::socket_type(&socket)?) != (family, SocketType::STREAM) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    // Its buffers count as the sandbox's memory, and would grow to several MiB behind a server that does not read.
    sockopt::set_socket_send_buffer_size(&socket, BUFFER / 2)?;
    // With a linger time, closing it would block the thread.
    sockopt::set_socket_linger(&socket, None)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}

async fn serve(sandbox: &Sandbox, listener: TcpListener, port: u16) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // A lack of descriptors or memory, which may pass.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let Ok(slot) = sandbox.port_slots().connections.clone().acquire_owned().await else { return };
        while connections.try_join_next().is_some() {}
        let sandbox = sandbox.clone();
        connections.spawn(async move {
            // The client sees a failure as the end of its connection.
            let _ = relay(&sandbox, client, port).await;
            drop(slot);
        });
    }
}

async fn relay(sandbox: &Sandbox, mut client: TcpStream, port: u16) -> io::Result<()> {
    let mut server = sandbox.connect_inside(port).await.map_err(io::Error::other)?;
    client.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let has_ended = Notify::new();
    tokio::try_join!(copy(from_client, to_server, &has_ended), copy(from_server, to_client, &has_ended))
        .map(drop)
}

/// One direction of a connection. Each tells the other of its end through `has_ended`.
async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, has_ended: &Notify) -> io::Result<()> {
    let (mut buffer, mut timeout) = (Vec::with_capacity(BUFFER), Duration::MAX);
    loop {
        buffer.clear();
        tokio::select! {
        read = tokio::time::timeout(timeout, from.read_buf(&mut buffer)) => if read?? == 0 { break },
        () = has_ended.notified() => timeout = HALF_CLOSED_TIMEOUT,
        }
        tokio::time::timeout(timeout, to.write_all(&buffer)).await??;
    }
    has_ended.notify_one();
    to.shutdown().await
}

impl Forward {
    /// Where it listens on the host.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Forward {
    fn drop(&mut self) {
        self.task.abort();
    }
}
