//! Reads the values of a policy's secrets, and the certificates that their hosts are verified against.
//!
//! No error repeats a value, or any part of one.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Folder, system_nodes};
use crate::fs::host_paths::resolve;
use crate::policy::secrets::{Provider, SecretSource, SecretTable, secret_error, trimmed};
use crate::wire::{Access, Node, NodeKind};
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
    /// For a sandbox with these files.
    pub(crate) fn load_secrets(&self, nodes: &[Node]) -> Result<Arc<[LoadedSecret]>> {
        if self.intercepts_tls() && !cfg!(feature = "secrets") {
            return Err(Error::policy("this build has no secrets and no network rules")
                .with_hint("Build Stockade with its \"secrets\" feature"));
        }
        self.check_rule_hosts()?;
        let load = |(name, secret): (&String, &Secret)| {
            // What was read ahead was checked then.
            let ca_file = secret.ca_path().filter(|_| secret.roots.is_none());
            check_files(name, secret.file(), ca_file, bound_folders(nodes))?;
            let value = secret.read(name)?;
            let provider = match &secret.source {
                SecretSource::Provider(provider) => provider.clone(),
                _ => Provider(Arc::new(move |_| value.clone())),
            };
            let secret = match ca_file {
                Some(file) => secret.clone().with_ca_pem(name, &read_file(name, file, MAX_CA_FILE)?)?,
                None => secret.clone(),
            };
            Ok(LoadedSecret { name: name.clone(), secret, provider })
        };
        self.secrets().iter().map(load).collect()
    }

    /// Refuses a secret whose files a guest of this policy could read or change, by its mounts or the system's.
    #[doc(hidden)]
    pub fn check_hides(&self, name: &str, secret: &Secret) -> Result<()> {
        if secret.file().or(secret.ca_path()).is_none() {
            return Ok(());
        }
        let own = self.mounts().iter().map(|mount| (real_path(&mount.source), mount.access));
        check_files(name, secret.file(), secret.ca_path(), own.chain(bound_folders(&system_nodes()?)))
    }

    /// Refuses to copy a host path that holds a secret's file into a sandbox.
    pub(crate) fn check_copy(&self, source: &Path) -> Result<()> {
        let mut files = self.secrets().iter().filter_map(|(name, secret)| Some((name, secret.file()?)));
        files.find(|(_, file)| real_path(file).starts_with(real_path(source))).map_or(
            Ok(()),
            |(name, file)| {
                Err(Error::request(format!(
                    "cannot copy {source:?}: the guest would read the secret {name} in {file:?}"
                ))
                .with_hint("Keep that file elsewhere"))
            },
        )
    }
}

fn bound_folders(nodes: &[Node]) -> impl Iterator<Item = (PathBuf, Access)> {
    nodes.iter().filter_map(|node| match &node.kind {
        NodeKind::Bind { source, access, .. } => Some((source.into(), *access)),
        _ => None,
    })
}

/// `mounts` are the real paths that a guest sees.
fn check_files(
    name: &str,
    file: Option<&Path>,
    ca_file: Option<&Path>,
    mounts: impl Iterator<Item = (PathBuf, Access)>,
) -> Result<()> {
    let (mut all, mut writable) = (Vec::new(), Vec::new());
    for (source, access) in mounts {
        writable.extend(access.is_writable().then(|| source.clone()));
        all.push(source);
    }
    for (file, folders, what) in [(file, &all, "read"), (ca_file, &writable, "change")] {
        let Some(file) = file else { continue };
        let file = std::path::absolute(file).unwrap_or_else(|_| file.into());
        let real = match file.symlink_metadata() {
            // The service reads such a file through the descriptor that it opened as root.
            Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => file.clone(),
            _ => resolve(&file, &writable).map_err(|why| secret_error(name, why))?,
        };
        if let Some(folder) = folders.iter().find(|folder| real.starts_with(folder)) {
            return Err(secret_error(
                name,
                format!("a guest could {what} {file:?}, since it has {folder:?}"),
            )
            .with_hint("Move the file out of there"));
        }
    }
    Ok(())
}

fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

/// A name with small letters may be the key itself, given by mistake.
fn unset(name: &str, variable: &str) -> Error {
    match variable.contains(|letter: char| letter.is_ascii_lowercase()) {
        true => Error::policy("a secret's variable is not set")
            .with_hint("Export it, and give its name and not its value")
            .with_field("secrets"),
        false => secret_error(name, format!("the variable {variable} is not set")).with_hint("Export it"),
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
            SecretSource::Variable(variable) => {
                std::env::var_os(variable).ok_or_else(|| unset(name, variable))?.into_encoded_bytes()
            }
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
        let why = match trimmed(&text) {
            "" => "its value is empty",
            value if value.strip_prefix(name).is_some_and(|rest| rest.starts_with('=')) => {
                "its value starts with its name. Give the key alone"
            }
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
