//! Pausing a sandbox's guest commands, with their timeouts, while a worker needs the files to stay as they are.
//!
//! The cgroup freezer does that. Where there is none to use, init sends SIGSTOP, which a guest can notice.

use std::io;
use std::time::{Duration, Instant};

use super::{EventSource, Launcher, RETRY_INTERVAL};
use crate::error::Context;
use crate::wire::{Channel, KillReason, ToInit};
use crate::{Error, ErrorCode, Result};

/// How long the commands may take to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct ActivePause {
    /// Tells init's answer to this pause from its answer to an earlier one.
    id: u64,
    /// Gets a `Result<()>` once every command has stopped. Closing it ends the pause.
    control: Channel,
    since: Instant,
    is_complete: bool,
}

impl Launcher {
    pub(super) fn pause(&mut self, id: u64, control: Channel) {
        self.resume(id);
        let pause = ActivePause { id: self.next_id(), control, since: Instant::now(), is_complete: false };
        let is_idle = self.guests_of(id).next().is_none();
        let Some(sandbox) = self.sandboxes.get_mut(&id).filter(|sandbox| sandbox.state.init().is_some())
        else {
            return;
        };
        let (pause_id, watched) = (pause.id, self.epoll.add(&pause.control, EventSource::Pause, id));
        sandbox.pause = Some(pause);
        match watched.and_then(|()| self.set_frozen(id, Some(pause_id)).doing("pause the sandbox")) {
            Ok(()) if is_idle => self.complete_pause(id, pause_id),
            Ok(()) => self.timers.set_now(id),
            Err(error) => self.fail_pause(id, error),
        }
    }

    pub(super) fn complete_pause(&mut self, id: u64, pause_id: u64) {
        let pause = self.sandboxes.get_mut(&id).and_then(|sandbox| sandbox.pause.as_mut());
        if let Some(pause) = pause.filter(|pause| pause.id == pause_id && !pause.is_complete) {
            pause.is_complete = true;
            let _ = pause.control.send(&Ok::<(), Error>(()), &[]);
        }
    }

    /// The event may be left over from an earlier pause, so this resumes only if the present pause's socket
    /// has a message or has closed.
    pub(super) fn handle_pause_event(&mut self, id: u64) {
        let pause = self.sandboxes.get(&id).and_then(|sandbox| sandbox.pause.as_ref());
        if pause.is_some_and(|pause| pause.control.try_receive::<()>().is_ok()) {
            self.resume(id);
        }
    }

    pub(super) fn resume(&mut self, id: u64) {
        let Some(pause) = self.sandboxes.get_mut(&id).and_then(|sandbox| sandbox.pause.take()) else {
            return;
        };
        self.epoll.remove(&pause.control);
        if let Err(cause) = self.set_frozen(id, None) {
            // They would stay frozen, and on cgroup v1 could not even die. A kill thaws, and is retried.
            self.faults
                .report(format_args!("cannot resume sandbox {id}, so its commands are killed: {cause}"));
            self.mark_commands_for_kill(id, KillReason::Requested);
        }
        self.end_scan_freeze(id);
        for command in self.commands_of(id) {
            if let Some(guest) = self.commands.get_mut(&command).filter(|it| it.is_guest()) {
                // The time spent paused does not count against its timeout.
                guest.started += pause.since.max(guest.started).elapsed();
                self.timers.set_now(command);
            }
        }
    }

    /// Answers a pause that has become complete, and ends one that is overdue. Returns when to look again.
    pub(super) fn check_pause(&mut self, id: u64) -> Option<Instant> {
        let sandbox = self.sandboxes.get(&id)?;
        let &ActivePause { id: pause_id, since, is_complete, .. } = sandbox.pause.as_ref()?;
        // A pause stops the guests' timeouts, so it needs a deadline of its own in case its caller stalls.
        // This one is longer than any worker can run.
        let longest = STOP_TIMEOUT.saturating_add(sandbox.limits.worker.timeout.saturating_mul(2));
        let deadline = since.checked_add(if is_complete { longest } else { STOP_TIMEOUT })?;
        if deadline <= Instant::now() {
            let message = "a command of the sandbox would not pause";
            self.fail_pause(
                id,
                Error::new(ErrorCode::OverQuota, message).with_hint("Let it end, or cancel it"),
            );
            return None;
        }
        match &self.cgroups {
            Some(cgroups) if !is_complete && cgroups.has_freezer() => {
                if self.guests_of(id).all(|guest| cgroups.is_frozen(&guest.leaf)) {
                    self.complete_pause(id, pause_id);
                }
                Some(Instant::now() + (since.elapsed() / 4).max(RETRY_INTERVAL / 4))
            }
            _ => Some(deadline),
        }
    }

    fn fail_pause(&mut self, id: u64, error: Error) {
        if let Some(pause) = self.sandboxes.get(&id).and_then(|sandbox| sandbox.pause.as_ref()) {
            let _ = pause.control.send(&Err::<(), _>(error), &[]);
        }
        self.resume(id);
    }

    fn set_frozen(&self, id: u64, pause: Option<u64>) -> io::Result<()> {
        match &self.cgroups {
            // Not `try_for_each`: one that fails must not leave the others frozen.
            Some(cgroups) if cgroups.has_freezer() => self
                .guests_of(id)
                .map(|guest| cgroups.freeze(&guest.leaf, pause.is_some()))
                .fold(Ok(()), Result::and),
            // A killed sandbox has no init to tell, and SIGKILL ends a stopped process too.
            _ => self.init_of(id).map_or(Ok(()), |init| init.send(&ToInit::Pause(pause), &[])),
        }
    }
}
