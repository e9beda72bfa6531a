//! Gives a sandbox the certificate authorities that the host trusts.
//!
//! What the system folders do not show is copied, not mounted, and only its certificates: a bundle may
//! hold a private key too.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::fs::paths::normalize;
use crate::wire::{Node, NodeKind};
use crate::{Error, Result};

/// Each names a bundle, or folders of them.
pub(super) const VARIABLES: [&str; 12] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
/// The system's own, which may be links to anywhere.
const STORES: [&str; 4] =
    ["/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/pki/tls/certs", "/etc/pki/tls/cert.pem"];
const COPIES: &str = "/etc/stockade/certificates";
const MAX_BYTES: usize = 4 << 20;
const MAX_LINKS: usize = 16;

/// The copies, and the variables that name them.
pub(crate) type Certificates = (Vec<Node>, Vec<(OsString, OsString)>);

pub(super) fn detect(system: &[Node], variable: impl Fn(&str) -> Option<OsString>) -> Result<Certificates> {
    collect(system, &STORES, variable)
}

/// Only those that a variable names, for a sandbox that has none of the host's files.
pub(super) fn named(variable: impl Fn(&str) -> Option<OsString>) -> Result<Certificates> {
    collect(&[], &[], variable)
}

fn collect(
    system: &[Node],
    stores: &[&str],
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Certificates> {
    let mut collector = Collector { system, copies: BTreeMap::new(), places: BTreeMap::new(), bytes: 0 };
    stores.iter().try_for_each(|store| collector.add_store(store.as_ref()))?;
    let mut env = Vec::new();
    for name in VARIABLES {
        let paths = variable(name).unwrap_or_default();
        let real = std::env::split_paths(&paths).filter_map(|path| path.canonicalize().ok());
        let places = real.map(|path| collector.place(path)).collect::<Result<Vec<_>>>()?;
        let value = std::env::join_paths(places).ok().filter(|value| !value.is_empty());
        env.extend(value.map(|value| (name.into(), value)));
    }
    let node = |(at, text): (PathBuf, String)| Node { at: at.into(), kind: NodeKind::File(text) };
    Ok((collector.copies.into_iter().map(node).collect(), env))
}

struct Collector<'a> {
    system: &'a [Node],
    copies: BTreeMap<PathBuf, String>,
    /// Where the guest finds each real path that a variable names.
    places: BTreeMap<PathBuf, PathBuf>,
    bytes: usize,
}

impl Collector<'_> {
    fn place(&mut self, real: PathBuf) -> Result<PathBuf> {
        if let Some(place) = self.places.get(&real) {
            return Ok(place.clone());
        }
        let mut place = real.clone();
        if self.dead_end(&real).is_none() {
            self.add_store(&real)?;
        } else {
            place = Path::new(COPIES).join(self.places.len().to_string());
            for file in files(&real) {
                let name = file.strip_prefix(&real).into_iter().flatten();
                self.copy(&file, place.iter().chain(name).collect())?;
            }
        }
        self.places.insert(real, place.clone());
        Ok(place)
    }

    /// Puts a copy wherever a link in `store` would lead a guest to nothing.
    fn add_store(&mut self, store: &Path) -> Result<()> {
        for file in files(store) {
            if let Some(end) = self.dead_end(&file).filter(|end| !self.copies.contains_key(end)) {
                self.copy(&file, end)?;
            }
        }
        Ok(())
    }

    /// Follows `path` as a guest would, to the first place that the sandbox does not have.
    fn dead_end(&self, path: &Path) -> Option<PathBuf> {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let is_shown = |node: &&Node| matches!(node.kind, NodeKind::Bind { .. } | NodeKind::Link(_));
            let Some(top) = self.system.iter().filter(is_shown).find(|node| path.starts_with(&node.at))
            else {
                return Some(path);
            };
            let shown = path.ancestors().take_while(|part| part.starts_with(&top.at));
            let (link, target) = shown.filter_map(|part| Some((part, part.read_link().ok()?))).last()?;
            path = normalize(&link.parent()?.join(target).join(path.strip_prefix(link).ok()?));
        }
        None
    }

    fn copy(&mut self, file: &Path, at: PathBuf) -> Result<()> {
        let mut bytes = Vec::new();
        // What this process cannot read, it does not trust either.
        let _ = std::fs::File::open(file)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        let text = only_certificates(&String::from_utf8_lossy(&bytes));
        self.bytes += text.len();
        if bytes.len().max(self.bytes) > MAX_BYTES {
            return Err(Error::too_large(format!("with {file:?}, the host's certificates are over 4 MiB"))
                .with_hint("Name a smaller bundle"));
        }
        if !text.is_empty() {
            self.copies.insert(at, text);
        }
        Ok(())
    }
}

/// The regular files in a folder, or the one that `path` is.
fn files(path: &Path) -> Vec<PathBuf> {
    let entries = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    entries.chain([path.into()]).filter(|path| path.is_file()).collect()
}

pub(crate) fn only_certificates(text: &str) -> String {
    let block = |rest: &str| {
        let (label, rest) = rest.split_once("-----")?;
        let (body, end) = rest.split_once("-----")?;
        let is_whole = end.starts_with(&format!("END {label}-----"));
        (is_whole && ["CERTIFICATE", "TRUSTED CERTIFICATE"].contains(&label))
            .then(|| format!("-----BEGIN {label}-----{body}-----END {label}-----\n"))
    };
    text.split("-----BEGIN ").skip(1).filter_map(block).collect()
}
