//! What the IP and netlink sockets of the sandbox's network hold outside the cgroup. A Unix socket is charged in full.
//!
//! That is unread netlink replies, connections that have not been accepted, corked datagrams and error queues. The
//! kernel reports them only for a socket that has an address, and a guest can take that away again. So the rest are
//! estimated, from their number and from the traffic that could have filled them.

use std::fs;
use std::io;
use std::os::unix::net::UnixDatagram;

use rustix::net::sockopt;

use super::sock_diag::{self, Protocol};
use super::zones::KernelMemory;
use super::{HostMemory, table_number};
use crate::wire::MAX_TCP_BUFFER;

/// The largest datagram, with its headers.
const CORK_BYTES: u64 = 68 << 10;
/// The kernel's record of a connection.
const CONNECTION_BYTES: u64 = 3 << 10;
/// The records that one packet can leave behind: itself, and its timestamps in the sender's error queue.
const PACKET_BYTES: u64 = 4 << 10;

pub(super) struct SocketMeter {
    /// The most that an IP socket can hold.
    capacity: u64,
    /// The most that the guest can have corked.
    pub corked: u64,
    /// The traffic, and the least kernel memory, since the guest last had too few unlisted sockets to matter.
    traffic: u64,
    min_kernel: u64,
    /// The same by [`KernelMemory`], which is read only while there are more.
    min_exact: Option<u64>,
}

/// In bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct SocketMemory {
    pub measured: u64,
    /// The most that the unlisted sockets can hold.
    pub estimated: u64,
    pub host_growth: u64,
}

impl SocketMeter {
    pub fn new(default_buffer: u64) -> Self {
        Self {
            capacity: default_buffer.max(MAX_TCP_BUFFER) + CORK_BYTES,
            corked: 0,
            traffic: 0,
            min_kernel: 0,
            min_exact: None,
        }
    }

    /// For a guest that has set SO_RCVBUF. The size was behind a pointer, which the supervisor cannot safely
    /// read, so this assumes the largest. The probe finds that, since the kernel clamps it to
    /// `net.core.rmem_max`.
    pub fn allow_for_largest_buffer(&mut self) -> io::Result<()> {
        let probe = UnixDatagram::unbound()?;
        sockopt::set_socket_recv_buffer_size(&probe, 1 << 30)?;
        self.capacity = self.capacity.max(sockopt::socket_recv_buffer_size(&probe)? as u64 + CORK_BYTES);
        Ok(())
    }

    pub fn reset(&mut self, host: &HostMemory) -> io::Result<()> {
        (self.traffic, self.min_kernel, self.min_exact) = (traffic()?, host.kernel, None);
        Ok(())
    }

    /// Looks no closer once the IP sockets are too few to fill `allowance`.
    pub fn measure(&mut self, allowance: u64, host: &HostMemory) -> io::Result<SocketMemory> {
        let few = allowance / self.capacity;
        let mut unlisted = table_number(&fs::read_to_string("net/sockstat")?, "sockets: used", 0)?;
        if unlisted > 0 {
            let protocols = fs::read_to_string("net/protocols")?;
            let unix = table_number(&protocols, "UNIX ", 1)? + table_number(&protocols, "UNIX-STREAM ", 1)?;
            unlisted = unlisted.saturating_sub(unix);
        }
        // A netlink socket has no fixed capacity, since one message can be as large as its send buffer.
        let (netlinks, mut measured) = if unlisted > 0 { netlink()? } else { (0, 0) };
        unlisted = unlisted.saturating_sub(netlinks);
        if unlisted > few {
            for_each_listed(|bytes| (unlisted, measured) = (unlisted.saturating_sub(1), measured + bytes));
        }
        if unlisted <= few {
            self.reset(host)?;
            return Ok(SocketMemory { measured, ..SocketMemory::default() });
        }
        let sent = traffic()?.saturating_sub(self.traffic) + self.corked.min(unlisted) * CORK_BYTES;
        let estimated = sent.min(unlisted * self.capacity);
        let exact = KernelMemory::read().map(|kernel| kernel.pages + kernel.slab)?;
        // What the guest may have taken since the scan before counts too.
        let first = || exact.saturating_sub(estimated.min(host.kernel.saturating_sub(self.min_kernel)));
        let least = *self.min_exact.insert(self.min_exact.unwrap_or_else(first).min(exact));
        Ok(SocketMemory { measured, estimated, host_growth: exact - least })
    }
}

/// How many netlink sockets the guest has bound, and the bytes of their replies and unfinished requests.
fn netlink() -> io::Result<(u64, u64)> {
    let (mut count, mut bytes) = (0, 0);
    for row in fs::read_to_string("net/netlink")?.lines().skip(1) {
        if let [_, _, port, _, queued, ..] = Vec::from_iter(row.split_whitespace())[..] {
            // Port 0 is the kernel's own end, which keeps the request of a dump until that has been read.
            count += u64::from(port != "0");
            bytes += u64::from(queued.parse::<i32>().map_err(io::Error::other)?.cast_unsigned());
        }
    }
    Ok((count, bytes))
}

/// Gives the uncharged bytes of each IP socket that the kernel lists.
fn for_each_listed(mut add: impl FnMut(u64)) {
    // On a kernel without sock_diag, these stay unlisted.
    let _ = sock_diag::dump(Protocol::Udp, |socket| add(socket.receive_memory + socket.send_memory));
    let _ = sock_diag::dump(Protocol::Tcp, |socket| match socket.has_file {
        // Unread data is charged from the accept on, and takes up to twice its length. The rest is the error queue.
        true => add(socket.receive_memory.saturating_sub(2 * socket.unread)),
        false => add(socket.receive_memory + CONNECTION_BYTES),
    });
}

/// The most memory that all the packets so far could take.
fn traffic() -> io::Result<u64> {
    let devices = fs::read_to_string("net/dev")?;
    Ok(2 * table_number(&devices, "lo:", 0)? + PACKET_BYTES * table_number(&devices, "lo:", 1)?)
}
