//! The proxy that the host itself has to use, from the usual variables. Pure.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::policy::network::{Host, ParseError, Target, is_within};
use crate::{Error, Result};

#[derive(Debug, Default)]
pub(crate) struct Upstream {
    plain: Option<UpstreamProxy>,
    tunnel: Option<UpstreamProxy>,
    no_proxy: Vec<NoProxyEntry>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Traffic {
    Plain,
    Tunnel,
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
        let at = Target::parse(place.trim_end_matches('/'), Some(super::http::PORT))?;
        Ok(Self { at, credentials: user.map(line).unwrap_or_default() })
    }

    /// A whole header line, or nothing.
    pub fn credentials(&self) -> &str {
        &self.credentials
    }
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
