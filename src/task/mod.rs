//! What to run: a [`Command`] or a [`Program`], with the options that they share.

pub(crate) mod judge;
pub(crate) mod manifest;
pub(crate) mod program;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

pub use judge::{Case, Compare, Judge, TestData};
pub use manifest::Manifest;
pub(crate) use manifest::ManifestItem;
pub use program::Program;
pub(crate) use program::ProgramSource;

use crate::policy::image::check_user;
use crate::policy::strings::{check_string, check_variable};
use crate::wire::TerminalSize;
use crate::{Error, ErrorCode, Limits, Result};

/// The kernel's limit on all arguments and variables, under the guest's 8 MiB stack.
const MAX_STRINGS: usize = 2 << 20;
const MAX_COMPILE_ARGS: usize = 256;
const MAX_STDIN: usize = 1 << 30;
/// The most input that a guest gets as a regular file.
pub(crate) const MAX_STDIN_FILE: usize = 256 << 20;

/// The start of a command line, as a list of processes shows it.
pub(crate) fn shorten(line: &str) -> String {
    line[..line.floor_char_boundary(1000)].into()
}

#[derive(Debug, Clone, Default)]
pub(crate) struct TaskOptions {
    /// As in [`ExecSpec`](crate::wire::ExecSpec).
    pub fallbacks: Vec<OsString>,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub unset: Vec<OsString>,
    pub cwd: Option<PathBuf>,
    pub stdin: Option<Arc<Vec<u8>>>,
    pub packages: Vec<String>,
    pub limits: Limits,
    pub compile_limits: Limits,
    pub terminal: Option<TerminalSize>,
    pub merges_output: bool,
    pub user: Option<String>,
}

/// The builder methods of a type that has an `options` field.
macro_rules! option_methods {
    () => {
        /// Adds an argument, of less than 128 KiB. Arguments and variables come to at most 2 MiB.
        #[must_use]
        pub fn arg(self, arg: impl AsRef<std::ffi::OsStr>) -> Self {
            self.args([arg])
        }

        /// Adds arguments.
        #[must_use]
        pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Self {
            self.options.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
            self
        }

        /// Sets a variable. The guest inherits none from the caller.
        #[must_use]
        pub fn env(mut self, name: impl AsRef<std::ffi::OsStr>, value: impl AsRef<std::ffi::OsStr>) -> Self {
            self.options.env.push((name.as_ref().to_owned(), value.as_ref().to_owned()));
            self
        }

        /// Leaves out a variable that the sandbox or the policy would set.
        #[must_use]
        pub fn env_remove(mut self, name: impl AsRef<std::ffi::OsStr>) -> Self {
            self.options.env.retain(|(set, _)| set != name.as_ref());
            self.options.unset.push(name.as_ref().to_owned());
            self
        }

        /// Gives it a private terminal of this size in place of pipes. All output is then stdout,
        /// input is echoed, and the end of the input is Ctrl-D.
        #[must_use]
        pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
            self.options.terminal = Some($crate::wire::TerminalSize { rows, columns });
            self
        }

        /// Sends its standard error to its standard output, so that the two keep their order.
        #[must_use]
        pub fn merge_output(mut self) -> Self {
            self.options.merges_output = true;
            self
        }

        /// Sets the working directory in the sandbox. A relative one is beneath the workspace.
        #[must_use]
        pub fn cwd(mut self, folder: impl AsRef<std::path::Path>) -> Self {
            self.options.cwd = Some(folder.as_ref().to_owned());
            self
        }

        /// Runs it as another user of an image: `NAME` or `UID`, with `:GROUP` or `:GID` if need be. That takes
        /// [root inside](crate::Policy::allow_root), on a host where Stockade is root.
        #[must_use]
        pub fn user(mut self, user: impl Into<String>) -> Self {
            self.options.user = Some(user.into());
            self
        }

        /// Gives all of its standard input, at most 1 GiB. Up to 256 MiB, it is a regular file, and not a pipe.
        #[must_use]
        pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
            self.options.stdin = Some(std::sync::Arc::new(bytes.into()));
            self
        }

        /// Adds packages for its language, such as `numpy==2.*` or `lodash@4`: at most 64, of 200 bytes each.
        ///
        /// They are installed in a sandbox of their own, or taken from the cache. If that fails, the result
        /// has [`Stage::Install`](crate::Stage::Install). A command must be a language's, such as `python3`.
        #[must_use]
        pub fn packages(mut self, specs: impl IntoIterator<Item = impl Into<String>>) -> Self {
            self.options.packages.extend(specs.into_iter().map(Into::into));
            self
        }

        /// Narrows the policy's limits for the run stage. A wider one is an error.
        #[must_use]
        pub fn limits(mut self, limits: $crate::Limits) -> Self {
            self.options.limits = self.options.limits.overlaid(&limits);
            self
        }
    };
}
pub(crate) use option_methods;

