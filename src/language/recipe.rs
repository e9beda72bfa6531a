//! Turns source code into the files and commands that run it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use super::Language;
use super::definition::ToolchainDefinition;
use super::java::Outline;
use super::template::Values;
use crate::fs::host_paths::WritableMounts;
use crate::policy::packages::Manager;
use crate::task::program::{BOM, Body, MAX_INSPECTED, ProgramSource};
use crate::wire::CommandLimits;
use crate::{Error, Manifest, Result};

/// The most code that goes in an argument. The kernel takes 128 KiB in one.
const MAX_INLINE: usize = 100 << 10;

/// Absolute guest folders for a program's own files and for what is built from them.
#[derive(Debug, Clone)]
pub(crate) struct ProgramPaths {
    pub sources: PathBuf,
    pub build: PathBuf,
    /// The host folders in which no link is followed to a source file.
    pub writable: WritableMounts,
    /// Whose packages the sandbox has.
    pub packages: Option<Manager>,
}

#[derive(Debug, Clone)]
pub(crate) struct Recipe {
    /// At absolute guest paths.
    pub files: Manifest,
    pub compile: Option<Step>,
    pub run: Step,
    /// A command line for `run` that holds the code itself, for a disk with no room for `files`.
    pub inline: Option<Vec<OsString>>,
}

#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
}

impl Language {
    /// A command that prints the toolchain's version.
    pub(crate) fn version_step(&self) -> Result<Step> {
        let (choice, values) = self.chosen()?;
        let usual = ["{program}", "--version"].map(str::to_owned);
        Ok(Step { argv: values.argv(choice.version.as_deref().unwrap_or(&usual)), env: Vec::new() })
    }

    pub(crate) fn recipe(
        &self,
        source: &ProgramSource,
        paths: &ProgramPaths,
        compile: &CommandLimits,
        run: &CommandLimits,
    ) -> Result<Recipe> {
        let (choice, values) = self.chosen()?;
        let mut values = values.clone();
        let entry = self.entry_of(source)?;
        let given = source.files(&entry);
        given.check_relative()?;
        let names = given.file_names()?;
        if matches!(source.body, Body::Files { .. }) && !names.contains(&entry) {
            return Err(Error::request(format!("the entry {entry:?} is not one of the program's files")));
        }
        let others: Vec<_> = names.iter().filter(|name| **name != entry && self.builds(name)).collect();
        let read = |name| given.read(name, MAX_INSPECTED, &paths.writable);
        let mut files = given.beneath(&paths.sources);
        if !self.is_python() {
            files = files.folder(&paths.build);
        }

        if self.definition.tidy {
            for name in others.iter().copied().chain([&entry]) {
                if let Some((text, executable)) = read(name).filter(|(text, _)| has_bom_or_crlf(text)) {
                    files = files.file_with_mode(
                        &paths.sources.join(name),
                        without_bom_or_crlf(&text),
                        executable,
                    );
                }
            }
        }
        let mut entry_at = paths.sources.join(&entry);
        values.set("class", entry.file_stem().unwrap_or_default());
        if let Some((text, _)) = self.definition.named_by_class.then(|| read(&entry)).flatten() {
            // The compiler insists on a file name that the author of a snippet never chose.
            let outline = Outline::of(&String::from_utf8_lossy(&text), &entry);
            let name = Path::new(outline.file_stem()).with_extension(self.extension());
            if !entry.ends_with(&name) {
                entry_at = paths.build.join(name);
                files = files.file(&entry_at, without_bom_or_crlf(&text));
            }
            values.set("class", outline.main_class());
        }

        let others = others.iter().map(|name| paths.sources.join(name));
        values.set_list("sources", [entry_at.clone()].into_iter().chain(others));
        values.set("entry", entry_at);
        values.set("folder", &paths.sources);
        values.set("build", &paths.build);
        let packages = paths.packages.filter(|manager| self.definition.packages == Some(*manager));
        values.set_list("packages", packages.map(|_| crate::wire::PACKAGES));

        size_runtime(&mut values, compile);
        let compile = choice.compile.as_ref().map(|argv| Step { argv: values.argv(argv), env: Vec::new() });
        size_runtime(&mut values, run);
        for (name, template) in &self.definition.files {
            files = files.file(paths.build.join(name), values.text(template).into_vec());
        }
        let mut env = values.env(&choice.run_env);
        if paths.sources != Path::new(crate::wire::WORKSPACE) {
            env.extend(self.definition.workspace_env.iter().map(|(name, value)| (name.into(), value.into())));
        }
        let run = Step { argv: values.argv(&choice.run), env };
        let code = source.text().filter(|code| code.len() <= MAX_INLINE && !code.contains(&0));
        let inline = choice.run_inline.as_ref().zip(code).map(|(argv, code)| {
            let code = if self.definition.tidy {
                without_bom_or_crlf(code)
            } else {
                code.strip_prefix(BOM).unwrap_or(code).into()
            };
            values.set("code", OsString::from_vec(code));
            values.argv(argv)
        });
        Ok(Recipe { files, compile, run, inline })
    }

