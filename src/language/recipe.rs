//! Turns source code into the files and commands that run it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use sha2::{Digest, Sha256};

use super::java::Outline;
use super::{Installed, Language};
use crate::discovery::template::Values;
use crate::fs::host_paths::WritableMounts;
use crate::policy::packages::Manager;
use crate::task::program::{
    BOM, Body, MAX_INSPECTED, ProgramSource, decoded, has_bom_or_crlf, is_utf16, without_bom_or_crlf,
};
use crate::wire::{DEFAULT_STACK, PREBUILT};
use crate::{Error, Limits, Manifest, Result};

/// In a cache, the names with one prefix share a size limit.
pub(crate) const PREBUILT_PREFIX: &str = "all";
/// The most code that goes in an argument. The kernel takes 128 KiB in one.
const MAX_INLINE: usize = 100 << 10;
/// With more sources than this, only the entry is checked for UTF-16: each check opens a file.
const MAX_CHECKED: usize = 500;
/// The largest heap with which the JVM still compresses its pointers, with some to spare.
const JVM_HEAP_MB: u64 = 30 << 10;

/// Absolute guest folders for a program's own files and for what is built from them.
#[derive(Debug, Clone)]
pub(crate) struct ProgramPaths {
    pub sources: PathBuf,
    pub build: PathBuf,
    pub workspace: PathBuf,
    /// The host folders in which no link is followed to a source file.
    pub writable: WritableMounts,
    /// Whose packages the sandbox has.
    pub packages: Option<Manager>,
    /// The sandbox has the folder of the toolchains' prebuilt files.
    pub has_prebuilt: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Recipe {
    /// At absolute guest paths.
    pub files: Manifest,
    pub compile: Option<Step>,
    /// `compile` is quicker with the toolchain's prebuilt files.
    pub wants_prebuilt: bool,
    /// `compile` leaves all that the run needs as regular files in the build folder.
    pub is_cacheable: bool,
    /// For a language that is not compiled, what finds a syntax error without running the program.
    pub check: Option<Step>,
    /// For [`Installed::run_step`].
    pub values: Values,
    pub run: Step,
    /// A command line for `run` that holds the code itself, for a disk with no room for `files`.
    pub inline: Option<Vec<OsString>>,
}

#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
}

