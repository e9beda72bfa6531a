//! `--env`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use stockade::Result;

use crate::console::bad_request;

/// The name and value of `NAME=VALUE`. A bare `NAME` has the caller's own value.
pub fn resolve(variable: &OsStr) -> Result<(&OsStr, OsString)> {
    let mut parts = variable.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().unwrap_or_default();
    let value = parts.next().map(OsString::from).or_else(|| std::env::var_os(name)).ok_or_else(|| {
        bad_request(format!("{name:?} is not set in your environment"))
            .with_field("--env")
            .with_hint("Export it, or write NAME=VALUE")
    })?;
    Ok((name, value))
}
