//! Secrets: keys that the proxy adds to a guest's requests, so that the guest never holds them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::network::{Scope, Target};
use super::{Location, Policy};
use crate::error::excerpt;
use crate::{Error, Result};

const MAX_SECRETS: usize = 32;
const MAX_NAME: usize = 64;
/// For the hosts of one secret, and for its headers.
const MAX_ENTRIES: usize = 16;
const TLS_PORT: u16 = 443;

const USUAL_HEADERS: [&str; 11] = [
    "authorization",
    "api-key",
    "apikey",
    "ocp-apim-subscription-key",
    "private-token",
    "x-api-key",
    "x-api-token",
    "x-auth-token",
    "x-goog-api-key",
    "x-subscription-token",
    "xi-api-key",
];
/// The proxy writes these itself, or drops them.
const RESERVED_HEADERS: [&str; 7] = [
    "accept-encoding",
    "connection",
    "content-length",
    "host",
    "proxy-authorization",
    "transfer-encoding",
    "upgrade",
];

/// A key that a guest can use and cannot read. Add it with [`Policy::secret`].
///
/// The guest's variable holds a placeholder. In requests to the secret's hosts, the proxy replaces that with the
/// value. A variable or a file is read when a sandbox is made.
///
/// ```
/// use stockade::{Policy, Secret};
///
/// let key = Secret::from_value("sk-0123456789").host("api.example.com");
/// let policy = Policy::default().secret("EXAMPLE_API_KEY", key);
/// assert!(!policy.to_string().contains("sk-0123456789"));
/// ```
#[derive(Debug, Clone)]
pub struct Secret {
    pub(crate) source: SecretSource,
    pub(crate) hosts: Vec<Target>,
    headers: Vec<String>,
    ca_file: Option<PathBuf>,
    /// The certificates of `ca_file` in DER, if they were read ahead.
    pub(crate) roots: Option<Vec<Vec<u8>>>,
    /// Why the first bad entry was refused. Builder methods cannot fail, so a check reports it.
    error: Option<String>,
}

#[derive(Debug, Clone)]
pub(crate) enum SecretSource {
    Variable(String),
    File(PathBuf),
    Provider(Provider),
}

/// Gives the value for a `HOST:PORT` at each request. `None` means that it has been withdrawn.
#[derive(Clone)]
pub(crate) struct Provider(pub Arc<ValueForHost>);
type ValueForHost = dyn Fn(&str) -> Option<String> + Send + Sync;

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

// `Policy` is unwind safe, and a provider only reads.
impl std::panic::UnwindSafe for Provider {}
impl std::panic::RefUnwindSafe for Provider {}

impl Secret {
    /// The value of one of this process's variables.
    pub fn from_env(variable: impl Into<String>) -> Self {
        Self::new(SecretSource::Variable(variable.into()))
    }

    /// The text of a file, without the white space around it.
    pub fn from_file(path: impl AsRef<Path>) -> Self {
        Self::new(SecretSource::File(path.as_ref().into()))
    }

    /// A value that the caller already has. It is left out when the policy is displayed.
    pub fn from_value(value: impl Into<String>) -> Self {
        let value = trimmed(&value.into()).to_owned();
        Self::new(SecretSource::Provider(Provider(Arc::new(move |_| Some(value.clone())))))
    }

    /// Adds a host that gets the value: one name or address, with `:PORT` or else on port 443.
    #[must_use]
    pub fn host(mut self, spec: impl AsRef<str>) -> Self {
        let spec = spec.as_ref();
        let parsed = match spec.contains('*') {
            true => Err("a secret goes only to hosts that are named in full"),
            false => Target::parse(spec, Some(TLS_PORT)),
        };
        // What stands before an @ may be a password.
        let shown = excerpt(spec.rsplit('@').next().unwrap_or_default());
        match parsed {
            Ok(target) => self.hosts.push(target.canonical()),
            Err(why) => drop(self.error.get_or_insert(format!("cannot use the host \"{shown}\": {why}"))),
        }
        self
    }

