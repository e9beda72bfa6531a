//! The `stockade` command. It is a crate apart from the library, so its fronts can use only the public API.

mod cli;
mod console;
mod flags;
mod logging;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(feature = "service")]
mod service;
#[cfg(feature = "service")]
mod toml_errors;

fn main() -> std::process::ExitCode {
    // Nothing may come before this: see `src/jail/fork.rs`.
    stockade::Stockade::fork_launcher(|subcommand| matches!(subcommand, b"run" | b"exec" | b"judge"));
    cli::main()
}
