//! What a client asks to run.

use std::collections::{BTreeMap, HashMap};
use std::path::{Component, Path};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use stockade::{Command, ErrorCode, Language, Manifest, Policy, Program, Stockade};
use utoipa::ToSchema;

use super::body::{self, Object};
use super::limits::RequestedLimits;
use crate::service::audience::Audience;
use crate::service::failure::{ApiResult, Failure, audience};

const MAX_FILES: usize = 1000;
/// Above the library's own limit on the depth of a path.
const MAX_COMPONENTS: usize = 256;
/// The kernel's limits on one argument or variable, and on all of them.
const MAX_STRING: usize = 128 << 10;
const MAX_STRINGS: usize = 2 << 20;

/// One of `language` with `code`, `language` with `files`, and `command`.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"language": "python", "code": "print(6 * 7)"}), json!({"command": ["uname", "-s"]})))]
pub(super) struct Job {
    /// A name or an alias from `/v1/languages`, which may end in a version, as `python@3.12` does.
    pub language: Option<String>,
    /// The program's source.
    pub code: Option<String>,
    /// The program's files.
    #[schema(value_type = Option<Vec<File>>, min_items = 1, max_items = 1000)]
    pub files: Option<Vec<Object<File>>>,
    /// The path in `files` that starts the program. Without it, that is the `main.*`, or else the first
    /// with an extension of the language, or else the first.
    pub entry: Option<String>,
    /// A program in the sandbox, and its arguments. No shell reads them.
    #[schema(min_items = 1)]
    pub command: Option<Vec<String>>,
    /// Packages to install for `language`, such as `numpy==2.*`. Only `/v1/run` takes them.
    #[schema(max_items = 64)]
    pub packages: Option<Vec<String>>,
    /// Options for the compiler, from those that the operator allows, such as `-std=c++17`.
    #[schema(max_items = 256)]
    pub compile_args: Option<Vec<String>>,
    /// More arguments.
    pub args: Option<Vec<String>>,
    /// All of the standard input.
    pub stdin: Option<String>,
    /// The encoding of `stdin`.
    pub stdin_encoding: Option<Encoding>,
    /// Environment variables.
    pub env: Option<BTreeMap<String, String>>,
    /// The working directory. A relative one is beneath the workspace.
    pub cwd: Option<String>,
    /// The name of one of your policies. Without it, that is the first, or the sandbox's.
    pub policy: Option<String>,
    /// An image to run in, such as `python:3.12`. It is pulled if need be. Only `/v1/run` takes one.
    pub image: Option<String>,
    /// Whom to run as in an image: `NAME` or `UID`, with `:GROUP` or `:GID` if need be.
    pub user: Option<String>,
    pub limits: Option<RequestedLimits>,
    /// The encoding of the output.
    pub encoding: Option<Encoding>,
    /// Whether both streams arrive as `stdout`, in the order that they were written.
    pub merge_output: Option<bool>,
    /// Strings for the audit log, beside any of its sandbox.
    pub labels: Option<BTreeMap<String, String>>,
    /// These two are only for Judge0's routes. The archive is unpacked beside `files`.
    #[serde(skip)]
    pub zip: Option<Vec<u8>>,
    #[serde(skip)]
    pub compile_command: Option<Vec<String>>,
    /// Only a WebSocket or a background process can ask for one.
    #[serde(skip)]
    pub terminal: Option<TerminalSize>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TerminalSize {
    #[schema(maximum = 65535)]
    pub rows: u16,
    #[schema(maximum = 65535)]
    pub columns: u16,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    /// Relative, with no `..`.
    pub path: String,
    pub content: String,
    /// The encoding of `content`.
    pub encoding: Option<Encoding>,
}

/// In `utf8`, which is the default, output that is not text gets replacement characters.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case", try_from = "String")]
pub(super) enum Encoding {
    #[default]
    Utf8,
    Base64,
}

pub(super) enum JobTask<'a> {
    Command(Command),
    Program(Program, &'a Language),
}

impl JobTask<'_> {
    pub fn language_name(&self) -> Option<String> {
        match self {
            Self::Command(_) => None,
            Self::Program(_, language) => Some(language.name().into()),
        }
    }
}

impl TryFrom<String> for Encoding {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        match name.as_str() {
            "utf8" => Ok(Self::Utf8),
            "base64" => Ok(Self::Base64),
            _ => Err("write \"utf8\" or \"base64\""),
        }
    }
}

impl Encoding {
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }

    pub fn decode(self, text: String, field: &str) -> ApiResult<Vec<u8>> {
        match self {
            Self::Utf8 => Ok(text.into()),
            Self::Base64 => {
                let bare = Vec::from_iter(text.bytes().filter(|byte| !byte.is_ascii_whitespace()));
                BASE64_STANDARD
                    .decode(bare)
                    .map_err(|cause| Failure::invalid(field, format!("it is not base64: {cause}")))
            }
        }
    }
}

