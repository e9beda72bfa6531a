//! Languages as data: where a toolchain is, and the steps that compile and run a program with it.
//!
//! Nothing here executes anything on the host. [`crate::discovery`] finds toolchains by reading folders and links.

pub(crate) mod cells;
mod definition;
mod discover;
pub(crate) mod home;
mod installed;
mod java;
mod mounts;
pub(crate) mod python;
mod recipe;
mod venv;
mod version_managers;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use toml::Spanned;

use definition::Definition;
use discover::HostToolchain;
pub(crate) use discover::Toolchain;
pub(crate) use installed::{Installed, Variables};
pub(crate) use recipe::{ProgramPaths, Step};

use crate::error::{Hint, Setting};
use crate::policy::packages::{Manager, spec};
use crate::policy::text;
use crate::task::ProgramSource;
use crate::toml_errors::{likeness, nearest};
use crate::{Error, ErrorCode, Result};

const BUILT_IN: &str = include_str!("../../policies/languages.toml");

/// A language that Stockade can run, whether or not its toolchain is installed.
#[derive(Debug, Clone)]
pub struct Language {
    name: String,
    definition: Definition,
    is_built_in: bool,
    found: OnceLock<Result<HostToolchain>>,
    venv: OnceLock<Option<venv::Venv>>,
}

impl Language {
    /// The name, in lower case.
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

    pub(crate) fn manager(&self) -> Result<Manager> {
        self.definition.packages.ok_or_else(|| {
            Error::request(format!("{} has no packages. Python, JavaScript, TypeScript and C# do", self.name))
        })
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

    /// The version number in the output of [`Installed::version_step`].
    pub(crate) fn version_in(&self, output: &str) -> Option<String> {
        let numbers = || {
            let runs = output.split(|c: char| !c.is_ascii_digit() && c != '.');
            runs.map(|run| run.trim_matches('.')).filter(|run| !run.is_empty())
        };
        numbers().find(|number| number.contains('.')).or_else(|| numbers().next()).map(str::to_owned)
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

/// The user's languages, then the built-in ones that they do not replace.
#[derive(Debug)]
pub(crate) struct Languages {
    own: Vec<Language>,
    all: OnceLock<Vec<Language>>,
}

impl Languages {
    pub fn new(user_files: &[PathBuf]) -> Result<Self> {
        let mut own = Vec::new();
        for file in user_files {
            let added = parse(&crate::host::read_text(file)?)
                .map_err(|error| error.within(format_args!("{file:?}")))?;
            own = overlay(added, own);
        }
        Ok(Self { own, all: OnceLock::new() })
    }

    pub fn all(&self) -> &[Language] {
        self.all.get_or_init(|| {
            let mut built_in = parse(BUILT_IN).expect("the built-in languages are valid");
            built_in.iter_mut().for_each(|language| language.is_built_in = true);
            overlay(self.own.clone(), built_in)
        })
    }

    pub fn named(&self, name: &str) -> Result<&Language> {
        let all = || self.all().iter();
        let is_wanted = |known: &String| known.eq_ignore_ascii_case(name);
        let found = all().find(|language| is_wanted(&language.name));
        found.or_else(|| all().find(|language| language.aliases().iter().any(is_wanted))).ok_or_else(|| {
            let shown: String = name.chars().take(64).collect();
            let guess = nearest(name, all().map(Language::name));
            // Most unknown names are other languages, not typing errors.
            let guess = guess.filter(|guess| likeness(name, guess) > 0.8);
            let hint = guess.map(|guess| format!("Did you mean {guess:?}? ")).unwrap_or_default();
            unavailable(format!("there is no language {shown:?}")).with_hint(hint + &self.listing())
        })
    }

    /// The language that the source names, or else the one that its entry file shows.
    pub fn of(&self, source: &ProgramSource) -> Result<&Language> {
        if let Some(name) = &source.language {
            return self.named(name);
        }
        let owner = |file: &Path| self.all().iter().find(|language| language.owns(file));
        let entry = source.entry(|file| owner(file).is_some())?;
        if let Some(language) = owner(entry) {
            return Ok(language);
        }
        let of_command =
            |command: String| self.named(&command).ok().or_else(|| self.providing(command.as_ref()));
        source.interpreter(entry).and_then(of_command).ok_or_else(|| {
            let listing = self.listing();
            unavailable(format!("cannot tell the language of {entry:?}. {listing}"))
                .with_remedies(Hint::using("Name it", Setting::Language))
        })
    }

    /// The language whose toolchain has this command, which may end in a version, as `python3.12` does.
    pub fn providing(&self, command: &OsStr) -> Option<&Language> {
        let command = command.to_str()?;
        let bare = command.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let has = |language: &Language, name| language.definition.commands.iter().any(|own| own == name);
        [command, bare].into_iter().find_map(|name| self.all().iter().find(|language| has(language, name)))
    }

    fn listing(&self) -> String {
        format!("The languages are {}", self.all().iter().map(Language::name).collect::<Vec<_>>().join(", "))
    }
}

/// In the order of the text, which becomes the order of the toolchains on a guest's `PATH`.
pub(crate) fn parse(toml: &str) -> Result<Vec<Language>> {
    let checked = |(name, definition): (Spanned<String>, Definition)| {
        let name = name.into_inner();
        definition.check(&name).map_err(|error| error.within(format_args!("language {name:?}")))?;
        Ok(Language {
            name: name.to_ascii_lowercase(),
            definition,
            is_built_in: false,
            found: OnceLock::new(),
            venv: OnceLock::new(),
        })
    };
    let mut all = Vec::from_iter(text::parse::<BTreeMap<Spanned<String>, Definition>>(toml)?);
    all.sort_by_key(|(name, _)| name.span().start);
    all.into_iter().map(checked).collect()
}

fn overlay(mut upper: Vec<Language>, mut lower: Vec<Language>) -> Vec<Language> {
    lower.retain(|old| upper.iter().all(|new| new.name != old.name));
    upper.append(&mut lower);
    upper
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorCode::LanguageUnavailable, message)
}
