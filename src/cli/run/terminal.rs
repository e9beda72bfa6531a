//! The caller's terminal under `--tty`. The guest has one of its own, and only bytes pass between them.

use std::future::pending;

use rustix::stdio::{stdin, stdout};
use rustix::termios::{OptionalActions, Termios, isatty, tcgetattr, tcgetwinsize, tcsetattr};
use stockade::{Error, ErrorCode, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Turns off what a killed program had no time to: colours, a hidden cursor, mouse reports, paste marks.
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

/// While this lives, every key goes to the guest as it is typed.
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
        // Unread input may be the terminal's answers to a guest, which the caller's shell must not get.
        let _ = tcsetattr(stdin(), OptionalActions::Flush, &self.saved);
    }
}

/// Resolves with the new size when the terminal's changes.
pub async fn resized(raw: Option<&mut RawMode>) -> (u16, u16) {
    match raw {
        Some(raw) => raw.resizes.recv().await.map_or_else(size, |()| size()),
        None => pending().await,
    }
}

/// Watches for the way out of a guest that ignores Ctrl-C: Ctrl-] three times in a row.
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