/// A program that is in the sandbox, with its arguments.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// # use stockade::{Command, Policy, Stockade};
/// let sort = Command::new("sort").arg("-r").stdin("a\nb\n");
/// let out = Stockade::new().await?.run(&Policy::default(), sort).await?;
/// assert_eq!(out.stdout.text(), "b\na\n");
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Command {
    program: OsString,
    options: TaskOptions,
}

impl Command {
    /// A path in the sandbox, or a name to look up in the guest's `PATH`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { program: program.as_ref().to_owned(), options: TaskOptions::default() }
    }

    /// A command line for Bash, or for `sh` in a sandbox that has no Bash.
    pub fn shell(line: impl AsRef<OsStr>) -> Self {
        let mut shell = Self::bash();
        shell.options.fallbacks.push("/bin/sh".into());
        shell.args(["-c", "--"]).arg(line)
    }

    /// Bash, which some images have only in another folder of their `PATH`.
    pub(crate) fn bash() -> Self {
        let options = TaskOptions { fallbacks: vec!["bash".into()], ..TaskOptions::default() };
        Self { program: "/bin/bash".into(), options }
    }

    pub(crate) fn into_parts(self) -> (OsString, TaskOptions) {
        (self.program, self.options)
    }

    option_methods!();
}

/// A [`Command`] or a [`Program`]. Every call that runs one takes either.
#[derive(Debug, Clone)]
pub struct Task {
    pub(crate) kind: TaskKind,
    pub(crate) options: TaskOptions,
}

#[derive(Debug, Clone)]
pub(crate) enum TaskKind {
    Command(OsString),
    Program(ProgramSource),
}

impl From<Command> for Task {
    fn from(command: Command) -> Self {
        Self { kind: TaskKind::Command(command.program), options: command.options }
    }
}

impl From<Program> for Task {
    fn from(program: Program) -> Self {
        Self { kind: TaskKind::Program(program.source), options: program.options }
    }
}

impl Task {
    /// For a list of processes: a command's words, of which a long line keeps only its start.
    pub(crate) fn describe(&self) -> String {
        let TaskKind::Command(program) = &self.kind else { return "(a program)".into() };
        let words = match &self.options.args[..] {
            [flag, end, line] | [flag, end, line, _] if flag == "-c" && end == "--" => vec![line],
            args => Vec::from_iter([program].into_iter().chain(args)),
        };
        shorten(&Vec::from_iter(words.iter().map(|word| word.to_string_lossy())).join(" "))
    }

    /// Refuses what no sandbox could run.
    pub(crate) fn check(&self) -> Result<()> {
        let TaskOptions { args, env, cwd, stdin, limits, compile_limits, user, .. } = &self.options;
        user.as_deref().map_or(Ok(()), check_user)?;
        [limits, compile_limits]
            .into_iter()
            .try_for_each(|limits| limits.check(ErrorCode::InvalidRequest))?;
        if let TaskKind::Command(program) = &self.kind {
            if program.is_empty() {
                return Err(Error::request("the program's name is empty"));
            }
            check_string("the program's name", program, 0)?;
        }
        if let TaskKind::Program(ProgramSource { compile_args, .. }) = &self.kind {
            if compile_args.len() > MAX_COMPILE_ARGS || compile_args.iter().any(|arg| arg.len() > 4096) {
                let why = format!("give at most {MAX_COMPILE_ARGS}, of up to 4096 bytes each");
                return Err(Error::too_large(why).with_field("compile_args"));
            }
            compile_args.iter().try_for_each(|arg| check_string("an option for the compiler", arg, 0))?;
        }
        args.iter().try_for_each(|arg| check_string("an argument", arg, 0))?;
        env.iter().try_for_each(|(name, value)| check_variable(name, value))?;
        cwd.iter().try_for_each(|cwd| check_string("the working directory", cwd.as_os_str(), 0))?;
        let strings =
            args.iter().map(|arg| arg.len()).chain(env.iter().map(|(name, value)| name.len() + value.len()));
        // Each also costs a pointer and a terminator.
        if strings.map(|length| length + 9).sum::<usize>() > MAX_STRINGS {
            return Err(Error::too_large(
                "the arguments and variables exceed 2 MiB: pass the data on stdin or in a file",
            ));
        }
        if stdin.as_ref().is_some_and(|bytes| bytes.len() > MAX_STDIN) {
            return Err(Error::too_large("the standard input exceeds 1 GiB: stream it to a spawned command"));
        }
        Ok(())
    }
}
