//! All of the languages, and which one a name, a file or a command selects.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{Language, built_in, parse, unavailable};
use crate::error::{Hint, Setting};
use crate::task::ProgramSource;
use crate::toml_errors::{likeness, nearest};
use crate::{Error, Result};

/// The built-in languages from this one on yield to the user's, whose files may be older than they are.
const FIRST_TO_YIELD: &str = "go";

/// Where two claim one alias, extension or command, the earlier has it.
#[derive(Debug)]
pub(crate) struct Languages {
    all: Vec<Language>,
    /// Where those start that are chosen only if no earlier one fits.
    yielding: usize,
}

impl Languages {
    pub fn new(user_files: &[PathBuf]) -> Result<Self> {
        let mut own = Vec::new();
        for file in user_files {
            let added = parse(&crate::host::read_text(file)?)
                .map_err(|error| error.within(format_args!("{file:?}")))?;
            own.retain(|(_, (old, _))| added.iter().all(|(new, _)| new != old));
            own.splice(..0, added.into_iter().map(|table| (file, table)));
        }

        let mut all = Vec::from_iter(built_in::all().into_iter().map(|(name, it)| Language::new(name, it)));
        let first_to_yield = all.iter().position(|language| language.name == FIRST_TO_YIELD);
        let mut later = all.split_off(first_to_yield.unwrap_or(all.len()));
        let (versions, whole): (Vec<_>, _) =
            own.into_iter().partition(|(_, (_, it))| it.toolchain.is_empty());
        for (_, (name, definition)) in whole {
            later.retain(|old| old.name != name);
            let language = Language::new(&name, definition.into());
            match all.iter_mut().find(|old| old.name == name) {
                Some(old) => *old = language,
                None => all.push(language),
            }
        }
        let yielding = all.len();
        all.append(&mut later);

        let mut languages = Self { all, yielding };
        for (file, (name, changes)) in versions {
            let (base, label) = name.split_once('@').unwrap_or_default();
            let base = languages.by_name(base).map_err(|error| {
                Error::policy(error.cause()).within(format_args!("{file:?}: language {name:?}"))
            })?;
            let (name, definition) = (format!("{}@{label}", base.family()), base.definition.with(changes));
            languages.all.push(Language::new(&name, definition.into()));
        }
        Ok(languages)
    }

    pub fn all(&self) -> &[Language] {
        &self.all
    }

    /// The language with this name or alias, or the version that `NAME@VERSION` asks for.
    pub fn named(&self, name: &str) -> Result<&Language> {
        let Some((versions, wanted)) = self.versions_for(name) else { return self.by_name(name) };
        let installed = Vec::from_iter(versions.iter().filter(|language| language.locate().is_ok()));
        let fits = |language: &&&&Language| {
            let rest = language.version().and_then(|version| version.strip_prefix(wanted));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        // The one that the bare name selects, or else the newest.
        let rank = |language: &&&&Language| {
            let numbers =
                language.version().unwrap_or_default().split('.').map(|part| part.parse::<u64>().ok());
            (language.name == language.family(), Vec::from_iter(numbers))
        };
        installed.iter().filter(fits).max_by_key(rank).map(|language| **language).ok_or_else(|| {
            let known = match Vec::from_iter(installed.iter().filter_map(|language| language.version())) {
                none if none.is_empty() => "No version is known".into(),
                known => format!("The versions are {}", known.join(", ")),
            };
            unavailable(format!("there is no language {:?}. {known}", shortened(name))).with_remedies(
                Hint::from("Ask for one that is installed").or(Hint::using("add it", Setting::Languages)),
            )
        })
    }

    /// As [`named`](Self::named), but a version has to be written as in its table's name.
    pub fn by_name(&self, name: &str) -> Result<&Language> {
        self.find(name).ok_or_else(|| {
            let guess = nearest(name, self.all.iter().map(Language::name));
            // Most unknown names are other languages, not typing errors.
            let guess = guess.filter(|guess| likeness(name, guess) > 0.8);
            let guess = guess.map(|guess| format!("Did you mean {guess:?}? ")).unwrap_or_default();
            let others = Hint::using("Run another language's tools", Setting::Command);
            unavailable(format!("there is no language {:?}. {guess}{}", shortened(name), self.listing()))
                .with_remedies(others.or(Hint::using("define it", Setting::Languages)))
        })
    }

    /// The languages among which `name` chooses by their toolchains' versions, and the version that it asks for.
    /// `None` if the name alone decides.
    pub fn versions_for<'a>(&self, name: &'a str) -> Option<(Vec<&Language>, &'a str)> {
        let (base, wanted) = name.split_once('@').filter(|_| self.find(name).is_none())?;
        let family = self.find(base)?.family();
        Some((self.all.iter().filter(|language| language.family() == family).collect(), wanted))
    }

    /// The language that the source names, or else the one that its entry file shows.
    pub fn of(&self, source: &ProgramSource) -> Result<&Language> {
        if let Some(name) = &source.language {
            return self.named(name);
        }
        let entry_among = |some: &[Language]| source.entry(|file| owner(some, file).is_some());
        let entry = entry_among(&self.all[..self.yielding]).or_else(|_| entry_among(&self.all))?;
        if let Some(language) = owner(&self.all, entry) {
            return Ok(language);
        }
        let of_command = |command: String| self.find(&command).or_else(|| self.providing(command.as_ref()));
        source.interpreter(entry).and_then(of_command).ok_or_else(|| {
            let remedies = Hint::using("Name it", Setting::Language)
                .or(Hint::using("run another language's tools", Setting::Command))
                .or(Hint::using("define it", Setting::Languages));
            unavailable(format!("cannot tell the language of {entry:?}. {}", self.listing()))
                .with_remedies(remedies)
        })
    }

    /// The language whose toolchain has this command, which may end in a version, as `python3.12` does.
    pub fn providing(&self, command: &OsStr) -> Option<&Language> {
        let having = |name: &str| {
            let mut all = self.all.iter().filter(|language| language.definition.may_list(name));
            all.find(|language| language.definition.commands.iter().any(|own| own == name))
        };
        let command = command.to_str()?;
        let bare = command.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        having(command).or_else(|| {
            let language = having(Some(bare).filter(|bare| *bare != command)?)?;
            self.find(&format!("{}@{}", language.family(), &command[bare.len()..])).or(Some(language))
        })
    }

    fn find(&self, name: &str) -> Option<&Language> {
        let is_wanted = |known: &str| known.eq_ignore_ascii_case(name);
        let (first, later) = self.all.split_at(self.yielding);
        let found = [first, later].into_iter().find_map(|some| {
            let mut listing = some.iter().filter(|language| language.definition.may_list(name));
            some.iter()
                .find(|language| is_wanted(&language.name))
                .or_else(|| listing.find(|language| language.aliases().iter().any(|alias| is_wanted(alias))))
        });
        found.or_else(|| match name.split_once('@') {
            None => self.all.iter().find(|language| is_wanted(language.family())),
            Some((alias, label)) => {
                let name = format!("{}@{label}", self.find(alias)?.family());
                self.all.iter().find(|language| language.name.eq_ignore_ascii_case(&name))
            }
        })
    }

    fn listing(&self) -> String {
        format!("The languages are {}", Vec::from_iter(self.all.iter().map(Language::name)).join(", "))
    }
}

fn owner<'a>(languages: &'a [Language], file: &Path) -> Option<&'a Language> {
    let extension = file.extension()?.to_str()?;
    languages.iter().find(|language| language.definition.may_list(extension) && language.owns(file))
}

fn shortened(name: &str) -> String {
    name.chars().take(64).collect()
}
