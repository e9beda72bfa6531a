//! The credentials that `docker login` stored, in `config.json` or with a credential helper.
//!
//! No error quotes the file or a helper's output.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustix::fs::OFlags;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::auth::Credentials;
use crate::error::excerpt;
use crate::fs::open::PathResolver;
use crate::image::reference::{DOCKER_HUB, canonical_registry};
use crate::image::source::blob::without_bom;
use crate::{Error, ErrorCode, Result};

/// Of the file, and of a helper's answer.
const MAX_BYTES: u64 = 1 << 20;
/// A helper may ask its user to unlock a key ring.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    auths: Option<BTreeMap<String, Entry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// `USER:PASSWORD` in base64.
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

pub(super) async fn find(registry: &str) -> Result<Option<Credentials>> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let folder = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")));
    let Some(path) = folder.map(|folder| folder.join("config.json")) else { return Ok(None) };
    let config = read(&path)?;
    let helper = entry_for(&config.cred_helpers, registry).or(config.creds_store.as_ref());
    if let Some(helper) = helper.filter(|helper| !helper.is_empty())
        && let Some(credentials) = ask_helper(helper, registry).await?
    {
        return Ok(Some(credentials));
    }
    let Some(entry) = entry_for(&config.auths, registry) else { return Ok(None) };
    let (user, password) = match entry {
        Entry { identitytoken, .. } if !identitytoken.is_empty() => {
            return Ok(Some(Credentials::RefreshToken(identitytoken.clone())));
        }
        Entry { auth, .. } if !auth.is_empty() => decode(auth).ok_or_else(|| {
            unusable(format!("in {path:?}, the `auth` of {registry} is not USER:PASSWORD in base64"))
        })?,
        Entry { username, password, .. } => (username.clone(), password.clone()),
    };
    Ok((!password.is_empty()).then_some(Credentials::Password { user, password }))
}

/// Whether `key`, which may be a URL, means `registry`.
pub(super) fn is_key_of(key: &str, registry: &str) -> bool {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    rest.split('/').next().and_then(|host| canonical_registry(host).ok()).is_some_and(|host| host == registry)
}

fn entry_for<'a, T>(entries: &'a Option<BTreeMap<String, T>>, registry: &str) -> Option<&'a T> {
    let entries = entries.as_ref()?;
    entries
        .get(registry)
        .or_else(|| entries.iter().find(|(key, _)| is_key_of(key, registry)).map(|(_, entry)| entry))
}

fn read(path: &Path) -> Result<Config> {
    let mut bytes = Vec::new();
    let opened = PathResolver::HOST.regular(path, OFlags::RDONLY);
    match opened.and_then(|(file, _)| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::file("read", path, cause)),
        Ok(length) if length as u64 > MAX_BYTES => Err(unusable(format!("{path:?} is over 1 MiB"))),
        _ if bytes.trim_ascii().is_empty() => Ok(Config::default()),
        _ => serde_json::from_slice(without_bom(&bytes)).map_err(|why| {
            unusable(format!("{path:?} is not Docker's configuration, at line {}", why.line()))
        }),
    }
}

fn decode(auth: &str) -> Option<(String, String)> {
    let text = String::from_utf8(STANDARD.decode(auth.trim()).ok()?).ok()?;
    // `echo USER:PASSWORD | base64` adds a line break.
    text.trim_end_matches(['\r', '\n']).split_once(':').map(|(user, password)| (user.into(), password.into()))
}

async fn ask_helper(name: &str, registry: &str) -> Result<Option<Credentials>> {
    let program = format!("docker-credential-{name}");
    let failed = |why: &dyn std::fmt::Display| unusable(format!("{} {why}", excerpt(&program)));
    if name.contains('/') {
        return Err(failed(&"is a path, and a credential helper needs to be on the PATH"));
    }
    let server = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry };
    let ran = tokio::time::timeout(HELPER_TIMEOUT, run_helper(&program, server)).await;
    let ran = ran.map_err(|_| failed(&format_args!("gave no answer in {HELPER_TIMEOUT:?}")))?;
    let (status, output) = ran.map_err(|cause| failed(&format_args!("cannot be run: {cause}")))?;
    // The protocol's own words for having none.
    if output.trim_ascii() == b"credentials not found in native keychain" {
        return Ok(None);
    }
    match serde_json::from_slice::<HelperAnswer>(&output) {
        _ if !status.success() => Err(failed(&format_args!("ended with {status}"))),
        Ok(answer) if answer.secret.is_empty() => Ok(None),
        Ok(answer) if answer.username == "<token>" => Ok(Some(Credentials::RefreshToken(answer.secret))),
        Ok(answer) => Ok(Some(Credentials::Password { user: answer.username, password: answer.secret })),
        Err(_) => Err(failed(&"did not print a Username and a Secret")),
    }
}

async fn run_helper(program: &str, server: &str) -> io::Result<(std::process::ExitStatus, Vec<u8>)> {
    let mut command = tokio::process::Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let (mut child, mut output) = (command.spawn()?, Vec::new());
    if let Some(mut stdin) = child.stdin.take() {
        // A helper with one answer may exit without reading.
        let _ = stdin.write_all(server.as_bytes()).await;
    }
    if let Some(stdout) = child.stdout.take() {
        stdout.take(MAX_BYTES).read_to_end(&mut output).await?;
    }
    Ok((child.wait().await?, output))
}

fn unusable(cause: String) -> Error {
    Error::new(ErrorCode::PermissionDenied, cause)
}
