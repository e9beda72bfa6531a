//! The URLs that the host itself fetches. Their hosts are read as the proxy reads a guest's. Pure.

use crate::policy::network::{ParseError, Target};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Url {
    pub is_tls: bool,
    pub target: Target,
    /// With the query.
    pub path: String,
}

impl Url {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let (is_tls, rest) = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
            _ => return Err("it does not start with https:// or http://"),
        };
        let rest = rest.split('#').next().unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let slash = if path.starts_with('/') { "" } else { "/" };
        let target = Target::parse(authority, Some(usual_port(is_tls)))?;
        Ok(Self { is_tls, target, path: format!("{slash}{path}") })
    }

    /// Resolves a `Location` header. Dot segments are left to the server.
    pub fn join(&self, location: &str) -> Result<Self, ParseError> {
        let scheme = if self.is_tls { "https" } else { "http" };
        let path = self.path.split('?').next().unwrap_or_default();
        let base = match location.find([':', '/', '?', '#']).map(|at| (at, &location[at..])) {
            Some((_, rest)) if rest.starts_with(':') => return Self::parse(location),
            Some((0, rest)) if rest.starts_with("//") => return Self::parse(&format!("{scheme}:{location}")),
            Some((0, rest)) if rest.starts_with('/') => "",
            Some((0, _)) => path,
            _ => path.trim_end_matches(|c| c != '/'),
        };
        Self::parse(&format!("{scheme}://{}{base}{location}", self.target))
    }

    /// For the `Host` header. A signed URL's signature covers it, without the usual port.
    pub fn authority(&self) -> String {
        let Target { host, port } = &self.target;
        if *port == usual_port(self.is_tls) { host.to_string() } else { self.target.to_string() }
    }
}

fn usual_port(is_tls: bool) -> u16 {
    if is_tls { 443 } else { 80 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_resolved_against_the_request() {
        let base = Url::parse("https://a.test/v2/x?q=/1").unwrap();
        for (location, whole) in [
            ("HTTP://b.test?x=1#part", "http://b.test:80/?x=1"),
            ("//b.test:8/y", "https://b.test:8/y"),
            ("/y?to=http://c.test/", "https://a.test:443/y?to=http://c.test/"),
            ("y/sha256:1", "https://a.test/v2/y/sha256:1"),
            ("?r", "https://a.test/v2/x?r"),
        ] {
            assert_eq!(base.join(location).unwrap(), Url::parse(whole).unwrap(), "{location}");
        }
        for location in
            ["file:///etc/passwd", "http://user@b.test/", "http://0x7f.1/", "http://b.test\\@c.test/"]
        {
            assert!(base.join(location).is_err(), "{location}");
        }
    }
}
