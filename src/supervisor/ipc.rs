//! Waiting on a [`Channel`]. Nothing stays registered, so handles outlive the runtime that made them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;

use crate::wire::{Channel, Received};

const IN_FLIGHT_TIMEOUT: Duration = Duration::from_secs(5);

/// The next message, or `None` at the end.
pub(super) async fn receive<T: DeserializeOwned>(channel: &Channel) -> io::Result<Option<Received<T>>> {
    match channel.try_receive() {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
        done => return done,
    }
    // A copy, because one descriptor cannot be registered by two waiters.
    let watched = crate::jail::register_fd(channel.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
    watched.async_io(Interest::READABLE, |_| channel.try_receive()).await
}

/// Sends a message with a socket for its answer. There is none if the launcher has closed `channel`.
pub(super) async fn ask<T: DeserializeOwned>(
    channel: &Channel,
    message: &impl Serialize,
) -> io::Result<Option<T>> {
    let (ours, theirs) = Channel::pair()?;
    if send(channel, message, &[theirs.as_fd()]).await.is_err() {
        return Ok(None);
    }
    drop(theirs);
    Ok(receive(&ours).await?.map(|answer| answer.message))
}

/// Waits while the launcher's receive buffer is full.
pub(super) async fn send(
    channel: &Channel,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let start = std::time::Instant::now();
    loop {
        match channel.send(message, fds) {
            Err(cause)
                if cause.raw_os_error() == Some(libc::ETOOMANYREFS)
                    && start.elapsed() > IN_FLIGHT_TIMEOUT =>
            {
                return Err(io::Error::other(
                    "this user has too many descriptors in flight between sockets, and without root a guest's \
                     count too. Raise `ulimit -n`, or run as root",
                ));
            }
            // No event announces that descriptors in flight have arrived, so this polls.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::ETOOMANYREFS)) => {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            done => return done,
        }
    }
}
