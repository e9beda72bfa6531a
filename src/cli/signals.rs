//! The signals that ask the command to stop.

use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::Duration;

use stockade::{Error, ErrorCode, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// After a signal, the remaining output is dropped if the reader makes no progress for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Signals {
    watched: Vec<(i32, Signal)>,
    first: Option<i32>,
}

impl Signals {
    pub fn watch() -> Result<Self> {
        let hang_up = (!ignores_hang_up()).then_some(libc::SIGHUP);
        let watch = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        let watched: std::io::Result<_> =
            [libc::SIGINT, libc::SIGTERM].into_iter().chain(hang_up).map(watch).collect();
        let failed = |cause| Error::new(ErrorCode::Internal, format!("cannot watch for signals: {cause}"));
        Ok(Self { watched: watched.map_err(failed)?, first: None })
    }

    /// Resolves at the next signal. Dropping the future loses none.
    pub async fn next(&mut self) {
        let number = poll_fn(|context| {
            let mut watched = self.watched.iter_mut();
            let came =
                watched.find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            came.map_or(Poll::Pending, Poll::Ready)
        });
        let number = number.await;
        self.first.get_or_insert(number);
    }

    /// The exit status for the first signal that came.
    pub fn status(&self) -> Option<u8> {
        u8::try_from(128 + self.first?).ok()
    }

    /// Resolves after [`STALL_TIMEOUT`] if a signal has arrived, and otherwise never.
    pub fn stall_timeout(&self) -> impl Future<Output = ()> + use<> {
        let is_stopping = self.first.is_some();
        async move { if is_stopping { tokio::time::sleep(STALL_TIMEOUT).await } else { pending().await } }
    }
}

/// Whether SIGHUP is ignored, as under `nohup`. Installing a handler would undo that.
fn ignores_hang_up() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (libc::SIGHUP - 1) & 1 == 1)
}
