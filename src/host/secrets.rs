//! Reads the values of a policy's secrets, and the certificates that their hosts are verified against.
//!
//! No error repeats a value, or any part of one.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use super::Folder;
use crate::policy::secrets::{Provider, SecretSource, SecretTable, secret_error};
use crate::{Error, Policy, Result, Secret};

const MAX_VALUE: usize = 8 << 10;
const MAX_CA_FILE: usize = 1 << 20;

/// A secret whose variable and files have been read.
#[derive(Debug, Clone)]
pub(crate) struct LoadedSecret {
    pub name: String,
    pub secret: Secret,
    pub provider: Provider,
}

impl Policy {
    pub(crate) fn load_secrets(&self) -> Result<Arc<[LoadedSecret]>> {
        if self.intercepts_tls() && !cfg!(feature = "secrets") {
            return Err(Error::policy("this build has no secrets and no network rules")
                .with_hint("Build Stockade with its \"secrets\" feature"));
        }
        self.check_rule_hosts()?;
        let load = |(name, secret): (&String, &Secret)| {
            secret.file().into_iter().try_for_each(|file| self.check_hides(name, file))?;
            let value = secret.read(name)?;
            let provider = match &secret.source {
                SecretSource::Provider(provider) => provider.clone(),
                _ => Provider(Arc::new(move |_| value.clone())),
            };
            let secret = match secret.ca_path().filter(|_| secret.roots.is_none()) {
                Some(file) => secret.clone().with_ca_pem(name, &read_file(name, file, MAX_CA_FILE)?)?,
                None => secret.clone(),
            };
            Ok(LoadedSecret { name: name.clone(), secret, provider })
        };
        self.secrets().iter().map(load).collect()
    }

    /// Refuses a secret's file that a guest could read, or could have linked to another.
    #[doc(hidden)]
    pub fn check_hides(&self, name: &str, file: &Path) -> Result<()> {
        let sources = self
            .mounts()
            .iter()
            .map(|mount| mount.source.canonicalize().unwrap_or_else(|_| mount.source.clone()));
        let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
        // Each step of the way counts, so that no link in a mount chooses the file.
        let steps = file.ancestors().map(|step| step.canonicalize().unwrap_or_else(|_| step.into()));
        let steps = Vec::from_iter(steps);
        sources.into_iter().find(|source| steps.iter().any(|step| step.starts_with(source))).map_or(
            Ok(()),
            |source| {
                Err(secret_error(
                    name,
                    format!("a guest could read or replace {file:?}, since {source:?} is mounted"),
                )
                .with_hint("Move the file out of it"))
            },
        )
    }
}

impl SecretTable {
    /// The secret `name`, from a file in `folder`.
    pub fn into_secret(self, name: &str, folder: &Path) -> Secret {
        self.located(name, &Folder::new(folder))
    }
}

impl Secret {
    /// The value at present, which is `None` only if a provider has withdrawn it.
    #[doc(hidden)]
    pub fn read(&self, name: &str) -> Result<Option<String>> {
        let bytes = match &self.source {
            SecretSource::Variable(variable) => std::env::var_os(variable)
                .ok_or_else(|| {
                    secret_error(name, format!("the variable {variable} is not set")).with_hint("Export it")
                })?
                .into_encoded_bytes(),
            SecretSource::File(file) => read_file(name, file, MAX_VALUE)?,
            SecretSource::Provider(provider) => {
                let Some(value) = self.hosts().first().and_then(|host| provider.0(host)) else {
                    return Ok(None);
                };
                value.into()
            }
        };
        Self::parse_value(name, &bytes).map(Some)
    }

    /// With the text of its `ca_file`, which is then not read again.
    #[doc(hidden)]
    pub fn with_ca_pem(mut self, name: &str, pem: &[u8]) -> Result<Self> {
        match self.roots.insert(certificates_in(pem)).is_empty() {
            true => Err(secret_error(name, "its ca_file has no certificate").with_hint("Give a PEM file")),
            false => Ok(self),
        }
    }

    /// A value as a variable or a file holds it.
    #[doc(hidden)]
    pub fn parse_value(name: &str, bytes: &[u8]) -> Result<String> {
        let text = String::from_utf8_lossy(bytes);
        let why = match text.trim_start_matches('\u{feff}').trim() {
            "" => "its value is empty",
            value if value.len() > MAX_VALUE => "its value is over 8 KiB",
            value if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
                "its value has a space, a line break or a character that is not ASCII. Give the key alone"
            }
            value => return Ok(value.into()),
        };
        Err(secret_error(name, why))
    }
}

fn read_file(name: &str, path: &Path, limit: usize) -> Result<Vec<u8>> {
    let read = || {
        // Without O_NONBLOCK, opening a FIFO would wait for a writer.
        let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(std::io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        match file.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
            true => Err(std::io::Error::other(format!("it is over {} KiB", limit >> 10))),
            false => Ok(bytes),
        }
    };
    read().map_err(|cause| secret_error(name, Error::file("read", path, cause).to_string()))
}

#[cfg(feature = "secrets")]
fn certificates_in(pem: &[u8]) -> Vec<Vec<u8>> {
    use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};

    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    CertificateDer::pem_slice_iter(pem).map_while(Result::ok).map(|der| der.to_vec()).collect()
}

#[cfg(not(feature = "secrets"))]
fn certificates_in(_: &[u8]) -> Vec<Vec<u8>> {
    Vec::new()
}
