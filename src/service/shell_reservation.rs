//! What a sandbox's lasting shell has reserved, and releasing that once the shell has ended.

use std::sync::{Arc, Once};
use std::time::Duration;

use stockade::Shell;
use tokio::sync::{Mutex, MutexGuard};

use super::live_sandboxes::LiveSandbox;
use super::reservation::Reservation;

/// The library has no event for a shell that ends between commands.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct ShellReservation {
    /// Its whole memory limit while it lives, since its jobs run between commands. A command holds the lock.
    pub reserved: Mutex<Option<Reservation>>,
    watching: Once,
}

impl Default for ShellReservation {
    fn default() -> Self {
        Self { reserved: Mutex::default(), watching: Once::new() }
    }
}

/// Waits for the commands that came earlier. The reservation is then that of a shell that is running, or none.
pub(super) async fn take_turn(live: &Arc<LiveSandbox>) -> MutexGuard<'_, Option<Reservation>> {
    live.shell.watching.call_once(|| drop(tokio::spawn(watch(live.clone()))));
    let mut reserved = live.shell.reserved.lock().await;
    release_if_ended(&live.sandbox.shell(), &mut reserved).await;
    reserved
}

pub(super) async fn release_if_ended(shell: &Shell, reserved: &mut Option<Reservation>) {
    if let Some(reservation) = reserved.take_if(|_| !shell.is_running()) {
        reservation.release().await;
    }
}

async fn watch(live: Arc<LiveSandbox>) {
    while tokio::time::timeout(POLL_INTERVAL, live.stopped()).await.is_err() {
        if let Ok(mut reserved) = live.shell.reserved.try_lock() {
            release_if_ended(&live.sandbox.shell(), &mut reserved).await;
        }
    }
}
