//! The snippet fuzzer. `cargo test` checks its pure parts, and `scripts/fuzz` runs the rest.

mod calls;
mod case;
mod generate;
mod guest;
#[path = "../support/images.rs"]
mod images;
mod judge;
#[path = "../oracle/mod.rs"]
mod oracle;
mod origin;
mod play;
mod pure;
mod rig;
mod shrink;
#[path = "../support/mod.rs"]
mod support;
mod tally;
