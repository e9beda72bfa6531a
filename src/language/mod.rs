//! Languages as data: where a toolchain is, and the steps that compile and run a program with it.
//!
//! Nothing here executes anything on the host. [`crate::discovery`] finds toolchains by reading folders and links.

mod built_in;
pub(crate) mod cells;
mod definition;
mod discover;
pub(crate) mod home;
mod installed;
mod java;
mod mounts;
pub(crate) mod python;
mod recipe;
mod registry;
mod venv;
mod version_managers;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use toml::Spanned;

use built_in::LazyDefinition;
use definition::Definition;
use discover::HostToolchain;
pub(crate) use discover::Toolchain;
pub(crate) use installed::{Installed, Variables};
pub(crate) use recipe::{PREBUILT_PREFIX, ProgramPaths, Recipe, Step};
pub(crate) use registry::Languages;

use crate::policy::packages::{Manager, spec};
use crate::policy::text;
use crate::{Error, ErrorCode, Result};

/// A language that Stockade can run, whether or not its toolchain is installed.
#[derive(Debug, Clone)]
pub struct Language {
    name: String,
    definition: LazyDefinition,
    found: OnceLock<Result<HostToolchain>>,
    venv: OnceLock<Option<venv::Venv>>,
    /// What the toolchain said. `None` if it can no longer be asked.
    version: OnceLock<Option<String>>,
}

impl Language {
    fn new(name: &str, definition: LazyDefinition) -> Self {
        Self {
            name: name.into(),
            definition,
            found: OnceLock::new(),
            venv: OnceLock::new(),
            version: OnceLock::new(),
        }
    }

    /// The name, in lower case. That of a further version of a language is like `python@3.12`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Other names that select this language.
    pub fn aliases(&self) -> &[String] {
        &self.definition.aliases
    }

    /// The extensions of its source files, without the dot.
    pub fn extensions(&self) -> &[String] {
        &self.definition.extensions
    }

    /// Whether a compile stage comes before the run, with the installed toolchain if there is one.
    pub fn is_compiled(&self) -> bool {
        let chosen = self.found().map_or(0, |host| host.found.choice);
        self.definition.toolchain.get(chosen).is_some_and(|choice| choice.compile.is_some())
    }

    /// Whether any of its toolchains compiles. The service reserves memory by it.
    #[doc(hidden)]
    pub fn may_compile(&self) -> bool {
        self.definition.toolchain.iter().any(|choice| choice.compile.is_some())
    }

    /// The interpreter or compiler on this host.
    ///
    /// # Errors
    /// [`ErrorCode::LanguageUnavailable`], saying what to install, if there is none.
    pub fn locate(&self) -> Result<&Path> {
        Ok(&self.found()?.program)
    }

    /// Checks specs for [`Program::packages`](crate::Program::packages), and installs nothing.
    ///
    /// # Errors
    /// If the language has no package manager, or a spec is more than a name and versions.
    pub fn check_packages(&self, specs: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        spec::checked(self.manager()?, &Vec::from_iter(specs.into_iter().map(Into::into))).map(drop)
    }

    pub(crate) fn has_prebuild(&self) -> bool {
        self.on_host().is_ok_and(|installed| installed.choice.prebuild.is_some())
    }

    pub(crate) fn manager(&self) -> Result<Manager> {
        self.definition.packages.ok_or_else(|| {
            Error::request(format!("{} has no packages. Python, JavaScript, TypeScript and C# do", self.name))
        })
    }

    /// The texts in `stderr` by which its runtime reports an uncaught exception. None is empty.
    pub(crate) fn signs_of_crash<'a>(&'a self, stderr: &'a str) -> impl Iterator<Item = &'a str> {
        let found = |sign: &'a String| match sign.strip_prefix('*') {
            Some(part) => stderr.contains(part).then_some(part),
            None => stderr.lines().any(|line| line.starts_with(sign)).then_some(sign.as_str()),
        };
        self.definition.crash_lines.iter().filter_map(found).filter(|sign| !sign.is_empty())
    }

    /// The parts of `/etc` and `/var` that its toolchain needs.
    pub(crate) fn packaged(&self) -> &[String] {
        &self.definition.packaged
    }

    pub(crate) fn fingerprint(&self) -> Result<&str> {
        Ok(&self.found()?.fingerprint)
    }

    pub(crate) fn toolchain(&self) -> Result<&Toolchain> {
        Ok(&self.found()?.toolchain)
    }

    /// The name without its version.
    fn family(&self) -> &str {
        self.name.split_once('@').map_or(&self.name, |(family, _)| family)
    }

    /// As the toolchain gave it, or else as the name does.
    fn version(&self) -> Option<&str> {
        let said = self.version.get().and_then(Option::as_deref);
        said.or_else(|| self.name.split_once('@').map(|(_, label)| label))
    }

    pub(crate) fn is_version_unasked(&self) -> bool {
        self.version.get().is_none()
    }

    /// Finds the version number in the output of [`Installed::version_step`], and keeps it.
    pub(crate) fn learn_version(&self, output: &str) -> Option<String> {
        let numbers = || {
            let runs = output.split(|c: char| !c.is_ascii_digit() && c != '.');
            runs.map(|run| run.trim_matches('.')).filter(|run| !run.is_empty())
        };
        let version = numbers().find(|number| number.contains('.')).or_else(|| numbers().next())?;
        self.version.get_or_init(|| Some(version.into()));
        Some(version.into())
    }

    /// Only success is kept, so a long-lived process notices a toolchain that is installed later.
    fn found(&self) -> Result<&HostToolchain> {
        let found = match self.found.get() {
            Some(found) => found,
            None => {
                let found = self.search()?;
                self.found.get_or_init(|| Ok(found))
            }
        };
        found.as_ref().map_err(Error::clone)
    }

    /// Searches now and caches a failure too, for a process that is about to give up root.
    pub(crate) fn preload(&self) {
        self.found.get_or_init(|| self.search());
        self.venv();
        self.version.get_or_init(|| None);
    }

    fn search(&self) -> Result<HostToolchain> {
        discover::find(&self.definition)
            .map_err(|error| error.within(format_args!("{} is not available", self.name)))
    }

    /// Whether the file has one of this language's extensions.
    fn owns(&self, file: &Path) -> bool {
        file.extension()
            .is_some_and(|found| self.extensions().iter().any(|own| found.eq_ignore_ascii_case(own)))
    }
}

/// The names and definitions in the order of the text, which becomes the order of the toolchains on a guest's `PATH`.
pub(crate) fn parse(toml: &str) -> Result<Vec<(String, Definition)>> {
    let checked = |(name, definition): (Spanned<String>, Definition)| {
        let name = name.into_inner();
        definition.check(&name).map_err(|error| error.within(format_args!("language {name:?}")))?;
        Ok((name.to_ascii_lowercase(), definition))
    };
    let mut all = Vec::from_iter(text::parse::<BTreeMap<Spanned<String>, Definition>>(toml)?);
    all.sort_by_key(|(name, _)| name.span().start);
    all.into_iter().map(checked).collect()
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorCode::LanguageUnavailable, message)
}