    /// Adds a header in which the placeholder is replaced. With none, those are `Authorization` and the usual
    /// headers for a key, such as `X-Api-Key`.
    #[must_use]
    pub fn header(mut self, name: impl AsRef<str>) -> Self {
        let name = name.as_ref().to_ascii_lowercase();
        if !is_word(&name, b"-_") {
            self.error.get_or_insert("give a header's name alone, such as \"X-Api-Key\"".into());
        } else if RESERVED_HEADERS.contains(&name.as_str()) {
            self.error.get_or_insert(format!("the header {name} cannot carry a secret"));
        }
        self.headers.push(name);
        self
    }

    /// Verifies the secret's hosts against the certificates in this PEM file, in place of those that the host trusts.
    #[must_use]
    pub fn ca_file(self, path: impl AsRef<Path>) -> Self {
        Self { ca_file: Some(path.as_ref().into()), roots: None, ..self }
    }

    /// Has `provider` give the value for a `HOST:PORT` at each request, so that a running sandbox follows a change.
    #[doc(hidden)]
    #[must_use]
    pub fn provided_by(self, provider: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { source: SecretSource::Provider(Provider(Arc::new(provider))), ..self }
    }

    /// Each as `HOST:PORT`.
    #[doc(hidden)]
    pub fn hosts(&self) -> Vec<String> {
        self.hosts.iter().map(Target::to_string).collect()
    }

    /// The file that holds the value, if one does.
    #[doc(hidden)]
    pub fn file(&self) -> Option<&Path> {
        if let SecretSource::File(path) = &self.source { Some(path) } else { None }
    }

    /// The variable that holds the value, if one does.
    #[doc(hidden)]
    pub fn variable(&self) -> Option<&str> {
        if let SecretSource::Variable(name) = &self.source { Some(name) } else { None }
    }

    /// What [`ca_file`](Self::ca_file) named.
    #[doc(hidden)]
    pub fn ca_path(&self) -> Option<&Path> {
        self.ca_file.as_deref()
    }

    pub(crate) fn headers(&self) -> Vec<String> {
        if self.headers.is_empty() { USUAL_HEADERS.map(String::from).into() } else { self.headers.clone() }
    }

    fn new(source: SecretSource) -> Self {
        Self { source, hosts: Vec::new(), headers: Vec::new(), ca_file: None, roots: None, error: None }
    }

    fn check(&self, name: &str) -> Result<()> {
        // Either may be the key itself, put there by mistake. So no error repeats it.
        if !is_variable_name(name) {
            return Err(Error::policy("a secret's name is not the name of a variable")
                .with_hint(format!("Use up to {MAX_NAME} letters, digits and _, as in EXAMPLE_API_KEY"))
                .with_field("secrets"));
        }
        let why = match &self.source {
            SecretSource::Variable(variable) if !is_variable_name(variable) => {
                "env takes the name of a variable, and not its value".into()
            }
            _ if let Some(error) = &self.error => error.clone(),
            _ if self.hosts.is_empty() => {
                "it needs a host to go to, as in hosts = [\"api.example.com\"]".into()
            }
            _ if self.hosts.len().max(self.headers.len()) > MAX_ENTRIES => {
                format!("it has at most {MAX_ENTRIES} hosts and as many headers")
            }
            _ => return Ok(()),
        };
        Err(secret_error(name, why))
    }
}

/// What the guest's variable holds. It is no secret, and is the same in every sandbox, so a snapshot's files stay valid.
pub(crate) fn placeholder(name: &str) -> String {
    format!("stockade-secret-{name}-placeholder")
}

/// Without what an editor or a shell adds.
pub(crate) fn trimmed(value: &str) -> &str {
    value.trim_start_matches('\u{feff}').trim()
}

pub(crate) fn secret_error(name: &str, why: impl Into<String>) -> Error {
    Error::policy(why.into()).with_field(format!("secrets.{name}"))
}

fn is_variable_name(name: &str) -> bool {
    is_word(name, b"_") && !name.starts_with(|first: char| first.is_ascii_digit())
}

