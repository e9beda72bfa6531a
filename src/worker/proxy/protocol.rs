//! The messages between the supervisor's broker and the proxy.
//!
//! The proxy's job comes with a socket. On that, the broker sends a `()` for each of the guest's connections, with the
//! connection and a further socket for the [`Request`]s that it needs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::output::RefusalReason;
use crate::policy::network::{RequestRule, Target};

/// A certificate or a key.
pub(crate) type Der = Vec<u8>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProxyJob {
    pub limits: ProxyLimits,
    pub rules: Vec<RequestRule>,
    /// There is none unless the policy has a secret or a rule.
    pub interception: Option<Interception>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ProxyLimits {
    /// Further ones wait.
    pub connections: usize,
    /// For the head of the first request.
    pub head: Duration,
    /// With no byte in either direction.
    pub idle: Duration,
    /// The same for a request whose guest has stopped sending, while every connection slot is taken.
    pub half_closed: Duration,
}

impl ProxyLimits {
    pub const DEFAULT: Self = Self {
        connections: 64,
        head: Duration::from_secs(30),
        idle: Duration::from_secs(300),
        half_closed: Duration::from_secs(5),
    };
}

/// What the proxy needs to decrypt the traffic to the hosts that have secrets or rules.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Interception {
    /// For all of those hosts, from the sandbox's own authority.
    pub certificate: Der,
    pub key: Der,
    /// The authorities that the host trusts.
    pub roots: Arc<Vec<Der>>,
    pub secrets: Vec<SecretScope>,
}

impl fmt::Debug for Interception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Interception").finish_non_exhaustive()
    }
}

/// Where a secret may go. The proxy asks for the value at each request.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SecretScope {
    pub name: String,
    /// Canonical.
    pub hosts: Vec<Target>,
    /// In lower case.
    pub headers: Vec<String>,
    /// The authorities for its hosts, in place of the usual ones.
    pub roots: Option<Vec<Der>>,
}

/// Proxy to broker, one at a time. Untrusted: the proxy reads a guest's bytes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// The answer is a `Result<Opened, ProxyError>`. An `Opened` comes with the socket.
    Open(Target, Traffic),
    /// A refusal to put in the result. The answer is a `()`.
    Refused(String, RefusalReason),
    /// The answer is the [`SecretValues`] of the target that was opened last. Those in `used` are counted.
    Secrets { used: Vec<String> },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Traffic {
    Plain,
    Tunnel,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Opened {
    /// Set if the socket leads to the host's proxy, which takes whole URLs: a header line for it, or nothing.
    pub proxy_credentials: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SecretValues {
    pub current: Vec<SecretValue>,
    /// Those, and the values that they replaced. An answer may repeat any that an earlier request sent.
    pub given: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SecretValue {
    pub name: String,
    pub value: String,
}
