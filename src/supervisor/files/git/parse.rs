//! The texts that name a repository or a revision. Pure: nothing here looks at a file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::fs::paths;
use crate::policy::network::Target;
use crate::{Error, Result};

const MAX_REVISION: usize = 255;
const MAX_URL: usize = 2048;

pub(crate) enum Location {
    Host(PathBuf),
    /// An HTTP or HTTPS URL with no secret in it, and its server.
    Remote(String, Target),
}

/// No error repeats a URL, which may hold a password.
pub(crate) fn location(repository: &OsStr) -> Result<Location> {
    let url = repository.to_str().unwrap_or_default();
    let (rest, port) = match url.split_once("://") {
        Some(("http", rest)) => (rest, 80),
        Some(("https", rest)) => (rest, 443),
        _ => return local_path(repository).map(Location::Host),
    };
    let refuse = |why| Error::request(format!("cannot use the remote repository's URL: {why}"));
    let server = rest.split('/').next().unwrap_or_default();
    if server.contains('@') || rest.contains(['?', '#']) {
        return Err(refuse("a guest could read its credentials or its query")
            .with_hint("Leave them out, and give the key to the proxy, as with --secret"));
    }
    if url.len() > MAX_URL || !url.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(
            refuse("it has at most 2048 characters of ASCII, and no space").with_hint("Use percent-encoding")
        );
    }
    Ok(Location::Remote(url.into(), Target::parse(server, Some(port)).map_err(refuse)?))
}

/// The path for a path or a `file://` URL.
fn local_path(repository: &OsStr) -> Result<PathBuf> {
    let text = repository.as_bytes();
    let url = text.strip_prefix(b"file://").map(|rest| rest.strip_prefix(b"localhost").unwrap_or(rest));
    // As for git, a colon before the first slash makes it a URL or a host's name.
    let is_remote = text.iter().take_while(|byte| **byte != b'/').any(|byte| *byte == b':');
    let path = match url {
        Some(path) if path.starts_with(b"/") => {
            OsString::from_vec(percent_encoding::percent_decode(path).collect())
        }
        _ if is_remote => {
            return Err(Error::request("a remote repository needs an https:// or http:// URL")
                .with_hint("Or clone it on the host, and give its path"));
        }
        _ => repository.into(),
    };
    paths::check_limits(path.as_ref())?;
    Ok(path.into())
}

/// Git would take a leading dash for an option.
pub(crate) fn check_revision(revision: &str) -> Result<()> {
    if revision.len() > MAX_REVISION {
        return Err(Error::too_large(format!("a revision has at most {MAX_REVISION} bytes"))
            .with_hint("Give the commit's id"));
    }
    if revision.is_empty() || revision.starts_with('-') || revision.contains(char::is_control) {
        return Err(Error::request(format!("cannot use the revision {revision:?}"))
            .with_hint("Give a branch, a tag or a commit"));
    }
    Ok(())
}

/// The path in one of the one-line files that tie a linked work tree to its repository.
pub(crate) fn pointer<'a>(text: &'a [u8], prefix: &str) -> Option<&'a Path> {
    let path = Path::new(OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end()));
    paths::check_limits(path).ok().map(|()| path)
}
