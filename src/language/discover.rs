//! Finds the first of a language's toolchains that this host has.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::definition::{AtLeast, Definition, ToolchainDefinition};
use super::mounts::ToolchainMounts;
use super::template::Values;
use super::{pattern, unavailable, version_managers};
use crate::Result;
use crate::wire::Node;

/// On every guest's `PATH`, and searched last, for a caller that has no `PATH` of its own.
const STANDARD_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];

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
pub(super) struct FoundToolchain {
    /// Which of the definition's toolchains this is.
    pub choice: usize,
    pub program: PathBuf,
    pub values: Values,
    /// Changes when the toolchain does.
    pub fingerprint: String,
    pub toolchain: Toolchain,
}

/// A toolchain, or what this host lacks for it.
type Attempt = Result<FoundToolchain, String>;

pub(super) fn find(definition: &Definition) -> Result<FoundToolchain> {
    let folders = folders_of(definition);
    let mut lacks = Vec::new();
    for (index, choice) in definition.toolchain.iter().enumerate() {
        match attempt(index, choice, &folders)? {
            Ok(found) => return Ok(found),
            Err(lack) if lacks.contains(&lack) => {}
            Err(lack) => lacks.push(lack),
        }
    }
    let fix = definition.install.as_deref().unwrap_or("install it, and put its folder on PATH");
    Err(unavailable(lacks.join("; ")).with_host_fix(fix))
}

fn attempt(index: usize, choice: &ToolchainDefinition, folders: &[PathBuf]) -> Result<Attempt> {
    let Some(program) = locate(&choice.program, folders)? else {
        return Ok(Err(format!("found no {}", choice.program.join(" or "))));
    };
    let (mut mounts, mut values) = (ToolchainMounts::default(), Values::default());
    let real = mounts.program(&program)?;
    values.set("program", &program);
    values.set("bin", real.parent().unwrap_or(&real));
    let mut programs = vec![program.clone()];
    for name in &choice.needs {
        let Some(needed) = locate(std::slice::from_ref(name), folders)? else {
            return Ok(Err(format!("found no {name}")));
        };
        mounts.program(&needed)?;
        values.set(name, &needed);
        programs.push(needed);
    }
    if let Some(floor) = choice.at_least.as_ref().filter(|floor| !reaches(floor, &values)) {
        return Ok(Err(format!("{program:?} is older than version {}", floor.version)));
    }
    let mut parts = programs.clone();
    for (name, template) in &choice.newest {
        let wanted = values.text(template);
        let Some(path) = pattern::newest(wanted.as_ref()) else {
            return Ok(Err(format!("found no {wanted:?}")));
        };
        parts.push(path.clone());
        values.set(name, path);
    }
    for (name, template) in &choice.every {
        values.set_list(name, pattern::matches(values.text(template).as_ref()));
    }
    values.argv(&choice.mount).iter().try_for_each(|path| mounts.path(path.as_ref()))?;
    let toolchain =
        Toolchain { nodes: mounts.into_nodes(), path: path_of(&programs), env: values.env(&choice.env) };
    Ok(Ok(FoundToolchain {
        choice: index,
        program,
        values,
        fingerprint: parts.iter().map(stamp).collect(),
        toolchain,
    }))
}

fn stamp(path: &PathBuf) -> String {
    format!("{path:?} {:?}\n", path.metadata().ok().map(|found| (found.len(), found.mtime())))
}

/// The first folder that has any of the names wins, as a venv's `python` does over the system's `python3`.
pub(super) fn locate(names: &[String], folders: &[PathBuf]) -> Result<Option<PathBuf>> {
    let candidates = folders.iter().flat_map(|folder| names.iter().map(move |name| (folder, name)));
    candidates
        .map(|(folder, name)| version_managers::resolve(folder, name))
        .find_map(Result::transpose)
        .transpose()
}

/// Relative folders are left out: the working directory may hold the untrusted code.
pub(super) fn folders_of(definition: &Definition) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for entry in definition.search.as_deref().unwrap_or(&["$PATH".to_owned()]) {
        let Some(entry) = entry.strip_prefix('$') else {
            folders.extend(pattern::matches(entry.as_ref()));
            continue;
        };
        match entry.split_once('/') {
            Some((variable, rest)) => {
                folders.extend(
                    version_managers::folder_in(variable)
                        .iter()
                        .flat_map(|top| pattern::matches(&top.join(rest))),
                );
            }
            None => folders.extend(env::split_paths(&env::var_os(entry).unwrap_or_default())),
        }
    }
    folders.retain(|folder| folder.is_absolute());
    folders.extend(STANDARD_PATH.map(PathBuf::from));
    folders
}

fn reaches(floor: &AtLeast, values: &Values) -> bool {
    let text = version_managers::settings(values.text(&floor.file).as_ref());
    let number = text.split_once(&floor.after).and_then(|(_, rest)| {
        rest.split(|c: char| !c.is_ascii_digit()).find(|run| !run.is_empty())?.parse::<u64>().ok()
    });
    number.is_some_and(|number| number >= floor.version)
}

fn path_of(programs: &[PathBuf]) -> Vec<PathBuf> {
    let folders = programs.iter().filter_map(|program| program.parent());
    let is_standard = |folder: &Path| STANDARD_PATH.iter().any(|standard| folder == Path::new(standard));
    let mut path: Vec<_> = folders.filter(|folder| !is_standard(folder)).map(Path::to_owned).collect();
    path.dedup();
    path
}
