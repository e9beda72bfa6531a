//! The command line, with a module for each subcommand.

mod args;
mod changes;
#[cfg(feature = "service")]
mod cluster;
mod doctor;
mod image;
mod image_build;
mod judge;
mod languages;
#[cfg(feature = "mcp")]
mod mcp;
mod options;
mod policy;
mod progress;
mod run;
mod secrets;
#[cfg(feature = "service")]
mod serve;
mod signals;
mod variables;

use std::process::ExitCode;

use args::CliCommand;
use stockade::{Error, ErrorCode, Result};

use crate::console::{self, StdStream};

pub fn main() -> ExitCode {
    let command = match args::parse() {
        Ok(command) => command,
        Err(status) => return status.into(),
    };
    let json = command.wants_json();
    let outcome = execute(command);
    crate::logging::flush();
    outcome.unwrap_or_else(|error| console::report_error(&error, json)).into()
}

/// Returns the exit status.
fn execute(command: CliCommand) -> Result<u8> {
    match command {
        CliCommand::Run(run) => block_on(run.execute()),
        CliCommand::Exec(exec) => block_on(exec.execute()),
        CliCommand::Judge(judge) => block_on(judge.execute()),
        CliCommand::Doctor(doctor) => block_on(doctor.execute()),
        CliCommand::Image(command) => block_on(command.execute()),
        CliCommand::Changes(command) => block_on(command.execute()),
        CliCommand::Languages(languages) => block_on(languages.execute()),
        CliCommand::Policy(command) => command.execute(),
        #[cfg(feature = "service")]
        CliCommand::Serve(serve) => serve.execute(),
        #[cfg(feature = "service")]
        CliCommand::Cluster(command) => block_on(command.execute()),
        #[cfg(feature = "service")]
        CliCommand::Engine(engine) => engine.execute(),
        #[cfg(feature = "service")]
        CliCommand::Keygen(keygen) => keygen.execute(),
        #[cfg(feature = "mcp")]
        CliCommand::Mcp(mcp) => block_on(mcp.execute()),
        CliCommand::Completions { shell } => {
            console::print_result(StdStream::Stdout, args::completions(shell), 0)
        }
    }
}

/// A single-threaded runtime starts faster, and these subcommands mostly wait.
fn block_on(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|cause| Error::new(ErrorCode::Internal, format!("cannot start the runtime: {cause}")))?;
    let status = runtime.block_on(work);
    // Dropping the runtime would wait for a blocking file copy that a signal interrupted.
    runtime.shutdown_background();
    status
}
