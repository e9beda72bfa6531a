//! Hosts and ports, each with one spelling. Whatever is compared, resolved or sent on went through here.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// A guest's name for the host's 127.0.0.1. Its clients take that address for their own, and do not ask the proxy.
const HOST_ALIAS: &str = "host.stockade.internal";
const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// Why a text is not a host.
pub(crate) type ParseError = &'static str;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Host {
    /// In lower case, with no dot at its end.
    Name(String),
    /// Never an IPv4 address in its mapped IPv6 form.
    Address(IpAddr),
}

/// Where a guest wants to go.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Target {
    pub host: Host,
    pub port: u16,
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<Ipv6Addr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Ok(Self::Address(address.into()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if !name.is_ascii() {
            return Err("write an international name in its xn-- form");
        }
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err("a name has only letters, digits, dots, - and _, and no scheme or path");
        }
        let is_label = |label: &str| (1..=MAX_LABEL).contains(&label.len()) && !label.starts_with('-');
        if name.len() > MAX_NAME || !name.split('.').all(is_label) {
            return Err("a name has at most 253 characters, in parts of 1 to 63 that do not start with -");
        }
        // A resolver reads 0x7f.1, 0177.0.0.1 and 2130706433 as addresses.
        if name.rsplit('.').next().is_some_and(is_number) {
            return Err("write an IPv4 address as four decimal numbers, with no leading zeros");
        }
        Ok(Self::Name(name))
    }

    /// Reads `HOST` or `HOST:PORT`. An IPv6 address needs brackets to have a port.
    pub fn with_port(text: &str) -> Result<(Self, Option<u16>), ParseError> {
        let has_port = |(host, _): &(&str, &str)| host.ends_with(']') || !host.contains(':');
        let Some((host, port)) = text.rsplit_once(':').filter(has_port) else {
            return Ok((Self::parse(text)?, None));
        };
        if port.starts_with("//") {
            return Err("give the host alone, with no scheme or path");
        }
        Ok((Self::parse(host)?, Some(self::port(port)?)))
    }

    /// Whether it is a name that ends in a dot and `suffix`.
    pub fn is_beneath(&self, suffix: &str) -> bool {
        matches!(self, Self::Name(name) if name.strip_suffix(suffix).is_some_and(|rest| rest.ends_with('.')))
    }

    /// What it stands for on the host.
    pub fn canonical(self) -> Self {
        match self {
            Self::Name(name) if name == HOST_ALIAS => Self::Address(Ipv4Addr::LOCALHOST.into()),
            other => other,
        }
    }

    /// Each name by which a guest can reach this canonical host.
    pub fn spellings(&self) -> impl Iterator<Item = Self> + use<> {
        let alias = Self::Name(HOST_ALIAS.into());
        let has_alias = alias.clone().canonical() == *self;
        std::iter::once(self.clone()).chain(has_alias.then_some(alias))
    }

    /// As TLS names it, with no brackets.
    #[cfg(any(feature = "registry", feature = "secrets"))]
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }

    /// Whether it means this machine, wherever it is read.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost",
            Self::Address(address) => address.is_loopback(),
        }
    }
}

pub(super) fn port(text: &str) -> Result<u16, ParseError> {
    let number = text.parse().ok().filter(|number| *number > 0 && !text.starts_with('+'));
    number.ok_or("a port is a number from 1 to 65535")
}

fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl Target {
    pub fn parse(text: &str, usual_port: Option<u16>) -> Result<Self, ParseError> {
        let (host, port) = Host::with_port(text)?;
        Ok(Self { host, port: port.or(usual_port).ok_or("it has no port")? })
    }

    pub fn canonical(&self) -> Self {
        Self { host: self.host.clone().canonical(), port: self.port }
    }
}

impl TryFrom<String> for Target {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        Self::parse(&text, None)
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
