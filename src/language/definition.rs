//! One language as its TOML gives it. `docs/reference/languages.md` describes each key.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::discovery::{AtLeast, Query, Requirements, template};
use crate::{Error, Manifest, Result};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Definition {
    pub aliases: Vec<String>,
    pub extensions: Vec<String>,
    pub commands: Vec<String>,
    pub install: Option<String>,
    pub packages: Option<crate::policy::packages::Manager>,
    pub search: Option<Vec<String>>,
    pub ignore: Vec<String>,
    pub packaged: Vec<String>,
    pub tidy: bool,
    pub named_by_class: bool,
    pub crash_lines: Vec<String>,
    pub workspace_env: BTreeMap<String, String>,
    pub files: BTreeMap<String, String>,
    pub toolchain: Vec<ToolchainDefinition>,
    /// For a further version, in place of its toolchains' own.
    pub program: Vec<String>,
    /// The program is in a folder of `search`. One in the system's folders would be another version.
    #[serde(skip)]
    pub is_pinned: bool,
}

/// One toolchain that can run the language. The first that is installed is used.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ToolchainDefinition {
    pub program: Vec<String>,
    pub needs: Vec<String>,
    pub at_least: Option<AtLeast>,
    pub newest: BTreeMap<String, String>,
    pub every: BTreeMap<String, String>,
    pub mount: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub version: Option<Vec<String>>,
    pub prebuild: Option<Vec<String>>,
    pub compile: Option<Vec<String>>,
    pub compile_ahead: Option<Vec<String>>,
    pub needed_by: BTreeMap<String, Vec<String>>,
    pub cacheable: bool,
    pub depends_on: Vec<String>,
    pub check: Option<Vec<String>>,
    pub run: Vec<String>,
    pub run_inline: Option<Vec<String>>,
    pub run_env: BTreeMap<String, String>,
}

/// What is known once the programs are found, and what only a program to run adds.
const OF_TOOLCHAIN: [&str; 2] = ["program", "bin"];
const OF_RECIPE: [&str; 15] = [
    "prebuilt",
    "compile_args",
    "entry",
    "entry_folder",
    "sources",
    "class",
    "folder",
    "build",
    "packages",
    "heap_mb",
    "jvm_heap_mb",
    "young_mb",
    "stack_kb",
    "stack_bytes",
    "threads",
];

impl Definition {
    pub fn query(&self) -> Query {
        let requirements = self.toolchain.iter().cloned().map(|choice| {
            let ToolchainDefinition { program, needs, at_least, newest, every, .. } = choice;
            Requirements { program, needs, at_least, newest, every }
        });
        Query {
            search: self.search.clone().unwrap_or_else(|| vec!["$PATH".into()]),
            is_pinned: self.is_pinned,
            toolchains: requirements.collect(),
        }
    }

    /// A further version of this language, which differs in where its toolchain is.
    pub fn with(&self, changes: Self) -> Self {
        let Self { aliases, search, program, .. } = changes;
        let mut version =
            Self { aliases, install: changes.install, is_pinned: search.is_some(), ..self.clone() };
        version.search = search.or(version.search);
        if !program.is_empty() {
            version.toolchain.iter_mut().for_each(|choice| choice.program.clone_from(&program));
            version.commands.extend(program);
        }
        version
    }

