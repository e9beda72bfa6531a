//! `--file`, checked before anything runs, and the wording of `--out`'s errors.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use stockade::{Error, ErrorCode, Manifest, Result};

use crate::console::bad_request;
use crate::flags::flag;

/// Each path is copied into the workspace under its last component. A path without one, such as `.`, has its
/// contents copied.
pub fn manifest(paths: &[PathBuf]) -> Result<Manifest> {
    let mut taken = HashMap::new();
    paths.iter().try_fold(Manifest::new(), |manifest, path| {
        let real = fs::canonicalize(path).map_err(|cause| unreadable(path, &cause))?;
        let Some(name) = path.file_name() else { return Ok(manifest.copy(path, ".")) };
        match taken.insert(name, (path, real.clone())) {
            Some((other, other_real)) if other_real != real => {
                Err(bad_request(format!("{other:?} and {path:?} would both be {name:?} in the workspace"))
                    .with_field("--file")
                    .with_hint("Give their folders instead"))
            }
            _ => Ok(manifest.copy(path, name)),
        }
    })
}

/// Names the option in an error about its folder.
pub fn name_out_option(error: Error) -> Error {
    error.with_field("--out").reword(flag)
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    let code = match cause.kind() {
        io::ErrorKind::NotFound => ErrorCode::NotFound,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => ErrorCode::PermissionDenied,
        io::ErrorKind::NotADirectory => ErrorCode::NotAFolder,
        _ => ErrorCode::InvalidRequest,
    };
    Error::new(code, format!("cannot read {path:?}: {cause}")).with_field("--file")
}
