//! The privileged side, and the only unsafe code. Its processes are not async and have no threads.
//!
//! ```text
//! supervisor ── spawns ──> launcher ── clones ──> init (pid 1) ── forks ──> command
//! ```
//!
//! - The [`launcher`] holds the privilege: real root, or every capability in a user namespace of its
//!   own. It makes the cgroups, keeps the clocks and does the killing. It never sees a job.
//! - [`init`] starts with that privilege, builds the sandbox, gives all of it up, and only then
//!   starts commands. [`init::build`] is the whole order of set-up.
//! - A [`command`] joins its cgroup, takes the seccomp filter, and only then reads its job.
#![allow(unsafe_code)]

mod async_fd;
mod cgroup;
mod command;
mod entry;
mod executable;
mod exhaustion;
mod identity;
mod init;
mod landlock;
mod launcher;
mod layer_switch;
mod mounts;
mod namespaces;
mod process;
mod proxy;
mod rlimits;
mod root;
mod seccomp;
mod sigstop;
mod uids;
mod uncharged;

pub(crate) use async_fd::register_fd;
pub(crate) use entry::{LAUNCHER_ENV_VAR, can_reexec};
pub(crate) use seccomp::SeccompListener;
