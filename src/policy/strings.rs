//! What `execve` takes as an argument or a variable.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::{Error, Result};

/// The kernel's limit on one argument or variable, less its terminator.
const MAX_STRING: usize = (128 << 10) - 1;

pub(crate) fn check_variable(name: &OsStr, value: &OsStr) -> Result<()> {
    check_string("a variable's name", name, 0)?;
    if name.is_empty() || name.as_bytes().contains(&b'=') {
        return Err(Error::request(format!(
            "{name:?} cannot name a variable: a name is not empty and has no \"=\""
        )));
    }
    check_string(&format!("the variable {name:?}"), value, name.len() + 1)
}

pub(crate) fn check_string(what: &str, string: &OsStr, prefix: usize) -> Result<()> {
    if string.len() + prefix > MAX_STRING {
        return Err(Error::too_large(format!(
            "{what} is 128 KiB or longer: pass the data on stdin or in a file"
        )));
    }
    if string.as_bytes().contains(&0) {
        return Err(Error::request(format!(
            "{what} holds a NUL byte: pass binary data on stdin or in a file"
        )));
    }
    Ok(())
}
