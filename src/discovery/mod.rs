//! Finds a language's toolchain among the files that this process sees.
//!
//! The supervisor runs this for the host, and a worker runs it for an image. A [`System`] is what differs between
//! the two. Nothing is executed.

pub(crate) mod pattern;
pub(crate) mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use self::template::Values;
use crate::Result;
use crate::fs::open::PathResolver;

/// On every guest's `PATH`, and searched last, for a caller that has no `PATH` of its own.
pub(crate) const STANDARD_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];
/// The most bytes of one [`Outcome`] from a worker.
pub(crate) const MAX_ANSWER: usize = 256 << 10;
/// Settings files are small; no more than this is read of one.
const MAX_SETTINGS: u64 = 64 << 10;

/// The host, or a sandbox.
pub(crate) trait System {
    fn variable(&self, name: &str) -> Option<OsString>;

    /// The program that `name` in `folder` stands for, or `None` if the search should go on.
    fn program(&self, folder: &Path, name: &str) -> Result<Option<PathBuf>>;

    /// Asked before each name is looked at. An error ends the search.
    fn count_step(&self) -> Result<()>;
}

/// The part of a language's definition that says how to find it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    pub search: Vec<String>,
    /// Only the programs that a toolchain needs may come from the system's folders.
    pub is_pinned: bool,
    pub toolchains: Vec<Requirements>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Requirements {
    pub program: Vec<String>,
    pub needs: Vec<String>,
    pub at_least: Option<AtLeast>,
    pub newest: BTreeMap<String, String>,
    pub every: BTreeMap<String, String>,
}

/// A floor on the number that follows `after` in `file`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct AtLeast {
    pub version: u64,
    pub file: String,
    pub after: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Found {
    /// Which of the query's toolchains this is.
    pub choice: usize,
    /// The program, and then those that it needs.
    pub programs: Vec<OsString>,
    pub values: Values,
}

/// A toolchain, or what the system lacks for it.
pub(crate) type Outcome = Result<Found, String>;

/// What a worker is asked. The answer is an [`Outcome`] for each query.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub variables: BTreeMap<String, OsString>,
    pub queries: Vec<Query>,
}

impl Query {
    /// The first of the toolchains that `system` has.
    pub fn find(&self, system: &dyn System) -> Result<Outcome> {
        let own = self.own_folders(system)?;
        let all = with_standard(own.clone());
        let first = if self.is_pinned { &own } else { &all };
        let mut lacks = Vec::new();
        for (choice, requirements) in self.toolchains.iter().enumerate() {
            match requirements.attempt(system, choice, first, &all)? {
                Ok(found) => return Ok(Ok(found)),
                Err(lack) if lacks.contains(&lack) => {}
                Err(lack) => lacks.push(lack),
            }
        }
        Ok(Err(lacks.join("; ")))
    }

    /// The names of the variables that the search reads.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.search.iter().filter_map(|entry| entry.strip_prefix('$')?.split('/').next())
    }

    pub fn folders(&self, system: &dyn System) -> Result<Vec<PathBuf>> {
        self.own_folders(system).map(with_standard)
    }

    /// Relative folders are left out: the working directory may hold the untrusted code.
    fn own_folders(&self, system: &dyn System) -> Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        for entry in &self.search {
            let pattern = match entry.strip_prefix('$').map(|entry| entry.split_once('/').ok_or(entry)) {
                None => Some(entry.into()),
                Some(Ok((name, rest))) => system.variable(name).map(|top| Path::new(&top).join(rest)),
                Some(Err(name)) => {
                    folders.extend(system.variable(name).iter().flat_map(std::env::split_paths));
                    None
                }
            };
            folders.extend(pattern::matches(system, &pattern.unwrap_or_default())?);
        }
        folders.retain(|folder| folder.is_absolute());
        Ok(folders)
    }
}

/// With the system's folders last, and each folder once.
fn with_standard(mut folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut seen = BTreeSet::new();
    folders.extend(STANDARD_PATH.map(PathBuf::from));
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}

impl Requirements {
    /// The program is in one of `first`, and those that it needs in `folders`.
    fn attempt(
        &self,
        system: &dyn System,
        choice: usize,
        first: &[PathBuf],
        folders: &[PathBuf],
    ) -> Result<Outcome> {
        let Some(program) = locate(system, &self.program, first)? else {
            return Ok(Err(format!("found no {}", self.program.join(" or "))));
        };
        let (real, mut values) = (fs::canonicalize(&program), Values::default());
        let real = real.as_ref().unwrap_or(&program);
        values.set("program", &program);
        values.set("bin", real.parent().unwrap_or(real));
        let mut programs = vec![OsString::from(&program)];
        for name in &self.needs {
            let Some(needed) = locate(system, std::slice::from_ref(name), folders)? else {
                return Ok(Err(format!("found no {name}")));
            };
            values.set(name, &needed);
            programs.push(needed.into());
        }
        if let Some(floor) = self.at_least.as_ref().filter(|floor| !floor.is_reached(&values)) {
            return Ok(Err(format!("{program:?} is older than version {}", floor.version)));
        }
        for (name, template) in &self.newest {
            let wanted = values.text(template);
            let Some(path) = pattern::matches(system, wanted.as_ref())?.into_iter().next() else {
                return Ok(Err(format!("found no {wanted:?}")));
            };
            values.set(name, path);
        }
        for (name, template) in &self.every {
            values.set_list(name, pattern::matches(system, values.text(template).as_ref())?);
        }
        Ok(Ok(Found { choice, programs, values }))
    }
}

impl AtLeast {
    fn is_reached(&self, values: &Values) -> bool {
        let text = settings(values.text(&self.file).as_ref());
        let number = text.split_once(&self.after).and_then(|(_, rest)| {
            rest.split(|c: char| !c.is_ascii_digit()).find(|run| !run.is_empty())?.parse::<u64>().ok()
        });
        number.is_some_and(|number| number >= self.version)
    }
}

/// The first folder that has any of the names wins, as a venv's `python` does over the system's `python3`.
pub(crate) fn locate(system: &dyn System, names: &[String], folders: &[PathBuf]) -> Result<Option<PathBuf>> {
    let candidates = folders.iter().flat_map(|folder| names.iter().map(move |name| (folder, name)));
    candidates
        .map(|(folder, name)| system.count_step().and_then(|()| system.program(folder, name)))
        .find_map(Result::transpose)
        .transpose()
}

pub(crate) fn is_program(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

/// The start of a regular text file, or nothing if it cannot be read.
pub(crate) fn settings(path: &Path) -> String {
    let mut bytes = Vec::new();
    let opened = PathResolver::GUEST.regular(path, OFlags::RDONLY);
    let read = opened.and_then(|(file, _)| file.take(MAX_SETTINGS).read_to_end(&mut bytes));
    read.map(|_| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default()
}
