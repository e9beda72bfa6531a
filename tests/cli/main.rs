//! Drives the real `stockade` binary as a user would.

mod bad_input;
mod files;
mod harness;
mod inspect;
mod judge;
mod launcher;
#[cfg(feature = "mcp")]
mod logging;
#[cfg(feature = "mcp")]
mod mcp;
mod ports;
mod running;
mod signals;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod terminal;
mod verdicts;
