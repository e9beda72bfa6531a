//! The host's own pip, npm, NuGet and cargo settings, read as files and variables.
//!
//! No relative path counts, and no project's or venv's file: those may lie beside the untrusted code.
//! A file that is there and cannot be used is an error. It may name a private index, and whoever has
//! taken that index's package names on the public one would get to run code.

mod cargo;
mod npm;
mod nuget;
mod pip;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::PackageSources;
use crate::egress::only_certificates;
use crate::policy::packages::{Manager, PackageSource};
use crate::{Error, Result};

const MAX_FILE: usize = 2 << 20;
const MAX_SOURCES: usize = 32;

type Settings = BTreeMap<String, String>;

pub(crate) struct HostSettings {
    /// The caller's environment.
    variables: BTreeMap<String, OsString>,
    /// What `/etc` and `/usr` are beneath.
    root: PathBuf,
    /// Node.js's executable, beside which npm keeps files.
    node: fn(&Self) -> Option<PathBuf>,
}

impl HostSettings {
    pub fn new() -> Self {
        let named = |(name, value): (OsString, _)| Some((name.into_string().ok()?, value));
        Self {
            variables: std::env::vars_os().filter_map(named).collect(),
            root: "/".into(),
            node: |_| npm::node(),
        }
    }

    /// `chosen` is the operator's index, which stands in for all of the host's.
    pub fn sources(&self, manager: Manager, chosen: Option<&PackageSource>) -> Result<PackageSources> {
        let found = match chosen {
            Some(source) => Ok(PackageSources {
                list: vec![(manager.role(source).into(), source.clone())],
                // Naming an index is how an operator bypasses broken settings, so an error here is ignored.
                // Without the certificates, TLS only trusts less.
                certificates: self.certificates(manager).unwrap_or_default(),
                ..PackageSources::default()
            }),
            None => self.own_sources(manager),
        };
        found.map_err(|why| {
            Error::policy(format!("cannot use this host's {manager} settings: {why}"))
                .with_hint(format!("Correct them, or set packages.{manager} in a policy"))
        })
    }

    fn own_sources(&self, manager: Manager) -> Result<PackageSources, String> {
        let sources = match manager {
            Manager::Pip => pip::sources(self),
            Manager::Npm => npm::sources(self),
            Manager::Nuget => nuget::sources(self),
            Manager::Cargo => cargo::sources(self),
        }?;
        if sources.list.len() > MAX_SOURCES {
            return Err(format!("they name more than {MAX_SOURCES} sources"));
        }
        Ok(PackageSources { certificates: self.certificates(manager)?, ..sources })
    }

    fn certificates(&self, manager: Manager) -> Result<String, String> {
        let named = match manager {
            Manager::Pip => pip::settings(self)?.remove("cert"),
            Manager::Npm => npm::settings(self)?.remove("cafile"),
            Manager::Nuget => None,
            Manager::Cargo => cargo::certificates(self)?,
        };
        let Some(file) = named.map(|file| self.path(&file)).filter(|file| file.is_file()) else {
            return Ok(String::new());
        };
        Ok(only_certificates(&String::from_utf8_lossy(&read_bytes(&file)?.unwrap_or_default())))
    }

    /// Those that are not empty. One that is not UTF-8 stays, to be refused as a URL.
    fn variables(&self) -> impl Iterator<Item = (&str, String)> {
        let set = self.variables.iter().filter(|(_, value)| !value.is_empty());
        set.map(|(name, value)| (name.as_str(), value.to_string_lossy().into()))
    }

    /// Fills in the variables that are set.
    fn expanded(&self, text: &str, open: &str, close: char) -> String {
        let fill = |text: String, (name, value): (_, &OsString)| {
            text.replace(&format!("{open}{name}{close}"), &value.to_string_lossy())
        };
        if text.contains(open) { self.variables.iter().fold(text.into(), fill) } else { text.into() }
    }

    /// A setting's path, which may start with `~/`.
    fn path(&self, text: &str) -> PathBuf {
        text.strip_prefix("~/").map_or_else(|| text.into(), |rest| self.home().join(rest))
    }

    /// The absolute path in a variable.
    fn folder(&self, name: &str) -> Option<PathBuf> {
        self.variables.get(name).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    fn home(&self) -> PathBuf {
        self.folder("HOME").or_else(std::env::home_dir).unwrap_or_default()
    }

    fn config(&self) -> PathBuf {
        self.folder("XDG_CONFIG_HOME").unwrap_or_else(|| self.home().join(".config"))
    }
}

/// The file that a setting names. To pass over a relative one would be to pass over its index.
fn named_file(setting: &str, file: PathBuf) -> Result<PathBuf, String> {
    if file.is_absolute() { Ok(file) } else { Err(format!("{setting} has to be an absolute path")) }
}

/// The text of a file, or `None` if there is no such file.
fn read(file: &Path) -> Result<Option<String>, String> {
    let Some(bytes) = read_bytes(file)? else { return Ok(None) };
    // UTF-16 with no byte-order mark is valid UTF-8, with a NUL beside each letter.
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    Ok(Some(
        text.ok_or_else(|| unusable(file, "it is not UTF-8 text"))?.trim_start_matches('\u{feff}').into(),
    ))
}

fn read_bytes(file: &Path) -> Result<Option<Vec<u8>>, String> {
    if !is_there(file)? {
        return Ok(None);
    }
    let read = || {
        if fs::canonicalize(file)? == Path::new("/dev/null") {
            return Ok(None);
        }
        // Opening a FIFO would wait for its writer.
        if !fs::metadata(file)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        match File::open(file)?.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes)? {
            ..=MAX_FILE => Ok(Some(bytes)),
            _ => Err(io::Error::other(format!("it is over {} MiB", MAX_FILE >> 20))),
        }
    };
    read().map_err(|cause| unusable(file, cause))
}

/// A link that leads nowhere is there: its target may be a secret that was not mounted.
fn is_there(path: &Path) -> Result<bool, String> {
    if !path.is_absolute() {
        return Ok(false);
    }
    match fs::symlink_metadata(path) {
        Ok(_) => Ok(true),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        Err(cause) => Err(unusable(path, cause)),
    }
}

/// `why` never quotes the file, which may hold credentials.
fn unusable(file: &Path, why: impl Display) -> String {
    format!("{file:?}: {why}")
}

#[cfg(test)]
mod tests;
