//! `stockade run` and `stockade exec`: their options, and the `Task` built from them.

mod explain;
mod files;
mod input;
mod missing;
mod offer;
mod printer;
mod relay;
mod session;
mod terminal;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use stockade::{Command, Program, Result, Task};

use crate::cli::options::{HostOptions, PolicyOptions};
use crate::cli::variables;
use crate::console::bad_request;
use crate::flags::PublishedPort;
use crate::logging::LogOptions;

const EXIT_STATUS: &str = "\
The exit status is the program's own, 128+N for signal N, 137 for the memory, CPU and output limits,
124 for a timeout, 125 if Stockade or the request fails, and 126 or 127 if the program cannot be run
or found.";

#[derive(Args)]
#[command(
    override_usage = "stockade run [OPTIONS] FILE|DIR [-- ARGS]\n       \
                      stockade run [OPTIONS] --lang LANGUAGE -c CODE [-- ARGS]",
    after_help = EXIT_STATUS
)]
pub struct Run {
    /// A source file, or a folder whose entry is named main.*
    #[arg(value_name = "FILE|DIR", value_hint = ValueHint::AnyPath)]
    path: Option<PathBuf>,
    /// Arguments for the program
    #[arg(last = true)]
    args: Vec<OsString>,
    /// The language of -c, or of a file whose extension does not tell. NAME@VERSION chooses a version
    #[arg(short, long, value_name = "LANGUAGE")]
    lang: Option<String>,
    /// Run this code instead of a file
    #[arg(short, long, allow_hyphen_values = true)]
    code: Option<OsString>,
    /// An option for the compiler, such as -std=c++17
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    compile_arg: Vec<OsString>,
    #[command(flatten)]
    pub options: RunOptions,
}

#[derive(Args)]
#[command(override_usage = "stockade exec [OPTIONS] -- PROGRAM [ARGS]", after_help = EXIT_STATUS)]
pub struct Exec {
    /// A path in the sandbox or a name in its PATH, then the arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten)]
    pub options: RunOptions,
}

#[derive(Args)]
pub struct RunOptions {
    /// Set a variable, to your own value if you give none. The program inherits no others
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// The working directory in the sandbox, by default an image's WORKDIR if it has one [default: /workspace]
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Copy a file or a folder into /workspace
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    file: Vec<PathBuf>,
    /// Install a package from pip, npm or NuGet first, such as numpy==2.* or lodash@4
    #[arg(long, value_name = "SPEC", allow_hyphen_values = true)]
    package: Vec<String>,
    /// Afterwards, copy the files that the run made in /workspace to this folder
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    out: Option<PathBuf>,
    /// Let this host reach a port in the sandbox, at 127.0.0.1:HOST_PORT or at a free port
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<PublishedPort>,
    /// Send the program's stderr to its stdout, so that the two keep their order. That is the default if yours are one file
    #[arg(long)]
    merge_output: bool,
    /// Give the program a terminal of its own. Ctrl-] three times stops it
    #[arg(short, long)]
    tty: bool,
    /// Print one JSON object with the output, the verdict and the usage
    #[arg(long)]
    pub json: bool,
    /// With --json, give the output in base64
    #[arg(long, requires = "json")]
    base64: bool,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    log: LogOptions,
}

/// A `Command` and a `Program` have the same methods, but no trait for them.
macro_rules! task {
    ($task:expr, $args:expr, $options:expr) => {{
        let mut task = $task.args($args).packages(&$options.package);
        for variable in &$options.env {
            let (name, value) = variables::resolve(variable)?;
            task = task.env(name, value);
        }
        if let Some(bytes) = (!$options.tty).then(input::whole_file).transpose()?.flatten() {
            task = task.stdin(bytes);
        }
        if $options.merge_output || !$options.json && printer::has_one_output() {
            task = task.merge_output();
        }
        if $options.tty {
            let (rows, columns) = terminal::size();
            task = task.terminal(rows, columns);
        }
        Task::from($options.cwd.iter().fold(task, |task, folder| task.cwd(folder)))
    }};
}

impl RunOptions {
    /// Whether a person is typing to the program.
    fn is_interactive(&self) -> bool {
        self.tty && !self.json && terminal::is_interactive()
    }
}

impl Run {
    pub async fn execute(self) -> Result<u8> {
        let program = match (self.path, self.code, self.lang) {
            (Some(path), None, lang) => lang.into_iter().fold(Program::load(path)?, Program::language),
            (None, Some(code), Some(lang)) => Program::new(lang, code.into_vec()),
            (None, Some(_), None) => return Err(bad_request("-c needs a language, as in --lang python")),
            (Some(_), Some(_), _) => {
                return Err(bad_request("give a file or -c, not both")
                    .with_hint("The program's arguments go after --"));
            }
            (None, None, _) => {
                return Err(bad_request("nothing to run: give a file, a folder, or --lang LANGUAGE -c CODE"));
            }
        };
        let program = program.compile_args(&self.compile_arg);
        session::execute(task!(program, &self.args, self.options), &self.options).await
    }
}

impl Exec {
    pub async fn execute(self) -> Result<u8> {
        let Some((program, args)) = self.command.split_first() else {
            return Err(bad_request("nothing to run: name a program, as in stockade exec -- ls -l"));
        };
        session::execute(task!(Command::new(program), args, self.options), &self.options).await
    }
}
