//! The texts that name a repository or a revision. Pure: nothing here looks at a file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::workspace::names;
use crate::{Error, Result};

const MAX_REVISION: usize = 255;

/// The path for a path or a `file://` URL. No error repeats a URL, which may hold a password.
pub(crate) fn local_path(repository: &OsStr) -> Result<PathBuf> {
    let text = repository.as_bytes();
    let url = text.strip_prefix(b"file://").map(|rest| rest.strip_prefix(b"localhost").unwrap_or(rest));
    // As for git, a colon before the first slash makes it a URL or a host's name.
    let is_remote = text.iter().take_while(|byte| **byte != b'/').any(|byte| *byte == b':');
    let path = match url {
        Some(path) if path.starts_with(b"/") => {
            OsString::from_vec(percent_encoding::percent_decode(path).collect())
        }
        _ if is_remote => {
            return Err(Error::request(
                "cannot clone a remote repository. Clone it on the host, and give its path or its file:// URL",
            ));
        }
        _ => repository.into(),
    };
    names::check_form(path.as_ref())?;
    Ok(path.into())
}

/// Git would take a leading dash for an option.
pub(crate) fn check_revision(revision: &str) -> Result<()> {
    if revision.len() > MAX_REVISION {
        return Err(Error::too_large(format!(
            "a revision has at most {MAX_REVISION} bytes. Give the commit's id"
        )));
    }
    if revision.is_empty() || revision.starts_with('-') || revision.contains(char::is_control) {
        return Err(Error::request(format!(
            "cannot use the revision {revision:?}. Give a branch, a tag or a commit"
        )));
    }
    Ok(())
}

/// The path in one of the one-line files that tie a linked work tree to its repository.
pub(crate) fn pointer<'a>(text: &'a [u8], prefix: &str) -> Option<&'a Path> {
    let path = Path::new(OsStr::from_bytes(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end()));
    names::check_form(path).ok().map(|()| path)
}
