//! The socket through which a guest reaches the supervisor's proxy.
//!
//! Init holds it for the sandbox's life, so no guest can take the port. Each command sends the supervisor
//! a copy before its exec, which closes the command's own.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::wire::PROXY;

/// These two bound the memory of connections that wait, which no guest is charged for.
const BACKLOG: i32 = 128;
const BUFFER: usize = 128 << 10;

/// Listens in the caller's network namespace.
pub(super) fn listen() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, BUFFER)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, BUFFER)?;
    rustix::net::bind(&socket, &PROXY)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}