/// A command and a program have these methods each, and share no trait.
macro_rules! with_options {
    ($task:expr, $job:expr) => {{
        let mut task = $task.args($job.args.iter().flatten());
        task = $job.env.iter().flatten().fold(task, |task, (name, value)| task.env(name, value));
        task = $job.cwd.iter().fold(task, |task, cwd| task.cwd(cwd));
        task = $job.user.iter().fold(task, |task, user| task.user(user));
        task = $job.terminal.iter().fold(task, |task, size| task.terminal(size.rows, size.columns));
        task = if $job.merge_output == Some(true) { task.merge_output() } else { task };
        match $job.stdin.take() {
            Some(text) => task.stdin($job.stdin_encoding.unwrap_or_default().decode(text, "stdin")?),
            None => task,
        }
    }};
}

impl Job {
    /// Reads a job that may have a `terminal`. An error that is no one field's names `whole`.
    pub fn with_terminal(mut fields: Map<String, Value>, whole: &str) -> ApiResult<Self> {
        #[derive(Deserialize)]
        struct Extra {
            terminal: Option<Object<TerminalSize>>,
        }
        let Extra { terminal } = body::read(Value::from_iter(fields.remove_entry("terminal")), whole)?;
        Ok(Self { terminal: terminal.map(|Object(size)| size), ..body::read(Value::Object(fields), whole)? })
    }

    /// Takes the source and the input out of the request.
    pub fn take_task<'a>(&mut self, stockade: &'a Stockade, policy: &Policy) -> ApiResult<JobTask<'a>> {
        self.check_strings()?;
        let Some(command) = self.command.take() else {
            let (program, language) = self.program(stockade, policy)?;
            let program = self.compile_command.iter().fold(program, Program::compile_command);
            let program = program.compile_args(self.compile_args.iter().flatten());
            return Ok(JobTask::Program(
                with_options!(program, self).packages(self.packages.iter().flatten()),
                language,
            ));
        };
        let for_programs = [
            ("language", self.language.is_some()),
            ("code", self.code.is_some()),
            ("files", self.files.is_some()),
            ("entry", self.entry.is_some()),
            ("packages", self.packages.is_some()),
            ("compile_args", self.compile_args.is_some()),
        ];
        if let Some((field, _)) = for_programs.iter().find(|(_, is_given)| *is_given) {
            return Err(Failure::invalid(field, "it cannot go with command").with_hint("Leave one out"));
        }
        let (program, args) =
            command.split_first().filter(|(program, _)| !program.is_empty()).ok_or_else(|| {
                Failure::invalid("command", "it has no program")
                    .with_hint("Write one and its arguments, such as [\"ls\", \"-l\"]")
            })?;
        Ok(JobTask::Command(with_options!(Command::new(program).args(args), self)))
    }

    fn program<'a>(&mut self, stockade: &'a Stockade, policy: &Policy) -> ApiResult<(Program, &'a Language)> {
        let name = &self.language.clone().ok_or_else(|| {
            Failure::invalid("language", "it is missing")
                .with_hint("Give language with code or files, or give command")
        })?;
        let language = installed_language(stockade, policy, name)?;
        let program = match (self.code.take(), self.files.take()) {
            (Some(_), Some(_)) => {
                return Err(Failure::invalid("files", "it cannot go with code").with_hint("Leave one out"));
            }
            (Some(_), None) if self.entry.is_some() => {
                return Err(Failure::invalid("entry", "it goes only with files"));
            }
            (Some(code), None) => Program::new(name, code),
            (None, None) => {
                return Err(Failure::invalid("code", "it is missing").with_hint("Give code or files"));
            }
            (None, Some(files)) => self.multi_file_program(name, language, files)?,
        };
        Ok((program, language))
    }

    fn multi_file_program(
        &mut self,
        name: &str,
        language: &Language,
        files: Vec<Object<File>>,
    ) -> ApiResult<Program> {
        if !(1..=MAX_FILES).contains(&files.len()) {
            return Err(Failure::invalid("files", format!("give from 1 to {MAX_FILES} of them")));
        }
        check_distinct(&files)?;
        let paths = || files.iter().map(|file| without_dot_prefix(&file.0.path));
        let is_main = |path: &&Path| {
            path.with_extension("").as_os_str().eq_ignore_ascii_case("main") && is_source(language, path)
        };
        let entry = match &self.entry {
            Some(entry) => paths().find(|path| *path == without_dot_prefix(entry)),
            None => {
                paths().find(is_main).or(paths().find(|path| is_source(language, path))).or(paths().next())
            }
        };
        let entry = entry
            .ok_or_else(|| Failure::invalid("entry", "it is not the path of one of the files"))?
            .to_owned();
        let mut manifest =
            self.zip.take().into_iter().fold(Manifest::new(), |files, zip| files.zip(zip, "."));
        for (index, Object(file)) in files.into_iter().enumerate() {
            let content =
                file.encoding.unwrap_or_default().decode(file.content, &format!("files[{index}].content"))?;
            manifest = manifest.file(file.path, content);
        }
        Ok(Program::from_files(name, entry, manifest))
    }

    /// `allowed` is the operator's list, in which a `*` at the end matches anything.
    pub fn check_compile_args(&self, allowed: &[String]) -> ApiResult<()> {
        let matches = |arg: &str, pattern: &str| {
            // A compiler reads further options from `@FILE`, and gcc does so even after `-D`.
            let fits = |start: &str| {
                start.is_empty() || arg.strip_prefix(start).is_some_and(|rest| !rest.starts_with('@'))
            };
            pattern.strip_suffix('*').map_or(arg == pattern, fits)
        };
        match self
            .compile_args
            .iter()
            .flatten()
            .find(|arg| !allowed.iter().any(|pattern| matches(arg, pattern)))
        {
            Some(arg) => Err(Failure::invalid("compile_args", format!("{arg:?} is not allowed"))
                .with_hint(format!("Use only {allowed:?}, or ask the operator"))),
            None => Ok(()),
        }
    }

    /// The library checks these too, but cannot say which field is at fault.
    pub fn check_strings(&self) -> ApiResult<()> {
        let lists = [("command", &self.command), ("args", &self.args), ("compile_args", &self.compile_args)];
        let words = lists
            .into_iter()
            .flat_map(|(field, list)| list.iter().flatten().map(move |word| (field, "", word)));
        let variables = self.env.iter().flatten().map(|(name, value)| ("env", name.as_str(), value));
        let mut total = 0;
        for (field, name, text) in words.chain(variables).chain(self.cwd.iter().map(|cwd| ("cwd", "", cwd))) {
            // As execve(2) counts it: with an equals sign, a terminator and a pointer.
            let length = name.len() + text.len() + 2;
            total += length + 8;
            if length > MAX_STRING || total > MAX_STRINGS {
                let why = "each argument and variable is under 128 KiB, and all come to 2 MiB";
                return Err(Failure::new(ErrorCode::TooLarge, why)
                    .at(field)
                    .with_hint("Use stdin or a file"));
            }
            if name.contains('\0') || text.contains('\0') {
                return Err(Failure::invalid(field, "it holds a NUL byte")
                    .with_hint("Pass binary data on stdin or in a file"));
            }
            if field == "env" && (name.is_empty() || name.contains('=')) {
                return Err(Failure::invalid(
                    field,
                    format!("{name:?} is empty or has a \"=\", so it cannot name a variable"),
                ));
            }
        }
        Ok(())
    }
}

