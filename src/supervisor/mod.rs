//! The async side, in the caller's process: sandboxes, commands, streams and verdicts.
//!
//! It needs no privilege, though it keeps whatever the caller has, and it runs nothing in a fork of the
//! caller. Each sandbox and command has a socket to the launcher, which kills it when that closes. So
//! dropping a handle, or the caller's death, cleans up.

mod background;
mod builder;
mod child;
mod compile;
mod denials;
mod engine;
mod environment;
pub(crate) mod files;
pub(crate) mod images;
mod input_file;
mod install;
pub(crate) mod interpreter;
mod ipc;
mod job;
mod judge;
mod languages;
mod launcher;
mod pause;
mod pipe;
mod planner;
mod pool;
mod ports;
mod prewarm;
mod process;
mod programs;
mod proxy;
mod review;
mod sandbox;
mod shell;
mod step;
mod streams;
mod supervised;
mod verdict;
mod versions;

pub use background::{BackgroundProcess, ProcessOutput, Subscription};
pub use builder::Builder;
pub use child::{Child, ChildStdin, Chunk, Event};
pub use engine::Stockade;
pub use judge::Judging;
pub use ports::Forward;
pub use review::ChangeStore;
pub use shell::{Shell, ShellCommand};

pub use pool::{Pool, PoolStats};
pub use sandbox::Sandbox;