impl Installed<'_> {
    /// A command that prints the toolchain's version.
    pub fn version_step(&self) -> Step {
        let usual = ["{program}", "--version"].map(str::to_owned);
        Step {
            argv: self.values().argv(self.choice.version.as_deref().unwrap_or(&usual)),
            env: self.toolchain_env(),
        }
    }

    pub fn recipe(
        &self,
        source: &ProgramSource,
        paths: &ProgramPaths,
        compile: &Limits,
        run: &Limits,
    ) -> Result<Recipe> {
        let (language, choice, mut values) = (self.language, self.choice, self.values().clone());
        let entry = self.entry_of(source)?;
        let given = source.files(&entry);
        given.check_relative()?;
        let names = given.file_names()?;
        if matches!(source.body, Body::Files { .. }) && !names.contains(&entry) {
            return Err(Error::request(format!("the entry {entry:?} is not one of the program's files")));
        }
        let others: Vec<_> = names.iter().filter(|name| **name != entry && language.builds(name)).collect();
        let read = |name: &Path| given.read(name, MAX_INSPECTED, &paths.writable);
        let mut files = given.beneath(&paths.sources);
        if !language.is_python() {
            files = files.folder(&paths.build);
        }

        let tidy = language.definition.tidy;
        let checked = if tidy || others.len() < MAX_CHECKED { &others[..] } else { &[] };
        for name in checked.iter().copied().chain([&entry]) {
            let start = || given.read_start(name, 4, &paths.writable);
            let is_wanted = tidy || start().is_some_and(|(start, _)| is_utf16(&start));
            let needs_change = |(text, _): &(Vec<u8>, _)| is_utf16(text) || has_bom_or_crlf(text);
            if let Some((text, executable)) = is_wanted.then(|| read(name)).flatten().filter(needs_change) {
                let text = decoded(name, text)?;
                let text = if tidy { without_bom_or_crlf(&text) } else { text };
                files = files.file_with_mode(&paths.sources.join(name), text, executable);
            }
        }
        let mut entry_at = paths.sources.join(&entry);
        values.set("class", entry.file_stem().unwrap_or_default());
        if let Some((text, _)) = language.definition.named_by_class.then(|| read(&entry)).flatten() {
            let text = decoded(&entry, text)?;
            // The compiler insists on a file name that the author of a snippet never chose.
            let outline = Outline::of(&String::from_utf8_lossy(&text), &entry);
            let name = Path::new(outline.file_stem()).with_extension(language.extension());
            if !entry.ends_with(&name) {
                entry_at = paths.build.join(name);
                files = files.file(&entry_at, without_bom_or_crlf(&text));
            }
            values.set("class", outline.main_class());
        }

        let is_own_command = source.compile_command.is_some();
        values.set_list("prebuilt", self.prebuilt_folder().filter(|_| paths.has_prebuilt && !is_own_command));
        for (name, words) in choice.needed_by.iter().filter(|_| others.len() < MAX_CHECKED) {
            let is_needed_by = |file| {
                let text = read(file).and_then(|(text, _)| decoded(file, text).ok());
                let text = text.as_deref().map(String::from_utf8_lossy);
                text.is_none_or(|text| words.iter().any(|word| text.contains(word)))
            };
            if !others.iter().copied().chain([&entry]).map(PathBuf::as_path).any(is_needed_by) {
                values.set_list(name, [""; 0]);
            }
        }
        let wants_prebuilt = !values.get("prebuilt").is_empty();

        let others = others.iter().map(|name| paths.sources.join(name));
        values.set_list("sources", [entry_at.clone()].into_iter().chain(others));
        values.set("entry_folder", entry_at.parent().unwrap_or(&paths.sources));
        values.set("entry", entry_at);
        values.set("folder", &paths.sources);
        values.set("build", &paths.build);
        let packages = paths.packages.filter(|manager| language.definition.packages == Some(*manager));
        values.set_list("packages", packages.map(|_| crate::wire::PACKAGES));

        let takes_args = choice.compile.iter().flatten().any(|word| word.contains("{compile_args}"));
        if !takes_args && !source.compile_args.is_empty() {
            let why = format!("{} takes none", language.name());
            return Err(Error::request(why).with_field("compile_args").with_hint("Leave them out"));
        }
        values.set_list("compile_args", &source.compile_args);

        size_runtime(&mut values, compile);
        let step = |argv| Step { argv, env: self.toolchain_env() };
        let [compile, check] = [&choice.compile, &choice.check].map(|argv| Some(values.argv(argv.as_ref()?)));
        let (compile, check) = (source.compile_command.clone().or(compile).map(step), check.map(step));
        size_runtime(&mut values, run);
        for (name, template) in &language.definition.files {
            files = files.file(paths.build.join(name), values.text(template).into_vec());
        }
        let run = self.sized_run_step(&values, paths);
        let code = source.text().filter(|code| code.len() <= MAX_INLINE && !code.contains(&0));
        let inline = choice.run_inline.as_ref().zip(code).map(|(argv, code)| {
            let code = if language.definition.tidy {
                without_bom_or_crlf(code)
            } else {
                code.strip_prefix(BOM).unwrap_or(code).into()
            };
            values.set("code", OsString::from_vec(code));
            values.argv(argv)
        });
        let is_cacheable = choice.cacheable && !is_own_command;
        Ok(Recipe { files, compile, wants_prebuilt, is_cacheable, check, values, run, inline })
    }

    /// A recipe's run step under other limits.
    pub fn run_step(&self, values: &Values, paths: &ProgramPaths, limits: &Limits) -> Step {
        let mut values = values.clone();
        size_runtime(&mut values, limits);
        self.sized_run_step(&values, paths)
    }

    fn sized_run_step(&self, values: &Values, paths: &ProgramPaths) -> Step {
        Step {
            argv: values.argv(&self.choice.run),
            env: self.run_env(values, &paths.sources, &paths.workspace),
        }
    }

    /// The step that would run `source`, for a Python that is prewarmed.
    pub fn prewarm_step(&self, source: &ProgramSource, sources: &Path, workspace: &Path) -> Option<Step> {
        let entry = self.entry_of(source).ok().filter(|entry| entry.as_os_str().len() < 256)?;
        let mut values = self.values().clone();
        values.set("entry", sources.join(entry));
        Some(Step { argv: values.argv(&self.choice.run), env: self.run_env(&values, sources, workspace) })
    }

    /// The command that builds the toolchain's prebuilt files, and the name under which they are kept. An image's
    /// toolchain has none, since its author could choose what other tenants get.
    pub fn prebuild_step(&self) -> Option<(Step, String)> {
        let argv = self.values().argv(self.choice.prebuild.as_ref().filter(|_| self.is_on_host())?);
        let inputs = (self.language.fingerprint().ok()?, &argv, self.values().env(&self.choice.env));
        let name = hex::encode(&Sha256::digest(postcard::to_stdvec(&inputs).ok()?)[..16]);
        Some((Step { argv, env: Vec::new() }, format!("{PREBUILT_PREFIX}.{name}")))
    }

    /// The command of a compiler that can be started before its command line is known.
    pub fn compile_ahead_step(&self) -> Option<Step> {
        let (argv, mut values) = (self.choice.compile_ahead.as_ref()?, self.values().clone());
        values.set_list("prebuilt", self.prebuilt_folder());
        Some(Step { argv: values.argv(argv), env: self.toolchain_env() })
    }

    fn prebuilt_folder(&self) -> Option<PathBuf> {
        self.prebuild_step().map(|(_, name)| Path::new(PREBUILT).join(name))
    }

    /// The command that starts the stateful interpreter.
    pub fn interpreter_step(&self) -> Step {
        let (values, argv) = (self.values(), ["{program}", "-c", super::cells::BOOT].map(str::to_owned));
        Step {
            argv: values.argv(&argv),
            env: [self.toolchain_env(), values.env(&self.choice.run_env)].concat(),
        }
    }

    /// The entry's name in the sandbox.
    fn entry_of(&self, source: &ProgramSource) -> Result<PathBuf> {
        let given = source.entry(|file| self.language.owns(file))?;
        let mut entry: PathBuf = given.components().filter(|part| *part != Component::CurDir).collect();
        let needs_extension = match source.body {
            Body::Snippet(_) => true,
            // Compilers go by the extension.
            Body::File { .. } => self.choice.compile.is_some() && !self.language.owns(&entry),
            Body::Folder { .. } | Body::Files { .. } => false,
        };
        if needs_extension {
            entry.add_extension(self.language.extension());
        }
        Ok(entry)
    }
}

