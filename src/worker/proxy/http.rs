//! Reads the heads of HTTP/1 messages, and writes them anew. Pure.
//!
//! The host and the body's length that a server reads are never the guest's own bytes, so a server
//! cannot understand them differently.

use std::collections::BTreeSet;

use httparse::{EMPTY_HEADER, Header, Status};

use super::stream::Parsed;
use super::{ProxyError, rules};
use crate::output::RefusalReason;
use crate::policy::network::{RequestRule, Target};

pub(crate) const PORT: u16 = 80;
const MAX_HEADERS: usize = 128;
/// These are about one connection, and go no further.
pub(super) const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];
const REWRITTEN: [&str; 3] = ["host", "content-length", "transfer-encoding"];

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    Tunnel(Target),
    Plain(Request),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub target: Target,
    pub body: Body,
    method: String,
    path: String,
    version: u8,
    headers: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Body {
    None,
    Length(u64),
    Chunked,
}

pub(crate) struct Response {
    pub status: u16,
    /// What the guest gets.
    pub head: Vec<u8>,
}

/// The first request on a connection to the proxy, or in a tunnel to `inside`.
pub(crate) fn opening(bytes: &[u8], inside: Option<&Target>) -> Parsed<Opening> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let Status::Complete(length) = head.parse(bytes).map_err(ProxyError::bad)? else { return Ok(None) };
    let (method, url) = (head.method.unwrap_or_default(), head.path.unwrap_or_default());
    let (target, path) = match inside {
        // Whoever answers it repeats the request, with the credentials for the host's proxy.
        _ if method.eq_ignore_ascii_case("TRACE") => return Err(ProxyError::bad("TRACE is not carried")),
        None if method == "CONNECT" => return Ok(Some((Opening::Tunnel(target(url, None)?), length))),
        _ if method.eq_ignore_ascii_case("CONNECT") => {
            return Err(ProxyError::bad("CONNECT is out of place"));
        }
        None => split(url)?,
        Some(target) if url.starts_with('/') => (target.clone(), url.into()),
        Some(_) => return Err(ProxyError::bad("in a tunnel, a request's path starts with /")),
    };
    values(head.headers, "host").iter().try_for_each(|host| check_host(host, &target))?;
    let request = Request {
        target,
        body: body(head.headers)?,
        method: method.into(),
        path,
        version: head.version.unwrap_or(1),
        headers: lines(head.headers, &REWRITTEN),
    };
    Ok(Some((Opening::Plain(request), length)))
}

/// Refuses a `Host` that is not the connection's.
pub(super) fn check_host(host: &str, own: &Target) -> Result<(), ProxyError> {
    let named = target(host, Some(own.port))?;
    if named == *own { Ok(()) } else { Err(ProxyError::refused(named, RefusalReason::OtherHost)) }
}

fn target(text: &str, usual_port: Option<u16>) -> Result<Target, ProxyError> {
    // What stands before an @ may be a password.
    let shown = text.rfind('@').map_or(text, |at| &text[at..]);
    Target::parse(text, usual_port).map_err(|_| ProxyError::refused(shown, RefusalReason::NotAHost))
}

fn split(url: &str) -> Result<(Target, String), ProxyError> {
    let (_, rest) =
        url.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("http")).ok_or_else(|| {
            ProxyError::bad("this is a proxy, which takes an http:// URL, or CONNECT for all else")
        })?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let slash = if path.starts_with('/') { "" } else { "/" };
    Ok((target(authority, Some(PORT))?, format!("{slash}{path}")))
}

