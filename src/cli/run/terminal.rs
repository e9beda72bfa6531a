//! The caller's terminal under `--tty`. The guest has one of its own, and only bytes pass between them.

use std::future::pending;

use rustix::stdio::{stdin, stdout};
use rustix::termios::{OptionalActions, Termios, isatty, tcgetattr, tcgetwinsize, tcsetattr};
use stockade::{Error, ErrorCode, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Resets what a killed program may have left on: colours, a hidden cursor, mouse reporting and bracketed
/// paste.
pub const RESET: &[u8] = b"\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l";
/// Ctrl-]
const ESCAPE_KEY: u8 = 0x1d;

/// Rows and columns.
pub fn size() -> (u16, u16) {
    let found = tcgetwinsize(stdin()).or_else(|_| tcgetwinsize(stdout())).ok();
    found.map(|size| (size.ws_row, size.ws_col)).filter(|size| size.0 > 0 && size.1 > 0).unwrap_or((24, 80))
}

pub fn is_interactive() -> bool {
    isatty(stdin())
}

/// Keeps the terminal in raw mode until it is dropped, so that every key goes to the guest.
pub struct RawMode {
    saved: Termios,
    resizes: Signal,
}

impl RawMode {
    pub fn enter() -> Result<Self> {
        let enter = || {
            let resizes = signal(SignalKind::window_change())?;
            let saved = tcgetattr(stdin())?;
            let mut raw = saved.clone();
            raw.make_raw();
            tcsetattr(stdin(), OptionalActions::Now, &raw)?;
            std::io::Result::Ok(Self { saved, resizes })
        };
        enter()
            .map_err(|cause| Error::new(ErrorCode::Internal, format!("cannot set up the terminal: {cause}")))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Discard unread input. It may be the terminal's replies to the guest's queries, which the caller's
        // shell would run.
        let _ = tcsetattr(stdin(), OptionalActions::Flush, &self.saved);
    }
}

/// Resolves with the new size when the terminal is resized.
pub async fn resized(raw: Option<&mut RawMode>) -> (u16, u16) {
    match raw {
        Some(raw) => raw.resizes.recv().await.map_or_else(size, |()| size()),
        None => pending().await,
    }
}

/// Detects Ctrl-] three times in a row, which stops a guest that ignores Ctrl-C.
#[derive(Default)]
pub struct EscapeDetector(u8);

impl EscapeDetector {
    pub fn is_in(&mut self, keys: &[u8]) -> bool {
        keys.iter().any(|key| {
            self.0 = if *key == ESCAPE_KEY { self.0 % 3 + 1 } else { 0 };
            self.0 == 3
        })
    }
}
