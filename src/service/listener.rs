//! The TCP or Unix socket that clients connect to.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::sockopt;
use stockade::Result;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

use super::config_error;

const LISTEN_BACKLOG: u32 = 4096;

pub(super) type ClientStream = Either<TcpStream, UnixStream>;

pub(super) enum Listener {
    Tcp(TcpListener, SocketAddr),
    Unix(UnixListener, PathBuf),
}

/// Whether the address is well formed. It may be in use, by the service that this config is for.
pub(super) async fn check(address: &str, setting: &str) -> Result<()> {
    let checked = match address.strip_prefix("unix:") {
        Some(path) => {
            std::path::absolute(path).and_then(|path| fs::metadata(path.parent().unwrap_or(&path))).map(drop)
        }
        None => tokio::net::lookup_host(address).await.map(drop),
    };
    checked.map_err(|cause| cannot_listen(address, setting, &cause))
}

/// TCP keepalive detects the other end's having vanished without closing.
pub(super) fn set_tcp_options(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(30))?;
    Ok(sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(5))?)
}

fn cannot_listen(address: &str, setting: &str, cause: &io::Error) -> stockade::Error {
    let fix = match setting {
        "--listen" => "Give a free address as HOST:PORT or unix:PATH, such as --listen 127.0.0.1:7879".into(),
        key => format!("Give {key} a free address as HOST:PORT"),
    };
    config_error(format!("cannot listen on {address:?}: {cause}. {fix}"))
}

impl Listener {
    pub async fn bind(address: &str, setting: &str) -> Result<Self> {
        let bound = match address.strip_prefix("unix:") {
            Some(path) => Self::unix(path.as_ref()).await,
            None => Self::tcp(address).await,
        };
        bound.map_err(|cause| cannot_listen(address, setting, &cause))
    }

    async fn tcp(address: &str) -> io::Result<Self> {
        let found: Vec<_> = tokio::net::lookup_host(address).await?.collect();
        // Prefer IPv4, which every client tries for "localhost".
        let address = *found.iter().min_by_key(|address| address.is_ipv6()).ok_or(ErrorKind::NotFound)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit these.
        set_tcp_options(&socket)?;
        socket.bind(address)?;
        let address = socket.local_addr()?;
        Ok(Self::Tcp(socket.listen(LISTEN_BACKLOG)?, address))
    }

    async fn unix(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let is_socket = fs::symlink_metadata(&path).is_ok_and(|found| found.file_type().is_socket());
        if is_socket
            && UnixStream::connect(&path)
                .await
                .is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused)
        {
            fs::remove_file(&path)?;
        }
        let listener = UnixListener::bind(&path)?;
        // As on loopback, any user may connect, and needs a key. The permissions of the socket's folder can
        // restrict that. The chmod goes through a descriptor, so that root cannot be led through a symlink
        // swapped in for the socket.
        let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::CLOEXEC;
        let made = fs::File::from(rustix::fs::open(&path, flags, rustix::fs::Mode::empty())?);
        if made.metadata()?.file_type().is_socket() {
            let link = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&made));
            fs::set_permissions(link, Permissions::from_mode(0o666))?;
        }
        Ok(Self::Unix(listener, path))
    }

    pub fn address(&self, has_tls: bool) -> String {
        match self {
            Self::Tcp(_, address) => format!("{}://{address}", if has_tls { "https" } else { "http" }),
            Self::Unix(_, path) => format!("unix:{}", path.display()),
        }
    }

    pub fn host_and_port(&self) -> String {
        match self {
            Self::Tcp(_, address) => address.to_string(),
            Self::Unix(..) => String::new(),
        }
    }

    pub fn is_public(&self) -> bool {
        matches!(self, Self::Tcp(_, address) if !address.ip().is_loopback())
    }

    pub async fn accept(&self) -> io::Result<ClientStream> {
        Ok(match self {
            Self::Tcp(listener, _) => Either::Left(listener.accept().await?.0),
            Self::Unix(listener, _) => Either::Right(listener.accept().await?.0),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            // Without root this may not be allowed, and then the next start does it.
            let _ = fs::remove_file(path);
        }
    }
}
