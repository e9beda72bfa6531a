//! Tells the supervisor of the launcher's own faults, for the operator's log.
//!
//! Runs in the launcher, with its privilege. It reads no input, and no caller passes it text from init or a guest.
//! The launcher's stderr is `/dev/null`, because every init inherits it, so faults go out on the supervisor's socket.

use std::cell::Cell;
use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::error::escape_controls;
use crate::wire::{Channel, LauncherFault};

const MAX_BYTES: usize = 512;
/// A fault that recurs with every request or retry must not flood the log.
const MAX_PER_WINDOW: u32 = 20;
const WINDOW: Duration = Duration::from_secs(1);

pub(super) struct FaultLog {
    supervisor: Rc<Channel>,
    /// When the present window began, and the faults in it so far.
    window: Cell<(Instant, u32)>,
    /// Faults that have not been sent since the last one that was.
    dropped: Cell<u64>,
}

impl FaultLog {
    pub fn new(supervisor: Rc<Channel>) -> Self {
        Self { supervisor, window: Cell::new((Instant::now(), 0)), dropped: Cell::new(0) }
    }

    /// Lets the next fault through, however many came just before it.
    pub fn start_window(&self) {
        self.window.set((Instant::now(), 0));
    }

    /// Never blocks. A fault that is over the rate, or finds the socket full, is only counted.
    pub fn report(&self, fault: impl Display) {
        let (since, count) = match self.window.get() {
            (since, count) if since.elapsed() < WINDOW => (since, count.saturating_add(1)),
            _ => (Instant::now(), 1),
        };
        self.window.set((since, count));
        let dropped = self.dropped.get();
        let is_sent = count <= MAX_PER_WINDOW
            && self.supervisor.send(&LauncherFault { message: one_line(fault), dropped }, &[]).is_ok();
        self.dropped.set(if is_sent { 0 } else { dropped + 1 });
    }

    /// Reports "cannot `what`: cause" if `result` is an error.
    pub fn check<T>(&self, result: Result<T, impl Display>, what: impl Display) -> Option<T> {
        result.map_err(|cause| self.report(format_args!("cannot {what}: {cause}"))).ok()
    }
}

/// A host path in an error may hold any character.
fn one_line(fault: impl Display) -> String {
    let mut line = escape_controls(&fault.to_string());
    line.truncate(line.floor_char_boundary(MAX_BYTES));
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_and_reader() -> (FaultLog, impl Fn() -> Vec<LauncherFault>) {
        let (launcher, supervisor) = Channel::pair().unwrap();
        let read = move || std::iter::from_fn(|| Some(supervisor.try_receive().ok()??.message)).collect();
        (FaultLog::new(launcher.into()), read)
    }

    #[test]
    fn a_fault_is_one_bounded_line() {
        let (log, read) = log_and_reader();
        assert_eq!(log.check(Ok::<_, &str>(1), "count"), Some(1));
        assert_eq!(log.check(Err::<(), _>("a\n\x1b[2J"), "remove x"), None);
        log.report("€".repeat(10_000));
        let messages = Vec::from_iter(read().into_iter().map(|fault| fault.message));
        assert_eq!(messages, [r"cannot remove x: a\n\u{1b}[2J".to_owned(), "€".repeat(MAX_BYTES / 3)]);
    }

    #[test]
    fn faults_over_the_rate_or_for_a_full_socket_are_counted() {
        let (log, read) = log_and_reader();
        // A window that begins in the future cannot end, however slowly this test runs.
        log.window.set((Instant::now() + 3600 * WINDOW, 0));
        (0..MAX_PER_WINDOW + 5).for_each(|_| log.report("a flood"));
        assert_eq!(read().len(), MAX_PER_WINDOW as usize);

        log.start_window();
        let filler = LauncherFault { message: "filler".into(), dropped: 0 };
        while log.supervisor.send(&filler, &[]).is_ok() {}
        log.report("nobody reads");
        read();
        log.report("the next");
        assert_eq!(Vec::from_iter(read().iter().map(|fault| fault.dropped)), [6]);
    }
}
