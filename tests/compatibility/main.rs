//! A program that uses all of the last release's Rust API. The check is that it still compiles.
//!
//! The part for the `adk` feature is compiled by `scripts/lint`. `tests/clients/test_compatibility.py`
//! checks the other interfaces.

#![allow(dead_code, deprecated, non_snake_case, clippy::all)]

#[rustfmt::skip]
#[path = "released/api.rs"]
mod released;

/// A caller may have passed a call's future to `tokio::spawn`.
fn resolves_to<T>(_: impl Future<Output = T> + Send) {}
