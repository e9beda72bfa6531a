//! Lists the TCP or UDP sockets of the caller's network with their memory, as sock_diag(7) describes.

use std::io;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST_DUMP: u16 = 0x301;
const INET_DIAG_SKMEMINFO: u8 = 7;
/// Every TCP state but SYN_RECV and TIME_WAIT, in which the kernel has no whole socket.
const STATES: u32 = 0xfff & !(1 << 3 | 1 << 6);
/// The sizes of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`.
const HEADER_SIZE: usize = 16;
const REQUEST_SIZE: usize = 56;
const MESSAGE_SIZE: usize = 72;

#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Tcp = 6,
    Udp = 17,
}

pub(super) struct SocketInfo {
    /// It has none before it is accepted, or after it is closed.
    pub has_file: bool,
    pub unread: u64,
    pub receive_memory: u64,
    pub send_memory: u64,
}

pub(super) fn dump(protocol: Protocol, mut each: impl FnMut(SocketInfo)) -> io::Result<()> {
    let (kind, flags) = (SocketType::RAW, SocketFlags::CLOEXEC);
    let kernel = rustix::net::socket_with(AddressFamily::NETLINK, kind, flags, Some(netlink::SOCK_DIAG))?;
    let mut buffer = vec![0; 32 << 10];
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        rustix::net::send(&kernel, &request(family, protocol)?, SendFlags::empty())?;
        'replies: loop {
            let (length, _) = rustix::net::recv(&kernel, &mut buffer[..], RecvFlags::DONTWAIT)?;
            let mut rest = &buffer[..length];
            while let Some((message, after)) =
                u32_at(rest, 0).and_then(|length| split(rest, length, HEADER_SIZE))
            {
                // Any other type is the end of the list, or an error.
                if message[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
                    break 'replies;
                }
                parse(&message[HEADER_SIZE..]).into_iter().for_each(&mut each);
                rest = after;
            }
        }
    }
    Ok(())
}

fn request(family: AddressFamily, protocol: Protocol) -> io::Result<Vec<u8>> {
    let length = u32::try_from(HEADER_SIZE + REQUEST_SIZE).map_err(io::Error::other)?;
    let family = u8::try_from(family.as_raw()).map_err(io::Error::other)?;
    let mut bytes = [
        &length.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST_DUMP.to_ne_bytes(),
        &[0; 8],
        &[family, protocol as u8, 1 << (INET_DIAG_SKMEMINFO - 1), 0],
        &STATES.to_ne_bytes(),
    ]
    .concat();
    bytes.resize(HEADER_SIZE + REQUEST_SIZE, 0);
    Ok(bytes)
}

fn parse(message: &[u8]) -> Option<SocketInfo> {
    let mut attributes = message.get(MESSAGE_SIZE..)?;
    loop {
        let length = u16::from_ne_bytes(*attributes.first_chunk()?);
        let (attribute, rest) = split(attributes, length.into(), 4)?;
        if attribute[2..4] == u16::from(INET_DIAG_SKMEMINFO).to_ne_bytes() {
            return Some(SocketInfo {
                has_file: u32_at(message, 68)? != 0,
                unread: u32_at(message, 56)?.into(),
                receive_memory: u32_at(attribute, 4)?.into(),
                send_memory: u32_at(attribute, 12)?.into(),
            });
        }
        attributes = rest;
    }
}

/// A record of `length` bytes, which has at least its `header`, and what follows its padding.
fn split(bytes: &[u8], length: u32, header: usize) -> Option<(&[u8], &[u8])> {
    let length = usize::try_from(length).ok().filter(|length| *length >= header)?;
    Some((bytes.get(..length)?, bytes.get(length.next_multiple_of(4)..).unwrap_or_default()))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}
