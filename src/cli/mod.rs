//! The command line, with a module for each subcommand.

mod args;
mod doctor;
mod languages;
#[cfg(feature = "mcp")]
mod mcp;
mod options;
mod policy;
mod run;
#[cfg(feature = "service")]
mod serve;

use std::process::ExitCode;

use args::Action;
use stockade::{Error, ErrorCode, Result};

use crate::console::{self, Stream};

pub fn main() -> ExitCode {
    let action = match args::parse() {
        Ok(action) => action,
        Err(status) => return status.into(),
    };
    let json = action.wants_json();
    perform(action).unwrap_or_else(|error| console::fail(&error, json)).into()
}

/// Returns the exit status.
fn perform(action: Action) -> Result<u8> {
    match action {
        Action::Run(run) => block_on(run.perform()),
        Action::Exec(exec) => block_on(exec.perform()),
        Action::Doctor(doctor) => block_on(doctor.perform()),
        Action::Languages(languages) => block_on(languages.perform()),
        Action::Policy(action) => action.perform(),
        #[cfg(feature = "service")]
        Action::Serve(serve) => serve.perform(),
        #[cfg(feature = "service")]
        Action::Engine(engine) => engine.perform(),
        #[cfg(feature = "service")]
        Action::Keygen(keygen) => keygen.perform(),
        #[cfg(feature = "mcp")]
        Action::Mcp(mcp) => block_on(mcp.perform()),
        Action::Completions { shell } => console::finish(Stream::Stdout, args::completions(shell), 0),
    }
}

/// One thread starts sooner than a pool, and a subcommand that only waits needs no more.
fn block_on(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|cause| Error::new(ErrorCode::Internal, format!("cannot start the runtime: {cause}")))?;
    let status = runtime.block_on(work);
    // Dropping it would wait for a copy that a signal has cut short.
    runtime.shutdown_background();
    status
}
