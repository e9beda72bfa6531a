//! The line that a terminal shows while packages are installed.

use std::time::Duration;

use rustix::stdio::stderr;
use rustix::termios::{isatty, tcgetwinsize};
use tokio::time::{Instant, sleep};

/// Cached packages are ready before the first refresh, so they show no line.
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

/// Erases the line when it is dropped.
struct ProgressLine;

pub async fn show_during<T>(specs: &[String], work: impl Future<Output = T>) -> T {
    if specs.is_empty() || !isatty(stderr()) {
        return work.await;
    }
    let (start, names) = (Instant::now(), specs.join(", ").escape_default().to_string());
    let (mut work, mut line) = (std::pin::pin!(work), None);
    loop {
        tokio::select! {
            done = &mut work => return done,
            () = sleep(REFRESH_INTERVAL) => {}
        }
        let mut text = format!("stockade: [{:.1}s] installing {names}", start.elapsed().as_secs_f32());
        // A line that wraps cannot be erased.
        let columns = tcgetwinsize(stderr()).ok().and_then(|size| size.ws_col.checked_sub(1));
        text.truncate(columns.unwrap_or(79).into());
        show(&text);
        line.get_or_insert_with(|| ProgressLine);
    }
}

fn show(text: &str) {
    let _ = rustix::io::write(stderr(), format!("\r{text}\x1b[K").as_bytes());
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        show("");
    }
}
