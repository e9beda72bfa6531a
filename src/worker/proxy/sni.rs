//! Finds the server name in the first bytes of a tunnel. Pure.

use super::ProxyError;
use super::stream::Parsed;
use crate::output::RefusalReason;
use crate::policy::network::{Host, Target};

const TLS_PORT: u16 = 443;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: [u8; 2] = [0, 0];
/// Encrypted Client Hello, and the draft before it. Each can carry a second name that only the server reads.
const HIDDEN_NAME: [[u8; 2]; 2] = [[0xfe, 0x0d], [0xff, 0xce]];
/// A fatal `access_denied`.
pub(crate) const ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

/// What a tunnel may go on to carry.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum TunnelProtocol {
    /// For the tunnel's own host.
    Tls,
    /// Anything else, on a port other than 443.
    Other,
}

/// Takes none of the bytes, which all go to the server.
pub(crate) fn inspect(bytes: &[u8], target: &Target) -> Parsed<TunnelProtocol> {
    let unnamed = || ProxyError::refused(target, RefusalReason::Unnamed);
    match bytes.first() {
        None => return Ok(None),
        // Any kind of record, because some servers skip an alert to find a hello behind it.
        Some(20..=24) => {}
        Some(_) if target.port == TLS_PORT => return Err(unnamed()),
        Some(_) => return Ok(Some((TunnelProtocol::Other, 0))),
    }
    let Some(hello) = first_message(bytes).map_err(|()| unnamed())? else { return Ok(None) };
    match server_name(&hello).ok_or_else(unnamed)?.map(String::from_utf8_lossy) {
        // A client sends no name to an address.
        None if matches!(target.host, Host::Address(_)) => {}
        None => return Err(unnamed()),
        Some(name) if Host::parse(&name).is_ok_and(|host| host == target.host) => {}
        Some(name) => {
            return Err(ProxyError::refused(
                format_args!("{name}:{}", target.port),
                RefusalReason::OtherHost,
            ));
        }
    }
    Ok(Some((TunnelProtocol::Tls, 0)))
}

/// The body of the hello, once all of the records that it is spread over are here.
fn first_message(bytes: &[u8]) -> Result<Option<Vec<u8>>, ()> {
    let (mut records, mut message) = (Reader(bytes), Vec::new());
    loop {
        let Some(header) = records.take(3) else { return Ok(None) };
        if !header.starts_with(&[HANDSHAKE, 3]) {
            return Err(());
        }
        let Some(record) = records.vector(2) else { return Ok(None) };
        message.extend(record.0);
        let mut whole = Reader(&message);
        if record.0.is_empty() || whole.take(1) != Some(&[CLIENT_HELLO]) {
            return Err(());
        }
        if let Some(body) = whole.vector(3) {
            return if whole.0.is_empty() { Ok(Some(body.0.into())) } else { Err(()) };
        }
    }
}

/// `None` for a hello that is malformed, hides a name or has two.
fn server_name(hello: &[u8]) -> Option<Option<&[u8]>> {
    let mut hello = Reader(hello);
    // The version and the random bytes, then the session, the ciphers and the compression methods.
    hello.take(34)?;
    [1, 2, 1].into_iter().try_for_each(|width| hello.vector(width).map(drop))?;
    if hello.0.is_empty() {
        return Some(None);
    }
    let (mut extensions, mut name) = (hello.last_vector(2)?, None);
    while !extensions.0.is_empty() {
        let (kind, data) = (extensions.take(2)?, extensions.vector(2)?);
        if HIDDEN_NAME.iter().any(|hidden| hidden == kind) {
            return None;
        }
        if kind == SERVER_NAME {
            let mut names = data.last_vector(2)?;
            if names.take(1)? != [0] || name.replace(names.last_vector(2)?.0).is_some() {
                return None;
            }
        }
    }
    Some(name)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// Bytes that follow their own length, which is `width` bytes long.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let length = self.take(width)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        self.take(length).map(Self)
    }

    fn last_vector(mut self, width: usize) -> Option<Self> {
        self.vector(width).filter(|_| self.0.is_empty())
    }
}