impl Language {
    /// A definition of the user's own may run anything.
    pub(crate) fn is_python(&self) -> bool {
        self.definition.is_built_in() && self.name == "python"
    }

    fn extension(&self) -> &str {
        self.extensions().first().map_or("", String::as_str)
    }

    /// Whether this is one of the language's files, outside hidden and ignored folders.
    fn builds(&self, name: &Path) -> bool {
        let is_ignored = |part: &OsStr| self.definition.ignore.iter().any(|folder| part == folder.as_str());
        self.owns(name)
            && !name.iter().any(|part| part.as_encoded_bytes().starts_with(b".") || is_ignored(part))
    }
}

/// A runtime's own cap lies above the limit, so that the verdict is the cgroup's. Its young
/// generation is small, so that garbage is collected before it can fill the limit.
fn size_runtime(values: &mut Values, limits: &Limits) {
    let (stack, limits) = (limits.stack.unwrap_or(DEFAULT_STACK), limits.command_limits());
    let limit = (limits.memory >> 20).min(1 << 20);
    values.set("heap_mb", (limit * 2).max(64).to_string());
    // The JVM refuses an array that is larger than its cap before it touches any memory.
    values.set("jvm_heap_mb", (limit * 2).max(JVM_HEAP_MB).to_string());
    // A runtime that checks its own depth needs room for the frames beyond that check. The JVM takes at most 1 GiB.
    let stack = (stack - (stack / 4).min(512 << 10)).min(1 << 30);
    values.set("stack_kb", (stack >> 10).to_string());
    values.set("stack_bytes", stack.to_string());
    values.set("young_mb", (limit / 8).clamp(8, 256).to_string());
    values.set("threads", limits.thread_count().to_string());
}
