//! The async side, in the caller's process: sandboxes, commands, streams and verdicts.
//!
//! It has no privilege and runs nothing in a fork of the caller. What it owns, it owns through a
//! socket to the launcher, so dropping a handle or dying is all it takes to end things.

mod builder;
mod child;
mod denials;
mod engine;
mod environment;
pub(crate) mod files;
mod install;
mod interpreter;
mod ipc;
mod job;
mod launcher;
mod pause;
mod planner;
mod pool;
mod prewarm;
mod process;
mod programs;
mod sandbox;
mod step;
mod streams;
mod verdict;

pub use builder::Builder;
pub use child::{Child, ChildStdin, Chunk, Event};
pub use engine::Stockade;
pub use interpreter::{Cell, Interpreter};
pub use pool::{Pool, PoolStats};
pub use sandbox::Sandbox;