/// Whether an image has it shows only in a sandbox.
pub(super) fn installed_language<'a>(
    stockade: &'a Stockade,
    policy: &Policy,
    name: &str,
) -> ApiResult<&'a Language> {
    let found = stockade.language(name);
    // The local engine has asked no toolchain for its version, and the host's say nothing of an image's. So the run
    // chooses, and until then the language's first version stands in.
    if (audience() == Audience::Parent || policy.image_name().is_some())
        && let (Err(_), Some((base, _))) = (&found, name.split_once('@'))
        && let Ok(first) = stockade.language(base)
    {
        return Ok(first);
    }
    let language = found.map_err(|error| Failure::from(error).at("language"))?;
    if policy.image_name().is_some() {
        return Ok(language);
    }
    // The library's reason names host paths.
    language.locate().map(|_| language).map_err(|error| {
        if audience() == Audience::Parent {
            return Failure::from(error).at("language");
        }
        let why = format!("{} is not installed on this host", language.name());
        Failure::new(ErrorCode::LanguageUnavailable, why)
            .at("language")
            .with_hint("/v1/languages lists those that are")
    })
}

/// Refuses two files with the same path. The library would silently keep the last.
fn check_distinct(files: &[Object<File>]) -> ApiResult<()> {
    let mut seen = HashMap::new();
    for (index, Object(file)) in files.iter().enumerate() {
        let mut names = Vec::new();
        // A deeper path is refused later, and would only take memory here.
        for part in Path::new(&file.path).components().take(MAX_COMPONENTS) {
            match (part, names.last()) {
                (Component::CurDir, _) => {}
                (Component::ParentDir, Some(Component::Normal(_))) => drop(names.pop()),
                _ => names.push(part),
            }
        }
        if let Some(first) = seen.insert(names, index) {
            let why = format!("files[{first}] and files[{index}] have one path, {:?}", file.path);
            return Err(Failure::invalid("files", why).with_hint("Leave one out"));
        }
    }
    Ok(())
}

/// Without a leading `./`.
fn without_dot_prefix(path: &str) -> &Path {
    Path::new(path).strip_prefix(".").unwrap_or(Path::new(path))
}

pub(super) fn is_source(language: &Language, path: &Path) -> bool {
    path.extension()
        .is_some_and(|found| language.extensions().iter().any(|own| found.eq_ignore_ascii_case(own)))
}
