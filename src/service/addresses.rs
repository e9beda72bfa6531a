//! Signed, expiring host names for sandboxes' ports, beneath the operator's wildcard domain.
//!
//! The first label is all of the credential: a sandbox's id, a port, an expiry and their HMAC. So each address is an
//! origin of its own, and works with no cookie. On a lone host the key lasts as long as the process.

use std::time::Duration;

use data_encoding::BASE32_DNSSEC;
use ring::hmac;
use serde::Deserialize;
use stockade::{ErrorCode, Result};
use subtle::ConstantTimeEq;
use tokio::time::Instant;

use super::failure::{ApiResult, Failure};
use super::internal_error;

const ID_BYTES: usize = 16;
/// With the id, the port and the expiry, this makes a label of 61 characters. DNS allows 63.
const TAG_BYTES: usize = 16;

/// Such as `https://*.example.net:8443`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct WildcardOrigin {
    scheme: String,
    /// With its leading dot.
    domain: String,
    port: Option<u16>,
}

pub(super) struct Addresses {
    origin: WildcardOrigin,
    key: hmac::Key,
    /// On a lone host an expiry counts seconds from here, so that setting the clock extends none. Nodes share only the
    /// wall clock.
    epoch: Option<Instant>,
}

/// What an address allows.
#[derive(Debug, Clone)]
pub(super) struct Grant {
    pub sandbox: String,
    pub port: u16,
    pub expires: Instant,
    /// As a browser writes it.
    pub origin: String,
}

impl Addresses {
    pub fn new(origin: WildcardOrigin) -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|cause| internal_error("get random bytes", cause))?;
        Ok(Self { origin, key: hmac::Key::new(hmac::HMAC_SHA256, &secret), epoch: Some(Instant::now()) })
    }

    /// Every node that has this `secret` takes the others' addresses.
    pub fn for_cluster(origin: WildcardOrigin, secret: &[u8]) -> Self {
        Self { origin, key: hmac::Key::new(hmac::HMAC_SHA256, secret), epoch: None }
    }

    fn now(&self) -> Duration {
        self.epoch
            .map_or_else(|| std::time::UNIX_EPOCH.elapsed().unwrap_or_default(), |epoch| epoch.elapsed())
    }

    /// An origin that leads to the port for `lifetime`, and for less than a second more.
    pub fn sign(&self, sandbox: &str, port: u16, lifetime: Duration) -> Result<String> {
        let id = hex::decode(sandbox).map_err(|cause| internal_error("sign an address", cause))?;
        let expiry = u32::try_from((self.now() + lifetime).as_secs() + 1).unwrap_or(u32::MAX);
        let claims = [&id[..], &port.to_be_bytes(), &expiry.to_be_bytes()].concat();
        let token = [&claims[..], &hmac::sign(&self.key, &claims).as_ref()[..TAG_BYTES]].concat();
        Ok(self.origin.with_label(&BASE32_DNSSEC.encode(&token)))
    }

    /// What stands for the `*` in a `Host`, if that is beneath the domain. The port does not matter, as it does not
    /// to cookies.
    pub fn label_of(&self, host: &[u8]) -> Option<String> {
        let host = String::from_utf8_lossy(host).to_ascii_lowercase();
        let name = host.rsplit_once(':').map_or(&*host, |(name, _)| name).trim_end_matches('.');
        name.strip_suffix(&self.origin.domain).map(Into::into)
    }

    pub fn origin_of(&self, label: &str) -> String {
        self.origin.with_label(label)
    }

    /// The wildcard's domain, with any port.
    pub fn domain(&self) -> String {
        self.origin_of("").split_once("://.").map(|(_, domain)| domain.into()).unwrap_or_default()
    }

    pub fn verify(&self, label: &str) -> ApiResult<Grant> {
        let refusal = |why| Failure::new(ErrorCode::NotFound, why).with_hint("Ask for a new one");
        let grant = self.decode(label).ok_or_else(|| refusal("there is no such address"))?;
        if grant.expires <= Instant::now() {
            return Err(refusal("this address has expired"));
        }
        Ok(grant)
    }

    fn decode(&self, label: &str) -> Option<Grant> {
        let token = BASE32_DNSSEC.decode(label.as_bytes()).ok()?;
        let (claims, tag) = token.split_last_chunk::<TAG_BYTES>()?;
        bool::from(hmac::sign(&self.key, claims).as_ref()[..TAG_BYTES].ct_eq(tag)).then_some(())?;
        let (id, rest) = claims.split_first_chunk::<ID_BYTES>()?;
        let (port, expiry) = rest.split_first_chunk()?;
        let expiry = Duration::from_secs(u32::from_be_bytes(expiry.try_into().ok()?).into());
        Some(Grant {
            sandbox: hex::encode(id),
            port: u16::from_be_bytes(*port),
            expires: Instant::now() + expiry.saturating_sub(self.now()),
            origin: self.origin.with_label(label),
        })
    }
}

impl WildcardOrigin {
    fn with_label(&self, label: &str) -> String {
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("{}://{label}{}{port}", self.scheme, self.domain)
    }

    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim_end_matches('/').split_once("://*.")?;
        let (scheme, usual_port) =
            [("http", 80), ("https", 443)].into_iter().find(|(it, _)| *it == scheme)?;
        let (domain, port) = match rest.split_once(':') {
            Some((domain, port)) => (domain, port.parse().ok().filter(|port| *port != 0)?),
            None => (rest, usual_port),
        };
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-')
        };
        // A name has at most 253 characters, of which an address's label takes 62.
        (domain.len() <= 191 && domain.split('.').all(is_label)).then(|| Self {
            scheme: scheme.into(),
            domain: format!(".{domain}"),
            port: (port != usual_port).then_some(port),
        })
    }
}

impl TryFrom<String> for WildcardOrigin {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text.to_ascii_lowercase()).ok_or(
            "write a wildcard origin, such as \"https://*.example.net\" or \"http://*.localhost:7878\"",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0123456789abcdef0123456789abcdef";

    fn addresses() -> Addresses {
        Addresses::new("https://*.Example.net:443/".to_owned().try_into().unwrap()).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_holds_only_unchanged_until_it_expires_and_for_its_own_key() {
        let (ours, theirs) = (addresses(), addresses());
        let origin = ours.sign(ID, 8000, Duration::from_secs(60)).unwrap();
        let label = ours.label_of(origin.strip_prefix("https://").unwrap().as_bytes()).unwrap();
        let grant = ours.verify(&label).unwrap();
        assert_eq!((&*grant.sandbox, grant.port, &grant.origin, label.len()), (ID, 8000, &origin, 61));
        assert!(theirs.verify(&label).is_err());
        for at in 0..label.len() {
            let changed = format!("{}{}{}", &label[..at], u8::from(&label[at..=at] == "0"), &label[at + 1..]);
            assert!(ours.verify(&changed).is_err() && ours.verify(&label[..at]).is_err(), "{at}");
        }
        tokio::time::advance(Duration::from_secs(61)).await;
        assert!(ours.verify(&label).unwrap_err().message.contains("expired"));
    }

    #[test]
    fn every_spelling_of_a_name_beneath_the_domain_is_an_address() {
        let label = |host: &str| addresses().label_of(host.as_bytes());
        for host in ["a.example.net", "A.EXAMPLE.NET:1", "a.example.net.", "a.example.net.:443"] {
            assert_eq!(label(host).as_deref(), Some("a"));
        }
        assert_eq!(["example.net", "badexample.net", "[::1]:80"].map(label), [None, None, None]);
    }
}
