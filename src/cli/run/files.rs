//! `--file` and `--out`, both checked before anything runs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use stockade::{Error, ErrorCode, Manifest, Result, Sandbox};

use crate::console::bad_request;

/// Each path goes into the workspace under its last name. A folder such as `.` gives its contents.
pub fn manifest(paths: &[PathBuf]) -> Result<Manifest> {
    let mut taken = HashMap::new();
    paths.iter().try_fold(Manifest::new(), |manifest, path| {
        let real = fs::canonicalize(path).map_err(|cause| unusable("--file: cannot read", path, &cause))?;
        let Some(name) = path.file_name() else { return Ok(manifest.copy(path, ".")) };
        match taken.insert(name, (path, real.clone())) {
            Some((other, other_real)) if other_real != real => Err(bad_request(format!(
                "--file: {other:?} and {path:?} would both be {name:?} in the workspace. Give their folders instead"
            ))),
            _ => Ok(manifest.copy(path, name)),
        }
    })
}

/// The real path of a folder that could be written to before the run.
pub struct OutFolder(PathBuf);

impl OutFolder {
    pub fn prepare(path: &Path) -> Result<Self> {
        let prepare = || {
            fs::create_dir_all(path).map_err(|cause| match cause.kind() {
                io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
                _ => cause,
            })?;
            // Only a real write tells: root passes every check of permissions.
            let trial = path.join(format!(".stockade-{:016x}", random()));
            File::create_new(&trial)?;
            fs::remove_file(trial)?;
            fs::canonicalize(path)
        };
        prepare().map(Self).map_err(|cause| unusable("--out: cannot write in", path, &cause))
    }

    pub async fn fill(&self, sandbox: &Sandbox) -> Result<()> {
        // Through `--rw`, the guest may have put a link on the way. It is dead by now.
        if !fs::canonicalize(&self.0).is_ok_and(|real| real == self.0) {
            return Err(bad_request(format!(
                "--out: {:?} was removed or replaced during the run, so nothing was copied. \
                 Choose a folder that the program cannot write",
                self.0
            )));
        }
        sandbox.export(&self.0).await.map(drop)
    }
}

fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}

fn unusable(what: &str, path: &Path, cause: &io::Error) -> Error {
    let code = match cause.kind() {
        io::ErrorKind::NotFound => ErrorCode::NotFound,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => ErrorCode::PermissionDenied,
        _ => ErrorCode::InvalidRequest,
    };
    Error::new(code, format!("{what} {path:?}: {cause}"))
}
