//! A language's toolchain on this host, with what a sandbox needs in order to run it.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::definition::Definition;
use super::mounts::ToolchainMounts;
use super::{unavailable, version_managers};
use crate::Result;
use crate::discovery::{Found, STANDARD_PATH, System, pattern};
use crate::wire::Node;

/// What a toolchain adds to a sandbox.
#[derive(Debug, Clone, Default)]
pub(crate) struct Toolchain {
    pub nodes: Vec<Node>,
    /// Goes in front of the guest's `PATH`.
    pub path: Vec<PathBuf>,
    /// Applies to every command.
    pub env: Vec<(OsString, OsString)>,
}

#[derive(Debug, Clone)]
pub(super) struct HostToolchain {
    pub found: Arc<Found>,
    pub program: PathBuf,
    /// Changes when the toolchain does.
    pub fingerprint: String,
    pub toolchain: Toolchain,
}

/// Its files are the operator's, so a search of them has no limit.
pub(super) struct Host;

impl System for Host {
    fn variable(&self, name: &str) -> Option<OsString> {
        std::env::var_os(name)
    }

    fn program(&self, folder: &Path, name: &str) -> Result<Option<PathBuf>> {
        version_managers::resolve(folder, name)
    }

    fn count_step(&self) -> Result<()> {
        Ok(())
    }
}

pub(super) fn find(definition: &Definition) -> Result<HostToolchain> {
    let fix = definition.install.as_deref().unwrap_or("install it, and put its folder on PATH");
    let found = definition.query().find(&Host)?.map_err(|lacks| unavailable(lacks).with_host_fix(fix))?;
    let (choice, values) = (&definition.toolchain[found.choice], &found.values);
    let mut mounts = ToolchainMounts::default();
    found.programs.iter().try_for_each(|program| mounts.program(program.as_ref()).map(drop))?;
    values.argv(&choice.mount).iter().try_for_each(|path| mounts.path(path.as_ref()))?;
    let newest = choice.newest.keys().map(|name| values.get(name));
    Ok(HostToolchain {
        program: values.get("program").into(),
        fingerprint: found
            .programs
            .iter()
            .cloned()
            .chain(newest)
            .chain(values.argv(&choice.depends_on))
            .map(stamp)
            .collect(),
        toolchain: Toolchain {
            nodes: mounts.into_nodes(),
            path: path_of(&found),
            env: values.env(&choice.env),
        },
        found: found.into(),
    })
}

/// The newest host path that matches.
pub(super) fn newest(pattern: &Path) -> Option<PathBuf> {
    pattern::matches(&Host, pattern).ok()?.into_iter().next()
}

fn stamp(path: OsString) -> String {
    format!("{path:?} {:?}\n", Path::new(&path).metadata().ok().map(|found| (found.len(), found.mtime())))
}

/// The folders of the programs, apart from the system's.
pub(super) fn path_of(found: &Found) -> Vec<PathBuf> {
    let folders = found.programs.iter().filter_map(|program| Path::new(program).parent());
    let is_standard = |folder: &Path| STANDARD_PATH.iter().any(|standard| folder == Path::new(standard));
    let mut path: Vec<_> = folders.filter(|folder| !is_standard(folder)).map(Path::to_owned).collect();
    path.dedup();
    path
}
