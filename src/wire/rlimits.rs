//! The resource limits that both init and a command set.

use std::io;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Without root these two draw on the caller's own quota, and must leave some of it.
pub(crate) fn limit_queues() -> io::Result<()> {
    set_rlimit(Resource::RLIMIT_SIGPENDING, 4096, 4096)?;
    set_rlimit(Resource::RLIMIT_MSGQUEUE, 400 << 10, 400 << 10)
}

/// As far as the present hard limit allows.
pub(crate) fn set_rlimit(resource: Resource, soft: u64, hard: u64) -> io::Result<()> {
    let hard = hard.min(getrlimit(resource)?.1);
    Ok(setrlimit(resource, soft.min(hard), hard)?)
}
