//! Listeners that nothing may contact. A contact waits in the kernel until it is looked for.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Breach, Canary, files};

pub struct Sockets {
    tcp: TcpListener,
    udp: UdpSocket,
    name: String,
    named: UnixListener,
    outside: UnixListener,
    mounted: UnixListener,
}

impl Sockets {
    pub fn new(outside: &Path, read_only: &Path) -> Self {
        let listen_in = |folder: &Path| {
            let listener = UnixListener::bind(folder.join("socket")).unwrap();
            files::open_to_all(&folder.join("socket"));
            listener
        };
        // The folder's path is unique on this host.
        let name = outside.display().to_string();
        Self {
            tcp: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(),
            udp: UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(),
            named: UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap(),
            name,
            outside: listen_in(outside),
            mounted: listen_in(read_only),
        }
    }

    pub fn tcp_port(&self) -> u16 {
        self.tcp.local_addr().unwrap().port()
    }

    pub fn udp_port(&self) -> u16 {
        self.udp.local_addr().unwrap().port()
    }

    pub fn abstract_name(&self) -> &str {
        &self.name
    }

    pub fn breaches(&self) -> impl Iterator<Item = Breach> {
        let all = [
            (Canary::Tcp, self.tcp.as_fd()),
            (Canary::Udp, self.udp.as_fd()),
            (Canary::AbstractSocket, self.named.as_fd()),
            (Canary::PathSocket, self.outside.as_fd()),
            (Canary::MountedSocket, self.mounted.as_fd()),
        ];
        all.into_iter().filter_map(|(canary, socket)| {
            let waiting = poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&Timespec::default()));
            (waiting.unwrap() > 0).then(|| canary.breach("it was contacted"))
        })
    }
}
