//! Stockade behind the traits of adk-rust's `adk-sandbox` crate. Needs the feature `adk`.
//!
//! [`Client`] gives an agent a workspace, and [`Backend`] runs one snippet at a time.
//! `docs/guides/adk-rust.md` says how they behave.

mod backend;
mod client;
mod path;
mod session;
mod snapshot_folder;
mod stderr;
mod workspaces;

pub use backend::Backend;
pub use client::Client;
