//! Registers a descriptor with the supervisor's runtime. It is here only because that is unsafe.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::wire::{Channel, KillOnDrop};

/// A type that is nothing but an [`OwnedFd`].
pub(crate) trait OwnsFd: AsRawFd {}

impl OwnsFd for OwnedFd {}
impl OwnsFd for std::sync::Arc<OwnedFd> {}
impl OwnsFd for Channel {}
impl OwnsFd for KillOnDrop {}

pub(crate) fn register_fd<T: OwnsFd>(fd: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: `fd` keeps its descriptor open and moves into the `AsyncFd`, which deregisters it before
    // dropping it. No caller replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