fn is_word(text: &str, marks: &[u8]) -> bool {
    (1..=MAX_NAME).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte))
}

impl Policy {
    /// Gives every command the variable `name`, with a placeholder for `secret`, and allows the secret's hosts.
    #[must_use]
    pub fn secret(self, name: impl Into<String>, secret: Secret) -> Self {
        self.change(|rules| {
            secret.hosts.iter().for_each(|host| rules.network.add_target(host, Scope::Public));
            rules.secrets.insert(name.into(), secret);
        })
    }

    /// By the name of the guest's variable.
    #[doc(hidden)]
    pub fn secrets(&self) -> &BTreeMap<String, Secret> {
        &self.0.secrets
    }

    /// Whether adding `secret` would allow no further host.
    #[doc(hidden)]
    pub fn allows_hosts_of(&self, secret: &Secret) -> bool {
        secret.hosts.iter().all(|host| self.0.network.lists(host))
    }

    /// Refuses a command's variable that would put a secret's value in the sandbox after all.
    pub(crate) fn check_no_secret(&self, name: &OsStr, value: &OsStr) -> Result<()> {
        let is_it = |(own, secret): (&String, &Secret)| {
            (name == &**own || secret.variable().is_some_and(|variable| name == variable))
                && value != &*placeholder(own)
        };
        match self.0.secrets.iter().any(is_it) {
            true => Err(Error::request(format!("{name:?} is a secret, and the program would read it"))
                .with_hint("Leave that variable out: the program has a placeholder for it already")),
            false => Ok(()),
        }
    }

    /// For a copy that outlasts the caller's own.
    pub(crate) fn without_secrets(self) -> Self {
        self.change(|rules| rules.secrets.clear())
    }

    /// Whether the proxy decrypts the traffic to any host.
    pub(crate) fn intercepts_tls(&self) -> bool {
        !self.0.secrets.is_empty() || !self.request_rules().is_empty()
    }

    pub(super) fn check_secrets(&self) -> Result<()> {
        if self.0.secrets.len() > MAX_SECRETS {
            return Err(Error::too_large(format!("a policy has at most {MAX_SECRETS} secrets")));
        }
        for (name, secret) in &self.0.secrets {
            secret.check(name)?;
            if [name.as_str()].into_iter().chain(secret.variable()).any(|name| self.0.env.contains_key(name))
            {
                return Err(secret_error(
                    name,
                    "a variable of that name is set too, and the guest would read it",
                )
                .with_hint("Remove the variable"));
            }
            let shares_a_host = |other: &Secret| other.hosts.iter().any(|host| secret.hosts.contains(host));
            if self.0.secrets.values().any(|other| shares_a_host(other) && other.ca_file != secret.ca_file) {
                return Err(secret_error(name, "the secrets of one host need the same ca_file"));
            }
        }
        Ok(())
    }
}

/// A secret as a policy writes it.
#[doc(hidden)]
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SecretTable {
    env: Option<String>,
    file: Option<PathBuf>,
    hosts: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    headers: Vec<String>,
    ca_file: Option<PathBuf>,
}

impl SecretTable {
    pub(crate) fn located(self, name: &str, location: &dyn Location) -> Secret {
        let mut secret = match &self.file {
            Some(file) => Secret::from_file(location.absolute(file)),
            None => Secret::from_env(self.env.as_deref().unwrap_or(name)),
        };
        secret.error = self.env.and(self.file).map(|_| "give env or file, and not both".into());
        secret.ca_file = self.ca_file.map(|file| location.absolute(&file));
        self.headers.iter().fold(self.hosts.iter().fold(secret, Secret::host), Secret::header)
    }
}

impl From<&Secret> for SecretTable {
    fn from(secret: &Secret) -> Self {
        Self {
            env: secret.variable().map(String::from),
            file: secret.file().map(Path::to_owned),
            hosts: secret.hosts(),
            headers: secret.headers.clone(),
            ca_file: secret.ca_file.clone(),
        }
    }
}
