//! `[[network.rules]]`: the methods and paths to which an allowed host is narrowed.

use serde::{Deserialize, Serialize};

use super::{Host, Target, path};
use crate::error::excerpt;
use crate::{Error, Result};

const MAX_ENTRIES: usize = 64;
const MAX_METHOD: usize = 32;
const MAX_PATH: usize = 1024;

/// A request to a host that has rules must match one of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "RuleTable", into = "RuleTable")]
pub(crate) struct RequestRule {
    pub host: Host,
    /// With none, the rule is for every port.
    pub port: Option<u16>,
    methods: Option<Vec<String>>,
    paths: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleTable {
    host: String,
    methods: Option<Vec<String>>,
    paths: Option<Vec<String>>,
}

impl RequestRule {
    /// `target` is canonical.
    pub fn is_for(&self, target: &Target) -> bool {
        self.host == target.host && self.port.is_none_or(|port| port == target.port)
    }

    /// `path` is normalized.
    pub fn allows(&self, method: &str, path: &str) -> bool {
        self.methods.as_ref().is_none_or(|methods| methods.iter().any(|listed| listed == method))
            && self.paths.as_ref().is_none_or(|paths| paths.iter().any(|listed| path::matches(listed, path)))
    }

    /// `HOST` or `HOST:PORT`.
    pub fn host_spec(&self) -> String {
        self.port.map_or_else(|| self.host.to_string(), |port| format!("{}:{port}", self.host))
    }
}

impl TryFrom<RuleTable> for RequestRule {
    type Error = Error;

    fn try_from(table: RuleTable) -> Result<Self> {
        let parsed = match table.host.contains('*') {
            true => Err("a rule is for one host, named in full"),
            false => Host::with_port(&table.host),
        };
        // What stands before an @ may be a password.
        let (host, port) =
            parsed.map_err(|why| refuse("host", table.host.rsplit('@').next().unwrap_or_default(), why))?;
        Ok(Self {
            host: host.canonical(),
            port,
            methods: list("methods", table.methods, method)?,
            paths: list("paths", table.paths, pattern)?,
        })
    }
}

impl From<RequestRule> for RuleTable {
    fn from(rule: RequestRule) -> Self {
        Self { host: rule.host_spec(), methods: rule.methods, paths: rule.paths }
    }
}

fn list(
    key: &str,
    entries: Option<Vec<String>>,
    read: fn(&str) -> Result<String>,
) -> Result<Option<Vec<String>>> {
    if entries.as_ref().is_some_and(|entries| !(1..=MAX_ENTRIES).contains(&entries.len())) {
        return Err(Error::policy(format!("a rule lists 1 to {MAX_ENTRIES} {key}"))
            .with_hint("To allow all, leave the key out"));
    }
    entries.map(|entries| entries.iter().map(|entry| read(entry)).collect()).transpose()
}

fn method(text: &str) -> Result<String> {
    match (1..=MAX_METHOD).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphabetic()) {
        true => Ok(text.to_ascii_uppercase()),
        false => {
            Err(refuse("method", text, "give one at a time, such as GET, or leave the key out to allow all"))
        }
    }
}

fn pattern(text: &str) -> Result<String> {
    let refuse = |why| refuse("path", text, why);
    let pattern = path::normalize(text).map_err(refuse)?;
    if pattern.len() > MAX_PATH {
        return Err(refuse("it is over 1024 bytes"));
    }
    if pattern.split('/').any(|segment| segment != "*" && segment.contains('*')) {
        return Err(refuse("a * stands for a whole segment, as in /v1/models/*"));
    }
    Ok(pattern)
}

fn refuse(what: &str, text: &str, why: &str) -> Error {
    Error::policy(format!("a rule cannot have the {what} \"{}\": {why}", excerpt(text)))
}