    /// The step that would run `source` from `/workspace`, for an interpreter that can be prewarmed.
    pub(crate) fn prewarm_step(&self, source: &ProgramSource) -> Option<Step> {
        let (choice, values) = self.chosen().ok().filter(|_| self.is_python())?;
        let mut values = values.clone();
        let entry = self.entry_of(source).ok().filter(|entry| entry.as_os_str().len() < 256)?;
        values.set("entry", Path::new(crate::wire::WORKSPACE).join(entry));
        Some(Step { argv: values.argv(&choice.run), env: values.env(&choice.run_env) })
    }

    /// The command that starts the stateful interpreter.
    pub(crate) fn interpreter_step(&self) -> Result<Step> {
        let (choice, values) = self.chosen()?;
        let argv = ["{program}", "-c", super::cells::BOOT].map(str::to_owned);
        Ok(Step { argv: values.argv(&argv), env: values.env(&choice.run_env) })
    }

    /// A definition of the user's own may run anything.
    pub(super) fn is_python(&self) -> bool {
        self.is_built_in && self.name == "python"
    }

    fn chosen(&self) -> Result<(&ToolchainDefinition, &Values)> {
        let found = self.found()?;
        Ok((&self.definition.toolchain[found.choice], &found.values))
    }

    fn extension(&self) -> &str {
        self.extensions().first().map_or("", String::as_str)
    }

    /// The entry's name in the sandbox.
    fn entry_of(&self, source: &ProgramSource) -> Result<PathBuf> {
        let given = source.entry(|file| self.owns(file))?;
        let mut entry: PathBuf = given.components().filter(|part| *part != Component::CurDir).collect();
        let needs_extension = match source.body {
            Body::Snippet(_) => true,
            // Compilers go by the extension.
            Body::File { .. } => self.is_compiled() && !self.owns(&entry),
            Body::Folder { .. } | Body::Files { .. } => false,
        };
        if needs_extension {
            entry.add_extension(self.extension());
        }
        Ok(entry)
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
fn size_runtime(values: &mut Values, limits: &CommandLimits) {
    let limit = (limits.memory >> 20).min(1 << 20);
    values.set("heap_mb", (limit * 2).max(64).to_string());
    values.set("young_mb", (limit / 8).clamp(8, 256).to_string());
    values.set("threads", limits.thread_count().to_string());
}

/// Only a first line that ends in CRLF marks a Windows file: a later one may be a script's data.
fn has_bom_or_crlf(text: &[u8]) -> bool {
    text.starts_with(BOM) || has_windows_lines(text)
}

fn has_windows_lines(text: &[u8]) -> bool {
    text.split_inclusive(|&byte| byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r\n"))
}

fn without_bom_or_crlf(text: &[u8]) -> Vec<u8> {
    let text = text.strip_prefix(BOM).unwrap_or(text);
    if !has_windows_lines(text) {
        return text.to_vec();
    }
    let lines = text.split(|&byte| byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    lines.collect::<Vec<_>>().join(&b'\n')
}
