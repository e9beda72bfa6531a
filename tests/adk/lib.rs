//! Stockade under the real adk-rust crates, on the real kernel.

#[cfg(test)]
#[path = "../support/mod.rs"]
mod support;

#[cfg(test)]
mod agent;
#[cfg(test)]
mod backend;
#[cfg(test)]
mod client;
#[cfg(test)]
mod rig;
#[cfg(test)]
mod runner;
#[cfg(test)]
mod session;

#[cfg(doctest)]
#[doc = include_str!("../../docs/guides/adk-rust.md")]
struct Manual;
