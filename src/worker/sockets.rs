//! Makes the sockets through which the host reaches a guest's server.
//!
//! A socket stays in the network namespace that it was made in, whoever holds it. So the supervisor can connect
//! one to the sandbox's loopback, and the sandbox needs no interface.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::fs::stream::TransferError;
use crate::wire::Channel;

pub(super) fn send(supervisor: UnixStream) -> Result<(), TransferError> {
    let socket = |family| socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let (v4, v6) = (socket(AddressFamily::INET).map_err(std::io::Error::from)?, socket(AddressFamily::INET6));
    let sockets = Vec::from_iter([&v4].into_iter().chain(&v6).map(AsFd::as_fd));
    Ok(Channel::from(OwnedFd::from(supervisor)).send(&(), &sockets)?)
}
