//! Registers a descriptor with the supervisor's runtime. It is here only because that is unsafe.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Listener;
use crate::wire::{Channel, Leash};

/// A type that is nothing but an [`OwnedFd`].
pub(crate) trait Owned: AsRawFd {}

impl Owned for OwnedFd {}
impl Owned for Channel {}
impl Owned for Leash {}
impl Owned for Listener {}

pub(crate) fn watch<T: Owned>(fd: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: `fd` owns its descriptor and moves into the `AsyncFd`, which deregisters it before
    // dropping it. No caller replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
