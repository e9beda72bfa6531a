//! Reaching a guest's TCP server from the host.
//!
//! A worker makes a socket in the sandbox's network namespace, and the supervisor connects it to the loopback there.
//! So the guest gains no interface, and can open no connection of its own to the host.

mod relay;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType, sockopt};

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::egress::ServerThread;
use crate::error::Context;
use crate::wire::{LOOPBACK_CONGESTION_CONTROL, PROXY};
use crate::{Error, ErrorCode, Result, Sandbox};

const MAX_FORWARDS: usize = 32;
/// Through all forwards of one sandbox. Further ones wait to be served.
const MAX_CONNECTIONS: usize = 128;
/// A server whose backlog is full neither accepts nor refuses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SEND_BUFFER: usize = 128 << 10;

/// A port on the host's loopback that leads to one in a sandbox. Dropping it closes the port and its connections.
///
/// It has a thread of its own, and also closes when the sandbox stops.
#[derive(Debug)]
pub struct Forward {
    address: SocketAddr,
    _thread: ServerThread,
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
        // Its connections inherit this.
        sockopt::set_tcp_congestion(&listener, LOOPBACK_CONGESTION_CONTROL).doing("listen on the host")?;
        let address = listener.local_addr().doing("listen on the host")?;
        let thread =
            relay::start(self.unowned(), listener.into_std().doing("listen on the host")?, port).await?;
        Ok(Forward { address, _thread: thread, _slot: slot })
    }

    fn check_port(&self, port: u16) -> Result<()> {
        match port {
            0 => Err(Error::request("a port is a number from 1 to 65535").with_field("port")),
            // Or whoever reaches the port could use the sandbox's allowlist.
            _ if port == PROXY.port() && self.plan().has_proxy() => {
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
    sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER)?;
    // With a linger time, closing it would block the thread.
    sockopt::set_socket_linger(&socket, None)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(TcpSocket::from_std_stream(socket.into()))
}

impl Forward {
    /// Where it listens on the host.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