fn body(headers: &[Header<'_>]) -> Result<Body, ProxyError> {
    let is_plain = |length: &str| !length.starts_with('+');
    match (&values(headers, "content-length")[..], &values(headers, "transfer-encoding")[..]) {
        ([], []) => Ok(Body::None),
        ([length], []) if is_plain(length) => length.parse().map(Body::Length).map_err(ProxyError::bad),
        ([], [coding]) if coding.eq_ignore_ascii_case("chunked") => Ok(Body::Chunked),
        _ => Err(ProxyError::bad("give one Content-Length, or else Transfer-Encoding: chunked")),
    }
}

fn values(headers: &[Header<'_>], name: &str) -> Vec<String> {
    let named = headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
    named.map(|header| String::from_utf8_lossy(header.value).into()).collect()
}

/// The end-to-end headers: RFC 9110, section 7.6.1.
fn lines(headers: &[Header<'_>], without: &[&str]) -> Vec<u8> {
    let options = values(headers, "connection").join(",").to_ascii_lowercase();
    // A response's body is passed on as it is, so the headers that frame it stay whoever names them.
    let named = options.split(',').map(str::trim).filter(|name| !REWRITTEN.contains(name));
    let dropped = BTreeSet::from_iter(named.chain(HOP_BY_HOP).chain(without.iter().copied()));
    let is_kept = |header: &&Header<'_>| !dropped.contains(header.name.to_ascii_lowercase().as_str());
    let line = |header: &Header<'_>| [header.name.as_bytes(), b": ", header.value, b"\r\n"].concat();
    headers.iter().filter(is_kept).flat_map(line).collect()
}

impl Request {
    /// The request as its host's rules allow it.
    pub fn checked(self, rules: &[RequestRule]) -> Result<Self, ProxyError> {
        let lines = String::from_utf8_lossy(&self.headers);
        let names = lines.lines().filter_map(|line| Some(line.split_once(':')?.0));
        let path = rules::check(rules, &self.target, (&self.method, &self.path), names)?;
        Ok(Self { path, ..self })
    }

    /// The head for the server, or with `for_proxy` as further header lines, for the host's proxy.
    pub fn head(&self, for_proxy: Option<&str>) -> Vec<u8> {
        let Self { target, body, method, path, version, headers } = self;
        let host = if target.port == PORT { target.host.to_string() } else { target.to_string() };
        let origin = for_proxy.map(|_| format!("http://{host}")).unwrap_or_default();
        let framing = match body {
            Body::None => String::new(),
            Body::Length(length) => format!("Content-Length: {length}\r\n"),
            Body::Chunked => "Transfer-Encoding: chunked\r\n".into(),
        };
        // HTTP/1.0 has no chunks, and a server would take them for the next request.
        let version = if *body == Body::Chunked { 1 } else { *version };
        let start = format!(
            "{method} {origin}{path} HTTP/1.{version}\r\nHost: {host}\r\nConnection: close\r\n{framing}{}",
            for_proxy.unwrap_or_default()
        );
        [start.as_bytes(), headers, b"\r\n"].concat()
    }
}

/// The line that starts a chunk of a body.
pub(crate) fn chunk_size(bytes: &[u8]) -> Parsed<u64> {
    match httparse::parse_chunk_size(bytes).map_err(ProxyError::bad)? {
        Status::Complete((length, size)) => Ok(Some((size, length))),
        Status::Partial => Ok(None),
    }
}

pub(super) fn chunk_end(bytes: &[u8]) -> Parsed<()> {
    match bytes {
        [] | [b'\r'] => Ok(None),
        [b'\r', b'\n', ..] => Ok(Some(((), 2))),
        _ => Err(ProxyError::bad("a chunk is longer than it says")),
    }
}

pub(crate) fn response(bytes: &[u8]) -> Parsed<Response> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    let parsed = head
        .parse(bytes)
        .map_err(|why| ProxyError::gateway(format_args!("cannot read the answer: {why}")))?;
    let Status::Complete(length) = parsed else { return Ok(None) };
    let status = head.code.unwrap_or_default();
    let close = if status < 200 { "" } else { "Connection: close\r\n" };
    let start = format!("HTTP/1.1 {status:03} {}\r\n{close}", head.reason.unwrap_or_default());
    let head = [start.as_bytes(), &lines(head.headers, &[]), b"\r\n"].concat();
    Ok(Some((Response { status, head }, length)))
}
