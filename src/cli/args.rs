//! Parses the command line, and reports usage errors.

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use crate::cli::{changes, doctor, image, judge, languages, policy, run};
use crate::console::{self, StdStream};

const EXAMPLES: &str = "\
Examples:
  stockade run hello.py
  stockade run --lang python -c 'print(6 * 7)'
  stockade exec --rw .:/workspace --timeout 5m -- make test
  stockade exec --image python:3.12-slim -- python -V
  stockade judge solution.cpp tests/
  stockade doctor";

/// Run untrusted code behind namespaces, Landlock, a seccomp allowlist and cgroups
#[derive(Parser)]
#[command(name = "stockade", version, after_help = EXAMPLES, args_override_self = true)]
// Only the chosen subcommand's options are built.
#[command(defer = true)]
pub enum CliCommand {
    /// Run a source file, a folder or a snippet, compiling it if need be
    Run(run::Run),
    /// Run a program that is installed on this host, or in an image
    Exec(run::Exec),
    /// Compile a solution once, and judge it on a folder of cases
    Judge(judge::JudgeCommand),
    /// Pull, build, list and remove images
    #[command(subcommand)]
    Image(image::ImageCommand),
    /// List, show, apply and discard the changes that --review has held back
    #[command(subcommand)]
    Changes(changes::ChangesCommand),
    /// Try each layer on this host, and say how to fix those that fail
    Doctor(doctor::Doctor),
    /// List the languages, with their toolchains or what to install
    Languages(languages::Languages),
    /// Show or check a policy
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Serve many tenants over HTTP
    #[cfg(feature = "service")]
    Serve(crate::cli::serve::Serve),
    /// List a cluster's nodes, or bring a host's state into it
    #[cfg(feature = "service")]
    #[command(subcommand)]
    Cluster(crate::cli::cluster::ClusterCommand),
    /// Serve the parent process alone. It is for the Python package of the same version
    #[cfg(feature = "service")]
    #[command(hide = true)]
    Engine(crate::cli::serve::Engine),
    /// Make an API key, and the hash that the service's config takes
    #[cfg(feature = "service")]
    Keygen(crate::cli::serve::Keygen),
    /// Give a Model Context Protocol client a sandbox, on stdin and stdout
    #[cfg(feature = "mcp")]
    Mcp(crate::cli::mcp::Mcp),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read the script
        shell: Shell,
    },
}

impl CliCommand {
    pub fn wants_json(&self) -> bool {
        match self {
            Self::Run(run) => run.options.json,
            Self::Exec(exec) => exec.options.json,
            Self::Judge(judge) => judge.json,
            Self::Image(command) => command.wants_json(),
            Self::Changes(command) => command.wants_json(),
            Self::Doctor(doctor) => doctor.json,
            Self::Languages(languages) => languages.json,
            Self::Policy(command) => command.wants_json(),
            #[cfg(feature = "service")]
            Self::Serve(serve) => serve.json,
            #[cfg(feature = "service")]
            Self::Cluster(command) => command.wants_json(),
            #[cfg(feature = "service")]
            Self::Engine(engine) => engine.json,
            #[cfg(feature = "service")]
            Self::Keygen(keygen) => keygen.json,
            _ => false,
        }
    }
}

/// On `Err`, the help or the usage error has been printed, and the value is the exit status.
pub fn parse() -> Result<CliCommand, u8> {
    CliCommand::try_parse().map_err(|error| {
        let json = std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json");
        let text = error.render().to_string();
        match error.kind() {
            ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
                console::print_result(StdStream::Stdout, text, 0)
                    .unwrap_or_else(|error| console::report_error(&error, false))
            }
            ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
                console::print_result(StdStream::Stderr, text, console::EXIT_FAILED)
                    .unwrap_or(console::EXIT_FAILED)
            }
            ErrorKind::InvalidSubcommand if let Some(advice) = missing_run_hint() => {
                console::report_error(&console::bad_request(advice), json)
            }
            ErrorKind::UnknownArgument if is_stray_value(&error) => {
                let error = console::bad_request(one_line_error(&text));
                console::report_error(&error.with_hint("A program's own arguments go after --"), json)
            }
            _ => console::report_error(&console::bad_request(one_line_error(&text)), json),
        }
    })
}

/// Joins clap's paragraphs into one line, the form that every other error has.
fn one_line_error(rendered: &str) -> String {
    let sentence = |paragraph: &str| {
        // After `--`, a misspelled option would be taken for the program.
        let lines = paragraph.lines().map(str::trim).filter(|line| !line.starts_with("tip: to pass"));
        let separator = if paragraph.starts_with("Usage:") { ", or " } else { " " };
        lines.collect::<Vec<_>>().join(separator).replace("tip:", "Tip:").trim_end_matches('.').to_owned()
    };
    let sentences = rendered.trim_start_matches("error: ").split("\n\n").map(sentence);
    sentences.filter(|sentence| !sentence.is_empty()).collect::<Vec<_>>().join(". ")
}

/// As in `stockade run hello.py a`.
fn is_stray_value(error: &clap::Error) -> bool {
    let argument = error.get(clap::error::ContextKind::InvalidArg).map(ToString::to_string);
    std::env::args_os().nth(1).is_some_and(|first| first == "run")
        && argument.is_some_and(|argument| !argument.starts_with('-'))
}

/// Suggests `run` to a user who typed `stockade hello.py`.
fn missing_run_hint() -> Option<String> {
    let file = std::env::args_os().nth(1).filter(|first| std::path::Path::new(first).is_file())?;
    Some(format!("{file:?} is not a subcommand. To run the file, write stockade run {}", file.display()))
}

pub fn completions(shell: Shell) -> Vec<u8> {
    // Buffered, because the generator panics if a write fails.
    let mut script = Vec::new();
    // The generator would also offer a hidden subcommand.
    let shown =
        Vec::from_iter(CliCommand::command().get_subcommands().filter(|it| !it.is_hide_set()).cloned());
    let mut command = clap::Command::new("stockade").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    clap_complete::generate(shell, &mut command, "stockade", &mut script);
    script
}
