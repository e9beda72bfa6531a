//! Languages and toolchains on the real kernel. `scripts/install-toolchains` provides what they need.
#![cfg(feature = "cli")]

mod compile_cache;
mod custom;
mod discovery;
mod each;
mod interactive;
mod prebuilt;
mod runtimes;
#[path = "../support/skip.rs"]
mod skip;
mod sources;
mod stack;
mod support;
mod typescript;
mod versions;
