//! The allowlist: which targets a guest may name, and which addresses they may lead to.

mod address;
mod host;
pub(crate) mod path;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

pub(crate) use address::{Scope, is_within, scope};
pub(crate) use host::{Host, ParseError, Target};
pub(crate) use rules::RequestRule;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::Policy;
use crate::error::{Hint, Setting, excerpt};
use crate::{Error, Result};

const USUAL_PORTS: [u16; 2] = [80, 443];
const MAX_RULES: usize = 1024;
const MAX_REQUEST_RULES: usize = 64;

#[derive(Debug, Clone, Default)]
pub(crate) struct Allowlist {
    /// Each with the most guarded scope that a name may resolve to.
    rules: Vec<(Pattern, Scope)>,
    pub(super) request_rules: Vec<RequestRule>,
    /// The first entry that could not be read. Builder methods cannot fail, so a check reports it.
    error: Option<Error>,
    /// It comes from `[packages]`, so a refusal has another remedy.
    pub is_for_downloads: bool,
    /// Guests may download from the package indexes, which only the host can name.
    pub(super) has_registries: bool,
    /// There is a proxy even if nothing is allowed, so that a refusal can name its host.
    pub(super) names_refusals: bool,
}

/// One entry, checked as it is read so that an error has its line.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
pub(super) struct Pattern {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Hosts {
    One(Host),
    Beneath(String),
    /// Whatever leads to a public address.
    Any,
}

impl Policy {
    /// Lets guests reach a host through the proxy: a name, `*.suffix` or an address, with `:PORT` or
    /// else on ports 80 and 443. A name has to resolve to public addresses. `*` is any public address.
    #[must_use]
    pub fn allow_host(self, spec: impl AsRef<str>) -> Self {
        self.allow_up_to(spec.as_ref(), Scope::Public)
    }

    /// Like [`allow_host`](Self::allow_host), and the name may resolve to a private address. That is
    /// still no loopback or link-local one.
    #[must_use]
    pub fn allow_private_host(self, spec: impl AsRef<str>) -> Self {
        self.allow_up_to(spec.as_ref(), Scope::Private)
    }

    /// Lets guests download from the package indexes that installs use, and points their pip, uv, npm and
    /// cargo there. The indexes' credentials stay outside the sandbox.
    #[must_use]
    pub fn allow_registries(self, allow: bool) -> Self {
        self.change(|rules| rules.network.has_registries = allow)
    }

    /// Whether [`allow_registries`](Self::allow_registries) is on.
    pub fn allows_registries(&self) -> bool {
        self.0.network.has_registries
    }

    /// The entries of `allow` and `allow_private`, each once. The package indexes are not among them.
    pub fn allowed_hosts(&self) -> Vec<String> {
        let hosts = self.0.network.rules.iter().map(|(pattern, _)| pattern.to_string());
        BTreeSet::from_iter(hosts).into_iter().collect()
    }

    /// Whether guests can reach any host outside their sandbox.
    pub fn has_network(&self) -> bool {
        self.lists_hosts() || self.allows_registries() || self.0.network.names_refusals
    }

    #[cfg(feature = "service")]
    pub(crate) fn lists_target(&self, target: &Target) -> bool {
        self.0.network.lists(target)
    }

    pub(crate) fn lists_hosts(&self) -> bool {
        !self.0.network.rules.is_empty()
    }

    /// For the operator's package index or image registry, which may be private or on the host's own loopback.
    pub(crate) fn allow_index_host(self, spec: &str) -> Self {
        self.allow_up_to(spec, Scope::Loopback)
    }

    /// What the host may reach to pull an image: any public address at `port`, and the private hosts. An
    /// address in `allow` is for guests only.
    #[cfg(feature = "registry")]
    pub(crate) fn for_pulls(&self, port: u16) -> Self {
        self.clone().change(|rules| {
            let rules = &mut rules.network.rules;
            rules.retain(|(pattern, reach)| {
                *reach == Scope::Private || !matches!(pattern.hosts, Hosts::One(Host::Address(_)))
            });
            rules.push((Pattern { hosts: Hosts::Any, port: Some(port) }, Scope::Public));
        })
    }

    #[cfg(feature = "registry")]
    pub(crate) fn lists_as_private(&self, target: &Target) -> bool {
        self.0.network.patterns(Scope::Private).any(|pattern| pattern.matches(target))
    }

    pub(crate) fn allowlist(&self) -> &Allowlist {
        &self.0.network
    }

    pub(crate) fn request_rules(&self) -> &[RequestRule] {
        &self.0.network.request_rules
    }

    /// A misspelt host in a rule would leave the real one open to every request.
    pub(crate) fn check_rule_hosts(&self) -> Result<()> {
        let is_allowed = |rule: &&RequestRule| {
            self.0.network.rules.iter().any(|(pattern, _)| {
                let port = rule.port.or(pattern.port).unwrap_or(USUAL_PORTS[0]);
                pattern.matches(&Target { host: rule.host.clone(), port })
            })
        };
        self.request_rules().iter().find(|rule| !is_allowed(rule)).map_or(Ok(()), |rule| {
            let host = rule.host_spec();
            Err(Error::policy(format!("a rule only narrows a host that is allowed, and {host} is not"))
                .with_remedies(Hint::from("Correct it").or(Hint::using("allow it", Setting::AllowHost(host))))
                .with_field("network.rules"))
        })
    }

