//! The proxy that the host itself has to use, from the usual variables.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::policy::network::{Host, ParseError, Target, is_within};
use crate::worker::proxy::protocol::Traffic;
use crate::worker::proxy::{MAX_HEAD, ProxyError, http};
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Upstream {
    plain: Option<UpstreamProxy>,
    tunnel: Option<UpstreamProxy>,
    no_proxy: Vec<NoProxyEntry>,
}

pub(crate) struct UpstreamProxy {
    pub at: Target,
    credentials: String,
}

/// An entry of `no_proxy`.
#[derive(Debug)]
enum NoProxyEntry {
    All,
    Host(Host, Option<u16>),
    Network(std::net::IpAddr, u32),
}

impl Upstream {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let first = |names: &[&'static str]| {
            names
                .iter()
                .find_map(|name| Some((*name, variable(name).filter(|value| !value.trim().is_empty())?)))
        };
        let upstream_proxy = |names| {
            let read = |(name, url): (&str, String)| {
                // The value may hold a password, so no error repeats it.
                UpstreamProxy::parse(url.trim()).map_err(|why| {
                    Error::policy(format!("cannot use the host's {name} for the network allowlist: {why}"))
                })
            };
            first(names).map(read).transpose()
        };
        let (_, no_proxy) = first(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
        Ok(Self {
            plain: upstream_proxy(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"])?,
            tunnel: upstream_proxy(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"])?,
            no_proxy: no_proxy.split([',', ' ']).filter_map(NoProxyEntry::parse).collect(),
        })
    }

    pub fn proxy_for(&self, target: &Target, traffic: Traffic) -> Option<&UpstreamProxy> {
        let upstream_proxy = match traffic {
            Traffic::Plain => &self.plain,
            Traffic::Tunnel => &self.tunnel,
        };
        // To the proxy, loopback would be its own machine.
        let is_direct = target.host.is_loopback() || self.no_proxy.iter().any(|entry| entry.covers(target));
        upstream_proxy.as_ref().filter(|_| !is_direct)
    }
}

impl UpstreamProxy {
    fn parse(url: &str) -> Result<Self, ParseError> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err("only an http:// proxy will do. Name one, or unset the variable");
        }
        let (user, place) = rest.rsplit_once('@').map_or((None, rest), |(user, place)| (Some(user), place));
        let line = |user: &str| {
            let mut pair = Vec::from_iter(percent_encoding::percent_decode_str(user));
            pair.extend((!user.contains(':')).then_some(b':'));
            format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(pair))
        };
        let at = Target::parse(place.trim_end_matches('/'), Some(http::PORT))?;
        Ok(Self { at, credentials: user.map(line).unwrap_or_default() })
    }

    /// Has it carry a tunnel on `stream`, which leads to it.
    pub async fn extend(&self, stream: &mut TcpStream, target: &Target) -> Result<(), ProxyError> {
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", self.credentials);
        let ask = async {
            stream.write_all(request.as_bytes()).await?;
            read_status(stream).await
        };
        match tokio::time::timeout(CONNECT_TIMEOUT, ask).await {
            Ok(Ok(200..300)) => Ok(()),
            Ok(Ok(status)) => {
                Err(ProxyError::gateway(format_args!("the host's own proxy answered {status} for {target}")))
            }
            _ => Err(ProxyError::gateway(format_args!("the host's own proxy gave no answer for {target}"))),
        }
    }

    /// A whole header line, or nothing.
    pub fn credentials(&self) -> &str {
        &self.credentials
    }
}

/// Reads a byte at a time, because what follows the head is the server's, and must stay in the socket.
async fn read_status(stream: &mut TcpStream) -> Result<u16, ProxyError> {
    let mut head = Vec::new();
    while head.len() < MAX_HEAD {
        head.push(stream.read_u8().await?);
        if head.ends_with(b"\n")
            && let Some((response, _)) = http::response(&head)?
        {
            return Ok(response.status);
        }
    }
    Err(ProxyError::Closed)
}

impl fmt::Debug for UpstreamProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hop").field("at", &self.at).finish_non_exhaustive()
    }
}

impl NoProxyEntry {
    /// Other programs skip an entry that they cannot read, too.
    fn parse(entry: &str) -> Option<Self> {
        match entry.split_once('/') {
            None if entry == "*" => Some(Self::All),
            None => {
                let (host, port) = Host::with_port(entry.trim_start_matches(['*', '.'])).ok()?;
                Some(Self::Host(host, port))
            }
            Some((network, bits)) => Some(Self::Network(network.parse().ok()?, bits.parse().ok()?)),
        }
    }

    fn covers(&self, target: &Target) -> bool {
        match self {
            Self::All => true,
            Self::Host(host, port) => {
                let is_beneath = matches!(host, Host::Name(name) if target.host.is_beneath(name));
                (*host == target.host || is_beneath) && port.is_none_or(|port| port == target.port)
            }
            Self::Network(network, bits) => {
                matches!(target.host, Host::Address(address) if is_within(address, *network, *bits))
            }
        }
    }
}
