//! The privileged side, and the only unsafe code. Its processes are not async and have no threads.
//!
//! ```text
//! supervisor ── spawns ──> launcher ── clones ──> init (pid 1) ── forks ──> command
//! ```
//!
//! - The supervisor is the caller's process. Of this module, it runs only `register_fd`, `can_reexec` and
//!   `fork_launcher`. It trusts the launcher, and nothing that init or a command sends.
//! - The launcher holds the privilege: real root, or every capability in a user namespace of its own. It
//!   makes the cgroups, enforces deadlines and kills. It never reads a job. It trusts the supervisor until
//!   `ToLauncher::Seal`, and afterwards builds only the plans on its allowlist.
//! - Init starts with that privilege, builds the sandbox, drops all of it, and only then starts commands. With
//!   root inside an image it keeps a few capabilities, which hold only in the sandbox's own user namespace.
//!   After `FromInit::Built` it shares a uid with the guest, so the launcher keeps no descriptor from it
//!   and believes it only about its own sandbox. It has no filter, and holds the listener of each command's.
//! - A command joins its cgroup, loads the seccomp filter, and only then reads its job, in `src/worker/`. It
//!   execs the guest, which is hostile, or serves one file call, and is no more trusted for that.
//!
//! Reading order, after the messages in `src/wire/`:
//!
//! 1. `entry`, `fork`, `executable`, `process`: how the launcher starts, and how each process is cloned.
//! 2. `init::build`, which has every step of set-up in order. Then the steps: `root/`, `mounts`,
//!    `namespaces`, `identity`, `uids`, `landlock`.
//! 3. `command`, `seccomp`: what each command adds. `src/worker/command.rs` has the order.
//! 4. `launcher/`: `mod` for the event loop, `allowlist`, `sandbox_state` with `sandboxes`, and
//!    `command_state` with `commands`.
//! 5. `cgroup/`, then `launcher/scans` for the memory that no cgroup counts, and `launcher/pause`. Init's
//!    side of both needs no privilege, and is in `src/worker/init/`.
#![allow(unsafe_code)]

mod async_fd;
mod cgroup;
mod command;
mod entry;
mod executable;
mod fork;
mod identity;
mod init;
mod landlock;
mod launcher;
mod layer_switch;
mod mounts;
mod namespaces;
mod process;
mod rlimits;
mod root;
mod seccomp;

mod uids;

pub(crate) use async_fd::register_fd;
pub(crate) use entry::{LAUNCHER_ENV_VAR, can_reexec};
pub(crate) use fork::fork_launcher;