    fn allow_up_to(self, spec: &str, reach: Scope) -> Self {
        self.change(|rules| match Pattern::try_from(spec.to_owned()) {
            Ok(pattern) => rules.network.add([pattern], reach),
            Err(error) => drop(rules.network.error.get_or_insert(error)),
        })
    }
}

impl Allowlist {
    /// Differs for two that allow different things.
    pub fn fingerprint(&self) -> String {
        let rules = self.rules.iter().map(|(pattern, reach)| format!("{pattern} {reach:?}"));
        format!("{:?} {}", BTreeSet::from_iter(rules), self.has_registries)
    }

    pub fn lists(&self, target: &Target) -> bool {
        self.reach(target).is_some()
    }

    /// Whether an entry other than `*` lists it.
    pub fn names(&self, target: &Target) -> bool {
        self.rules.iter().any(|(pattern, _)| pattern.hosts != Hosts::Any && pattern.matches(target))
    }

    /// Whether `target` may lead to `address`: its rule reaches that far, or the address is listed too.
    pub fn admits(&self, target: &Target, address: IpAddr) -> bool {
        let literal = Target { host: Host::Address(address.to_canonical()), port: target.port };
        self.reach(target).is_some_and(|reach| scope(address) <= reach || self.names(&literal))
    }

    pub(super) fn add(&mut self, patterns: impl IntoIterator<Item = Pattern>, reach: Scope) {
        self.rules.extend(patterns.into_iter().map(|pattern| (pattern, reach)));
    }

    /// Unless an entry names it already.
    pub(super) fn add_target(&mut self, target: &Target, reach: Scope) {
        if !self.names(target) {
            self.add([Pattern { hosts: Hosts::One(target.host.clone()), port: Some(target.port) }], reach);
        }
    }

    pub(super) fn patterns(&self, reach: Scope) -> impl Iterator<Item = &Pattern> {
        self.rules.iter().filter(move |rule| rule.1 == reach).map(|rule| &rule.0)
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.rules.len() > MAX_RULES {
            return Err(Error::too_large(format!("a policy allows at most {MAX_RULES} hosts: use *.suffix")));
        }
        if self.request_rules.len() > MAX_REQUEST_RULES {
            return Err(Error::too_large(format!("a policy has at most {MAX_REQUEST_RULES} network rules")));
        }
        if self.patterns(Scope::Private).any(|pattern| pattern.hosts == Hosts::Any) {
            return Err(Error::policy("* stands for public addresses only")
                .with_hint("Name each private host, or write *.suffix")
                .with_field("network.allow_private"));
        }
        self.error.clone().map_or(Ok(()), Err)
    }

    fn reach(&self, target: &Target) -> Option<Scope> {
        self.rules.iter().filter(|(pattern, _)| pattern.matches(target)).map(|(_, reach)| *reach).max()
    }
}

impl Pattern {
    fn parse(spec: &str) -> Result<Self, ParseError> {
        if spec.is_empty() {
            return Err("it is empty");
        }
        if spec.starts_with('.') {
            return Err("for the names beneath a domain, write *.example.com");
        }
        if spec.ends_with(":*") {
            return Err("give each port an entry of its own");
        }
        if let Some((start, _)) = spec.split_once('/') {
            return Err(match start.parse::<IpAddr>() {
                Ok(_) => "give one address, with no range or path",
                Err(_) => "give the host alone, with no scheme or path",
            });
        }
        if spec == "*" {
            return Ok(Self { hosts: Hosts::Any, port: None });
        }
        if let Some(port) = spec.strip_prefix("*:") {
            return Ok(Self { hosts: Hosts::Any, port: Some(host::port(port)?) });
        }
        let suffix = spec.strip_prefix("*.");
        if suffix.unwrap_or(spec).contains('*') {
            return Err("a * stands alone, or at the start as in *.example.com");
        }
        if spec.contains([',', ' ']) {
            return Err("give one host at a time, with no space");
        }
        let (host, port) = Host::with_port(suffix.unwrap_or(spec))?;
        let hosts = match (host, suffix) {
            (Host::Name(name), Some(_)) => Hosts::Beneath(name),
            (Host::Address(_), Some(_)) => return Err("a * goes with a name, not with an address"),
            (Host::Address(address), None) if scope(address) == Scope::Nowhere => {
                return Err("that is not the address of one machine");
            }
            (host, None) => Hosts::One(host),
        };
        Ok(Self { hosts, port })
    }

    fn matches(&self, target: &Target) -> bool {
        let has_host = match &self.hosts {
            Hosts::One(host) => *host == target.host,
            Hosts::Beneath(suffix) => target.host.is_beneath(suffix),
            Hosts::Any => true,
        };
        has_host && self.port.map_or(USUAL_PORTS.contains(&target.port), |port| port == target.port)
    }
}

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(spec: String) -> Result<Self> {
        // What stands before an @ may be a password.
        let shown = excerpt(spec.rsplit('@').next().unwrap_or_default());
        Self::parse(&spec)
            .map_err(|error| Error::policy(format!("cannot allow the host \"{shown}\": {error}")))
    }
}

/// An error that `try_from` gave after the visit would have the line of the whole list.
impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Entry;

        impl de::Visitor<'_> for Entry {
            type Value = Pattern;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a host, such as \"example.com:443\"")
            }

            fn visit_str<E: de::Error>(self, spec: &str) -> Result<Pattern, E> {
                Pattern::try_from(spec.to_owned()).map_err(E::custom)
            }
        }

        deserializer.deserialize_str(Entry)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::One(host) => write!(f, "{host}")?,
            Hosts::Beneath(suffix) => write!(f, "*.{suffix}")?,
            Hosts::Any => f.write_str("*")?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