    pub fn check(&self, name: &str) -> Result<()> {
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_graphic() && c != '/');
        require(is_word(name), "a name is one word, with no slash")?;
        require(
            self.search.iter().flatten().all(|folder| folder.starts_with(['/', '$'])),
            "each folder in `search` starts with / or with a variable, such as $HOME",
        )?;
        if self.toolchain.is_empty() && name.contains('@') {
            return self.check_version(name);
        }
        require(
            self.program.is_empty(),
            &format!("`program` goes in [[{name}.toolchain]], except in a version such as [\"python@3.12\"]"),
        )?;
        require(
            !self.extensions.is_empty() && self.extensions.iter().all(|it| is_word(it) && !it.contains('.')),
            "`extensions` needs one or more, without the dot, as in [\"rb\"]",
        )?;
        require(
            self.packaged.iter().all(|path| path.starts_with("/etc/") || path.starts_with("/var/")),
            "each path in `packaged` is beneath /etc or /var, as in [\"/etc/php\"]",
        )?;
        require(
            !self.toolchain.is_empty(),
            &format!("it needs a [[{name}.toolchain]] with `program` and `run`"),
        )?;
        let files = self.files.keys().fold(Manifest::new(), |files, name| files.file(name, Vec::new()));
        files.check_relative().map_err(|cause| Error::policy(format!("`files`: {cause}")))?;
        self.toolchain.iter().try_for_each(|choice| choice.check(&self.files))
    }

    fn check_version(&self, name: &str) -> Result<()> {
        require(
            name.split_once('@').is_some_and(|(_, label)| !label.is_empty() && !label.contains('@')),
            "a version's name is a language, @ and the version, as in [\"python@3.12\"]",
        )?;
        require(
            self.search.is_some() || !self.program.is_empty(),
            "a version needs `search` or `program`, as in search = [\"/opt/python3.12/bin\"]",
        )?;
        check_names(&self.program)?;
        let Self { aliases, install, search, program, .. } = self.clone();
        require(
            *self == Self { aliases, install, search, program, ..Self::default() },
            "a version with no `toolchain` of its own takes only `search`, `program`, `aliases` and `install`",
        )
    }
}

impl ToolchainDefinition {
    fn check(&self, files: &BTreeMap<String, String>) -> Result<()> {
        require(!self.program.is_empty(), "`program` needs one or more names, as in [\"ruby\"]")?;
        check_names(&self.program)?;
        check_names(&self.needs)?;
        require(!self.run.is_empty(), "`run` needs a command, as in [\"{program}\", \"{entry}\"]")?;
        require(
            self.compile
                .iter()
                .chain(&self.prebuild)
                .chain(&self.compile_ahead)
                .chain(&self.check)
                .chain(&self.version)
                .chain(&self.run_inline)
                .all(|command| !command.is_empty()),
            "`compile`, `prebuild`, `compile_ahead`, `check`, `version` and `run_inline` need a command, or can be left out",
        )?;

        // Each group of keys may use what the groups before it define.
        let mut known: Vec<&str> =
            OF_TOOLCHAIN.into_iter().chain(self.needs.iter().map(String::as_str)).collect();
        template::check(self.newest.values().chain(self.at_least.iter().map(|floor| &floor.file)), &known)?;
        known.extend(self.newest.keys().map(String::as_str));
        template::check(self.every.values(), &known)?;
        known.extend(self.every.keys().map(String::as_str));
        template::check(
            self.mount
                .iter()
                .chain(&self.depends_on)
                .chain(self.env.values())
                .chain(self.version.iter().chain(&self.prebuild).flatten()),
            &known,
        )?;
        template::check(self.compile_ahead.iter().flatten(), &[&known[..], &["prebuilt"]].concat())?;
        require(
            self.needed_by.keys().all(|name| name == "prebuilt" || self.every.contains_key(name)),
            "each key of `needed_by` is `prebuilt` or a key of `every`",
        )?;
        known.extend(OF_RECIPE);
        let steps = self.compile.iter().chain(&self.check).flatten().chain(&self.run);
        template::check(steps.chain(self.run_env.values()).chain(files.values()), &known)?;
        known.push("code");
        template::check(self.run_inline.iter().flatten(), &known)
    }
}

fn check_names(programs: &[String]) -> Result<()> {
    require(
        programs.iter().all(|name| !name.is_empty() && !name.contains('/')),
        "`program` and `needs` take bare names. Put their folder in `search`",
    )
}

fn require(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::policy(rule)) }
}
