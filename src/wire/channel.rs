//! A socket that carries whole messages and the descriptors that go with them.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrAny, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most bytes in one packet. A longer message travels in a memory file.
const MAX_PACKET: usize = 16 << 10;
const MAX_MESSAGE: usize = 8 << 20;
const MAX_FDS: usize = 8;

#[derive(Serialize, Deserialize)]
enum Packet<T> {
    Inline(T),
    /// The message is this many bytes of the last descriptor.
    InMemfd(usize),
}

pub(crate) struct Received<T> {
    pub message: T,
    pub fds: Vec<OwnedFd>,
}

#[derive(Debug)]
pub(crate) struct Channel(OwnedFd);

/// A channel whose end is the order to kill what it stands for.
#[derive(Debug)]
pub(crate) struct KillOnDrop(pub Channel);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (a, b) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(a), Self(b)))
    }

    /// For a socket from a less trusted process, which must not make its reader write to a stranger.
    pub fn from_untrusted(fd: OwnedFd) -> Option<Self> {
        let has_no_name = |peer: SocketAddrAny| {
            peer.address_family() == AddressFamily::UNIX
                && peer.addr_len() as usize == size_of::<AddressFamily>()
        };
        let is_pair = rustix::net::getpeername(&fd).ok().flatten().is_some_and(has_no_name);
        is_pair.then_some(Self(fd))
    }

    /// Never blocks: a peer that does not read must not stall the sender.
    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let bytes = postcard::to_stdvec(&Packet::Inline(message)).map_err(io::Error::other)?;
        if bytes.len() <= MAX_PACKET {
            return self.send_packet(&bytes, fds);
        }
        if bytes.len() > MAX_MESSAGE {
            return Err(Errno::MSGSIZE.into());
        }
        let mut file = File::from(memfd_create("stockade-message", MemfdFlags::CLOEXEC)?);
        file.write_all(&bytes)?;
        let header = postcard::to_stdvec(&Packet::<()>::InMemfd(bytes.len())).map_err(io::Error::other)?;
        self.send_packet(&header, &[fds, &[file.as_fd()]].concat())
    }

    /// Takes one packet from a peer that may be hostile, without blocking. `None` is the end.
    pub fn try_receive<T: DeserializeOwned>(&self) -> io::Result<Option<Received<T>>> {
        let Some((bytes, fds)) = self.receive_packet(RecvFlags::DONTWAIT)? else { return Ok(None) };
        Ok(Some(Received { message: decode_inline(&bytes)?, fds }))
    }

    /// Waits for a message of any allowed size. `None` is the end.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<Received<T>>> {
        let Some((bytes, mut fds)) = self.receive_packet(RecvFlags::empty())? else { return Ok(None) };
        let message = match decode(&bytes)? {
            Packet::Inline(message) => message,
            Packet::InMemfd(length) => {
                // Only a file in memory has seals. Reading any other could block.
                let is_in_memory = |file: &OwnedFd| rustix::fs::fcntl_get_seals(file).is_ok();
                let file = fds
                    .pop()
                    .filter(|file| length <= MAX_MESSAGE && is_in_memory(file))
                    .ok_or(Errno::BADMSG)?;
                let mut bytes = vec![0; length];
                File::from(file).read_exact_at(&mut bytes, 0)?;
                decode_inline(&bytes)?
            }
        };
        Ok(Some(Received { message, fds }))
    }

    /// Shows the peer an end of file even if a fork of this process holds a copy of the socket.
    pub fn shutdown_write(&self) {
        // Fails only when the peer is gone already.
        let _ = rustix::net::shutdown(&self.0, Shutdown::Write);
    }

    /// Ends both directions, and drops what was not read. So the peer's later sends fail, and the sockets
    /// that came with its earlier ones close.
    pub fn shutdown_and_drain(&self) {
        // Fails only when the peer is gone already.
        let _ = rustix::net::shutdown(&self.0, Shutdown::Both);
        // A packet whose descriptors do not fit is an error, and has been dropped all the same.
        let next = || self.receive_packet(RecvFlags::DONTWAIT).map_err(|cause| Errno::from_io_error(&cause));
        while let Ok(Some(_)) | Err(Some(Errno::MFILE | Errno::MSGSIZE)) = next() {}
    }

    fn send_packet(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Errno::MSGSIZE.into());
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        retry_on_intr(|| rustix::net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, flags))?;
        Ok(())
    }

    fn receive_packet(&self, flags: RecvFlags) -> io::Result<Option<(Vec<u8>, Vec<OwnedFd>)>> {
        let mut bytes = vec![0; MAX_PACKET];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let packet = loop {
            match rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                // A peer that closes with unread messages resets once, ahead of its own last messages.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                other => break other?,
            }
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if packet.flags.contains(ReturnFlags::TRUNC) {
            return Err(Errno::MSGSIZE.into());
        }
        if packet.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Errno::MFILE.into());
        }
        bytes.truncate(packet.bytes);
        Ok((!bytes.is_empty()).then_some((bytes, fds)))
    }
}

/// Reads exactly one value from `bytes`.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((message, [])) => Ok(message),
        _ => Err(Errno::BADMSG.into()),
    }
}

fn decode_inline<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    match decode(bytes)? {
        Packet::Inline(message) => Ok(message),
        Packet::InMemfd(_) => Err(Errno::MSGSIZE.into()),
    }
}

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl AsRawFd for KillOnDrop {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.0.shutdown_write();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    #[test]
    fn only_one_end_of_a_pair_passes_for_a_channel() {
        let folder = tempfile::tempdir().unwrap();
        let _listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let named = UnixStream::connect(folder.path().join("socket")).unwrap();
        let (end, _other) = Channel::pair().unwrap();
        let fds: [OwnedFd; 3] = [end.into(), named.into(), File::open(folder.path()).unwrap().into()];
        assert_eq!(fds.map(|fd| Channel::from_untrusted(fd).is_some()), [true, false, false]);
    }
}
